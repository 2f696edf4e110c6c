//! A sandbox's files, wherever they are: through its watchdog, straight on this host, or on a
//! server.

mod allowance;
mod claim;
mod copy;
mod destination;
mod entry;
mod host;
mod upload;
mod workspace;

use std::{fmt, io, path::Path, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use napbox_protocol::{
    files::{Action, Operation},
    frame::CHUNK,
};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

#[cfg(feature = "cli")]
pub(crate) use self::destination::save;
pub(crate) use self::{
    allowance::{Allowance, Counted},
    copy::Download,
    destination::check_destination,
    host::{HostFiles, HostFolders, open_folder, remove_tree},
};
pub use self::{
    entry::{Entry, EntryKind},
    upload::Upload,
    workspace::Workspace,
};
use crate::{
    error::{Error, ErrorKind, Result},
    link::files::Outcome,
    streams::{self, Chunks},
};

/// Carries out file calls.
#[async_trait]
pub(crate) trait FileService: Send + Sync {
    /// There is `input` if the action takes any.
    async fn call(&self, operation: Operation, input: Option<Chunks>) -> Result<Outcome>;

    /// The files on this host, if the call can be made on them.
    fn on_host(&self, _operation: &Operation) -> Option<HostFiles> {
        None
    }
}

/// A sandbox's files, with the rights of its user.
///
/// A path is absolute, or starts with `~` for the home, or is relative to the workspace. Symlinks
/// and `..` mean what they do inside. A stopped sandbox is started, unless this host sees the path.
#[derive(Clone)]
pub struct Files(Arc<dyn FileService>);

pub(crate) fn operation(path: impl AsRef<Path>, action: Action) -> Operation {
    Operation {
        path: path.as_ref().into(),
        action,
    }
}

fn incomplete() -> Error {
    Error::new(
        ErrorKind::Unresponsive,
        "the answer to a file call is not complete",
    )
}

impl Outcome {
    pub(crate) fn entry(&mut self) -> Result<Entry> {
        self.entries.pop().map(Entry::from).ok_or_else(incomplete)
    }

    pub(crate) fn into_output(self) -> Result<Chunks> {
        self.output.ok_or_else(incomplete)
    }
}

impl Files {
    pub(crate) fn new(service: impl FileService + 'static) -> Self {
        Self(Arc::new(service))
    }

    pub(crate) async fn call(
        &self,
        operation: Operation,
        input: Option<Chunks>,
    ) -> Result<Outcome> {
        self.0.call(operation, input).await
    }

    async fn ask(&self, path: impl AsRef<Path>, action: Action) -> Result<Outcome> {
        self.call(operation(path, action), None).await
    }

    /// A file's contents.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let mut chunks = self
            .ask(path, Action::Read { offset: 0 })
            .await?
            .into_output()?;
        let mut contents = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            contents.extend_from_slice(&chunk);
        }
        Ok(contents)
    }

    /// Streams a file from `offset` on.
    pub async fn reader(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
    ) -> Result<impl AsyncRead + Send + Unpin + 'static> {
        let chunks = self
            .ask(path, Action::Read { offset })
            .await?
            .into_output()?;
        Ok(StreamReader::new(chunks.map_err(io::Error::other)))
    }

    /// Writes a file, making missing folders. An old one stays until the new one is whole.
    pub async fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let contents = Bytes::copy_from_slice(contents.as_ref());
        let action = Action::Write {
            mode: None,
            length: Some(contents.len() as u64),
            exclusive: false,
        };
        self.call(operation(path, action), Some(streams::once(contents)))
            .await
            .map(drop)
    }

    /// The same from a stream, in flat memory.
    pub async fn write_from(
        &self,
        path: impl AsRef<Path>,
        source: impl AsyncRead + Send + 'static,
    ) -> Result<()> {
        let chunks = ReaderStream::with_capacity(source, CHUNK)
            .map_err(|error| Error::io("read the source", &error));
        self.write_chunks(path.as_ref(), chunks.boxed()).await
    }

    async fn write_chunks(&self, path: &Path, chunks: Chunks) -> Result<()> {
        let action = Action::Write {
            mode: None,
            length: None,
            exclusive: false,
        };
        self.call(operation(path, action), Some(chunks))
            .await
            .map(drop)
    }

    /// What a path is, following symlinks.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<Entry> {
        self.ask(path, Action::Stat).await?.entry()
    }

    /// Whether a path leads to anything.
    pub async fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        match self.stat(path).await {
            Ok(_) => Ok(true),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// What a folder holds, by name.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Entry>> {
        self.entries(
            path.as_ref(),
            Action::List {
                glob: None,
                recursive: false,
            },
        )
        .await
    }

    /// All that is below a folder, by path. No symlink is followed.
    pub async fn list_all(&self, path: impl AsRef<Path>) -> Result<Vec<Entry>> {
        self.entries(
            path.as_ref(),
            Action::List {
                glob: None,
                recursive: true,
            },
        )
        .await
    }

    /// What is below a folder and matches a glob such as `**/*.{py,txt}`, by path. As in a shell, a
    /// name that starts with a dot is matched only by a dot.
    pub async fn glob(&self, path: impl AsRef<Path>, pattern: &str) -> Result<Vec<Entry>> {
        self.entries(
            path.as_ref(),
            Action::List {
                glob: Some(pattern.into()),
                recursive: false,
            },
        )
        .await
    }

    pub(crate) async fn entries(&self, path: &Path, action: Action) -> Result<Vec<Entry>> {
        Ok(entry::sorted(self.ask(path, action).await?.entries))
    }

    /// Makes a folder, and any missing above it.
    pub async fn mkdir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ask(path, Action::MakeFolder { mode: None })
            .await
            .map(drop)
    }

    /// Makes a symlink at `path`, in place of any file or symlink there.
    pub async fn symlink(&self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.ask(
            path,
            Action::Symlink {
                target: target.as_ref().into(),
            },
        )
        .await
        .map(drop)
    }

    /// Moves a file or folder, in place of any file or empty folder, also to another filesystem.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.ask(
            from,
            Action::Rename {
                to: to.as_ref().into(),
            },
        )
        .await
        .map(drop)
    }

    /// Removes a file, a symlink or a whole folder.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ask(path, Action::Remove).await.map(drop)
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Files").finish_non_exhaustive()
    }
}
