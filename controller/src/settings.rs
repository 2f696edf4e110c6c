//! A controller's settings: from flags, then `NAPBOX_*` variables, then one TOML file.

use std::{
    collections::BTreeMap,
    env, fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Serialize;

use crate::{
    error::{Doing, Error, Result},
    spec::{Cpus, Isolation, Network, Size, Spec, Timeout, keywords},
};

keywords! {
    /// How a controller reaches a watchdog.
    Transport {
        /// By the socket where it crosses the mount, otherwise by the relay.
        Auto = "auto",
        /// Always by the relay.
        Relay = "relay",
    }
}

/// One resolved setting, for display.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Setting {
    /// Its key in the file. In upper case after `NAPBOX_`, it is also its variable.
    pub key: &'static str,
    /// Its value, if it has one.
    pub value: Option<String>,
    /// `flag`, a variable's name, the file's path, or `default`.
    pub source: String,
}

/// The default of `min_free_disk`. It does not apply to a filesystem that is no larger.
pub(crate) const USUAL_FREE_DISK: Size = Size::gib(1);

/// Declares each setting once: its field, its key, its default and how it is read and shown.
macro_rules! settings {
    ($($(#[$doc:meta])* $key:ident: $type:ty = $default:expr,)*) => {
        /// How a [`crate::Fleet`] behaves.
        #[derive(Debug, Clone)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[$doc])* pub $key: $type,)*
            sources: BTreeMap<&'static str, String>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($key: $default,)* sources: BTreeMap::new() }
            }
        }

        const KEYS: &[&str] = &[$(stringify!($key)),*];

        impl Settings {
            fn assign(&mut self, key: &str, text: &str) -> Result<(), String> {
                match key {
                    $(stringify!($key) => self.$key = Value::read(text)?,)*
                    _ => {}
                }
                Ok(())
            }

            /// Every setting, with where it came from.
            pub fn describe(&self) -> Vec<Setting> {
                let source = |key| self.sources.get(key).cloned().unwrap_or_else(|| "default".into());
                vec![$(Setting { key: stringify!($key), value: self.$key.show(), source: source(stringify!($key)) }),*]
            }
        }
    };
}

settings! {
    /// The state folder.
    home: PathBuf = user_folder("XDG_STATE_HOME", ".local/state"),
    /// The engine's address. With none: `DOCKER_HOST`, the Docker context, then the usual sockets.
    engine: Option<String> = None,
    /// How watchdogs are reached.
    transport: Transport = Transport::Auto,
    /// The idle timeout of sandboxes that name none.
    idle: Timeout = Duration::from_secs(300).into(),
    /// The lifetime of sandboxes that name none.
    lifetime: Timeout = Duration::from_secs(3600).into(),
    /// How often a long-lived controller sweeps.
    housekeeping: Timeout = Duration::from_secs(60).into(),
    /// Whether to go on where the host cannot enforce memory, CPU and pids limits.
    no_limits: bool = false,
    /// How many warm sandboxes are kept for one-off runs.
    max_spares: usize = 16,
    /// How many named sandboxes may have a container, those of a server's keys included.
    max_sandboxes: Option<usize> = None,
    /// The free space that sandboxes leave under the state folder.
    min_free_disk: Option<Size> = Some(USUAL_FREE_DISK),
    /// How long a sweep keeps a retired workspace. Off keeps it for ever.
    workspace_retention: Timeout = Timeout::Off,
    /// The isolation level of sandboxes that name none.
    isolation: Isolation = Isolation::Container,
    /// Whether every sandbox must have hardware isolation.
    require_isolation: bool = false,
    /// Whether microVMs run under software emulation. This is for tests, and is no hardware
    /// isolation.
    emulate_microvm: bool = false,
    /// The most that an imported checkpoint may unpack to.
    max_import: Size = Size::gib(20),
    /// How many one-off runs and creations a server does at once for each key.
    max_runs: usize = 16,
    /// How many more may wait.
    max_queue: usize = 256,
    /// How long a server keeps an isol8 session that nobody uses.
    session_expiry: Timeout = Duration::from_secs(3600).into(),
    /// The most memory that a client may ask for.
    policy_memory: Size = Size::gib(2),
    /// The most CPUs.
    policy_cpus: Cpus = Cpus::whole(2),
    /// The most processes and threads.
    policy_pids: u32 = 2048,
    /// The most disk.
    policy_disk: Size = Size::gib(10),
    /// The longest idle timeout.
    policy_idle: Timeout = Duration::from_secs(3600).into(),
    /// The longest lifetime.
    policy_lifetime: Timeout = Duration::from_secs(24 * 3600).into(),
    /// The longest timeout of a one-off run.
    policy_timeout: Timeout = Duration::from_secs(3600).into(),
    /// How many named sandboxes and sessions each key may have, and as many checkpoints.
    policy_sandboxes: usize = 32,
    /// The images that a client may name besides the runtimes. A final `*` matches anything.
    policy_images: Vec<String> = Vec::new(),
    /// The widest network. Short of `open`, a filter reaches public addresses only.
    policy_network: Network = Network::Filtered,
    /// The host's folders at or below which a client may mount.
    policy_paths: Vec<PathBuf> = Vec::new(),
    /// The name server that a filtered network's proxy asks, in place of the host's.
    dns: Option<IpAddr> = None,
    /// The Debian mirror that `setup` bootstraps from, in place of the host's.
    debian_mirror: Option<String> = None,
}

impl Settings {
    /// The defaults, overlaid by the file and then by the environment.
    pub fn load() -> Result<Self> {
        let mut settings = Self::default();
        let file = Self::file();
        match fs::read_to_string(&file) {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && variable("NAPBOX_CONFIG").is_none() => {}
            text => settings.read_file(&text.doing("read", &file)?, &file.display().to_string())?,
        }
        for key in KEYS {
            let name = format!("NAPBOX_{}", key.to_ascii_uppercase());
            if let Some(text) = variable(&name) {
                settings.set(key, &text, &name)?;
            }
        }
        Ok(settings)
    }

    /// The spec of a sandbox that names no option.
    pub(crate) fn default_spec(&self) -> Spec {
        Spec {
            isolation: self.isolation,
            emulated: self.emulate_microvm,
            ..Spec::new(self.idle, self.lifetime)
        }
    }

    /// Whether a path that is free of symlinks is one that a server's client may have mounted.
    pub(crate) fn policy_allows(&self, real: &Path) -> bool {
        self.policy_paths
            .iter()
            .any(|root| root.canonicalize().is_ok_and(|root| real.starts_with(root)))
    }

    /// The settings file: `NAPBOX_CONFIG`, or `napbox/config.toml` in the user's configuration
    /// folder.
    pub fn file() -> PathBuf {
        let usual = || user_folder("XDG_CONFIG_HOME", ".config").join("config.toml");
        variable("NAPBOX_CONFIG").map_or_else(usual, PathBuf::from)
    }

    /// Sets one setting from text. `source` is what errors and [`Self::describe`] call its origin.
    pub fn set(&mut self, key: &str, text: &str, source: &str) -> Result<()> {
        let wanted = key.to_ascii_lowercase().replace('-', "_");
        let nearest = KEYS.iter().max_by(|a, b| {
            strsim::jaro_winkler(a, &wanted).total_cmp(&strsim::jaro_winkler(b, &wanted))
        });
        let nearest = nearest.copied().unwrap_or_default();
        if nearest != wanted {
            return Err(
                Error::invalid(format!("{source}: unknown setting {key:?}")).fix(
                    match strsim::jaro_winkler(nearest, &wanted) > 0.8 {
                        true => format!("did you mean {nearest}? `napbox config` lists them all"),
                        false => format!("the settings are {}", KEYS.join(", ")),
                    },
                ),
            );
        }
        self.assign(nearest, text.trim())
            .map_err(|problem| Error::invalid(format!("{source}: {nearest}: {problem}")))?;
        self.sources.insert(nearest, source.into());
        Ok(())
    }

    fn read_file(&mut self, text: &str, source: &str) -> Result<()> {
        let table: toml::Table = toml::from_str(text).map_err(|error| {
            let line = text[..error.span().map_or(0, |span| span.start)]
                .matches('\n')
                .count()
                + 1;
            Error::invalid(format!("{source}, line {line}: {}", error.message()))
                .fix("write lines like idle = \"5m\"")
        })?;
        for (key, value) in table {
            let known = self.sources.len();
            let text = match value {
                toml::Value::String(text) => text,
                toml::Value::Integer(number) => number.to_string(),
                toml::Value::Boolean(flag) => flag.to_string(),
                toml::Value::Float(number) => number.to_string(),
                toml::Value::Array(items) if items.iter().all(toml::Value::is_str) => items
                    .iter()
                    .filter_map(toml::Value::as_str)
                    .collect::<Vec<_>>()
                    .join(","),
                other => {
                    return Err(Error::invalid(format!(
                        "{source}: {key} is a TOML {}",
                        other.type_str()
                    ))
                    .fix("write each setting at the top level, like idle = \"5m\""));
                }
            };
            self.set(&key, &text, source)?;
            if self.sources.len() == known {
                return Err(Error::invalid(format!("{source}: {key} is set twice"))
                    .fix("keep one of the lines"));
            }
        }
        Ok(())
    }
}

/// An environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn user_folder(xdg: &str, usual: &str) -> PathBuf {
    variable(xdg)
        .map_or_else(
            || env::home_dir().unwrap_or_default().join(usual),
            PathBuf::from,
        )
        .join("napbox")
}

trait Value: Sized {
    fn read(text: &str) -> Result<Self, String>;
    fn show(&self) -> Option<String>;
}

macro_rules! plain_values {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn read(text: &str) -> Result<Self, String> {
                text.parse::<Self>().map_err(|error| format!("{text:?}: {error}"))
            }
            fn show(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}
plain_values!(
    String, usize, u32, Cpus, Isolation, Network, IpAddr, Size, Timeout, Transport
);

impl Value for bool {
    fn read(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }
    fn show(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl Value for PathBuf {
    fn read(text: &str) -> Result<Self, String> {
        Ok(text.strip_prefix("~/").map_or_else(
            || text.into(),
            |rest| env::home_dir().unwrap_or_default().join(rest),
        ))
    }
    fn show(&self) -> Option<String> {
        Some(self.display().to_string())
    }
}

impl<T: Value> Value for Vec<T> {
    fn read(text: &str) -> Result<Self, String> {
        text.split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .map(T::read)
            .collect()
    }
    fn show(&self) -> Option<String> {
        self.iter()
            .filter_map(T::show)
            .reduce(|list, item| format!("{list},{item}"))
    }
}

impl<T: Value> Value for Option<T> {
    fn read(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("off") {
            Ok(None)
        } else {
            T::read(text).map(Some)
        }
    }
    fn show(&self) -> Option<String> {
        self.as_ref().and_then(T::show)
    }
}
