//! One connection to a watchdog, as frames. A watchdog is not trusted to be well: frames are capped and checked.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use napbox_watchdog::{
    frame::{self, HEADER_LEN, Tag},
    protocol::Reply,
};
use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
};

const READ_AHEAD: usize = 4096;

pub(crate) struct Connection {
    pub frames: Frames,
    pub writer: OwnedWriteHalf,
}

pub(crate) struct Frames {
    reader: OwnedReadHalf,
    buffer: BytesMut,
}

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        let (reader, writer) = stream.into_split();
        Self { frames: Frames { reader, buffer: BytesMut::new() }, writer }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.writer.write_all(&frame::message(message)).await
    }

    /// The bare stream, and the bytes that were read from it past the last frame.
    pub fn into_stream(self) -> io::Result<(UnixStream, Bytes)> {
        Ok((self.frames.reader.reunite(self.writer).map_err(io::Error::other)?, self.frames.buffer.freeze()))
    }
}

impl Frames {
    /// `None` once the peer has gone. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Option<(Tag, Bytes)>> {
        loop {
            let header = self.buffer.first_chunk().copied().map(frame::parse_header).transpose()?;
            let missing = (HEADER_LEN + header.map_or(0, |(_, len)| len)).saturating_sub(self.buffer.len());
            if let (Some((tag, len)), 0) = (header, missing) {
                self.buffer.advance(HEADER_LEN);
                return Ok(Some((tag, self.buffer.split_to(len).freeze())));
            }
            // Reading far ahead would mean moving those bytes when the next large frame needs the room.
            let wanted = missing + READ_AHEAD;
            self.buffer.reserve(wanted);
            if !(&mut self.reader)
                .take(wanted as u64)
                .read_buf(&mut self.buffer)
                .await
                .is_ok_and(|read| read > 0)
            {
                return Ok(None);
            }
        }
    }

    pub async fn reply(&mut self) -> io::Result<Option<Reply>> {
        self.next().await?.map(|(_, payload)| frame::decode(&payload)).transpose()
    }
}
