//! Walking a folder by a glob. No symlink is followed.

use std::{
    io,
    path::{Path, PathBuf},
};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, Metadata, MetadataExt};
use napbox_protocol::files::{FileEntry, FileKind};

use crate::{At, Glob, check_depth, glob::Progress};

/// Which names a walk visits.
#[derive(Clone, Copy)]
pub(crate) enum Selection<'a> {
    Children,
    Everything,
    Matches(&'a Glob),
    /// The matches that are not in a folder that matches.
    Outermost(&'a Glob),
}

type Visit<'a> = dyn FnMut(At<'_>, &Path) -> io::Result<()> + 'a;

/// Visits each name with its path from `top`. Folders below it that cannot be read are passed over.
pub(crate) fn walk(top: &Dir, selection: Selection<'_>, visit: &mut Visit<'_>) -> io::Result<()> {
    let progress = selection.glob().map(Glob::start);
    walk_below(top, Path::new(""), selection, progress, visit)
}

impl Selection<'_> {
    fn glob(&self) -> Option<&Glob> {
        match self {
            Self::Matches(glob) | Self::Outermost(glob) => Some(glob),
            Self::Children | Self::Everything => None,
        }
    }
}

fn walk_below(
    folder: &Dir,
    above: &Path,
    selection: Selection<'_>,
    progress: Option<Progress>,
    visit: &mut Visit<'_>,
) -> io::Result<()> {
    check_depth(above)?;
    let entries = match folder.entries() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && above != Path::new("") => {
            return Ok(());
        }
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        let path = above.join(&name);
        let step = selection
            .glob()
            .zip(progress)
            .map(|(glob, so_far)| (glob, glob.step(so_far, name.as_os_str())));
        let is_selected = step.is_none_or(|(glob, progress)| glob.is_match(progress));
        if is_selected {
            visit(
                At {
                    folder,
                    name: &name,
                },
                &path,
            )?;
        }
        let goes_on = match selection {
            Selection::Children => false,
            Selection::Outermost(_) if is_selected => false,
            _ => step.is_none_or(|(glob, progress)| glob.goes_on(progress)),
        };
        if goes_on
            && entry.file_type()?.is_dir()
            && let Ok(below) = folder.open_dir_nofollow(&name)
        {
            walk_below(
                &below,
                &path,
                selection,
                step.map(|(_, progress)| progress),
                visit,
            )?;
        }
    }
    Ok(())
}

/// The entry of `at`, under the name `path`.
pub(crate) fn describe(at: At<'_>, metadata: &Metadata, path: &Path) -> FileEntry {
    let kind = if metadata.is_file() {
        FileKind::File
    } else if metadata.is_dir() {
        FileKind::Folder
    } else if metadata.is_symlink() {
        FileKind::Symlink(
            at.folder
                .read_link_contents(at.name)
                .unwrap_or_default()
                .into(),
        )
    } else {
        FileKind::Other
    };
    FileEntry {
        path: path.into(),
        kind,
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        modified_ms: metadata
            .mtime()
            .saturating_mul(1000)
            .saturating_add(metadata.mtime_nsec() / 1_000_000),
    }
}
