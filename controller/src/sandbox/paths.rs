//! Reading the paths that users give for a workspace or a copy. Nothing here touches a file.

use std::{
    io,
    path::{Component, Path, PathBuf},
};

use crate::{
    error::{Error, ErrorKind, Result},
    spec::{WORKSPACE, WORKSPACE_ALIAS},
};

pub(super) fn outside(path: &Path) -> Error {
    Error::new(ErrorKind::OutsideWorkspace, format!("{} leads outside the workspace", path.display()))
        .fix("give a path below /workspace, with no '..' and no symlink that leaves it")
}

pub(super) fn below_workspace(absolute: &Path) -> Option<&Path> {
    absolute.strip_prefix(WORKSPACE).or_else(|_| absolute.strip_prefix(WORKSPACE_ALIAS)).ok()
}

/// A user's path, relative to the workspace. The workspace itself is `.`.
pub(crate) fn relative(path: &Path) -> Result<PathBuf> {
    let below = below_workspace(path).unwrap_or(path);
    let parts = below.components().filter(|part| *part != Component::CurDir);
    if !parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        return Err(outside(path));
    }
    Ok(Some(parts.collect::<PathBuf>()).filter(|it| *it != Path::new("")).unwrap_or(".".into()))
}

/// cap-std reports an escape as a refusal with no error number.
pub(super) fn is_escape(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

pub(crate) fn split(path: &Path) -> (&Path, &Path) {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    (parent.unwrap_or(Path::new(".")), path.file_name().map_or(Path::new("."), Path::new))
}

pub(crate) fn names_a_folder(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// The name that a copy takes inside a folder. `dir/.` means its contents, as to `cp`.
pub(crate) fn copied_name(source: &Path) -> &Path {
    if source.as_os_str().as_encoded_bytes().ends_with(b"/.") { Path::new(".") } else { split(source).1 }
}
