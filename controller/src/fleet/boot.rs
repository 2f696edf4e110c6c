//! Starting and stopping a cell's container.

use std::{fs, time::Duration};

use napbox_protocol::{
    control::{CONTROL, ControlFile, Phase, SOCKET, set_aside},
    messages::{CgroupLimits, Reply, Request, Status, When},
};
use tokio::time::{Instant, sleep};

use super::{
    Fleet,
    cell::{Cell, Role},
    connector::VM_LINK,
};
use crate::{
    engine::{RunState, elsewhere},
    error::{Error, ErrorKind, Result},
    files::{HostFiles, HostFolders, Workspace},
    link::{Answer, unexpected},
    spec::{HOME, Network, WORKSPACE},
    streams::blocking,
};

/// How long a started container may take to show that it is ready.
const READY_WITHIN: Duration = Duration::from_secs(60);
/// How often the engine is asked meanwhile whether it has died.
const CHECK_EVERY: Duration = Duration::from_millis(100);

impl Fleet {
    /// Starts a container that is not running, and returns once its watchdog listens and has the limits that it should.
    pub(super) async fn boot(&self, cell: &mut Cell) -> Result<()> {
        let control = cell.control();
        let prepared = cell.clone();
        blocking(move || prepared.hand_over_files().and_then(|()| make_mount_points(&prepared))).await?;
        let is_running = self.link(cell).status().await.is_ok_and(|status| status.is_some());
        if !is_running {
            self.shared.relays.forget(&cell.container.id);
            set_aside(&control.join(Phase::NAME));
            set_aside(&cell.container_control().join(Phase::NAME));
            for stale in [control.join(SOCKET), cell.folder.join(VM_LINK).join(SOCKET)] {
                let _ = fs::remove_file(stale);
            }
        }
        let is_filtered = cell.spec.network == Network::Filtered;
        let proxy = if is_filtered { Some(self.start_proxy(cell).await?) } else { None };
        let start = async {
            // A source that some workload can reach may have become a symlink since it was checked.
            self.check_paths(&cell.spec)?;
            let pinned = self.pinned_mounts(&cell.spec)?;
            let is_ready = || Phase::load(&cell.container_control()).is_ok();
            let started = self.start_until(&cell.container.id, cell.role != Role::Named, is_ready);
            let elsewhere = self.ready_elsewhere(&cell.container.id, is_ready);
            tokio::select! {
                started = started => started?,
                error = elsewhere => return Err(error),
            }
            let confirmed = async {
                let found = self.configure(cell, pinned).await?.ok_or_else(|| failed_start(None))?;
                self.check_paths(&cell.spec)?;
                self.confirm_limits(cell, found).await
            };
            let confirmed = confirmed.await;
            if confirmed.is_err() {
                self.note_leftover(self.engine().stop(&cell.container.id).await);
            }
            confirmed
        };
        let started = start.await;
        if let (Err(_), Some(proxy)) = (&started, proxy) {
            self.note_leftover(self.engine().remove(&proxy).await);
        }
        cell.container.limited = started?;
        Ok(())
    }

    /// Ends only if the watchdog has said that it is ready, in a folder that is not the one here.
    async fn ready_elsewhere(&self, id: &str, is_ready: impl Fn() -> bool) -> Error {
        let phase = format!("{CONTROL}/{}", Phase::NAME);
        loop {
            sleep(Duration::from_secs(1)).await;
            if self.engine().has_file(id, &phase).await == Ok(true) {
                // A VM's file share may lag.
                sleep(Duration::from_secs(1)).await;
                if !is_ready() {
                    return elsewhere("the sandbox's control folder is not the one here");
                }
            }
        }
    }

    /// Returns the limits of the container's cgroup, unless it has stopped.
    pub(super) async fn configure(
        &self,
        cell: &Cell,
        pinned: Vec<napbox_protocol::settings::PinnedMount>,
    ) -> Result<Option<CgroupLimits>> {
        let mut settings = cell.watchdog_settings();
        settings.pinned = pinned;
        if let Some(disk) = &mut settings.disk {
            disk.keep_free = self.keep_free();
        }
        if !cell.is_microvm() {
            return self.link(cell).configure(settings).await;
        }
        let Some(limits) = self.container_link(cell).configure(cell.vmm_settings()).await? else {
            return Ok(None);
        };
        if Phase::load(&cell.control()).is_err() {
            self.start_until(&cell.container.id, false, || Phase::load(&cell.control()).is_ok()).await?;
        }
        Ok(self.link(cell).configure(settings).await?.map(|_| limits))
    }

    pub(super) async fn start_until(
        &self,
        id: &str,
        removes_itself: bool,
        is_ready: impl Fn() -> bool,
    ) -> Result<()> {
        let result = async {
            let attached = if removes_itself { Some(self.engine().attach(id).await?) } else { None };
            self.engine().start(id).await?;
            let (began, mut checked) = (Instant::now(), Instant::now());
            while !is_ready() {
                if checked.elapsed() >= CHECK_EVERY {
                    checked = Instant::now();
                    let is_alive = self.engine().state(id).await? == RunState::Running;
                    if !is_alive && !is_ready() {
                        let log = match attached {
                            Some(log) => log,
                            None => self.engine().log(id).await?,
                        };
                        return Err(failed_start(log.last_words().await));
                    }
                    if began.elapsed() > READY_WITHIN {
                        // Left running, it would only hold its memory until the deadlines.
                        self.engine().stop(id).await?;
                        return Err(Error::new(
                            ErrorKind::Unresponsive,
                            "the sandbox was not ready after a minute",
                        )
                        .fix("try again when the host is less busy"));
                    }
                }
                sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        match (result.await, self.engine().traits().await?.selinux) {
            (Err(error), true) if error.message.to_lowercase().contains("permission denied") => Err(error
                .fix(
                    "SELinux is enforcing: label folders of your own with `chcon -R -t container_file_t DIR`",
                )),
            (result, _) => result,
        }
    }

    /// Asks the watchdog to stop, and returns once it has exited; or with its status, if `when` does not hold.
    /// The engine may take a moment longer to notice.
    pub(super) async fn halt(&self, cell: &Cell, when: When) -> Result<Option<Status>> {
        self.check_engine(cell).await?;
        match self.link(cell).ask(&Request::Stop(when)).await {
            Ok(Some(Answer { reply: Reply::Status(status), .. })) => return Ok(Some(status)),
            Ok(Some(Answer { reply: Reply::Stopping, mut connection })) => {
                let exit = tokio::time::timeout(
                    cell.spec.grace.0 + Duration::from_secs(5),
                    connection.frames.next(),
                );
                // A relay, or a guest, ends before its container does.
                if exit.await.is_ok() && !self.connector(cell).is_relayed() && !cell.is_microvm() {
                    return Ok(None);
                }
            }
            Ok(Some(other)) => return Err(unexpected(&other.reply)),
            Ok(None) => {}
            // Paused, or out of pids for a relay: the engine can still stop it.
            Err(error) if when != When::Now => return Err(error),
            Err(_) => {}
        }
        self.engine().stop(&cell.container.id).await.map(|()| None)
    }

    /// The container's state once any stop that is under way is over.
    pub(super) async fn settled_state(&self, cell: &Cell) -> Result<RunState> {
        let id = &cell.container.id;
        match self.engine().state(id).await? {
            RunState::Paused => Err(self.connector(cell).paused()),
            RunState::Running => {
                // With no phase, a start is under way that its controller did not live to see.
                for _ in 0..200 {
                    if self.connector(cell).phase().is_some() {
                        break;
                    }
                    sleep(Duration::from_millis(5)).await;
                }
                if self.link(cell).status_after(&Request::Status).await?.is_some() {
                    return Ok(RunState::Running);
                }
                self.engine().stop(id).await?;
                self.engine().state(id).await
            }
            state => Ok(state),
        }
    }

    /// Removes the container and its kit. The sandbox's files and control folder stay.
    pub(super) async fn dismantle(&self, cell: &Cell) -> Result<()> {
        self.engine().remove(&cell.container.id).await?;
        self.home().discard(&if cell.role == Role::Named { cell.kit() } else { cell.folder.clone() }).await
    }
}

fn failed_start(last_words: Option<String>) -> Error {
    let error = |cause: &str| Error::new(ErrorKind::Engine, format!("the sandbox did not start: {cause}"));
    let Some(words) = last_words else {
        return error("it ended without a word")
            .fix("see the engine's own log, and raise --memory if that is low");
    };
    let is_about_the_folder = words.contains("find the control folder")
        || words.contains("read the control folder")
        || words.contains("another container");
    if is_about_the_folder && !words.contains("Permission denied") {
        elsewhere(&words)
    } else {
        error(&words)
    }
}

/// The engine would make these as root, and the caller could then not remove them.
fn make_mount_points(cell: &Cell) -> Result<()> {
    for mount in &cell.spec.mounts {
        for (inside, on_host) in [(WORKSPACE, cell.workspace()), (HOME, cell.home())] {
            if let (Ok(below), Some(on_host)) = (mount.target.strip_prefix(inside), on_host) {
                let unmounted = crate::Spec { mounts: Default::default(), ..cell.spec.clone() };
                let folder = Workspace::new(HostFiles::open(
                    HostFolders { workspace: on_host, home: None, quota: None },
                    &unmounted,
                    None,
                )?);
                match folder.stat(below) {
                    Ok(_) => {}
                    Err(_) if mount.source.is_dir() => folder.mkdir(below)?,
                    Err(_) => folder.write(below, "")?,
                }
            }
        }
    }
    Ok(())
}
