//! Warm sandboxes for one-off runs, shared between processes with no daemon.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use napbox_protocol::messages::{Request, When};

use crate::{
    backend::{
        Backend, Images, Listed,
        engine::{EngineBackend, Launch, Lease, Role, kit::WATCHDOG_HASH, state::SPARES},
    },
    error::{Error, Result},
    ids::digest,
    images::{EngineImages, indexes},
    spec::{Isolation, Network, Options, Package, Size, Source, Spec, Timeout},
    sweep::{Action, SweepLog},
};

/// How long a spare waits whose run turned the idle deadline off.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Pool {
    pub backend: EngineBackend,
    pub images: EngineImages,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Warmth {
    /// A spare if there is one.
    Warm,
    /// A container that has never been used, and never is again.
    Fresh,
}

impl Pool {
    /// A clean sandbox with exactly these options.
    pub async fn lease(&self, options: &Options, warmth: Warmth) -> Result<Lease> {
        let spec = self.spec_of(options).await?;
        let key = self.key_of(&spec).await?;
        if warmth == Warmth::Warm
            && let Some(lease) = self.lease_spare(&spec, &key).await?
        {
            return Ok(lease);
        }
        Box::pin(self.lease_new(spec, &key, warmth)).await
    }

    async fn spec_of(&self, options: &Options) -> Result<Spec> {
        let base = Spec {
            read_only: true,
            ..self.backend.settings.default_spec()
        };
        let mut spec = Backend::resolve(&self.backend, options, base).await?;
        if !spec.self_stop {
            return Err(Error::invalid("a one-off run always stops itself")
                .fix("use --no-self-stop with --name"));
        }
        // Variables go with each command, so that runs which differ only in them share spares.
        spec.env.clear();
        spec.labels.clear();
        if spec.idle == Timeout::Off {
            spec.idle = LONGEST_WAIT.into();
        }
        if options.shm.is_none() {
            spec.shm = spec.shm.min(Size::bytes(spec.memory.as_bytes() / 4));
        }
        Ok(spec)
    }

    /// Equal for two runs only if one's spare is just what the other would make.
    async fn key_of(&self, spec: &Spec) -> Result<String> {
        let image = match spec.source {
            // A runtime's tag names its contents, so the warm path needs no engine call.
            Source::Runtime(runtime) => {
                format!(
                    "{} {:?}",
                    runtime.reference(),
                    self.images.baked()?.get(&runtime)
                )
            }
            Source::Image(_) => self.images.resolve(&spec.source).await?.id,
        };
        let surroundings = format!(
            "{:?} {:?}",
            self.backend.engine.configured_address(),
            self.backend.settings.dns
        );
        let managers: BTreeSet<_> = spec.packages.iter().filter_map(Package::manager).collect();
        let indexes: String = managers.into_iter().map(indexes::fingerprint).collect();
        let spec = serde_json::json!(spec).to_string();
        Ok(digest([
            &*spec,
            &image,
            &surroundings,
            &indexes,
            WATCHDOG_HASH,
        ]))
    }

    async fn lease_spare(&self, spec: &Spec, key: &str) -> Result<Option<Lease>> {
        let family = Role::Spare.family(key);
        for name in self.names().iter().filter(|name| name.starts_with(&family)) {
            let Ok(Some(lease)) = self.backend.lease_spare(name).await else {
                continue;
            };
            if spec.network == Network::Filtered && lease.has_lost_proxy().await? {
                self.backend.notices.note_leftover(lease.kill().await);
                continue;
            }
            return Ok(Some(lease));
        }
        Ok(None)
    }

    async fn lease_new(&self, spec: Spec, key: &str, warmth: Warmth) -> Result<Lease> {
        self.backend.admit(&spec).await?;
        self.backend.check_room()?;
        let owner = self.backend.owner_of(&spec).await?;
        let image = self.images.resolve(&spec.source).await?;
        let provisions = self.images.build(&spec, image).await?;
        self.images.equip(&spec).await?;
        // The watchdog would refuse to wipe any other; as single-use it holds no place in the pool.
        let is_wipeable = spec.read_only
            && spec.workspace.is_none()
            && spec.mounts.is_empty()
            && owner.uid != 0
            && spec.isolation != Isolation::Gvisor;

        let pool_lock = self.backend.state.lock("quota", SPARES).await?;
        let spares = self.live_spares().await?;
        let may_stay = is_wipeable && warmth == Warmth::Warm && self.make_room(spares, key).await?;
        let reservation = self.backend.reserve(
            if may_stay {
                Role::Spare
            } else {
                Role::SingleUse
            },
            key,
        )?;
        drop(pool_lock);

        let launched = self
            .backend
            .launch(Launch {
                reservation,
                spec,
                owner,
                provisions,
                indexes: None,
            })
            .await?;
        Ok(launched.lease)
    }

    fn names(&self) -> Vec<String> {
        self.backend.state.names(SPARES)
    }

    /// Clears away the dead meanwhile.
    async fn live_spares(&self) -> Result<Vec<String>> {
        let mut spares = Vec::new();
        for name in self.names() {
            if let Some(_lock) = self.backend.state.try_lock(SPARES, &name)?
                && self.backend.clear_if_ended(&name).await?
            {
                continue;
            }
            if name.starts_with(&Role::Spare.family("")) {
                spares.push(name);
            }
        }
        Ok(spares)
    }

    /// Returns whether there is a place, if need be that of an idle spare of another kind.
    async fn make_room(&self, mut spares: Vec<String>, key: &str) -> Result<bool> {
        if spares.len() < self.backend.settings.max_spares {
            return Ok(true);
        }
        fastrand::shuffle(&mut spares);
        for name in spares.iter().filter(|name| !name.contains(key)) {
            if self.evict(name).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Removes a spare unless it is in use. Returns whether it is gone.
    async fn evict(&self, name: &str) -> Result<bool> {
        let Some(_lock) = self.backend.state.try_lock(SPARES, name)? else {
            return Ok(false);
        };
        let refusal = self
            .backend
            .spare_link(name)
            .status_after(&Request::Stop(When::NotBusy))
            .await?;
        if refusal.is_some() {
            return Ok(false);
        }
        self.backend.remove_spare(name).await?;
        Ok(true)
    }

    /// Removes the spares that no run is using, and what killed runs have left. Returns how many
    /// there were.
    pub async fn drain(&self) -> Result<usize> {
        let mut removed = 0;
        for name in self.names() {
            removed += usize::from(self.evict(&name).await?);
        }
        for listed in self.backend.pooled_containers().await? {
            // A pooled container's folder is made before it, and outlasts its use.
            if !self.backend.state.path(SPARES, &listed.name).exists() {
                self.backend.remove(&listed.id).await?;
            }
        }
        Ok(removed)
    }

    pub async fn sweep(&self, log: &mut SweepLog) -> Result<()> {
        let mut by_name = BTreeMap::<String, Vec<Listed>>::new();
        for listed in self.backend.pooled_containers().await? {
            by_name.entry(listed.name.clone()).or_default().push(listed);
        }
        for name in self.names() {
            by_name.entry(name).or_default();
        }
        for (name, containers) in by_name {
            let swept = self.sweep_one(&name, &containers, log).await;
            log.note_failure(&name, swept);
        }
        Ok(())
    }

    async fn sweep_one(&self, name: &str, containers: &[Listed], log: &mut SweepLog) -> Result<()> {
        let state = &self.backend.state;
        let Some(_lock) = state.try_lock(SPARES, name)? else {
            return Ok(());
        };
        let is_listed_running = containers
            .iter()
            .any(|listed| listed.is_running && !listed.is_proxy);
        if is_listed_running || self.backend.spare_link(name).answers().await {
            return Ok(());
        }
        let clear = async {
            for listed in containers {
                self.backend.remove(&listed.id).await?;
            }
            state.discard(&state.path(SPARES, name)).await
        };
        log.act(Action::Cleared, name, "a spare that has stopped", clear)
            .await
    }
}
