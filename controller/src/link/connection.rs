//! One connection to a watchdog, as frames. A watchdog is not trusted to be well, so each is
//! checked.

use std::io::{self, Cursor};

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use napbox_protocol::frame::{self, HEADER_LEN, MAX_PAYLOAD, Tag};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::garbled;
use crate::error::{Error, Result};

pub(crate) struct Connection {
    pub frames: Frames,
    pub writer: OwnedWriteHalf,
}

pub(crate) struct Frames(FramedRead<OwnedReadHalf, LengthDelimitedCodec>);

pub(crate) struct Frame {
    pub tag: Tag,
    pub payload: Bytes,
}

impl Frame {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        frame::decode(&self.payload).map_err(garbled)
    }
}

impl Connection {
    pub fn new(stream: std::os::unix::net::UnixStream) -> Result<Self> {
        let stream = stream
            .set_nonblocking(true)
            .and_then(|()| UnixStream::from_std(stream));
        let (reader, writer) = stream
            .map_err(|error| Error::io("use a socket", &error))?
            .into_split();
        // The header stays with the frame, for its tag.
        let frames = LengthDelimitedCodec::builder()
            .length_field_offset(1)
            .little_endian()
            .length_adjustment(HEADER_LEN.cast_signed())
            .num_skip(0)
            .max_frame_length(MAX_PAYLOAD)
            .new_read(reader);
        Ok(Self {
            frames: Frames(frames),
            writer,
        })
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.writer.write_all(&frame::message(message)).await
    }

    /// The bytes that follow the last frame, in both directions.
    pub fn into_stream(self) -> impl AsyncRead + AsyncWrite + Send + Unpin + use<> {
        let parts = self.frames.0.into_parts();
        tokio::io::join(
            AsyncReadExt::chain(Cursor::new(parts.read_buf), parts.io),
            self.writer,
        )
    }
}

/// Sends `bytes` as one frame of input, with no copy.
pub(super) async fn send_input(writer: &mut OwnedWriteHalf, bytes: &[u8]) -> io::Result<()> {
    let header = frame::header(Tag::Stdin, bytes.len());
    writer
        .write_all_buf(&mut Buf::chain(&header[..], bytes))
        .await
}

impl Frames {
    /// `None` once the peer has gone. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Frame>> {
        let mut bytes = match self.0.next().await {
            Some(Ok(bytes)) => bytes.freeze(),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                return Err(garbled(error));
            }
            Some(Err(_)) | None => return Ok(None),
        };
        let mut header = [0; HEADER_LEN];
        bytes.copy_to_slice(&mut header);
        let (tag, _) = frame::parse_header(header).map_err(garbled)?;
        Ok(Some(Frame {
            tag,
            payload: bytes,
        }))
    }

    pub async fn message<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.next().await?.map(|frame| frame.decode()).transpose()
    }
}
