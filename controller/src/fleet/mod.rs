//! Many sandboxes, shared by any number of processes through one state folder.
//!
//! A sandbox's record is the truth about it, and is changed only under its lock. Every sequence of steps is
//! ordered so that a process killed between two of them leaves what the next call, or a sweep, can mend.

mod archive;
mod blueprint;
mod boot;
mod builder;
mod cell;
mod checkpoints;
mod commands;
mod commit;
mod connector;
mod create;
mod engine_check;
mod environment;
mod events;
mod exchange;
mod handle;
mod home;
mod host_network;
mod images;
mod indexes;
mod isolation;
mod kit;
mod limits;
mod listing;
mod microvm;
mod owner;
mod packages;
mod pool;
mod proxy;
mod rebuild;
mod record;
mod relay;
mod remove;
mod restore;
mod runtimes;
mod shared_paths;
mod stored;
mod sweep;

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
};

#[cfg(feature = "cli")]
pub(crate) use self::restore::Overwrite;
pub use self::{
    checkpoints::Checkpoint,
    commands::{CommandState, CommandSummary},
    create::{Created, Outcome},
    events::FleetEvent,
    handle::Sandbox,
    isolation::Capability,
    listing::{Info, State},
    sweep::{Action, Sweep, Swept},
};
pub(crate) use self::{
    create::Mode,
    home::{Home, free_space},
    indexes::apt_repositories,
    isolation::RUNSC,
    kit::HOOKS,
    pool::Lease,
    runtimes::BASE,
};
use crate::{
    budget::Account,
    engine::Engine,
    error::Result,
    notice::{Notice, Notices},
    run::{Ran, Run, Runner, Running, Stage},
    settings::Settings,
    spec::Spec,
};

/// The label that marks a container as this state folder's. Nothing without it is ever touched.
pub(crate) const SCOPE_LABEL: &str = "napbox.scope";
const NAME_LABEL: &str = "napbox.name";
const ROLE_LABEL: &str = "napbox.role";
const SPEC_LABEL: &str = "napbox.spec";

/// The controller: all the sandboxes of one state folder. Clones are cheap and share their connections.
#[derive(Clone)]
pub struct Fleet {
    shared: Arc<Shared>,
    engine: Engine,
    pub(crate) notices: Notices,
    /// Where a server's request is charged for the memory that it holds.
    pub(crate) account: Account,
    /// Whether the host's paths that its sandboxes get have to lie in `policy_paths`.
    confined: bool,
}

struct Shared {
    settings: Settings,
    home: Home,
    relays: Arc<relay::Relays>,
    /// The spares that this process holds, which it need not ask.
    held: Mutex<HashSet<String>>,
    housekeeper: OnceLock<tokio_util::task::AbortOnDropHandle<()>>,
}

impl Fleet {
    /// Opens the fleet that the environment and the settings file name.
    pub fn from_env() -> Result<Self> {
        Self::open(Settings::load()?)
    }

    /// Opens a fleet, making its state folder if need be. The engine is not contacted until it is needed.
    ///
    /// Inside a Tokio runtime it sweeps on a timer for as long as it lives, unless `housekeeping` is off.
    pub fn open(settings: Settings) -> Result<Self> {
        let home = Home::open(&settings.home)?;
        let engine = Engine::new(settings.engine.clone(), home.root().join("engine.json"));

        let shared = Arc::new(Shared {
            settings,
            home,
            relays: Arc::default(),
            held: Mutex::default(),
            housekeeper: OnceLock::new(),
        });
        let fleet = Self::from_parts(shared, engine);
        fleet.start_housekeeping();
        Ok(fleet)
    }

    fn from_parts(shared: Arc<Shared>, engine: Engine) -> Self {
        Self { shared, engine, notices: Notices::default(), account: Account::default(), confined: false }
    }

    /// Sends warnings and progress to `listener`. Without one they go to `tracing`.
    pub fn with_notices(self, listener: impl Fn(Notice<'_>) + Send + Sync + 'static) -> Self {
        self.with_listener(Notices::new(listener))
    }

    pub(crate) fn with_listener(self, notices: Notices) -> Self {
        Self { engine: self.engine.with_notices(notices.clone()), notices, ..self }
    }

    /// The settings that it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// A fleet with these settings and a state folder of its own below this one's, for someone less trusted.
    /// It starts with the packages that are baked into the runtimes here.
    pub fn tenant(&self, name: &str) -> Result<Self> {
        let mut settings = self.settings().clone();
        settings.home = self.home().named(home::TENANTS, name)?;
        let tenant = Self::open(settings)?;
        home::save_json(&tenant.home().root().join(runtimes::BAKED_FILE), &self.baked()?)?;
        Ok(tenant)
    }

    /// A tenant for a server's client.
    #[cfg(feature = "cli")]
    pub(crate) fn confined_tenant(&self, name: &str) -> Result<Self> {
        Ok(Self { confined: true, ..self.tenant(name)? })
    }

    /// The names of the sandboxes, without asking anything of them or of the engine.
    pub fn sandbox_names(&self) -> Vec<String> {
        self.home().names(home::SANDBOXES)
    }

    pub(crate) fn home(&self) -> &Home {
        &self.shared.home
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    fn connector_to(&self, control: PathBuf, container: &str, protocol: u16) -> connector::EngineConnector {
        connector::EngineConnector {
            relays: self.shared.relays.clone(),
            transport: self.settings().transport,
            engine: self.engine.clone(),
            control,
            container: container.into(),
            protocol,
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn for_request(
        &self,
        account: Account,
        listener: impl Fn(Notice<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self { account, ..self.clone().with_notices(listener) }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn sandbox_folder(&self, name: &str) -> Result<PathBuf> {
        self.home().sandbox(name)
    }

    /// Runs to the end, and collects the output.
    pub async fn run(&self, run: Run) -> Result<Ran> {
        let mut running = self.start(run).await?;
        let output = running.collect().await?;
        Ok(Ran { output, fetched: running.finish().await? })
    }

    /// Starts a run, to stream its output. Getting images and packages does not count against its timeout.
    pub async fn start(&self, run: Run) -> Result<Running> {
        self.stage(run).await?.start().await
    }

    /// Readies a run's sandbox and input files, and does not start it yet.
    pub async fn stage(&self, run: Run) -> Result<Stage> {
        Runner { fleet: self.clone() }.stage(run).await
    }

    pub(crate) fn default_spec(&self) -> Spec {
        self.settings().default_spec()
    }

    fn scope_filter(&self) -> String {
        format!("{SCOPE_LABEL}={}", self.home().scope())
    }
}

/// A short, stable name for `parts`.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    use sha2::Digest;
    let hash =
        parts.into_iter().fold(sha2::Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0]));
    hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn random_id() -> String {
    format!("{:012x}", fastrand::u64(..1 << 48))
}
