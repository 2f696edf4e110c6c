//! What a container's spec means to the engine, and to the watchdog.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use napbox_protocol::{
    control::{CONTROL, GATE, PROXY},
    settings::{self as control, DiskLimit, Filter, Spare},
};

use super::{
    EngineBackend,
    api::{Bind, Blueprint, NetworkMode},
    container::{Container, Role},
    kit::{KIT, TEMPORARY},
    labels::SPEC_LABEL,
};
use crate::{
    error::{Error, Result},
    spec::{HOME, Isolation, Network, Record, Spec, WORKSPACE, WORKSPACE_ALIAS},
};

/// The name under which engines know gVisor.
pub(crate) const RUNSC: &str = "runsc";

/// The watchdog drops CHOWN and SETPCAP as soon as it has started, and uses DAC_OVERRIDE only to
/// measure the disk.
pub(super) const WATCHDOG_CAPABILITIES: [&str; 6] = [
    "SETUID",
    "SETGID",
    "SETPCAP",
    "KILL",
    "CHOWN",
    "DAC_OVERRIDE",
];
const GUEST_REFUSALS: &str = "/.napbox/gate/refusals";
const PACKAGE_MANAGER_CAPABILITIES: [&str; 1] = ["FOWNER"];

/// A folder that is on tmpfs.
struct Scratch {
    path: &'static str,
    size: u64,
    mode: &'static str,
}

impl Container {
    fn is_mounted_at(&self, path: &str) -> bool {
        self.spec
            .mounts
            .iter()
            .any(|mount| mount.target == Path::new(path))
    }

    /// Together they take at most half of the memory, which their contents count against.
    fn scratch(&self) -> Vec<Scratch> {
        let memory = self.spec.memory.as_bytes();
        let mut folders = Vec::new();
        if self.role.is_in_memory() {
            if self.workspace().is_none() {
                folders.push(Scratch {
                    path: WORKSPACE,
                    size: memory / 4,
                    mode: "755",
                });
            }
            folders.push(Scratch {
                path: HOME,
                size: memory / 8,
                mode: "755",
            });
        }
        if self.spec.read_only && !self.is_mounted_at("/tmp") {
            folders.push(Scratch {
                path: "/tmp",
                size: memory / 8,
                mode: "1777",
            });
        }
        folders
    }

    fn tmpfs(&self) -> HashMap<String, String> {
        let mut options = HashMap::from([(
            GATE.into(),
            "rw,noexec,nosuid,nodev,mode=700,size=64k".into(),
        )]);
        for Scratch { path, size, mode } in self.scratch() {
            options.insert(
                path.into(),
                format!("rw,exec,nosuid,nodev,mode={mode},size={size}"),
            );
        }
        options
    }

    fn binds(&self) -> Vec<Bind> {
        let mut binds = self.kit_binds();
        binds.extend(self.writable_binds());
        // No mount point can be made inside a mount of the user's, and none of ours may land in
        // one.
        let mounts = &self.spec.mounts;
        binds.retain(|bind| {
            !mounts
                .iter()
                .any(|mount| bind.target.starts_with(&mount.target))
        });
        for mount in mounts {
            binds.push(Bind {
                source: mount.source.clone(),
                target: mount.target.clone(),
                writable: mount.writable,
                ours: false,
            });
        }
        binds
    }

    fn kit_binds(&self) -> Vec<Bind> {
        let kit = self.kit();
        let mut binds = vec![Bind::read_only(kit.clone(), KIT)];
        if self.is_microvm() && self.spec.network == Network::Filtered {
            binds.push(Bind::read_only(
                self.outer_control().join(PROXY),
                GUEST_REFUSALS,
            ));
        }
        if self.spec.network != Network::Open || self.is_microvm() {
            binds.push(Bind::read_only(kit.join("etc/hosts"), "/etc/hosts"));
        }
        // A package manager has to edit the image's own files.
        if self.role == Role::Builder {
            return binds;
        }
        binds.push(Bind::read_only(kit.join("etc/passwd"), "/etc/passwd"));
        binds.push(Bind::read_only(kit.join("etc/group"), "/etc/group"));
        binds.push(Bind::read_only(
            kit.join("hooks/profile.sh"),
            "/etc/profile.d/00-napbox.sh",
        ));
        if self.spec.mounts_node_modules() {
            binds.push(Bind::read_only(
                kit.join("packages/node_modules"),
                "/node_modules",
            ));
        }
        binds
    }

    fn writable_binds(&self) -> Vec<Bind> {
        let mut binds = vec![Bind::writable(self.control(), CONTROL)];
        if let Some(workspace) = self.workspace() {
            let bind = Bind {
                ours: self.spec.workspace.is_none(),
                ..Bind::writable(workspace, WORKSPACE)
            };
            if !self.instance.image.has_alias {
                binds.push(Bind {
                    target: WORKSPACE_ALIAS.into(),
                    ..bind.clone()
                });
            }
            binds.push(bind);
        }
        if let Some(home) = self.home() {
            binds.push(Bind::writable(home, HOME));
        }
        for temporary in TEMPORARY {
            let source = self.kit().join(temporary.part);
            if !self.spec.read_only && source.exists() {
                binds.push(Bind::writable(source, temporary.path));
            }
        }
        binds
    }

    fn disk_limit(&self) -> DiskLimit {
        let spec = &self.spec;
        let mut folders = vec![HOME, "/tmp", "/var/tmp"];
        if spec.workspace.is_none() {
            folders.push(WORKSPACE);
        }
        folders.retain(|folder| !self.is_mounted_at(folder));
        let mounts = spec.mounts.iter().map(|mount| mount.target.clone());
        DiskLimit {
            bytes: spec.disk.as_bytes(),
            folders: folders.into_iter().map(PathBuf::from).collect(),
            borrowed: spec.workspace.is_some().then(|| WORKSPACE.into()),
            exempt: mounts.chain([KIT.into()]).collect(),
            keep_free: 0,
            created: self.instance.created,
        }
    }

    fn filter(&self) -> Filter {
        let folder = if self.is_microvm() {
            PathBuf::from(GUEST_REFUSALS)
        } else {
            Path::new(CONTROL).join(PROXY)
        };
        Filter {
            refusals: folder.join(napbox_proxy::config::REFUSED),
        }
    }

    /// All that can change while the container lives. None of it enters the engine's configuration.
    pub fn watchdog_settings(&self) -> control::Settings {
        let Self {
            spec,
            instance,
            role,
            ..
        } = self;
        control::Settings {
            generation: instance.generation.clone(),
            idle: spec.idle.duration(),
            expires: instance.expires,
            grace: spec.grace.0,
            self_stop: spec.self_stop,
            user: match role {
                Role::Builder => control::User {
                    capable: true,
                    ..Default::default()
                },
                _ => instance.owner.ids().into(),
            },
            marks_commands: spec.isolation == Isolation::Gvisor,
            main: Vec::new(),
            residents: Vec::new(),
            pinned: Vec::new(),
            env: self.environment().into_iter().collect(),
            scratch: self
                .scratch()
                .into_iter()
                .map(|scratch| scratch.path.into())
                .collect(),
            filter: (spec.network == Network::Filtered).then(|| self.filter()),
            disk: role.has_files_on_host().then(|| self.disk_limit()),
            spare: match role {
                Role::Named => None,
                Role::Spare => Some(Spare::Reusable),
                _ => Some(Spare::SingleUse),
            },
        }
    }

    fn entrypoint(&self) -> Vec<String> {
        // This deadline holds until the settings arrive.
        let idle = self
            .spec
            .idle
            .duration()
            .map_or(60, |idle| idle.as_secs().clamp(15, 60));
        vec![
            format!("{KIT}/watchdog"),
            "sandbox".into(),
            self.instance.generation.clone(),
            format!("--idle={idle}s"),
        ]
    }

    /// The record as it is at the start, without the variables, for whoever looks at the container.
    fn spec_label(&self) -> Result<String> {
        let spec = Spec {
            env: BTreeMap::new(),
            ..self.spec.clone()
        };
        let record = Record::new(spec, Some(self.instance.clone()));
        serde_json::to_string(&record).map_err(|error| Error::invalid(error.to_string()))
    }
}

impl EngineBackend {
    pub(super) async fn blueprint(&self, container: &Container) -> Result<Blueprint> {
        let Container {
            spec,
            instance,
            role,
            name,
            ..
        } = container;
        let mut labels = self.labels(name, *role);
        labels.insert(SPEC_LABEL.into(), container.spec_label()?);
        let mut capabilities = Vec::from(WATCHDOG_CAPABILITIES);
        if *role == Role::Builder {
            capabilities.extend(PACKAGE_MANAGER_CAPABILITIES);
        }
        let mut sysctls = HashMap::new();
        if *role == Role::Spare && !container.is_microvm() {
            // A socket in TIME_WAIT would outlive the run that made it.
            sysctls.insert("net.ipv4.tcp_max_tw_buckets".into(), "0".into());
        }
        Ok(Blueprint {
            name: self.container_name(name, &instance.generation),
            // Podman would keep it in the image that is made from a builder.
            hostname: (*role != Role::Builder).then(|| container.hostname()),
            image: instance.image.id.clone(),
            entrypoint: container.entrypoint(),
            user: None,
            labels,
            capabilities,
            limits: self.limits(spec).await?,
            shm: Some(spec.shm.as_bytes()),
            network: if spec.network == Network::Open {
                NetworkMode::Bridge
            } else {
                NetworkMode::None
            },
            read_only: spec.read_only,
            binds: container.binds(),
            tmpfs: container.tmpfs(),
            sysctls,
            keep_id: instance.owner.keep_id,
            devices: Vec::new(),
            auto_remove: *role != Role::Named,
            oci_runtime: match spec.isolation {
                Isolation::Gvisor => Some(RUNSC.into()),
                _ => spec.oci_runtime.clone(),
            },
            grace: spec.grace.0,
        })
    }
}
