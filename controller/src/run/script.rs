//! The file that a run's code runs from. It lies in the workspace, so that it can import the files
//! beside it, and never replaces one.

use std::{
    io,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use napbox_protocol::files::Action;

use crate::{
    error::{Error, Result},
    files::{Files, operation},
    spec::WORKSPACE,
    streams,
};

pub(super) struct Script {
    files: Files,
    path: PathBuf,
    source: Bytes,
    /// Whether the run wrote it, and it is yet to be taken away.
    is_ours: bool,
}

impl Script {
    /// Takes the first of `paths` that is free, or that holds this very code.
    pub async fn place(files: Files, paths: Vec<PathBuf>, source: &[u8]) -> Result<Self> {
        let source = Bytes::copy_from_slice(source);
        let mut script = Self {
            files,
            path: PathBuf::new(),
            source,
            is_ours: false,
        };
        for path in paths {
            script.path = path;
            let write = Action::Write {
                mode: None,
                length: Some(script.source.len() as u64),
                exclusive: true,
            };
            match script
                .files
                .call(
                    operation(&script.path, write),
                    Some(streams::once(script.source.clone())),
                )
                .await
            {
                Ok(_) => script.is_ours = true,
                Err(error) if error.io_kind() == Some(io::ErrorKind::AlreadyExists) => {}
                Err(error) => return Err(error),
            }
            if script.is_ours || script.is_unchanged().await {
                return Ok(script);
            }
        }
        Err(Error::invalid("every name for the script is taken").fix("run it again"))
    }

    pub fn absolute_path(&self) -> PathBuf {
        let path = match self.path.strip_prefix("~") {
            Ok(below) => Path::new(crate::spec::HOME).join(below),
            Err(_) => Path::new(WORKSPACE).join(&self.path),
        };
        path.components().collect()
    }

    async fn is_unchanged(&self) -> bool {
        let has_length = self
            .files
            .stat(&self.path)
            .await
            .is_ok_and(|entry| entry.size == self.source.len() as u64);
        has_length
            && self
                .files
                .read(&self.path)
                .await
                .is_ok_and(|contents| contents == self.source)
    }

    /// A file that the code has written under the same name is the user's, and stays.
    pub async fn remove(mut self) {
        if std::mem::take(&mut self.is_ours) && self.is_unchanged().await {
            let _ = self.files.remove(&self.path).await;
        }
    }

    /// For a workspace that is about to be wiped.
    pub fn abandon(mut self) {
        self.is_ours = false;
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        if self.is_ours
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let files = self.files.clone();
            let path = std::mem::take(&mut self.path);
            let source = self.source.clone();
            // Built inside the task, as a runtime that is shutting down drops that unrun.
            runtime.spawn(async move {
                Self {
                    files,
                    path,
                    source,
                    is_ours: true,
                }
                .remove()
                .await
            });
        }
    }
}
