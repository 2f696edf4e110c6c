//! Exporting and importing checkpoints.

use std::{
    fs,
    io::{Read, Write},
};

use tokio_util::io::ReaderStream;

use super::{
    Checkpoint, Fleet,
    archive::{ROOTFS, pack, parse_manifest, unpack},
    checkpoints::{Manifest, TAGS},
    images::Image,
    packages::custom_reference,
    stored::Versioned,
};
use crate::{
    engine::ImageDetails,
    error::{Doing, Error, Result},
    spec::{Network, Source, Spec, User},
    streams::{self, Chunks},
};

impl Checkpoint {
    /// What an archive's `manifest.json` says, to look at before importing it.
    pub fn from_manifest(json: &[u8]) -> Result<Self> {
        parse_manifest(json)
            .map(Self::from)
            .map_err(|error| Error::invalid(format!("not a checkpoint's manifest: {error}")))
    }
}

impl Fleet {
    /// Writes a checkpoint as one archive, which another host can import without having its image.
    pub async fn export_checkpoint(&self, tag: &str, sink: impl Write + Send + 'static) -> Result<()> {
        streams::into_writer(self.export_chunks(tag).await?, sink, "write the archive".into()).await
    }

    pub(crate) async fn export_chunks(&self, tag: &str) -> Result<Chunks> {
        let held = self.hold(tag).await?;
        let manifest = Manifest { tag: tag.into(), ..held.manifest()? };
        let scratch = self.new_checkpoint().await?;
        let path = scratch.folder.join(ROOTFS);
        let flattened = self.flatten(&manifest.image.id, &path).await;
        let rootfs =
            self.tidy(flattened.and_then(|()| fs::File::open(&path).doing("read", &path)), scratch).await?;
        let turn = self.turn_to_read(&held).await?;
        Ok(streams::from_writer(move |sink| {
            let _turn = turn;
            let held = held;
            pack(sink, &manifest, rootfs, &held.folder).doing("write", "the archive".as_ref())
        }))
    }

    /// Reads an archive in as a checkpoint, under `tag` or else the tag that it was exported with. It comes
    /// with no mounts, no network, this host's deadlines and at least this host's usual isolation.
    pub async fn import_checkpoint(
        &self,
        source: impl Read + Send + 'static,
        tag: Option<&str>,
    ) -> Result<Checkpoint> {
        self.import_chunks(streams::from_reader(source, "read the archive".into()), tag).await
    }

    pub(crate) async fn import_chunks(&self, archive: Chunks, tag: Option<&str>) -> Result<Checkpoint> {
        tag.map(|tag| self.home().named(TAGS, tag)).transpose()?;
        self.check_free_disk()?;
        let (held, limit) = (self.new_checkpoint().await?, self.settings().max_import);
        let imported = async {
            let folder = held.folder.clone();
            let theirs = streams::into_reader(archive, move |source| unpack(source, &folder, limit)).await?;
            let here = &self.engine().traits().await?.architecture;
            if let Some(other) = theirs.architecture.as_ref().filter(|other| *other != here) {
                let message =
                    format!("the archive holds programs for {other:?}, and this engine runs {here}");
                return Err(Error::invalid(message)
                    .fix("import it on a host of its own kind, and move its files with `napbox cp`"));
            }
            // Unless the user names it, an archive does not get to pick which checkpoint it replaces.
            if tag.is_none() && self.tags().contains(&theirs.tag) {
                return Err(Error::invalid(format!("a checkpoint is tagged {} already", theirs.tag))
                    .fix("name a tag with --tag"));
            }
            let tag = tag.map_or(theirs.tag, String::from);
            self.home().named(TAGS, &tag)?;
            let reference = custom_reference(&held.key);
            let spec = self.disarm(theirs.spec, &reference);
            spec.check()?;
            let rootfs = held.folder.join(ROOTFS);
            let file = tokio::fs::File::open(&rootfs).await.doing("read", &rootfs)?;
            self.engine().import(&reference, ReaderStream::with_capacity(file, 1 << 20)).await?;
            fs::remove_file(&rootfs).doing("remove", &rootfs)?;
            let id = self.engine().image(&reference).await?.map(|image| image.id).unwrap_or_default();
            let env = theirs.image.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
            let image = Image::from(ImageDetails { id, env, layers: 1 });
            let manifest = Manifest { format: Manifest::FORMAT, tag, spec, image, ..theirs };
            self.publish(&held, &manifest).await.map(|()| manifest.into())
        };
        self.tidy(imported.await, held).await
    }

    fn disarm(&self, theirs: Spec, reference: &str) -> Spec {
        let Spec {
            memory, cpus, pids, shm, disk, packages, env, labels, read_only, isolation, source, ..
        } = theirs;
        let ours = Spec { network: Network::None, user: User::Sandbox, ..self.default_spec() };
        // Another host's image name would have this one pull whatever the archive chose.
        let source = source.runtime().map_or_else(|| Source::Image(reference.into()), Source::Runtime);
        Spec {
            source,
            memory,
            cpus,
            pids,
            shm,
            disk,
            packages,
            env,
            labels,
            read_only,
            isolation: isolation.max(ours.isolation),
            ..ours
        }
    }
}
