//! The locks between processes.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{LOCKS, StateFolder};
use crate::error::{Doing, Result};

impl StateFolder {
    /// The lock on one name of an area, unless another holds it.
    pub fn try_lock(&self, area: &str, name: &str) -> Result<Option<FileLock>> {
        self.try_lock_as(area, name, Sharing::Exclusive)
    }

    pub async fn lock(&self, area: &str, name: &str) -> Result<FileLock> {
        self.lock_as(area, name, Sharing::Exclusive).await
    }

    /// A lock that any number of readers may hold at once.
    pub async fn lock_shared(&self, area: &str, name: &str) -> Result<FileLock> {
        self.lock_as(area, name, Sharing::Shared).await
    }

    fn try_lock_as(&self, area: &str, name: &str, sharing: Sharing) -> Result<Option<FileLock>> {
        let file_name = format!("{area}+{name}");
        let path = self.path(LOCKS, &file_name);
        loop {
            let file = match File::create(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    File::create(self.prepare(LOCKS, &file_name)?)
                }
                file => file,
            };
            let file = file.doing("make", &path)?;
            let taken = match sharing {
                Sharing::Exclusive => file.try_lock(),
                Sharing::Shared => file.try_lock_shared(),
            };
            match taken {
                Err(TryLockError::WouldBlock) => return Ok(None),
                taken => taken.doing("lock", &path)?,
            }
            if is_at(&file, &path) {
                return Ok(Some(FileLock {
                    path,
                    file,
                    sharing,
                }));
            }
        }
    }

    /// Polls, because a blocked thread could be neither cancelled nor had in any number.
    async fn lock_as(&self, area: &str, name: &str, sharing: Sharing) -> Result<FileLock> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(lock) = self.try_lock_as(area, name, sharing)? {
                return Ok(lock);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    Exclusive,
    Shared,
}

/// Held until dropped, or until the process dies.
pub(crate) struct FileLock {
    path: PathBuf,
    file: File,
    sharing: Sharing,
}

/// The last holder removes the file, and a lock on one that has been removed means nothing.
fn is_at(file: &File, path: &Path) -> bool {
    let Ok(current) = path.metadata() else {
        return false;
    };
    file.metadata().is_ok_and(|own| own.ino() == current.ino())
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let is_last = self.sharing == Sharing::Exclusive
            || (self.file.try_lock().is_ok() && is_at(&self.file, &self.path));
        if is_last {
            let _ = fs::remove_file(&self.path);
        }
    }
}
