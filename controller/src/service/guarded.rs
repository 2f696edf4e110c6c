//! A policy and a quota around another service.

use async_trait::async_trait;
use napbox_protocol::files::Operation;

use super::{
    Creation, Execution, Feed, Intent, Policy, Quota, Reading, Service, Ticket, if_found,
    quota::Reservation, wire::Converged,
};
use crate::{
    Capability, Checkpoint, Command, CommandId, CommandSummary, Error, ErrorKind, Event, Fetched,
    Files, Info, Output, Result, Run, Spec,
    files::FileService,
    link::files::Outcome,
    spec::{check_name, table},
    streams::{self, Chunks},
};

/// isol8's sessions have such names and expire with their files, so no other sandbox may be taken
/// for one.
pub const RESERVED_PREFIX: &str = "isol8-";

#[derive(Clone)]
pub struct Guarded<S> {
    pub inner: S,
    /// There is none for a client who is the operator.
    pub policy: Option<Policy>,
    pub quota: Quota,
}

fn own(name: &str) -> Result<&str> {
    if name.starts_with(RESERVED_PREFIX) {
        let error = Error::invalid(format!(
            "names that start with {RESERVED_PREFIX} are reserved"
        ));
        return Err(error.fix("choose another"));
    }
    check_name(name)?;
    Ok(name)
}

impl<S: Service> Guarded<S> {
    /// Bounds a run and waits for its turn. Its sandbox may have a reserved name.
    pub async fn admit_run(&self, mut run: Run) -> Result<(Run, Ticket)> {
        let mut reservation = None;
        if let Some(policy) = &self.policy {
            let mut session = None;
            if let Some(name) = run.session_name() {
                reservation = self.room_for(&name).await?;
                session = if_found(self.inner.spec(&name).await)?;
            }
            run = policy.bound_run(run, session.as_ref())?;
        }
        Ok((run, self.quota.queue(reservation).await?))
    }

    async fn room_for(&self, name: &str) -> Result<Option<Reservation>> {
        if self.policy.is_none() {
            return Ok(None);
        }
        self.quota
            .sandboxes
            .reserve(name, self.inner.names())
            .await
            .map(Some)
    }

    async fn queue_for_checkpoint(&self, tag: &str) -> Result<Ticket> {
        let tags = async {
            Ok(self
                .inner
                .checkpoints()
                .await?
                .into_iter()
                .map(|it| it.tag)
                .collect())
        };
        let reservation = match self.policy {
            Some(_) => Some(self.quota.checkpoints.reserve(tag, tags).await?),
            None => None,
        };
        self.quota.queue(reservation).await
    }

    async fn check_runnable(&self, name: &str) -> Result<()> {
        own(name)?;
        match &self.policy {
            Some(policy) => policy.permits(&self.inner.spec(name).await?),
            None => Ok(()),
        }
    }

    async fn bound(&self, name: &str, intent: Intent) -> Result<Intent> {
        if let Intent::Fork { of } = &intent {
            self.check_runnable(of).await?;
        }
        let Some(policy) = &self.policy else {
            return Ok(intent);
        };
        Ok(match intent {
            Intent::Create(creation) => {
                let base = self.base_of(name, &creation, policy).await?;
                Intent::Create(Creation {
                    options: policy.bound(creation.options, Some(base))?,
                    ..creation
                })
            }
            Intent::Update { options, force } => Intent::Update {
                options: policy.bound(options, Some(self.inner.spec(name).await?))?,
                force,
            },
            fork @ Intent::Fork { .. } => fork,
        })
    }

    /// The spec that a creation's options are laid over.
    async fn base_of(&self, name: &str, creation: &Creation, policy: &Policy) -> Result<Spec> {
        if let Some(tag) = &creation.from {
            check_name(tag)?;
            let found = self
                .inner
                .checkpoints()
                .await?
                .into_iter()
                .find(|it| it.tag == *tag);
            let missing = || {
                Error::new(
                    ErrorKind::NotFound,
                    format!("no checkpoint is tagged {tag}"),
                )
            };
            return Ok(found.ok_or_else(missing)?.spec);
        }
        let defaults = policy.settings().default_spec();
        match self.inner.spec(name).await {
            Ok(existing) if !creation.replace => Ok(table::left_out(&defaults, &existing)),
            _ => Ok(defaults),
        }
    }
}

#[async_trait]
impl<S: Service + Clone + 'static> Service for Guarded<S> {
    async fn converge(&self, name: &str, intent: Intent) -> Result<Converged> {
        let intent = self.bound(own(name)?, intent).await?;
        let reservation = match intent {
            Intent::Update { .. } => None,
            Intent::Create(_) | Intent::Fork { .. } => self.room_for(name).await?,
        };
        let ticket = self.quota.queue(reservation).await?;
        let inner = self.inner.clone();
        let name = name.to_owned();
        // It goes on if the client leaves, so that no container is left half made.
        let change = tokio::spawn(async move {
            let _ticket = ticket;
            inner.converge(&name, intent).await
        });
        change
            .await
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?
    }

    async fn list(&self) -> Result<Vec<Info>> {
        let mut all = self.inner.list().await?;
        all.retain(|info| own(&info.name).is_ok());
        Ok(all)
    }

    async fn inspect(&self, name: &str) -> Result<Info> {
        self.inner.inspect(own(name)?).await
    }

    async fn names(&self) -> Result<Vec<String>> {
        let mut all = self.inner.names().await?;
        all.retain(|name| own(name).is_ok());
        Ok(all)
    }

    async fn spec(&self, name: &str) -> Result<Spec> {
        self.inner.spec(own(name)?).await
    }

    async fn touch(&self, name: &str) -> Result<()> {
        self.inner.touch(own(name)?).await
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.inner.stop(own(name)?).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.inner.remove(own(name)?).await
    }

    async fn remove_spares(&self) -> Result<()> {
        self.inner.remove_spares().await
    }

    async fn spawn(&self, name: &str, command: Command) -> Result<Box<dyn Execution>> {
        let ticket = self.quota.admit()?;
        self.check_runnable(name).await?;
        Ok(Box::new(Admitted {
            execution: self.inner.spawn(name, command).await?,
            ticket,
        }))
    }

    async fn detach(&self, name: &str, command: Command) -> Result<CommandId> {
        let _ticket = self.quota.admit()?;
        self.check_runnable(name).await?;
        self.inner.detach(name, command).await
    }

    async fn start(&self, run: Run) -> Result<Box<dyn Execution>> {
        if let Some(name) = run.session_name() {
            own(&name)?;
        }
        let (run, ticket) = self.admit_run(run).await?;
        Ok(Box::new(Admitted {
            execution: self.inner.start(run).await?,
            ticket,
        }))
    }

    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>> {
        self.inner.commands(own(name)?).await
    }

    async fn logs(&self, name: &str, reading: Reading) -> Result<Box<dyn Execution>> {
        let ticket = self.quota.admit()?;
        Ok(Box::new(Admitted {
            execution: self.inner.logs(own(name)?, reading).await?,
            ticket,
        }))
    }

    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()> {
        self.inner.kill(own(name)?, id, signal).await
    }

    async fn files(&self, name: &str) -> Result<Files> {
        Ok(self.quota.guard_files(self.inner.files(own(name)?).await?))
    }

    async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.inner.capabilities().await
    }

    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        let _ticket = self.queue_for_checkpoint(tag).await?;
        self.inner.checkpoint(own(name)?, tag).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.inner.checkpoints().await
    }

    async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        self.inner.remove_checkpoint(tag).await
    }

    async fn export(&self, tag: &str) -> Result<Chunks> {
        let ticket = self.quota.queue(None).await?;
        Ok(streams::holding(self.inner.export(tag).await?, ticket))
    }

    async fn import(&self, archive: Chunks, tag: Option<&str>) -> Result<Checkpoint> {
        // The archive's own tag is not known yet, and counts as a new one.
        let unknown = fastrand::u64(..).to_string();
        let _ticket = self.queue_for_checkpoint(tag.unwrap_or(&unknown)).await?;
        self.inner.import(archive, tag).await
    }
}

/// An execution that holds its place.
struct Admitted {
    execution: Box<dyn Execution>,
    ticket: Ticket,
}

#[async_trait]
impl Execution for Admitted {
    fn id(&self) -> CommandId {
        self.execution.id()
    }

    fn has_terminal(&self) -> bool {
        self.execution.has_terminal()
    }

    fn take_input(&mut self) -> Option<Box<dyn Feed>> {
        self.execution.take_input()
    }

    async fn next(&mut self) -> Result<Option<Event>> {
        self.execution.next().await
    }

    async fn collect(&mut self) -> Result<Output> {
        self.execution.collect().await
    }

    async fn finish(self: Box<Self>) -> Result<Fetched> {
        let _ticket = self.ticket;
        self.execution.finish().await
    }
}

impl Quota {
    /// The same files, on which each call takes a place.
    pub fn guard_files(&self, files: Files) -> Files {
        Files::new(GuardedFiles {
            files,
            quota: self.clone(),
        })
    }
}

struct GuardedFiles {
    files: Files,
    quota: Quota,
}

#[async_trait]
impl FileService for GuardedFiles {
    async fn call(&self, operation: Operation, input: Option<Chunks>) -> Result<Outcome> {
        let ticket = self.quota.admit()?;
        let mut outcome = self.files.call(operation, input).await?;
        outcome.output = outcome
            .output
            .map(|chunks| streams::holding(chunks, ticket));
        Ok(outcome)
    }
}
