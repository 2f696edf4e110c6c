//! What a cell's spec means to the engine, and to the watchdog.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use napbox_protocol::{
    control::{CONTROL, GATE, PROXY},
    settings::{self as control, DiskLimit, Filter, Spare},
};

use super::{
    Fleet, NAME_LABEL, ROLE_LABEL, SCOPE_LABEL, SPEC_LABEL,
    cell::{Cell, Role},
    isolation::RUNSC,
    kit::{KIT, TEMPORARY},
    record::Record,
};
use crate::{
    engine::{Bind, Blueprint, NetworkMode},
    error::{Error, Result},
    spec::{HOME, Isolation, Network, Spec, WORKSPACE, WORKSPACE_ALIAS},
};

/// The watchdog drops CHOWN and SETPCAP as soon as it has started, and uses DAC_OVERRIDE only to measure the disk.
pub(super) const WATCHDOG_CAPABILITIES: [&str; 6] =
    ["SETUID", "SETGID", "SETPCAP", "KILL", "CHOWN", "DAC_OVERRIDE"];
const GUEST_REFUSALS: &str = "/.napbox/gate/refusals";
const PACKAGE_MANAGER_CAPABILITIES: [&str; 1] = ["FOWNER"];

impl Cell {
    pub fn hostname(&self) -> String {
        let name = if self.role == Role::Named { &self.name } else { "napbox" };
        name.chars().take(63).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect()
    }

    /// The folders that are on tmpfs, with their sizes. Together they take at most half of the memory, which
    /// their contents count against.
    fn scratch(&self) -> Vec<(&'static str, u64)> {
        let memory = self.spec.memory.as_bytes();
        let is_taken = |path: &str| self.spec.mounts.iter().any(|mount| mount.target == Path::new(path));
        let folders = [
            (WORKSPACE, memory / 4, self.role.is_in_memory() && self.workspace().is_none()),
            (HOME, memory / 8, self.role.is_in_memory()),
            ("/tmp", memory / 8, self.spec.read_only && !is_taken("/tmp")),
        ];
        folders.into_iter().filter(|(.., wanted)| *wanted).map(|(path, size, _)| (path, size)).collect()
    }

    fn binds(&self) -> Vec<Bind> {
        let (kit, spec) = (self.kit(), &self.spec);
        let mut binds = vec![Bind::ours(kit.clone(), KIT, false), Bind::ours(self.control(), CONTROL, true)];
        if self.is_microvm() && spec.network == Network::Filtered {
            binds.push(Bind::ours(self.container_control().join(PROXY), GUEST_REFUSALS, false));
        }
        // A package manager has to edit the image's own list of users.
        let users: &[&str] = if self.role == Role::Builder { &[] } else { &["etc/passwd", "etc/group"] };
        let hosts = (spec.network != Network::Open || self.is_microvm()).then_some(&"etc/hosts");
        binds.extend(
            users
                .iter()
                .chain(hosts)
                .map(|file| Bind::ours(kit.join(file), Path::new("/").join(file), false)),
        );
        if let Some(workspace) = self.workspace() {
            let alias = (!self.container.image.has_alias).then_some(WORKSPACE_ALIAS);
            let bind = |target| Bind {
                ours: spec.workspace.is_none(),
                ..Bind::ours(workspace.clone(), target, true)
            };
            binds.extend([WORKSPACE].into_iter().chain(alias).map(bind));
        }
        binds.extend(self.home().map(|home| Bind::ours(home, HOME, true)));
        let temporary = TEMPORARY.map(|it| Bind::ours(kit.join(it.part), it.path, true));
        binds.extend(temporary.into_iter().filter(|bind| !spec.read_only && bind.source.exists()));
        if self.role != Role::Builder {
            binds.push(Bind::ours(kit.join("hooks/profile.sh"), "/etc/profile.d/00-napbox.sh", false));
        }
        if spec.mounts_node_modules() && self.role != Role::Builder {
            binds.push(Bind::ours(kit.join("packages/node_modules"), "/node_modules", false));
        }
        // No mount point can be made inside a mount of the user's, and none of ours may land in one.
        let is_covered = |bind: &Bind| spec.mounts.iter().any(|mount| bind.target.starts_with(&mount.target));
        binds.retain(|bind| !is_covered(bind));
        let users_own = spec
            .mounts
            .iter()
            .map(|it| Bind { ours: false, ..Bind::ours(it.source.clone(), &it.target, it.writable) });
        binds.into_iter().chain(users_own).collect()
    }

    /// All that can change while the container lives. None of it enters the engine's configuration.
    pub fn watchdog_settings(&self) -> control::Settings {
        let Self { spec, container, role, .. } = self;
        let own_workspace = spec.workspace.is_none().then_some(WORKSPACE);
        let folders = [HOME, "/tmp", "/var/tmp"].into_iter().chain(own_workspace).map(PathBuf::from);
        let disk = DiskLimit {
            bytes: spec.disk.as_bytes(),
            folders: folders
                .filter(|folder| spec.mounts.iter().all(|mount| mount.target != *folder))
                .collect(),
            borrowed: spec.workspace.as_ref().map(|_| WORKSPACE.into()),
            exempt: spec.mounts.iter().map(|mount| mount.target.clone()).chain([KIT.into()]).collect(),
            keep_free: 0,
            created: container.created,
        };
        let refusals =
            if self.is_microvm() { PathBuf::from(GUEST_REFUSALS) } else { Path::new(CONTROL).join(PROXY) };
        let refusals = refusals.join(napbox_proxy::config::REFUSED);
        control::Settings {
            generation: container.generation.clone(),
            idle: spec.idle.duration(),
            expires: container.expires,
            grace: spec.grace.0,
            self_stop: spec.self_stop,
            user: match role {
                Role::Builder => control::User { capable: true, ..Default::default() },
                _ => {
                    control::User { uid: container.owner.uid, gid: container.owner.gid, ..Default::default() }
                }
            },
            marks_commands: spec.isolation == Isolation::Gvisor,
            main: Vec::new(),
            residents: Vec::new(),
            pinned: Vec::new(),
            env: self.environment().into_iter().collect(),
            scratch: self.scratch().into_iter().map(|(path, _)| path.into()).collect(),
            filter: (spec.network == Network::Filtered).then_some(Filter { refusals }),
            disk: matches!(role, Role::Named | Role::Installer).then_some(disk),
            spare: match role {
                Role::Named => None,
                Role::Spare => Some(Spare::Reusable),
                _ => Some(Spare::SingleUse),
            },
        }
    }
}

impl Fleet {
    pub(super) fn labels(&self, name: &str, role: Role) -> HashMap<String, String> {
        let labels = [(SCOPE_LABEL, self.home().scope()), (NAME_LABEL, name), (ROLE_LABEL, role.as_str())];
        labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }

    pub(super) async fn blueprint(&self, cell: &Cell) -> Result<Blueprint> {
        let Cell { spec, container, role, name, .. } = cell;
        let mut labels = self.labels(name, *role);
        let at_creation = Record::new(Spec { env: BTreeMap::new(), ..spec.clone() }, Some(container.clone()));
        labels.insert(
            SPEC_LABEL.into(),
            serde_json::to_string(&at_creation).map_err(|it| Error::invalid(it.to_string()))?,
        );
        let scratch = cell.scratch().into_iter().map(|(path, size)| {
            let mode = if path == "/tmp" { "1777" } else { "755" };
            (path.into(), format!("rw,exec,nosuid,nodev,mode={mode},size={size}"))
        });
        let extra: &[&str] = if *role == Role::Builder { &PACKAGE_MANAGER_CAPABILITIES } else { &[] };
        // A socket in TIME_WAIT would outlive the run that made it.
        let no_time_wait = (*role == Role::Spare && !cell.is_microvm())
            .then(|| ("net.ipv4.tcp_max_tw_buckets".into(), "0".into()));
        Ok(Blueprint {
            name: self.container_name(name, &container.generation),
            // Podman would keep it in the image that is made from a builder.
            hostname: (*role != Role::Builder).then(|| cell.hostname()),
            image: container.image.id.clone(),
            entrypoint: vec![
                format!("{KIT}/watchdog"),
                "sandbox".into(),
                container.generation.clone(),
                format!("--idle={}s", spec.idle.duration().map_or(60, |idle| idle.as_secs().clamp(15, 60))),
            ],
            user: (0, 0),
            labels,
            capabilities: [&WATCHDOG_CAPABILITIES[..], extra].concat(),
            limits: self.limits(spec).await?,
            shm: Some(spec.shm.as_bytes()),
            network: if spec.network == Network::Open { NetworkMode::Bridge } else { NetworkMode::None },
            read_only: spec.read_only,
            binds: cell.binds(),
            tmpfs: scratch
                .chain([(GATE.into(), "rw,noexec,nosuid,nodev,mode=700,size=64k".into())])
                .collect(),
            sysctls: no_time_wait.into_iter().collect(),
            keep_id: container.owner.keep_id,
            devices: Vec::new(),
            auto_remove: *role != Role::Named,
            oci_runtime: if spec.isolation == Isolation::Gvisor {
                Some(RUNSC.into())
            } else {
                spec.oci_runtime.clone()
            },
            grace: spec.grace.0,
        })
    }
}
