//! The baseline: what other tools do, through the engine's API.

use bollard::{
    Docker,
    exec::StartExecResults,
    models::{ContainerCreateBody, ContainerUpdateBody, ExecConfig, HostConfig},
    query_parameters::RemoveContainerOptions,
};
use futures_util::StreamExt;
use napbox::{Runtime, Size};

use crate::rig::{image, middle, once};

pub struct Engine(pub Docker);

impl Engine {
    pub async fn connect() -> Self {
        Self(
            Docker::connect_with_defaults()
                .unwrap()
                .negotiate_version()
                .await
                .unwrap(),
        )
    }

    /// Runs `true`, reads its output and gets its status.
    pub async fn exec(&self, container: &str) {
        let config = ExecConfig {
            cmd: Some(vec!["true".into()]),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let id = self.0.create_exec(container, config).await.unwrap().id;
        let StartExecResults::Attached { output, .. } = self.0.start_exec(&id, None).await.unwrap()
        else {
            panic!("not attached")
        };
        output.count().await;
        assert_eq!(self.0.inspect_exec(&id).await.unwrap().exit_code, Some(0));
    }

    pub async fn set_memory(&self, container: &str, memory: Size) {
        let bytes = Some(i64::try_from(memory.as_bytes()).unwrap());
        let update = ContainerUpdateBody {
            memory: bytes,
            memory_swap: bytes,
            ..Default::default()
        };
        self.0.update_container(container, update).await.unwrap();
    }

    /// The median time to create and start a container with napbox's default limits, and run a
    /// command in it.
    pub async fn cold_start(&self, rounds: u32) -> f64 {
        let host_config = HostConfig {
            memory: Some(512 << 20),
            memory_swap: Some(512 << 20),
            nano_cpus: Some(1_000_000_000),
            pids_limit: Some(512),
            network_mode: Some("none".into()),
            cap_drop: Some(vec!["ALL".into()]),
            security_opt: Some(vec!["no-new-privileges".into()]),
            ..Default::default()
        };
        let body = ContainerCreateBody {
            image: Some(image(Runtime::Bash)),
            cmd: Some(vec!["sleep".into(), "60".into()]),
            host_config: Some(host_config),
            ..Default::default()
        };
        let mut times = Vec::new();
        for _ in 0..rounds {
            let mut id = String::new();
            let start = async {
                id = self
                    .0
                    .create_container(None, body.clone())
                    .await
                    .unwrap()
                    .id;
                self.0.start_container(&id, None).await.unwrap();
                self.exec(&id).await;
            };
            times.push(once(start).await);
            self.0
                .remove_container(
                    &id,
                    Some(RemoveContainerOptions {
                        force: true,
                        ..Default::default()
                    }),
                )
                .await
                .unwrap();
        }
        middle(times)
    }
}
