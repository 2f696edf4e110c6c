//! File calls, which [`crate::messages::Request::Files`] hands to a child of the watchdog's.
//!
//! The client sends one [`Operation`]. If that takes input, [`Tag::Stdin`] frames follow, and then
//! an empty one. The child answers with [`FileReply`] messages and [`Tag::Stdout`] frames, and ends
//! with `Done` or `Failed`, which may come before all the input has been read.
//!
//! [`Tag::Stdin`]: crate::frame::Tag::Stdin
//! [`Tag::Stdout`]: crate::frame::Tag::Stdout

use std::{
    ffi::OsStr,
    io,
    ops::Deref,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

/// A path, whether or not it is UTF-8.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RawPath(#[serde(with = "serde_bytes")] Vec<u8>);

impl From<&Path> for RawPath {
    fn from(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().to_vec())
    }
}

impl From<PathBuf> for RawPath {
    fn from(path: PathBuf) -> Self {
        path.as_path().into()
    }
}

impl Deref for RawPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

/// One file call.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// What it is about: an absolute path, one below `~`, or one relative to the workspace.
    pub path: RawPath,
    /// What is to be done.
    pub action: Action,
}

/// What is done at a path. Symlinks are followed, but where the action is on the name itself.
/// Whatever makes a name also makes the missing folders above it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Sends the file's entry, and then its bytes.
    Read {
        /// How many bytes to pass over.
        offset: u64,
    },
    /// Stores the input. An old file stays until the new one is whole.
    Write {
        /// The permission bits. With none, a file that is replaced keeps its own.
        mode: Option<u32>,
        /// The input's length, where that is known, so that too much is refused at once.
        length: Option<u64>,
        /// Whether a name that is taken is an error.
        exclusive: bool,
    },
    /// Sends its entry.
    Stat,
    /// Sends the entries of a folder whose paths match a glob. With none, all that it holds itself.
    List {
        /// Names are matched by `*`, `?`, `[a-z]` and `{a,b}`, and any depth of folders by `**`.
        glob: Option<String>,
        /// With no glob: whether to go into the folders too.
        recursive: bool,
    },
    /// Makes a folder.
    MakeFolder {
        /// Its permission bits.
        mode: Option<u32>,
    },
    /// Makes a symlink, in place of any file or symlink.
    Symlink {
        /// Where it leads.
        target: RawPath,
    },
    /// Moves it, in place of any file or empty folder.
    Rename {
        /// The new path.
        to: RawPath,
    },
    /// Removes a file, a symlink or a whole folder.
    Remove,
    /// Sends a tar archive in which it has its own name, or `.` if the path ends in `/.`.
    Pack {
        /// Packs only what matches below it, as if the path ended in `/.`.
        glob: Option<String>,
        /// Whether the reader understands GNU's sparse files.
        sparse: bool,
    },
    /// Unpacks the input, a tar archive, into this folder.
    Unpack {
        /// The archive's one top name. It is then placed as by `cp -a`: in the path if that is a
        /// folder or ends in `/`, and otherwise as the path.
        top: Option<RawPath>,
    },
}

impl Action {
    /// Whether the client sends bytes after the operation.
    pub fn takes_input(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::Unpack { .. })
    }

    /// Whether it leaves the files as they are.
    pub fn only_reads(&self) -> bool {
        matches!(
            self,
            Self::Read { .. } | Self::Stat | Self::List { .. } | Self::Pack { .. }
        )
    }
}

/// What the child sends, besides bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileReply {
    /// Some of the entries.
    Entries(Vec<FileEntry>),
    /// The call has succeeded.
    Done,
    /// The call has failed, whatever was sent before.
    Failed(FileError),
}

/// What a name is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    /// Its path below the folder that was listed, or else its name.
    pub path: RawPath,
    /// Its type.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When it last changed, in milliseconds since the Unix epoch.
    pub modified_ms: i64,
}

/// The types of file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symlink, with its target.
    Symlink(RawPath),
    /// A FIFO, socket or device.
    Other,
}

/// An I/O error in a form that means the same on every host, as error numbers do not.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileError {
    /// A position in [`KINDS`].
    kind: u8,
    message: String,
}

/// The kinds that cross the wire. Any other arrives as the first. Add only at the end.
const KINDS: [io::ErrorKind; 15] = [
    io::ErrorKind::Other,
    io::ErrorKind::NotFound,
    io::ErrorKind::PermissionDenied,
    io::ErrorKind::ReadOnlyFilesystem,
    io::ErrorKind::IsADirectory,
    io::ErrorKind::NotADirectory,
    io::ErrorKind::AlreadyExists,
    io::ErrorKind::DirectoryNotEmpty,
    io::ErrorKind::InvalidInput,
    io::ErrorKind::InvalidData,
    io::ErrorKind::InvalidFilename,
    io::ErrorKind::FileTooLarge,
    io::ErrorKind::StorageFull,
    io::ErrorKind::ResourceBusy,
    io::ErrorKind::CrossesDevices,
];

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        let kind = (0..).zip(KINDS).find(|(_, kind)| *kind == error.kind());
        Self {
            kind: kind.map_or(0, |(position, _)| position),
            message: error.to_string(),
        }
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        let kind = KINDS.get(usize::from(error.kind)).copied();
        Self::new(kind.unwrap_or(io::ErrorKind::Other), error.message)
    }
}
