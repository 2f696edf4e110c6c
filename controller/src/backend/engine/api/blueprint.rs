//! A container to create, and the engine's words for it.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use bollard::models::{
    ContainerCreateBody, ContainerUpdateBody, DeviceMapping, HealthConfig, HostConfig,
    HostConfigLogConfig, Mount, MountType,
};
use napbox_protocol::settings::Ids;

use super::Profile;
use crate::error::{Error, Result};

/// A container to create. It has only the capabilities named.
///
/// Its program sets no-new-privileges by itself. The engine's option would also forbid the change
/// of AppArmor profile at the start, which Ubuntu's Docker snap and crun need.
#[derive(Debug, Default)]
pub(crate) struct Blueprint {
    pub name: String,
    pub hostname: Option<String>,
    pub image: String,
    pub entrypoint: Vec<String>,
    /// Root, if there is none.
    pub user: Option<Ids>,
    pub labels: HashMap<String, String>,
    pub capabilities: Vec<&'static str>,
    pub limits: Option<Limits>,
    pub shm: Option<u64>,
    pub network: NetworkMode,
    pub read_only: bool,
    pub binds: Vec<Bind>,
    /// Mount options by path.
    pub tmpfs: HashMap<String, String>,
    pub sysctls: HashMap<String, String>,
    /// Whether a rootless Podman maps the caller to the same uid inside.
    pub keep_id: bool,
    pub auto_remove: bool,
    pub oci_runtime: Option<String>,
    pub devices: Vec<String>,
    pub grace: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Limits {
    pub memory: u64,
    pub millicpus: u32,
    pub pids: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum NetworkMode {
    #[default]
    None,
    Bridge,
    Host,
}

#[derive(Debug, Clone)]
pub(crate) struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// Whether the source is napbox's own, and so may be relabelled for SELinux.
    pub ours: bool,
}

impl Bind {
    /// A folder or file of napbox's own.
    pub fn read_only(source: PathBuf, target: impl Into<PathBuf>) -> Self {
        Self {
            source,
            target: target.into(),
            writable: false,
            ours: true,
        }
    }

    pub fn writable(source: PathBuf, target: impl Into<PathBuf>) -> Self {
        Self {
            writable: true,
            ..Self::read_only(source, target)
        }
    }

    fn holds(&self, character: char) -> bool {
        [&self.source, &self.target]
            .iter()
            .any(|path| path.to_string_lossy().contains(character))
    }
}

/// The kernel's default period, in microseconds. A quota is used because Podman's API ignores
/// `NanoCpus`.
const CPU_PERIOD: i64 = 100_000;

impl Limits {
    pub(super) fn update(self) -> ContainerUpdateBody {
        let memory = i64::try_from(self.memory).ok();
        ContainerUpdateBody {
            memory,
            memory_swap: memory,
            cpu_period: Some(CPU_PERIOD),
            cpu_quota: Some(i64::from(self.millicpus) * CPU_PERIOD / 1000),
            pids_limit: Some(self.pids.into()),
            ..Default::default()
        }
    }
}

impl Bind {
    fn as_mount(&self) -> Mount {
        Mount {
            typ: Some(MountType::BIND),
            source: Some(self.source.display().to_string()),
            target: Some(self.target.display().to_string()),
            read_only: Some(!self.writable),
            ..Default::default()
        }
    }

    /// Its entry in `Binds`, if it cannot be one of `Mounts`, which refuse a missing source and do
    /// not create it.
    fn as_text(&self, profile: &Profile) -> Result<Option<String>> {
        let is_relabelled = profile.selinux && self.ours;
        let would_be_split = profile.podman && self.holds(',');
        if !is_relabelled && !would_be_split {
            return Ok(None);
        }
        let source = self.source.display();
        if self.holds(':') {
            let message = format!("this engine cannot mount {source}, for the colon in its path");
            return Err(Error::invalid(message).fix("rename it"));
        }
        let access = if self.writable { "rw" } else { "ro" };
        let label = if is_relabelled { ",z" } else { "" };
        Ok(Some(format!(
            "{source}:{}:{access}{label}",
            self.target.display()
        )))
    }
}

impl Blueprint {
    pub(super) fn into_body(self, profile: &Profile) -> Result<ContainerCreateBody> {
        let Ids { uid, gid } = self.user.unwrap_or(Ids { uid: 0, gid: 0 });
        Ok(ContainerCreateBody {
            host_config: Some(self.host_config(profile)?),
            image: Some(self.image),
            hostname: self.hostname,
            entrypoint: Some(self.entrypoint[..1].to_vec()),
            cmd: Some(self.entrypoint[1..].to_vec()),
            user: Some(format!("{uid}:{gid}")),
            working_dir: Some("/".into()),
            labels: Some(self.labels),
            // Docker then skips its network hook, which is over half of a start, and still gives a
            // private loopback.
            network_disabled: Some(self.network == NetworkMode::None && !profile.podman),
            // An image's health check would run inside and count as activity.
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            stop_signal: Some("SIGTERM".into()),
            stop_timeout: i64::try_from(self.grace.as_secs() + 2).ok(),
            ..Default::default()
        })
    }

    fn host_config(&self, profile: &Profile) -> Result<HostConfig> {
        let mut binds = Vec::new();
        let mut mounts = Vec::new();
        for bind in &self.binds {
            match bind.as_text(profile)? {
                Some(text) => binds.push(text),
                None => mounts.push(bind.as_mount()),
            }
        }
        let devices = self.devices.iter().map(|path| DeviceMapping {
            path_on_host: Some(path.clone()),
            path_in_container: Some(path.clone()),
            cgroup_permissions: Some("rw".into()),
        });
        let limits = self.limits.map(Limits::update).unwrap_or_default();
        Ok(HostConfig {
            memory: limits.memory,
            memory_swap: limits.memory_swap,
            cpu_period: limits.cpu_period,
            cpu_quota: limits.cpu_quota,
            pids_limit: limits.pids_limit,
            shm_size: self.shm.and_then(|bytes| i64::try_from(bytes).ok()),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(self.capabilities.iter().map(ToString::to_string).collect()),
            readonly_rootfs: Some(self.read_only),
            binds: Some(binds),
            mounts: Some(mounts),
            tmpfs: Some(self.tmpfs_on(profile)),
            sysctls: Some(self.sysctls.clone()),
            network_mode: match self.network {
                NetworkMode::None => Some("none".into()),
                NetworkMode::Bridge => None,
                NetworkMode::Host => Some("host".into()),
            },
            userns_mode: if self.keep_id {
                Some("keep-id".into())
            } else {
                profile.remaps_users.then(|| "host".into())
            },
            ipc_mode: Some("private".into()),
            init: Some(false),
            runtime: self.oci_runtime.clone(),
            devices: Some(devices.collect()),
            auto_remove: Some(self.auto_remove),
            log_config: Some(HostConfigLogConfig {
                typ: Some("json-file".into()),
                config: Some(HashMap::from([("max-size".into(), "1m".into())])),
            }),
            ..Default::default()
        })
    }

    fn tmpfs_on(&self, profile: &Profile) -> HashMap<String, String> {
        let mut tmpfs = self.tmpfs.clone();
        if !profile.podman || !self.read_only {
            return tmpfs;
        }
        // Podman 4.4 and later would add these as writable, and no spare could then be shown to be
        // clean.
        for path in ["/run", "/var/tmp"] {
            if !self.binds.iter().any(|bind| bind.target.starts_with(path)) {
                tmpfs.entry(path.into()).or_insert("ro".into());
            }
        }
        tmpfs
    }
}
