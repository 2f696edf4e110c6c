//! The [`Backend`] that the life cycle of named sandboxes sees.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use napbox_protocol::{
    control::{ControlFile, DiskUse, Phase},
    messages::{Status, StopReason, When},
};

use super::{
    EngineBackend,
    assemble::Parts,
    container::{Container, Folder, KIT_PREFIX, Role},
    kit::{self, TEMPORARY},
    spares::is_pooled,
    state::{SANDBOXES, names_in},
};
use crate::{
    backend::{Backend, Capability, Deployed, Exited, Listed, Provisions, Reach, RunState, Volume},
    error::Result,
    files::{Allowance, Counted, HostFiles, HostFolders},
    link::Link,
    spec::{Instance, Isolation, Options, Spec},
    streams::blocking,
    sweep::SweepLog,
};

impl EngineBackend {
    pub fn folder_of(&self, name: &str) -> Folder {
        Folder(self.state.path(SANDBOXES, name))
    }

    pub fn container_of(&self, sandbox: &Deployed) -> Container {
        Container {
            role: Role::Named,
            name: sandbox.name.clone(),
            folder: self.folder_of(&sandbox.name),
            spec: sandbox.spec.clone(),
            instance: sandbox.instance.clone(),
            indexes: None,
        }
    }
}

#[async_trait]
impl Backend for EngineBackend {
    async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.offered_levels().await
    }

    async fn resolve(&self, options: &Options, base: Spec) -> Result<Spec> {
        let spec = self.anchored(options)?.over(base)?;
        self.with_required_isolation(spec, options).await
    }

    async fn admit(&self, spec: &Spec) -> Result<()> {
        self.check_level(spec).await?;
        self.check_limits(spec).await?;
        self.owner_of(spec).await.map(drop)
    }

    fn check_room(&self) -> Result<()> {
        self.check_free_disk()
    }

    async fn prepare(&self, name: &str, spec: Spec, provisions: Provisions) -> Result<Deployed> {
        self.check_paths(&spec)?;
        self.state.trim_ballast();
        let parts = Parts {
            role: Role::Named,
            name: name.into(),
            folder: self.folder_of(name),
            owner: self.owner_of(&spec).await?,
            spec,
            provisions,
            indexes: None,
        };
        let Container {
            name,
            spec,
            instance,
            ..
        } = self.assemble(parts).await?;
        Ok(Deployed {
            name,
            spec,
            instance,
        })
    }

    async fn start(&self, sandbox: &mut Deployed) -> Result<()> {
        sandbox.instance.limited = self.boot(&self.container_of(sandbox)).await?;
        Ok(())
    }

    async fn configure(&self, sandbox: &mut Deployed) -> Result<bool> {
        let container = self.container_of(sandbox);
        let Some(found) = self.send_settings(&container, Vec::new()).await? else {
            return Ok(false);
        };
        let confirmed = self.confirm_limits(&container, found).await;
        sandbox.instance.limited = confirmed == Ok(true);
        confirmed.map(|_| true)
    }

    async fn resize(&self, sandbox: &Deployed) -> Result<bool> {
        let Some(limits) = self.limits(&sandbox.spec).await? else {
            return Ok(true);
        };
        // runsc has no update, and a guest's memory is fixed at its boot.
        if sandbox.spec.isolation != Isolation::Container {
            return Ok(false);
        }
        self.engine.update(&sandbox.instance.id, limits).await
    }

    async fn stock(&self, sandbox: &Deployed, installs: Vec<PathBuf>) -> Result<()> {
        let container = self.container_of(sandbox);
        blocking(move || kit::stock(&container, &installs)).await
    }

    fn refresh(&self, sandbox: &Deployed) -> Result<bool> {
        self.refresh_kit(&self.container_of(sandbox))
    }

    async fn revive_proxy(&self, sandbox: &Deployed) -> Result<()> {
        self.replace_dead_proxy(&self.container_of(sandbox)).await
    }

    async fn has_lost_proxy(&self, sandbox: &Deployed) -> Result<bool> {
        self.lacks_proxy(&self.container_of(sandbox)).await
    }

    async fn state(&self, id: &str) -> Result<RunState> {
        self.engine.state(id).await
    }

    async fn settled_state(&self, sandbox: &Deployed) -> Result<RunState> {
        // It may have stopped for a full disk, and is about to be started.
        self.state.trim_ballast();
        self.settle_down(&self.container_of(sandbox)).await
    }

    async fn check_is_here(&self, sandbox: &Deployed) -> Result<()> {
        self.check_engine(&self.container_of(sandbox)).await
    }

    fn connect(&self, name: &str, instance: Option<&Instance>) -> Link {
        self.connector_to(self.folder_of(name).control(), instance)
            .into_link()
    }

    fn is_listening(&self, sandbox: &Deployed) -> bool {
        self.connector(&self.container_of(sandbox)).listens()
    }

    async fn halt(&self, sandbox: &Deployed, when: When) -> Result<Option<Status>> {
        self.ask_to_stop(&self.container_of(sandbox), when).await
    }

    async fn stop(&self, id: &str) -> Result<()> {
        self.engine.stop(id).await
    }

    async fn destroy(&self, sandbox: &Deployed) -> Result<()> {
        self.engine.remove(&sandbox.instance.id).await?;
        self.state
            .discard(&self.folder_of(&sandbox.name).kit(&sandbox.instance))
            .await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.engine.remove(id).await
    }

    async fn list(&self, name: Option<&str>) -> Result<Vec<Listed>> {
        let mut containers = self.containers(name).await?;
        containers.retain(|container| !is_pooled(&container.name));
        Ok(containers)
    }

    async fn exits(&self) -> Result<BoxStream<'static, Exited>> {
        self.engine.profile().await?;
        Ok(self.follow_exits())
    }

    fn stop_reason(&self, name: &str) -> Option<StopReason> {
        match Phase::load(&self.folder_of(name).control()) {
            Ok(Phase::Stopped(reason)) => Some(reason),
            _ => None,
        }
    }

    fn volume(&self, name: &str) -> Volume {
        let folder = self.folder_of(name);
        let measured = DiskUse::load(&folder.control()).ok();
        Volume {
            workspace: folder.workspace(),
            used: measured.map(|disk| disk.used),
        }
    }

    fn host_files(
        &self,
        name: &str,
        spec: &Spec,
        instance: Option<&Instance>,
        reach: Reach,
    ) -> Result<HostFiles> {
        let folder = self.folder_of(name);
        let mut own = vec![folder.workspace(), folder.home()];
        if let Some(instance) = instance {
            own.extend(TEMPORARY.map(|temporary| folder.kit(instance).join(temporary.part)));
        }
        let counted = Counted {
            folder: folder.to_path_buf(),
            control: folder.control(),
            own,
            borrowed: spec.workspace.clone(),
            limit: spec.disk.as_bytes(),
            keep_free: self.keep_free(),
        };
        let folders = HostFolders {
            workspace: spec.workspace.clone().unwrap_or_else(|| folder.workspace()),
            home: (reach == Reach::WorkspaceAndHome).then(|| folder.home()),
            quota: Some(Arc::new(Allowance::new(counted))),
        };
        let link = instance.map(|instance| self.connect(name, Some(instance)));
        HostFiles::open(folders, spec, link)
    }

    fn environment(&self, sandbox: &Deployed) -> BTreeMap<String, String> {
        self.container_of(sandbox).environment()
    }

    async fn sweep(
        &self,
        name: &str,
        current: Option<&Deployed>,
        log: &mut SweepLog,
    ) -> Result<()> {
        let folder = self.folder_of(name);
        let current_kit = current.map(|sandbox| folder.kit(&sandbox.instance));
        for entry in names_in(&folder) {
            let path = folder.join(&entry);
            let is_of_a_change = entry.starts_with(KIT_PREFIX) || entry.ends_with(".new");
            if is_of_a_change && current_kit.as_ref() != Some(&path) {
                self.state
                    .clear(&path, name, "files of an unfinished change", log)
                    .await?;
            }
        }
        Ok(())
    }
}
