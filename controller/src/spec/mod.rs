//! What a sandbox is asked to be, and whether an existing one will do. Pure: no I/O.

#[cfg(feature = "cli")]
pub(crate) mod bounds;
mod image;
mod isolation;
mod options;
mod package;
mod recipe;
mod record;
pub(crate) mod reuse;
mod runtime;
pub(crate) mod stored;
pub(crate) mod table;
mod units;
mod words;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    time::Duration,
};

pub(crate) use napbox_protocol::control::{WORKSPACE, WORKSPACE_ALIAS};
use napbox_proxy::rules::HostRule;
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    image::{Image, MODULES},
    recipe::{INSTALL_SYSTEM, Recipe},
    record::{BackendId, Instance, Owner, Record},
    words::{as_text, check_name, check_variable, keywords, schema},
};
pub use self::{
    options::{List, Options},
    package::{Manager, Package},
    runtime::{Language, Runtime},
    units::{Cpus, Size, Span, Timeout},
    words::{Isolation, Mount, Network, Pair, User},
};
use crate::error::{Error, ErrorKind, Result};

/// The commands' `$HOME`.
pub(crate) const HOME: &str = "/home/sandbox";

/// Where a sandbox's root filesystem comes from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// One of napbox's own images.
    Runtime(Runtime),
    /// Any image, by reference.
    Image(String),
}

impl Source {
    /// The runtime, if it is one.
    pub fn runtime(&self) -> Option<Runtime> {
        if let Self::Runtime(runtime) = self {
            Some(*runtime)
        } else {
            None
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Runtime(runtime) => runtime.fmt(f),
            Self::Image(reference) => reference.fmt(f),
        }
    }
}

/// All that defines a sandbox. [`Options`] says what each field means.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
#[expect(missing_docs)]
pub struct Spec {
    #[serde(flatten)]
    pub source: Source,
    pub memory: Size,
    pub cpus: Cpus,
    pub pids: u32,
    pub shm: Size,
    pub disk: Size,
    pub packages: BTreeSet<Package>,
    pub idle: Timeout,
    pub lifetime: Timeout,
    pub grace: Span,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub network: Network,
    #[cfg_attr(feature = "cli", schema(value_type = Vec<String>))]
    pub allow: BTreeSet<HostRule>,
    #[cfg_attr(feature = "cli", schema(value_type = Vec<String>))]
    pub deny: BTreeSet<HostRule>,
    pub read_only: bool,
    pub user: User,
    pub mounts: BTreeSet<Mount>,
    #[cfg_attr(feature = "cli", schema(value_type = Option<String>))]
    pub workspace: Option<PathBuf>,
    pub self_stop: bool,
    pub isolation: Isolation,
    pub oci_runtime: Option<String>,
    /// Whether a microVM runs under software emulation, which is no hardware isolation.
    pub emulated: bool,
}

impl Spec {
    /// The defaults, with a controller's own deadlines.
    pub(crate) fn new(idle: Timeout, lifetime: Timeout) -> Self {
        Self {
            source: Source::Runtime(Runtime::NodePython),
            memory: Size::mib(512),
            cpus: Cpus::whole(1),
            pids: 512,
            shm: Size::mib(64),
            disk: Size::gib(10),
            packages: BTreeSet::new(),
            idle,
            lifetime,
            grace: Duration::from_secs(10).into(),
            env: BTreeMap::new(),
            labels: BTreeMap::new(),
            network: Network::None,
            allow: BTreeSet::new(),
            deny: BTreeSet::new(),
            read_only: false,
            user: User::Sandbox,
            mounts: BTreeSet::new(),
            workspace: None,
            self_stop: true,
            isolation: Isolation::Container,
            oci_runtime: None,
            emulated: false,
        }
    }

    /// The specifiers of the packages that `manager` installs.
    pub(crate) fn packages_of(&self, manager: Manager) -> Vec<&str> {
        self.packages
            .iter()
            .filter(|package| package.manager() == Some(manager))
            .map(Package::specifier)
            .collect()
    }

    /// Whether `/node_modules` is ours. Another's image may have its own, so it is left alone until
    /// needed.
    pub(crate) fn mounts_node_modules(&self) -> bool {
        self.source.runtime().map_or_else(
            || !self.packages_of(Manager::Npm).is_empty(),
            |it| it.has(Manager::Npm),
        )
    }

    pub(crate) fn check(&self) -> Result<()> {
        let too_short = |timeout: Timeout, least| {
            timeout
                .duration()
                .is_some_and(|it| it < Duration::from_millis(least))
        };
        let floors = [
            (self.memory < Size::mib(16), "memory", "16m"),
            (self.pids < 8, "pids", "8"),
            (self.shm < Size::kib(64), "shm", "64k"),
            (self.disk < Size::mib(1), "disk", "1m"),
            (too_short(self.idle, 100), "idle", "100ms, or off"),
            (too_short(self.lifetime, 1000), "lifetime", "1s, or off"),
        ];
        if let Some((_, field, least)) = floors.iter().find(|(too_small, ..)| *too_small) {
            return Err(
                Error::invalid(format!("{field} is too small for a sandbox to work"))
                    .fix(format!("give --{field} at least {least}")),
            );
        }
        if self.network != Network::Filtered && !(self.allow.is_empty() && self.deny.is_empty()) {
            return Err(Error::invalid(format!(
                "--allow and --deny do nothing when the network is {}",
                self.network
            ))
            .fix("use --network filtered"));
        }
        if let Source::Image(reference) = &self.source {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
            let plain =
                reference.chars().all(is_plain) && reference.starts_with(char::is_alphanumeric);
            if !plain || reference.contains("..") || reference.len() > 512 {
                return Err(
                    Error::invalid(format!("{reference:?} is not an image reference"))
                        .fix("write it like debian:trixie-slim"),
                );
            }
        }
        if self.oci_runtime.is_some() && self.isolation != Isolation::Container {
            return Err(Error::invalid(format!(
                "--oci-runtime cannot be combined with the isolation {}",
                self.isolation
            ))
            .fix("keep one"));
        }
        let mut targets = BTreeSet::new();
        if let Some(twice) = self
            .mounts
            .iter()
            .find(|mount| !targets.insert(&mount.target))
        {
            return Err(
                Error::invalid(format!("two mounts lead to {}", twice.target.display()))
                    .fix("keep one"),
            );
        }
        self.check_size()?;
        self.env
            .iter()
            .try_for_each(|(name, value)| check_variable(name, value))
    }

    /// A spec is stored, and read by every call.
    fn check_size(&self) -> Result<()> {
        const MOST_ENTRIES: usize = 10_000;
        let bytes = |pairs: &BTreeMap<String, String>| {
            pairs
                .iter()
                .map(|(key, value)| key.len() + value.len() + 2)
                .sum()
        };
        let too_large = |what: String| {
            Err(Error::new(ErrorKind::TooLarge, what).fix("keep such data in a file"))
        };
        for (field, pairs, most) in [
            ("variables", &self.env, Size::mib(2)),
            ("labels", &self.labels, Size::kib(256)),
        ] {
            if most.as_usize() < bytes(pairs) {
                return too_large(format!("the sandbox's {field} are over {most} together"));
            }
        }
        let lists = [
            self.allow.len(),
            self.deny.len(),
            self.mounts.len(),
            self.packages.len(),
        ];
        if lists.iter().any(|length| *length > MOST_ENTRIES) {
            return too_large(format!("a list has over {MOST_ENTRIES} entries"));
        }
        Ok(())
    }
}
