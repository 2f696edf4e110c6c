//! Running package managers. Each runs in a sandbox of its own, which holds none of the user's
//! files, reaches only public addresses and the manager's mirrors, and ends with its caller.
//!
//! The host's certificates are mounted, and its logins stay with the proxy, so neither enters an
//! image.

use std::{collections::VecDeque, path::PathBuf, sync::Arc, time::Duration};

use napbox_protocol::control::GATE;
use tokio::{fs::File, io::AsyncWriteExt};

use super::{EngineImages, indexes};
use crate::{
    backend::{
        Backend, Provisions,
        engine::{Container, EngineBackend, Launch, Lease, Level, Role},
    },
    error::{Doing, Error, ErrorKind, Result},
    link::{Command, Event, Exit},
    notice::Task,
    spec::{
        Cpus, INSTALL_SYSTEM, Image, Isolation, MODULES, Manager, Network, Owner, Size, Source,
        Spec,
    },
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

impl EngineImages {
    /// Builds `reference` from `parent`. It is tagged only if the script succeeds.
    pub(super) async fn add_layer(
        &self,
        parent: Image,
        layer: Layer<'_>,
        reference: &str,
    ) -> Result<()> {
        self.backend.check_commits().await?;
        let mut env = layer.env;
        if let Some(added) = layer.modules {
            env.push(format!(
                "{MODULES}=,{}",
                [parent.modules.clone(), added].concat().join(",")
            ));
        }
        let script = format!("{INSTALL_SYSTEM}\n{}", layer.script);
        let command = Command::new(
            ["sh", "-c", &script, "sh"]
                .into_iter()
                .chain(layer.arguments),
        )
        .cwd("/");
        let job = Job {
            title: layer.title,
            manager: Manager::System,
            level: &layer.level,
            provisions: Provisions::new(parent.without_modules(), layer.installs),
        };
        let builder = Builder::start(&self.backend, job).await?;
        let built = async {
            let finished = builder.watch(command).await?;
            if finished.exit.exit_code == UNCHANGED
                && self.backend.find_image(reference).await?.is_some()
            {
                return Ok(());
            }
            builder.check(finished)?;
            self.save(&builder, reference, env).await
        };
        let built = built.await;
        self.backend
            .notices
            .note_leftover(builder.lease.release().await);
        built
    }

    async fn save(&self, builder: &Builder, reference: &str, env: Vec<String>) -> Result<()> {
        builder.task.progress("saving the image", None);
        let container = &builder.container;
        if !container.is_microvm() {
            return self.backend.commit(container.id(), reference, env).await;
        }
        let changes = builder.guest_changes().await?;
        let commit = |id: String| async move {
            self.backend.engine.upload(&id, changes).await?;
            self.backend.commit(&id, reference, env).await
        };
        self.backend
            .with_container(&container.instance.image.id, commit)
            .await
    }
}

pub(super) struct Job<'a> {
    pub title: String,
    pub manager: Manager,
    pub level: &'a Level,
    pub provisions: Provisions,
}

/// A sandbox that is ready to run a package manager.
pub(super) struct Builder {
    pub container: Container,
    pub lease: Lease,
    task: Task,
}

/// How a command ended, and its last lines.
struct Finished {
    exit: Exit,
    lines: Vec<String>,
}

impl Builder {
    pub async fn start(backend: &EngineBackend, job: Job<'_>) -> Result<Self> {
        let task = backend.notices.begin(job.title);
        let profile = backend.engine.profile().await?;
        let spec = Spec {
            source: Source::Image(job.provisions.image.id.clone()),
            memory: Size::gib(4).min(Size::bytes(profile.memory.unwrap_or(u64::MAX))),
            cpus: Cpus::whole(u16::try_from(profile.cpus.clamp(1, 4)).unwrap_or(1)),
            pids: 1024,
            grace: Duration::ZERO.into(),
            network: Network::Filtered,
            allow: "*".parse().into_iter().collect(),
            isolation: job.level.isolation,
            oci_runtime: job.level.oci_runtime.clone(),
            emulated: job.level.emulated,
            ..Spec::new(Duration::from_secs(60).into(), (2 * TIMEOUT).into())
        };
        backend.admit(&spec).await?;
        backend.check_room()?;
        let role = if job.manager == Manager::System {
            Role::Builder
        } else {
            Role::Installer
        };
        let mut owner = backend.owner_of(&spec).await?;
        // A guest is root inside whoever runs it, and that has to be who owns its image's files.
        let is_users_guest = spec.isolation == Isolation::Microvm && owner.on_host().is_none();
        if role == Role::Builder && !is_users_guest {
            owner = Owner::ROOT;
        }
        let indexes = Some(Arc::new(indexes::of_host(backend, job.manager).await?));
        let reservation = backend.reserve(role, job.manager.as_str())?;
        let launched = backend
            .launch(Launch {
                reservation,
                spec,
                owner,
                provisions: job.provisions,
                indexes,
            })
            .await?;
        Ok(Self {
            container: launched.container,
            lease: launched.lease,
            task,
        })
    }

    /// The files that a guest has added to its root or changed there, as a tar archive.
    async fn guest_changes(&self) -> Result<File> {
        let script =
            format!("cd {GATE}/changes && find . -type c -delete && tar -c --owner=0 --group=0 .");
        let mut process = self.lease.spawn(&Command::shell(script).cwd("/")).await?;
        let path = self.container.folder.join("changes.tar");
        let mut archive = File::create(&path).await.doing("make", &path)?;
        let mut room = self.container.spec.memory.as_usize();
        loop {
            match process.next().await? {
                Some(Event::Stdout(bytes)) if bytes.len() <= room => {
                    room -= bytes.len();
                    archive.write_all(&bytes).await.doing("write", &path)?;
                }
                Some(Event::Stderr(_)) => {}
                Some(Event::Exit(exit)) if exit.success() => break,
                _ => {
                    let error = Error::new(
                        ErrorKind::InstallFailed,
                        "cannot read the installed files from the guest",
                    );
                    return Err(error.fix("use an image with GNU tar"));
                }
            }
        }
        archive.flush().await.doing("write", &path)?;
        File::open(&path).await.doing("read", &path)
    }

    /// Runs a command. If it fails, the error holds its last lines.
    pub async fn run(&self, command: Command) -> Result<()> {
        self.check(self.watch(command).await?)
    }

    fn failure(&self, detail: &str) -> Error {
        Error::new(
            ErrorKind::InstallFailed,
            format!("{} failed{detail}", self.task.title()),
        )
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
                    for line in String::from_utf8_lossy(&bytes)
                        .lines()
                        .filter(|line| !line.trim().is_empty())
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
        Ok(Finished {
            exit,
            lines: lines.into(),
        })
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
        Err(self.failure(&format!(
            " (exit code {}{limit}):\n{}",
            exit.exit_code,
            lines.join("\n")
        )))
    }
}
