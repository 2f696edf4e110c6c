//! Running package managers. Each runs in a sandbox of its own, which holds none of the user's files, reaches
//! only public addresses and the manager's mirrors, and ends with its caller.
//!
//! The host's certificates are mounted, and its logins stay with the proxy, so neither enters an image.

use std::{collections::VecDeque, path::PathBuf, sync::Arc, time::Duration};

use napbox_protocol::control::GATE;
use tokio::io::AsyncWriteExt;

use super::{
    Fleet, Lease,
    cell::{Cell, Provisions, Role},
    images::{INSTALL_SYSTEM, Image, MODULES},
    isolation::Level,
    owner::Owner,
};
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    link::{Command, Event, Exit},
    notice::Task,
    spec::{Cpus, Isolation, Manager, Network, Size, Source, Spec},
};

/// The status by which a layer's script says that it found nothing to do.
const UNCHANGED: i32 = 3;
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
        let traits = self.engine().traits().await?;
        let cpus = u16::try_from(traits.cpus.clamp(1, 4)).unwrap_or(1);
        let spec = Spec {
            source: Source::Image(image.id.clone()),
            memory: Size::gib(4).min(Size::bytes(traits.memory.unwrap_or(u64::MAX))),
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
        self.check_free_disk()?;
        let indexes = Some(Arc::new(self.indexes(manager).await?));
        let provisions = Provisions { indexes, ..Provisions::new(image, installs) };
        let (cell, lease) =
            self.launch(self.reserve(role, manager.as_str())?, spec, owner, provisions).await?;
        Ok(Workshop { cell, lease, task })
    }

    /// Builds `reference` from `parent`. It is tagged only if the script succeeds.
    pub(super) async fn build(&self, parent: Image, layer: Layer<'_>, reference: &str) -> Result<()> {
        self.check_commits().await?;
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
            let command =
                Command::new(["sh", "-c", &script, "sh"].into_iter().chain(layer.arguments)).cwd("/");
            let finished = workshop.watch(command).await?;
            if finished.exit.exit_code == UNCHANGED && self.engine().image(reference).await?.is_some() {
                return Ok(());
            }
            workshop.check(finished)?;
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
        self.note_leftover(workshop.lease.release().await);
        built
    }
}

/// How a command ended, and its last lines.
struct Finished {
    exit: Exit,
    lines: Vec<String>,
}

impl Workshop {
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

    /// Runs a command. If it fails, the error holds its last lines.
    pub async fn run(&self, command: Command) -> Result<()> {
        self.check(self.watch(command).await?)
    }

    fn failure(&self, detail: &str) -> Error {
        Error::new(ErrorKind::InstallFailed, format!("{} failed{detail}", self.task.title()))
    }

    /// Runs a command, showing its output as progress.
    async fn watch(&self, command: Command) -> Result<Finished> {
        let spawned = self.lease.spawn(&command.timeout(TIMEOUT)).await;
        let mut process = spawned.map_err(|error| self.failure(&format!(": {error}")))?;
        // The way out that the proxy names for a refusal is not one for an install.
        process.notices = None;
        let mut lines = VecDeque::new();
        let mut exit = Exit::default();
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
                Event::Exit(end) => exit = end,
                Event::Gap(_) => {}
            }
        }
        Ok(Finished { exit, lines: lines.into() })
    }

    fn check(&self, Finished { exit, lines }: Finished) -> Result<()> {
        if exit.success() {
            return Ok(());
        }
        let limit = if exit.oom_killed {
            ", out of memory"
        } else if exit.timed_out {
            ", after 30 minutes"
        } else {
            ""
        };
        Err(self.failure(&format!(" (exit code {}{limit}):\n{}", exit.exit_code, lines.join("\n"))))
    }
}
