//! The names and folders of containers that belong to no named sandbox: spares, installers and
//! builders.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use napbox_protocol::control::Phase;

use super::{
    EngineBackend,
    connector::EngineConnector,
    container::{Folder, Role},
    state::{FileLock, SPARES, make_folder},
};
use crate::{backend::Listed, error::Result, ids::random_id, link::Link};

/// No sandbox's name starts so. A pooled name is `_ROLE-KEY-ID`.
const PREFIX: char = '_';

pub(super) fn is_pooled(name: &str) -> bool {
    name.starts_with(PREFIX)
}

impl Role {
    /// How the names of its containers start that have this key.
    pub fn family(self, key: &str) -> String {
        format!("{PREFIX}{self}-{key}")
    }
}

/// A pooled name with its folder, which a sweep leaves alone until this is dropped.
pub(crate) struct Reservation {
    pub role: Role,
    pub name: String,
    pub(super) lock: Option<FileLock>,
}

/// The spares that this process is using, so that its other tasks need not ask them.
#[derive(Clone, Default)]
pub(super) struct Claims(Arc<Mutex<HashSet<String>>>);

pub(super) struct Claim {
    claims: Claims,
    name: String,
}

impl Claims {
    fn names(&self) -> MutexGuard<'_, HashSet<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self, name: &str) -> Option<Claim> {
        let is_free = self.names().insert(name.into());
        is_free.then(|| Claim {
            claims: self.clone(),
            name: name.into(),
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.names().remove(&self.name);
    }
}

impl EngineBackend {
    pub fn reserve(&self, role: Role, key: &str) -> Result<Reservation> {
        let name = format!("{}-{}", role.family(key), &random_id()[..8]);
        let lock = self.state.try_lock(SPARES, &name)?;
        make_folder(&self.spare_folder(&name), 0o755)?;
        Ok(Reservation { role, name, lock })
    }

    pub(super) fn spare_folder(&self, name: &str) -> Folder {
        Folder(self.state.path(SPARES, name))
    }

    /// The engine's name for it.
    pub(super) fn spare_container(&self, name: &str) -> String {
        let role = Role::ALL
            .iter()
            .find(|role| name.starts_with(&role.family("")));
        self.container_name(name, role.map_or("", |role| role.as_str()))
    }

    fn spare_connector(&self, name: &str) -> EngineConnector {
        let mut connector = self.connector_to(self.spare_folder(name).control(), None);
        connector.container = Some(self.spare_container(name));
        connector
    }

    pub fn spare_link(&self, name: &str) -> Link {
        self.spare_connector(name).into_link()
    }

    /// Removes its container, and then its folder.
    pub async fn remove_spare(&self, name: &str) -> Result<()> {
        self.engine.remove(&self.spare_container(name)).await?;
        self.state.discard(&self.spare_folder(name)).await
    }

    /// Returns whether it had ended. The caller holds its lock.
    pub async fn clear_if_ended(&self, name: &str) -> Result<bool> {
        let connector = self.spare_connector(name);
        if !connector.has_left() {
            return Ok(false);
        }
        let phase = connector.phase();
        let has_stopped = matches!(phase, Some(Phase::Stopped(_)));
        if !has_stopped && connector.into_link().answers().await {
            return Ok(false);
        }
        // Only a container that has run removes itself.
        if phase.is_none() {
            self.engine.remove(&self.spare_container(name)).await?;
        }
        self.state.discard(&self.spare_folder(name)).await?;
        Ok(true)
    }

    pub async fn pooled_containers(&self) -> Result<Vec<Listed>> {
        let mut containers = self.containers(None).await?;
        containers.retain(|container| is_pooled(&container.name));
        Ok(containers)
    }
}
