//! What the sandbox verbs need, so that they work alike here and against a server.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use crate::{
    Capability, Checkpoint, Command, CommandId, CommandSummary, Event, Fetched, Fleet, Info, Input, Options,
    Outcome, Process, Result, Run, Running, TerminalSize,
    api::Converged,
    error::{Doing, blocking},
    fleet::Overwrite,
};

/// How many expired sandboxes a verb retires for each container that it adds.
const RETIRED_PER_CREATE: usize = 4;

/// How a sandbox is to be had.
#[derive(Clone, Copy)]
pub enum Intent<'a> {
    Create { force: bool, replace: bool, from: Option<&'a str> },
    Update { force: bool },
    Fork { of: &'a str },
}

pub trait Backend {
    type Process: Events;
    type Running: Events;

    async fn converge(&self, name: &str, options: &Options, intent: Intent<'_>) -> Result<Converged>;
    async fn list(&self) -> Result<Vec<Info>>;
    async fn inspect(&self, name: &str) -> Result<Info>;
    async fn touch(&self, name: &str) -> Result<()>;
    async fn stop(&self, name: &str) -> Result<()>;
    async fn remove(&self, name: &str) -> Result<()>;
    async fn remove_spares(&self) -> Result<()>;
    async fn spawn(&self, name: &str, command: Command) -> Result<Self::Process>;
    async fn detach(&self, name: &str, command: Command) -> Result<CommandId>;
    async fn start(&self, run: Run) -> Result<Self::Running>;
    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>>;
    async fn logs(&self, name: &str, id: CommandId, offset: u64, follow: bool) -> Result<Self::Process>;
    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()>;
    async fn copy_in(&self, name: &str, source: &Path, target: &Path) -> Result<()>;
    async fn copy_out(&self, name: &str, source: &Path, target: &Path) -> Result<()>;
    async fn capabilities(&self) -> Result<Vec<Capability>>;
    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint>;
    async fn checkpoints(&self) -> Result<Vec<Checkpoint>>;
    async fn remove_checkpoint(&self, tag: &str) -> Result<()>;
    async fn export(&self, tag: &str, file: File) -> Result<()>;
    async fn import(&self, path: &Path, tag: Option<&str>) -> Result<Checkpoint>;
}

/// A command's events, and its input.
pub trait Events {
    type Feed: Feed;

    async fn next(&mut self) -> Result<Option<Event>>;
    fn feed(&mut self) -> Option<Self::Feed>;
    fn has_terminal(&self) -> bool;
    async fn finish(self) -> Result<Fetched>;
}

/// Each call returns whether the command still listens.
pub trait Feed: Send + 'static {
    fn write(&mut self, bytes: &[u8]) -> impl Future<Output = bool> + Send;
    fn resize(&mut self, size: TerminalSize) -> impl Future<Output = bool> + Send;
    fn close(self) -> impl Future<Output = ()> + Send;
}

impl Backend for Fleet {
    type Process = Process;
    type Running = Running;

    async fn converge(&self, name: &str, options: &Options, intent: Intent<'_>) -> Result<Converged> {
        let created = match intent {
            Intent::Create { from: Some(tag), replace, force } => {
                self.restore_over(name, tag, options, Overwrite { replace, force }).await
            }
            Intent::Create { replace: true, force, .. } => self.replace(name, options, force).await,
            Intent::Create { force: true, .. } => self.create_forcibly(name, options).await,
            Intent::Create { .. } => self.create(name, options).await,
            Intent::Update { force } => self.update(name, options, force).await,
            Intent::Fork { of } => self.fork(of, name).await,
        };
        let converged = Converged::of(created?).await?;
        if matches!(converged.outcome, Outcome::Created | Outcome::Rebuilt) {
            self.retire_expired(RETIRED_PER_CREATE).await;
        }
        Ok(converged)
    }

    async fn list(&self) -> Result<Vec<Info>> {
        self.list().await
    }

    async fn inspect(&self, name: &str) -> Result<Info> {
        self.inspect(name).await
    }

    async fn touch(&self, name: &str) -> Result<()> {
        self.sandbox(name).await?.touch().await
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.stop(name).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.remove(name).await
    }

    async fn remove_spares(&self) -> Result<()> {
        self.remove_spares().await.map(drop)
    }

    async fn spawn(&self, name: &str, command: Command) -> Result<Process> {
        self.sandbox(name).await?.spawn(command).await
    }

    async fn detach(&self, name: &str, command: Command) -> Result<CommandId> {
        self.sandbox(name).await?.detach(command).await
    }

    async fn start(&self, run: Run) -> Result<Running> {
        self.start(run).await
    }

    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>> {
        self.sandbox(name).await?.commands().await
    }

    async fn logs(&self, name: &str, id: CommandId, offset: u64, follow: bool) -> Result<Process> {
        self.sandbox(name).await?.logs(id, offset, follow).await
    }

    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()> {
        self.sandbox(name).await?.kill(id, signal).await
    }

    async fn copy_in(&self, name: &str, source: &Path, target: &Path) -> Result<()> {
        let (workspace, [source, target]) =
            (self.sandbox(name).await?.workspace()?, [source, target].map(PathBuf::from));
        blocking(move || workspace.copy_in(source, target)).await
    }

    async fn copy_out(&self, name: &str, source: &Path, target: &Path) -> Result<()> {
        let (workspace, [source, target]) =
            (self.sandbox(name).await?.workspace()?, [source, target].map(PathBuf::from));
        blocking(move || workspace.copy_out(source, target)).await
    }

    async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.capabilities().await
    }

    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        self.checkpoint(name, tag).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.checkpoints())
    }

    async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        self.remove_checkpoint(tag).await
    }

    async fn export(&self, tag: &str, file: File) -> Result<()> {
        self.export_checkpoint(tag, file).await
    }

    async fn import(&self, path: &Path, tag: Option<&str>) -> Result<Checkpoint> {
        self.import_checkpoint(File::open(path).doing("read", path)?, tag).await
    }
}

macro_rules! local_events {
    ($type:ty, $this:ident => $finish:expr) => {
        impl Events for $type {
            type Feed = Input;

            async fn next(&mut self) -> Result<Option<Event>> {
                Process::next(self).await
            }

            fn feed(&mut self) -> Option<Input> {
                self.input()
            }

            fn has_terminal(&self) -> bool {
                Process::has_terminal(self)
            }

            async fn finish($this) -> Result<Fetched> {
                $finish
            }
        }
    };
}
local_events!(Process, self => Ok(Fetched::default()));
local_events!(Running, self => self.finish().await);

impl Feed for Input {
    async fn write(&mut self, bytes: &[u8]) -> bool {
        self.write(bytes).await.is_ok()
    }

    async fn resize(&mut self, size: TerminalSize) -> bool {
        self.resize(size).await.is_ok()
    }

    async fn close(self) {
        let _ = self.close().await;
    }
}
