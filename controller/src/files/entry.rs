//! What a name in a sandbox is.

use std::path::PathBuf;

use napbox_files::paths;
use napbox_protocol::files::{FileEntry, FileKind};
use serde::{Deserialize, Serialize};

use crate::spec::keywords;

keywords! {
    /// What a name in a sandbox is.
    EntryKind {
        /// A regular file.
        File = "file",
        /// A folder.
        Folder = "folder",
        /// A symbolic link.
        Symlink = "symlink",
        /// A FIFO, socket or device.
        Other = "other",
    }
}

/// A name in a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Entry {
    /// Its last component.
    pub name: String,
    /// Its path below the folder that was listed. Outside a listing it is the name.
    #[serde(default)]
    pub path: String,
    /// What it is.
    pub kind: EntryKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When it last changed, in milliseconds since the Unix epoch.
    pub modified_ms: i64,
    /// A symlink's target.
    pub target: Option<String>,
}

impl From<FileEntry> for Entry {
    fn from(entry: FileEntry) -> Self {
        let (kind, target) = match entry.kind {
            FileKind::File => (EntryKind::File, None),
            FileKind::Folder => (EntryKind::Folder, None),
            FileKind::Symlink(target) => (EntryKind::Symlink, Some(target.display().to_string())),
            FileKind::Other => (EntryKind::Other, None),
        };
        Self {
            name: paths::name(&entry.path).display().to_string(),
            path: entry.path.display().to_string(),
            kind,
            size: entry.size,
            mode: entry.mode,
            modified_ms: entry.modified_ms,
            target,
        }
    }
}

impl From<Entry> for FileEntry {
    fn from(entry: Entry) -> Self {
        let kind = match entry.kind {
            EntryKind::File => FileKind::File,
            EntryKind::Folder => FileKind::Folder,
            EntryKind::Symlink => {
                FileKind::Symlink(PathBuf::from(entry.target.unwrap_or_default()).into())
            }
            EntryKind::Other => FileKind::Other,
        };
        let Entry {
            path,
            size,
            mode,
            modified_ms,
            ..
        } = entry;
        Self {
            path: PathBuf::from(path).into(),
            kind,
            size,
            mode,
            modified_ms,
        }
    }
}

pub(super) fn sorted(entries: Vec<FileEntry>) -> Vec<Entry> {
    let mut entries: Vec<Entry> = entries.into_iter().map(Entry::from).collect();
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    entries
}
