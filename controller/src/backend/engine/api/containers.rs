//! The engine's calls on containers.

use std::{collections::HashMap, path::Path, time::Duration};

use bollard::{
    container::LogOutput,
    exec::StartExecResults,
    models::{ChangeType, ContainerSummaryStateEnum, ExecConfig},
    query_parameters::{
        ContainerArchiveInfoOptions, CreateContainerOptions, EventsOptions, ListContainersOptions,
        RemoveContainerOptions, StopContainerOptions, UploadToContainerOptions,
    },
};
use futures_util::{Stream, StreamExt};
use tokio::{io::AsyncWriteExt, net::UnixStream};

use super::{Blueprint, Engine, Limits, elsewhere, status};
use crate::{
    backend::RunState,
    error::{Error, ErrorKind, Result},
};

#[derive(Debug, Clone)]
pub(crate) struct Summary {
    pub id: String,
    pub labels: HashMap<String, String>,
    pub running: bool,
}

impl Engine {
    /// Returns the new container's id.
    pub async fn create(&self, blueprint: Blueprint) -> Result<String> {
        tracing::debug!("creating the container {}", blueprint.name);
        let options = CreateContainerOptions {
            name: Some(blueprint.name.clone()),
            ..Default::default()
        };
        let body = blueprint.into_body(self.profile().await?)?;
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
