//! Telling a container that is gone from one that is on another engine, as after a change of Docker
//! context.

use super::{EngineBackend, container::Container};
use crate::{
    backend::RunState,
    error::{Error, ErrorKind, Result},
};

impl EngineBackend {
    /// Fails if the sandbox's container is on another engine than the one in use, whose word on it
    /// then means nothing.
    pub(super) async fn check_engine(&self, container: &Container) -> Result<()> {
        let recorded = container.instance.backend.as_ref();
        let profile = self.engine.profile().await?;
        if recorded.is_some_and(|engine| engine.id == profile.id)
            || self.engine.state(&container.instance.id).await? != RunState::Gone
        {
            return Ok(());
        }
        let here = self.engine.address();
        let elsewhere = recorded
            .map(|engine| &engine.address)
            .filter(|address| **address != here);
        // Another engine at the same address, with no sign of the container anywhere, has replaced
        // the old one.
        if elsewhere.is_none() && !self.connector(container).listens() {
            return Ok(());
        }
        let name = &container.name;
        let error = match elsewhere {
            Some(there) => {
                format!("{name} is on the engine at {there}, and the one in use is at {here}")
            }
            None => format!("{name} is running on another engine than the one at {here}"),
        };
        let way_back = elsewhere.map_or("switch back to that engine".into(), |there| {
            format!("add --engine {there}")
        });
        Err(Error::new(ErrorKind::Engine, error).fix(format!(
            "{way_back}; or, once it has stopped, move it here with `napbox update {name} --force`"
        )))
    }
}
