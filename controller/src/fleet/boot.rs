//! Starting and stopping a cell's container.

use std::{fs, time::Duration};

use napbox_watchdog::{
    control::{ControlFile, LIFELINE, PROXY, Phase, SOCKET},
    protocol::{Reply, Request, Status, When},
    rules::Rules,
};
use tokio::time::{Instant, sleep};

use super::{
    Fleet,
    cell::{Cell, Role},
    home::write_public,
    host_network,
};
use crate::{
    engine::{RunState, elsewhere},
    error::{Doing, Error, ErrorKind, Result, blocking},
    sandbox::{VM_LINK, Workspace, unexpected},
    spec::{HOME, Network, WORKSPACE},
};

/// How long a started container may take to show that it is ready.
const READY_WITHIN: Duration = Duration::from_secs(60);
/// How often the engine is asked meanwhile whether it has died.
const CHECK_EVERY: Duration = Duration::from_millis(100);

impl Fleet {
    /// Starts a container that is not running, and returns once its watchdog listens.
    pub(super) async fn boot(&self, cell: &Cell) -> Result<()> {
        let (control, id) = (cell.control(), &cell.container.id);
        let prepared = cell.clone();
        blocking(move || prepared.hand_over_files().and_then(|()| make_mount_points(&prepared))).await?;
        cell.save_settings()?;
        for stale in [control.join(Phase::NAME), control.join(SOCKET), cell.folder.join(VM_LINK).join(SOCKET)]
        {
            let _ = fs::remove_file(stale);
        }
        let proxy =
            if cell.spec.network == Network::Filtered { Some(self.start_proxy(cell).await?) } else { None };
        let started = self.start_until(id, || Phase::load(&control).is_ok()).await;
        if let (Err(_), Some(proxy)) = (&started, proxy) {
            let _ = self.engine().remove(&proxy).await;
        }
        started
    }

    async fn start_until(&self, id: &str, is_ready: impl Fn() -> bool) -> Result<()> {
        let result = async {
            self.engine().start(id).await?;
            let (began, mut checked) = (Instant::now(), Instant::now());
            while !is_ready() {
                if checked.elapsed() >= CHECK_EVERY {
                    checked = Instant::now();
                    let is_alive = self.engine().state(id).await? == RunState::Running;
                    if !is_alive && !is_ready() {
                        return Err(self.explain_failed_start(id).await);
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

    async fn explain_failed_start(&self, id: &str) -> Error {
        let words = self.engine().last_words(id).await.unwrap_or_else(|| "it left no message".into());
        if words.contains("control folder") && !words.contains("Permission denied") {
            return elsewhere(&words);
        }
        Error::new(ErrorKind::Engine, format!("the sandbox did not start: {words}"))
            .fix("run `napbox doctor --deep`")
    }

    /// Returns the proxy's container, which lives until the watchdog that connects to it exits.
    async fn start_proxy(&self, cell: &Cell) -> Result<String> {
        let folder = cell.container_control().join(PROXY);
        for stale in [LIFELINE, SOCKET] {
            let _ = fs::remove_file(folder.join(stale));
        }
        self.rules(cell)?.save(&folder).doing("write to", &folder)?;
        if let Some(server) = self.settings().dns {
            write_public(&cell.kit().join("etc/resolv.conf"), format!("nameserver {server}\n"), 0o644)?;
        }
        let id = self.engine().create(self.proxy_blueprint(cell, self.empty_image().await?).await?).await?;
        match self.start_until(&id, || folder.join(LIFELINE).exists()).await {
            Ok(()) => Ok(id),
            Err(error) => self.engine().remove(&id).await.and(Err(error)),
        }
    }

    pub(super) fn rules(&self, cell: &Cell) -> Result<Rules> {
        let (allow, deny) =
            (cell.spec.allow.iter().cloned().collect(), cell.spec.deny.iter().cloned().collect());
        Ok(Rules { allow, deny, mirrors: Vec::new(), upstream: host_network::upstream_proxy()? })
    }

    /// Asks the watchdog to stop, and returns once it has exited; or with its status, if `when` does not hold.
    /// The engine may take a moment longer to notice.
    pub(super) async fn halt(&self, cell: &Cell, when: When) -> Result<Option<Status>> {
        match self.link(cell).ask(&Request::Stop(when)).await {
            Ok(Some((Reply::Status(status), _))) => return Ok(Some(status)),
            Ok(Some((Reply::Stopping, mut connection))) => {
                let exit = tokio::time::timeout(
                    cell.spec.grace.0 + Duration::from_secs(5),
                    connection.frames.next(),
                );
                // A relay, or a guest, ends before its container does.
                if exit.await.is_ok() && !self.link(cell).is_relayed() && !cell.is_microvm() {
                    return Ok(None);
                }
            }
            Ok(Some((other, _))) => return Err(unexpected(&other)),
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
            RunState::Paused => Err(self.link(cell).paused()),
            RunState::Running => {
                // With no phase, a start is under way that its controller did not live to see.
                for _ in 0..200 {
                    if self.link(cell).phase().is_some() {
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

impl Cell {
    pub fn save_settings(&self) -> Result<()> {
        if self.is_microvm() {
            self.vmm_settings()
                .save(&self.container_control())
                .doing("write to", &self.container_control())?;
        }
        self.watchdog_settings().save(&self.control()).doing("write to", &self.control())
    }
}

/// The engine would make these as root, and the caller could then not remove them.
fn make_mount_points(cell: &Cell) -> Result<()> {
    for mount in &cell.spec.mounts {
        for (inside, on_host) in [(WORKSPACE, cell.workspace()), (HOME, cell.home())] {
            if let (Ok(below), Some(on_host)) = (mount.target.strip_prefix(inside), on_host) {
                let folder = Workspace::at(on_host, None)?;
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
