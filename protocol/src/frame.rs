//! Frames: a tag byte, a little-endian `u32` length, and that many bytes.

use std::io::{self, Read};

use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

/// Bytes before a frame's payload.
pub const HEADER_LEN: usize = 5;
/// The largest payload that either end accepts. It is above the kernel's limit on arguments plus
/// environment.
pub const MAX_PAYLOAD: usize = 8 << 20;
/// How many bytes of a stream go into one frame.
pub const CHUNK: usize = 256 << 10;

/// What a frame's payload is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    /// A postcard-encoded message.
    Message = 0,
    /// Raw standard output.
    Stdout = 1,
    /// Raw standard error.
    Stderr = 2,
    /// Raw standard input.
    Stdin = 3,
}

/// The header of a frame with `len` bytes of payload.
pub fn header(tag: Tag, len: usize) -> [u8; HEADER_LEN] {
    let [a, b, c, d] = u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes();
    [tag as u8, a, b, c, d]
}

/// The tag and payload length in a header. Refuses unknown tags and lengths past [`MAX_PAYLOAD`].
pub fn parse_header([tag, len @ ..]: [u8; HEADER_LEN]) -> io::Result<(Tag, usize)> {
    let tag = [Tag::Message, Tag::Stdout, Tag::Stderr, Tag::Stdin]
        .get(usize::from(tag))
        .copied();
    match (tag, u32::from_le_bytes(len) as usize) {
        (Some(tag), len @ ..=MAX_PAYLOAD) => Ok((tag, len)),
        _ => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "malformed or oversized frame",
        )),
    }
}

/// A value as postcard bytes, with no header.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("protocol types always serialize")
}

/// The reverse of [`encode`].
pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> io::Result<T> {
    postcard::from_bytes(payload).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Reads a field that was added at the very end of a message or a file. Earlier writers stop short
/// of it, and earlier readers never get that far.
pub fn added<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    source: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(source).unwrap_or_default())
}

/// Stores a field with its length, so that its type can have fields [`added`] wherever it stands.
pub mod nested {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    /// For `#[serde(with)]`.
    pub fn serialize<S: Serializer>(value: &impl Serialize, sink: S) -> Result<S::Ok, S::Error> {
        sink.serialize_bytes(&super::encode(value))
    }

    /// For `#[serde(with)]`.
    pub fn deserialize<'de, D: Deserializer<'de>, T: de::DeserializeOwned>(
        source: D,
    ) -> Result<T, D::Error> {
        super::decode(<&[u8]>::deserialize(source)?).map_err(de::Error::custom)
    }
}

/// A whole frame that holds `value`.
pub fn message(value: &impl Serialize) -> Vec<u8> {
    let payload = encode(value);
    [&header(Tag::Message, payload.len())[..], &payload].concat()
}

/// Reads one frame from a blocking reader into `payload`.
pub fn read(mut source: impl Read, payload: &mut Vec<u8>) -> io::Result<Tag> {
    let mut header = [0; HEADER_LEN];
    source.read_exact(&mut header)?;
    let (tag, length) = parse_header(header)?;
    payload.resize(length, 0);
    source.read_exact(payload)?;
    Ok(tag)
}

/// Assembles frames from a non-blocking reader. It never reads past a frame's end, so the
/// connection can change hands between frames.
#[derive(Debug, Default)]
pub struct Inbox {
    partial: Vec<u8>,
}

impl Inbox {
    /// The next frame, or `None` if the reader would block first. The end of the stream is an
    /// error.
    pub fn read(&mut self, mut source: impl Read) -> io::Result<Option<(Tag, Vec<u8>)>> {
        loop {
            let header = self
                .partial
                .first_chunk()
                .copied()
                .map(parse_header)
                .transpose()?;
            let missing = HEADER_LEN + header.map_or(0, |(_, len)| len) - self.partial.len();
            if let (Some((tag, _)), 0) = (header, missing) {
                self.partial.drain(..HEADER_LEN);
                return Ok(Some((tag, std::mem::take(&mut self.partial))));
            }
            self.partial.reserve(missing.min(CHUNK));
            match source
                .by_ref()
                .take(missing as u64)
                .read_to_end(&mut self.partial)
            {
                Ok(read) if read < missing => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::net::UnixStream};

    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::messages::{Input, Reply, Request};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_survive_any_split(payloads in vec(vec(any::<u8>(), 0..200), 1..8), step in 1usize..50) {
            let wire: Vec<u8> =
                payloads.iter().flat_map(|p| [&header(Tag::Stdin, p.len())[..], p].concat()).collect();
            let (mut near, far) = UnixStream::pair().unwrap();
            far.set_nonblocking(true).unwrap();
            let mut inbox = Inbox::default();
            let mut seen = Vec::new();
            for piece in wire.chunks(step) {
                near.write_all(piece).unwrap();
                while let Some((_, payload)) = inbox.read(&far).unwrap() {
                    seen.push(payload);
                }
            }
            prop_assert_eq!(seen, payloads);
        }

        #[test]
        fn noise_never_decodes_to_more_than_it_holds(noise in vec(any::<u8>(), 0..64)) {
            let sizes = [
                decode::<Request>(&noise).map(|value| encode(&value).len()),
                decode::<Reply>(&noise).map(|value| encode(&value).len()),
                decode::<Input>(&noise).map(|value| encode(&value).len()),
            ];
            prop_assert!(sizes.into_iter().flatten().all(|size| size <= noise.len()));
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_header() {
        let error = Inbox::default()
            .read(&header(Tag::Message, MAX_PAYLOAD + 1)[..])
            .unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
