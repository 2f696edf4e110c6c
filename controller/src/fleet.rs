//! The library's front door. It puts the parts together, and passes each call to one of them.

use std::{
    fmt,
    io::{Read, Write},
    sync::Arc,
};

use futures_util::Stream;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    backend::{
        Backend, Capability, FleetEvent,
        engine::{
            EngineBackend,
            state::{SANDBOXES, TENANTS},
        },
    },
    checkpoints::{Checkpoint, Checkpoints, Overwrite},
    error::Result,
    images::EngineImages,
    notice::{Notice, Notices},
    pool::Pool,
    run::{Ran, Run, Runner, Running, Stage},
    sandboxes::{Created, Force, Info, Mode, Sandbox, Sandboxes},
    settings::Settings,
    spec::{Options, Package, Runtime},
    streams,
    sweep::{Sweep, SweepLog, Swept},
};

/// The controller: all the sandboxes of one state folder. Clones are cheap and share their
/// connections.
#[derive(Clone)]
pub struct Fleet {
    pub(crate) backend: EngineBackend,
    _housekeeper: Option<Arc<AbortOnDropHandle<()>>>,
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet")
            .field("home", &self.backend.state.root())
            .finish_non_exhaustive()
    }
}

/// Opening.
impl Fleet {
    /// Opens the fleet that the environment and the settings file name.
    pub fn from_env() -> Result<Self> {
        Self::open(Settings::load()?)
    }

    /// Opens a fleet, making its state folder if need be. The engine is not contacted until it is
    /// needed.
    ///
    /// Inside a Tokio runtime it sweeps on a timer for as long as it lives, unless `housekeeping`
    /// is off.
    pub fn open(settings: Settings) -> Result<Self> {
        let mut fleet = Self {
            backend: EngineBackend::open(settings)?,
            _housekeeper: None,
        };
        fleet._housekeeper = fleet.clone().keep_house().map(Arc::new);
        Ok(fleet)
    }

    fn keep_house(self) -> Option<AbortOnDropHandle<()>> {
        let interval = self.settings().housekeeping.duration()?;
        let task = tokio::runtime::Handle::try_current()
            .ok()?
            .spawn(async move {
                loop {
                    tokio::time::sleep(interval).await;
                    match self.sweep(&Sweep::default()).await {
                        Ok(done) => {
                            for Swept {
                                action,
                                name,
                                reason,
                            } in done
                            {
                                tracing::info!("{action} {name}: {reason}");
                            }
                        }
                        // An engine that is down now may be back at the next round.
                        Err(error) => tracing::warn!("housekeeping: {error}"),
                    }
                }
            });
        Some(AbortOnDropHandle::new(task))
    }

    /// Sends warnings and progress to `listener`. Without one they go to `tracing`.
    pub fn with_notices(self, listener: impl Fn(Notice<'_>) + Send + Sync + 'static) -> Self {
        Self {
            backend: self.backend.with_notices(Notices::new(listener)),
            ..self
        }
    }

    /// The settings that it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.backend.settings
    }

    /// A fleet with these settings and a state folder of its own below this one's, for someone less
    /// trusted. It starts with the packages that are baked into the runtimes here.
    pub fn tenant(&self, name: &str) -> Result<Self> {
        let mut settings = self.settings().clone();
        settings.home = self.backend.state.named(TENANTS, name)?;
        let tenant = Self::open(settings)?;
        tenant.images().save_baked(&self.images().baked()?)?;
        Ok(tenant)
    }

    /// A tenant for a server's client.
    #[cfg(feature = "cli")]
    pub(crate) fn confined_tenant(&self, name: &str) -> Result<Self> {
        let mut tenant = self.tenant(name)?;
        tenant.backend.is_confined = true;
        Ok(tenant)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn for_request(
        &self,
        account: crate::budget::Account,
        listener: impl Fn(Notice<'_>) + Send + Sync + 'static,
    ) -> Self {
        let mut fleet = self.clone().with_notices(listener);
        fleet.backend.account = account;
        fleet
    }
}

/// The parts. Each is handed what it needs, with this fleet's listener and account.
impl Fleet {
    pub(crate) fn images(&self) -> EngineImages {
        EngineImages {
            backend: self.backend.clone(),
        }
    }

    pub(crate) fn sandboxes(&self) -> Sandboxes {
        Sandboxes {
            backend: Arc::new(self.backend.clone()),
            store: Arc::new(self.backend.store()),
            images: Arc::new(self.images()),
            settings: self.backend.settings.clone(),
            notices: self.backend.notices.clone(),
            account: self.backend.account.clone(),
        }
    }

    fn pool(&self) -> Pool {
        Pool {
            backend: self.backend.clone(),
            images: self.images(),
        }
    }

    pub(crate) fn saved(&self) -> Checkpoints {
        Checkpoints {
            backend: self.backend.clone(),
            sandboxes: self.sandboxes(),
        }
    }
}

/// Named sandboxes.
impl Fleet {
    /// Returns a running sandbox that meets or exceeds `options`, reusing the one of that name if
    /// it can. An option that is left out means its default, but deadlines, variables and labels
    /// stay as they are.
    ///
    /// Fails with [`crate::ErrorKind::Busy`] if that takes a rebuild while something runs;
    /// [`Sandbox::stop`] it first or use [`Self::create_forcibly`].
    pub async fn create(&self, name: &str, options: &Options) -> Result<Created> {
        self.sandboxes()
            .converge(name, options, Mode::Declare, Force::No)
            .await
    }

    /// As [`Self::create`], but a rebuild stops whatever runs.
    pub async fn create_forcibly(&self, name: &str, options: &Options) -> Result<Created> {
        self.sandboxes()
            .converge(name, options, Mode::Declare, Force::Yes)
            .await
    }

    /// Sets exactly the options that are given, and leaves the rest. With `force`, a rebuild stops
    /// whatever runs.
    pub async fn update(&self, name: &str, options: &Options, force: bool) -> Result<Created> {
        self.sandboxes()
            .converge(name, options, Mode::Update, force.into())
            .await
    }

    /// Deletes any sandbox of that name, workspace and all, and creates it afresh.
    pub async fn replace(&self, name: &str, options: &Options, force: bool) -> Result<Created> {
        let sandboxes = self.sandboxes();
        Ok(sandboxes.hand_out(sandboxes.replace(name, options, force.into()).await?))
    }

    /// The sandbox of that name, as it is. This asks nothing of the engine.
    pub async fn sandbox(&self, name: &str) -> Result<Sandbox> {
        self.sandboxes().open(name).await
    }

    /// The names of the sandboxes, without asking anything of them or of the engine.
    pub fn sandbox_names(&self) -> Vec<String> {
        self.backend.state.names(SANDBOXES)
    }

    /// Every named sandbox, retired ones too, by name.
    pub async fn list(&self) -> Result<Vec<Info>> {
        self.sandboxes().list().await
    }

    /// One sandbox.
    pub async fn inspect(&self, name: &str) -> Result<Info> {
        self.sandboxes().inspect(name).await
    }

    /// Stops a sandbox: TERM to every process, and KILL after the grace. One that is not running is
    /// left as it is.
    pub async fn stop(&self, name: &str) -> Result<()> {
        self.sandboxes().stop(name).await
    }

    /// Stops a sandbox, and deletes it with its workspace. A folder given as `workspace` is never
    /// deleted.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.sandboxes().remove(name).await
    }

    /// Events from now on. The stream rides out an engine outage, but misses the stops during one.
    pub async fn events(&self) -> Result<impl Stream<Item = FleetEvent> + Send + use<>> {
        self.sandboxes().events().await
    }

    /// What each isolation level offers here.
    pub async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.backend.capabilities().await
    }
}

/// Runs, and their images.
impl Fleet {
    /// Runs to the end, and collects the output.
    pub async fn run(&self, run: Run) -> Result<Ran> {
        let mut running = self.start(run).await?;
        let output = running.collect().await?;
        Ok(Ran {
            output,
            fetched: running.finish().await?,
        })
    }

    /// Starts a run, to stream its output. Getting images and packages does not count against its
    /// timeout.
    pub async fn start(&self, run: Run) -> Result<Running> {
        self.stage(run).await?.start().await
    }

    /// Readies a run's sandbox and input files, and does not start it yet.
    pub async fn stage(&self, run: Run) -> Result<Stage> {
        Runner {
            sandboxes: self.sandboxes(),
            pool: self.pool(),
        }
        .stage(run)
        .await
    }

    /// Removes the warm sandboxes that no run is using, and what killed runs have left. Returns how
    /// many there were.
    pub async fn remove_spares(&self) -> Result<usize> {
        self.pool().drain().await
    }

    /// Gets a runtime's image ahead of its first use, with the latest updates. Returns whether it
    /// has changed.
    pub async fn pull(&self, runtime: Runtime) -> Result<bool> {
        let has_changed = self.images().update(runtime).await?;
        if has_changed {
            self.remove_spares().await?;
        }
        Ok(has_changed)
    }

    /// Has all later sandboxes of `runtime` start with these packages installed, besides those
    /// baked in before. Returns whether that took any work.
    pub async fn bake(&self, runtime: Runtime, packages: &[Package]) -> Result<bool> {
        self.images().bake(runtime, packages).await
    }
}

/// Checkpoints.
impl Fleet {
    /// Saves a sandbox under `tag`. Its processes are held still meanwhile, and then carry on. An
    /// older checkpoint of that tag stays until the new one is whole.
    pub async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        self.saved().take(name, tag).await
    }

    /// Every checkpoint, by tag. One that cannot be read has a [`Checkpoint::problem`].
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        self.saved().list()
    }

    /// The checkpoint with this tag.
    pub fn find_checkpoint(&self, tag: &str) -> Result<Checkpoint> {
        self.saved().find(tag)
    }

    /// Removes a checkpoint. Sandboxes that were made from it are not affected.
    pub async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        self.saved().remove(tag).await
    }

    /// Makes the sandbox `name` from a checkpoint, with `options` laid over its spec. If that
    /// sandbox exists and came from this checkpoint, it is reused as it is now; any other is an
    /// error, unless `replace`.
    pub async fn restore(
        &self,
        name: &str,
        tag: &str,
        options: &Options,
        replace: bool,
    ) -> Result<Created> {
        self.saved()
            .restore(
                name,
                tag,
                options,
                Overwrite {
                    replace,
                    force: false,
                },
            )
            .await
    }

    /// As [`Self::restore`] with `replace`, and stops whatever runs in the sandbox that it
    /// replaces.
    pub async fn restore_forcibly(
        &self,
        name: &str,
        tag: &str,
        options: &Options,
    ) -> Result<Created> {
        self.saved()
            .restore(
                name,
                tag,
                options,
                Overwrite {
                    replace: true,
                    force: true,
                },
            )
            .await
    }

    /// Makes `new` an independent copy of a sandbox's files and spec. The original's processes
    /// carry on.
    pub async fn fork(&self, name: &str, new: &str) -> Result<Created> {
        self.saved().fork(name, new).await
    }

    /// Writes a checkpoint as one archive, which another host can import without having its image.
    pub async fn export_checkpoint(
        &self,
        tag: &str,
        sink: impl Write + Send + 'static,
    ) -> Result<()> {
        streams::into_writer(
            self.saved().export(tag).await?,
            sink,
            "write the archive".into(),
        )
        .await
    }

    /// Reads an archive in as a checkpoint, under `tag` or else the tag that it was exported with.
    /// It comes with no mounts, no network, this host's deadlines and at least this host's usual
    /// isolation.
    pub async fn import_checkpoint(
        &self,
        source: impl Read + Send + 'static,
        tag: Option<&str>,
    ) -> Result<Checkpoint> {
        self.saved()
            .import(streams::from_reader(source, "read the archive".into()), tag)
            .await
    }
}

/// Reclaiming.
impl Fleet {
    /// Retires what is past its lifetime, stops idle sandboxes that have self-stop off, and clears
    /// debris.
    pub async fn sweep(&self, options: &Sweep) -> Result<Vec<Swept>> {
        let mut log = SweepLog::new(options.clone());
        self.sandboxes().sweep(&mut log).await?;
        self.pool().sweep(&mut log).await?;
        let swept = self.sweep_files(&mut log).await;
        log.note_failure("the state folder", swept);
        Ok(log.done)
    }

    async fn sweep_files(&self, log: &mut SweepLog) -> Result<()> {
        self.images().sweep(log).await?;
        self.saved().sweep(log).await?;
        self.backend.sweep_programs(log).await?;
        self.backend.state.sweep(log).await
    }

    /// Retires up to `most` stopped sandboxes that are past their lifetime. Called by short-lived
    /// controllers after they add a container, it keeps stopped ones from piling up with no sweep.
    pub async fn retire_expired(&self, most: usize) {
        self.sandboxes().retire_expired(most).await;
    }
}
