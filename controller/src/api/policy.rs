//! The operator's bounds on what a client may ask for. They are the `policy_*` settings.

use std::{
    collections::BTreeSet,
    fmt::Display,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use napbox_proxy::rules::is_public;

use crate::{
    Error, ErrorKind, Fleet, Network, Options, Place, Result, Run, Settings, Spec, Timeout, User,
    code::stage::CODE_TIMEOUT,
};

/// Bounds the requests to one fleet. A private server's client is the operator, and has none.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub fleet: &'a Fleet,
    pub trusted: bool,
}

fn forbidden(what: impl Display, setting: &str) -> Error {
    Error::new(ErrorKind::Forbidden, format!("this server's policy does not allow {what}")).fix(
        if setting.is_empty() {
            "leave that out".into()
        } else {
            format!("ask for less, or have the operator change {setting}")
        },
    )
}

impl Policy<'_> {
    /// The options for a new sandbox, with any default that is above the policy lowered to it.
    pub fn options(self, options: Options) -> Result<Options> {
        self.options_over(options, self.fleet.default_spec())
    }

    /// The same for `create`, which leaves the settings of a sandbox that exists as they are.
    pub async fn options_for(self, name: &str, options: Options) -> Result<Options> {
        match self.fleet.sandbox(name).await {
            Ok(sandbox) => {
                self.options_over(options, self.fleet.default_spec().with_settings_of(&sandbox.spec()))
            }
            Err(_) => self.options(options),
        }
    }

    pub fn options_over(self, mut options: Options, base: Spec) -> Result<Options> {
        if self.trusted {
            return Ok(options);
        }
        fn lower<T: Ord + Copy>(given: &mut Option<T>, default: T, most: T) {
            *given = given.or((default > most).then_some(most));
        }
        let (it, spec) =
            (self.fleet.settings(), Options { install: Vec::new(), ..options.clone() }.over(base)?);
        lower(&mut options.memory, spec.memory, it.policy_memory);
        lower(&mut options.shm, spec.shm, it.policy_memory);
        lower(&mut options.cpus, spec.cpus, it.policy_cpus);
        lower(&mut options.pids, spec.pids, it.policy_pids);
        lower(&mut options.disk, spec.disk, it.policy_disk);
        lower(&mut options.idle, spec.idle, it.policy_idle);
        lower(&mut options.lifetime, spec.lifetime, it.policy_lifetime);
        self.check(&options).map(|()| options)
    }

    /// Checks just what is given, as for an update.
    pub fn check(self, options: &Options) -> Result<()> {
        fn at_most<T: Ord + Display>(field: &str, given: Option<T>, most: T, setting: &str) -> Result<()> {
            given.filter(|given| *given > most).map_or(Ok(()), |given| {
                Err(forbidden(format!("{field} {given}, only up to {most}"), setting))
            })
        }
        if self.trusted {
            return Ok(());
        }
        let it = self.fleet.settings();
        at_most("memory", options.memory, it.policy_memory, "policy_memory")?;
        at_most("shm", options.shm, it.policy_memory, "policy_memory")?;
        at_most("cpus", options.cpus, it.policy_cpus, "policy_cpus")?;
        at_most("pids", options.pids, it.policy_pids, "policy_pids")?;
        at_most("disk", options.disk, it.policy_disk, "policy_disk")?;
        at_most("idle", options.idle, it.policy_idle, "policy_idle")?;
        at_most("lifetime", options.lifetime, it.policy_lifetime, "policy_lifetime")?;
        at_most("grace", options.grace.map(|grace| Timeout::After(grace.0)), it.policy_idle, "policy_idle")?;
        let has_rules = !options.allow.is_empty() || !options.deny.is_empty();
        at_most(
            "the network",
            options.network.or(has_rules.then_some(Network::Filtered)),
            it.policy_network,
            "policy_network",
        )?;
        let private =
            options.allow.iter().find(|rule| rule.address().is_some_and(|address| !is_public(address)));
        let refusals = [
            private
                .filter(|_| it.policy_network != Network::Open)
                .map(|rule| (format!("the private address {rule}"), "policy_network")),
            options
                .isolation
                .filter(|level| *level < it.isolation)
                .map(|level| (format!("the isolation {level}"), "isolation")),
            options.oci_runtime.as_ref().map(|_| ("choosing an OCI runtime".into(), "")),
            (options.user == Some(User::Root)).then(|| ("the user root".into(), "")),
            (options.no_self_stop == Some(true)).then(|| ("turning self-stop off".into(), "")),
            options
                .image
                .as_ref()
                .filter(|image| !allows_image(it, image))
                .map(|image| (format!("the image {image}"), "policy_images")),
        ];
        let paths = options.workspace.iter().chain(options.mounts.iter().map(|mount| &mount.source));
        let barred = paths
            .filter(|path| !path.canonicalize().is_ok_and(|real| self.fleet.is_in_policy(&real)))
            .map(|path| (format!("the host path {}", path.display()), "policy_paths"));
        refusals
            .into_iter()
            .flatten()
            .chain(barred)
            .next()
            .map_or(Ok(()), |(what, setting)| Err(forbidden(what, setting)))
    }

    /// A place for a sandbox of this name: one that exists, or one more.
    pub fn room_for(self, name: &str) -> Result<Reservation> {
        self.reserve("sandboxes", name, || self.fleet.sandbox_names())
    }

    /// With no tag, the archive's own will be used.
    pub fn room_for_checkpoint(self, tag: Option<&str>) -> Result<Reservation> {
        let name = tag.map_or_else(|| fastrand::u64(..).to_string(), String::from);
        self.reserve("checkpoints", &name, || self.fleet.tags())
    }

    fn reserve(self, kind: &str, name: &str, existing: impl FnOnce() -> Vec<String>) -> Result<Reservation> {
        let (area, most, mut pending) =
            (self.fleet.home().root().join(kind), self.fleet.settings().policy_sandboxes, pending());
        let mut taken = BTreeSet::from_iter(existing());
        taken.extend(pending.iter().filter(|(of, _)| *of == area).map(|(_, name)| name.clone()));
        if !self.trusted && taken.len() >= most && !taken.contains(name) {
            return Err(forbidden(format!("more than {most} {kind}"), "policy_sandboxes"));
        }
        pending.push((area.clone(), name.into()));
        Ok(Reservation((area, name.into())))
    }

    /// Whether commands may still run in a sandbox that was made under an earlier, wider policy.
    pub fn permits(self, spec: &Spec) -> Result<()> {
        let it = self.fleet.settings();
        let excess = match (spec.isolation < it.isolation, spec.network > it.policy_network) {
            (true, _) => format!("the isolation {}", spec.isolation),
            (_, true) => format!("the network {}", spec.network),
            _ => return Ok(()),
        };
        let refusal = forbidden(format!("{excess}, which this sandbox has"), "")
            .fix("create it again, which keeps its files; a session has to be ended");
        if self.trusted { Ok(()) } else { Err(refusal) }
    }

    pub async fn run(self, mut run: Run) -> Result<(Run, Option<Reservation>)> {
        if self.trusted {
            return Ok((run, None));
        }
        let most = self.fleet.settings().policy_timeout;
        let usual = if run.code.is_some() { most.min(CODE_TIMEOUT.into()) } else { most };
        if *run.command.timeout.get_or_insert(usual) > most {
            return Err(forbidden(format!("a timeout over {most}"), "policy_timeout"));
        }
        let name = match &run.place {
            Place::Named(name) => name.clone(),
            Place::Persistent => format!("session-{}", run.usual_runtime()),
            _ => return Ok((Run { options: self.options(run.options)?, ..run }, None)),
        };
        let reservation = self.room_for(&name)?;
        match self.fleet.sandbox(&name).await {
            // Lowered defaults would read as changes to a session that exists.
            Ok(sandbox) => self.permits(&sandbox.spec()).and(self.check(&run.options))?,
            Err(_) => run.options = self.options(run.options)?,
        }
        Ok((run, Some(reservation)))
    }
}

/// A name that is being made. It counts against the quota until dropped, so that requests cannot race past that.
pub struct Reservation((PathBuf, String));

fn pending() -> MutexGuard<'static, Vec<(PathBuf, String)>> {
    static PENDING: Mutex<Vec<(PathBuf, String)>> = Mutex::new(Vec::new());
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut pending = pending();
        if let Some(index) = pending.iter().position(|entry| *entry == self.0) {
            pending.swap_remove(index);
        }
    }
}

fn allows_image(settings: &Settings, image: &str) -> bool {
    // These are other keys' checkpoints and packages, by name or by id.
    let is_id = image.starts_with("sha256:") || image.bytes().all(|byte| byte.is_ascii_hexdigit());
    let matches = |pattern: &String| {
        pattern.strip_suffix('*').map_or(pattern == image, |prefix| image.starts_with(prefix))
    };
    !is_id && !image.contains("napbox/custom") && settings.policy_images.iter().any(matches)
}
