//! A command's events as JSON, whose strings cannot hold half a character.

use serde::{Deserialize, Serialize};

use crate::{Event, Exit};

/// One event of a stream.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StreamEvent {
    /// Standard output. `offset` is where a later reader would resume.
    Stdout { data: String, offset: u64 },
    /// Standard error.
    Stderr { data: String, offset: u64 },
    /// So many bytes were no longer kept.
    Gap { missed: u64, offset: u64 },
    /// The command ended.
    Exit(Exit),
}

/// Turns chunks of bytes into text, holding back a character that a chunk cuts in two.
#[derive(Default)]
pub struct Encoder {
    offset: u64,
    unfinished: [Vec<u8>; 2],
}

impl Encoder {
    pub fn at(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    pub fn encode(&mut self, event: Event) -> Vec<StreamEvent> {
        match event {
            Event::Stdout(bytes) => self.text(0, &bytes, false).into_iter().collect(),
            Event::Stderr(bytes) => self.text(1, &bytes, false).into_iter().collect(),
            Event::Gap(missed) => {
                self.offset = self.offset.saturating_add(missed);
                vec![StreamEvent::Gap { missed, offset: self.offset }]
            }
            Event::Exit(exit) => {
                [self.text(0, &[], true), self.text(1, &[], true), Some(StreamEvent::Exit(exit))]
                    .into_iter()
                    .flatten()
                    .collect()
            }
        }
    }

    fn text(&mut self, stream: usize, bytes: &[u8], is_last: bool) -> Option<StreamEvent> {
        self.offset = self.offset.saturating_add(bytes.len() as u64);
        let pending = &mut self.unfinished[stream];
        pending.extend_from_slice(bytes);
        let whole = if is_last { pending.len() } else { crate::sandbox::whole_characters(pending) };
        let data = String::from_utf8_lossy(&pending[..whole]).into_owned();
        pending.drain(..whole);
        let offset = self.offset - pending.len() as u64;
        (whole > 0).then(|| {
            if stream == 0 {
                StreamEvent::Stdout { data, offset }
            } else {
                StreamEvent::Stderr { data, offset }
            }
        })
    }
}
