//! A command's events as JSON, whose strings cannot hold half a character.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{CommandId, Error, Event, Exit, link::whole_characters, spec::keywords};

keywords! {
    /// How output is carried in a stream's `data`.
    Encoding {
        /// As text, with invalid bytes replaced.
        Text = "text",
        /// Byte for byte.
        Base64 = "base64",
    }
}

/// One event of a stream. A stream ends after `exit` or `error`, or for logs that are not followed,
/// after the output.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StreamEvent {
    /// The command runs. `input` names its standard input under `/v1/inputs`, if that is open.
    Start {
        id: CommandId,
        terminal: bool,
        input: Option<String>,
    },
    /// A run that asked for it waits, before its start or after its end. Until
    /// `/v1/runs/{name}/resume` its files are those of the sandbox `name`.
    Paused { name: String },
    /// Standard output. `offset` is where a later reader would resume.
    Stdout { data: String, offset: u64 },
    /// Standard error.
    Stderr { data: String, offset: u64 },
    /// So many bytes were no longer kept.
    Gap { missed: u64, offset: u64 },
    /// Something that the user may not expect.
    Warning { message: String },
    /// A run's outputs in base64, and those that could not be had. It comes just before `exit`.
    Files {
        files: BTreeMap<String, String>,
        missing: BTreeMap<String, String>,
    },
    /// The command ended.
    Exit(Exit),
    /// napbox failed.
    Error(Error),
}

/// Turns chunks of bytes into events, holding back a character that a chunk cuts in two.
pub struct Encoder {
    encoding: Encoding,
    offset: u64,
    unfinished: [Vec<u8>; 2],
}

impl Encoder {
    pub fn new(encoding: Option<Encoding>, offset: u64) -> Self {
        Self {
            encoding: encoding.unwrap_or(Encoding::Text),
            offset,
            unfinished: Default::default(),
        }
    }

    pub fn encode(&mut self, event: Event) -> Vec<StreamEvent> {
        match event {
            Event::Stdout(bytes) => self.output(0, &bytes, false).into_iter().collect(),
            Event::Stderr(bytes) => self.output(1, &bytes, false).into_iter().collect(),
            Event::Gap(missed) => {
                self.offset = self.offset.saturating_add(missed);
                vec![StreamEvent::Gap {
                    missed,
                    offset: self.offset,
                }]
            }
            Event::Exit(exit) => [
                self.output(0, &[], true),
                self.output(1, &[], true),
                Some(StreamEvent::Exit(exit)),
            ]
            .into_iter()
            .flatten()
            .collect(),
        }
    }

    fn output(&mut self, stream: usize, bytes: &[u8], is_last: bool) -> Option<StreamEvent> {
        self.offset = self.offset.saturating_add(bytes.len() as u64);
        let pending = &mut self.unfinished[stream];
        let data = if self.encoding == Encoding::Base64 {
            BASE64_STANDARD.encode(bytes)
        } else {
            pending.extend_from_slice(bytes);
            let rest = pending.split_off(if is_last {
                pending.len()
            } else {
                whole_characters(pending)
            });
            String::from_utf8_lossy(&std::mem::replace(pending, rest)).into_owned()
        };
        let offset = self.offset - pending.len() as u64;
        match stream {
            _ if data.is_empty() => None,
            0 => Some(StreamEvent::Stdout { data, offset }),
            _ => Some(StreamEvent::Stderr { data, offset }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_cut_changes_the_text(bytes in vec(prop_oneof![Just(b'a'), Just(0xe2), Just(0x82), Just(0xac), Just(0xf0), Just(0x9f)], 0..20), step in 1..5usize) {
            let mut encoder = Encoder::new(None, 0);
            let events = bytes.chunks(step).map(|chunk| Event::Stdout(chunk.to_vec().into())).chain([Event::Exit(Exit::default())]);
            let text: String = events.flat_map(|event| encoder.encode(event)).filter_map(|event| match event {
                StreamEvent::Stdout { data, .. } => Some(data),
                _ => None,
            }).collect();
            prop_assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }
}
