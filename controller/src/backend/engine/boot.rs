//! Starting a sandbox's container, and giving its watchdog the settings.

use std::{collections::BTreeSet, fs, time::Duration};

use napbox_files::{At, Placer};
use napbox_protocol::{
    control::{CONTROL, ControlFile, Phase, SOCKET, set_aside},
    messages::CgroupLimits,
    settings::PinnedMount,
};
use tokio::time::sleep;

use super::{
    EngineBackend,
    api::{Startup, elsewhere, failed_start},
    container::{Container, Role, VM_LINK},
};
use crate::{
    backend::RunState,
    error::{Doing, Error, Result},
    files::{HostFiles, HostFolders, Workspace, open_folder},
    spec::{HOME, Network, Spec, WORKSPACE},
    streams::blocking,
};

/// A watchdog that runs is ready within milliseconds. This leaves room for a VM's file share.
const SILENCE: Duration = Duration::from_secs(3);

impl EngineBackend {
    /// Returns once the watchdog takes work, with whether the limits are in force.
    pub(super) async fn boot(&self, container: &Container) -> Result<bool> {
        // Before any mount point is made below one of them.
        self.check_paths(&container.spec)?;
        let prepared = container.clone();
        blocking(move || {
            hand_over_files(&prepared)?;
            make_mount_points(&prepared)
        })
        .await?;
        let is_running = self
            .link(container)
            .status()
            .await
            .is_ok_and(|status| status.is_some());
        if !is_running {
            self.forget_last_run(container);
        }
        if container.spec.network != Network::Filtered {
            return self.start_and_configure(container).await;
        }
        let proxy = self.start_proxy(container).await?;
        let started = self.start_and_configure(container).await;
        if started.is_err() {
            self.notices.note_leftover(self.engine.remove(&proxy).await);
        }
        started
    }

    fn forget_last_run(&self, container: &Container) {
        self.relays.forget(container.id());
        set_aside(&container.control().join(Phase::NAME));
        set_aside(&container.outer_control().join(Phase::NAME));
        for folder in [container.control(), container.folder.join(VM_LINK)] {
            let _ = fs::remove_file(folder.join(SOCKET));
        }
    }

    async fn start_and_configure(&self, container: &Container) -> Result<bool> {
        // A source that some workload can reach may have become a symlink since it was checked.
        self.check_paths(&container.spec)?;
        let pinned = self.pinned_mounts(&container.spec)?;
        let is_ready = || Phase::load(&container.outer_control()).is_ok();
        let startup = if container.role == Role::Named {
            Startup::Stays
        } else {
            Startup::RemovesItself
        };
        tokio::select! {
            started = self.engine.start_until(container.id(), startup, is_ready) => started?,
            error = self.ready_elsewhere(container.id(), is_ready) => return Err(error),
        }
        let confirmed = self.configure_and_confirm(container, pinned).await;
        if confirmed.is_err() {
            self.notices
                .note_leftover(self.engine.stop(container.id()).await);
        }
        confirmed
    }

    async fn configure_and_confirm(
        &self,
        container: &Container,
        pinned: Vec<PinnedMount>,
    ) -> Result<bool> {
        let found = self
            .send_settings(container, pinned)
            .await?
            .ok_or_else(|| failed_start(None))?;
        self.check_paths(&container.spec)?;
        self.confirm_limits(container, found).await
    }

    /// Ends only if the watchdog has said that it is ready, in a folder that is not the one here.
    async fn ready_elsewhere(&self, id: &str, is_ready: impl Fn() -> bool) -> Error {
        let phase = format!("{CONTROL}/{}", Phase::NAME);
        loop {
            sleep(Duration::from_secs(1)).await;
            if self.engine.state(id).await != Ok(RunState::Running) {
                continue;
            }
            // While Docker 20.10 looks into a container, its mounts show twice in there, and a
            // spare that sees that is never reused. So a start that is only slow is left alone.
            sleep(SILENCE).await;
            if !is_ready() && self.engine.has_file(id, &phase).await == Ok(true) && !is_ready() {
                return elsewhere("the sandbox's control folder is not the one here");
            }
        }
    }

    /// Returns the limits of the container's cgroup, unless it has stopped.
    pub(super) async fn send_settings(
        &self,
        container: &Container,
        pinned: Vec<PinnedMount>,
    ) -> Result<Option<CgroupLimits>> {
        let mut settings = container.watchdog_settings();
        settings.pinned = pinned;
        if let Some(disk) = &mut settings.disk {
            disk.keep_free = self.keep_free();
        }
        if !container.is_microvm() {
            return self.link(container).configure(settings).await;
        }
        // The outer watchdog starts the guest, once it has its own settings.
        let Some(limits) = self
            .outer_link(container)
            .configure(container.vmm_settings())
            .await?
        else {
            return Ok(None);
        };
        let has_booted = || Phase::load(&container.control()).is_ok();
        if !has_booted() {
            self.engine
                .start_until(container.id(), Startup::Stays, has_booted)
                .await?;
        }
        let configured = self.link(container).configure(settings).await?;
        Ok(configured.map(|_| limits))
    }

    /// Gives a running sandbox a new proxy if its own has died.
    pub(super) async fn replace_dead_proxy(&self, container: &Container) -> Result<()> {
        if !self.lacks_proxy(container).await? {
            return Ok(());
        }
        self.check_engine(container).await?;
        for listed in self.containers(Some(&container.name)).await? {
            if listed.is_proxy {
                self.engine.remove(&listed.id).await?;
            }
        }
        self.start_proxy(container).await?;
        self.send_settings(container, Vec::new()).await?;
        self.notices.warn(format!(
            "the proxy of {} had died, and was started again",
            container.name
        ));
        Ok(())
    }
}

/// Hands workspace and home to the commands' user, if they are not its yet.
fn hand_over_files(container: &Container) -> Result<()> {
    let Some(owner) = container.instance.owner.on_host() else {
        return Ok(());
    };
    let placer = Placer {
        owner: Some(owner),
        ..Placer::default()
    };
    let folder = open_folder(&container.folder)?;
    for name in ["workspace", "home"] {
        let at = At {
            folder: &folder,
            name: name.as_ref(),
        };
        if !placer.is_given(at) {
            placer
                .give_tree(at)
                .doing("hand over", &container.folder.join(name))?;
        }
    }
    Ok(())
}

/// The engine would make these as root, and the caller could then not remove them.
fn make_mount_points(container: &Container) -> Result<()> {
    for mount in &container.spec.mounts {
        let (below, on_host) = if let Ok(below) = mount.target.strip_prefix(WORKSPACE) {
            (below, container.workspace())
        } else if let Ok(below) = mount.target.strip_prefix(HOME) {
            (below, container.home())
        } else {
            continue;
        };
        let Some(on_host) = on_host else { continue };
        let unmounted = Spec {
            mounts: BTreeSet::new(),
            ..container.spec.clone()
        };
        let folders = HostFolders {
            workspace: on_host,
            home: None,
            quota: None,
        };
        let folder = Workspace::new(HostFiles::open(folders, &unmounted, None)?);
        match folder.stat(below) {
            Ok(_) => {}
            Err(_) if mount.source.is_dir() => folder.mkdir(below)?,
            Err(_) => folder.write(below, "")?,
        }
    }
    Ok(())
}
