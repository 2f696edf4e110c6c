//! Taking a checkpoint.

use std::time::SystemTime;

use futures_util::FutureExt;
use napbox_protocol::messages::Request;

use super::{
    Checkpoint, Checkpoints,
    manifest::Manifest,
    parts::{PACKAGES, Part, copy_parts},
    tags::Pinned,
};
use crate::{
    backend::{
        Backend, Deployed, RunState,
        engine::kit::{TEMPORARY, VAR_TMP},
    },
    error::{Error, ErrorKind, Result},
    ids::random_id,
    link::{Command, Exit, Link, Process},
    spec::{Image, Isolation, Record, Spec, stored::Versioned},
};

impl Checkpoints {
    pub async fn take(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        self.check_tag(tag)?;
        self.backend.check_room()?;
        let pinned = self.pin_new().await?;
        let saved = match self.capture(name, tag, &pinned).await {
            Ok(manifest) => self.publish(&pinned, manifest).await,
            Err(error) => Err(error),
        };
        self.unpin(pinned).await;
        saved
    }

    /// Saves the sandbox's image and files into `pinned`.
    pub(super) async fn capture(&self, name: &str, tag: &str, pinned: &Pinned) -> Result<Manifest> {
        let mut locked = self.sandboxes.lock(name).await?;
        let record = locked.read_existing().await?;
        let folder = self.backend.folder_of(name);
        let workspace = record.spec.workspace.clone().unwrap_or(folder.workspace());
        let parts = vec![
            Part {
                name: "workspace",
                source: workspace,
            },
            Part {
                name: "home",
                source: folder.home(),
            },
        ];
        let image = match self.with_instance(name, &record).await? {
            Some(sandbox) => self.capture_deployed(&sandbox, parts, pinned).await?,
            None => self.capture_retired(&record.spec, parts, pinned).await?,
        };
        Ok(Manifest {
            format: Manifest::FORMAT,
            tag: tag.into(),
            sandbox: name.into(),
            created_at: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            spec: Spec {
                workspace: None,
                ..record.spec
            },
            image,
            architecture: Some(self.backend.engine.profile().await?.architecture.clone()),
        })
    }

    async fn with_instance(&self, name: &str, record: &Record) -> Result<Option<Deployed>> {
        let Some(sandbox) = Deployed::of(name, record) else {
            return Ok(None);
        };
        self.backend.check_is_here(&sandbox).await?;
        self.backend.check_commits().await?;
        let is_gone = self.backend.state(&sandbox.instance.id).await? == RunState::Gone;
        Ok((!is_gone).then_some(sandbox))
    }

    async fn capture_retired(
        &self,
        spec: &Spec,
        mut parts: Vec<Part>,
        pinned: &Pinned,
    ) -> Result<Image> {
        let images = &self.sandboxes.images;
        let provisions = images
            .build(spec, images.resolve(&spec.source).await?)
            .await?;
        for source in provisions.installs {
            parts.push(Part {
                name: PACKAGES,
                source,
            });
        }
        copy_parts(parts, &pinned.folder, None).await?;
        let id = images.keep(&provisions.image, &pinned.key).await?;
        Ok(Image {
            id,
            ..provisions.image
        })
    }

    async fn capture_deployed(
        &self,
        sandbox: &Deployed,
        mut parts: Vec<Part>,
        pinned: &Pinned,
    ) -> Result<Image> {
        let kit = self.backend.container_of(sandbox).kit();
        for name in TEMPORARY
            .map(|temporary| temporary.part)
            .into_iter()
            .chain([PACKAGES])
        {
            parts.push(Part {
                name,
                source: kit.join(name),
            });
        }
        self.check_visible(sandbox).await?;
        // The processes stay still until this connection is dropped.
        let frozen = self.sandboxes.link(sandbox).open(&Request::Freeze).await?;
        if frozen.is_none() {
            self.backend.stop(&sandbox.instance.id).await?;
        }
        let (captured, copied) = tokio::join!(
            self.sandboxes.images.capture(sandbox, &pinned.key),
            copy_parts(parts, &pinned.folder, sandbox.instance.owner.on_host()),
        );
        let id = captured?;
        copied?;
        // The watchdog hangs up only if a deadline has stopped the sandbox, and its processes have
        // then moved.
        if let Some(mut frozen) = frozen
            && frozen.frames.next().now_or_never().is_some()
        {
            let message = format!("{} stopped during the checkpoint", sandbox.name);
            return Err(Error::new(ErrorKind::Lost, message).fix("take it again"));
        }
        Ok(Image {
            id,
            ..sandbox.instance.image.clone()
        })
    }

    /// Another runtime may keep the root filesystem's changes to itself, as gVisor's overlay does,
    /// and a commit would then hold none of them.
    async fn check_visible(&self, sandbox: &Deployed) -> Result<()> {
        let spec = &sandbox.spec;
        let has_other_runtime = spec.isolation == Isolation::Gvisor || spec.oci_runtime.is_some();
        if spec.read_only || !has_other_runtime {
            return Ok(());
        }
        // A folder that anyone may write, and that is no mount.
        let is_var_tmp_mounted = self
            .backend
            .container_of(sandbox)
            .kit()
            .join(VAR_TMP.part)
            .is_dir();
        let folder = if is_var_tmp_mounted {
            "/run/lock"
        } else {
            VAR_TMP.path
        };
        let probe = format!("{folder}/.napbox-{}", random_id());
        let link = self.sandboxes.link(sandbox);
        if run(&link, Command::new(["touch", &probe])).await?.is_none() {
            return Ok(());
        }
        let is_visible = self
            .backend
            .engine
            .has_file(&sandbox.instance.id, &probe)
            .await?;
        run(&link, Command::new(["rm", &probe])).await?;
        if is_visible {
            return Ok(());
        }
        let message = "the runtime hides the root filesystem's changes from the engine, \
         so a checkpoint would lack them";
        Err(Error::new(ErrorKind::Engine, message)
            .fix("register runsc with --overlay2=none, or use --read-only"))
    }
}

/// There is no exit if the sandbox takes no work.
async fn run(link: &Link, command: Command) -> Result<Option<Exit>> {
    match Process::start(link, &command).await? {
        Some(mut started) => Ok(Some(started.process.wait().await?)),
        None => Ok(None),
    }
}
