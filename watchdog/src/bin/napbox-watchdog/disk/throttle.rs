//! Holding new commands to small files, in a sandbox that goes on growing past its limit.
//!
//! A throttle lasts for the whole command, and so breaks `rm -r out && make`. A sandbox that has
//! only just passed its limit therefore has none, and PID 1 watches it closely instead.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::SLACK;

/// More than the slack, so that a command which runs into it is also killed for its growth.
pub const LARGEST_FILE: u64 = 2 * SLACK;
/// How much commands that start over the limit may add between them, before they are killed, with
/// no throttle.
const TOLERATED: u64 = 4 << 20;
const FAR_OVER: i64 = -(160 << 20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Throttle {
    Off,
    SmallFiles,
    /// The command cannot undo this one.
    NoFiles,
}

impl Throttle {
    /// For a sandbox whose `room` is negative.
    pub fn choose(room: i64, added_while_over: u64) -> Self {
        if room < FAR_OVER {
            Self::NoFiles
        } else if added_while_over > TOLERATED {
            Self::SmallFiles
        } else {
            Self::Off
        }
    }

    /// For a child that is about to execute a program.
    pub fn apply(self) -> rustix::io::Result<()> {
        let limit = match self {
            Self::Off => return Ok(()),
            Self::SmallFiles => Rlimit {
                current: Some(LARGEST_FILE),
                ..getrlimit(Resource::Fsize)
            },
            Self::NoFiles => Rlimit {
                current: Some(0),
                maximum: Some(0),
            },
        };
        setrlimit(Resource::Fsize, limit)
    }

    /// The first line of the command's output, as programs explain a refused write badly or not at
    /// all.
    pub fn notice(self) -> Option<String> {
        let files = match self {
            Self::Off => return None,
            Self::SmallFiles => "no file of over 128 KiB",
            Self::NoFiles => "no file",
        };
        Some(format!(
            "napbox: the sandbox is over its disk limit or its host is short of space, so this command can write {files}; \
            delete files in a command of their own, or raise --disk"
        ))
    }
}
