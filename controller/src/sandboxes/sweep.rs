//! Reclaiming named sandboxes. A sweep never touches a busy one.

use std::{collections::BTreeMap, time::Duration};

use napbox_protocol::{control::wall_clock, messages::When};

use super::{Sandboxes, remove::EXPIRED};
use crate::{
    backend::{Deployed, Listed, LockedRecord, RunState, Stored},
    error::{ErrorKind, Result},
    spec::{Record, Span},
    sweep::{Action, SweepLog},
};

/// How long a sandbox that was made with no name is kept once retired.
const TEMPORARY_RETENTION: Duration = Duration::from_secs(24 * 3600);

impl Sandboxes {
    pub(crate) async fn sweep(&self, log: &mut SweepLog) -> Result<()> {
        let mut by_name = BTreeMap::<String, Vec<Listed>>::new();
        for listed in self.backend.list(None).await? {
            by_name.entry(listed.name.clone()).or_default().push(listed);
        }
        for name in self.store.list().await? {
            by_name.entry(name).or_default();
        }
        for (name, instances) in by_name {
            let swept = self.sweep_one(&name, &instances, log).await;
            log.note_failure(&name, swept);
        }
        Ok(())
    }

    async fn sweep_one(&self, name: &str, instances: &[Listed], log: &mut SweepLog) -> Result<()> {
        let Some(mut locked) = LockedRecord::try_take(&self.store, name).await? else {
            return Ok(());
        };
        let record = match locked.load().await? {
            Stored::Whole(record) => *record,
            Stored::Damaged(error) => return Err(error),
            Stored::Absent => return self.clear_strays(instances, None, log).await,
            Stored::Unfinished => {
                self.clear_strays(instances, None, log).await?;
                if instances.iter().any(|listed| listed.is_running) {
                    return Ok(());
                }
                return log
                    .act(
                        Action::Cleared,
                        name,
                        "an unfinished create",
                        locked.delete(),
                    )
                    .await;
            }
        };
        let Some(sandbox) = Deployed::of(name, &record) else {
            self.clear_strays(instances, None, log).await?;
            self.backend.sweep(name, None, log).await?;
            return self.apply_retention(&mut locked, &record, log).await;
        };
        let current = instances
            .iter()
            .find(|listed| listed.id == sandbox.instance.id);
        if current.is_none() {
            match self.backend.check_is_here(&sandbox).await {
                // It is for a sweep on that engine.
                Err(error) if error.kind == ErrorKind::Engine => return Ok(()),
                checked => checked?,
            }
        }
        self.clear_strays(instances, Some(&sandbox.instance.id), log)
            .await?;
        self.backend.sweep(name, Some(&sandbox), log).await?;
        self.apply_deadlines(&mut locked, &sandbox, current, log)
            .await
    }

    async fn clear_strays(
        &self,
        instances: &[Listed],
        current: Option<&str>,
        log: &mut SweepLog,
    ) -> Result<()> {
        for listed in instances {
            if listed.is_running || Some(&*listed.id) == current {
                continue;
            }
            // A proxy is made, and then started, under the lock; so one that was listed before it
            // may be running now.
            if matches!(
                self.backend.state(&listed.id).await?,
                RunState::Stopped { .. }
            ) {
                let remove = self.backend.remove(&listed.id);
                log.act(
                    Action::Cleared,
                    &listed.name,
                    "a container that no record names",
                    remove,
                )
                .await?;
            }
        }
        Ok(())
    }

    async fn apply_retention(
        &self,
        locked: &mut LockedRecord,
        record: &Record,
        log: &mut SweepLog,
    ) -> Result<()> {
        let name = locked.name().to_owned();
        let chosen = match log.options.workspaces_older_than {
            Some(Span(retention)) => Some(retention),
            None => self.settings.workspace_retention.duration(),
        };
        let of_temporary = self
            .store
            .is_temporary(&name)
            .then_some(TEMPORARY_RETENTION);
        let Some(retention) = chosen.into_iter().chain(of_temporary).min() else {
            return Ok(());
        };
        if self.store.age(&name).is_none_or(|age| age < retention) {
            return Ok(());
        }
        let mut reason = "retired for longer than the retention".to_owned();
        if record.spec.workspace.is_some() {
            reason += "; its workspace is yours, and stays";
        }
        let erase = async {
            self.erase(locked).await?;
            self.announce(&name, "removed", &["retention".into()]);
            Ok(())
        };
        log.act(Action::Removed, &name, &reason, erase).await
    }

    async fn apply_deadlines(
        &self,
        locked: &mut LockedRecord,
        sandbox: &Deployed,
        listed: Option<&Listed>,
        log: &mut SweepLog,
    ) -> Result<()> {
        if listed.is_some_and(|listed| listed.is_running) {
            if !log.options.dry_run {
                self.backend.revive_proxy(sandbox).await?;
            }
            if sandbox.spec.self_stop || !self.stop_if_due(sandbox, log).await? {
                return Ok(());
            }
        }
        let has_expired = sandbox.instance.has_expired(wall_clock());
        if listed.is_some() && !has_expired {
            return Ok(());
        }
        // The list is older than the lock.
        let reason = match self.backend.state(&sandbox.instance.id).await? {
            RunState::Gone => "its container was removed",
            RunState::Stopped { .. } if has_expired => EXPIRED,
            _ => return Ok(()),
        };
        log.act(
            Action::Retired,
            &sandbox.name,
            reason,
            self.retire(locked, sandbox, reason),
        )
        .await
    }

    /// For a sandbox that does not stop itself. Returns whether it was stopped.
    async fn stop_if_due(&self, sandbox: &Deployed, log: &mut SweepLog) -> Result<bool> {
        let Some(status) = self.link(sandbox).status().await? else {
            return Ok(false);
        };
        let is_due = [status.idle_left, status.lifetime_left].contains(&Some(Duration::ZERO));
        if status.busy || !is_due {
            return Ok(false);
        }
        // The watchdog decides again, in one step with stopping, in case work has just arrived.
        if !log.options.dry_run && self.backend.halt(sandbox, When::Due).await?.is_some() {
            return Ok(false);
        }
        let reason = if sandbox.instance.has_expired(wall_clock()) {
            EXPIRED
        } else {
            "idle"
        };
        log.act(
            Action::Stopped,
            &sandbox.name,
            reason,
            self.backend.stop(&sandbox.instance.id),
        )
        .await?;
        Ok(true)
    }
}
