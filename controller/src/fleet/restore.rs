//! Making a sandbox from a checkpoint, or from another sandbox.

use std::fs;

use super::{
    Created, Fleet, Mode, Outcome,
    cell::Provisions,
    checkpoints::{Held, Manifest, PACKAGES_PART, PARTS, copy_parts},
    home::{SANDBOXES, make_folder},
    rebuild::Origin,
    record::Record,
};
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    spec::{Options, Spec},
    streams::blocking,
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

impl Fleet {
    /// Makes the sandbox `name` from a checkpoint, with `options` laid over its spec. If that sandbox exists
    /// and came from this checkpoint, it is reused as it is now; any other is an error, unless `replace`.
    pub async fn restore(&self, name: &str, tag: &str, options: &Options, replace: bool) -> Result<Created> {
        self.restore_over(name, tag, options, Overwrite { replace, force: false }).await
    }

    /// As [`Self::restore`] with `replace`, and stops whatever runs in the sandbox that it replaces.
    pub async fn restore_forcibly(&self, name: &str, tag: &str, options: &Options) -> Result<Created> {
        self.restore_over(name, tag, options, Overwrite { replace: true, force: true }).await
    }

    pub(crate) async fn restore_over(
        &self,
        name: &str,
        tag: &str,
        options: &Options,
        overwrite: Overwrite,
    ) -> Result<Created> {
        let folder = self.home().sandbox(name)?;
        let source = self.hold(tag).await?;
        if !overwrite.replace && fs::read_to_string(folder.join(ORIGIN)).is_ok_and(|key| key == source.key) {
            return self.converge(name, options, Mode::Amend, overwrite.force).await;
        }
        let manifest = source.manifest()?;
        let spec = self.spec_from(&manifest, options).await?;
        if !overwrite.replace {
            self.check_unused(name).await?;
        }
        let owner = self.admit(&spec).await?.on_host();
        self.check_free_disk()?;
        let copy = self.new_checkpoint().await?;
        let made = async {
            let turn = self.turn_to_read(&source).await?;
            let parts = PARTS.map(|part| (source.folder.join(part), part));
            let into = copy.folder.clone();
            blocking(move || copy_parts(&parts, &into, owner)).await?;
            drop(turn);
            self.adopt(name, &copy, (spec, &manifest), overwrite).await
        };
        let created = self.tidy(made.await, copy).await?;
        fs::write(folder.join(ORIGIN), &source.key).doing("write to", &folder)?;
        Ok(created)
    }

    /// Makes `new` an independent copy of a sandbox's files and spec. The original's processes carry on.
    pub async fn fork(&self, name: &str, new: &str) -> Result<Created> {
        self.check_unused(new).await?;
        self.check_free_disk()?;
        let held = self.new_checkpoint().await?;
        let made = async {
            let manifest = self.capture(name, "", &held).await?;
            let spec = self.spec_from(&manifest, &Options::new()).await?;
            self.adopt(new, &held, (spec, &manifest), Overwrite::default()).await
        };
        self.tidy(made.await, held).await
    }

    async fn spec_from(&self, manifest: &Manifest, options: &Options) -> Result<Spec> {
        if options.source().is_some() || options.workspace.is_some() || !options.install.is_empty() {
            return Err(Error::invalid("a checkpoint brings its own image, packages and workspace")
                .fix("make the sandbox first, and change it with `napbox update`"));
        }
        let emulated = self.settings().emulate_microvm;
        self.resolve(&self.anchored(options)?, Spec { emulated, ..manifest.spec.clone() }).await
    }

    async fn check_unused(&self, name: &str) -> Result<()> {
        match self.read_record(name).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(taken(name)),
        }
    }

    /// Makes a sandbox of the files in `held`, which it takes away.
    async fn adopt(
        &self,
        name: &str,
        held: &Held,
        (spec, manifest): (Spec, &Manifest),
        overwrite: Overwrite,
    ) -> Result<Created> {
        let folder = self.home().sandbox(name)?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        match self.record(name).await? {
            Some(_) if !overwrite.replace => return Err(taken(name)),
            Some(record) => {
                if let Some(old) = self.cell(name, &record) {
                    self.halt_for_rebuild(&old, overwrite.force, &["it is to be replaced".into()]).await?;
                }
                self.erase(name).await?;
            }
            None => self.home().discard(&folder).await?,
        }
        // All files arrive in one step, so a kill never leaves a sandbox with half of them.
        let staged = held.folder.join("staged");
        make_folder(&staged, 0o755)?;
        for part in PARTS.iter().filter(|part| **part != PACKAGES_PART && held.folder.join(part).exists()) {
            fs::rename(held.folder.join(part), staged.join(part)).doing("move", &held.folder)?;
        }
        Record::new(spec.clone(), None).save(&staged)?;
        fs::rename(&staged, self.home().prepare(SANDBOXES, name)?).doing("make", &folder)?;
        let packages = held.folder.join(PACKAGES_PART);
        make_folder(&packages, 0o755)?;
        let provisions =
            Provisions { is_checkpoint: true, ..Provisions::new(manifest.image.clone(), vec![packages]) };
        let cell = self.rebuild(name, None, spec, Origin::Checkpoint(provisions), false, &[]).await?;
        Ok(self.announce((cell, Outcome::Created, Vec::new())))
    }
}

fn taken(name: &str) -> Error {
    Error::invalid(format!("a sandbox named {name} exists already"))
        .fix("choose another name, or remove it first")
}
