//! Running source code or a command in one call: in a warm sandbox that is wiped afterwards, or in
//! a session.

mod inputs;
mod outputs;
mod runner;
mod script;
mod session;
mod source;
mod stage;

use std::{
    fmt,
    ops::{Deref, DerefMut},
    path::PathBuf,
    sync::Arc,
};

use async_trait::async_trait;
use serde::Serialize;

#[cfg(feature = "cli")]
pub(crate) use self::{
    inputs::deliver,
    outputs::{fetch, in_base64},
    stage::CODE_TIMEOUT,
};
pub(crate) use self::{
    inputs::{Contents, RunInput},
    outputs::RunOutput,
    runner::Runner,
};
pub use self::{outputs::Fetched, source::Code, stage::Stage};
use crate::{
    error::Result,
    files::Files,
    link::{Command, Output, Process},
    spec::Options,
};

/// Where a run happens.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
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
    pub(crate) inputs: Vec<RunInput>,
    pub(crate) outputs: Vec<RunOutput>,
    pub(crate) courier: Option<Arc<dyn Courier>>,
    /// Whether a session drops the variables that the code sets.
    pub(crate) forgets_variables: bool,
}

/// Someone elsewhere who brings a run's inputs and takes its outputs.
#[async_trait]
pub(crate) trait Courier: fmt::Debug + Send + Sync {
    /// Is called before the run starts, and again when it has ended. The run waits meanwhile.
    async fn visit(&self, files: &Files) -> Result<()>;
}

impl Run {
    /// Runs source code. Its timeout is 30 seconds unless one is set.
    pub fn code(code: Code) -> Self {
        Self {
            code: Some(code),
            ..Self::default()
        }
    }

    /// Runs a command.
    pub fn command(command: Command) -> Self {
        Self {
            command,
            ..Self::default()
        }
    }

    /// Sets how it runs: `run.with(|command| command.timeout(..).stdin(..))`.
    pub fn with(self, change: impl FnOnce(Command) -> Command) -> Self {
        Self {
            command: change(self.command),
            ..self
        }
    }

    /// Sets the sandbox's options. A one-off run gets exactly these; a session applies only those
    /// given.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Sets where it runs.
    pub fn place(self, place: Place) -> Self {
        Self { place, ..self }
    }

    /// Writes a file first.
    pub fn file(mut self, path: impl Into<PathBuf>, contents: impl Into<Vec<u8>>) -> Self {
        let contents = Contents::File {
            mode: 0o644,
            bytes: contents.into().into(),
        };
        self.inputs.push(RunInput {
            path: path.into(),
            contents,
        });
        self
    }

    /// Copies a file or folder of the host's in first. A `path` that ends in `/` receives it by
    /// name.
    pub fn copy_in(mut self, source: impl Into<PathBuf>, path: impl Into<PathBuf>) -> Self {
        self.inputs.push(RunInput {
            path: path.into(),
            contents: Contents::Host(source.into()),
        });
        self
    }

    /// Reads a file, a folder or what matches a glob into [`Fetched::files`], however the run ends.
    pub fn fetch(mut self, path: impl Into<PathBuf>) -> Self {
        self.outputs.push(RunOutput {
            path: path.into(),
            destination: None,
        });
        self
    }

    /// Copies the same to the host. A `destination` that ends in `/` receives it by name.
    pub fn copy_out(mut self, path: impl Into<PathBuf>, destination: impl Into<PathBuf>) -> Self {
        self.outputs.push(RunOutput {
            path: path.into(),
            destination: Some(destination.into()),
        });
        self
    }

    /// Checks what can be known of its files before any sandbox is made, and finds its script among
    /// them.
    pub(crate) fn check_files(&mut self) -> Result<()> {
        inputs::check(&self.inputs)?;
        outputs::check(&self.outputs)?;
        if let Some(code) = &mut self.code {
            code.find_among(&self.inputs);
        }
        Ok(())
    }
}

/// A run that has started. Read it as its [`Process`], then [`finish`](Self::finish) it. Dropping
/// it cancels it.
#[derive(Debug)]
pub struct Running {
    process: Process,
    stage: Option<Stage>,
}

/// A command by itself, which has nothing to finish.
impl From<Process> for Running {
    fn from(process: Process) -> Self {
        Self {
            process,
            stage: None,
        }
    }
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
        let Some(stage) = self.stage else {
            return Ok(Fetched::default());
        };
        let report = self.process.report().to_vec();
        drop(self.process);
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
