//! Records as files of the state folder, each beside its sandbox's workspace.

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use super::{
    container::Folder,
    events::EventLog,
    state::{SANDBOXES, StateFolder, TENANTS, age_of, draft_json, names_in, save_json},
};
use crate::{
    backend::{FleetEvent, Found, Lock, Revision, Store, Stored},
    budget::Account,
    error::{Doing, Error, ErrorKind, Result},
    ids::random_id,
    spec::{
        Record,
        stored::{self, Unreadable},
    },
    streams::blocking,
};

const RECORD: &str = "record.json";
/// Empty files, which cost less than a record that has to be synced.
const UNSETTLED: &str = "unsettled";
const TEMPORARY: &str = "temporary";
/// How many times its size a record comes to take in memory, in all the copies that a call makes.
const COPIES: usize = 8;

pub(crate) struct FileStore {
    pub(super) state: Arc<StateFolder>,
    pub(super) account: Account,
}

impl FileStore {
    /// For a folder that is yet to become a sandbox's.
    pub fn write_into(folder: &Path, record: &Record) -> Result<()> {
        save_json(&folder.join(RECORD), record)
    }

    fn file(&self, name: &str, file: &str) -> PathBuf {
        self.state.path(SANDBOXES, name).join(file)
    }

    fn events(&self) -> EventLog {
        EventLog::of(&self.state)
    }
}

#[async_trait]
impl Store for FileStore {
    async fn list(&self) -> Result<Vec<String>> {
        Ok(self.state.names(SANDBOXES))
    }

    async fn get(&self, name: &str) -> Result<Found> {
        let folder = self.state.sandbox(name)?;
        if self.account.is_bounded() {
            let size = folder
                .join(RECORD)
                .metadata()
                .map_or(0, |metadata| metadata.len());
            let size = usize::try_from(size).unwrap_or(usize::MAX);
            self.account.charge(size.saturating_mul(COPIES)).await?;
        }
        load(&folder)
    }

    async fn put(&self, name: &str, record: &Record, expected: Revision) -> Result<Revision> {
        let path = self.file(name, RECORD);
        if revision_of(read(&path)?.as_deref()) != expected {
            let message = format!(
                "{} was changed meanwhile, by something that did not hold its lock",
                path.display()
            );
            return Err(Error::new(ErrorKind::Busy, message).fix("try again"));
        }
        save_json(&path, record)?;
        let _ = fs::remove_file(self.file(name, UNSETTLED));
        Ok(revision_of(read(&path)?.as_deref()))
    }

    async fn draft(&self, name: &str, record: &Record) -> Result<()> {
        let path = self.file(name, RECORD);
        let record = record.clone();
        blocking(move || draft_json(&path, &record).map(drop)).await
    }

    async fn unsettle(&self, name: &str) -> Result<()> {
        let path = self.file(name, UNSETTLED);
        fs::write(&path, "").doing("write", &path)
    }

    async fn keep_damaged(&self, name: &str) -> Result<Option<String>> {
        let damaged = self.file(name, RECORD);
        if !damaged.exists() {
            return Ok(None);
        }
        let kept = self.file(name, &format!("{RECORD}.damaged-{}", &random_id()[..6]));
        fs::copy(damaged, &kept).doing("write", &kept)?;
        Ok(Some(kept.display().to_string()))
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.state.discard(&self.state.path(SANDBOXES, name)).await
    }

    async fn lock(&self, name: &str) -> Result<Lock> {
        self.state.sandbox(name)?;
        Ok(Box::new(self.state.lock(SANDBOXES, name).await?))
    }

    async fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        self.state.sandbox(name)?;
        let lock = self.state.try_lock(SANDBOXES, name)?;
        Ok(lock.map(|lock| Box::new(lock) as Lock))
    }

    async fn lock_quota(&self) -> Result<Lock> {
        let host = StateFolder::open(self.state.outermost())?;
        Ok(Box::new(host.lock("quota", SANDBOXES).await?))
    }

    async fn count_deployed(&self) -> Result<usize> {
        let host = self.state.outermost();
        let tenants = names_in(&host.join(TENANTS))
            .into_iter()
            .map(|name| host.join(TENANTS).join(name));
        let mut count = 0;
        for root in tenants.chain([host.into()]) {
            let area = root.join(SANDBOXES);
            for name in names_in(&area) {
                if let Ok(Found {
                    stored: Stored::Whole(record),
                    ..
                }) = load(&area.join(name))
                {
                    count += usize::from(record.instance.is_some());
                }
            }
        }
        Ok(count)
    }

    fn age(&self, name: &str) -> Option<Duration> {
        age_of(&self.file(name, RECORD))
    }

    #[cfg(feature = "cli")]
    fn mark_temporary(&self, name: &str) -> Result<()> {
        let path = self.state.sandbox(name)?.join(TEMPORARY);
        fs::write(&path, "").doing("write", &path)
    }

    fn is_temporary(&self, name: &str) -> bool {
        self.file(name, TEMPORARY).exists()
    }

    fn publish(&self, event: &FleetEvent) {
        self.events().append(event);
    }

    fn subscribe(&self) -> BoxStream<'static, FleetEvent> {
        self.events().follow()
    }
}

fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            Ok(None)
        }
        json => json.map(Some).doing("read", path),
    }
}

fn revision_of(json: Option<&[u8]>) -> Revision {
    let Some(json) = json else {
        return Revision::NONE;
    };
    let mut hasher = DefaultHasher::new();
    hasher.write(json);
    Revision(hasher.finish())
}

fn load(folder: &Path) -> Result<Found> {
    let path = folder.join(RECORD);
    let json = read(&path)?;
    let stored = match json.as_deref().map(stored::read::<Record>) {
        None => without_record(folder),
        Some(Ok(mut record)) => {
            record.unsettled |= folder.join(UNSETTLED).exists();
            Stored::Whole(record.into())
        }
        Some(Err(Unreadable::Damaged(problem))) => damaged(folder, &problem),
        Some(Err(Unreadable::Later(_))) => {
            let message = format!("{} was written by a later napbox", path.display());
            return Err(Error::invalid(message).fix("upgrade this one"));
        }
    };
    Ok(Found {
        stored,
        revision: revision_of(json.as_deref()),
    })
}

fn without_record(folder: &Path) -> Stored {
    let folder = Folder(folder.into());
    let has_files = [folder.workspace(), folder.home()]
        .iter()
        .any(|part| !names_in(part).is_empty());
    if has_files {
        damaged(&folder, "it is missing")
    } else if folder.is_dir() {
        Stored::Unfinished
    } else {
        Stored::Absent
    }
}

fn damaged(folder: &Path, problem: &str) -> Stored {
    let name = folder.file_name().unwrap_or_default().display();
    let message = format!(
        "the record of {name} is damaged: {}: {problem}",
        folder.join(RECORD).display()
    );
    Stored::Damaged(Error::invalid(message).fix(format!(
        "mend that file, or give all its options again, any --workspace too, to `napbox create {name} --force`, \
         which keeps its files"
    )))
}
