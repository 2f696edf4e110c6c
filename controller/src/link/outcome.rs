//! What comes of a command.

use std::borrow::Cow;

use bytes::Bytes;
use napbox_protocol::messages::{self, Cause, StopReason};
use serde::{Deserialize, Serialize};

use super::capture::Overflow;
use crate::spec::keywords;

/// The status of a command that timed out, as `timeout(1)` has it.
const TIMED_OUT: i32 = 124;
/// For a command that was cut short and exited with 0 all the same: the statuses of SIGTERM and
/// SIGKILL.
const TERMINATED: i32 = 143;
const KILLED: i32 = 137;
/// The status of napbox's own failures.
const UNKNOWN: i32 = 125;

/// One thing that a running command did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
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
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Exit {
    /// Its status as a shell gives it: 128 plus the number of a signal that killed it, and 124 for
    /// a timeout. It is never 0 for a command that was cut short.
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
    /// Whether a process that it left running can still write to its output. What that writes later
    /// is not included.
    #[serde(default)]
    pub output_open: bool,
}

/// An end that nobody saw, and so no success.
impl Default for Exit {
    fn default() -> Self {
        Self {
            exit_code: UNKNOWN,
            signal: None,
            timed_out: false,
            cancelled: false,
            oom_killed: false,
            cut_off: None,
            duration_ms: 0,
            output_open: false,
        }
    }
}

impl Exit {
    /// The status for a script to go by.
    pub fn status(&self) -> i32 {
        self.exit_code
    }
    /// Whether it ran to its end and exited with 0.
    pub fn success(&self) -> bool {
        self.exit_code == 0
    }

    /// What ended it, in words, if that was not its own doing.
    pub fn explanation(&self) -> Option<&'static str> {
        Some(match self.cut_off {
            Some(Cutoff::Lifetime) => "the sandbox reached its hard deadline; raise --lifetime",
            Some(Cutoff::Stop) => "the sandbox was stopped",
            Some(Cutoff::Disk) => {
                "the sandbox passed its disk limit, or its host is short of space; \
                 delete some files or raise --disk"
            }
            None if self.timed_out => "the command timed out; raise --timeout",
            None if self.cancelled => "the command was cancelled",
            None if self.oom_killed => {
                "a process was killed because the sandbox ran out of memory; raise --memory"
            }
            None => return None,
        })
    }
}

impl Exit {
    pub(crate) fn reported(exit: &messages::Exit, output_open: bool) -> Self {
        let exit_code = match (exit.cause, exit.code) {
            (Some(Cause::Timeout), _) => TIMED_OUT,
            (Some(Cause::Stopped(_)), 0) => TERMINATED,
            (Some(Cause::Disk), _) | (Some(_), 0) => KILLED,
            (_, code) => code,
        };
        Self {
            exit_code,
            output_open,
            signal: exit.signal,
            timed_out: exit.cause == Some(Cause::Timeout),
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
    /// Its standard output. Of one that is over the cap there are both ends, and a line that marks
    /// the gap.
    #[serde(serialize_with = "lossy")]
    #[cfg_attr(feature = "cli", schema(value_type = String))]
    pub stdout: Vec<u8>,
    /// Its standard error, likewise.
    #[serde(serialize_with = "lossy")]
    #[cfg_attr(feature = "cli", schema(value_type = String))]
    pub stderr: Vec<u8>,
    /// Whether any output is missing.
    pub truncated: bool,
    #[serde(skip)]
    overflows: [Overflow; 2],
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
    /// The ends of the streams are added with the exit.
    pub fn record(&mut self, event: Event, cap: usize) {
        let [stdout, stderr] = &mut self.overflows;
        match event {
            Event::Stdout(bytes) => self.truncated |= stdout.push(&mut self.stdout, &bytes, cap),
            Event::Stderr(bytes) => self.truncated |= stderr.push(&mut self.stderr, &bytes, cap),
            Event::Gap(_) => self.truncated = true,
            Event::Exit(exit) => {
                self.exit = exit;
                self.close();
            }
        }
    }

    /// Adds the ends of the streams that were over the cap.
    pub(super) fn close(&mut self) {
        let [stdout, stderr] = std::mem::take(&mut self.overflows);
        stdout.append_to(&mut self.stdout);
        stderr.append_to(&mut self.stderr);
    }
}
