//! What is kept of commands that no client saw to their end: one file each, in the control folder.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    control::{read, replace},
    frame::{self, Tag},
    messages::{CommandId, CommandInfo, Exit},
};

/// The journal's subfolder. Its name carries the format's version.
pub const FOLDER: &str = "commands-1";
/// How many ended commands are kept.
pub const KEPT: usize = 64;

/// One of a command's two outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output, and all that a terminal shows.
    Stdout,
    /// Standard error.
    Stderr,
}

impl From<Stream> for Tag {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Stdout => Self::Stdout,
            Stream::Stderr => Self::Stderr,
        }
    }
}

/// A command's entry.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The command.
    pub info: CommandInfo,
    /// How it ended. An entry with none, whose command is not running, was lost.
    pub exit: Option<Exit>,
    /// The offset of the first byte of `output`.
    pub offset: u64,
    /// Its last output.
    pub output: Vec<(Stream, ByteBuf)>,
    /// Whether a process that it left behind could still write to its output when it ended.
    #[serde(deserialize_with = "frame::added")]
    pub output_open: bool,
}

fn path(control: &Path, id: CommandId) -> PathBuf {
    control.join(FOLDER).join(format!("{id:08x}"))
}

impl Entry {
    /// Reads the entry of `id`.
    fn load(control: &Path, id: CommandId) -> io::Result<Self> {
        read(&path(control, id))
    }

    /// Writes it.
    pub fn save(&self, control: &Path) -> io::Result<()> {
        replace(&path(control, self.info.id), &frame::encode(self))
    }

    /// Drops all but the last `bytes` of the output.
    pub fn shorten(&mut self, bytes: usize) {
        let mut room = bytes;
        for (_, bytes) in self.output.iter_mut().rev() {
            let dropped = bytes.len().saturating_sub(room);
            bytes.drain(..dropped);
            self.offset += dropped as u64;
            room = if dropped > 0 {
                0
            } else {
                room.saturating_sub(bytes.len() + 2)
            };
        }
        self.output.retain(|(_, bytes)| !bytes.is_empty());
    }
}

/// Which entries are wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    /// All, without their output.
    All,
    /// This command's, with its output.
    One(CommandId),
}

/// The entries that answer `query`.
pub fn find(control: &Path, query: Query) -> Vec<Entry> {
    match query {
        Query::One(id) => Entry::load(control, id).into_iter().collect(),
        Query::All => {
            let entries = ids(control)
                .into_iter()
                .filter_map(|id| Entry::load(control, id).ok());
            entries
                .map(|entry| Entry {
                    output: Vec::new(),
                    ..entry
                })
                .collect()
        }
    }
}

/// The ids that have an entry, the most recently written first.
fn ids(control: &Path) -> Vec<CommandId> {
    let files = fs::read_dir(control.join(FOLDER))
        .into_iter()
        .flatten()
        .flatten();
    let mut dated: Vec<_> = files
        .filter_map(|file| {
            let id = CommandId::from_str_radix(file.file_name().to_str()?, 16).ok()?;
            Some((file.metadata().ok()?.modified().ok()?, id))
        })
        .collect();
    dated.sort_unstable();
    dated.into_iter().rev().map(|(_, id)| id).collect()
}

/// Removes all but the latest [`KEPT`] entries of commands that are not running.
pub fn prune(control: &Path, running: impl Fn(CommandId) -> bool) {
    for id in ids(control)
        .into_iter()
        .filter(|id| !running(*id))
        .skip(KEPT)
    {
        let _ = fs::remove_file(path(control, id));
    }
}
