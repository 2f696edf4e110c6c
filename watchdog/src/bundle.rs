//! Files and folders held in memory, on their way into or out of a workspace that the host cannot see.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, Permissions, PermissionsExt};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::tree::MAX_DEPTH;

/// What each item costs against the limit besides its contents, so that empty files are bounded too.
const ITEM_COST: u64 = 256;

/// Items by relative path, each folder before what it holds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Bundle {
    /// The items.
    pub items: Vec<(PathBuf, Item)>,
    size: u64,
}

/// One name in a [`Bundle`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Item {
    /// A file's mode and contents.
    File(u32, ByteBuf),
    /// A folder.
    Folder,
    /// A symlink's target.
    Link(PathBuf),
}

impl Bundle {
    /// What it has taken of its limit.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Adds one item, or fails with [`io::ErrorKind::FileTooLarge`] if the bundle would pass `limit` bytes.
    pub fn push(&mut self, path: PathBuf, item: Item, limit: u64) -> io::Result<()> {
        self.size += ITEM_COST + if let Item::File(_, bytes) = &item { bytes.len() as u64 } else { 0 };
        if self.size > limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if path.to_str().is_none() || matches!(&item, Item::Link(target) if target.to_str().is_none()) {
            return Err(io::Error::other(format!("the name {} is not UTF-8", path.display())));
        }
        self.items.push((path, item));
        Ok(())
    }

    /// Adds `name` in `folder`, and all below it, as `path`. Sockets, FIFOs and devices are left out.
    pub fn add(&mut self, folder: &Dir, name: &Path, path: PathBuf, limit: u64) -> io::Result<()> {
        let metadata = folder.symlink_metadata(name)?;
        if metadata.is_symlink() {
            self.push(path, Item::Link(folder.read_link_contents(name)?), limit)
        } else if metadata.is_file() {
            let room = limit.saturating_sub(self.size);
            if metadata.len() > room {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            let file = folder
                .open_with(name, OpenOptions::new().read(true).nonblock(true).follow(FollowSymlinks::No))?;
            let mut bytes = Vec::with_capacity(usize::try_from(metadata.len()).unwrap_or(0));
            file.take(room).read_to_end(&mut bytes)?;
            self.push(path, Item::File(metadata.mode(), bytes.into()), limit)
        } else if metadata.is_dir() {
            if path.components().count() > MAX_DEPTH {
                return Err(io::Error::other(format!("folders nest more than {MAX_DEPTH} deep")));
            }
            self.push(path.clone(), Item::Folder, limit)?;
            let folder = folder.open_dir_nofollow(name)?;
            folder.entries()?.try_for_each(|entry| {
                let name = entry?.file_name();
                self.add(&folder, name.as_ref(), path.join(&name), limit)
            })
        } else {
            Ok(())
        }
    }

    /// Writes the items beneath `root`, making missing parents.
    pub fn place(&self, root: &Dir) -> io::Result<()> {
        self.items.iter().try_for_each(|(path, item)| item.place(root, path))
    }
}

/// A device, FIFO or socket is somebody's way to reach something, and is never replaced by a copy.
pub fn check_replaceable(existing: &Metadata) -> io::Result<()> {
    let is_special = !existing.is_file() && !existing.is_symlink() && !existing.is_dir();
    if is_special {
        Err(io::Error::new(io::ErrorKind::AlreadyExists, "a device, FIFO or socket has that name"))
    } else {
        Ok(())
    }
}

impl Item {
    /// Writes it at `path` beneath `root`. It replaces a file or link there, and never writes through one.
    pub fn place(&self, root: &Dir, path: &Path) -> io::Result<()> {
        if let Some(parent) = path.parent().filter(|parent| *parent != Path::new("")) {
            root.create_dir_all(parent)?;
        }
        if let Some(existing) = root.symlink_metadata(path).ok().filter(|existing| !existing.is_dir()) {
            if matches!(self, Self::Folder) {
                return Err(io::ErrorKind::NotADirectory.into());
            }
            check_replaceable(&existing)?;
            root.remove_file(path)?;
        }
        match self {
            Self::Folder => root.create_dir_all(path),
            Self::Link(target) => root.symlink_contents(target, path),
            Self::File(mode, bytes) => {
                let mut file = root.open_with(path, OpenOptions::new().write(true).create_new(true))?;
                file.write_all(bytes)?;
                file.set_permissions(Permissions::from_mode(mode & 0o777))
            }
        }
    }
}
