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

use napbox_files::{At, Copier, Placer, paths};
use napbox_protocol::{messages::Request, settings::Ids};
use serde::{Deserialize, Serialize};

use super::{
    Fleet,
    cell::Cell,
    home::{Lock, SANDBOXES, make_folder, names_in, save_json, sync_tree, write_public},
    images::Image,
    kit::{TEMPORARY, VAR_TMP},
    packages::custom_reference,
    random_id,
    stored::{self, StoredSpec, Versioned, unknown_spec},
};
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    files::{open_folder, remove_tree},
    link::{Command, Connection, Process},
    spec::{Isolation, Spec},
    streams::blocking,
};

pub(super) const CHECKPOINTS: &str = "checkpoints";
pub(super) const TAGS: &str = "tags";
pub(super) const MANIFEST: &str = "manifest.json";

/// The folders that a checkpoint holds beside its image.
pub(super) const PARTS: [&str; 5] = ["workspace", "home", "tmp", "var-tmp", PACKAGES_PART];
pub(super) const PACKAGES_PART: &str = "packages";
/// A checkpoint has this file if a reader has to change modes in it for a moment, and so cannot share it.
pub(super) const HAS_SHUT_FILES: &str = "has-shut-files";
/// Each checkpoint of a restored sandbox adds a layer, and Docker allows 125. From here on the image is made flat.
const MOST_LAYERS: usize = 60;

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
    /// Why it cannot be used; the other fields then say nothing. Left out if it can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format: u32,
    pub tag: String,
    pub sandbox: String,
    pub created_at: String,
    #[serde(with = "StoredSpec")]
    pub spec: Spec,
    pub image: Image,
    /// The processor that its programs are for. Checkpoints of 0.1 do not say.
    #[serde(default)]
    pub architecture: Option<String>,
}

impl Versioned for Manifest {
    const FORMAT: u32 = 1;

    fn format(&self) -> u32 {
        self.format
    }
}

impl From<Manifest> for Checkpoint {
    fn from(manifest: Manifest) -> Self {
        let Manifest { tag, sandbox, created_at, spec, .. } = manifest;
        Self { tag, sandbox, created_at, spec, problem: None }
    }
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
    stored::read(&fs::read(&path).doing("read", &path)?).map_err(|problem| {
        Error::invalid(format!("cannot read {}: {problem}", path.display()))
            .fix("mend that file, or remove the checkpoint")
    })
}

/// Copies each `(source, part)` into `folder`. Packages never change, so theirs are links.
pub(super) fn copy_parts(parts: &[(PathBuf, &str)], folder: &Path, owner: Option<Ids>) -> Result<()> {
    let into = open_folder(folder)?;
    for (source, part) in parts.iter().filter(|(source, _)| source.exists()) {
        let copier =
            Copier { placer: Placer { owner, ..Placer::default() }, shares_files: *part == PACKAGES_PART };
        let from = open_folder(paths::parent(source))?;
        let copied = copier
            .copy(At { folder: &from, name: paths::name(source) }, At { folder: &into, name: part.as_ref() })
            .doing("copy", source)?;
        if copied.has_shut_files {
            write_public(&folder.join(HAS_SHUT_FILES), "", 0o644)?;
        }
    }
    Ok(())
}

impl Fleet {
    /// Saves a sandbox under `tag`. Its processes are held still meanwhile, and then carry on. An older
    /// checkpoint of that tag stays until the new one is whole.
    pub async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        self.home().named(TAGS, tag)?;
        self.check_free_disk()?;
        let held = self.new_checkpoint().await?;
        let saved = async {
            let manifest = self.capture(name, tag, &held).await?;
            self.publish(&held, &manifest).await.map(|()| manifest.into())
        };
        self.tidy(saved.await, held).await
    }

    /// Every checkpoint, by tag. One that cannot be read has a [`Checkpoint::problem`].
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        let describe = |tag: String| {
            self.find_checkpoint(&tag).unwrap_or_else(|error| Checkpoint {
                tag,
                sandbox: String::new(),
                created_at: String::new(),
                spec: unknown_spec(),
                problem: Some(error.to_string()),
            })
        };
        self.tags().into_iter().map(describe).collect()
    }

    pub(crate) fn tags(&self) -> Vec<String> {
        self.home().names(TAGS).into_iter().filter(|tag| self.key_of(tag).is_some()).collect()
    }

    /// The checkpoint with this tag.
    pub fn find_checkpoint(&self, tag: &str) -> Result<Checkpoint> {
        let folder = self.home().named(TAGS, tag)?;
        self.key_of(tag).ok_or_else(|| untagged(tag))?;
        Ok(Checkpoint { tag: tag.into(), ..read_manifest(&folder)?.into() })
    }

    /// Removes a checkpoint. Sandboxes that were made from it are not affected.
    pub async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        let held = self.hold(tag).await?;
        let removed = fs::remove_file(self.home().path(TAGS, tag)).doing("remove", tag.as_ref());
        self.tidy(removed, held).await
    }

    /// Saves the sandbox's image and files into `held`.
    pub(super) async fn capture(&self, name: &str, tag: &str, held: &Held) -> Result<Manifest> {
        let folder = self.home().sandbox(name)?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        let (record, reference) = (self.existing_record(name).await?, custom_reference(&held.key));
        let mut cell = self.cell(name, &record);
        if let Some(cell) = &cell {
            self.check_engine(cell).await?;
            self.check_commits().await?;
        }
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
                parts.push((cell.kit().join(PACKAGES_PART), PACKAGES_PART));
                parts.extend(TEMPORARY.map(|it| (cell.kit().join(it.part), it.part)));
                self.check_visible(cell).await?;
                (cell.container.image.clone(), self.freeze(cell).await?)
            }
            None => {
                let provisions =
                    self.provisions(&record.spec, self.base_image(&record.spec.source).await?).await?;
                parts.extend(provisions.installs.into_iter().map(|install| (install, PACKAGES_PART)));
                (provisions.image, None)
            }
        };
        let save_root = async {
            // A microVM's root is its image, unchanged.
            match cell.as_ref().filter(|cell| cell.spec.isolation != Isolation::Microvm) {
                Some(cell) => self.save_root(cell, &reference).await,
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
        Ok(Manifest {
            format: Manifest::FORMAT,
            tag: tag.into(),
            sandbox: name.into(),
            created_at,
            spec: Spec { workspace: None, ..record.spec },
            image: Image { id, ..image },
            architecture: Some(self.engine().traits().await?.architecture.clone()),
        })
    }

    async fn save_root(&self, cell: &Cell, reference: &str) -> Result<()> {
        let layers = self.engine().image(&cell.container.image.id).await?.map_or(0, |image| image.layers);
        if layers >= MOST_LAYERS {
            return self.engine().squash(&cell.container.id, reference).await;
        }
        self.commit(&cell.container.id, reference, Vec::new()).await
    }

    /// The processes stay still until the connection is dropped. There is none if the sandbox is not running.
    async fn freeze(&self, cell: &Cell) -> Result<Option<Connection>> {
        let frozen = self.link(cell).open(&Request::Freeze).await?;
        if frozen.is_none() {
            self.engine().stop(&cell.container.id).await?;
        }
        Ok(frozen)
    }

    /// Another runtime may keep the root filesystem's changes to itself, as gVisor's overlay does, and a commit
    /// would then hold none of them.
    async fn check_visible(&self, cell: &Cell) -> Result<()> {
        if cell.spec.read_only
            || (cell.spec.isolation != Isolation::Gvisor && cell.spec.oci_runtime.is_none())
        {
            return Ok(());
        }
        // A folder that anyone may write, and that is no mount.
        let folder = if cell.kit().join(VAR_TMP.part).is_dir() { "/run/lock" } else { VAR_TMP.path };
        let probe = format!("{folder}/.napbox-{}", random_id());
        let link = self.link(cell);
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

    /// Any number of readers may hold one checkpoint.
    pub(super) async fn hold(&self, tag: &str) -> Result<Held> {
        self.home().named(TAGS, tag)?;
        while let Some(key) = self.key_of(tag) {
            let _lock = self.home().lock_shared(CHECKPOINTS, &key).await?;
            if self.key_of(tag).as_ref() == Some(&key) {
                return Ok(Held { folder: self.home().path(CHECKPOINTS, &key), key, _lock });
            }
        }
        Err(untagged(tag))
    }

    pub(super) async fn turn_to_read(&self, held: &Held) -> Result<Option<Lock>> {
        match held.folder.join(HAS_SHUT_FILES).exists() {
            true => self.home().lock(HAS_SHUT_FILES, &held.key).await.map(Some),
            false => Ok(None),
        }
    }

    /// Points the tag at `held`, and lets go of what it pointed at.
    pub(super) async fn publish(&self, held: &Held, manifest: &Manifest) -> Result<()> {
        save_json(&held.folder.join(MANIFEST), manifest)?;
        let folder = held.folder.clone();
        blocking(move || sync_tree(&folder)).await?;
        let tag = &manifest.tag;
        let (old, draft, link) = (self.key_of(tag), held.folder.join("tag"), self.home().prepare(TAGS, tag)?);
        symlink(Path::new("..").join(CHECKPOINTS).join(&held.key), &draft)
            .and_then(|()| fs::rename(&draft, &link))
            .doing("write", &link)?;
        // The old checkpoint is deleted only once no power cut can bring its tag back.
        let tags = self.home().root().join(TAGS);
        fs::File::open(&tags).and_then(|tags| tags.sync_all()).doing("sync", &tags)?;
        if let Some(old) = old
            && let Some(_lock) = self.home().try_lock(CHECKPOINTS, &old)?
        {
            self.release_checkpoint(&old).await?;
        }
        Ok(())
    }

    /// Passes `result` on, having cleared `held` away unless a tag names it.
    pub(super) async fn tidy<T>(&self, result: Result<T>, held: Held) -> Result<T> {
        let key = held.key.clone();
        drop(held);
        // While another reads it, it is left to a sweep.
        if let Ok(Some(_lock)) = self.home().try_lock(CHECKPOINTS, &key)
            && !self.is_tagged(&key)
        {
            self.note_leftover(self.release_checkpoint(&key).await.map(drop));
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
