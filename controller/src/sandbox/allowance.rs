//! The disk limit, for what the host writes into a sandbox. No watchdog need be running, so the host keeps count.
//!
//! The count only grows. When it would pass the limit, the files are measured and it starts again from the truth.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use napbox_watchdog::{
    control::{ControlFile, DiskUse},
    frame,
    usage::{Tally, spare_space},
};
use serde::{Deserialize, Serialize};

const LEDGER: &str = "uploads";
/// Room is taken in steps that double up to this, so that a small write seldom touches the ledger.
const LARGEST_STEP: u64 = 8 << 20;

/// Room that this process has taken and no folder shows yet, by sandbox.
static IN_FLIGHT: Mutex<BTreeMap<PathBuf, u64>> = Mutex::new(BTreeMap::new());

fn in_flight() -> MutexGuard<'static, BTreeMap<PathBuf, u64>> {
    IN_FLIGHT.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    measured: u64,
    added: u64,
}

/// One writer's dealings with one sandbox's limit.
pub(crate) struct Allowance {
    /// The sandbox's own folder.
    folder: PathBuf,
    counted: Vec<PathBuf>,
    borrowed: Option<PathBuf>,
    limit: u64,
    keep_free: u64,
    grant: Mutex<Grant>,
}

#[derive(Default)]
struct Grant {
    unspent: u64,
    /// This writer's part of [`IN_FLIGHT`].
    in_flight: u64,
    last_step: u64,
}

fn no_room(cause: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::FileTooLarge,
        format!("it would take {cause}; delete some files, or raise the limit"),
    )
}

impl Allowance {
    pub fn new(
        folder: PathBuf,
        counted: Vec<PathBuf>,
        borrowed: Option<PathBuf>,
        limit: u64,
        keep_free: u64,
    ) -> Self {
        Self { folder, counted, borrowed, limit, keep_free, grant: Mutex::default() }
    }

    fn grant(&self) -> MutexGuard<'_, Grant> {
        self.grant.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure of room for `bytes` that are yet to be spent.
    #[cfg(feature = "cli")]
    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        self.top_up(&mut self.grant(), bytes)
    }

    /// Takes room for bytes that are about to be written.
    pub fn spend(&self, bytes: u64) -> io::Result<()> {
        let mut grant = self.grant();
        self.top_up(&mut grant, bytes)?;
        grant.unspent -= bytes;
        Ok(())
    }

    /// Says that spent bytes now show in a folder, or never will.
    pub fn settle(&self, bytes: u64) {
        let mut grant = self.grant();
        let bytes = bytes.min(grant.in_flight);
        grant.in_flight -= bytes;
        let mut all = in_flight();
        match all.get_mut(&self.folder) {
            Some(total) if *total > bytes => *total -= bytes,
            _ => drop(all.remove(&self.folder)),
        }
    }

    fn top_up(&self, grant: &mut Grant, bytes: u64) -> io::Result<()> {
        let needed = bytes.saturating_sub(grant.unspent);
        if needed == 0 {
            return Ok(());
        }
        let space = rustix::fs::statvfs(self.borrowed.as_ref().unwrap_or(&self.folder))?;
        if spare_space(&space, self.keep_free).is_some_and(|spare| spare.max(0).unsigned_abs() < needed) {
            return Err(no_room("the free space that the host keeps, which is min_free_disk"));
        }
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.folder.join(LEDGER))?;
        file.lock()?;
        let mut stored = [0; 32];
        file.read_at(&mut stored, 0)?;
        let mut ledger: Ledger = frame::decode(&stored).unwrap_or_default();
        let watchdogs = DiskUse::load(&self.folder.join("control")).unwrap_or_default();
        let mut used = ledger.measured.max(watchdogs.used).saturating_add(ledger.added);
        if used.saturating_add(needed) > self.limit {
            used = self.measure(&watchdogs);
            ledger = Ledger { measured: used, added: 0 };
        }
        let room = self.limit.saturating_sub(used);
        if needed > room {
            return Err(no_room("the sandbox past its disk limit"));
        }
        let step = needed.max((grant.last_step * 2).min(LARGEST_STEP).min(room / 4));
        ledger.added += step;
        file.write_all_at(&frame::encode(&ledger), 0)?;
        *in_flight().entry(self.folder.clone()).or_default() += step;
        grant.unspent += step;
        grant.in_flight += step;
        grant.last_step = step;
        Ok(())
    }

    fn measure(&self, watchdogs: &DiskUse) -> u64 {
        let unseen = watchdogs.unshared.saturating_add(in_flight().get(&self.folder).copied().unwrap_or(0));
        let mut tally = Tally::default();
        let borrowed = self.borrowed.as_ref().map_or(0, |folder| tally.add_tree(folder));
        for folder in &self.counted {
            tally.add_tree(folder);
        }
        (tally.bytes - watchdogs.baseline.unwrap_or(borrowed).min(borrowed)).saturating_add(unseen)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.settle(u64::MAX);
    }
}
