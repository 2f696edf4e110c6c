//! What kind of engine this is, and what its host can do.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::PathBuf};

use bollard::models::SystemInfo;
use serde::{Deserialize, Serialize};

use super::Engine;
use crate::error::Result;

/// What differs between engines and hosts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Profile {
    /// Tells it from other engines, by whichever address it is reached.
    pub id: String,
    pub podman: bool,
    pub version: String,
    pub api: String,
    pub rootless: bool,
    pub remaps_users: bool,
    pub cgroup_v2: bool,
    /// The limits that it would accept and ignore.
    pub unenforced: Vec<String>,
    pub seccomp: bool,
    pub apparmor: bool,
    pub selinux: bool,
    pub cpus: i64,
    pub memory: Option<u64>,
    /// Its processor, as `uname -m` has it.
    pub architecture: String,
    /// Each OCI runtime with its arguments.
    pub runtimes: BTreeMap<String, Vec<String>>,
    pub storage: Option<PathBuf>,
    pub default_registry: String,
}

#[derive(Serialize, Deserialize)]
struct Cached {
    /// A restarted engine makes a new socket, and may have new settings.
    socket: String,
    profile: Profile,
}

impl Engine {
    pub async fn profile(&self) -> Result<&Profile> {
        self.shared
            .profile
            .get_or_try_init(|| self.cached_or_probed())
            .await
    }

    async fn cached_or_probed(&self) -> Result<Profile> {
        let Some(socket) = self.socket_identity() else {
            return self.probe().await;
        };
        if let Ok(json) = fs::read(&self.shared.cache)
            && let Ok(cached) = serde_json::from_slice::<Cached>(&json)
            && cached.socket == socket
        {
            return Ok(cached.profile);
        }
        let cached = Cached {
            socket,
            profile: self.probe().await?,
        };
        let _ = fs::write(&self.shared.cache, serde_json::json!(cached).to_string());
        Ok(cached.profile)
    }

    fn socket_identity(&self) -> Option<String> {
        let socket = fs::metadata(self.socket()?).ok()?;
        Some(format!(
            "{} {} {}.{}",
            self.address(),
            socket.ino(),
            socket.ctime(),
            socket.ctime_nsec()
        ))
    }

    fn has_users_socket(&self) -> bool {
        self.socket()
            .is_some_and(|socket| fs::metadata(socket).is_ok_and(|metadata| metadata.uid() != 0))
    }

    /// Asks the engine, past any cache.
    pub async fn probe(&self) -> Result<Profile> {
        let docker = self.docker().await?;
        let answers = self
            .quick(async { tokio::try_join!(docker.version(), docker.info()) })
            .await?;
        let (version, info) = answers.map_err(|error| self.failed("query the engine", error))?;
        let podman = version
            .components
            .iter()
            .flatten()
            .any(|component| component.name.contains("Podman"));
        let has = |name: &str| {
            info.security_options
                .iter()
                .flatten()
                .any(|option| option.contains(&format!("name={name}")))
        };
        // Podman makes up a new id for each answer, and two Dockers 20.10 on one host share theirs.
        let own_id = if podman { &info.name } else { &info.id };
        let runtimes = info.runtimes.clone().unwrap_or_default().into_iter();
        let mut profile = Profile {
            id: [own_id, &info.docker_root_dir]
                .map(|part| part.as_deref().unwrap_or_default())
                .join(" "),
            podman,
            version: version.version.unwrap_or_default(),
            api: version.api_version.unwrap_or_default(),
            // Podman 4 does not list "rootless", but then the socket is its user's.
            rootless: has("rootless") || (podman && self.has_users_socket()),
            remaps_users: has("userns"),
            cgroup_v2: info
                .cgroup_version
                .is_some_and(|version| version.to_string() == "2"),
            unenforced: Vec::new(),
            seccomp: has("seccomp"),
            apparmor: has("apparmor"),
            selinux: has("selinux"),
            cpus: info.ncpu.unwrap_or(1),
            memory: info
                .mem_total
                .and_then(|bytes| u64::try_from(bytes).ok())
                .filter(|bytes| *bytes > 0),
            architecture: match info.architecture.as_deref().unwrap_or_default() {
                "amd64" => "x86_64".into(),
                "arm64" => "aarch64".into(),
                other => other.into(),
            },
            runtimes: runtimes
                .map(|(name, runtime)| (name, runtime.runtime_args.unwrap_or_default()))
                .collect(),
            storage: info.docker_root_dir.as_ref().map(PathBuf::from),
            default_registry: info.index_server_address.clone().unwrap_or_default(),
        };
        profile.unenforced = unenforced(&profile, &info);
        Ok(profile)
    }
}

fn unenforced(profile: &Profile, info: &SystemInfo) -> Vec<String> {
    // On cgroup v2 Podman reports the v1 controllers, and fails by itself when one is not
    // delegated.
    if profile.podman && profile.cgroup_v2 {
        return Vec::new();
    }
    let has_no_cgroups = profile.rootless && !profile.cgroup_v2;
    let mut limits = Vec::new();
    for (limit, is_supported) in [
        ("memory", info.memory_limit),
        ("cpu", info.cpu_cfs_quota),
        ("pids", info.pids_limit),
    ] {
        if has_no_cgroups || is_supported == Some(false) {
            limits.push(limit.to_owned());
        }
    }
    limits
}
