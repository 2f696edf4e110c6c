//! A container together with its folders on the host. Named sandboxes, spares and builders are all
//! such.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::host_network::{self, Indexes};
use crate::spec::{Instance, Isolation, Spec, keywords};

pub(super) const KIT_PREFIX: &str = "kit-";
/// Beside a microVM's control folder: that of the container around it, and that of the socket to
/// the guest.
pub(super) const VM_CONTROL: &str = "vm/control";
pub(super) const VM_LINK: &str = "vm/link";

keywords! {
    /// What a container is for.
    Role {
        /// A sandbox of the user's.
        Named = "sandbox",
        /// A warm sandbox for one-off runs, with its files on tmpfs.
        Spare = "spare",
        /// The same, for one run only.
        SingleUse = "single-use",
        /// Fetches pip or npm packages into its workspace.
        Installer = "installer",
        /// Runs a system package manager as root, to be committed as an image.
        Builder = "builder",
        /// The proxy of a filtered network.
        Proxy = "proxy",
    }
}

impl Role {
    pub fn is_in_memory(self) -> bool {
        matches!(self, Self::Spare | Self::SingleUse)
    }

    pub fn has_files_on_host(self) -> bool {
        matches!(self, Self::Named | Self::Installer)
    }
}

/// A sandbox's folder in the state folder. It outlasts its containers.
#[derive(Debug, Clone)]
pub(crate) struct Folder(pub(super) PathBuf);

impl Deref for Folder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Folder {
    pub fn control(&self) -> PathBuf {
        self.join("control")
    }

    pub fn workspace(&self) -> PathBuf {
        self.join("workspace")
    }

    pub fn home(&self) -> PathBuf {
        self.join("home")
    }

    /// The read-only folder that holds the watchdog and all else of ours that a container needs.
    pub fn kit(&self, instance: &Instance) -> PathBuf {
        self.join(format!("{KIT_PREFIX}{}", instance.generation))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Container {
    pub role: Role,
    pub name: String,
    pub folder: Folder,
    pub spec: Spec,
    pub instance: Instance,
    /// For one that runs a package manager: the mirrors and logins that its proxy gets.
    pub indexes: Option<Arc<Indexes>>,
}

impl Container {
    pub fn id(&self) -> &str {
        &self.instance.id
    }

    pub fn is_microvm(&self) -> bool {
        self.spec.isolation == Isolation::Microvm
    }

    pub fn hostname(&self) -> String {
        let name = if self.role == Role::Named {
            &self.name
        } else {
            "napbox"
        };
        let plain = |letter: char| {
            if letter.is_ascii_alphanumeric() {
                letter
            } else {
                '-'
            }
        };
        name.chars().take(63).map(plain).collect()
    }

    /// The control folder of the sandbox's watchdog.
    pub fn control(&self) -> PathBuf {
        self.folder.control()
    }

    /// That of the container's PID 1, which around a microVM is another watchdog.
    pub fn outer_control(&self) -> PathBuf {
        if self.is_microvm() {
            self.folder.join(VM_CONTROL)
        } else {
            self.control()
        }
    }

    pub fn kit(&self) -> PathBuf {
        self.folder.kit(&self.instance)
    }

    /// The workspace on the host, unless it is in memory.
    pub fn workspace(&self) -> Option<PathBuf> {
        let own = self
            .role
            .has_files_on_host()
            .then(|| self.folder.workspace());
        self.spec.workspace.clone().or(own)
    }

    pub fn home(&self) -> Option<PathBuf> {
        self.role.has_files_on_host().then(|| self.folder.home())
    }

    /// The certificates that the host trusts, and that its package manager does.
    pub fn ca_bundle(&self) -> Option<String> {
        host_network::ca_bundle(
            self.indexes
                .as_ref()
                .map_or("", |indexes| &indexes.certificates),
        )
    }
}
