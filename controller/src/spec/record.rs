//! What is stored of a named sandbox.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Image, Spec,
    stored::{StoredSpec, Versioned},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub format: u32,
    #[serde(with = "StoredSpec")]
    pub spec: Spec,
    /// There is none once the sandbox is retired.
    #[serde(rename = "container", deserialize_with = "Option::deserialize")]
    pub instance: Option<Instance>,
    /// Set while a live change is under way: the instance may not match the spec yet.
    pub unsettled: bool,
}

impl Versioned for Record {
    const FORMAT: u32 = 1;

    fn format(&self) -> u32 {
        self.format
    }
}

impl Record {
    pub fn new(spec: Spec, instance: Option<Instance>) -> Self {
        Self {
            format: Self::FORMAT,
            spec,
            instance,
            unsettled: false,
        }
    }

    pub fn retired(spec: Spec) -> Self {
        Self::new(spec, None)
    }
}

/// What a sandbox runs in, such as a container.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Instance {
    pub id: String,
    /// Tells it from the sandbox's earlier and later ones.
    pub generation: String,
    /// The version of its watchdog's protocol.
    pub protocol: u16,
    pub image: Image,
    pub owner: Owner,
    /// Whether the host enforces its memory, CPU and pids limits.
    pub limited: bool,
    /// Since the Unix epoch.
    pub created: Duration,
    #[serde(deserialize_with = "Option::deserialize")]
    pub expires: Option<Duration>,
    /// Where it is. Records of 0.1 do not say.
    #[serde(default, rename = "engine")]
    pub backend: Option<BackendId>,
}

impl Instance {
    pub fn has_expired(&self, now: Duration) -> bool {
        self.expires.is_some_and(|end| end <= now)
    }
}

/// Which engine holds an instance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BackendId {
    pub id: String,
    pub address: String,
}

/// Who an instance's commands run as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// The ids inside it.
    pub uid: u32,
    pub gid: u32,
    /// Whether a rootless Podman maps the caller to those ids, and not to root.
    pub keep_id: bool,
}

impl Owner {
    pub const ROOT: Self = Self {
        uid: 0,
        gid: 0,
        keep_id: false,
    };
}
