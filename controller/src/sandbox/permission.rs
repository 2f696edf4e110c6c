//! Reading files of one's own whose mode shuts their owner out, as a workload may leave them. Root needs no such help.

use std::{io, path::Path};

use cap_std::fs::{Dir, Metadata, MetadataExt, Permissions, PermissionsExt};
use rustix::process::geteuid;

fn needed_bits(is_folder: bool) -> u32 {
    if is_folder { 0o500 } else { 0o400 }
}

pub(crate) fn shuts_owner_out(mode: u32, is_folder: bool) -> bool {
    mode & needed_bits(is_folder) != needed_bits(is_folder) && !geteuid().is_root()
}

/// Gives a file or folder its mode back when dropped.
pub(crate) struct Opened<'a> {
    folder: &'a Dir,
    name: &'a Path,
    mode: u32,
}

impl<'a> Opened<'a> {
    /// Lets the caller read `name`, if that is the caller's and takes any change.
    pub fn if_shut(folder: &'a Dir, name: &'a Path, metadata: &Metadata) -> io::Result<Option<Self>> {
        let mode = metadata.mode() & 0o7777;
        if metadata.is_symlink()
            || !shuts_owner_out(mode, metadata.is_dir())
            || metadata.uid() != geteuid().as_raw()
        {
            return Ok(None);
        }
        folder.set_permissions(name, Permissions::from_mode(mode | needed_bits(metadata.is_dir())))?;
        Ok(Some(Self { folder, name, mode }))
    }
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        let _ = self.folder.set_permissions(self.name, Permissions::from_mode(self.mode));
    }
}
