//! The exact measure of disk use.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
};

use napbox_files::usage::Tally;
use napbox_protocol::{
    control::{CONTROL, ControlFile, DiskUse},
    settings::{DiskLimit, Settings},
};

use super::{SLACK, gauge::Gauge, writable};
use crate::{identity, processes};

/// Whether to search the root filesystem for other folders that the workload can write. That is
/// done once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    KnownFolders,
    Everywhere,
}

/// One measurement at a time, until dropped.
pub struct Meter<'a> {
    settings: &'a Settings,
    limit: &'a DiskLimit,
    _turn: Option<File>,
}

pub fn last_measured() -> u64 {
    DiskUse::load(Path::new(CONTROL)).map_or(0, |disk| disk.used)
}

impl<'a> Meter<'a> {
    /// There is none for a sandbox with no limit.
    pub fn take(settings: &'a Settings) -> Option<Self> {
        let limit = settings.disk.as_ref()?;
        let turn = File::open(CONTROL)
            .ok()
            .filter(|folder| folder.lock().is_ok());
        Some(Self {
            settings,
            limit,
            _turn: turn,
        })
    }

    /// Whether a sandbox that held `before` bytes, and holds `used` now, has grown where it had no
    /// room to.
    pub fn has_overfilled(&self, before: u64, used: u64) -> bool {
        used > before.saturating_add(SLACK) && self.room(used) < 0
    }

    pub fn room(&self, used: u64) -> i64 {
        Gauge::new(self.settings).room(self.settings, used)
    }

    /// Measures, records and returns the bytes in use.
    pub fn measure(&self, reach: Reach) -> u64 {
        let elsewhere = writable::folders(self.settings, reach);
        let before = DiskUse::load(Path::new(CONTROL)).unwrap_or_default();
        let mut after = identity::seeing_all(self.settings.user, || {
            self.add_up(&elsewhere, before.baseline)
        });
        after.least_while_over = before
            .least_while_over
            .filter(|_| self.room(after.used) < 0);
        if after != before {
            let _ = after.save(Path::new(CONTROL));
        }
        after.used
    }

    /// For a command that starts with no room: how much the like of it have added so far.
    pub fn added_while_over(&self) -> u64 {
        let mut disk = DiskUse::load(Path::new(CONTROL)).unwrap_or_default();
        let least = disk
            .least_while_over
            .map_or(disk.used, |least| least.min(disk.used));
        disk.least_while_over = Some(least);
        let _ = disk.save(Path::new(CONTROL));
        disk.used - least
    }

    fn add_up(&self, elsewhere: &[impl AsRef<Path>], baseline: Option<u64>) -> DiskUse {
        let mut tally = Tally::default();
        for mount in &self.limit.exempt {
            tally.exclude(mount);
        }

        let borrowed = self
            .limit
            .borrowed
            .as_ref()
            .map(|folder| tally.add_tree(folder));
        let baseline = borrowed.map(|size| baseline.unwrap_or(size));
        let discount = borrowed.min(baseline).unwrap_or(0);

        let mut shared = borrowed.unwrap_or(0);
        for folder in &self.limit.folders {
            let size = tally.add_tree(folder);
            if device_of(folder) != device_of(Path::new("/")) {
                shared += size;
            }
        }
        let created = i64::try_from(self.limit.created.as_secs()).unwrap_or(0);
        for folder in elsewhere {
            tally.add_changed(folder.as_ref(), created);
        }
        add_deleted_files(&mut tally, self.settings);

        // Folders that lie too deep to be seen could hold any amount.
        let unseen = if tally.incomplete {
            self.limit.bytes
        } else {
            0
        };
        DiskUse {
            used: tally.bytes - discount + unseen,
            baseline,
            unshared: tally.bytes - shared,
            least_while_over: None,
        }
    }
}

fn device_of(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.dev())
}

/// A file that is deleted while it is open, or never had a name, still takes its space.
fn add_deleted_files(tally: &mut Tally, settings: &Settings) {
    for process in processes::workload() {
        for descriptor in fs::read_dir(format!("/proc/{}/fd", process.pid))
            .into_iter()
            .flatten()
            .flatten()
        {
            let Ok(target) = fs::read_link(descriptor.path()) else {
                continue;
            };
            if target
                .as_os_str()
                .as_encoded_bytes()
                .ends_with(b" (deleted)")
                && is_metered(settings, &target)
                && let Ok(metadata) = fs::metadata(descriptor.path())
                && metadata.is_file()
            {
                tally.add_unlinked(metadata);
            }
        }
    }
}

/// Whether a file, as `/proc` names it, is on a disk and counts.
pub fn is_metered(settings: &Settings, path: &Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes();
    let in_memory = name.starts_with(b"/memfd:") || path.starts_with("/dev");
    let mut exempt = settings.disk.iter().flat_map(|limit| &limit.exempt);
    !in_memory && !exempt.any(|mount| path.starts_with(mount))
}
