//! What a caller asks for: any part of a spec. The same type is the command line's flags and the
//! API's JSON.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use napbox_proxy::rules::HostRule;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    Cpus, Isolation, Mount, Network, Package, Pair, Runtime, Size, Source, Span, Spec, Timeout,
    User, keywords,
};
use crate::error::{Error, Result};

keywords! {
    /// An option that holds many values.
    List {
        /// The mounts.
        Mount = "mount",
        /// The allowed hosts.
        Allow = "allow",
        /// The denied hosts.
        Deny = "deny",
        /// The packages.
        Install = "install",
        /// The variables.
        Env = "env",
        /// The labels.
        Label = "label",
    }
}

/// The options of a sandbox. What is left out means no change to `update`. To `create` it means the
/// default, but for the deadlines, variables and labels of a sandbox that exists, which stay.
#[derive(Debug, Clone, Default, PartialEq, Eq, clap::Args, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[command(next_help_heading = "Sandbox", about = None, long_about = None)]
#[serde(remote = "Self", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// One of python, node, bun, deno, bash, node-python (the default), media or browser
    #[arg(long, conflicts_with = "image")]
    pub runtime: Option<Runtime>,
    /// Any other image
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// Memory, with no swap (default 512m)
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// CPUs, whole or not (default 1)
    #[arg(long, value_name = "N")]
    pub cpus: Option<Cpus>,
    /// Processes and threads (default 512)
    #[arg(long, value_name = "N")]
    pub pids: Option<u32>,
    /// The size of /dev/shm (default 64m)
    #[arg(long, value_name = "SIZE")]
    pub shm: Option<Size>,
    /// A limit on all that it writes or is sent, but for :rw mounts (default 10g)
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<Size>,
    /// Stop when nothing has run for this long, or off. An open shell or a background process
    /// counts as running (default 5m)
    #[arg(long, value_name = "D")]
    pub idle: Option<Timeout>,
    /// Stop this long after creation once nothing runs, and one idle timeout later whatever runs;
    /// or off (default 1h)
    #[arg(long, value_name = "D")]
    pub lifetime: Option<Timeout>,
    /// Time between TERM and KILL at a stop (default 10s)
    #[arg(long, value_name = "D")]
    pub grace: Option<Span>,
    /// Leave the deadlines to `napbox sweep`
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub no_self_stop: Option<bool>,
    /// One of none (the default), filtered or open
    #[arg(long, value_name = "MODE")]
    pub network: Option<Network>,
    /// A host that a filtered network may reach: a name, *.suffix or an address, with an optional
    /// :port
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    #[cfg_attr(feature = "cli", schema(value_type = Vec<String>))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<HostRule>,
    /// A host that it may not reach, whatever is allowed
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    #[cfg_attr(feature = "cli", schema(value_type = Vec<String>))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<HostRule>,
    /// Make the root filesystem read-only
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub read_only: Option<bool>,
    /// Who commands run as: sandbox (the default), or root with no capability
    #[arg(long)]
    pub user: Option<User>,
    /// A folder of your own to use as the workspace; it is never deleted
    #[arg(long, value_name = "DIR")]
    #[cfg_attr(feature = "cli", schema(value_type = Option<String>))]
    pub workspace: Option<PathBuf>,
    /// A host path to show inside, read-only unless it ends in :rw
    #[arg(long = "mount", value_name = "SRC:DST[:rw]")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// A variable for every command
    #[arg(long, value_name = "K=V")]
    #[serde(with = "as_map")]
    #[cfg_attr(feature = "cli", schema(value_type = BTreeMap<String, String>))]
    pub env: Vec<Pair>,
    /// A variable to remove, where the others are kept
    #[arg(long, value_name = "K")]
    pub unset_env: Vec<String>,
    /// A label of your own, by which to select sandboxes
    #[arg(long = "label", value_name = "K=V")]
    #[serde(with = "as_map")]
    #[cfg_attr(feature = "cli", schema(value_type = BTreeMap<String, String>))]
    pub labels: Vec<Pair>,
    /// A package to have installed; a prefix of pip:, npm: or system: picks the manager
    #[arg(long, value_name = "PKG")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub install: Vec<Package>,
    /// Empty a list first: mount, allow, deny, install, env or label
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clear: Vec<List>,
    /// One of container (the default), gvisor or microvm
    #[arg(long, value_name = "LEVEL")]
    pub isolation: Option<Isolation>,
    /// Fail unless the sandbox has hardware isolation
    #[arg(long)]
    pub require_isolation: bool,
    /// Another OCI runtime of the engine's, for which napbox claims nothing
    #[arg(long, value_name = "NAME")]
    pub oci_runtime: Option<String>,
}

impl Serialize for Options {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// In JSON a list that is given empty differs from one that is left out: it is to be cleared.
impl<'de> Deserialize<'de> for Options {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = serde_json::Map::deserialize(deserializer)?;
        let lists = [
            ("mounts", List::Mount),
            ("allow", List::Allow),
            ("deny", List::Deny),
            ("install", List::Install),
        ];
        let is_emptied = |key: &str| {
            fields
                .get(key)
                .and_then(|value| value.as_array())
                .is_some_and(Vec::is_empty)
        };
        let emptied: Vec<List> = lists
            .into_iter()
            .filter(|(key, _)| is_emptied(key))
            .map(|(_, list)| list)
            .collect();
        let mut options = Self::deserialize(serde_json::Value::Object(fields))
            .map_err(serde::de::Error::custom)?;
        options.clear.extend(emptied);
        Ok(options)
    }
}

macro_rules! setters {
    ($($field:ident: $type:ty,)*) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](Self#structfield.", stringify!($field), ").")]
        pub fn $field(self, value: impl Into<$type>) -> Self {
            Self { $field: Some(value.into()), ..self }
        }
    )*};
}

impl Options {
    /// No options: every default.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        runtime: Runtime, image: String, memory: Size, cpus: Cpus, shm: Size, disk: Size, idle: Timeout,
        lifetime: Timeout, grace: Span, no_self_stop: bool, network: Network, read_only: bool, user: User,
        workspace: PathBuf, isolation: Isolation, oci_runtime: String,
    }

    /// Sets the limit on processes and threads.
    pub fn pids(self, count: u32) -> Self {
        Self {
            pids: Some(count),
            ..self
        }
    }

    /// Adds a variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push(Pair(name.into(), value.into()));
        self
    }

    /// Adds a package.
    pub fn install(mut self, package: Package) -> Self {
        self.install.push(package);
        self
    }

    /// Removes a variable.
    pub fn unset_env(mut self, name: impl Into<String>) -> Self {
        self.unset_env.push(name.into());
        self
    }

    /// Adds a label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.push(Pair(key.into(), value.into()));
        self
    }

    /// Adds a mount.
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// Adds a host that a filtered network may reach.
    pub fn allow(mut self, rule: HostRule) -> Self {
        self.allow.push(rule);
        self
    }

    /// Adds a host that it may not reach.
    pub fn deny(mut self, rule: HostRule) -> Self {
        self.deny.push(rule);
        self
    }

    /// Sets whether the sandbox must have hardware isolation.
    pub fn require_isolation(self, require_isolation: bool) -> Self {
        Self {
            require_isolation,
            ..self
        }
    }

    /// Empties a list, before any values for it are laid over it.
    pub fn clear(mut self, list: List) -> Self {
        self.clear.push(list);
        self
    }

    /// The image or runtime that is named, if any.
    pub fn source(&self) -> Option<Source> {
        self.image
            .clone()
            .map(Source::Image)
            .or(self.runtime.map(Source::Runtime))
    }

    pub(crate) fn has_rules(&self) -> bool {
        !self.allow.is_empty() || !self.deny.is_empty()
    }

    /// `spec` with these options laid over it.
    pub(crate) fn over(&self, mut spec: Spec) -> Result<Spec> {
        // With every field named, an option that is not applied here does not compile.
        let Self {
            runtime,
            image,
            memory,
            cpus,
            pids,
            shm,
            disk,
            idle,
            lifetime,
            grace,
            no_self_stop,
            network,
            allow,
            deny,
            read_only,
            user,
            workspace,
            mounts,
            env,
            unset_env,
            labels,
            install,
            clear,
            isolation,
            oci_runtime,
            require_isolation: _,
        } = self;
        if runtime.is_some() && image.is_some() {
            return Err(Error::invalid("both a runtime and an image are named").fix("keep one"));
        }
        if *runtime == Some(Runtime::Browser) && spec.source.runtime() != *runtime {
            spec.memory = spec.memory.max(Size::gib(2));
            spec.shm = spec.shm.max(Size::mib(512));
            spec.pids = spec.pids.max(1024);
        }
        for list in clear {
            list.clear_in(&mut spec);
        }

        set(&mut spec.source, &self.source());
        set(&mut spec.memory, memory);
        set(&mut spec.cpus, cpus);
        set(&mut spec.pids, pids);
        set(&mut spec.shm, shm);
        set(&mut spec.disk, disk);
        set(&mut spec.idle, idle);
        set(&mut spec.lifetime, lifetime);
        set(&mut spec.grace, grace);
        set(&mut spec.read_only, read_only);
        set(&mut spec.user, user);
        set(&mut spec.self_stop, &no_self_stop.map(|off| !off));
        set(&mut spec.workspace, &workspace.clone().map(Some));
        set(&mut spec.isolation, isolation);
        if isolation.is_some() || oci_runtime.is_some() {
            spec.oci_runtime.clone_from(oci_runtime);
        }

        if self.has_rules() && spec.network == Network::None {
            spec.network = Network::Filtered;
        }
        set(&mut spec.network, network);
        if spec.network != Network::Filtered {
            spec.allow.clear();
            spec.deny.clear();
        }
        replace(&mut spec.allow, allow);
        replace(&mut spec.deny, deny);

        spec.packages.retain(|package| package.fits(&spec.source));
        let packages: Vec<_> = install
            .iter()
            .map(|it| it.resolve(&spec.source))
            .collect::<Result<_>>()?;
        replace(&mut spec.packages, &packages);
        mounts.iter().try_for_each(Mount::check)?;
        replace(&mut spec.mounts, mounts);
        spec.env.retain(|name, _| !unset_env.contains(name));
        spec.env.extend(as_map::collect(env));
        spec.labels.extend(as_map::collect(labels));

        spec.check()?;
        Ok(spec)
    }
}

fn set<T: Clone>(field: &mut T, given: &Option<T>) {
    if let Some(given) = given {
        field.clone_from(given);
    }
}

fn replace<T: Clone + Ord>(list: &mut BTreeSet<T>, given: &[T]) {
    if !given.is_empty() {
        *list = given.iter().cloned().collect();
    }
}

impl List {
    fn clear_in(self, spec: &mut Spec) {
        match self {
            Self::Mount => spec.mounts.clear(),
            Self::Allow => spec.allow.clear(),
            Self::Deny => spec.deny.clear(),
            Self::Install => spec.packages.clear(),
            Self::Env => spec.env.clear(),
            Self::Label => spec.labels.clear(),
        }
    }
}

/// Pairs are a list on the command line and an object in JSON.
mod as_map {
    use serde::{Deserializer, Serializer};

    use super::{BTreeMap, Deserialize, Pair, Serialize};

    pub fn collect(pairs: &[Pair]) -> BTreeMap<String, String> {
        pairs
            .iter()
            .cloned()
            .map(|Pair(key, value)| (key, value))
            .collect()
    }

    pub fn serialize<S: Serializer>(pairs: &[Pair], serializer: S) -> Result<S::Ok, S::Error> {
        collect(pairs).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Pair>, D::Error> {
        Ok(BTreeMap::deserialize(deserializer)?
            .into_iter()
            .map(|(key, value)| Pair(key, value))
            .collect())
    }
}
