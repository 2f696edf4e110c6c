//! The calling end of [`napbox_protocol::files`].

use std::{io, time::Duration};

use async_stream::try_stream;
use futures_util::StreamExt;
use napbox_protocol::{
    files::{Action, FileEntry, FileReply, Operation},
    frame::{self, CHUNK, Tag},
};
use rustix::net::sockopt;
use tokio::{io::AsyncWriteExt, net::unix::OwnedWriteHalf};

use super::{
    Connection,
    connection::{Frames, send_input},
    garbled,
};
use crate::{
    budget::Account,
    error::{Error, ErrorKind, Result},
    streams::Chunks,
};

/// The workload can stop the process that serves a call, and a checkpoint does.
const PATIENCE: Duration = Duration::from_secs(10 * 60);
const MAX_ENTRIES: usize = 1_000_000;
/// What an entry of a listing takes in memory, besides twice its bytes on the wire.
const ENTRY_COST: usize = 300;
const MAX_LISTING: usize = 256 << 20;

/// What a call gives back.
#[derive(Default)]
pub(crate) struct Outcome {
    pub entries: Vec<FileEntry>,
    /// The bytes that are read or packed. A failure among them ends them with an error.
    pub output: Option<Chunks>,
}

enum Received {
    Bytes(bytes::Bytes),
    Entries {
        entries: Vec<FileEntry>,
        size: usize,
    },
    Done,
}

/// The reading half of one call.
struct Call {
    frames: Frames,
    operation: Operation,
}

impl Call {
    async fn receive(&mut self) -> Result<Received> {
        let Some(frame) = self.frames.next().await? else {
            let message = format!(
                "the sandbox went away before it could {}",
                doing(&self.operation)
            );
            return Err(Error::new(ErrorKind::Lost, message)
                .fix("`napbox ls` says why a named sandbox stopped"));
        };
        if frame.tag == Tag::Stdout {
            return Ok(Received::Bytes(frame.payload));
        }
        match frame.decode()? {
            FileReply::Entries(entries) => Ok(Received::Entries {
                entries,
                size: frame.payload.len(),
            }),
            FileReply::Done => Ok(Received::Done),
            FileReply::Failed(error) => Err(failure(&self.operation, &error.into())),
        }
    }

    async fn receive_soon(&mut self) -> Result<Received> {
        tokio::time::timeout(PATIENCE, self.receive())
            .await
            .map_err(|_| {
                let message = format!(
                    "the sandbox has taken ten minutes to {}",
                    doing(&self.operation)
                );
                Error::new(ErrorKind::Unresponsive, message)
            })?
    }

    /// The rest of the output. It has `first` in front, and holds `writer` open.
    fn into_output(mut self, first: Option<bytes::Bytes>, writer: OwnedWriteHalf) -> Chunks {
        Box::pin(try_stream! {
            let _writer = writer;
            if let Some(bytes) = first {
                yield bytes;
            }
            loop {
                match self.receive_soon().await? {
                    Received::Bytes(bytes) => yield bytes,
                    Received::Done => return,
                    Received::Entries { .. } => Err(out_of_turn())?,
                }
            }
        })
    }
}

fn out_of_turn() -> Error {
    garbled(io::Error::other("a reply out of turn"))
}

/// Makes one call on a connection that the watchdog has handed to a child.
pub(crate) async fn call(
    connection: Connection,
    operation: Operation,
    input: Option<Chunks>,
    account: &Account,
) -> Result<Outcome> {
    let Connection { frames, mut writer } = connection;
    // A child that has failed has hung up, and its reply says why.
    let _ = writer.write_all(&frame::message(&operation)).await;
    let mut call = Call { frames, operation };
    if let Some(input) = input {
        // The answer may come before the input has ended.
        let received = tokio::select! {
            received = call.receive() => received,
            fed = feed(&mut writer, input) => match fed {
                Ok(()) => call.receive_soon().await,
                Err(error) => Err(error),
            },
        };
        return if let Received::Done = received? {
            Ok(Outcome::default())
        } else {
            Err(out_of_turn())
        };
    }
    let mut all = Vec::new();
    let mut listed = 0;
    loop {
        match call.receive_soon().await? {
            Received::Done => {
                return Ok(Outcome {
                    entries: all,
                    output: None,
                });
            }
            Received::Bytes(first) => {
                return Ok(Outcome {
                    entries: all,
                    output: Some(call.into_output(Some(first), writer)),
                });
            }
            Received::Entries { entries, .. }
                if matches!(call.operation.action, Action::Read { .. }) =>
            {
                return Ok(Outcome {
                    entries,
                    output: Some(call.into_output(None, writer)),
                });
            }
            Received::Entries { entries, size } => {
                account
                    .charge(entries.len() * ENTRY_COST + 2 * size)
                    .await?;
                all.extend(entries);
                listed += size;
                if all.len() > MAX_ENTRIES || listed > MAX_LISTING {
                    let error = Error::new(
                        ErrorKind::TooLarge,
                        "the listing has over a million names, or 256 MiB of them",
                    );
                    return Err(error.fix("list a smaller folder, or give a glob"));
                }
            }
        }
    }
}

/// Fails only for the input's own errors.
async fn feed(writer: &mut OwnedWriteHalf, mut input: Chunks) -> Result<()> {
    let _ = sockopt::set_socket_send_buffer_size(writer.as_ref(), 4 * CHUNK);
    while let Some(bytes) = input.next().await {
        for chunk in bytes?.chunks(CHUNK) {
            if send_input(writer, chunk).await.is_err() {
                return Ok(());
            }
        }
    }
    let _ = send_input(writer, &[]).await;
    Ok(())
}

fn doing(Operation { path, action }: &Operation) -> String {
    let path = if path.as_os_str().is_empty() {
        ".".into()
    } else {
        path.to_string_lossy()
    };
    match action {
        Action::Read { .. } | Action::Pack { .. } => format!("read {path}"),
        Action::Write { .. } => format!("write {path}"),
        Action::Stat => format!("find {path}"),
        Action::List { .. } => format!("list {path}"),
        Action::MakeFolder { .. } | Action::Symlink { .. } => format!("make {path}"),
        Action::Rename { to } => format!("rename {path} to {}", to.display()),
        Action::Remove => format!("remove {path}"),
        Action::Unpack { .. } => format!("copy to {path}"),
    }
}

/// The error of a call that the sandbox's files have refused.
pub(crate) fn failure(operation: &Operation, cause: &io::Error) -> Error {
    let mut error = Error::io(doing(operation), cause);
    match cause.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            error.kind = ErrorKind::PermissionDenied;
            error
                .fix("file calls have the rights of the sandbox's user: see `id` and `ls -l` in it")
        }
        io::ErrorKind::NotFound => error.fix("check the path in the sandbox"),
        // Nothing can be below a file.
        io::ErrorKind::NotADirectory if operation.action == Action::Stat => {
            error.with_kind(ErrorKind::NotFound)
        }
        io::ErrorKind::IsADirectory => {
            error.kind = ErrorKind::IsAFolder;
            error.fix("name a file in it")
        }
        io::ErrorKind::StorageFull => {
            error.kind = ErrorKind::TooLarge;
            error.fix(
                "a one-off workspace holds a quarter of --memory, \
                 and a read-only sandbox's /tmp an eighth",
            )
        }
        io::ErrorKind::InvalidData
        | io::ErrorKind::DirectoryNotEmpty
        | io::ErrorKind::ResourceBusy => {
            error.kind = ErrorKind::InvalidInput;
            error
        }
        _ => error,
    }
}
