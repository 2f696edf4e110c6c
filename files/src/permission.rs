//! Reading files of one's own whose mode shuts their owner out, as a workload may leave them.

use std::{fs::File, io};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, Permissions, PermissionsExt};
use rustix::process::geteuid;

use crate::{At, placer::open_regular};

fn needed_bits(is_folder: bool) -> u32 {
    if is_folder { 0o500 } else { 0o400 }
}

/// Root needs no help to read such a file.
pub(crate) fn shuts_owner_out(mode: u32, is_folder: bool) -> bool {
    mode & needed_bits(is_folder) != needed_bits(is_folder) && !geteuid().is_root()
}

/// A file or folder that has been opened to its owner. It gets its mode back when this is dropped.
pub(crate) struct Unlocked<'a> {
    at: At<'a>,
    mode: u32,
}

impl<'a> Unlocked<'a> {
    /// Lets the caller read it, if it is the caller's and that takes any change.
    fn if_shut(at: At<'a>, metadata: &Metadata) -> io::Result<Option<Self>> {
        let mode = metadata.mode() & 0o7777;
        if !shuts_owner_out(mode, metadata.is_dir()) || metadata.uid() != geteuid().as_raw() {
            return Ok(None);
        }
        let open = Permissions::from_mode(mode | needed_bits(metadata.is_dir()));
        at.folder.set_permissions(at.name, open)?;
        Ok(Some(Self { at, mode }))
    }
}

impl Drop for Unlocked<'_> {
    fn drop(&mut self) {
        let _ = self
            .at
            .folder
            .set_permissions(self.at.name, Permissions::from_mode(self.mode));
    }
}

pub(crate) fn open_file(at: At<'_>, metadata: &Metadata) -> io::Result<(File, std::fs::Metadata)> {
    let _unlocked = Unlocked::if_shut(at, metadata)?;
    open_regular(at, OpenOptions::new().read(true))
}

/// Unlike a file, a folder has to stay unlocked for as long as it is read.
pub(crate) fn open_folder<'a>(
    at: At<'a>,
    metadata: &Metadata,
) -> io::Result<(Dir, Option<Unlocked<'a>>)> {
    let unlocked = Unlocked::if_shut(at, metadata)?;
    Ok((at.folder.open_dir_nofollow(at.name)?, unlocked))
}
