//! Running source code or a command in one call: in a warm sandbox that is wiped afterwards, or in a session.

mod session;
mod source;
pub(crate) mod stage;
pub(crate) mod transfer;

use std::{
    ops::{Deref, DerefMut},
    path::PathBuf,
};

use napbox_watchdog::bundle::Item;
use serde::Serialize;

use self::{source::ScriptFile, transfer::Inbound};

pub use self::{source::Code, stage::Stage, transfer::Fetched};
use crate::{
    error::Result,
    fleet::Fleet,
    sandbox::{Command, Output, Process},
    spec::Options,
};

/// Where a run happens.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Place {
    /// In a warm sandbox, which is wiped afterwards.
    #[default]
    Pooled,
    /// In a new container, which is removed afterwards.
    Fresh,
    /// In the session of its runtime: the sandbox `session-RUNTIME`.
    Persistent,
    /// In this named sandbox, which is created if need be.
    Named(String),
}

/// One run: what, where, and which files go in and out.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Run {
    pub(crate) code: Option<Code>,
    pub(crate) command: Command,
    pub(crate) options: Options,
    pub(crate) place: Place,
    pub(crate) inputs: Vec<(PathBuf, Inbound)>,
    pub(crate) outputs: Vec<(PathBuf, Option<PathBuf>)>,
    /// Whether a session drops the variables that the code sets.
    pub(crate) forgets_variables: bool,
}

impl Run {
    /// Runs source code. Its timeout is 30 seconds unless one is set.
    pub fn code(code: Code) -> Self {
        Self { code: Some(code), ..Self::default() }
    }

    /// Runs a command.
    pub fn command(command: Command) -> Self {
        Self { command, ..Self::default() }
    }

    /// Sets how it runs: `run.with(|command| command.timeout(..).stdin(..))`.
    pub fn with(self, change: impl FnOnce(Command) -> Command) -> Self {
        Self { command: change(self.command), ..self }
    }

    /// Sets the sandbox's options. A one-off run gets exactly these; a session applies only those given.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Sets where it runs.
    pub fn place(self, place: Place) -> Self {
        Self { place, ..self }
    }

    /// Writes a file in the workspace first.
    pub fn file(mut self, path: impl Into<PathBuf>, contents: impl Into<Vec<u8>>) -> Self {
        self.inputs.push((path.into(), Inbound::Item(Item::File(0o644, contents.into().into()))));
        self
    }

    /// Copies a file or folder of the host's into the workspace first. A `path` that ends in `/` receives it by name.
    pub fn copy_in(mut self, source: impl Into<PathBuf>, path: impl Into<PathBuf>) -> Self {
        self.inputs.push((path.into(), Inbound::Host(source.into())));
        self
    }

    /// Reads a file, or all files of a folder, into [`Fetched::files`] afterwards, however the run ended.
    pub fn fetch(mut self, path: impl Into<PathBuf>) -> Self {
        self.outputs.push((path.into(), None));
        self
    }

    /// Copies a file or folder to the host afterwards. A `destination` that ends in `/` receives it by name.
    pub fn copy_out(mut self, path: impl Into<PathBuf>, destination: impl Into<PathBuf>) -> Self {
        self.outputs.push((path.into(), Some(destination.into())));
        self
    }
}

/// A run that has started. Read it as its [`Process`], then [`finish`](Self::finish) it. Dropping it cancels it.
pub struct Running {
    process: Process,
    _script: Option<ScriptFile>,
    stage: Stage,
}

impl Deref for Running {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Running {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Running {
    /// Saves a session's variables, brings the outputs back, and gives the sandbox up.
    pub async fn finish(self) -> Result<Fetched> {
        let Self { process, _script: script, stage } = self;
        let report = process.report().to_vec();
        drop((process, script));
        stage.finish(&report).await
    }
}

/// A finished run.
#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Ran {
    /// How it ended, and what it printed.
    #[serde(flatten)]
    pub output: Output,
    /// The files that it left.
    #[serde(flatten)]
    pub fetched: Fetched,
}

impl Fleet {
    /// Runs to the end, and collects the output.
    pub async fn run(&self, run: Run) -> Result<Ran> {
        let mut running = self.start(run).await?;
        let output = running.collect().await?;
        Ok(Ran { output, fetched: running.finish().await? })
    }

    /// Starts a run, to stream its output. Getting images and packages does not count against its timeout.
    pub async fn start(&self, run: Run) -> Result<Running> {
        self.stage(run).await?.start().await
    }
}
