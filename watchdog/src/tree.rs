//! Removing and measuring folders that a workload made, and may still be changing. No symlink is followed.

use std::{collections::HashSet, ffi::OsString, io, path::Path};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, MetadataExt, Permissions, PermissionsExt};

/// How deep a walk goes. Each level holds descriptors, of which a process may have as few as 1,024.
pub const MAX_DEPTH: usize = 256;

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
    folder.entries()?.map(|entry| entry.and_then(|e| Ok((e.file_name(), e.file_type()?.is_dir())))).collect()
}

fn force_open(parent: &Dir, name: &Path) -> io::Result<Dir> {
    if parent.symlink_metadata(name)?.mode() & 0o700 != 0o700 {
        parent.set_permissions(name, Permissions::from_mode(0o700))?;
    }
    parent.open_dir_nofollow(name)
}

/// The bytes of disk that `top` takes, as far as it can be read. A file with several links counts once, and
/// other filesystems do not count.
pub fn measure(top: &Dir) -> u64 {
    top.dir_metadata().map_or(0, |metadata| measure_below(top, metadata.dev(), 0, &mut HashSet::new()))
}

fn measure_below(folder: &Dir, device: u64, depth: usize, linked: &mut HashSet<u64>) -> u64 {
    let mut bytes = 0;
    for entry in folder.entries().into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        if !metadata.is_dir() {
            let first_sight = metadata.nlink() == 1 || linked.insert(metadata.ino());
            bytes += if first_sight { metadata.blocks() * 512 } else { 0 };
        } else if metadata.dev() == device && depth < MAX_DEPTH {
            let below = folder.open_dir_nofollow(entry.file_name());
            bytes +=
                metadata.blocks() * 512 + below.map_or(0, |it| measure_below(&it, device, depth + 1, linked));
        }
    }
    bytes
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
