//! Sandboxes on Docker or Podman, with their records and files in a state folder that the engine
//! sees too.

pub(crate) mod api;
mod assemble;
mod blueprint;
mod boot;
mod commit;
mod connector;
mod container;
mod engine_check;
mod environment;
mod events;
mod halt;
pub(crate) mod host_network;
mod isolation;
pub(crate) mod kit;
mod kvm;
mod labels;
mod lease;
mod limits;
mod microvm;
mod named;
mod owner;
mod proxy;
mod pull;
mod relay;
mod shared_paths;
mod spares;
pub(crate) mod state;
mod store;

use std::sync::Arc;

use self::{api::Engine, relay::Relays, spares::Claims, state::StateFolder};
pub(crate) use self::{
    blueprint::RUNSC,
    container::{Container, Role},
    isolation::Level,
    labels::SCOPE_LABEL,
    lease::{Launch, Lease},
    microvm::is_mounted_root,
    store::FileStore,
};
use crate::{budget::Account, error::Result, notice::Notices, settings::Settings};

/// Clones are cheap, and share their connections.
#[derive(Clone)]
pub(crate) struct EngineBackend {
    pub engine: Engine,
    pub state: Arc<StateFolder>,
    pub settings: Arc<Settings>,
    pub notices: Notices,
    /// Where a server's request is charged for the memory that it holds.
    pub account: Account,
    /// Whether the host's paths that its sandboxes get have to lie in `policy_paths`.
    pub is_confined: bool,
    relays: Arc<Relays>,
    claims: Claims,
}

impl EngineBackend {
    /// Makes the state folder if need be. The engine is not contacted until it is needed.
    pub fn open(settings: Settings) -> Result<Self> {
        let state = StateFolder::open(&settings.home)?;
        Ok(Self {
            engine: Engine::new(settings.engine.clone(), state.root().join("engine.json")),
            state: Arc::new(state),
            settings: Arc::new(settings),
            notices: Notices::default(),
            account: Account::default(),
            is_confined: false,
            relays: Arc::default(),
            claims: Claims::default(),
        })
    }

    pub fn with_notices(self, notices: Notices) -> Self {
        Self {
            engine: self.engine.with_notices(notices.clone()),
            notices,
            ..self
        }
    }

    pub fn store(&self) -> FileStore {
        FileStore {
            state: self.state.clone(),
            account: self.account.clone(),
        }
    }
}
