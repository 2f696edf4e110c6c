//! The messages. A connection opens with `(VERSION, Request)`; what follows depends on the request.
//!
//! postcard encodes variants and fields by position. So within a version a message grows only by a
//! variant at its end, to which an older watchdog answers [`Reply::Unsupported`], or by a field
//! that is [`crate::frame::added`] at the very end.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    frame, journal,
    settings::{Ids, Settings},
};

/// The version of these messages.
pub const VERSION: u16 = 2;

/// Names a command within its sandbox. The client picks it, so that it can cancel before any reply.
pub type CommandId = u32;

/// What a client wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Status`]. It is not activity.
    Status,
    /// Answered by [`Reply::Stopping`] and, at PID 1's exit, the end of the stream; or by
    /// [`Reply::Status`] if the condition does not hold.
    Stop(When),
    /// Restarts the idle clock. Answered by [`Reply::Status`].
    Touch,
    /// Replaces the settings, and restarts the idle clock. Answered by [`Reply::Configured`]. Until
    /// the first, the deadlines of the watchdog's arguments hold, and it takes no work.
    Configure(Box<Settings>),
    /// Answered by [`Reply::Accepted`]. Nothing runs until the client then sends [`Input::Launch`],
    /// so a connection that ends sooner can safely be tried again.
    Exec(CommandInfo),
    /// Reads a command's output. Answered by [`Reply::Started`], output, and [`Reply::Exited`] or
    /// [`Reply::Done`].
    Watch(Watch),
    /// Signals a command's whole tree. With no signal, kills it and reports it as cancelled.
    Kill(CommandId, Option<i32>),
    /// Connects to a loopback port. After [`Reply::Done`] the connection carries raw bytes.
    Connect(u16),
    /// Holds every process still for as long as the connection lasts. Answered by [`Reply::Done`]
    /// once they are.
    Freeze,
    /// Takes a spare for as long as the connection lasts. Answered by [`Reply::Done`] or
    /// [`Reply::Taken`].
    Claim {
        /// Set by the spare's creator, who is served before anyone else.
        creator: bool,
    },
    /// Answered by [`Reply::Done`], after which the connection carries one [`crate::files`] call,
    /// made as this user or else as the sandbox's own.
    Files(Option<Ids>),
    /// Answered by a [`Reply::Entry`] for each that the journal has, and then [`Reply::Done`].
    History(journal::Query),
    /// Answered by [`Reply::Pong`]. It is not activity.
    Ping,
    /// Makes the sandbox busy for as long as the connection lasts, as during a call to a resident.
    /// Answered by [`Reply::Done`].
    Hold,
}

impl Request {
    /// Whether it has had the same bytes and meaning since version 1. These are what it takes to
    /// see the work of an older watchdog to its end.
    pub fn is_in_every_version(&self) -> bool {
        matches!(
            self,
            Self::Status
                | Self::Stop(_)
                | Self::Touch
                | Self::Watch(_)
                | Self::Kill(..)
                | Self::Connect(_)
                | Self::Freeze
        )
    }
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
        #[serde(deserialize_with = "frame::added")]
        output_open: bool,
    },
    /// No live command has that id.
    UnknownCommand,
    /// Another client holds the spare.
    Taken,
    /// The watchdog has no settings yet, as after a start that no controller made.
    Unconfigured,
    /// The settings are in force. Holds the limits that the kernel enforces.
    Configured(CgroupLimits),
    /// One entry of the journal.
    Entry(Box<journal::Entry>),
    /// The watchdog lives.
    Pong {
        /// Whether the proxy of its filtered network has died.
        proxy_lost: bool,
    },
    /// What the proxy refused while the command ran. It comes just before [`Reply::Exited`].
    Refused(Vec<String>),
}

/// The limits that the watchdog finds in its own cgroup. Each is `None` where none is in force.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupLimits {
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// Thousandths of a CPU.
    pub millicpus: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u64>,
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
    /// The program and its arguments.
    pub argv: Vec<Vec<u8>>,
    /// Who runs it, if not the sandbox's own user.
    pub user: Option<Ids>,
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

/// A descriptor whose contents come back as [`Exit::report`]. It is high, so that scripts do not
/// reuse it.
pub const REPORT_FD: i32 = 199;

/// How much of a report comes back.
pub const MAX_REPORT: usize = 1 << 20;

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
    /// The commands that have live processes.
    pub commands: Vec<LiveCommand>,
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
    /// What it has used.
    #[serde(deserialize_with = "frame::added")]
    pub usage: Usage,
    /// The residents that are running.
    #[serde(deserialize_with = "frame::added")]
    pub residents: Vec<CommandInfo>,
}

/// A command that has live processes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LiveCommand {
    /// The command.
    pub info: CommandInfo,
    /// Whether its first process has exited, and only those that it started live on.
    pub first_exited: bool,
}

/// What a sandbox has used. Each is `None` where it is not known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Bytes of disk, at the last measurement.
    pub disk: Option<u64>,
    /// CPU time since the start.
    pub cpu: Option<Duration>,
    /// The most bytes of memory at any one time.
    pub memory_peak: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::encode;

    #[test]
    fn the_messages_that_cross_versions_keep_their_bytes() {
        assert_eq!(encode(&(1u16, Request::Status)), [1, 0]);
        assert_eq!(encode(&(1u16, Request::Stop(When::NotBusy))), [1, 1, 1]);
        assert_eq!(encode(&Request::Touch), [2]);
        assert_eq!(
            encode(&Request::Watch(Watch {
                id: 7,
                offset: 8,
                follow: true
            })),
            [5, 7, 8, 1]
        );
        assert_eq!(encode(&Request::Kill(7, None)), [6, 7, 0]);
        assert_eq!(encode(&Request::Connect(80)), [7, 80]);
        assert_eq!(encode(&Request::Freeze), [8]);
        assert_eq!(
            frame::decode::<Reply>(&[0; 8]).unwrap(),
            Reply::Status(Status::default())
        );
        assert_eq!(encode(&Reply::Stopping), [1]);
        assert_eq!(encode(&Reply::Unsupported), [2]);
    }
}
