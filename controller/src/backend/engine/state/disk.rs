//! Reading and writing in the state folder.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::{Mode, OFlags};
use serde::Serialize;

use crate::{
    error::{Doing, Result},
    spec::Size,
};

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

pub(crate) fn free_space(path: &Path) -> Result<Size> {
    let usage = rustix::fs::statvfs(path).doing("measure", path)?;
    Ok(Size::bytes(usage.f_bavail.saturating_mul(usage.f_frsize)))
}

/// Replaces a file in one step, so that even a power cut leaves the old one or the new. The caller
/// holds the lock that covers it.
pub(crate) fn save_json(path: &Path, value: &impl Serialize) -> Result<()> {
    fs::rename(draft_json(path, value)?, path).doing("write", path)
}

/// The slow part of [`save_json`], which may be done ahead. Returns the draft's path.
pub(crate) fn draft_json(path: &Path, value: &impl Serialize) -> Result<PathBuf> {
    let draft = path.with_extension("new");
    let write = || {
        let json = serde_json::to_vec_pretty(value)?;
        if fs::read(&draft).ok().as_ref() != Some(&json) {
            fs::write(&draft, json)?;
        }
        File::open(&draft)?.sync_data()
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .doing("write", path)?;
    Ok(draft)
}

/// Makes a folder with exactly this mode, whatever the umask. A symlink in its place is an error.
pub(crate) fn make_folder(path: &Path, mode: u32) -> Result<()> {
    fs::create_dir_all(path).doing("make", path)?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty()).doing("make", path)?);
    folder
        .set_permissions(fs::Permissions::from_mode(mode))
        .doing("make", path)
}

/// Returns once all that has been written below `folder` is on the disk.
pub(crate) fn sync_tree(folder: &Path) -> Result<()> {
    // One call for the whole filesystem costs far less than one for each file.
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(File::open(folder).doing("open", folder)?).doing("sync", folder)?;
    #[cfg(not(target_os = "linux"))]
    let _ = (folder, rustix::fs::sync());
    Ok(())
}

/// Writes a file that any user in a container can read, whatever the umask.
pub(crate) fn write_public(path: &Path, bytes: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    fs::write(path, bytes)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
        .doing("write", path)
}

/// The time since it was last changed, or marked as used.
pub(crate) fn age_of(path: &Path) -> Option<Duration> {
    path.metadata().ok()?.modified().ok()?.elapsed().ok()
}

pub(crate) fn mark_used(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.set_modified(SystemTime::now()))
        .doing("use", path)
}
