//! How napbox's containers are named and found again.

use std::collections::HashMap;

use super::{EngineBackend, container::Role};
use crate::{backend::Listed, error::Result};

/// The label that marks a container as this state folder's. Nothing without it is ever touched.
pub(crate) const SCOPE_LABEL: &str = "napbox.scope";
pub(super) const NAME_LABEL: &str = "napbox.name";
pub(super) const ROLE_LABEL: &str = "napbox.role";
pub(super) const SPEC_LABEL: &str = "napbox.spec";

pub(super) fn has_role(labels: &HashMap<String, String>, role: Role) -> bool {
    labels
        .get(ROLE_LABEL)
        .is_some_and(|label| label == role.as_str())
}

impl EngineBackend {
    pub(super) fn labels(&self, name: &str, role: Role) -> HashMap<String, String> {
        HashMap::from([
            (SCOPE_LABEL.into(), self.state.scope().into()),
            (NAME_LABEL.into(), name.into()),
            (ROLE_LABEL.into(), role.to_string()),
        ])
    }

    pub(super) fn container_name(&self, name: &str, generation: &str) -> String {
        format!("napbox-{}-{name}-{generation}", &self.state.scope()[..6])
    }

    pub(super) fn scope_filter(&self) -> String {
        format!("{SCOPE_LABEL}={}", self.state.scope())
    }

    /// This state folder's containers, or those of one name.
    pub(super) async fn containers(&self, name: Option<&str>) -> Result<Vec<Listed>> {
        let mut filters = vec![self.scope_filter()];
        filters.extend(name.map(|name| format!("{NAME_LABEL}={name}")));
        let found = self.engine.list(filters).await?;
        let listed = found.into_iter().map(|mut container| Listed {
            id: container.id,
            is_running: container.running,
            is_proxy: has_role(&container.labels, Role::Proxy),
            name: container.labels.remove(NAME_LABEL).unwrap_or_default(),
        });
        Ok(listed.collect())
    }
}
