//! What a cell's spec means to the engine, and to the watchdog.

use std::{
    collections::{BTreeMap, HashMap},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use napbox_watchdog::control::{self, CONTROL, DiskLimit, GATE, PROXY, PROXY_PORT, Spare, WATCHDOG_ID};

use super::{
    Fleet, NAME_LABEL, ROLE_LABEL, SCOPE_LABEL, SPEC_LABEL,
    cell::{Cell, Role},
    isolation::RUNSC,
    kit::{BAKED, CA_BUNDLE, KIT},
    random_id,
    record::Record,
};
use crate::{
    engine::{Bind, Blueprint, Limits, NetworkMode},
    error::{Doing, Error, Result},
    spec::{HOME, Isolation, Network, Size, Spec, WORKSPACE, WORKSPACE_ALIAS},
};

/// The watchdog drops CHOWN and SETPCAP as soon as it has started.
pub(super) const WATCHDOG_CAPABILITIES: [&str; 5] = ["SETUID", "SETGID", "SETPCAP", "KILL", "CHOWN"];
const PACKAGE_MANAGER_CAPABILITIES: [&str; 2] = ["DAC_OVERRIDE", "FOWNER"];
/// Runtimes size their pools by the host's cores unless one of these tells them the sandbox's share.
const THREAD_COUNTS: [&str; 9] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VIPS_CONCURRENCY",
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "CARGO_BUILD_JOBS",
];
const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "DENO_CERT",
];

fn ours(source: PathBuf, target: impl Into<PathBuf>, writable: bool) -> Bind {
    Bind { source, target: target.into(), writable, ours: true }
}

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
        let mut binds = vec![ours(kit.clone(), KIT, false), ours(self.control(), CONTROL, true)];
        // A package manager has to edit the image's own list of users.
        let users: &[&str] = if self.role == Role::Builder { &[] } else { &["etc/passwd", "etc/group"] };
        let hosts = (spec.network != Network::Open || self.is_microvm()).then_some(&"etc/hosts");
        binds.extend(
            users.iter().chain(hosts).map(|file| ours(kit.join(file), Path::new("/").join(file), false)),
        );
        if let Some(workspace) = self.workspace() {
            let alias = (!self.container.image.has_alias).then_some(WORKSPACE_ALIAS);
            let bind =
                |target| Bind { ours: spec.workspace.is_none(), ..ours(workspace.clone(), target, true) };
            binds.extend([WORKSPACE].into_iter().chain(alias).map(bind));
        }
        binds.extend(self.home().map(|home| ours(home, HOME, true)));
        binds.extend(
            Some(ours(kit.join("tmp"), "/tmp", true)).filter(|tmp| !spec.read_only && tmp.source.exists()),
        );
        if spec.mounts_node_modules() && self.role != Role::Builder {
            binds.push(ours(kit.join("packages/node_modules"), "/node_modules", false));
        }
        binds.retain(|bind| spec.mounts.iter().all(|mount| mount.target != bind.target));
        let users_own = spec
            .mounts
            .iter()
            .map(|it| Bind { ours: false, ..ours(it.source.clone(), &it.target, it.writable) });
        binds.into_iter().chain(users_own).collect()
    }

    pub fn environment(&self) -> BTreeMap<String, String> {
        let inherited = &self.container.image.env;
        let extend = |name: &str, paths: String| match inherited.get(name) {
            Some(theirs) => (name.to_owned(), format!("{paths}:{theirs}")),
            None => (name.to_owned(), paths),
        };
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        let user = if self.container.owner.uid == 0 { "root" } else { "sandbox" };
        let packages = format!("{KIT}/packages");
        let mut env = BTreeMap::from([
            extend(
                "PATH",
                format!(
                    "{KIT}/bin:{HOME}/.local/bin:{packages}/python/bin:{packages}/node_modules/.bin:{BAKED}/python/bin:{BAKED}/node_modules/.bin"
                ),
            ),
            extend("PYTHONPATH", format!("{packages}/python:{BAKED}/python")),
            extend("NODE_PATH", format!("{HOME}/.local/lib/node_modules")),
            pair("HOME", if self.role == Role::Builder { "/root" } else { HOME }),
            pair("USER", user),
            pair("LANG", inherited.get("LANG").map_or("C.UTF-8", String::as_str)),
            pair("PYTHONUNBUFFERED", "1"),
            pair("PIP_BREAK_SYSTEM_PACKAGES", "1"),
            pair("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            pair("NPM_CONFIG_PREFIX", &format!("{HOME}/.local")),
            pair("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
        ]);
        let threads = self.spec.cpus.millis().div_ceil(1000).to_string();
        env.extend(
            THREAD_COUNTS
                .iter()
                .filter(|name| !inherited.contains_key(**name))
                .map(|name| pair(name, &threads)),
        );
        if self.kit().join(CA_BUNDLE).exists() {
            let unset = CA_VARIABLES.iter().filter(|name| !inherited.contains_key(**name));
            env.extend(unset.map(|name| pair(name, &format!("{KIT}/{CA_BUNDLE}"))));
        }
        if self.spec.network == Network::Filtered {
            let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
            for (name, value) in
                [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
            {
                env.extend([pair(name, value), pair(&name.to_uppercase(), value)]);
            }
            env.extend([pair("NODE_USE_ENV_PROXY", "1")]);
        }
        // An imported image has lost its own variables, and a microVM never gets them from the engine.
        inherited.clone().into_iter().chain(env).chain(self.spec.env.clone()).collect()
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
        };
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
            env: self.environment().into_iter().collect(),
            scratch: self.scratch().into_iter().map(|(path, _)| path.into()).collect(),
            filtered: spec.network == Network::Filtered,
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
    /// `None` where the host would ignore them, so that the engine does not report them as in force.
    pub(super) async fn limits(&self, spec: &Spec) -> Result<Option<Limits>> {
        let limits =
            Limits { memory: spec.memory.as_bytes(), millicpus: spec.cpus.millis(), pids: spec.pids };
        Ok(self.engine().traits().await?.unenforced.is_empty().then_some(limits))
    }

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
            hostname: Some(cell.hostname()),
            image: container.image.id.clone(),
            entrypoint: vec![format!("{KIT}/watchdog"), "sandbox".into(), container.generation.clone()],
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

    /// The proxy shares the host's network, which takes no address and no set-up; it listens on no port there.
    pub(super) async fn proxy_blueprint(&self, cell: &Cell, image: String) -> Result<Blueprint> {
        // It joins the group of its folder, which a rootless engine shows as root's.
        let folder = cell.container_control().join(PROXY);
        let on_host = folder.metadata().doing("use", &folder)?.gid();
        let group = if self.engine().traits().await?.rootless { 0 } else { on_host };
        let mut binds = vec![ours(cell.kit(), KIT, false), ours(folder, "/proxy", true)];
        binds.extend(
            self.settings().dns.map(|_| ours(cell.kit().join("etc/resolv.conf"), "/etc/resolv.conf", false)),
        );
        Ok(Blueprint {
            name: self.container_name(&cell.name, &format!("proxy-{}", &random_id()[..6])),
            image,
            entrypoint: vec![format!("{KIT}/proxy")],
            user: (WATCHDOG_ID, group),
            labels: self.labels(&cell.name, Role::Proxy),

            limits: self.limits(&Spec { memory: Size::mib(256), pids: 2048, ..cell.spec.clone() }).await?,
            network: NetworkMode::Host,
            read_only: true,
            binds,
            auto_remove: true,
            ..Blueprint::default()
        })
    }
}
