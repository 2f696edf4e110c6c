//! Making a sandbox from a checkpoint, or from another sandbox.

use std::fs;

use super::{
    Checkpoints,
    manifest::Manifest,
    parts::{PACKAGES, PARTS, Part, copy_parts},
    tags::Pinned,
};
use crate::{
    backend::{
        Backend, Provisions,
        engine::{
            FileStore,
            state::{SANDBOXES, make_folder},
        },
    },
    error::{Doing, Error, ErrorKind, Result},
    sandboxes::{Created, Mode, Origin},
    spec::{Image, Options, Record, Spec},
};

/// In a sandbox's folder: the key of the checkpoint that it was made from.
const ORIGIN: &str = "origin";

/// What may become of a sandbox that has the name already.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Overwrite {
    /// It is deleted first.
    pub replace: bool,
    /// What runs in it is stopped, if need be.
    pub force: bool,
}

/// A sandbox that is to be made of files that are nobody's yet.
struct Adoption<'a> {
    name: &'a str,
    files: &'a Pinned,
    spec: Spec,
    image: Image,
    overwrite: Overwrite,
}

impl Checkpoints {
    pub async fn restore(
        &self,
        name: &str,
        tag: &str,
        options: &Options,
        overwrite: Overwrite,
    ) -> Result<Created> {
        let origin_file = self.backend.state.sandbox(name)?.join(ORIGIN);
        let source = self.pin(tag).await?;
        if !overwrite.replace && fs::read_to_string(&origin_file).is_ok_and(|key| key == source.key)
        {
            return self
                .sandboxes
                .converge(name, options, Mode::Amend, overwrite.force.into())
                .await;
        }
        let manifest = Manifest::load(&source.folder)?;
        let spec = self.admit(&manifest, options).await?;
        if !overwrite.replace {
            self.check_unused(name).await?;
        }
        self.backend.check_room()?;
        let copy = self.pin_new().await?;
        let created = match self.copy_files(&source, &copy, &spec).await {
            Ok(()) => {
                self.adopt(Adoption {
                    name,
                    files: &copy,
                    spec,
                    image: manifest.image,
                    overwrite,
                })
                .await
            }
            Err(error) => Err(error),
        };
        self.unpin(copy).await;
        let created = created?;
        fs::write(&origin_file, &source.key).doing("write", &origin_file)?;
        Ok(created)
    }

    pub async fn fork(&self, name: &str, new: &str) -> Result<Created> {
        self.check_unused(new).await?;
        self.backend.check_room()?;
        let files = self.pin_new().await?;
        let created = async {
            let manifest = self.capture(name, "", &files).await?;
            let spec = self.admit(&manifest, &Options::new()).await?;
            let overwrite = Overwrite::default();
            self.adopt(Adoption {
                name: new,
                files: &files,
                spec,
                image: manifest.image,
                overwrite,
            })
            .await
        };
        let created = created.await;
        self.unpin(files).await;
        created
    }

    async fn admit(&self, manifest: &Manifest, options: &Options) -> Result<Spec> {
        if options.source().is_some() || options.workspace.is_some() || !options.install.is_empty()
        {
            return Err(Error::invalid(
                "a checkpoint brings its own image, packages and workspace",
            )
            .fix("make the sandbox first, and change it with `napbox update`"));
        }
        let base = Spec {
            emulated: self.backend.settings.emulate_microvm,
            ..manifest.spec.clone()
        };
        let spec = self.backend.resolve(options, base).await?;
        self.backend.admit(&spec).await?;
        Ok(spec)
    }

    async fn check_unused(&self, name: &str) -> Result<()> {
        match self.sandboxes.record(name).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(taken(name)),
        }
    }

    async fn copy_files(&self, source: &Pinned, copy: &Pinned, spec: &Spec) -> Result<()> {
        let owner = self.backend.owner_of(spec).await?.on_host();
        let _turn = self.turn_to_read(source).await?;
        let parts = PARTS.map(|name| Part {
            name,
            source: source.folder.join(name),
        });
        copy_parts(parts.into(), &copy.folder, owner).await
    }

    async fn adopt(
        &self,
        Adoption {
            name,
            files,
            spec,
            image,
            overwrite,
        }: Adoption<'_>,
    ) -> Result<Created> {
        let mut locked = self.sandboxes.lock(name).await?;
        match locked.read().await? {
            Some(_) if !overwrite.replace => return Err(taken(name)),
            Some(_) => {
                self.sandboxes
                    .vacate(&mut locked, overwrite.force.into())
                    .await?
            }
            None => locked.delete().await?,
        }
        // All files arrive in one step, so a kill never leaves a sandbox with half of them.
        let staged = files.folder.join("staged");
        make_folder(&staged, 0o755)?;
        for part in PARTS.into_iter().filter(|part| *part != PACKAGES) {
            let source = files.folder.join(part);
            if source.exists() {
                fs::rename(&source, staged.join(part)).doing("move", &source)?;
            }
        }
        FileStore::write_into(&staged, &Record::retired(spec.clone()))?;
        let folder = self.backend.state.prepare(SANDBOXES, name)?;
        fs::rename(&staged, &folder).doing("make", &folder)?;
        locked.load().await?;

        let packages = files.folder.join(PACKAGES);
        make_folder(&packages, 0o755)?;
        let origin = Origin::Provisions(Provisions::captured(image, packages));
        let change = self.sandboxes.create(&mut locked, spec, origin).await?;
        Ok(self.sandboxes.hand_out(change))
    }
}

fn taken(name: &str) -> Error {
    Error::invalid(format!("a sandbox named {name} exists already"))
        .fix("choose another name, or remove it first")
}
