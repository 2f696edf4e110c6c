//! A container together with its folders on the host. Named sandboxes, spares and builders are all cells.

use std::{path::PathBuf, sync::Arc, time::Duration};

use napbox_files::{At, Placer};
use napbox_protocol::{
    control::{PROXY, wall_clock},
    journal,
    messages::VERSION,
};
use serde::{Deserialize, Serialize};

use super::{Fleet, home::make_folder, images::Image, indexes::Indexes, owner::Owner, random_id};
use crate::{
    engine::EngineIdentity,
    error::{Doing, Result},
    files::open_folder,
    link::Link,
    spec::{Network, Spec, keywords},
    streams::blocking,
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
    #[serde(deserialize_with = "Option::deserialize")]
    pub expires: Option<Duration>,
    /// Where it is. Records of 0.1 do not say.
    #[serde(default)]
    pub engine: Option<EngineIdentity>,
}

/// What a new container is made of, besides its spec.
#[derive(Clone)]
pub(super) struct Provisions {
    pub image: Image,
    /// Folders of pip and npm packages.
    pub installs: Vec<PathBuf>,
    /// Whether the image is a checkpoint's, whose temporary folders may hold the user's files.
    pub is_checkpoint: bool,
    pub indexes: Option<Arc<Indexes>>,
}

impl Provisions {
    pub fn new(image: Image, installs: Vec<PathBuf>) -> Self {
        Self { image, installs, is_checkpoint: false, indexes: None }
    }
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
    /// For one that runs a package manager: the mirrors and logins that its proxy gets.
    pub indexes: Option<Arc<Indexes>>,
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
        let Some(owner) = self.container.owner.on_host() else { return Ok(()) };
        let folder = open_folder(&self.folder)?;
        for name in ["workspace", "home"] {
            let placer = Placer { owner: Some(owner), ..Placer::default() };
            let at = At { folder: &folder, name: name.as_ref() };
            if !placer.is_given(at) {
                placer.give_tree(at).doing("hand over", &self.folder.join(name))?;
            }
        }
        Ok(())
    }
}

impl Fleet {
    pub(super) fn link(&self, cell: &Cell) -> Link {
        self.connector(cell).into_link()
    }

    pub(super) fn connector(&self, cell: &Cell) -> super::connector::EngineConnector {
        self.connector_to(cell.control(), &cell.container.id, cell.container.protocol)
    }

    /// To the container's PID 1, which for a microVM is not the sandbox's.
    pub(super) fn container_link(&self, cell: &Cell) -> Link {
        self.connector_to(cell.container_control(), &cell.container.id, cell.container.protocol).into_link()
    }

    /// For a clean-up whose failure must not hide the result of the work itself.
    pub(crate) fn note_leftover(&self, cleanup: Result<()>) {
        if let Err(error) = cleanup {
            self.notices.warn(format!("left for the next sweep: {error}"));
        }
    }

    pub(super) fn container_name(&self, name: &str, generation: &str) -> String {
        format!("napbox-{}-{name}-{generation}", &self.home().scope()[..6])
    }

    /// Makes a cell's folders and its container, and does not start it. On failure the new kit is gone again.
    pub(super) async fn assemble(
        &self,
        role: Role,
        (name, folder): (&str, PathBuf),
        spec: Spec,
        owner: Owner,
        provisions: Provisions,
    ) -> Result<Cell> {
        let (created, limited) = (wall_clock(), self.limits(&spec).await?.is_some());
        let expires = spec.lifetime.duration().map(|lifetime| created + lifetime);
        let generation = if role == Role::Named { random_id()[..6].to_owned() } else { role.to_string() };
        let container = Container {
            id: String::new(),
            generation,
            protocol: VERSION,
            engine: Some(self.engine().identity().await?),
            image: provisions.image.clone(),
            owner,
            limited,
            created,
            expires,
        };
        let mut cell =
            Cell { role, name: name.into(), folder, spec, container, indexes: provisions.indexes.clone() };
        let (fleet, draft) = (self.clone(), cell.clone());
        let made = async {
            blocking(move || draft.make_folders().and_then(|()| fleet.pack_kit(&draft, &provisions))).await?;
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
            Err(error) => {
                self.note_leftover(self.home().discard(&cell.kit()).await);
                return Err(error);
            }
        }
        Ok(cell)
    }
}
