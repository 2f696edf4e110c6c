//! What comes of a command.

use std::borrow::Cow;

use bytes::Bytes;
use napbox_watchdog::protocol::{self, Cause, StopReason};
use serde::{Deserialize, Serialize};

use crate::spec::keywords;

/// The status of a command that timed out, as `timeout(1)` has it.
const TIMED_OUT: i32 = 124;

/// One thing that a running command did.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    /// It wrote to standard output. A chunk may end inside a character.
    Stdout(Bytes),
    /// It wrote to standard error.
    Stderr(Bytes),
    /// This many bytes had left the buffer before this reader came for them.
    Gap(u64),
    /// It ended. This is the last event.
    Exit(Exit),
}

keywords! {
    /// What the sandbox cut a command short for.
    Cutoff {
        /// The hard deadline: the lifetime plus one idle timeout.
        Lifetime = "lifetime",
        /// Someone stopped the sandbox.
        Stop = "stop",
        /// The sandbox passed its disk limit.
        Disk = "disk",
    }
}

/// How a command ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Exit {
    /// Its status as a shell gives it: 128 plus the number of a signal that killed it, and 124 for a timeout.
    pub exit_code: i32,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// Whether its timeout killed it.
    pub timed_out: bool,
    /// Whether it was cancelled.
    pub cancelled: bool,
    /// Whether the kernel killed it, or a process of its tree, for lack of memory.
    pub oom_killed: bool,
    /// What the sandbox cut it short for.
    pub cut_off: Option<Cutoff>,
    /// How long it ran.
    pub duration_ms: u64,
}

impl Exit {
    /// The status for a script to go by: the command's own, but never 0 if it passed the disk limit.
    pub fn status(&self) -> i32 {
        if self.exit_code == 0 && self.cut_off == Some(Cutoff::Disk) { 137 } else { self.exit_code }
    }
    /// Whether it ran to its end and exited with 0.
    pub fn success(&self) -> bool {
        self.exit_code == 0 && self.cut_off.is_none() && !self.cancelled
    }

    /// What ended it, in words, if that was not its own doing.
    pub fn explanation(&self) -> Option<&'static str> {
        Some(match self.cut_off {
            Some(Cutoff::Lifetime) => "the sandbox reached its hard deadline; raise --lifetime",
            Some(Cutoff::Stop) => "the sandbox was stopped",
            Some(Cutoff::Disk) => "the sandbox passed its disk limit; delete some files or raise --disk",
            None if self.timed_out => "the command timed out; raise --timeout",
            None if self.cancelled => "the command was cancelled",
            None if self.oom_killed => {
                "a process was killed because the sandbox ran out of memory; raise --memory"
            }
            None => return None,
        })
    }
}

impl From<&protocol::Exit> for Exit {
    fn from(exit: &protocol::Exit) -> Self {
        let timed_out = exit.cause == Some(Cause::Timeout);
        Self {
            exit_code: if timed_out { TIMED_OUT } else { exit.code },
            signal: exit.signal,
            timed_out,
            cancelled: exit.cause == Some(Cause::Cancelled),
            oom_killed: exit.oom_killed,
            cut_off: match exit.cause {
                Some(Cause::Stopped(StopReason::Lifetime)) => Some(Cutoff::Lifetime),
                Some(Cause::Stopped(_)) => Some(Cutoff::Stop),
                Some(Cause::Disk) => Some(Cutoff::Disk),
                _ => None,
            },
            duration_ms: u64::try_from(exit.duration.as_millis()).unwrap_or(u64::MAX),
        }
    }
}

/// A command's end, with its collected output. In JSON the streams are text.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    #[serde(flatten)]
    pub exit: Exit,
    /// The start of its standard output.
    #[serde(serialize_with = "lossy")]
    #[cfg_attr(feature = "cli", schema(value_type = String))]
    pub stdout: Vec<u8>,
    /// The start of its standard error.
    #[serde(serialize_with = "lossy")]
    #[cfg_attr(feature = "cli", schema(value_type = String))]
    pub stderr: Vec<u8>,
    /// Whether any output is missing.
    pub truncated: bool,
    #[serde(skip)]
    full: [bool; 2],
}

fn lossy<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&String::from_utf8_lossy(bytes))
}

impl Output {
    /// Standard output as text.
    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Standard error as text.
    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }

    /// Takes in one event, keeping at most `cap` bytes of each stream and never half a character.
    pub fn record(&mut self, event: Event, cap: usize) {
        let (kept, full, bytes) = match event {
            Event::Stdout(bytes) => (&mut self.stdout, &mut self.full[0], bytes),
            Event::Stderr(bytes) => (&mut self.stderr, &mut self.full[1], bytes),
            Event::Gap(_) => return self.truncated = true,
            Event::Exit(exit) => return self.exit = exit,
        };
        let room = if *full { 0 } else { cap.saturating_sub(kept.len()) };
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
        if bytes.len() > room && !*full {
            (*full, self.truncated) = (true, true);
            kept.truncate(whole_characters(kept));
        }
    }
}

/// The length of `bytes` without a last UTF-8 character that is not finished.
pub(crate) fn whole_characters(bytes: &[u8]) -> usize {
    let tail =
        bytes[bytes.len().saturating_sub(3)..].utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    bytes.len()
        - if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_cap_keeps_the_longest_whole_prefix(text in "[aé€😀]{0,12}", cap in 0..40usize, step in 1..5usize) {
            let mut output = Output::default();
            for chunk in text.as_bytes().chunks(step) {
                output.record(Event::Stdout(Bytes::copy_from_slice(chunk)), cap);
            }
            let end = (0..=cap.min(text.len())).rfind(|end| text.is_char_boundary(*end)).unwrap();
            prop_assert_eq!(output.stdout_text(), &text[..end]);
            prop_assert_eq!(output.truncated, text.len() > cap);
        }
    }
}
