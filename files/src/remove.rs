//! Removing folders that a workload made, and may still be changing. No symlink is followed.

use std::{ffi::OsString, io, path::Path};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, MetadataExt, Permissions, PermissionsExt};

use crate::MAX_DEPTH;

/// Removes `name` from `parent`, whatever it is, however deep, and whatever its modes.
pub fn remove(parent: &Dir, name: &Path) -> io::Result<()> {
    if !parent.symlink_metadata(name)?.is_dir() {
        return parent.remove_file(name);
    }
    empty(&force_open(parent, name)?)?;
    parent.remove_dir(name)
}

/// Removes all that `top` holds.
pub fn empty(top: &Dir) -> io::Result<()> {
    let mut hoisted = 0;
    loop {
        let before = hoisted;
        empty_below(top, top, 0, &mut hoisted)?;
        if hoisted == before {
            return Ok(());
        }
    }
}

/// Folders that lie too deep are moved up to `top`, where the next pass finds them.
fn empty_below(top: &Dir, folder: &Dir, depth: usize, hoisted: &mut u64) -> io::Result<()> {
    for (name, is_folder) in names(folder)? {
        if !is_folder {
            folder.remove_file(&name)?;
            continue;
        }
        let child = force_open(folder, name.as_ref())?;
        if depth < MAX_DEPTH {
            empty_below(top, &child, depth + 1, hoisted)?;
            folder.remove_dir(&name)?;
        } else {
            *hoisted += 1;
            folder.rename(&name, top, format!(".deep-{}", child.dir_metadata()?.ino()))?;
        }
    }
    Ok(())
}

fn names(folder: &Dir) -> io::Result<Vec<(OsString, bool)>> {
    folder
        .entries()?
        .map(|entry| entry.and_then(|e| Ok((e.file_name(), e.file_type()?.is_dir()))))
        .collect()
}

fn force_open(parent: &Dir, name: &Path) -> io::Result<Dir> {
    if parent.symlink_metadata(name)?.mode() & 0o700 != 0o700 {
        parent.set_permissions(name, Permissions::from_mode(0o700))?;
    }
    parent.open_dir_nofollow(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_a_tree_deeper_than_any_path_and_spares_what_links_point_to() {
        let scratch = tempfile::tempdir().unwrap();
        let root = Dir::open_ambient_dir(scratch.path(), cap_std::ambient_authority()).unwrap();
        root.create_dir("kept").unwrap();
        root.write("kept/canary", "alive").unwrap();
        let mut folder = root.try_clone().unwrap();
        for _ in 0..3000 {
            folder.create_dir("deep").unwrap();
            folder = folder.open_dir("deep").unwrap();
        }
        root.symlink("../kept", "deep/link").unwrap();
        remove(&root, Path::new("deep")).unwrap();
        assert!(!root.exists("deep"));
        assert_eq!(root.read("kept/canary").unwrap(), b"alive");
    }
}
