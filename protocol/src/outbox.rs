//! Writing to a peer that may be slow, without ever waiting for it.

use std::{
    io::{self, IoSlice},
    os::fd::AsFd,
};

use rustix::io::Errno;

/// What a non-blocking descriptor has not taken yet. Callers bound it by pausing their source until
/// it is empty.
#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    /// Whether all has been written.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Writes `head` and `body` straight from the caller's memory, and copies only what does not
    /// fit.
    pub fn send(&mut self, sink: impl AsFd, head: &[u8], body: &[u8]) -> io::Result<()> {
        let written = if self.is_empty() {
            write(sink, head, body)?
        } else {
            0
        };
        self.bytes
            .extend_from_slice(&head[written.min(head.len())..]);
        self.bytes
            .extend_from_slice(&body[written.saturating_sub(head.len())..]);
        Ok(())
    }

    /// Writes as much of the backlog as fits, and returns how much that was.
    pub fn flush(&mut self, sink: impl AsFd) -> io::Result<usize> {
        if self.is_empty() {
            return Ok(0);
        }
        let written = write(sink, &[], &self.bytes[self.sent..])?;
        self.sent += written;
        if self.sent * 2 >= self.bytes.len() {
            self.bytes.drain(..self.sent);
            self.sent = 0;
        }
        Ok(written)
    }

    /// How many bytes are waiting.
    pub fn len(&self) -> usize {
        self.bytes.len() - self.sent
    }
}

fn write(sink: impl AsFd, head: &[u8], body: &[u8]) -> io::Result<usize> {
    match rustix::io::writev(sink, &[IoSlice::new(head), IoSlice::new(body)]) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => Ok(result?),
    }
}
