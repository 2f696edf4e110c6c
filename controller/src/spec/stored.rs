//! The forms in which records and checkpoints are stored. What a release has written has to load in
//! every later one.
//!
//! To add a field, give it `#[serde(default)]` with the value that means what older files meant.
//! Any other change takes a new format number, and a step in [`read`] that rewrites the JSON of the
//! one before.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
};

use napbox_proxy::rules::HostRule;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Cpus, Isolation, Mount, Network, Package, Size, Source, Span, Spec, Timeout, User};

/// A [`Spec`] on disk. It has to name every field, so the compiler asks what older files mean for a
/// new one.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Spec")]
pub(crate) struct StoredSpec {
    #[serde(flatten)]
    source: Source,
    memory: Size,
    cpus: Cpus,
    pids: u32,
    shm: Size,
    disk: Size,
    packages: BTreeSet<Package>,
    idle: Timeout,
    lifetime: Timeout,
    grace: Span,
    env: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    network: Network,
    allow: BTreeSet<HostRule>,
    deny: BTreeSet<HostRule>,
    read_only: bool,
    user: User,
    mounts: BTreeSet<Mount>,
    // serde would otherwise take a key that is missing for null.
    #[serde(deserialize_with = "Option::deserialize")]
    workspace: Option<PathBuf>,
    self_stop: bool,
    isolation: Isolation,
    #[serde(deserialize_with = "Option::deserialize")]
    oci_runtime: Option<String>,
    emulated: bool,
}

#[derive(Debug)]
pub(crate) enum Unreadable {
    /// A later napbox wrote it, in this format.
    Later(u32),
    Damaged(String),
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Later(format) => write!(
                f,
                "it has format {format}, which needs a later napbox than this"
            ),
            Self::Damaged(problem) => f.write_str(problem),
        }
    }
}

/// What is stored in a file of its own.
pub(crate) trait Versioned: DeserializeOwned {
    /// The newest format.
    const FORMAT: u32;

    fn format(&self) -> u32;
}

pub(crate) fn read<T: Versioned>(json: &[u8]) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    // The file may have been mended in an editor.
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
    let parsed = serde_json::from_slice::<T>(json);
    let format = match &parsed {
        Ok(stored) => stored.format(),
        Err(_) => {
            serde_json::from_slice::<Header>(json)
                .map_err(damaged)?
                .format
        }
    };
    match format.cmp(&T::FORMAT) {
        Ordering::Equal => parsed.map_err(damaged),
        Ordering::Greater => Err(Unreadable::Later(format)),
        Ordering::Less => Err(Unreadable::Damaged(format!("there is no format {format}"))),
    }
}

/// Stands in a listing for a spec that cannot be read. Nothing is ever made from it.
pub(crate) fn unknown_spec() -> Spec {
    Spec {
        source: Source::Image("unknown".into()),
        ..Spec::new(Timeout::Off, Timeout::Off)
    }
}
