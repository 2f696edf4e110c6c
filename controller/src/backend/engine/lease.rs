//! The use of a pooled container.
//!
//! A lease is a connection that its watchdog has accepted. When that closes, for whatever reason,
//! the watchdog kills all that runs, and wipes the sandbox or stops.

use std::sync::Arc;

use async_trait::async_trait;
use napbox_protocol::{
    files::Operation,
    messages::{Reply, Request},
};

use super::{
    EngineBackend,
    assemble::Parts,
    container::{Container, Role},
    host_network::Indexes,
    spares::{Claim, Reservation},
    state::FileLock,
};
use crate::{
    backend::Provisions,
    budget::Account,
    error::{Error, ErrorKind, Result},
    files::{FileService, Files},
    link::{self, Answer, Command, Connection, Link, Process, files::Outcome},
    spec::{Owner, Spec},
    streams::Chunks,
};

/// What a pooled container is made of.
pub(crate) struct Launch {
    pub reservation: Reservation,
    pub spec: Spec,
    pub owner: Owner,
    pub provisions: Provisions,
    pub indexes: Option<Arc<Indexes>>,
}

pub(crate) struct Launched {
    pub container: Container,
    pub lease: Lease,
}

pub(crate) struct Lease {
    backend: EngineBackend,
    name: String,
    link: Link,
    /// Keeps a sweep away from the folder of a sandbox that is used once.
    lock: Option<FileLock>,
    _connection: Connection,
    _claim: Option<Claim>,
}

impl Lease {
    pub async fn spawn(&self, command: &Command) -> Result<Process> {
        let Some(started) = Process::start(&self.link, command).await? else {
            let error = Error::new(
                ErrorKind::NotStarted,
                "the sandbox stopped before the command could start",
            );
            return Err(error.fix("try again"));
        };
        Ok(started
            .process
            .on_behalf_of(&self.backend.account, &self.backend.notices))
    }

    pub fn files(&self) -> Files {
        Files::new(LeasedFiles {
            link: self.link.clone(),
            account: self.backend.account.clone(),
        })
    }

    pub async fn has_lost_proxy(&self) -> Result<bool> {
        self.link.has_lost_proxy().await
    }

    /// Removes its container at once, and leaves its folder.
    pub async fn kill(&self) -> Result<()> {
        self.backend
            .engine
            .remove(&self.backend.spare_container(&self.name))
            .await
    }

    /// A sandbox that is used once is gone by the time this returns.
    pub async fn release(self) -> Result<()> {
        match self.lock {
            Some(_) => self.backend.remove_spare(&self.name).await,
            None => Ok(()),
        }
    }
}

struct LeasedFiles {
    link: Link,
    account: Account,
}

#[async_trait]
impl FileService for LeasedFiles {
    async fn call(&self, operation: Operation, input: Option<Chunks>) -> Result<Outcome> {
        let connection = self.link.open(&Request::Files(None)).await?;
        let connection = connection
            .ok_or_else(|| Error::new(ErrorKind::Lost, "the run's sandbox has stopped"))?;
        link::files::call(connection, operation, input, &self.account).await
    }
}

impl EngineBackend {
    /// Starts a pooled container, and leases it.
    pub async fn launch(&self, launch: Launch) -> Result<Launched> {
        let Launch {
            reservation,
            spec,
            owner,
            provisions,
            indexes,
        } = launch;
        let Reservation { role, name, lock } = reservation;
        let folder = self.spare_folder(&name);
        let parts = Parts {
            role,
            name: name.clone(),
            folder: folder.clone(),
            spec,
            owner,
            provisions,
            indexes,
        };
        match self.start_pooled(parts).await {
            Ok(mut launched) => {
                launched.lease.lock = lock.filter(|_| role != Role::Spare);
                Ok(launched)
            }
            Err(error) => {
                let _ = self.engine.remove(&self.spare_container(&name)).await;
                self.notices
                    .note_leftover(self.state.discard(&folder).await);
                Err(error)
            }
        }
    }

    async fn start_pooled(&self, parts: Parts) -> Result<Launched> {
        let container = self.assemble(parts).await?;
        self.boot(&container).await?;
        // Nobody else is served before its creator, even a task here that has marked it as its own.
        let Some(mut lease) = self
            .ask_for_lease(&container.name, Request::Claim { creator: true })
            .await?
        else {
            let error = Error::new(
                ErrorKind::NotStarted,
                "the sandbox stopped as soon as it started",
            );
            return Err(error.fix("raise --idle"));
        };
        lease._claim = self.claims.take(&container.name);
        Ok(Launched { container, lease })
    }

    /// Leases a spare that runs, unless another has it.
    pub async fn lease_spare(&self, name: &str) -> Result<Option<Lease>> {
        let Some(claim) = self.claims.take(name) else {
            return Ok(None);
        };
        let lease = self
            .ask_for_lease(name, Request::Claim { creator: false })
            .await?;
        Ok(lease.map(|lease| Lease {
            _claim: Some(claim),
            ..lease
        }))
    }

    async fn ask_for_lease(&self, name: &str, request: Request) -> Result<Option<Lease>> {
        let link = self.spare_link(name);
        let Some(Answer {
            reply: Reply::Done,
            connection,
        }) = link.ask(&request).await?
        else {
            return Ok(None);
        };
        Ok(Some(Lease {
            backend: self.clone(),
            name: name.into(),
            link,
            lock: None,
            _connection: connection,
            _claim: None,
        }))
    }
}
