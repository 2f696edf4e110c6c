//! Sandboxes that stop themselves, on Docker or Podman.
//!
//! A [`Fleet`] is all the sandboxes of one state folder. Any number of processes may share it, and
//! any of them may exit at any moment: the deadlines are held by a watchdog inside each sandbox.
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
//! sandbox.files().write("name.txt", "world").await?;
//! let output = sandbox.exec(Command::shell("echo hello $(cat name.txt)")).await?;
//! assert_eq!(output.stdout, b"hello world\n");
//!
//! // A one-off run, in a warm sandbox that is wiped afterwards.
//! let ran = fleet.run(Run::code(Code::new("print(6 * 7)"))).await?;
//! assert_eq!(ran.output.stdout, b"42\n");
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod backend;
mod budget;
mod checkpoints;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

mod error;
mod files;
mod fleet;
pub mod host;
mod ids;
mod images;
#[cfg(test)]
mod layers;
mod link;
#[cfg(feature = "cli")]
mod mcp;
mod notice;
mod pool;
mod run;
mod sandboxes;
#[cfg(feature = "cli")]
mod server;
#[cfg(feature = "cli")]
mod service;
mod settings;
mod spec;
mod streams;
mod sweep;

pub use napbox_protocol::messages::{StopReason, TerminalSize};
pub use napbox_proxy::rules::HostRule;
pub use tokio_util::sync::CancellationToken;

pub use crate::{
    backend::{Capability, FleetEvent, engine::kit::WATCHDOG},
    checkpoints::Checkpoint,
    error::{Error, ErrorKind, Result},
    files::{Entry, EntryKind, Files, Upload, Workspace},
    fleet::Fleet,
    link::{Canceller, Command, CommandId, Cutoff, Event, Exit, Input, Output, Process},
    notice::Notice,
    run::{Code, Fetched, Place, Ran, Run, Running, Stage},
    sandboxes::{CommandState, CommandSummary, Created, Info, Outcome, Sandbox, State},
    settings::{Setting, Settings, Transport},
    spec::{
        Cpus, Isolation, Language, List, Manager, Mount, Network, Options, Package, Pair, Runtime,
        Size, Source, Span, Spec, Timeout, User,
    },
    sweep::{Action, Sweep, Swept},
};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
