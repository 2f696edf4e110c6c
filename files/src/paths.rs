//! Reading the paths that users give for a copy. Nothing here touches a file.

use std::path::{Component, Path, PathBuf};

/// The folder that `path` is in.
pub fn parent(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        None if path.has_root() => path,
        _ => Path::new("."),
    }
}

/// The last name of `path`, or `.` if it has none.
pub fn name(path: &Path) -> &Path {
    path.file_name().map_or(Path::new("."), Path::new)
}

/// Whether it ends in a slash, and so has to be a folder.
pub fn names_a_folder(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// The name that a copy takes inside a folder. As to `cp`, `dir/.` means the contents, and so does
/// `~`.
pub fn copied_name(source: &Path) -> &Path {
    if source.as_os_str().as_encoded_bytes().ends_with(b"/.") || source == Path::new("~") {
        Path::new(".")
    } else {
        name(source)
    }
}

/// A relative path with no `.` in it. There is none if it could lead out of its folder.
pub fn plain(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            _ => return None,
        }
    }
    Some(plain)
}

/// Whether a symlink at `path`, below the top of a tree, leads into that tree if all the others do.
pub fn stays_inside(path: &Path, target: &Path) -> bool {
    let parts = || {
        target
            .components()
            .filter(|part| *part != Component::CurDir)
    };
    let ups = parts()
        .take_while(|part| *part == Component::ParentDir)
        .count();
    // Behind a name that may be a symlink itself, `..` could lead anywhere.
    let only_descends = parts()
        .skip(ups)
        .all(|part| matches!(part, Component::Normal(_)));
    ups < path.components().count() && only_descends
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_links_that_cannot_leave_the_tree_stay_inside() {
        for (path, target) in [
            ("a", "b/c"),
            ("a/b", "../c"),
            ("a", "./b"),
            ("a/b/c", "../.."),
        ] {
            assert!(
                stays_inside(path.as_ref(), target.as_ref()),
                "{path} {target}"
            );
        }
        for (path, target) in [
            ("a", "/etc"),
            ("a", ".."),
            ("a/b", "../../c"),
            ("a/b", "c/../d"),
        ] {
            assert!(
                !stays_inside(path.as_ref(), target.as_ref()),
                "{path} {target}"
            );
        }
    }
}
