//! The messages. A connection opens with `(VERSION, Request)`; what follows depends on the request.
//!
//! postcard encodes variants and fields by position, so any change here needs a new [`VERSION`], but for a field
//! that is [`crate::frame::added`] at the very end.
//! [`Request::Status`], [`Request::Stop`] and their replies never change and are served across versions:
//! they are all that a controller needs to retire a watchdog that it cannot drive.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// The version of these messages and of [`crate::control::Settings`].
pub const VERSION: u16 = 1;

/// Names a command within its sandbox. The client picks it, so that it can cancel before any reply.
pub type CommandId = u32;

/// What a client wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Status`]. It is not activity.
    Status,
    /// Answered by [`Reply::Stopping`] and, at PID 1's exit, the end of the stream; or by [`Reply::Status`]
    /// if the condition does not hold.
    Stop(When),
    /// Restarts the idle clock. Answered by [`Reply::Status`].
    Touch,
    /// Reads the settings file again, then acts as [`Request::Touch`].
    Reload,
    /// Answered by [`Reply::Accepted`]. Nothing runs until the client then sends [`Input::Launch`], so a
    /// connection that ends sooner can safely be tried again.
    Exec(CommandInfo),
    /// Reads a command's output. Answered by [`Reply::Started`], output, and [`Reply::Exited`] or [`Reply::Done`].
    Watch(Watch),
    /// Signals a command's whole tree. With no signal, kills it and reports it as cancelled.
    Kill(CommandId, Option<i32>),
    /// Connects to a loopback port. After [`Reply::Done`] the connection carries raw bytes.
    Connect(u16),
    /// Holds every process still for as long as the connection lasts. Answered by [`Reply::Done`] once they are.
    Freeze,
    /// Takes a spare for as long as the connection lasts. Answered by [`Reply::Done`] or [`Reply::Taken`].
    Claim {
        /// Set by the spare's creator, who is served before anyone else.
        creator: bool,
    },
}

/// The condition of a [`Request::Stop`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    /// Whatever is running.
    Now,
    /// Only if nothing is running.
    NotBusy,
    /// Only if nothing is running and a deadline has passed.
    Due,
}

/// Where a reader starts and ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    /// The command.
    pub id: CommandId,
    /// How many bytes of both streams together to pass over.
    pub offset: u64,
    /// Whether to go on until the command ends.
    pub follow: bool,
}

/// What the watchdog answers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The sandbox's state.
    Status(Status),
    /// The sandbox is stopping, and takes no more work.
    Stopping,
    /// The request is of another version.
    Unsupported,
    /// The request was carried out.
    Done,
    /// The request failed for this reason.
    Failed(String),
    /// The command may be launched. Holds the time left until the hard deadline.
    Accepted(Option<Duration>),
    /// The command's program is running.
    Started {
        /// Whether it has a terminal.
        terminal: bool,
    },
    /// The command's program never ran.
    NotStarted(LaunchError),
    /// Output was dropped; the next byte has this offset.
    Gap(u64),
    /// The command has ended, and all its output has been sent.
    Exited {
        /// How.
        exit: Exit,
        /// Whether a process that it left behind can still write to its output.
        #[serde(deserialize_with = "crate::frame::added")]
        output_open: bool,
    },
    /// No live command has that id.
    UnknownCommand,
    /// Another client holds the spare.
    Taken,
}

/// What a command's client sends, besides raw standard input.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// Starts the command.
    Launch(Launch),
    /// Ends its standard input.
    CloseStdin,
    /// Resizes its terminal.
    Resize(TerminalSize),
}

/// What PID 1 knows of a command. Its environment and secrets reach only its keeper.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CommandInfo {
    /// Its id.
    pub id: CommandId,
    /// Its command line, shortened, for listings.
    pub label: String,
    /// When it was started, since the Unix epoch.
    pub started: Duration,
}

/// How to run a command.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// What to run.
    pub program: Program,
    /// Variables on top of the sandbox's.
    pub env: Vec<(String, String)>,
    /// Values to mask in the output.
    pub secrets: Vec<String>,
    /// The absolute working folder.
    pub cwd: String,
    /// How long until its tree is killed.
    pub timeout: Option<Duration>,
    /// The size of its terminal, if it gets one.
    pub terminal: Option<TerminalSize>,
    /// Whether the client will send input. If not, standard input is empty.
    pub stdin: bool,
    /// Whether the client leaves once it has started.
    pub detached: bool,
    /// Whether it gets [`REPORT_FD`].
    pub report: bool,
}

/// A descriptor whose contents come back as [`Exit::report`]. It is high, so that scripts do not reuse it.
pub const REPORT_FD: i32 = 199;

/// How much of a report comes back.
pub const MAX_REPORT: usize = 1 << 20;

/// A program of the image's, or file work that the watchdog does itself with the workload's uid.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Program {
    /// Places the [`crate::bundle::Bundle`] on standard input in the working folder.
    Unpack,
    /// Writes a bundle of these paths, of at most this many bytes, to standard output.
    Pack(Vec<String>, u64),
    /// A program and its arguments.
    Argv(Vec<Vec<u8>>),
}

/// An empty command line, which nothing runs.
impl Default for Program {
    fn default() -> Self {
        Self::Argv(Vec::new())
    }
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// Why a program never ran.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchError {
    /// The step that failed.
    pub step: Step,
    /// Linux's error number.
    pub errno: i32,
}

/// The steps of starting a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Making a process.
    Fork,
    /// Giving it pipes and the workload's identity.
    Prepare,
    /// Entering the working folder.
    Chdir,
    /// Executing the program.
    Exec,
}

/// How a command ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// Its exit code, or 128 plus the signal that killed it.
    pub code: i32,
    /// That signal.
    pub signal: Option<i32>,
    /// What the watchdog cut it short for.
    pub cause: Option<Cause>,
    /// Whether the kernel killed one of its processes for lack of memory.
    pub oom_killed: bool,
    /// How long it ran.
    pub duration: Duration,
    /// What it wrote to [`REPORT_FD`].
    pub report: Vec<u8>,
}

/// Why the watchdog ended a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// Its timeout passed.
    Timeout,
    /// A client cancelled it.
    Cancelled,
    /// The sandbox passed its disk limit.
    Disk,
    /// The sandbox stopped.
    Stopped(StopReason),
}

/// Why a sandbox stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    /// Nothing ran for the idle timeout.
    Idle,
    /// Its lifetime ended.
    Lifetime,
    /// It was told to, by napbox or by a signal.
    Requested,
    /// The kernel killed the watchdog for lack of memory.
    Oom,
    /// It ended without a word: killed from outside, or by a reboot.
    Crashed,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idle => "idle",
            Self::Lifetime => "lifetime",
            Self::Requested => "requested",
            Self::Oom => "oom",
            Self::Crashed => "crashed",
        })
    }
}

/// A running sandbox's state.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Whether anything but the watchdog is alive.
    pub busy: bool,
    /// The commands that have live processes, each with whether its first process has exited.
    pub commands: Vec<(CommandInfo, bool)>,
    /// The names of the first few processes that no command accounts for.
    pub strangers: Vec<String>,
    /// Time until the idle deadline, unless it is busy or has none.
    pub idle_left: Option<Duration>,
    /// Time until the lifetime ends.
    pub lifetime_left: Option<Duration>,
    /// Time until it stops whatever runs.
    pub hard_left: Option<Duration>,
    /// Bytes of memory in use, where the cgroup says.
    pub memory_used: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::encode;

    #[test]
    fn the_messages_that_cross_versions_keep_their_bytes() {
        assert_eq!(encode(&(1u16, Request::Status)), [1, 0]);
        assert_eq!(encode(&(1u16, Request::Stop(When::NotBusy))), [1, 1, 1]);
        assert_eq!(encode(&Reply::Status(Status::default())), [0; 8]);
        assert_eq!(encode(&Reply::Stopping), [1]);
        assert_eq!(encode(&Reply::Unsupported), [2]);
    }
}
