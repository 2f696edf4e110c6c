//! Installing gVisor, and registering it with Docker.

use std::time::Duration;

use super::{remedy::Step, setup::Worker};
use crate::{
    Command, Isolation, Options, Place, Run, Runtime,
    backend::engine::RUNSC,
    error::{Error, ErrorKind, Result},
};

const INSTALLED: &str = "/usr/local/bin/runsc";

impl<F: FnMut(&Step) -> bool> Worker<'_, F> {
    pub async fn ensure_gvisor(&mut self) -> Result<()> {
        let profile = self.fleet.backend.engine.probe().await?;
        if profile.runtimes.contains_key(RUNSC) {
            return Ok(());
        }
        if profile.podman || profile.rootless {
            return Err(Error::new(
                ErrorKind::IsolationUnavailable,
                "setup registers gVisor only with a rootful Docker",
            ));
        }
        let program = self.usable_runsc().await?;
        self.register(program, &[]).await?;
        let trial = Run::command(Command::new(["true"])).options(
            Options::new()
                .runtime(Runtime::Bash)
                .isolation(Isolation::Gvisor),
        );
        if self.print {
            return Ok(());
        }
        match self.fleet.run(trial.place(Place::Fresh)).await {
            // On a kernel newer than itself, it takes every network namespace for the host's.
            Err(error) if error.message.contains("root network namespace") => {
                self.register(program, &["--network=none"]).await
            }
            outcome => outcome.map(drop),
        }
    }

    /// The host's own, unless that is Debian 12's, under which the `ls` of a newer system fails.
    /// Otherwise Debian 13's, which is one static file and so suits any host.
    async fn usable_runsc(&mut self) -> Result<&'static str> {
        let version = tokio::process::Command::new(RUNSC)
            .arg("--version")
            .output()
            .await;
        if version.is_ok_and(|output| !String::from_utf8_lossy(&output.stdout).contains("2022")) {
            return Ok(RUNSC);
        }
        let download = self.fleet.backend.state.root().join(RUNSC);
        self.done.push(format!(
            "# fetch Debian 13's runsc to {}",
            download.display()
        ));
        if !self.print {
            self.ensure_base().await?;
            let options = Options::new()
                .runtime(Runtime::Bash)
                .isolation(Isolation::Container)
                .install(RUNSC.parse()?);
            let copy = Run::command(Command::new(["cp", "/usr/bin/runsc", "."]))
                .copy_out(RUNSC, &download);
            self.fleet
                .run(copy.options(options).place(Place::Fresh))
                .await?;
        }
        let installed = self
            .run(
                self.facts.as_root([
                    "install",
                    "-m",
                    "755",
                    &download.display().to_string(),
                    INSTALLED,
                ]),
                None,
            )
            .await;
        let _ = std::fs::remove_file(download);
        installed.map(|()| INSTALLED)
    }

    async fn register(&mut self, program: &str, flags: &[&str]) -> Result<()> {
        for step in self.facts.register_runsc(program, flags) {
            self.run(step, None).await?;
        }
        for _ in 0..50 {
            let registered = self
                .fleet
                .backend
                .engine
                .probe()
                .await?
                .runtimes
                .remove(RUNSC);
            if self.print
                || registered
                    .is_some_and(|all| flags.iter().all(|flag| all.iter().any(|it| it == flag)))
            {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Error::new(
            ErrorKind::IsolationUnavailable,
            "Docker has not taken up runsc",
        )
        .fix("restart Docker"))
    }
}
