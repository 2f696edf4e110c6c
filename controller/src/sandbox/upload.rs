//! Streaming one file into a workspace.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use super::{Draft, Room, Workspace};
use crate::error::{Doing, Result};

/// A file on its way into a workspace. Dropped unfinished, it leaves nothing.
pub struct Upload {
    workspace: Workspace,
    draft: Draft,
    name: PathBuf,
    length: u64,
    room: Room,
}

impl Upload {
    pub(super) fn new(workspace: Workspace, draft: Draft, name: PathBuf, room: Room) -> Self {
        Self { workspace, draft, name, length: 0, room }
    }

    /// Puts the file in its place.
    pub fn finish(self) -> Result<()> {
        self.draft.publish(&self.name).doing("write", &self.name)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.workspace.touch();
        self.room.grow_to(self.length + bytes.len() as u64)?;
        self.draft.file.write_all(bytes)?;
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
