//! Places on the host that a sandbox's files are written to.
//!
//! A symlink of the user's own is written through, as by `cp`. One that came out of a sandbox could
//! lead anywhere, so it is marked, and nothing is ever written through it.

use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use cap_std::fs::Dir;
use napbox_files::{At, Placer, Purpose, is_marked, paths};

use super::open_folder;
use crate::error::{Doing, Error, Result};

/// The name that a copy is to have, and the folder that it is in.
pub(super) struct Destination {
    folder: Dir,
    pub folder_path: PathBuf,
    pub name: PathBuf,
}

pub(super) fn outbound() -> Placer {
    Placer {
        purpose: Purpose::Outbound,
        ..Placer::default()
    }
}

impl Destination {
    /// Where `cp -a` would put a copy of `name`. Missing folders are made.
    pub fn open(target: &Path, name: &Path) -> Result<Self> {
        check_destination(target)?;
        let (folder, name) = if paths::names_a_folder(target) || target.is_dir() {
            (target, name)
        } else {
            (paths::parent(target), paths::name(target))
        };
        fs::create_dir_all(folder).doing("make", folder)?;
        Ok(Self {
            folder: open_folder(folder)?,
            folder_path: folder.into(),
            name: name.into(),
        })
    }

    pub fn at(&self) -> At<'_> {
        At {
            folder: &self.folder,
            name: &self.name,
        }
    }

    /// Whether it is a device, a FIFO or a symlink of the user's own, and so is to be written
    /// through.
    pub fn is_indirect(target: &Path) -> Result<bool> {
        check_destination(target)?;
        Ok(target
            .symlink_metadata()
            .is_ok_and(|metadata| !metadata.is_file())
            && !target.is_dir())
    }
}

/// Refuses a destination that is, or lies below, a symlink that a sandbox made.
pub(crate) fn check_destination(destination: &Path) -> Result<()> {
    let is_planted = |path: &&Path| {
        path.symlink_metadata()
            .is_ok_and(|metadata| is_marked(&metadata))
    };
    // Without its final slash, which would have the link followed.
    let Some(link) = destination
        .components()
        .as_path()
        .ancestors()
        .find(is_planted)
    else {
        return Ok(());
    };
    let message = format!(
        "{} is a symlink that came out of a sandbox, and nothing is written through it",
        link.display()
    );
    Err(Error::invalid(message).fix("remove it, or name the place that it leads to"))
}

/// Opening a standard stream by its name would empty a file that it is redirected to.
pub(super) fn open_through(destination: &Path) -> Result<File> {
    let opened = match destination.to_str() {
        Some("/dev/stdout") => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        Some("/dev/stderr") => io::stderr().as_fd().try_clone_to_owned().map(File::from),
        _ => File::create(destination),
    };
    opened.doing("write", destination)
}

/// Stores a stream as a file that the user named. An older one stays until this one is whole.
#[cfg(feature = "cli")]
pub(crate) async fn save(chunks: crate::streams::Chunks, path: &Path) -> Result<()> {
    let doing = format!("write {}", path.display());
    if Destination::is_indirect(path)? {
        return crate::streams::into_writer(chunks, open_through(path)?, doing).await;
    }
    let draft =
        napbox_files::Draft::new(&open_folder(paths::parent(path))?).doing("write", path)?;
    crate::streams::into_writer(chunks, draft.file.try_clone().doing("write", path)?, doing)
        .await?;
    draft.publish(paths::name(path)).doing("write", path)
}
