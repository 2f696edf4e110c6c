//! `stop` and `rm`.

use napbox_protocol::messages::When;

use super::{
    Fleet, NAME_LABEL, ROLE_LABEL,
    cell::{Cell, Role},
    home::{SANDBOXES, SPARES},
    pool::is_pooled,
    record::{Record, Stored, unknown},
};
use crate::{engine::Listed, error::Result};

impl Listed {
    pub fn is_proxy(&self) -> bool {
        self.labels.get(ROLE_LABEL).is_some_and(|role| role == Role::Proxy.as_str())
    }
}

impl Fleet {
    /// Stops a sandbox: TERM to every process, and KILL after the grace. One that is not running is left as it is.
    pub async fn stop(&self, name: &str) -> Result<()> {
        self.home().sandbox(name)?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        let record = match self.load_record(name).await? {
            Stored::Absent => return Err(unknown(name)),
            Stored::Unfinished | Stored::Damaged(_) => return self.stop_containers(name).await,
            Stored::Whole(record) => record,
        };
        let Some(cell) = self.cell(name, &record) else { return Ok(()) };
        self.halt(&cell, When::Now).await?;
        // So that `docker ps` agrees by the time this returns.
        self.engine().stop(&cell.container.id).await
    }

    /// Stops a sandbox, and deletes it with its workspace. A folder given as `workspace` is never deleted.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let folder = self.home().sandbox(name)?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        match Record::load(&folder)? {
            Stored::Absent => return Err(unknown(name)),
            Stored::Unfinished | Stored::Damaged(_) => {}
            Stored::Whole(record) => {
                if let Some(cell) = self.cell(name, &record) {
                    self.check_engine(&cell).await?;
                    // Removal kills what a stop could not reach.
                    let _ = self.halt(&cell, When::Now).await;
                }
            }
        }
        self.erase(name).await?;
        self.log_event(name, "removed", &[]);
        Ok(())
    }

    /// Removes the warm sandboxes that no run is using, and what killed runs have left. Returns how many there were.
    pub async fn remove_spares(&self) -> Result<usize> {
        let mut removed = 0;
        for name in self.home().names(SPARES) {
            removed += usize::from(self.evict(&name).await?);
        }
        for listed in self.engine().list(vec![self.scope_filter()]).await? {
            // A pooled container's folder is made before it, and outlasts its use.
            let name = listed.labels.get(NAME_LABEL).filter(|name| is_pooled(name));
            if name.is_some_and(|name| !self.home().path(SPARES, name).exists()) {
                self.engine().remove(&listed.id).await?;
            }
        }
        Ok(removed)
    }

    /// Has a sweep delete the sandbox a day after it is retired, for a client that may never come back for it.
    #[cfg(feature = "cli")]
    pub(crate) fn mark_temporary(&self, name: &str) -> Result<()> {
        super::home::write_public(&self.home().sandbox(name)?.join(super::sweep::TEMPORARY), "", 0o644)
    }

    async fn containers_of(&self, name: &str) -> Result<Vec<Listed>> {
        self.engine().list(vec![self.scope_filter(), format!("{NAME_LABEL}={name}")]).await
    }

    /// For a sandbox whose record does not say which they are.
    pub(super) async fn stop_containers(&self, name: &str) -> Result<()> {
        for container in self.containers_of(name).await?.iter().filter(|it| !it.is_proxy()) {
            self.engine().stop(&container.id).await?;
        }
        Ok(())
    }

    pub(super) async fn remove_containers(&self, name: &str) -> Result<()> {
        for container in self.containers_of(name).await? {
            self.engine().remove(&container.id).await?;
        }
        Ok(())
    }

    /// The containers go first: were the folder gone and they not, nothing could ask them to stop.
    pub(super) async fn erase(&self, name: &str) -> Result<()> {
        self.remove_containers(name).await?;
        self.home().discard(&self.home().path(SANDBOXES, name)).await
    }

    /// Removes a container that is not running, and keeps the workspace.
    pub(super) async fn retire(&self, cell: &Cell, reason: &str) -> Result<()> {
        self.dismantle(cell).await?;
        self.log_event(&cell.name, "retired", &[reason.into()]);
        Record::new(cell.spec.clone(), None).save(&cell.folder)
    }
}
