//! The commands that mend a host, for each package manager and init system.

use std::fmt;

use serde::Serialize;

use super::facts::{Facts, Init, Installer};

/// A command that changes the system. It shows as it could be typed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Step(pub(super) Vec<String>);

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote = |word: &String| match word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./=:,+@".contains(c))
        {
            true => word.clone(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        };
        f.write_str(&self.0.iter().map(quote).collect::<Vec<_>>().join(" "))
    }
}

fn step<'a>(words: impl IntoIterator<Item = &'a str>) -> Step {
    Step(words.into_iter().map(String::from).collect())
}

impl Facts {
    pub fn as_root<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> Step {
        step((self.uid != 0).then_some("sudo").into_iter().chain(words))
    }

    pub fn install(&self, packages: &[&str]) -> Vec<Step> {
        let lines: &[&str] = match self.installer {
            Some(Installer::Apt) => &[
                "apt-get update",
                "apt-get install -y --no-install-recommends",
            ],
            Some(Installer::Dnf) => &["dnf install -y"],
            Some(Installer::Pacman) => &["pacman -S --needed --noconfirm"],
            Some(Installer::Apk) => &["apk add"],
            Some(Installer::Zypper) => &["zypper --non-interactive install"],
            None => &[],
        };
        let mut steps: Vec<Step> = lines
            .iter()
            .map(|line| self.as_root(line.split(' ')))
            .collect();
        steps
            .iter_mut()
            .last()
            .into_iter()
            .for_each(|last| last.0.extend(packages.iter().map(|&name| name.into())));
        steps
    }

    /// Starts the engine that is installed, or installs Docker and starts that.
    pub fn get_engine(&self) -> Vec<Step> {
        if self.is_custom {
            return Vec::new();
        }
        if self.has_podman
            && (self.address.contains("podman") || (!self.has_dockerd && self.uid != 0))
        {
            return vec![match (self.init, self.uid) {
                (Init::Systemd, 0) => step("systemctl enable --now podman.socket".split(' ')),
                (Init::Systemd, _) => {
                    step("systemctl --user enable --now podman.socket".split(' '))
                }
                _ => step([
                    "sh",
                    "-c",
                    "setsid podman system service --time=0 >/dev/null 2>&1 </dev/null &",
                ]),
            }];
        }
        let packages: &[&str] = match self.installer {
            Some(Installer::Apt) if self.kernel_apparmor => &["docker.io", "iptables", "apparmor"],
            Some(Installer::Apt) => &["docker.io", "iptables"],
            Some(Installer::Dnf) => &["moby-engine"],
            Some(_) => &["docker"],
            None if self.has_dockerd => &[],
            None => return Vec::new(),
        };
        let start = match self.init {
            Init::Systemd => vec![self.as_root("systemctl enable --now docker".split(' '))],
            Init::OpenRc => ["rc-update add docker", "rc-service docker start"]
                .map(|line| self.as_root(line.split(' ')))
                .into(),
            Init::Other => {
                vec![self.as_root([
                    "sh",
                    "-c",
                    "setsid dockerd >>/var/log/dockerd.log 2>&1 </dev/null &",
                ])]
            }
        };
        if self.has_dockerd {
            start
        } else {
            [self.install(packages), start].concat()
        }
    }

    /// Sockets have to cross the mount, and the root's changes have to reach the engine for a
    /// checkpoint.
    pub fn register_runsc(&self, program: &str, more: &[&str]) -> Vec<Step> {
        let register = [
            &[
                program,
                "install",
                "--",
                "--host-uds=all",
                "--overlay2=none",
            ],
            more,
        ]
        .concat();
        let reload = match self.init {
            Init::Systemd => self.as_root(["systemctl", "reload", "docker"]),
            _ => self.as_root(["sh", "-c", "kill -HUP $(cat /var/run/docker.pid)"]),
        };
        vec![self.as_root(register), reload]
    }

    pub fn join_docker_group(&self) -> Vec<Step> {
        vec![match self.installer {
            Some(Installer::Apk) => self.as_root(["addgroup", &self.user, "docker"]),
            _ => self.as_root(["usermod", "-aG", "docker", &self.user]),
        }]
    }

    /// The range is derived from the uid, so that two users never get the same one.
    pub fn add_subordinate_ids(&self) -> Vec<Step> {
        let first = 1_000_000_000 + u64::from(self.uid % 40_000) * 65_536;
        let range = format!("{first}-{}", first + 65_535);
        vec![self.as_root([
            "usermod",
            "--add-subuids",
            &range,
            "--add-subgids",
            &range,
            &self.user,
        ])]
    }

    pub fn allow_user_namespaces(&self, sysctl: &str) -> Vec<Step> {
        let value = if sysctl.contains("max") { 16_384 } else { 1 };
        let script = format!(
            "echo {sysctl}={value} >/etc/sysctl.d/50-napbox.conf && sysctl -p \
             /etc/sysctl.d/50-napbox.conf"
        );
        vec![self.as_root(["sh", "-c", &script])]
    }

    pub fn delegate_controllers(&self) -> Vec<Step> {
        let folder = "/etc/systemd/system/user@.service.d";
        let script = format!(
            r#"mkdir -p {folder} && printf "[Service]\nDelegate=cpu memory pids\n" >{folder}/napbox.conf"#
        );
        vec![
            self.as_root(["sh", "-c", &script]),
            self.as_root(["systemctl", "daemon-reload"]),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_distribution_gets_its_own_commands() {
        let plan = |installer, init| {
            let facts = Facts {
                installer: Some(installer),
                init,
                uid: 1000,
                ..Facts::default()
            };
            facts
                .get_engine()
                .iter()
                .map(Step::to_string)
                .collect::<Vec<_>>()
                .join("; ")
        };
        let systemd = "sudo systemctl enable --now docker";
        assert_eq!(
            plan(Installer::Dnf, Init::Systemd),
            format!("sudo dnf install -y moby-engine; {systemd}")
        );
        assert_eq!(
            plan(Installer::Pacman, Init::Systemd),
            format!("sudo pacman -S --needed --noconfirm docker; {systemd}")
        );
        assert_eq!(
            plan(Installer::Zypper, Init::Systemd),
            format!("sudo zypper --non-interactive install docker; {systemd}")
        );
        assert_eq!(
            plan(Installer::Apk, Init::OpenRc),
            "sudo apk add docker; sudo rc-update add docker; sudo rc-service docker start"
        );
        assert!(plan(Installer::Apt, Init::Other).ends_with(
            "iptables; sudo sh -c 'setsid dockerd >>/var/log/dockerd.log 2>&1 </dev/null &'"
        ));
    }
}
