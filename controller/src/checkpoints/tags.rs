//! Where checkpoints are kept.
//!
//! Each is an image and a folder under a random key. A tag is a symlink to a key, so replacing one
//! is a single rename; whatever no tag names is debris for a sweep.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{
    Checkpoints,
    manifest::{Checkpoint, MANIFEST, Manifest},
    parts::HAS_SHUT_FILES,
};
use crate::{
    backend::engine::state::{
        CHECKPOINTS, FileLock, TAGS, make_folder, names_in, save_json, sync_tree,
    },
    error::{Doing, Error, ErrorKind, Result},
    files::remove_tree,
    ids::random_id,
    spec::stored::unknown_spec,
    streams::blocking,
    sweep::{Action, SweepLog},
};

/// A checkpoint's folder, which no sweep takes while this lives.
pub(super) struct Pinned {
    pub key: String,
    pub folder: PathBuf,
    _lock: FileLock,
}

impl Checkpoints {
    pub fn list(&self) -> Vec<Checkpoint> {
        let describe = |tag: String| match self.find(&tag) {
            Ok(checkpoint) => checkpoint,
            Err(error) => Checkpoint {
                tag,
                sandbox: String::new(),
                created_at: String::new(),
                spec: unknown_spec(),
                problem: Some(error.to_string()),
            },
        };
        let tags = self.backend.state.names(TAGS).into_iter();
        tags.filter(|tag| self.key_of(tag).is_some())
            .map(describe)
            .collect()
    }

    pub fn find(&self, tag: &str) -> Result<Checkpoint> {
        let folder = self.backend.state.named(TAGS, tag)?;
        self.key_of(tag).ok_or_else(|| untagged(tag))?;
        Ok(Checkpoint {
            tag: tag.into(),
            ..Manifest::load(&folder)?.into()
        })
    }

    pub async fn remove(&self, tag: &str) -> Result<()> {
        let pinned = self.pin(tag).await?;
        let removed = fs::remove_file(self.backend.state.path(TAGS, tag));
        self.unpin(pinned).await;
        removed.doing("remove", tag.as_ref())
    }

    pub async fn sweep(&self, log: &mut SweepLog) -> Result<()> {
        for key in self.backend.state.names(CHECKPOINTS) {
            let Some(_lock) = self.backend.state.try_lock(CHECKPOINTS, &key)? else {
                continue;
            };
            if !self.is_tagged(&key) && (log.options.dry_run || self.release(&key).await?) {
                log.note(
                    Action::Cleared,
                    &key,
                    "an image that no checkpoint or sandbox uses",
                );
            }
        }
        Ok(())
    }

    pub(super) fn check_tag(&self, tag: &str) -> Result<()> {
        self.backend.state.named(TAGS, tag).map(drop)
    }

    pub(super) fn key_of(&self, tag: &str) -> Option<String> {
        let target = fs::read_link(self.backend.state.path(TAGS, tag)).ok()?;
        Some(target.file_name()?.to_str()?.into())
    }

    fn is_tagged(&self, key: &str) -> bool {
        self.backend
            .state
            .names(TAGS)
            .iter()
            .any(|tag| self.key_of(tag).as_deref() == Some(key))
    }

    /// An empty one with no tag.
    pub(super) async fn pin_new(&self) -> Result<Pinned> {
        let key = random_id();
        let lock = self.backend.state.lock(CHECKPOINTS, &key).await?;
        let folder = self.backend.state.path(CHECKPOINTS, &key);
        make_folder(&folder, 0o755)?;
        Ok(Pinned {
            key,
            folder,
            _lock: lock,
        })
    }

    /// Any number of readers may pin one checkpoint.
    pub(super) async fn pin(&self, tag: &str) -> Result<Pinned> {
        self.check_tag(tag)?;
        while let Some(key) = self.key_of(tag) {
            let lock = self.backend.state.lock_shared(CHECKPOINTS, &key).await?;
            if self.key_of(tag).as_ref() == Some(&key) {
                return Ok(Pinned {
                    folder: self.backend.state.path(CHECKPOINTS, &key),
                    key,
                    _lock: lock,
                });
            }
        }
        Err(untagged(tag))
    }

    /// Clears it away unless a tag names it. While another reads it, it is left to a sweep.
    pub(super) async fn unpin(&self, pinned: Pinned) {
        let key = pinned.key.clone();
        drop(pinned);
        if let Ok(Some(_lock)) = self.backend.state.try_lock(CHECKPOINTS, &key)
            && !self.is_tagged(&key)
        {
            self.backend
                .notices
                .note_leftover(self.release(&key).await.map(drop));
        }
    }

    pub(super) async fn turn_to_read(&self, pinned: &Pinned) -> Result<Option<FileLock>> {
        if !pinned.folder.join(HAS_SHUT_FILES).exists() {
            return Ok(None);
        }
        Ok(Some(
            self.backend.state.lock(HAS_SHUT_FILES, &pinned.key).await?,
        ))
    }

    /// Points the manifest's tag at `pinned`, and lets go of what it pointed at.
    pub(super) async fn publish(&self, pinned: &Pinned, manifest: Manifest) -> Result<Checkpoint> {
        let state = &self.backend.state;
        save_json(&pinned.folder.join(MANIFEST), &manifest)?;
        let folder = pinned.folder.clone();
        blocking(move || sync_tree(&folder)).await?;

        let old = self.key_of(&manifest.tag);
        let link = state.prepare(TAGS, &manifest.tag)?;
        let draft = pinned.folder.join("tag");
        symlink(Path::new("..").join(CHECKPOINTS).join(&pinned.key), &draft)
            .doing("write", &link)?;
        fs::rename(&draft, &link).doing("write", &link)?;

        // The old checkpoint is deleted only once no power cut can bring its tag back.
        let tags = state.root().join(TAGS);
        File::open(&tags)
            .and_then(|tags| tags.sync_all())
            .doing("sync", &tags)?;
        if let Some(old) = old
            && let Some(_lock) = state.try_lock(CHECKPOINTS, &old)?
        {
            self.release(&old).await?;
        }
        Ok(manifest.into())
    }

    /// Deletes an untagged checkpoint. While a container uses its image, the emptied folder stays
    /// as a reminder to later sweeps. Returns whether all is gone.
    async fn release(&self, key: &str) -> Result<bool> {
        let folder = self.backend.state.path(CHECKPOINTS, key);
        let is_free = self.sandboxes.images.remove(key).await.is_ok();
        let delete = move || {
            if is_free {
                return remove_tree(&folder);
            }
            names_in(&folder)
                .iter()
                .try_for_each(|name| remove_tree(&folder.join(name)))
        };
        blocking(delete).await?;
        Ok(is_free)
    }
}

fn untagged(tag: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("no checkpoint is tagged {tag}"),
    )
    .fix("`napbox checkpoint ls` lists them")
}
