//! What can be read off the host. Judging it is [`super::doctor`]'s job, which is thus testable for
//! any host.

use std::{
    env, fs,
    io::ErrorKind,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use crate::{backend::engine::api::Engine, settings::variable, spec::keywords};

keywords! {
    /// A distribution's package manager, by the name of its program.
    Installer {
        /// Debian and Ubuntu.
        Apt = "apt-get",
        /// Fedora and its relatives.
        Dnf = "dnf",
        /// Arch.
        Pacman = "pacman",
        /// Alpine.
        Apk = "apk",
        /// SUSE.
        Zypper = "zypper",
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Init {
    Systemd,
    OpenRc,
    #[default]
    Other,
}

#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub user: String,
    pub uid: u32,
    pub installer: Option<Installer>,
    pub init: Init,
    pub address: String,
    /// Whether the address was named by the user, and is no engine that setup could start.
    pub is_custom: bool,
    pub socket_denied: bool,
    pub socket_accepts: bool,
    pub has_dockerd: bool,
    pub has_podman: bool,
    pub kernel_apparmor: bool,
    pub selinux_enforcing: bool,
    /// How many subordinate uids and gids the user has.
    pub subordinate_ids: [u64; 2],
    /// The sysctl that forbids user namespaces, if one does.
    pub userns_blocker: Option<&'static str>,
    pub lingers: bool,
    /// The cgroup v2 controllers that systemd has delegated to the user, where it manages them.
    pub delegated: Option<String>,
}

pub fn has_program(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .any(|folder| folder.join(name).is_file())
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The lines of a file like /etc/passwd, each as its fields.
fn rows(path: &str) -> Vec<Vec<String>> {
    read(path)
        .lines()
        .map(|line| line.split(':').map(String::from).collect())
        .collect()
}

fn user_name(uid: u32) -> String {
    let uid = uid.to_string();
    match rows("/etc/passwd")
        .into_iter()
        .find(|row| row.get(2) == Some(&uid))
    {
        Some(account) => account[0].clone(),
        None => variable("USER").unwrap_or(uid),
    }
}

fn count_subordinate(path: &str, user: &str, uid: u32) -> u64 {
    let own = rows(path)
        .into_iter()
        .filter(|row| row[0] == user || row[0] == uid.to_string());
    own.filter_map(|row| row.get(2)?.parse::<u64>().ok()).sum()
}

fn init_system() -> Init {
    if Path::new("/run/systemd/system").exists() {
        Init::Systemd
    } else if Path::new("/run/openrc").exists() {
        Init::OpenRc
    } else {
        Init::Other
    }
}

fn userns_blocker() -> Option<&'static str> {
    let is_off = |sysctl: &&str| read(format!("/proc/sys/{}", sysctl.replace('.', "/"))) == "0";
    [
        "user.max_user_namespaces",
        "kernel.unprivileged_userns_clone",
    ]
    .into_iter()
    .find(is_off)
}

impl Facts {
    pub fn gather(engine: &Engine) -> Self {
        let uid = rustix::process::geteuid().as_raw();
        let user = user_name(uid);
        let address = engine.address();
        let connection = engine.socket().map(UnixStream::connect);
        let is_usual = ["/run/docker.sock", "/podman/podman.sock"]
            .iter()
            .any(|end| address.ends_with(end));
        let controllers = format!(
            "/sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service/cgroup.controllers"
        );
        Self {
            uid,
            installer: Installer::ALL
                .iter()
                .copied()
                .find(|installer| has_program(installer.as_str())),
            init: init_system(),
            address,
            is_custom: !is_usual,
            socket_accepts: matches!(connection, Some(Ok(_))),
            socket_denied: matches!(connection, Some(Err(error)) if error.kind() == ErrorKind::PermissionDenied),
            has_dockerd: has_program("dockerd"),
            has_podman: has_program("podman"),
            kernel_apparmor: read("/sys/module/apparmor/parameters/enabled") == "Y",
            selinux_enforcing: read("/sys/fs/selinux/enforce") == "1",
            subordinate_ids: ["/etc/subuid", "/etc/subgid"]
                .map(|path| count_subordinate(path, &user, uid)),
            userns_blocker: userns_blocker(),
            lingers: Path::new("/var/lib/systemd/linger").join(&user).exists(),
            delegated: fs::read_to_string(controllers).ok(),
            user,
        }
    }
}
