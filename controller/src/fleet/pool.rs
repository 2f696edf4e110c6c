//! Warm sandboxes for one-off runs, shared between processes with no daemon.
//!
//! Each is a folder under `spares`, and a claim is a connection that its watchdog has accepted. When that
//! connection closes, for whatever reason, the watchdog kills the run and wipes the sandbox.

use std::{collections::BTreeSet, sync::PoisonError, time::Duration};

use napbox_protocol::{
    control::Phase,
    messages::{Reply, Request, When},
};

use super::{
    Fleet,
    cell::{Cell, Provisions, Role},
    digest, handle,
    home::{Lock, SPARES, make_folder},
    indexes,
    kit::WATCHDOG_HASH,
    owner::Owner,
    random_id,
};
use crate::{
    error::{Error, ErrorKind, Result},
    files::{FileService, Files},
    link::{self, Answer, Command, Connection, Link, Process, files::Outcome},
    spec::{Isolation, Network, Options, Runtime, Size, Source, Spec, Timeout},
    streams::Chunks,
};

/// No sandbox's name starts so. A pooled name is `_ROLE-KEY-ID`.
const PREFIX: char = '_';

pub(super) fn is_pooled(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// The use of one pooled sandbox, until dropped.
pub(crate) struct Lease {
    fleet: Fleet,
    name: String,
    link: Link,
    container: String,
    /// Keeps a sweep away from the folder of a sandbox that is used once.
    lock: Option<Lock>,
    _claim: Connection,
    _hold: Option<Hold>,
}

impl Lease {
    pub async fn spawn(&self, command: &Command) -> Result<Process> {
        let started = handle::start(self.link.clone(), command, &self.fleet).await?;
        let gone = || {
            Error::new(ErrorKind::NotStarted, "the sandbox stopped before the command could start")
                .fix("try again")
        };
        started.map(|started| started.process).ok_or_else(gone)
    }

    pub fn files(&self) -> Files {
        Files::new(LeasedFiles { link: self.link.clone(), account: self.fleet.account.clone() })
    }

    pub fn container(&self) -> &str {
        &self.container
    }

    /// Ends the claim. A sandbox that is used once is gone by the time this returns.
    pub async fn release(mut self) -> Result<()> {
        let Some(_lock) = self.lock.take() else { return Ok(()) };
        self.fleet.engine().remove(self.container()).await?;
        self.fleet.home().discard(&self.fleet.home().path(SPARES, &self.name)).await
    }
}

struct LeasedFiles {
    link: Link,
    account: crate::budget::Account,
}

#[async_trait::async_trait]
impl FileService for LeasedFiles {
    async fn call(
        &self,
        operation: napbox_protocol::files::Operation,
        input: Option<Chunks>,
    ) -> Result<Outcome> {
        let connection = self.link.open(&Request::Files(None)).await?;
        let connection =
            connection.ok_or_else(|| Error::new(ErrorKind::Lost, "the run's sandbox has stopped"))?;
        link::files::call(connection, operation, input, &self.account).await
    }
}

/// Marks a spare as this process's, so that its other tasks need not ask it.
struct Hold(Fleet, String);

impl Hold {
    fn take(fleet: &Fleet, name: &str) -> Option<Self> {
        let is_free = fleet.held().insert(name.into());
        is_free.then(|| Self(fleet.clone(), name.into()))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.held().remove(&self.1);
    }
}

impl Fleet {
    fn held(&self) -> std::sync::MutexGuard<'_, std::collections::HashSet<String>> {
        self.shared.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn spare_link(&self, name: &str) -> super::connector::EngineConnector {
        let role = Role::ALL
            .iter()
            .find(|role| name[1..].starts_with(role.as_str()))
            .map_or("", |role| role.as_str());
        self.connector_to(
            self.home().path(SPARES, name).join("control"),
            &self.container_name(name, role),
            napbox_protocol::messages::VERSION,
        )
    }

    /// A clean sandbox with exactly these options: a warm one if there is one, unless `fresh`.
    pub(crate) async fn lease(&self, options: &Options, fresh: bool) -> Result<Lease> {
        let mut spec =
            self.resolve(&self.anchored(options)?, Spec { read_only: true, ..self.default_spec() }).await?;
        if !spec.self_stop {
            return Err(
                Error::invalid("a one-off run always stops itself").fix("use --no-self-stop with --name")
            );
        }
        // Variables go with each command, so that runs which differ only in them share spares.
        (spec.env, spec.labels) = Default::default();
        if spec.idle == Timeout::Off {
            spec.idle = Duration::from_secs(300).into();
        }
        if options.shm.is_none() {
            spec.shm = spec.shm.min(Size::bytes(spec.memory.as_bytes() / 4));
        }
        // A runtime's tag names its contents, so the warm path needs no engine call.
        let image = match spec.source {
            Source::Runtime(runtime) => self.runtime_reference(runtime)?,
            Source::Image(_) => self.base_image(&spec.source).await?.id,
        };
        let surroundings = format!("{:?} {:?}", self.engine().configured_address(), self.settings().dns);
        let indexes: String = spec
            .packages
            .iter()
            .filter_map(|it| it.manager())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .map(indexes::fingerprint)
            .collect();
        let key =
            digest([&*serde_json::json!(spec).to_string(), &image, &surroundings, &indexes, WATCHDOG_HASH]);
        let family = format!("{PREFIX}{}-{key}", Role::Spare);
        for name in self.home().names(SPARES).iter().filter(|name| !fresh && name.starts_with(&family)) {
            if let Some(hold) = Hold::take(self, name)
                && let Ok(Some(lease)) = self.claim(name, Some(hold)).await
            {
                if spec.network != Network::Filtered || !lease.link.has_lost_proxy().await? {
                    return Ok(lease);
                }
                // Its proxy has died.
                self.note_leftover(self.engine().remove(lease.container()).await);
            }
        }
        Box::pin(self.lease_new(spec, &key, fresh)).await
    }

    async fn lease_new(&self, spec: Spec, key: &str, fresh: bool) -> Result<Lease> {
        let owner = self.admit(&spec).await?;
        self.check_free_disk()?;
        let provisions = self.provisions(&spec, self.base_image(&spec.source).await?).await?;
        // The watchdog would refuse to wipe these anyway; as single-use they hold no place in the pool.
        let is_wipeable = spec.read_only
            && spec.workspace.is_none()
            && spec.mounts.is_empty()
            && owner.uid != 0
            && spec.isolation != Isolation::Gvisor;
        let place = {
            let _pool = self.home().lock("quota", SPARES).await?;
            let has_room = self.make_room(key, is_wipeable && !fresh).await?;
            self.reserve(if has_room { Role::Spare } else { Role::SingleUse }, key)?
        };
        Ok(self.launch(place, spec, owner, provisions).await?.1)
    }

    /// Clears away the dead, and if a place is `wanted`, evicts an idle spare of another kind to make one.
    async fn make_room(&self, key: &str, wanted: bool) -> Result<bool> {
        let mut spares = Vec::new();
        for name in self.home().names(SPARES) {
            if let Some(_lock) = self.home().try_lock(SPARES, &name)?
                && let link = self.spare_link(&name)
                && link.has_left()
                && (matches!(link.phase(), Some(Phase::Stopped(_)))
                    || !link.clone().into_link().answers().await)
            {
                if link.phase().is_none() {
                    self.engine().remove(&link.container).await?;
                }
                self.home().discard(&self.home().path(SPARES, &name)).await?;
            } else if name[1..].starts_with(Role::Spare.as_str()) {
                spares.push(name);
            }
        }
        if !wanted || spares.len() < self.settings().max_spares {
            return Ok(wanted);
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
    pub(super) async fn evict(&self, name: &str) -> Result<bool> {
        let (Some(_lock), link) = (self.home().try_lock(SPARES, name)?, self.spare_link(name)) else {
            return Ok(false);
        };
        if link.clone().into_link().status_after(&Request::Stop(When::NotBusy)).await?.is_some() {
            return Ok(false);
        }
        self.engine().remove(&link.container).await?;
        self.home().discard(&self.home().path(SPARES, name)).await.map(|()| true)
    }

    pub(super) fn reserve(&self, role: Role, key: &str) -> Result<(Role, String, Option<Lock>)> {
        let name = format!("{PREFIX}{role}-{key}-{}", &random_id()[..8]);
        let lock = self.home().try_lock(SPARES, &name)?;
        make_folder(&self.home().path(SPARES, &name), 0o755).map(|()| (role, name, lock))
    }

    /// Starts a pooled sandbox in a reserved place, and claims it.
    pub(super) async fn launch(
        &self,
        (role, name, lock): (Role, String, Option<Lock>),
        spec: Spec,
        owner: Owner,
        provisions: Provisions,
    ) -> Result<(Cell, Lease)> {
        let folder = self.home().path(SPARES, &name);
        let launched = async {
            let mut cell = self.assemble(role, (&name, folder.clone()), spec, owner, provisions).await?;
            self.boot(&mut cell).await?;
            let stopped = || {
                Error::new(ErrorKind::NotStarted, "the sandbox stopped as soon as it started")
                    .fix("raise --idle")
            };
            let lease = self.claim(&name, None).await?.ok_or_else(stopped)?;
            Ok((cell, lease))
        };
        match launched.await {
            Ok((cell, mut lease)) => {
                lease.lock = lock.filter(|_| role != Role::Spare);
                Ok((cell, lease))
            }
            Err(error) => {
                let _ = self.engine().remove(&self.spare_link(&name).container).await;
                self.note_leftover(self.home().discard(&folder).await);
                Err(error)
            }
        }
    }

    /// The creator comes with no `hold`: nobody else is served before it, whoever is asking.
    async fn claim(&self, name: &str, hold: Option<Hold>) -> Result<Option<Lease>> {
        let container = self.spare_link(name).container;
        let link = self.spare_link(name).into_link();
        let Some(Answer { reply: Reply::Done, connection: claim }) =
            link.ask(&Request::Claim { creator: hold.is_none() }).await?
        else {
            return Ok(None);
        };

        Ok(Some(Lease {
            fleet: self.clone(),
            name: name.into(),
            link,
            container,
            lock: None,
            _claim: claim,
            _hold: hold.or_else(|| Hold::take(self, name)),
        }))
    }

    /// The reference of the image that runs of `runtime` use.
    fn runtime_reference(&self, runtime: Runtime) -> Result<String> {
        Ok(format!("{} {:?}", super::runtimes::reference(runtime), self.baked()?.get(&runtime)))
    }
}
