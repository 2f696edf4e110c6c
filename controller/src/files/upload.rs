//! Streaming one file into a workspace.

use std::{
    fmt,
    io::{self, Write},
    path::PathBuf,
};

use napbox_files::NewFile;

use super::host::Awake;
use crate::error::{Doing, Result};

/// A file on its way into a workspace. Dropped unfinished, it leaves nothing.
pub struct Upload {
    file: NewFile,
    path: PathBuf,
    _awake: Option<Awake>,
}

impl Upload {
    pub(super) fn new(file: NewFile, path: PathBuf, awake: Option<Awake>) -> Self {
        Self {
            file,
            path,
            _awake: awake,
        }
    }

    /// Puts the file in its place.
    pub fn finish(self) -> Result<()> {
        self.file.finish().doing("write", &self.path)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Upload").field(&self.path).finish()
    }
}
