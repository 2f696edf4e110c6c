//! A container together with its folders on the host. Named sandboxes, spares and builders are all cells.

use std::{path::PathBuf, time::Duration};

use napbox_watchdog::{
    control::{PROXY, wall_clock},
    journal,
    protocol::VERSION,
};
use serde::{Deserialize, Serialize};

use super::{Fleet, home::make_folder, images::Image, owner::Owner, random_id};
use crate::{
    error::{Doing, Error, ErrorKind, Result, blocking},
    sandbox::{Copier, Link, open_folder},
    spec::{Network, Spec, keywords},
};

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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Container {
    pub id: String,
    /// Tells this container from the sandbox's earlier and later ones.
    pub generation: String,
    /// The version of its watchdog's protocol.
    pub protocol: u16,
    pub image: Image,
    pub owner: Owner,
    /// Whether the host enforces its memory, CPU and pids limits.
    pub limited: bool,
    /// Since the Unix epoch.
    pub created: Duration,
    pub expires: Option<Duration>,
}

impl Container {
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|end| end <= wall_clock())
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Cell {
    pub role: Role,
    pub name: String,
    pub folder: PathBuf,
    pub spec: Spec,
    pub container: Container,
}

pub(super) const KIT_PREFIX: &str = "kit-";

impl Cell {
    pub fn control(&self) -> PathBuf {
        self.folder.join("control")
    }

    /// The read-only folder that holds the watchdog and all else of ours that the container needs.
    pub fn kit(&self) -> PathBuf {
        self.folder.join(format!("{KIT_PREFIX}{}", self.container.generation))
    }

    /// The workspace on the host, unless it is in memory.
    pub fn workspace(&self) -> Option<PathBuf> {
        let own = matches!(self.role, Role::Named | Role::Installer).then(|| self.folder.join("workspace"));
        self.spec.workspace.clone().or(own)
    }

    pub fn home(&self) -> Option<PathBuf> {
        matches!(self.role, Role::Named | Role::Installer).then(|| self.folder.join("home"))
    }

    /// The watchdog joins the control folder's group, and the setgid bit keeps what it makes there in ours.
    fn make_folders(&self) -> Result<()> {
        for shared in [self.control(), self.control().join(journal::FOLDER)]
            .iter()
            .filter(|it| it.symlink_metadata().is_err())
        {
            make_folder(shared, 0o2770)?;
        }
        if self.is_microvm() {
            self.make_vm_folders()?;
        }
        if self.spec.network == Network::Filtered {
            make_folder(&self.container_control().join(PROXY), 0o2770)?;
        }
        let own_workspace = self.workspace().filter(|_| self.spec.workspace.is_none());
        own_workspace
            .iter()
            .chain(&self.home())
            .filter(|it| !it.exists())
            .try_for_each(|it| make_folder(it, 0o755))
    }

    /// Hands workspace and home to the commands' user, if they are not its yet.
    pub fn hand_over_files(&self) -> Result<()> {
        use cap_std::fs::MetadataExt;
        let Some(owner) = self.container.owner.on_host() else { return Ok(()) };
        let folder = open_folder(&self.folder)?;
        for name in ["workspace", "home"] {
            if folder.metadata(name).is_ok_and(|metadata| (metadata.uid(), metadata.gid()) != owner) {
                let copier = Copier { owner: Some(owner), ..Copier::default() };
                copier.give_tree(&folder, name.as_ref(), 0).doing("hand over", &self.folder.join(name))?;
            }
        }
        Ok(())
    }
}

impl Fleet {
    pub(super) fn link(&self, cell: &Cell) -> Link {
        Link::new(&self.shared.wires, cell.control(), &cell.container.id)
    }

    pub(super) fn container_name(&self, name: &str, generation: &str) -> String {
        format!("napbox-{}-{name}-{generation}", &self.home().scope()[..6])
    }

    /// Checks what can be known before any image is fetched or anything is made.
    pub(super) async fn admit(&self, spec: &Spec) -> Result<Owner> {
        self.check_level(spec).await?;
        let traits = self.engine().traits().await?;
        if !traits.unenforced.is_empty() && !self.settings().no_limits {
            let cause = match (traits.rootless, traits.cgroup_v2) {
                (true, false) => "a rootless engine has no cgroups under cgroup v1",
                (true, true) => "those cgroup controllers are not delegated to this user",
                (false, _) => "the kernel lacks those cgroup controllers",
            };
            let limits = traits.unenforced.join(", ");
            return Err(Error::new(
                ErrorKind::LimitsUnavailable,
                format!("cannot enforce limits on {limits}: {cause}"),
            )
            .fix("see `napbox doctor`, or set NAPBOX_NO_LIMITS=1 to run without them"));
        }
        if i64::from(spec.cpus.millis()) > traits.cpus * 1000 {
            return Err(Error::invalid(format!(
                "{} CPUs were asked for, and the engine has {}",
                spec.cpus, traits.cpus
            ))
            .fix("lower --cpus"));
        }
        if let Some(least) = self.settings().min_free_disk
            && let free = self.home().free_space()?
            && free < least
        {
            let message = format!(
                "only {} is free under the state folder, and min_free_disk is {least}",
                free.rounded()
            );
            return Err(
                Error::new(ErrorKind::HostFull, message).fix("free space with `napbox sweep` or `napbox rm`")
            );
        }
        Owner::of(spec, traits)
    }

    /// Makes a cell's folders and its container, and does not start it. On failure the new kit is gone again.
    pub(super) async fn assemble(
        &self,
        role: Role,
        (name, folder): (&str, PathBuf),
        spec: Spec,
        (image, owner): (Image, Owner),
        packages: Vec<PathBuf>,
    ) -> Result<Cell> {
        let (created, limited) = (wall_clock(), self.limits(&spec).await?.is_some());
        let expires = spec.lifetime.duration().map(|lifetime| created + lifetime);
        let generation = if role == Role::Named { random_id()[..6].to_owned() } else { role.to_string() };
        let container = Container {
            id: String::new(),
            generation,
            protocol: VERSION,
            image,
            owner,
            limited,
            created,
            expires,
        };
        let mut cell = Cell { role, name: name.into(), folder, spec, container };
        let (fleet, draft) = (self.clone(), cell.clone());
        let made = async {
            blocking(move || draft.make_folders().and_then(|()| fleet.pack_kit(&draft, &packages))).await?;
            let blueprint = self.blueprint(&cell).await?;
            self.engine()
                .create(if cell.is_microvm() {
                    Box::pin(self.virtualize(&cell, blueprint)).await?
                } else {
                    blueprint
                })
                .await
        };
        match made.await {
            Ok(id) => cell.container.id = id,
            Err(error) => return self.home().discard(&cell.kit()).await.and(Err(error)),
        }
        Ok(cell)
    }
}
