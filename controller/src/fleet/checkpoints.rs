//! Checkpoints: a sandbox's root filesystem, workspace and home at one moment, with its spec.
//!
//! Each is an image and a folder under a random key. A tag is a symlink to a key, so replacing one is a single
//! rename; whatever no tag names is debris for a sweep.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::SystemTime,
};

use napbox_watchdog::protocol::{Reply, Request};
use serde::{Deserialize, Serialize};

use super::{
    Created, Fleet, Mode, Outcome,
    cell::Cell,
    home::{Lock, SANDBOXES, make_folder, names_in, save_json},
    images::Image,
    packages::custom_reference,
    random_id,
};
use crate::{
    error::{Doing, Error, ErrorKind, Result, blocking},
    sandbox::{Command, Connection, Copier, Process, open_folder, remove_tree, unexpected},
    spec::{Isolation, Options, Spec, check_name},
};

pub(super) const CHECKPOINTS: &str = "checkpoints";
pub(super) const TAGS: &str = "tags";
pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const FORMAT: u32 = 1;
/// The folders that a checkpoint holds beside its image.
pub(super) const PARTS: [&str; 4] = ["workspace", "home", "tmp", "packages"];
/// In a sandbox's folder: the key of the checkpoint that it was made from.
const ORIGIN: &str = "origin";

/// A saved sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its tag.
    pub tag: String,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// When, in RFC 3339.
    pub created_at: String,
    /// The spec that a sandbox made from it starts with.
    pub spec: Spec,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format: u32,
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
    pub image: Image,
}

/// A checkpoint's folder, locked against a sweep.
pub(super) struct Held {
    pub key: String,
    pub folder: PathBuf,
    _lock: Lock,
}

impl Held {
    pub fn manifest(&self) -> Result<Manifest> {
        read_manifest(&self.folder)
    }
}

fn read_manifest(folder: &Path) -> Result<Manifest> {
    let path = folder.join(MANIFEST);
    fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?)).doing("read", &path)
}

/// Copies each `(source, part)` into `folder`. Packages never change, so theirs are links.
fn copy_parts(parts: &[(PathBuf, &str)], folder: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    let into = open_folder(folder)?;
    parts.iter().filter(|(source, _)| source.exists()).try_for_each(|(source, part)| {
        let copier = Copier { owner, link: *part == "packages", heartbeat: None };
        copier.copy(&open_folder(source)?, ".".as_ref(), &into, part.as_ref()).doing("copy", source)
    })
}

impl Fleet {
    /// Saves a sandbox under `tag`. Its processes are held still meanwhile, and then carry on. An older
    /// checkpoint of that tag stays until the new one is whole.
    pub async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        check_name(tag)?;
        let held = self.new_checkpoint().await?;
        let saved = async {
            let manifest = self.capture(name, tag, &held).await?;
            self.publish(&held, &manifest).await.map(|()| manifest.checkpoint)
        };
        self.tidy(saved.await, held).await
    }

    /// Every checkpoint, by tag.
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        let read = |tag: String| {
            Some(Checkpoint {
                tag: tag.clone(),
                ..read_manifest(&self.home().path(TAGS, &tag)).ok()?.checkpoint
            })
        };
        self.home().names(TAGS).into_iter().filter(|tag| check_name(tag).is_ok()).filter_map(read).collect()
    }

    /// The checkpoint with this tag.
    pub fn find_checkpoint(&self, tag: &str) -> Result<Checkpoint> {
        self.checkpoints().into_iter().find(|it| it.tag == tag).ok_or_else(|| untagged(tag))
    }

    /// Removes a checkpoint. Sandboxes that were made from it are not affected.
    pub async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        let held = self.hold(tag).await?;
        let removed = fs::remove_file(self.home().path(TAGS, tag)).doing("remove", tag.as_ref());
        self.tidy(removed, held).await
    }

    /// Makes the sandbox `name` from a checkpoint, with `options` laid over its spec. If that sandbox exists
    /// and came from this checkpoint, it is reused as it is now; any other is an error, unless `replace`.
    pub async fn restore(&self, name: &str, tag: &str, options: &Options, replace: bool) -> Result<Created> {
        let (folder, source) = (self.home().sandbox(name)?, self.hold(tag).await?);
        if !replace && fs::read_to_string(folder.join(ORIGIN)).is_ok_and(|key| key == source.key) {
            return self.converge(name, options, Mode::Amend, false).await;
        }
        let manifest = source.manifest()?;
        let spec = self.spec_from(&manifest, options).await?;
        if !replace {
            self.check_unused(name).await?;
        }
        let (owner, copy) = (self.admit(&spec).await?.on_host(), self.new_checkpoint().await?);
        let made = async {
            let (parts, folder) = (PARTS.map(|part| (source.folder.join(part), part)), copy.folder.clone());
            blocking(move || copy_parts(&parts, &folder, owner)).await?;
            self.adopt(name, &copy, (spec, &manifest), replace).await
        };
        let created = self.tidy(made.await, copy).await?;
        fs::write(folder.join(ORIGIN), &source.key).doing("write to", &folder).map(|()| created)
    }

    /// Makes `new` an independent copy of a sandbox's files and spec. The original's processes carry on.
    pub async fn fork(&self, name: &str, new: &str) -> Result<Created> {
        self.check_unused(new).await?;
        let held = self.new_checkpoint().await?;
        let made = async {
            let manifest = self.capture(name, "", &held).await?;
            let spec = self.spec_from(&manifest, &Options::new()).await?;
            self.adopt(new, &held, (spec, &manifest), false).await
        };
        self.tidy(made.await, held).await
    }

    async fn spec_from(&self, manifest: &Manifest, options: &Options) -> Result<Spec> {
        if options.source().is_some() || options.workspace.is_some() || !options.install.is_empty() {
            return Err(Error::invalid("a checkpoint brings its own image, packages and workspace")
                .fix("make the sandbox first, and change it with `napbox update`"));
        }
        let emulated = self.settings().emulate_microvm;
        self.resolve(&self.anchored(options)?, Spec { emulated, ..manifest.checkpoint.spec.clone() }).await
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
        replace: bool,
    ) -> Result<Created> {
        let (folder, _lock) = (self.home().sandbox(name)?, self.home().lock(SANDBOXES, name).await?);
        match self.record(name).await? {
            Some(_) if !replace => return Err(taken(name)),
            Some(record) => {
                if let Some(old) = self.cell(name, &record) {
                    self.halt_for_rebuild(&old, false, &["it is to be replaced".into()]).await?;
                }
                self.erase(name).await?;
            }
            None => self.home().discard(&folder).await?,
        }
        // All files arrive in one step, so a kill never leaves a sandbox with half of them.
        let staged = held.folder.join("staged");
        make_folder(&staged, 0o755)?;
        for part in PARTS[..3].iter().filter(|part| held.folder.join(part).exists()) {
            fs::rename(held.folder.join(part), staged.join(part)).doing("move", &held.folder)?;
        }
        super::record::Record::new(spec.clone(), None).save(&staged)?;
        fs::rename(&staged, self.home().prepare(SANDBOXES, name)?).doing("make", &folder)?;
        make_folder(&held.folder.join("packages"), 0o755)?;
        let cell = self
            .rebuild(
                name,
                None,
                spec,
                (manifest.image.clone(), Some(held.folder.join("packages"))),
                false,
                &[],
            )
            .await?;
        Ok(self.announce((cell, Outcome::Created, Vec::new())))
    }

    /// Saves the sandbox's image and files into `held`.
    async fn capture(&self, name: &str, tag: &str, held: &Held) -> Result<Manifest> {
        let (folder, _lock) = (self.home().sandbox(name)?, self.home().lock(SANDBOXES, name).await?);
        let (record, reference) = (self.existing_record(name).await?, custom_reference(&held.key));
        let mut cell = self.cell(name, &record);
        if let Some(it) = &cell
            && self.engine().state(&it.container.id).await? == crate::engine::RunState::Gone
        {
            cell = None;
        }
        let mut parts = vec![
            (record.spec.workspace.clone().unwrap_or(folder.join("workspace")), "workspace"),
            (folder.join("home"), "home"),
        ];
        let (image, frozen) = match &cell {
            Some(cell) => {
                parts.extend([(cell.kit().join("packages"), "packages"), (cell.kit().join("tmp"), "tmp")]);
                self.check_visible(cell).await?;
                (cell.container.image.clone(), self.freeze(cell).await?)
            }
            None => {
                let (image, installs) =
                    self.provisions(&record.spec, self.base_image(&record.spec.source).await?).await?;
                parts.extend(installs.into_iter().map(|install| (install, "packages")));
                (image, None)
            }
        };
        let save_root = async {
            // A microVM's root is its image, unchanged.
            match cell.as_ref().filter(|cell| cell.spec.isolation != Isolation::Microvm) {
                Some(cell) => self.commit(&cell.container.id, &reference, Vec::new()).await,
                None => self.engine().tag(&image.id, &reference).await,
            }
        };
        let (into, owner) =
            (held.folder.clone(), cell.as_ref().and_then(|cell| cell.container.owner.on_host()));
        let (saved, copied) = tokio::join!(save_root, blocking(move || copy_parts(&parts, &into, owner)));
        saved.and(copied)?;
        // The watchdog hangs up only if a deadline has stopped the sandbox, and its processes have then moved.
        if let Some(mut frozen) = frozen
            && futures_util::FutureExt::now_or_never(frozen.frames.next()).is_some()
        {
            return Err(Error::new(ErrorKind::Lost, format!("{name} stopped during the checkpoint"))
                .fix("take it again"));
        }
        let id = self.engine().image(&reference).await?.map(|image| image.id).unwrap_or_default();
        let created_at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let checkpoint = Checkpoint {
            tag: tag.into(),
            sandbox: name.into(),
            created_at,
            spec: Spec { workspace: None, ..record.spec },
        };
        Ok(Manifest { format: FORMAT, checkpoint, image: Image { id, ..image } })
    }

    /// The processes stay still until the connection is dropped. There is none if the sandbox is not running.
    async fn freeze(&self, cell: &Cell) -> Result<Option<Connection>> {
        match self.link(cell).ask(&Request::Freeze).await? {
            Some((Reply::Done, connection)) => Ok(Some(connection)),
            Some((Reply::Stopping, _)) | None => self.engine().stop(&cell.container.id).await.map(|()| None),
            Some((other, _)) => Err(unexpected(&other)),
        }
    }

    /// Another runtime may keep the root filesystem's changes to itself, as gVisor's overlay does, and a commit
    /// would then hold none of them.
    async fn check_visible(&self, cell: &Cell) -> Result<()> {
        if cell.spec.read_only
            || (cell.spec.isolation != Isolation::Gvisor && cell.spec.oci_runtime.is_none())
        {
            return Ok(());
        }
        let (link, probe) = (self.link(cell), format!("/var/tmp/.napbox-{}", random_id()));
        let run = async |program: &str| match Process::start(&link, &Command::new([program, &probe])).await? {
            Some(mut started) => started.process.wait().await.map(Some),
            None => Ok(None),
        };
        if run("touch").await?.is_none() {
            return Ok(());
        }
        let visible = self.engine().has_file(&cell.container.id, &probe).await?;
        run("rm").await?;
        let hidden = Error::new(
            ErrorKind::Engine,
            "the runtime hides the root filesystem's changes from the engine, so a checkpoint would lack them",
        );
        if visible {
            Ok(())
        } else {
            Err(hidden.fix("register runsc with --overlay2=none, or use --read-only"))
        }
    }

    pub(super) async fn new_checkpoint(&self) -> Result<Held> {
        let key = random_id();
        let (_lock, folder) =
            (self.home().lock(CHECKPOINTS, &key).await?, self.home().path(CHECKPOINTS, &key));
        make_folder(&folder, 0o755).map(|()| Held { key, folder, _lock })
    }

    fn key_of(&self, tag: &str) -> Option<String> {
        Some(fs::read_link(self.home().path(TAGS, tag)).ok()?.file_name()?.to_str()?.into())
    }

    pub(super) async fn hold(&self, tag: &str) -> Result<Held> {
        check_name(tag)?;
        while let Some(key) = self.key_of(tag) {
            let _lock = self.home().lock(CHECKPOINTS, &key).await?;
            if self.key_of(tag).as_ref() == Some(&key) {
                return Ok(Held { folder: self.home().path(CHECKPOINTS, &key), key, _lock });
            }
        }
        Err(untagged(tag))
    }

    /// Points the tag at `held`, and lets go of what it pointed at.
    pub(super) async fn publish(&self, held: &Held, manifest: &Manifest) -> Result<()> {
        save_json(&held.folder.join(MANIFEST), manifest)?;
        let tag = &manifest.checkpoint.tag;
        let (old, draft, link) = (self.key_of(tag), held.folder.join("tag"), self.home().prepare(TAGS, tag)?);
        symlink(Path::new("..").join(CHECKPOINTS).join(&held.key), &draft)
            .and_then(|()| fs::rename(&draft, &link))
            .doing("write", &link)?;
        if let Some(old) = old
            && let Some(_lock) = self.home().try_lock(CHECKPOINTS, &old)?
        {
            self.release_checkpoint(&old).await?;
        }
        Ok(())
    }

    /// Passes `result` on, having cleared `held` away unless a tag names it.
    pub(super) async fn tidy<T>(&self, result: Result<T>, held: Held) -> Result<T> {
        if !self.is_tagged(&held.key) {
            let _ = self.release_checkpoint(&held.key).await;
        }
        result
    }

    pub(super) fn is_tagged(&self, key: &str) -> bool {
        self.home().names(TAGS).iter().any(|tag| self.key_of(tag).is_some_and(|it| it == key))
    }

    /// Deletes an untagged checkpoint. While a container uses its image, the emptied folder stays as a
    /// reminder to later sweeps. Returns whether all is gone.
    pub(super) async fn release_checkpoint(&self, key: &str) -> Result<bool> {
        let folder = self.home().path(CHECKPOINTS, key);
        let is_free = self.engine().remove_image(&custom_reference(key)).await.is_ok();
        let doomed = if is_free {
            vec![folder]
        } else {
            names_in(&folder).iter().map(|name| folder.join(name)).collect()
        };
        blocking(move || doomed.iter().try_for_each(|path| remove_tree(path))).await.map(|()| is_free)
    }
}

fn untagged(tag: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no checkpoint is tagged {tag}"))
        .fix("`napbox checkpoint ls` lists them")
}

fn taken(name: &str) -> Error {
    Error::invalid(format!("a sandbox named {name} exists already"))
        .fix("choose another name, or remove it first")
}
