//! Every verb on sandboxes, behind one trait. The command line, the server and MCP parse, call a
//! [`Service`] and print, so that no choice is made twice and local and remote calls cannot drift.

mod guarded;
mod local;
mod policy;
mod quota;
mod remote;
pub mod wire;

use async_trait::async_trait;

use self::wire::Converged;
pub use self::{
    guarded::{Guarded, RESERVED_PREFIX},
    local::Local,
    policy::Policy,
    quota::{Quota, Ticket},
    remote::Remote,
};
use crate::{
    Capability, Checkpoint, Command, CommandId, CommandSummary, Error, ErrorKind, Event, Exit,
    Fetched, Files, Info, Options, Output, Result, Run, Spec, TerminalSize, streams::Chunks,
};

#[async_trait]
pub trait Service: Send + Sync {
    /// Gets a running sandbox of this name.
    async fn converge(&self, name: &str, intent: Intent) -> Result<Converged>;
    async fn list(&self) -> Result<Vec<Info>>;
    async fn inspect(&self, name: &str) -> Result<Info>;
    /// As `list` and `inspect`, at less cost.
    async fn names(&self) -> Result<Vec<String>>;
    async fn spec(&self, name: &str) -> Result<Spec>;
    async fn touch(&self, name: &str) -> Result<()>;
    async fn stop(&self, name: &str) -> Result<()>;
    async fn remove(&self, name: &str) -> Result<()>;
    async fn remove_spares(&self) -> Result<()>;

    async fn spawn(&self, name: &str, command: Command) -> Result<Box<dyn Execution>>;
    async fn detach(&self, name: &str, command: Command) -> Result<CommandId>;
    async fn start(&self, run: Run) -> Result<Box<dyn Execution>>;
    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>>;
    async fn logs(&self, name: &str, reading: Reading) -> Result<Box<dyn Execution>>;
    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()>;

    async fn wait(&self, name: &str, id: CommandId) -> Result<Exit> {
        let mut execution = self
            .logs(
                name,
                Reading {
                    id,
                    offset: u64::MAX,
                    follow: true,
                },
            )
            .await?;
        while let Some(event) = execution.next().await? {
            if let Event::Exit(exit) = event {
                return Ok(exit);
            }
        }
        Err(Error::new(
            ErrorKind::Lost,
            "the command's end was not reported",
        ))
    }

    async fn files(&self, name: &str) -> Result<Files>;

    async fn capabilities(&self) -> Result<Vec<Capability>>;
    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint>;
    async fn checkpoints(&self) -> Result<Vec<Checkpoint>>;
    async fn remove_checkpoint(&self, tag: &str) -> Result<()>;
    async fn export(&self, tag: &str) -> Result<Chunks>;
    async fn import(&self, archive: Chunks, tag: Option<&str>) -> Result<Checkpoint>;
}

/// How a sandbox is to be had.
pub enum Intent {
    Create(Creation),
    Update { options: Options, force: bool },
    Fork { of: String },
}

#[derive(Default)]
pub struct Creation {
    pub options: Options,
    /// Whether what runs is stopped, if a new container is needed.
    pub force: bool,
    /// Whether any sandbox of that name is deleted first.
    pub replace: bool,
    /// The tag of a checkpoint to start from.
    pub from: Option<String>,
    /// Whether a sweep may delete a new one, a day after it is retired.
    pub temporary: bool,
}

/// Which part of a command's output is read.
#[derive(Clone, Copy)]
pub struct Reading {
    pub id: CommandId,
    pub offset: u64,
    pub follow: bool,
}

/// A command or a run that has started. Dropping the one that started it cancels it.
#[async_trait]
pub trait Execution: Send {
    fn id(&self) -> CommandId;
    fn has_terminal(&self) -> bool;
    fn take_input(&mut self) -> Option<Box<dyn Feed>>;
    async fn next(&mut self) -> Result<Option<Event>>;
    /// Reads to the end, up to the command's cap.
    async fn collect(&mut self) -> Result<Output>;
    /// Brings a run's outputs back, and gives its sandbox up.
    async fn finish(self: Box<Self>) -> Result<Fetched>;
}

/// A command's input. Each call fails once the command no longer listens.
#[async_trait]
pub trait Feed: Send {
    async fn write(&mut self, bytes: &[u8]) -> Result<()>;
    async fn resize(&mut self, size: TerminalSize) -> Result<()>;
    async fn close(self: Box<Self>) -> Result<()>;
}

/// What has been asked for, or none if it does not exist.
pub fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
