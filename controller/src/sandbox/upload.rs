//! Streaming one file into a workspace.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use super::{Draft, Workspace, copy::BLOCK};
use crate::error::{Doing, Result};

/// A file on its way into a workspace. Dropped unfinished, it leaves nothing.
pub struct Upload {
    draft: Draft,
    name: PathBuf,
    length: u64,
    spent: Spent,
}

/// The room that an upload has taken, which counts as in flight until this is dropped.
struct Spent {
    workspace: Workspace,
    bytes: u64,
}

impl Upload {
    pub(super) fn new(workspace: Workspace, draft: Draft, name: PathBuf) -> Self {
        Self { draft, name, length: 0, spent: Spent { workspace, bytes: 0 } }
    }

    /// Puts the file in its place.
    pub fn finish(self) -> Result<()> {
        self.draft.publish(&self.name).doing("write", &self.name)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Spent { workspace, bytes: spent } = &mut self.spent;
        workspace.touch();
        let blocks = (self.length + bytes.len() as u64).next_multiple_of(BLOCK);
        workspace
            .allowance()
            .iter()
            .try_for_each(|allowance| allowance.spend(blocks.saturating_sub(*spent)))?;
        *spent = blocks.max(*spent);
        self.draft.file.write_all(bytes)?;
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Spent {
    fn drop(&mut self) {
        if let Some(allowance) = self.workspace.allowance() {
            allowance.settle(self.bytes);
        }
    }
}
