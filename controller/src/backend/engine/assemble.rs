//! Making a container and its folders.

use std::sync::Arc;

use napbox_protocol::{
    control::{PROXY, wall_clock},
    journal,
    messages::VERSION,
};

use super::{
    EngineBackend,
    container::{Container, Folder, Role},
    host_network::Indexes,
    state::make_folder,
};
use crate::{
    backend::Provisions,
    error::Result,
    ids::random_id,
    spec::{Instance, Network, Owner, Spec},
    streams::blocking,
};

pub(super) struct Parts {
    pub role: Role,
    pub name: String,
    pub folder: Folder,
    pub spec: Spec,
    pub owner: Owner,
    pub provisions: Provisions,
    pub indexes: Option<Arc<Indexes>>,
}

impl EngineBackend {
    /// Does not start it. On failure the new kit is gone again.
    pub(super) async fn assemble(&self, parts: Parts) -> Result<Container> {
        let Parts {
            role,
            name,
            folder,
            spec,
            owner,
            provisions,
            indexes,
        } = parts;
        let created = wall_clock();
        let instance = Instance {
            id: String::new(),
            generation: if role == Role::Named {
                random_id()[..6].to_owned()
            } else {
                role.to_string()
            },
            protocol: VERSION,
            backend: Some(self.engine.identity().await?),
            image: provisions.image.clone(),
            owner,
            limited: self.limits(&spec).await?.is_some(),
            created,
            expires: spec.lifetime.duration().map(|lifetime| created + lifetime),
        };
        let mut container = Container {
            role,
            name,
            folder,
            spec,
            instance,
            indexes,
        };
        match self.create(&container, provisions).await {
            Ok(id) => container.instance.id = id,
            Err(error) => {
                self.notices
                    .note_leftover(self.state.discard(&container.kit()).await);
                return Err(error);
            }
        }
        Ok(container)
    }

    async fn create(&self, container: &Container, provisions: Provisions) -> Result<String> {
        let backend = self.clone();
        let planned = container.clone();
        blocking(move || {
            make_folders(&planned)?;
            backend.pack_kit(&planned, &provisions)
        })
        .await?;
        let mut blueprint = self.blueprint(container).await?;
        if container.is_microvm() {
            blueprint = Box::pin(self.virtualize(container, blueprint)).await?;
        }
        self.engine.create(blueprint).await
    }
}

fn make_folders(container: &Container) -> Result<()> {
    // The watchdog joins the control folder's group, and the setgid bit keeps what it makes there
    // in ours.
    for shared in [
        container.control(),
        container.control().join(journal::FOLDER),
    ] {
        if shared.symlink_metadata().is_err() {
            make_folder(&shared, 0o2770)?;
        }
    }
    if container.is_microvm() {
        container.make_vm_folders()?;
    }
    if container.spec.network == Network::Filtered {
        make_folder(&container.outer_control().join(PROXY), 0o2770)?;
    }
    let own_workspace = container
        .workspace()
        .filter(|_| container.spec.workspace.is_none());
    for own in own_workspace.into_iter().chain(container.home()) {
        if !own.exists() {
            make_folder(&own, 0o755)?;
        }
    }
    Ok(())
}
