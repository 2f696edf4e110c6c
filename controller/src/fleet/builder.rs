//! Running package managers. Each runs in a sandbox of its own, which holds none of the user's files, reaches
//! only public addresses and the manager's mirrors, and ends with its caller.
//!
//! The host's certificates are mounted and its logins belong to one command, so neither enters an image.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
    time::Duration,
};

use napbox_watchdog::{
    control::{ControlFile, GATE, PROXY},
    rules::{Host, Rules},
};

use tokio::io::AsyncWriteExt;

use super::{
    Fleet, Lease, NAME_LABEL, ROLE_LABEL, SCOPE_LABEL, SPEC_LABEL,
    cell::{Cell, Role},
    home::SPARES,
    host_network::{Indexes, urls_in},
    images::{INSTALL_SYSTEM, Image, MODULES},
    isolation::Level,
    owner::Owner,
};
use crate::{
    engine::{Blueprint, Commit},
    error::{Doing, Error, ErrorKind, Result},
    notice::Task,
    sandbox::{Command, Event},
    spec::{Cpus, Isolation, Manager, Network, Size, Source, Spec, WORKSPACE},
};

const LIST_MIRRORS: &str = include_str!("../../images/list-mirrors.sh");
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How much of a package manager's output an error shows.
const LAST_LINES: usize = 20;

/// What to add to an image.
pub(super) struct Layer<'a> {
    pub title: String,
    pub level: Level,
    /// A script that may call the functions of `images/install-system.sh`.
    pub script: &'a str,
    pub arguments: Vec<&'a str>,
    /// Cached pip and npm installs, for the script to copy from.
    pub installs: Vec<PathBuf>,
    pub env: Vec<String>,
    /// The npm packages that the script keeps. `None` leaves an image that is not ours unmarked.
    pub modules: Option<Vec<String>>,
}

/// A sandbox that is ready to run a package manager.
pub(super) struct Workshop {
    pub cell: Cell,
    pub lease: Lease,
    indexes: Indexes,
    task: Task,
}

impl Fleet {
    pub(super) async fn workshop(
        &self,
        (manager, level): (Manager, &Level),
        image: Image,
        installs: Vec<PathBuf>,
        title: String,
    ) -> Result<Workshop> {
        let task = self.notices.begin(title);
        let cpus = u16::try_from(self.engine().traits().await?.cpus.clamp(1, 4)).unwrap_or(1);
        let spec = Spec {
            source: Source::Image(image.id.clone()),
            memory: Size::gib(4),
            cpus: Cpus::whole(cpus),
            pids: 1024,
            grace: Duration::ZERO.into(),
            network: Network::Filtered,
            allow: "*".parse().into_iter().collect(),
            isolation: level.isolation,
            oci_runtime: level.oci_runtime.clone(),
            emulated: level.emulated,
            ..Spec::new(Duration::from_secs(60).into(), (2 * TIMEOUT).into())
        };
        let user = self.admit(&spec).await?;
        let (role, owner) = match manager {
            // A guest is root inside whoever runs it, and that has to be who owns its image's files.
            Manager::System if level.isolation == Isolation::Microvm && user.on_host().is_none() => {
                (Role::Builder, user)
            }
            Manager::System => (Role::Builder, Owner::ROOT),
            _ => (Role::Installer, user),
        };
        let (cell, lease) =
            self.launch(self.reserve(role, manager.as_str())?, spec, (image, owner), installs).await?;
        let workshop = Workshop { cell, lease, indexes: Indexes::of_host(manager), task };

        // The managers are asked before any package's code has run, so no package can add a mirror.
        let ask = Command::new(["sh", "-c", LIST_MIRRORS, "sh", manager.as_str()]).cwd("/");
        let answer = workshop.lease.spawn(&workshop.with_indexes(ask)).await?.collect().await?;
        let mirrors = urls_in(&answer.stdout_text())
            .into_iter()
            .filter_map(|url| Some((Host::with_port(url.host_str()?)?.0, url.port_or_known_default()?)));
        let (rules, folder) = (
            Rules { mirrors: mirrors.collect(), ..self.rules(&workshop.cell)? },
            workshop.cell.container_control().join(PROXY),
        );
        rules.save(&folder).doing("write to", &folder).map(|()| workshop)
    }

    /// Builds `reference` from `parent`. It is tagged only if the script succeeds.
    pub(super) async fn build(&self, parent: Image, layer: Layer<'_>, reference: &str) -> Result<()> {
        let modules = layer.modules.map(|added| [parent.modules.clone(), added].concat());
        let workshop = self
            .workshop(
                (Manager::System, &layer.level),
                Image { modules: Vec::new(), ..parent },
                layer.installs,
                layer.title,
            )
            .await?;
        let built = async {
            let script = format!("{INSTALL_SYSTEM}\n{}", layer.script);
            workshop
                .run(Command::new(["sh", "-c", &script, "sh"].into_iter().chain(layer.arguments)).cwd("/"))
                .await?;
            let env = layer
                .env
                .into_iter()
                .chain(modules.map(|modules| format!("{MODULES}=,{}", modules.join(","))));
            workshop.task.progress("saving the image", None);
            if workshop.cell.is_microvm() {
                let changes = workshop.changes().await?;
                let env = env.collect();
                let commit = |id: String| async move {
                    self.engine().upload(&id, changes).await?;
                    self.commit(&id, reference, env).await
                };
                return self.with_container(&workshop.cell.container.image.id, commit).await;
            }
            self.commit(workshop.lease.container(), reference, env.collect()).await
        };
        let built = built.await;
        built.and(workshop.lease.release().await)
    }
}

impl Fleet {
    /// Writes an image's files as one flat tar archive.
    pub(super) async fn flatten(&self, image: &str, path: &Path) -> Result<()> {
        let file = tokio::io::BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::create(path).await.doing("make", path)?,
        );
        self.with_container(image, |id| async move { self.engine().export(&id, file).await }).await
    }

    /// Lends `work` a container of `image` that is never started, as engines get at an image's files only so.
    async fn with_container<F: Future<Output = Result<()>>>(
        &self,
        image: &str,
        work: impl FnOnce(String) -> F,
    ) -> Result<()> {
        let (role, name, _lock) = self.reserve(Role::Builder, "files")?;
        let blueprint = Blueprint {
            name: self.container_name(&name, role.as_str()),
            image: image.into(),
            entrypoint: vec!["/never-started".into()],
            labels: self.labels(&name, role),
            ..Blueprint::default()
        };
        let done = async {
            let id = self.engine().create(blueprint).await?;
            work(id.clone()).await.and(self.engine().remove(&id).await)
        };
        done.await.and(self.home().discard(&self.home().path(SPARES, &name)).await)
    }

    /// An engine cannot drop a container's labels from its image, only empty them. That is enough to keep
    /// containers that others make from it out of our scope.
    pub(super) async fn commit(&self, container: &str, reference: &str, env: Vec<String>) -> Result<()> {
        let labels = [SCOPE_LABEL, NAME_LABEL, ROLE_LABEL, SPEC_LABEL]
            .map(|label| (label.into(), String::new()))
            .into();
        self.engine().commit(container, Commit { reference: reference.into(), env, labels }).await
    }
}

impl Workshop {
    fn with_indexes(&self, command: Command) -> Command {
        self.indexes.variables.iter().fold(command, |mut command, (name, value)| {
            command
                .launch
                .secrets
                .extend(urls_in(value).iter().filter_map(|url| url.password().map(String::from)));
            command.env(name, value)
        })
    }

    /// The files that a guest has added to its root or changed there, as a tar archive.
    async fn changes(&self) -> Result<tokio::fs::File> {
        let script = format!("cd {GATE}/changes && find . -type c -delete && tar -c --owner=0 --group=0 .");
        let (path, mut process) =
            (self.cell.folder.join("changes.tar"), self.lease.spawn(&Command::shell(script).cwd("/")).await?);
        let (mut archive, mut room) =
            (tokio::fs::File::create(&path).await.doing("make", &path)?, self.cell.spec.memory.as_usize());
        loop {
            match process.next().await? {
                Some(Event::Stdout(bytes)) if bytes.len() <= room => {
                    room -= bytes.len();
                    archive.write_all(&bytes).await.doing("write", &path)?;
                }
                Some(Event::Stderr(_)) => {}
                Some(Event::Exit(exit)) if exit.success() => {
                    break archive.flush().await.doing("write", &path)?;
                }
                _ => {
                    return Err(Error::new(
                        ErrorKind::InstallFailed,
                        "cannot read the installed files from the guest",
                    )
                    .fix("use an image with GNU tar"));
                }
            }
        }
        tokio::fs::File::open(&path).await.doing("read", &path)
    }

    /// Runs a command that downloads, and so may log in to the host's indexes.
    pub async fn fetch(&self, command: Command) -> Result<()> {
        let logins = self.indexes.secrets.iter();
        self.run(logins.fold(self.with_indexes(command.cwd(WORKSPACE)), |command, (name, value)| {
            command.secret(name, value)
        }))
        .await
    }

    /// Runs a command, showing its output as progress. If it fails, the error holds its last lines.
    pub async fn run(&self, command: Command) -> Result<()> {
        let failed = |message: String| {
            Error::new(ErrorKind::InstallFailed, format!("{} failed{message}", self.task.title()))
        };
        let mut process = self
            .lease
            .spawn(&command.timeout(TIMEOUT))
            .await
            .map_err(|error| failed(format!(": {error}")))?;
        process.epilogue = None;
        let (mut lines, mut exit) = (VecDeque::new(), None);
        while let Some(event) = process.next().await? {
            match event {
                Event::Stdout(bytes) | Event::Stderr(bytes) => {
                    for line in String::from_utf8_lossy(&bytes).lines().filter(|line| !line.trim().is_empty())
                    {
                        self.task.progress(line, None);
                        lines.push_back(line.chars().take(500).collect::<String>());
                    }
                    lines.drain(..lines.len().saturating_sub(LAST_LINES));
                }
                Event::Exit(end) => exit = Some(end),
                Event::Gap(_) => {}
            }
        }
        let Some(exit) = exit.filter(|exit| !exit.success()) else { return Ok(()) };
        let limit = if exit.oom_killed {
            ", out of memory"
        } else if exit.timed_out {
            ", after 30 minutes"
        } else {
            ""
        };
        Err(failed(format!(" (exit code {}{limit}):\n{}", exit.exit_code, Vec::from(lines).join("\n"))))
    }
}
