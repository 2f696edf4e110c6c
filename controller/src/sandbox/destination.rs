//! Places on the host that a sandbox's files are written to.
//!
//! A symlink of the user's own is written through, as by `cp`. One that came out of a sandbox could lead anywhere, so
//! it is stamped with a time that no other has, and nothing is ever written through it.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Component, Path},
};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, Timespec, Timestamps, utimensat};

use crate::error::{Doing, Error, Result};

/// Seconds since the Unix epoch. Reproducible builds have taken 0 and 1.
const STAMP: i64 = 2;

/// Marks the symlink `name`, which is directly in `folder`, as a sandbox's.
pub(super) fn stamp_symlink(folder: &Dir, name: &Path) -> io::Result<()> {
    let time = Timespec { tv_sec: STAMP, tv_nsec: 0 };
    Ok(utimensat(
        folder,
        name,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

/// Refuses a destination that is, or lies below, a symlink that a sandbox made.
pub(crate) fn check_destination(destination: &Path) -> Result<()> {
    let is_planted =
        |path: &&Path| path.symlink_metadata().is_ok_and(|it| it.is_symlink() && it.mtime() == STAMP);
    // Without its final slash, which would have the link followed.
    let Some(link) = destination.components().as_path().ancestors().find(is_planted) else { return Ok(()) };
    let message = format!(
        "{} is a symlink that came out of a sandbox, and nothing is written through it",
        link.display()
    );
    Err(Error::invalid(message).fix("remove it, or name the place that it leads to"))
}

/// Opens a destination that the user named, if it is a device, a FIFO or a symlink of the user's own.
pub(crate) fn open_through(destination: &Path) -> Result<Option<File>> {
    check_destination(destination)?;
    let is_indirect = destination.symlink_metadata().is_ok_and(|it| !it.is_file()) && !destination.is_dir();
    is_indirect.then(|| File::create(destination).doing("write", destination)).transpose()
}

/// Whether a symlink at `path`, below the top of a tree, leads to a place in that tree if all the others do.
pub(crate) fn stays_inside(path: &Path, target: &Path) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    // Behind a name that may be a symlink itself, `..` could lead anywhere.
    ups < path.components().count() && parts().skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_links_that_cannot_leave_the_tree_stay_inside() {
        let stays = |path: &str, target: &str| stays_inside(path.as_ref(), target.as_ref());
        assert!(stays("a", "b/c") && stays("a/b", "../c") && stays("a", "./b") && stays("a/b/c", "../.."));
        assert!(
            !stays("a", "/etc") && !stays("a", "..") && !stays("a/b", "../../c") && !stays("a/b", "c/../d")
        );
    }
}
