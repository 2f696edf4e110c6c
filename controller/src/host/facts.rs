//! What can be read off the host. Judging it is [`super::doctor`]'s job, which is thus testable for any host.

use std::{
    env, fs,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use crate::{backend::engine::api::Profile, error::Result, fleet::Fleet, settings::variable, spec::keywords};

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

impl Facts {
    pub async fn gather(fleet: &Fleet) -> (Self, Result<Profile>) {
        let uid = rustix::process::geteuid().as_raw();
        let rows = |path: &str| -> Vec<Vec<String>> {
            read(path).lines().map(|line| line.split(':').map(String::from).collect()).collect()
        };
        let account = rows("/etc/passwd").into_iter().find(|row| row.get(2) == Some(&uid.to_string()));
        let user = account.map(|row| row[0].clone()).or_else(|| variable("USER")).unwrap_or(uid.to_string());
        let subordinate = |path| {
            let own = rows(path).into_iter().filter(|row| row[0] == user || row[0] == uid.to_string());
            own.filter_map(|row| row.get(2)?.parse::<u64>().ok()).sum()
        };
        let blockers = ["user.max_user_namespaces", "kernel.unprivileged_userns_clone"];
        let (address, socket) = (fleet.backend.engine.address(), fleet.backend.engine.socket());
        let connection = socket.map(UnixStream::connect);
        let usual = ["/run/docker.sock", "/podman/podman.sock"].iter().any(|end| address.ends_with(end));
        let services =
            format!("/sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service/cgroup.controllers");
        let facts = Self {
            uid,
            installer: Installer::ALL.iter().copied().find(|installer| has_program(installer.as_str())),
            init: match ["/run/systemd/system", "/run/openrc"].map(|path| Path::new(path).exists()) {
                [true, _] => Init::Systemd,
                [_, true] => Init::OpenRc,
                _ => Init::Other,
            },
            address,
            is_custom: !usual,
            socket_accepts: matches!(connection, Some(Ok(_))),
            socket_denied: matches!(connection, Some(Err(error)) if error.kind() == std::io::ErrorKind::PermissionDenied),
            has_dockerd: has_program("dockerd"),
            has_podman: has_program("podman"),
            kernel_apparmor: read("/sys/module/apparmor/parameters/enabled") == "Y",
            selinux_enforcing: read("/sys/fs/selinux/enforce") == "1",
            subordinate_ids: ["/etc/subuid", "/etc/subgid"].map(subordinate),
            userns_blocker: blockers
                .into_iter()
                .find(|name| read(format!("/proc/sys/{}", name.replace('.', "/"))) == "0"),
            lingers: Path::new("/var/lib/systemd/linger").join(&user).exists(),
            delegated: fs::read_to_string(services).ok(),
            user,
        };
        (facts, fleet.backend.engine.probe().await)
    }
}
