//! The disk limit, for what the host writes into a sandbox. No watchdog need be running, so the
//! host keeps count.
//!
//! The count only grows. When it would pass the limit, the files are measured and it starts again
//! from the truth.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use napbox_files::{
    Quota, Room,
    usage::{Tally, spare_space},
};
use napbox_protocol::{
    control::{ControlFile, DiskUse},
    frame,
};
use serde::{Deserialize, Serialize};

use super::claim::{self, Claim};

/// In the sandbox's folder. It holds the ledger and the claims.
const UPLOADS: &str = "uploads";
const LEDGER: &str = "ledger";
/// Room is taken in steps that double up to this, so that a small write seldom touches the ledger.
const LARGEST_STEP: u64 = 8 << 20;
/// A claim may be off by this much, so that a small write never needs one.
const CLAIM_SLACK: u64 = 256 << 10;
/// Uploads stop this short of the limit. Past it, the watchdog would look for a command to blame.
const MARGIN: u64 = 64 << 10;

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    measured: u64,
    added: u64,
}

/// What counts against a sandbox's limit, as the host sees it.
pub(crate) struct Counted {
    /// The sandbox's own folder, and its watchdog's.
    pub folder: PathBuf,
    pub control: PathBuf,
    /// Folders that count in full.
    pub own: Vec<PathBuf>,
    /// A folder of the user's, which counts for its growth.
    pub borrowed: Option<PathBuf>,
    pub limit: u64,
    pub keep_free: u64,
}

/// One writer's dealings with one sandbox's limit.
pub(crate) struct Allowance {
    counted: Counted,
    grant: Mutex<Grant>,
}

#[derive(Default)]
struct Grant {
    unspent: u64,
    /// What has been taken and shows in no folder yet, the unspent included.
    in_flight: u64,
    claim: Option<Claim>,
    last_step: u64,
}

impl Grant {
    fn claimed(&self) -> u64 {
        self.claim.as_ref().map_or(0, Claim::bytes)
    }
}

impl Quota for Allowance {
    fn reserve(&self, bytes: u64) -> io::Result<()> {
        self.top_up(&mut self.grant(), bytes)
    }

    fn spend(&self, bytes: u64) -> io::Result<()> {
        let mut grant = self.grant();
        self.top_up(&mut grant, bytes)?;
        grant.unspent -= bytes;
        Ok(())
    }

    fn settle(&self, bytes: u64) {
        let mut grant = self.grant();
        grant.in_flight -= bytes;
        let in_flight = grant.in_flight;
        if let Some(claim) = &mut grant.claim
            && claim.bytes() > in_flight + CLAIM_SLACK
        {
            // A claim that stays too high errs on the safe side.
            let _ = claim.set(in_flight);
        }
    }
}

impl Allowance {
    pub fn new(counted: Counted) -> Self {
        let limit = counted.limit.saturating_sub(MARGIN);
        Self {
            counted: Counted { limit, ..counted },
            grant: Mutex::default(),
        }
    }

    fn grant(&self) -> MutexGuard<'_, Grant> {
        self.grant.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn top_up(&self, grant: &mut Grant, bytes: u64) -> io::Result<()> {
        let needed = bytes.saturating_sub(grant.unspent);
        if needed == 0 {
            return Ok(());
        }
        let space = rustix::fs::statvfs(
            self.counted
                .borrowed
                .as_ref()
                .unwrap_or(&self.counted.folder),
        )?;
        if spare_space(&space, self.counted.keep_free)
            .is_some_and(|spare| spare.max(0).unsigned_abs() < needed)
        {
            return Err(Room::host_is_short());
        }
        let uploads = self.counted.folder.join(UPLOADS);
        // Not its parents, which would bring back the folder of a sandbox that has been removed.
        match fs::create_dir(&uploads) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made?,
        }
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(uploads.join(LEDGER))?;
        file.lock()?;
        let mut stored = [0; 32];
        file.read_at(&mut stored, 0)?;
        let mut ledger: Ledger = frame::decode(&stored).unwrap_or_default();
        let watchdogs = DiskUse::load(&self.counted.control).unwrap_or_default();
        let mut used = ledger
            .measured
            .max(watchdogs.used)
            .saturating_add(ledger.added);
        if used.saturating_add(needed) > self.counted.limit {
            // Claims come first, so that a file that takes its name meanwhile is not missed.
            let others = claim::total(&uploads)?.saturating_sub(grant.claimed());
            used = self
                .measure(&watchdogs)
                .saturating_add(others)
                .saturating_add(grant.in_flight);
            ledger = Ledger {
                measured: used,
                added: 0,
            };
        }
        let room = self.counted.limit.saturating_sub(used);
        if needed > room {
            return Err(Room::past_the_limit());
        }
        let step = needed.max((grant.last_step * 2).min(LARGEST_STEP).min(room / 4));
        // Folders grow with their names too, so the count has to run ahead of the bytes.
        ledger.added += step + step / 8;
        file.write_all_at(&frame::encode(&ledger), 0)?;
        if grant.in_flight + step > grant.claimed() + CLAIM_SLACK {
            let claim = match &mut grant.claim {
                Some(claim) => claim,
                none => none.insert(Claim::new(&uploads)?),
            };
            claim.set(grant.in_flight + step)?;
        }
        grant.unspent += step;
        grant.in_flight += step;
        grant.last_step = step;
        Ok(())
    }

    fn measure(&self, watchdogs: &DiskUse) -> u64 {
        let mut tally = Tally::default();
        let borrowed = self
            .counted
            .borrowed
            .as_ref()
            .map_or(0, |folder| tally.add_tree(folder));
        for folder in &self.counted.own {
            tally.add_tree(folder);
        }
        (tally.bytes - watchdogs.baseline.unwrap_or(borrowed).min(borrowed))
            .saturating_add(watchdogs.unshared)
    }
}
