//! Stopping, retiring and removing.

use napbox_protocol::{control::wall_clock, messages::When};

use super::Sandboxes;
use crate::{
    backend::{Deployed, LockedRecord, RunState, Stored, unknown},
    error::Result,
    spec::Record,
};

pub(super) const EXPIRED: &str = "its lifetime has ended";

impl Sandboxes {
    pub(crate) async fn stop(&self, name: &str) -> Result<()> {
        let mut locked = self.lock(name).await?;
        let record = match locked.load().await? {
            Stored::Absent => return Err(unknown(name)),
            Stored::Unfinished | Stored::Damaged(_) => return self.stop_unrecorded(name).await,
            Stored::Whole(record) => record,
        };
        let Some(sandbox) = Deployed::of(name, &record) else {
            return Ok(());
        };
        self.backend.halt(&sandbox, When::Now).await?;
        // So that `docker ps` agrees by the time this returns.
        self.backend.stop(&sandbox.instance.id).await
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<()> {
        let mut locked = self.lock(name).await?;
        let deployed = match locked.load().await? {
            Stored::Absent => return Err(unknown(name)),
            Stored::Unfinished | Stored::Damaged(_) => None,
            Stored::Whole(record) => Deployed::of(name, &record),
        };
        if let Some(sandbox) = deployed {
            self.backend.check_is_here(&sandbox).await?;
            // Removal kills what a stop could not reach.
            let _ = self.backend.halt(&sandbox, When::Now).await;
        }
        self.erase(&mut locked).await?;
        self.announce(name, "removed", &[]);
        Ok(())
    }

    /// For a sandbox whose record does not say which its instances are.
    pub(super) async fn stop_unrecorded(&self, name: &str) -> Result<()> {
        for listed in self.backend.list(Some(name)).await? {
            if !listed.is_proxy {
                self.backend.stop(&listed.id).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn remove_instances(&self, name: &str) -> Result<()> {
        for listed in self.backend.list(Some(name)).await? {
            self.backend.remove(&listed.id).await?;
        }
        Ok(())
    }

    /// The instances go first: were the record gone and they not, nothing could ask them to stop.
    pub(super) async fn erase(&self, locked: &mut LockedRecord) -> Result<()> {
        self.remove_instances(locked.name()).await?;
        locked.delete().await
    }

    /// Removes an instance that is not running, and keeps the files.
    pub(super) async fn retire(
        &self,
        locked: &mut LockedRecord,
        sandbox: &Deployed,
        reason: &str,
    ) -> Result<()> {
        self.backend.destroy(sandbox).await?;
        self.announce(&sandbox.name, "retired", &[reason.into()]);
        locked.save(&Record::retired(sandbox.spec.clone())).await
    }

    /// Looks at up to `most` sandboxes that seem to have stopped and are past their lifetime, and
    /// retires them.
    pub(crate) async fn retire_expired(&self, most: usize) {
        let mut left = most;
        for name in self.store.list().await.unwrap_or_default() {
            if left == 0 {
                return;
            }
            if let Ok(found) = self.store.get(&name).await
                && self.expired(&name, found.stored).is_some()
            {
                left -= 1;
                let _ = self.retire_if_expired(&name).await;
            }
        }
    }

    fn expired(&self, name: &str, stored: Stored) -> Option<Deployed> {
        let Stored::Whole(record) = stored else {
            return None;
        };
        let sandbox = Deployed::of(name, &record)?;
        (sandbox.instance.has_expired(wall_clock()) && !self.backend.is_listening(&sandbox))
            .then_some(sandbox)
    }

    async fn retire_if_expired(&self, name: &str) -> Result<()> {
        let Some(mut locked) = LockedRecord::try_take(&self.store, name).await? else {
            return Ok(());
        };
        let Some(sandbox) = self.expired(name, locked.load().await?) else {
            return Ok(());
        };
        self.backend.check_is_here(&sandbox).await?;
        match self.backend.state(&sandbox.instance.id).await? {
            RunState::Stopped { .. } | RunState::Gone => {
                self.retire(&mut locked, &sandbox, EXPIRED).await
            }
            RunState::Running | RunState::Paused => Ok(()),
        }
    }
}
