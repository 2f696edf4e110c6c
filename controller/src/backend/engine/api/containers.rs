//! The engine's calls on containers.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use bollard::{
    container::LogOutput,
    exec::StartExecResults,
    models::{
        ChangeType, ContainerCreateBody, ContainerSummaryStateEnum, ContainerUpdateBody,
        DeviceMapping, ExecConfig, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    },
    query_parameters::{
        ContainerArchiveInfoOptions, CreateContainerOptions, EventsOptions, ListContainersOptions,
        RemoveContainerOptions, StopContainerOptions, UploadToContainerOptions,
    },
};
use futures_util::{Stream, StreamExt};
use napbox_protocol::settings::Ids;
use tokio::{io::AsyncWriteExt, net::UnixStream};

use super::{Engine, elsewhere, status};
use crate::{
    backend::RunState,
    error::{Error, ErrorKind, Result},
};

/// A container to create. It has only the capabilities named.
///
/// Its program sets no-new-privileges by itself. The engine's option would also forbid the change
/// of AppArmor profile at the start, which Ubuntu's Docker snap and crun need.
#[derive(Debug, Default)]
pub(crate) struct Blueprint {
    pub name: String,
    pub hostname: Option<String>,
    pub image: String,
    pub entrypoint: Vec<String>,
    /// Root, if there is none.
    pub user: Option<Ids>,
    pub labels: HashMap<String, String>,
    pub capabilities: Vec<&'static str>,
    pub limits: Option<Limits>,
    pub shm: Option<u64>,
    pub network: NetworkMode,
    pub read_only: bool,
    pub binds: Vec<Bind>,
    /// Mount options by path.
    pub tmpfs: HashMap<String, String>,
    pub sysctls: HashMap<String, String>,
    /// Whether a rootless Podman maps the caller to the same uid inside.
    pub keep_id: bool,
    pub auto_remove: bool,
    pub oci_runtime: Option<String>,
    pub devices: Vec<String>,
    pub grace: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Limits {
    pub memory: u64,
    pub millicpus: u32,
    pub pids: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum NetworkMode {
    #[default]
    None,
    Bridge,
    Host,
}

#[derive(Debug, Clone)]
pub(crate) struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// Whether the source is napbox's own, and so may be relabelled for SELinux.
    pub ours: bool,
}

impl Bind {
    /// A folder or file of napbox's own.
    pub fn read_only(source: PathBuf, target: impl Into<PathBuf>) -> Self {
        Self {
            source,
            target: target.into(),
            writable: false,
            ours: true,
        }
    }

    pub fn writable(source: PathBuf, target: impl Into<PathBuf>) -> Self {
        Self {
            writable: true,
            ..Self::read_only(source, target)
        }
    }

    fn holds(&self, character: char) -> bool {
        [&self.source, &self.target]
            .iter()
            .any(|path| path.to_string_lossy().contains(character))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Summary {
    pub id: String,
    pub labels: HashMap<String, String>,
    pub running: bool,
}

/// The kernel's default period, in microseconds. A quota is used because Podman's API ignores
/// `NanoCpus`.
const CPU_PERIOD: i64 = 100_000;

impl Limits {
    fn update(self) -> ContainerUpdateBody {
        let memory = i64::try_from(self.memory).ok();
        ContainerUpdateBody {
            memory,
            memory_swap: memory,
            cpu_period: Some(CPU_PERIOD),
            cpu_quota: Some(i64::from(self.millicpus) * CPU_PERIOD / 1000),
            pids_limit: Some(self.pids.into()),
            ..Default::default()
        }
    }
}

impl Engine {
    /// Returns the new container's id.
    pub async fn create(&self, blueprint: Blueprint) -> Result<String> {
        let profile = self.profile().await?;
        let limits = blueprint.limits.map(Limits::update).unwrap_or_default();
        // `Mounts` refuses a missing source, which `Binds` would create. But only `Binds` can
        // relabel, and Podman splits the paths of `Mounts` at commas.
        let relabels = |it: &Bind| profile.selinux && it.ours;
        let splits = |it: &Bind| profile.podman && it.holds(',');
        let (binds, mounts): (Vec<_>, Vec<_>) = blueprint
            .binds
            .into_iter()
            .partition(|it| relabels(it) || splits(it));
        if let Some(bind) = binds.iter().find(|it| it.holds(':')) {
            let message = format!(
                "this engine cannot mount {}, for the colon in its path",
                bind.source.display()
            );
            return Err(Error::invalid(message).fix("rename it"));
        }
        let bind = |it: Bind| {
            let access = if it.writable { "rw" } else { "ro" };
            let label = if relabels(&it) { ",z" } else { "" };
            format!(
                "{}:{}:{access}{label}",
                it.source.display(),
                it.target.display()
            )
        };
        let mut tmpfs = blueprint.tmpfs;
        // Podman 4.4 and later would add these as writable, and no spare could then be shown to be
        // clean.
        for path in ["/run", "/var/tmp"]
            .into_iter()
            .filter(|_| profile.podman && blueprint.read_only)
        {
            if binds
                .iter()
                .chain(&mounts)
                .all(|it| !it.target.starts_with(path))
            {
                tmpfs.entry(path.into()).or_insert("ro".into());
            }
        }
        let mount = |it: Bind| Mount {
            typ: Some(MountType::BIND),
            source: Some(it.source.display().to_string()),
            target: Some(it.target.display().to_string()),
            read_only: Some(!it.writable),
            ..Default::default()
        };
        let network_mode = match blueprint.network {
            NetworkMode::None => Some("none".into()),
            NetworkMode::Bridge => None,
            NetworkMode::Host => Some("host".into()),
        };
        let userns_mode = blueprint
            .keep_id
            .then_some("keep-id")
            .or(profile.remaps_users.then_some("host"));
        let log_limit = HashMap::from([("max-size".into(), "1m".into())]);
        let host_config = HostConfig {
            memory: limits.memory,
            memory_swap: limits.memory_swap,
            cpu_period: limits.cpu_period,
            cpu_quota: limits.cpu_quota,
            pids_limit: limits.pids_limit,
            shm_size: blueprint.shm.and_then(|bytes| i64::try_from(bytes).ok()),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(
                blueprint
                    .capabilities
                    .into_iter()
                    .map(String::from)
                    .collect(),
            ),

            readonly_rootfs: Some(blueprint.read_only),
            binds: Some(binds.into_iter().map(bind).collect()),
            mounts: Some(mounts.into_iter().map(mount).collect()),
            tmpfs: Some(tmpfs),
            sysctls: Some(blueprint.sysctls),
            network_mode,
            userns_mode: userns_mode.map(String::from),
            ipc_mode: Some("private".into()),
            init: Some(false),
            runtime: blueprint.oci_runtime,
            devices: Some(
                blueprint
                    .devices
                    .into_iter()
                    .map(|path| DeviceMapping {
                        path_on_host: Some(path.clone()),
                        path_in_container: Some(path),
                        cgroup_permissions: Some("rw".into()),
                    })
                    .collect(),
            ),
            auto_remove: Some(blueprint.auto_remove),
            log_config: Some(HostConfigLogConfig {
                typ: Some("json-file".into()),
                config: Some(log_limit),
            }),
            ..Default::default()
        };
        let body = ContainerCreateBody {
            image: Some(blueprint.image),
            hostname: blueprint.hostname,
            entrypoint: Some(blueprint.entrypoint[..1].to_vec()),
            cmd: Some(blueprint.entrypoint[1..].to_vec()),
            user: Some(
                blueprint
                    .user
                    .map_or("0:0".into(), |Ids { uid, gid }| format!("{uid}:{gid}")),
            ),
            working_dir: Some("/".into()),
            labels: Some(blueprint.labels),
            // Docker then skips its network hook, which is over half of a start, and still gives a
            // private loopback.
            network_disabled: Some(blueprint.network == NetworkMode::None && !profile.podman),
            // An image's health check would run inside and count as activity.
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            stop_signal: Some("SIGTERM".into()),
            stop_timeout: i64::try_from(blueprint.grace.as_secs() + 2).ok(),
            host_config: Some(host_config),
            ..Default::default()
        };
        tracing::debug!("creating the container {}", blueprint.name);
        let options = CreateContainerOptions {
            name: Some(blueprint.name),
            ..Default::default()
        };
        let created = self
            .quick(self.docker().await?.create_container(Some(options), body))
            .await?;
        created
            .map(|created| created.id)
            .map_err(|error| explain_mounts(self.failed("create a container", error)))
    }

    pub async fn start(&self, id: &str) -> Result<()> {
        tracing::debug!("starting the container {id}");
        let started = self
            .quick(self.docker().await?.start_container(id, None))
            .await?;
        started
            .map(drop)
            .map_err(|error| explain_mounts(self.failed("start the container", error)))
    }

    /// Returns false if this engine cannot change a container's limits, as Podman 4 cannot.
    pub async fn update(&self, id: &str, limits: Limits) -> Result<bool> {
        let updated = self
            .quick(self.docker().await?.update_container(id, limits.update()))
            .await?;
        Ok(self.optional("change the limits", updated)?.is_some())
    }

    pub async fn state(&self, id: &str) -> Result<RunState> {
        let inspected = self
            .quick(self.docker().await?.inspect_container(id, None))
            .await?;
        let Some(state) = self
            .optional("inspect the container", inspected)?
            .and_then(|it| it.state)
        else {
            return Ok(RunState::Gone);
        };
        Ok(
            match state.status.map(|status| status.to_string()).as_deref() {
                Some("paused") => RunState::Paused,
                Some("running" | "stopping" | "restarting") => RunState::Running,
                Some("removing" | "dead") => RunState::Gone,
                // The flag stays set after a later clean exit, so it needs the status of a kill
                // beside it.
                _ => RunState::Stopped {
                    oom_killed: state.oom_killed == Some(true) && state.exit_code == Some(137),
                },
            },
        )
    }

    /// Sends TERM, and KILL after the container's own timeout. Returns once it has exited.
    pub async fn stop(&self, id: &str) -> Result<()> {
        let stopped = self
            .slow(
                self.docker()
                    .await?
                    .stop_container(id, None::<StopContainerOptions>),
            )
            .await?;
        self.optional("stop the container", stopped).map(drop)
    }

    /// Returns once the container is gone, whoever removes it.
    pub async fn remove(&self, id: &str) -> Result<()> {
        const ATTEMPTS: u32 = 200;
        tracing::debug!("removing the container {id}");
        let options = RemoveContainerOptions {
            force: true,
            v: true,
            ..Default::default()
        };
        for attempt in 1.. {
            match self
                .slow(
                    self.docker()
                        .await?
                        .remove_container(id, Some(options.clone())),
                )
                .await?
            {
                // Its removal is already in progress.
                Err(error) if status(&error) == Some(409) && attempt < ATTEMPTS => {}
                // Podman fails in other ways when it loses that race.
                Err(error) if status(&error) == Some(500) && attempt < 5 => {}
                result => return self.optional("remove the container", result).map(drop),
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(())
    }

    /// All containers, running or not, that have every one of `labels` (`KEY` or `KEY=VALUE`).
    pub async fn list(&self, labels: Vec<String>) -> Result<Vec<Summary>> {
        use ContainerSummaryStateEnum::{PAUSED, RESTARTING, RUNNING, STOPPING};
        let filters = Some(HashMap::from([("label".into(), labels)]));
        let options = ListContainersOptions {
            all: true,
            filters,
            ..Default::default()
        };
        let listed = self
            .quick(self.docker().await?.list_containers(Some(options)))
            .await?;
        let listed = listed
            .map_err(|error| self.failed("list containers", error))?
            .into_iter()
            .map(|it| Summary {
                id: it.id.unwrap_or_default(),
                labels: it.labels.unwrap_or_default(),
                running: matches!(it.state, Some(RUNNING | PAUSED | RESTARTING | STOPPING)),
            });
        Ok(listed.collect())
    }

    /// Whether the engine sees a regular file at `path` in the container.
    pub async fn has_file(&self, id: &str, path: &str) -> Result<bool> {
        // Go keeps a file's type in the top bits of its mode, and sets none for a regular file.
        const TYPE_BITS: u32 = 0x8f28_0000;
        let options = ContainerArchiveInfoOptions { path: path.into() };
        let found = self
            .quick(
                self.docker()
                    .await?
                    .get_container_archive_info(id, Some(options)),
            )
            .await?;
        let found = self.optional("look into the container", found)?;
        Ok(found.is_some_and(|file| file.file_mode & TYPE_BITS == 0))
    }

    /// The paths that the container has added to its image, but for those of its mounts and the
    /// engine's own.
    pub async fn added_paths(&self, id: &str) -> Result<Vec<String>> {
        const ENGINES_OWN: [&str; 7] = [
            "/dev",
            "/proc",
            "/sys",
            "/run",
            "/etc/hosts",
            "/etc/hostname",
            "/etc/resolv.conf",
        ];
        let docker = self.docker().await?;
        let both = async {
            tokio::try_join!(
                docker.container_changes(id),
                docker.inspect_container(id, None)
            )
        };
        let (changes, details) = self
            .slow(both)
            .await?
            .map_err(|error| self.failed("list the container's changes", error))?;
        let mounts = details
            .mounts
            .into_iter()
            .flatten()
            .filter_map(|mount| mount.destination);
        let hidden: Vec<String> = mounts.chain(ENGINES_OWN.map(String::from)).collect();
        let added = changes
            .into_iter()
            .flatten()
            .filter(|change| change.kind == ChangeType::_1)
            .map(|change| change.path);
        Ok(added
            .filter(|path| {
                !hidden
                    .iter()
                    .any(|mount| Path::new(path).starts_with(mount))
            })
            .collect())
    }

    /// Unpacks a tar archive over the container's filesystem.
    pub async fn upload(&self, id: &str, archive: tokio::fs::File) -> Result<()> {
        let options = UploadToContainerOptions {
            path: "/".into(),
            ..Default::default()
        };
        let body = bollard::body_try_stream(tokio_util::io::ReaderStream::with_capacity(
            archive,
            1 << 20,
        ));
        self.slow(
            self.docker()
                .await?
                .upload_to_container(id, Some(options), body),
        )
        .await?
        .map_err(|error| self.failed("add files to an image", error))
    }

    /// Writes the container's filesystem as one tar archive.
    pub async fn export(
        &self,
        id: &str,
        mut sink: impl tokio::io::AsyncWrite + Unpin,
    ) -> Result<()> {
        let mut chunks = self.docker().await?.export_container(id);
        let unwritable = |error| Error::io("store an image", &error);
        while let Some(chunk) = self.slow(chunks.next()).await? {
            sink.write_all(&chunk.map_err(|error| self.failed("export an image", error))?)
                .await
                .map_err(unwritable)?;
        }
        sink.flush().await.map_err(unwritable)
    }

    /// The labels of each container with `label` that exits, from now until the engine goes away.
    pub async fn exits(
        &self,
        label: String,
    ) -> Result<impl Stream<Item = HashMap<String, String>> + use<>> {
        let filters = [("type", "container".into()), ("label", label)];
        let filters = Some(
            filters
                .into_iter()
                .map(|(key, value)| (key.into(), vec![value]))
                .collect(),
        );
        let events = self.docker().await?.events(Some(EventsOptions {
            filters,
            ..Default::default()
        }));
        Ok(events
            .take_while(|event| std::future::ready(event.is_ok()))
            .filter_map(|event| {
                let exit = event
                    .ok()
                    .filter(|event| matches!(event.action.as_deref(), Some("die" | "died")));
                std::future::ready(exit.and_then(|event| event.actor?.attributes))
            }))
    }

    /// Runs `argv` in the container, and returns a socket that is its standard input and output.
    pub async fn exec(&self, id: &str, user: String, argv: Vec<String>) -> Result<UnixStream> {
        let docker = self.docker().await?;
        let failed = |error| self.failed("enter the container", error);
        let config = ExecConfig {
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            user: Some(user),
            cmd: Some(argv),
            ..Default::default()
        };
        let exec = self
            .quick(docker.create_exec(id, config))
            .await?
            .map_err(failed)?;
        let StartExecResults::Attached {
            mut output,
            mut input,
        } = self
            .quick(docker.start_exec(&exec.id, None))
            .await?
            .map_err(failed)?
        else {
            return Err(Error::new(
                ErrorKind::Engine,
                "the engine did not attach to the relay",
            ));
        };
        let (ours, theirs) =
            UnixStream::pair().map_err(|error| Error::io("make a socket", &error))?;
        let (mut reader, mut writer) = ours.into_split();
        tokio::spawn(async move {
            let _ = tokio::io::copy_buf(
                &mut tokio::io::BufReader::with_capacity(1 << 18, &mut reader),
                &mut input,
            )
            .await;
            input.shutdown().await
        });
        tokio::spawn(async move {
            while let Some(Ok(LogOutput::StdOut { message })) = output.next().await
                && writer.write_all(&message).await.is_ok()
            {}
        });
        Ok(theirs)
    }
}

/// We check that every source exists, so an engine that misses one looks at another filesystem.
fn explain_mounts(error: Error) -> Error {
    let symptoms = [
        "bind source path does not exist",
        "statfs ",
        "/.napbox/watchdog: no such file",
    ];
    if symptoms
        .iter()
        .any(|symptom| error.message.contains(symptom))
    {
        elsewhere(&error.message)
    } else {
        error
    }
}
