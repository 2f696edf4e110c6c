//! What a name in a workspace is.

use cap_std::fs::{Metadata, MetadataExt};
use serde::{Deserialize, Serialize};

use crate::spec::keywords;

keywords! {
    /// What a name in a workspace is.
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

/// A name in a workspace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Entry {
    /// Its last component.
    pub name: String,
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

impl Entry {
    pub(super) fn new(name: &std::ffi::OsStr, metadata: &Metadata) -> Self {
        let kinds = [
            (metadata.is_file(), EntryKind::File),
            (metadata.is_dir(), EntryKind::Folder),
            (metadata.is_symlink(), EntryKind::Symlink),
        ];
        let kind = kinds.into_iter().find(|(is, _)| *is).map_or(EntryKind::Other, |(_, kind)| kind);
        let name = name.to_string_lossy().into_owned();
        Self {
            name,
            kind,
            target: None,
            size: metadata.len(),
            mode: metadata.mode() & 0o7777,
            modified_ms: metadata
                .mtime()
                .saturating_mul(1000)
                .saturating_add(metadata.mtime_nsec() / 1_000_000),
        }
    }
}
