//! The verbs on a fleet of this process's.

use std::io;

use async_trait::async_trait;

use super::{Creation, Execution, Feed, Intent, Reading, Service, wire::Converged};
use crate::{
    Capability, Checkpoint, Command, CommandId, CommandSummary, Created, Error, ErrorKind, Event,
    Fetched, Files, Fleet, Info, Input, Outcome, Output, Process, Result, Run, Running, Spec,
    TerminalSize, Timeout, checkpoints::Overwrite, streams::Chunks,
};

/// How many expired sandboxes are retired for each container that is added, where no timer sweeps.
const RETIRED_PER_CREATE: usize = 4;

#[derive(Clone)]
pub struct Local(pub Fleet);

impl Local {
    async fn create(&self, name: &str, creation: Creation) -> Result<Created> {
        let Creation {
            options,
            force,
            replace,
            from,
            temporary,
        } = creation;
        let created = match from {
            Some(tag) => {
                self.0
                    .saved()
                    .restore(name, &tag, &options, Overwrite { replace, force })
                    .await?
            }
            None if replace => self.0.replace(name, &options, force).await?,
            None if force => self.0.create_forcibly(name, &options).await?,
            None => self.0.create(name, &options).await?,
        };
        if temporary && created.outcome == Outcome::Created {
            self.0.sandboxes().store.mark_temporary(name)?;
        }
        Ok(created)
    }
}

#[async_trait]
impl Service for Local {
    async fn converge(&self, name: &str, intent: Intent) -> Result<Converged> {
        let Created {
            sandbox,
            outcome,
            reasons,
        } = match intent {
            Intent::Create(creation) => self.create(name, creation).await?,
            Intent::Update { options, force } => self.0.update(name, &options, force).await?,
            Intent::Fork { of } => self.0.fork(&of, name).await?,
        };
        let info = sandbox.inspect().await?;
        if matches!(outcome, Outcome::Created | Outcome::Rebuilt)
            && self.0.settings().housekeeping == Timeout::Off
        {
            self.0.retire_expired(RETIRED_PER_CREATE).await;
        }
        Ok(Converged {
            info,
            outcome,
            reasons,
            warnings: Vec::new(),
        })
    }

    async fn list(&self) -> Result<Vec<Info>> {
        self.0.list().await
    }

    async fn inspect(&self, name: &str) -> Result<Info> {
        self.0.inspect(name).await
    }

    async fn names(&self) -> Result<Vec<String>> {
        Ok(self.0.sandbox_names())
    }

    async fn spec(&self, name: &str) -> Result<Spec> {
        Ok(self.0.sandbox(name).await?.spec())
    }

    async fn touch(&self, name: &str) -> Result<()> {
        self.0.sandbox(name).await?.touch().await
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.0.stop(name).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.0.remove(name).await
    }

    async fn remove_spares(&self) -> Result<()> {
        self.0.remove_spares().await.map(drop)
    }

    async fn spawn(&self, name: &str, command: Command) -> Result<Box<dyn Execution>> {
        let process = self.0.sandbox(name).await?.spawn(command).await?;
        Ok(Box::new(Running::from(process)))
    }

    async fn detach(&self, name: &str, command: Command) -> Result<CommandId> {
        self.0.sandbox(name).await?.detach(command).await
    }

    async fn start(&self, run: Run) -> Result<Box<dyn Execution>> {
        Ok(Box::new(self.0.start(run).await?))
    }

    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>> {
        self.0.sandbox(name).await?.commands().await
    }

    async fn logs(
        &self,
        name: &str,
        Reading { id, offset, follow }: Reading,
    ) -> Result<Box<dyn Execution>> {
        let process = self.0.sandbox(name).await?.logs(id, offset, follow).await?;
        Ok(Box::new(Running::from(process)))
    }

    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()> {
        self.0.sandbox(name).await?.kill(id, signal).await
    }

    async fn files(&self, name: &str) -> Result<Files> {
        Ok(self.0.sandbox(name).await?.files())
    }

    async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.0.capabilities().await
    }

    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        self.0.checkpoint(name, tag).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.0.checkpoints())
    }

    async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        self.0.remove_checkpoint(tag).await
    }

    async fn export(&self, tag: &str) -> Result<Chunks> {
        self.0.saved().export(tag).await
    }

    async fn import(&self, archive: Chunks, tag: Option<&str>) -> Result<Checkpoint> {
        self.0.saved().import(archive, tag).await
    }
}

#[async_trait]
impl Execution for Running {
    fn id(&self) -> CommandId {
        Process::id(self)
    }

    fn has_terminal(&self) -> bool {
        Process::has_terminal(self)
    }

    fn take_input(&mut self) -> Option<Box<dyn Feed>> {
        Some(Box::new(self.input()?))
    }

    async fn next(&mut self) -> Result<Option<Event>> {
        Process::next(self).await
    }

    async fn collect(&mut self) -> Result<Output> {
        Process::collect(self).await
    }

    async fn finish(self: Box<Self>) -> Result<Fetched> {
        Running::finish(*self).await
    }
}

fn ended(cause: io::Error) -> Error {
    Error::new(ErrorKind::NotFound, "that input has ended").caused_by(cause)
}

#[async_trait]
impl Feed for Input {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Input::write(self, bytes).await.map_err(ended)
    }

    async fn resize(&mut self, size: TerminalSize) -> Result<()> {
        Input::resize(self, size).await.map_err(ended)
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Input::close(*self).await.map_err(ended)
    }
}
