//! Reclaiming. A sweep skips whatever another process has locked, and never touches a busy sandbox.

use std::{collections::HashMap, os::unix::fs::MetadataExt, path::Path, sync::Arc, time::Duration};

use napbox_protocol::messages::{Request, When};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Fleet, NAME_LABEL,
    cell::{Cell, KIT_PREFIX},
    checkpoints::CHECKPOINTS,
    home::{LOCKS, PACKAGES, SANDBOXES, SPARES, TRASH, names_in},
    kit::{BINARIES, WATCHDOG_HASH},
    packages::SUPERSEDED,
    record::{Record, Stored},
};
use crate::{
    engine::{Listed, RunState},
    error::{ErrorKind, Result},
    spec::{Span, keywords},
};

/// How long cached packages are kept after their last use.
const PACKAGE_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// The same for an install that a newer one has replaced, and that a sandbox may still be copying from.
const SUPERSEDED_RETENTION: Duration = Duration::from_secs(600);

/// A sandbox with this file in its folder was made with no name, and is kept for this long once retired.
pub(super) const TEMPORARY: &str = "temporary";
const TEMPORARY_RETENTION: Duration = Duration::from_secs(24 * 3600);

/// What a sweep may do beyond the usual.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[group(skip)]
#[non_exhaustive]
pub struct Sweep {
    /// Say what would be done, and do nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Delete the workspaces of sandboxes that were retired at least this long ago
    #[arg(long, value_name = "D")]
    pub workspaces_older_than: Option<Span>,
    /// Delete cached packages that were last used at least this long ago (default 7d)
    #[arg(long, value_name = "D")]
    pub packages_older_than: Option<Span>,
}

keywords! {
    /// What a sweep did.
    Action {
        /// It stopped a sandbox that has self-stop off.
        Stopped = "stopped",
        /// It removed a container, and kept the workspace.
        Retired = "retired",
        /// It deleted a retired sandbox, workspace and all.
        Removed = "removed",
        /// It deleted debris or a cache.
        Cleared = "cleared",
        /// It could not deal with something, and went on.
        Failed = "failed",
    }
}

/// One thing that a sweep did, or would do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Swept {
    /// What it did.
    pub action: Action,
    /// To what.
    pub name: String,
    /// Why.
    pub reason: String,
}

struct Sweeper<'a> {
    fleet: &'a Fleet,
    options: &'a Sweep,
    done: Vec<Swept>,
}

impl Fleet {
    /// Retires what is past its lifetime, stops idle sandboxes that have self-stop off, and clears debris.
    pub async fn sweep(&self, options: &Sweep) -> Result<Vec<Swept>> {
        let mut by_name = HashMap::<String, Vec<Listed>>::new();
        for listed in self.engine().list(vec![self.scope_filter()]).await? {
            by_name
                .entry(listed.labels.get(NAME_LABEL).cloned().unwrap_or_default())
                .or_default()
                .push(listed);
        }
        for name in [SANDBOXES, SPARES].into_iter().flat_map(|area| self.home().names(area)) {
            by_name.entry(name).or_default();
        }
        let mut sweeper = Sweeper { fleet: self, options, done: Vec::new() };
        for (name, containers) in std::collections::BTreeMap::from_iter(by_name) {
            let swept = match super::pool::is_pooled(&name) {
                true => sweeper.spare(&name, &containers).await,
                false => sweeper.sandbox(&name, &containers).await,
            };
            sweeper.note_failure(&name, swept);
        }
        let swept = sweeper.files().await;
        sweeper.note_failure("the state folder", swept);
        Ok(sweeper.done)
    }

    /// Retires up to `most` stopped sandboxes that are past their lifetime. Called by short-lived controllers
    /// after they add a container, it keeps stopped ones from piling up with no sweep.
    pub async fn retire_expired(&self, most: usize) {
        let expired = |name: &str| {
            let Ok(Stored::Whole(record)) = Record::load(&self.home().path(SANDBOXES, name)) else {
                return None;
            };
            self.cell(name, &record)
                .filter(|cell| cell.container.has_expired() && self.connector(cell).has_left())
        };
        for name in self.home().names(SANDBOXES).iter().filter(|name| expired(name).is_some()).take(most) {
            if let (Ok(Some(_lock)), Some(cell)) = (self.home().try_lock(SANDBOXES, name), expired(name))
                && self.check_engine(&cell).await.is_ok()
                && matches!(
                    self.engine().state(&cell.container.id).await,
                    Ok(RunState::Stopped { .. } | RunState::Gone)
                )
            {
                let _ = self.retire(&cell, "its lifetime has ended").await;
            }
        }
    }

    pub(super) fn start_housekeeping(&self) {
        let (Some(interval), Ok(runtime)) =
            (self.settings().housekeeping.duration(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let shared = Arc::downgrade(&self.shared);
        let engine = self.engine.clone();
        let _ = self.shared.housekeeper.set(AbortOnDropHandle::new(runtime.spawn(async move {
            loop {
                tokio::time::sleep(interval).await;
                let Some(shared) = shared.upgrade() else { return };
                // An engine that is down now may be back at the next round.
                let fleet = Self::from_parts(shared, engine.clone());
                match fleet.sweep(&Sweep::default()).await {
                    Ok(done) => {
                        done.iter().for_each(|it| tracing::info!("{} {}: {}", it.action, it.name, it.reason))
                    }
                    Err(error) => tracing::warn!("housekeeping: {error}"),
                }
            }
        })));
    }
}

impl Sweeper<'_> {
    /// Notes the step, and takes it unless this is a dry run.
    async fn act(
        &mut self,
        action: Action,
        name: &str,
        reason: &str,
        step: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if !self.options.dry_run {
            step.await?;
        }
        self.done.push(Swept { action, name: name.into(), reason: reason.into() });
        Ok(())
    }

    fn note_failure(&mut self, name: &str, result: Result<()>) {
        self.done.extend(result.err().map(|it| Swept {
            action: Action::Failed,
            name: name.into(),
            reason: it.to_string(),
        }));
    }

    async fn clear(&mut self, path: &Path, name: &str, reason: &str) -> Result<()> {
        self.act(Action::Cleared, name, reason, self.fleet.home().discard(path)).await
    }

    async fn sandbox(&mut self, name: &str, containers: &[Listed]) -> Result<()> {
        let (fleet, folder) = (self.fleet, self.fleet.home().sandbox(name)?);
        let Some(_lock) = fleet.home().try_lock(SANDBOXES, name)? else { return Ok(()) };
        let record = fleet.record(name).await?;
        let cell = record.as_ref().and_then(|record| fleet.cell(name, record));
        let is_current = |listed: &&Listed| cell.as_ref().is_some_and(|cell| cell.container.id == listed.id);
        if let Some(cell) = cell.as_ref().filter(|_| !containers.iter().any(|listed| is_current(&listed))) {
            match fleet.check_engine(cell).await {
                // It is for a sweep on that engine.
                Err(error) if error.kind == ErrorKind::Engine => return Ok(()),
                checked => checked?,
            }
        }
        for stray in containers.iter().filter(|listed| !is_current(listed) && !listed.running) {
            // A proxy is made, and then started, under the lock; so one that was listed before it may be running now.
            if matches!(fleet.engine().state(&stray.id).await?, RunState::Stopped { .. }) {
                self.act(
                    Action::Cleared,
                    name,
                    "a container that no record names",
                    fleet.engine().remove(&stray.id),
                )
                .await?;
            }
        }
        let Some(record) = record else {
            let is_debris = folder.exists() && containers.iter().all(|listed| !listed.running);
            return if is_debris { self.clear(&folder, name, "an unfinished create").await } else { Ok(()) };
        };
        for leftover in
            names_in(&folder).iter().filter(|it| it.starts_with(KIT_PREFIX) || it.ends_with(".new"))
        {
            if cell.as_ref().is_none_or(|cell| cell.kit() != folder.join(leftover)) {
                self.clear(&folder.join(leftover), name, "files of an unfinished change").await?;
            }
        }
        if let Some(cell) = &cell {
            return self.deadlines(cell, containers.iter().find(is_current)).await;
        }
        let retention = self
            .options
            .workspaces_older_than
            .map(|Span(it)| it)
            .or(fleet.settings().workspace_retention.duration());
        let retention =
            retention.into_iter().chain(folder.join(TEMPORARY).exists().then_some(TEMPORARY_RETENTION)).min();
        if retention.zip(Record::age(&folder)).is_some_and(|(retention, age)| age >= retention) {
            let kept =
                if record.spec.workspace.is_some() { "; its workspace is yours, and stays" } else { "" };
            let erase = async {
                fleet.erase(name).await.map(|()| fleet.log_event(name, "removed", &["retention".into()]))
            };
            self.act(Action::Removed, name, &format!("retired for longer than the retention{kept}"), erase)
                .await?;
        }
        Ok(())
    }

    async fn deadlines(&mut self, cell: &Cell, listed: Option<&Listed>) -> Result<()> {
        let (fleet, mut running) = (self.fleet, listed.is_some_and(|listed| listed.running));
        if running && !self.options.dry_run {
            fleet.replace_dead_proxy(cell).await?;
        }
        if running && !cell.spec.self_stop {
            let status = fleet.link(cell).status_after(&Request::Status).await?.filter(|status| !status.busy);
            let is_due =
                status.is_some_and(|it| [it.idle_left, it.lifetime_left].contains(&Some(Duration::ZERO)));
            // The watchdog decides again, in one step with stopping, in case work has just arrived.
            if is_due && (self.options.dry_run || fleet.halt(cell, When::Due).await?.is_none()) {
                let reason = if cell.container.has_expired() { "its lifetime has ended" } else { "idle" };
                self.act(Action::Stopped, &cell.name, reason, fleet.engine().stop(&cell.container.id))
                    .await?;
                running = false;
            }
        }
        if running || (listed.is_some() && !cell.container.has_expired()) {
            return Ok(());
        }
        // The list is older than the lock.
        let reason = match fleet.engine().state(&cell.container.id).await? {
            RunState::Gone => "its container was removed",
            RunState::Stopped { .. } if cell.container.has_expired() => "its lifetime has ended",
            _ => return Ok(()),
        };
        self.act(Action::Retired, &cell.name, reason, fleet.retire(cell, reason)).await
    }

    async fn spare(&mut self, name: &str, containers: &[Listed]) -> Result<()> {
        let fleet = self.fleet;
        let Some(_lock) = fleet.home().try_lock(SPARES, name)? else { return Ok(()) };
        if containers.iter().any(|listed| listed.running && !listed.is_proxy())
            || fleet.spare_link(name).into_link().answers().await
        {
            return Ok(());
        }
        let clear = async {
            for listed in containers {
                fleet.engine().remove(&listed.id).await?;
            }
            fleet.home().discard(&fleet.home().path(SPARES, name)).await
        };
        self.act(Action::Cleared, name, "a spare that has stopped", clear).await
    }

    async fn files(&mut self) -> Result<()> {
        let (fleet, home) = (self.fleet, self.fleet.home());
        let retention = self.options.packages_older_than.map_or(PACKAGE_RETENTION, |Span(it)| it);
        for name in home.names(PACKAGES) {
            let (Some(_lock), path) = (home.try_lock(PACKAGES, &name)?, home.path(PACKAGES, &name)) else {
                continue;
            };
            let unused = path
                .metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
                .and_then(|it| it.elapsed().ok());
            let retention =
                if name.starts_with(SUPERSEDED) { retention.min(SUPERSEDED_RETENTION) } else { retention };
            // An image that a container still uses stays, and is tried again by a later sweep.
            if unused.is_some_and(|unused| unused >= retention)
                && !super::microvm::is_in_use(&path)
                && (self.options.dry_run || fleet.drop_custom_image(&name).await)
            {
                self.clear(&path, &name, "cached packages that have not been used").await?;
            }
        }
        for key in home.names(CHECKPOINTS) {
            if let Some(_lock) = home.try_lock(CHECKPOINTS, &key)?.filter(|_| !fleet.is_tagged(&key))
                && (self.options.dry_run || fleet.release_checkpoint(&key).await?)
            {
                self.act(Action::Cleared, &key, "an image that no checkpoint or sandbox uses", async {
                    Ok(())
                })
                .await?;
            }
        }
        for name in home.names(TRASH) {
            if let Some(_lock) = home.try_lock(TRASH, &name)?.filter(|_| home.path(TRASH, &name).exists()) {
                self.clear(&home.path(TRASH, &name), &name, "an unfinished removal").await?;
            }
        }
        for name in home.names(BINARIES).iter().filter(|name| !name.starts_with(WATCHDOG_HASH)) {
            if home.path(BINARIES, name).metadata().is_ok_and(|metadata| metadata.nlink() == 1) {
                self.clear(&home.path(BINARIES, name), name, "another version's watchdog").await?;
            }
        }
        // Releasing a lock removes its file, which a holder that was killed could not.
        for (area, name) in home.names(LOCKS).iter().filter_map(|lock| lock.split_once('+')) {
            home.try_lock(area, name)?;
        }
        Ok(())
    }
}
