//! Exporting and importing checkpoints.

use std::fs::{self, File};

use super::{
    Checkpoint, Checkpoints,
    archive::{ROOTFS, pack, unpack},
    manifest::Manifest,
    tags::Pinned,
};
use crate::{
    backend::Backend,
    error::{Doing, Error, Result},
    images::custom_reference,
    spec::{Image, Network, Source, Spec, User, stored::Versioned},
    streams::{self, Chunks},
};

impl Checkpoints {
    pub async fn export(&self, tag: &str) -> Result<Chunks> {
        let pinned = self.pin(tag).await?;
        let manifest = Manifest {
            tag: tag.into(),
            ..Manifest::load(&pinned.folder)?
        };
        let rootfs = self.flattened(&manifest.image).await?;
        let turn = self.turn_to_read(&pinned).await?;
        Ok(streams::from_writer(move |sink| {
            let packed = pack(sink, &manifest, rootfs, &pinned.folder);
            drop(turn);
            drop(pinned);
            packed.doing("write", "the archive".as_ref())
        }))
    }

    /// An image's files as a tar archive that has no name.
    async fn flattened(&self, image: &Image) -> Result<File> {
        let scratch = self.pin_new().await?;
        let path = scratch.folder.join(ROOTFS);
        let exported = self.sandboxes.images.export(image, &path).await;
        let opened = exported.and_then(|()| File::open(&path).doing("read", &path));
        self.unpin(scratch).await;
        opened
    }

    pub async fn import(&self, archive: Chunks, tag: Option<&str>) -> Result<Checkpoint> {
        if let Some(tag) = tag {
            self.check_tag(tag)?;
        }
        self.backend.check_room()?;
        let pinned = self.pin_new().await?;
        let imported = self.import_into(&pinned, archive, tag).await;
        self.unpin(pinned).await;
        imported
    }

    async fn import_into(
        &self,
        pinned: &Pinned,
        archive: Chunks,
        tag: Option<&str>,
    ) -> Result<Checkpoint> {
        let folder = pinned.folder.clone();
        let limit = self.backend.settings.max_import;
        let theirs =
            streams::into_reader(archive, move |source| unpack(source, &folder, limit)).await?;
        self.check_architecture(&theirs).await?;
        let tag = match tag {
            Some(tag) => tag.to_owned(),
            None => self.own_tag(theirs.tag)?,
        };
        let spec = self.disarm(theirs.spec, &pinned.key);
        spec.check()?;
        let rootfs = pinned.folder.join(ROOTFS);
        let id = self.sandboxes.images.import(&rootfs, &pinned.key).await?;
        fs::remove_file(&rootfs).doing("remove", &rootfs)?;
        let image = Image::new(id, theirs.image.env);
        self.publish(
            pinned,
            Manifest {
                format: Manifest::FORMAT,
                tag,
                spec,
                image,
                ..theirs
            },
        )
        .await
    }

    async fn check_architecture(&self, theirs: &Manifest) -> Result<()> {
        let here = &self.backend.engine.profile().await?.architecture;
        let Some(other) = theirs.architecture.as_ref().filter(|other| *other != here) else {
            return Ok(());
        };
        let message =
            format!("the archive holds programs for {other:?}, and this engine runs {here}");
        Err(Error::invalid(message)
            .fix("import it on a host of its own kind, and move its files with `napbox cp`"))
    }

    /// An archive does not get to pick which checkpoint it replaces.
    fn own_tag(&self, tag: String) -> Result<String> {
        self.check_tag(&tag)?;
        if self.key_of(&tag).is_some() {
            return Err(
                Error::invalid(format!("a checkpoint is tagged {tag} already"))
                    .fix("name a tag with --tag"),
            );
        }
        Ok(tag)
    }

    /// Takes from another host's spec only what gives no access to this one.
    fn disarm(&self, theirs: Spec, key: &str) -> Spec {
        let ours = self.backend.settings.default_spec();
        Spec {
            // Another host's image name would have this one pull whatever the archive chose.
            source: match theirs.source {
                Source::Runtime(runtime) => Source::Runtime(runtime),
                Source::Image(_) => Source::Image(custom_reference(key)),
            },
            memory: theirs.memory,
            cpus: theirs.cpus,
            pids: theirs.pids,
            shm: theirs.shm,
            disk: theirs.disk,
            packages: theirs.packages,
            env: theirs.env,
            labels: theirs.labels,
            read_only: theirs.read_only,
            isolation: theirs.isolation.max(ours.isolation),
            network: Network::None,
            user: User::Sandbox,
            ..ours
        }
    }
}
