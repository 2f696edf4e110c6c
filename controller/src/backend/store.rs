//! The records of named sandboxes, which any number of processes share.
//!
//! A record is the truth about its sandbox. It changes only through a [`LockedRecord`], and one
//! that cannot be read is never guessed at or overwritten.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::{
    error::{Error, ErrorKind, Result},
    spec::Record,
};

#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The names, in order.
    async fn list(&self) -> Result<Vec<String>>;

    /// A record of a later format is an error, so that nothing here touches its sandbox.
    async fn get(&self, name: &str) -> Result<Found>;

    /// Fails unless the record is still the one that was `expected`.
    async fn put(&self, name: &str, record: &Record, expected: Revision) -> Result<Revision>;

    /// Does ahead of time what it can for putting this very record.
    async fn draft(&self, name: &str, record: &Record) -> Result<()>;

    /// Sets [`Record::unsettled`] until the next put, at less cost than one.
    async fn unsettle(&self, name: &str) -> Result<()>;

    /// Copies a damaged record, and says where to.
    async fn keep_damaged(&self, name: &str) -> Result<Option<String>>;

    /// Deletes the record, and the sandbox's files with it.
    async fn delete(&self, name: &str) -> Result<()>;

    async fn lock(&self, name: &str) -> Result<Lock>;

    /// The lock, unless another holds it.
    async fn try_lock(&self, name: &str) -> Result<Option<Lock>>;

    /// The lock under which all tenants' instances are counted, and one is added.
    async fn lock_quota(&self) -> Result<Lock>;

    /// How many sandboxes have an instance, over all tenants.
    async fn count_deployed(&self) -> Result<usize>;

    /// The time since the record was last put.
    fn age(&self, name: &str) -> Option<Duration>;

    /// Notes that its client gave it no name, and may never come back for it.
    #[cfg(feature = "cli")]
    fn mark_temporary(&self, name: &str) -> Result<()>;

    fn is_temporary(&self, name: &str) -> bool;

    /// A log that cannot be written is no reason to fail what it tells of.
    fn publish(&self, event: &FleetEvent);

    /// What any process publishes from now on.
    fn subscribe(&self) -> BoxStream<'static, FleetEvent>;
}

/// Held until dropped, or until the process dies.
pub(crate) type Lock = Box<dyn Send + Sync>;

/// Tells a record from those that were stored before and after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Revision(pub u64);

impl Revision {
    /// That of a record that does not exist.
    pub const NONE: Self = Self(0);
}

pub(crate) struct Found {
    pub stored: Stored,
    pub revision: Revision,
}

pub(crate) enum Stored {
    Absent,
    /// A `create` is under way, or was killed. It has nothing of the user's.
    Unfinished,
    /// Says what is wrong, and the way out.
    Damaged(Error),
    Whole(Box<Record>),
}

pub(crate) fn unknown(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no sandbox is named {name}")).fix(format!(
        "`napbox ls` lists them, and `napbox create {name}` makes it"
    ))
}

/// The right to change one sandbox. It can save only over what it has read.
pub(crate) struct LockedRecord {
    store: Arc<dyn Store>,
    name: String,
    revision: Revision,
    _lock: Lock,
}

impl LockedRecord {
    pub async fn take(store: &Arc<dyn Store>, name: &str) -> Result<Self> {
        Ok(Self::new(store, name, store.lock(name).await?))
    }

    pub async fn try_take(store: &Arc<dyn Store>, name: &str) -> Result<Option<Self>> {
        let lock = store.try_lock(name).await?;
        Ok(lock.map(|lock| Self::new(store, name, lock)))
    }

    fn new(store: &Arc<dyn Store>, name: &str, lock: Lock) -> Self {
        Self {
            store: store.clone(),
            name: name.into(),
            revision: Revision::NONE,
            _lock: lock,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn load(&mut self) -> Result<Stored> {
        let found = self.store.get(&self.name).await?;
        self.revision = found.revision;
        Ok(found.stored)
    }

    /// A damaged record is an error.
    pub async fn read(&mut self) -> Result<Option<Record>> {
        match self.load().await? {
            Stored::Absent | Stored::Unfinished => Ok(None),
            Stored::Damaged(error) => Err(error),
            Stored::Whole(record) => Ok(Some(*record)),
        }
    }

    pub async fn read_existing(&mut self) -> Result<Record> {
        self.read().await?.ok_or_else(|| unknown(&self.name))
    }

    pub async fn save(&mut self, record: &Record) -> Result<()> {
        self.revision = self.store.put(&self.name, record, self.revision).await?;
        Ok(())
    }

    pub async fn unsettle(&self) -> Result<()> {
        self.store.unsettle(&self.name).await
    }

    pub async fn draft(&self, record: &Record) -> Result<()> {
        self.store.draft(&self.name, record).await
    }

    pub async fn delete(&mut self) -> Result<()> {
        self.store.delete(&self.name).await?;
        self.revision = Revision::NONE;
        Ok(())
    }
}

/// One thing that happened to a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FleetEvent {
    /// When, in RFC 3339.
    pub time: String,
    /// The sandbox.
    pub name: String,
    /// An [`crate::Outcome`], `stopped`, `retired` or `removed`.
    pub event: String,
    /// Why.
    pub reasons: Vec<String>,
}

impl FleetEvent {
    pub(crate) fn now(name: &str, event: &str, reasons: &[String]) -> Self {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Self {
            time,
            name: name.into(),
            event: event.into(),
            reasons: reasons.into(),
        }
    }
}
