//! `stop` and `rm`.

use napbox_watchdog::protocol::When;

use super::{
    Fleet, NAME_LABEL,
    cell::Cell,
    home::{SANDBOXES, SPARES},
    record::{Record, Stored, unknown},
};
use crate::error::Result;

impl Fleet {
    /// Stops a sandbox: TERM to every process, and KILL after the grace. One that is not running is left as it is.
    pub async fn stop(&self, name: &str) -> Result<()> {
        self.home().sandbox(name)?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        let Some(cell) = self.cell(name, &self.existing_record(name).await?) else { return Ok(()) };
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
            Stored::Damaged => {}
            Stored::Whole(record) => {
                if let Some(cell) = self.cell(name, &record) {
                    // Removal kills what a stop could not reach.
                    let _ = self.halt(&cell, When::Now).await;
                }
            }
        }
        self.erase(name).await?;
        self.log_event(name, "removed", &[]);
        Ok(())
    }

    /// Removes the warm sandboxes that no run is using. Returns how many there were.
    pub async fn remove_spares(&self) -> Result<usize> {
        let mut removed = 0;
        for name in self.home().names(SPARES) {
            removed += usize::from(self.evict(&name).await?);
        }
        Ok(removed)
    }

    /// The containers go first: were the folder gone and they not, nothing could ask them to stop.
    pub(super) async fn erase(&self, name: &str) -> Result<()> {
        for container in self.engine().list(vec![self.scope_filter(), format!("{NAME_LABEL}={name}")]).await?
        {
            self.engine().remove(&container.id).await?;
        }
        self.home().discard(&self.home().path(SANDBOXES, name)).await
    }

    /// Removes a container that is not running, and keeps the workspace.
    pub(super) async fn retire(&self, cell: &Cell, reason: &str) -> Result<()> {
        self.dismantle(cell).await?;
        self.log_event(&cell.name, "retired", &[reason.into()]);
        Record::new(cell.spec.clone(), None).save(&cell.folder)
    }
}
