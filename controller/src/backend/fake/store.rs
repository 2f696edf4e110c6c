//! Records in a map. Only one controller runs at a time, so a lock that is taken is a deadlock.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{Fake, FakeRecord};
use crate::{
    backend::{FleetEvent, Found, Lock, Revision, Store, Stored},
    error::{Error, ErrorKind, Result},
    spec::Record,
};

struct FakeLock {
    fake: Fake,
    name: String,
}

impl Drop for FakeLock {
    fn drop(&mut self) {
        if let Ok(mut world) = self.fake.0.lock() {
            world.locks.remove(&self.name);
        }
    }
}

#[async_trait]
impl Store for Fake {
    async fn list(&self) -> Result<Vec<String>> {
        self.step("list records", |world| {
            world.files.keys().cloned().collect()
        })
    }

    async fn get(&self, name: &str) -> Result<Found> {
        self.step("get", |world| match world.records.get(name) {
            Some(kept) => Found {
                stored: Stored::Whole(kept.record.clone().into()),
                revision: kept.revision,
            },
            None if world.files.contains_key(name) => Found {
                stored: Stored::Unfinished,
                revision: Revision::NONE,
            },
            None => Found {
                stored: Stored::Absent,
                revision: Revision::NONE,
            },
        })
    }

    async fn put(&self, name: &str, record: &Record, expected: Revision) -> Result<Revision> {
        self.step("put", |world| {
            assert!(
                world.locks.contains(name),
                "a record is put without its lock"
            );
            if world
                .records
                .get(name)
                .map_or(Revision::NONE, |kept| kept.revision)
                != expected
            {
                return Err(Error::new(
                    ErrorKind::Busy,
                    "the record was changed meanwhile",
                ));
            }
            let revision = Revision(world.next_number());
            world.records.insert(
                name.into(),
                FakeRecord {
                    record: record.clone(),
                    revision,
                },
            );
            Ok(revision)
        })?
    }

    async fn draft(&self, _: &str, _: &Record) -> Result<()> {
        self.step("draft", |_| ())
    }

    async fn unsettle(&self, name: &str) -> Result<()> {
        self.step("unsettle", |world| {
            world.records.get_mut(name).unwrap().record.unsettled = true
        })
    }

    async fn keep_damaged(&self, _: &str) -> Result<Option<String>> {
        self.step("keep damaged", |_| None)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.step("delete", |world| {
            assert!(
                world
                    .instances
                    .values()
                    .all(|instance| instance.name != name),
                "an instance is orphaned"
            );
            world.records.remove(name);
            world.files.remove(name);
        })
    }

    async fn lock(&self, name: &str) -> Result<Lock> {
        Ok(self.try_lock(name).await?.expect("a lock is taken twice"))
    }

    async fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        self.step("lock", |_| ())?;
        let is_free = self.world().locks.insert(name.into());
        Ok(is_free.then(|| {
            Box::new(FakeLock {
                fake: self.clone(),
                name: name.into(),
            }) as Lock
        }))
    }

    async fn lock_quota(&self) -> Result<Lock> {
        self.lock("_quota").await
    }

    async fn count_deployed(&self) -> Result<usize> {
        self.step("count", |world| {
            world
                .records
                .values()
                .filter(|kept| kept.record.instance.is_some())
                .count()
        })
    }

    fn age(&self, _: &str) -> Option<Duration> {
        Some(Duration::ZERO)
    }

    #[cfg(feature = "cli")]
    fn mark_temporary(&self, _: &str) -> Result<()> {
        self.step("mark temporary", |_| ())
    }

    fn is_temporary(&self, _: &str) -> bool {
        false
    }

    fn publish(&self, _: &FleetEvent) {}

    fn subscribe(&self) -> BoxStream<'static, FleetEvent> {
        stream::empty().boxed()
    }
}
