//! Sandboxes that stop themselves, on Docker or Podman.
//!
//! A [`Fleet`] is all the sandboxes of one state folder. Any number of processes may share it, and any of
//! them may exit at any moment: the deadlines are held by a watchdog inside each sandbox.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use napbox::{Code, Command, Fleet, Options, Run, Size};
//!
//! # async fn example() -> napbox::Result<()> {
//! let fleet = Fleet::from_env()?;
//!
//! // A named sandbox: reused if one exists that has at least this much.
//! let options = Options::new().memory(Size::gib(1)).idle(Duration::from_secs(60));
//! let sandbox = fleet.create("job", &options).await?.sandbox;
//! sandbox.workspace()?.write("name.txt", "world")?;
//! let output = sandbox.exec(Command::shell("echo hello $(cat name.txt)")).await?;
//! assert_eq!(output.stdout, b"hello world\n");
//!
//! // A one-off run, in a warm sandbox that is wiped afterwards.
//! let ran = fleet.run(Run::code(Code::new("print(6 * 7)"))).await?;
//! assert_eq!(ran.output.stdout, b"42\n");
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

#[cfg(feature = "cli")]
mod api;
mod budget;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod code;
mod engine;
mod error;
mod fleet;
pub mod host;
#[cfg(feature = "cli")]
mod mcp;
mod notice;
mod sandbox;
#[cfg(feature = "cli")]
mod server;
mod settings;
mod spec;

pub use napbox_proxy::rules::HostRule;
pub use napbox_watchdog::protocol::{StopReason, TerminalSize};
pub use tokio_util::sync::CancellationToken;

pub use crate::{
    code::{Code, Fetched, Place, Ran, Run, Running, Stage},
    error::{Error, ErrorKind, Result},
    fleet::{
        Action, Capability, Checkpoint, CommandState, CommandSummary, Created, Fleet, FleetEvent, Info,
        Outcome, Sandbox, State, Sweep, Swept,
    },
    notice::Notice,
    sandbox::{
        Canceller, Command, CommandId, Cutoff, Entry, EntryKind, Event, Exit, Input, Output, Process, Upload,
        Workspace,
    },
    settings::{Setting, Settings, Transport},
    spec::{
        Cpus, Isolation, Language, List, Manager, Mount, Network, Options, Package, Pair, Runtime, Size,
        Source, Span, Spec, Timeout, User,
    },
};

/// The static watchdog that every sandbox runs, for use as the entrypoint of other containers.
pub static WATCHDOG: &[u8] = include_bytes!(concat!(env!("NAPBOX_GUEST"), "/napbox-watchdog"));

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
