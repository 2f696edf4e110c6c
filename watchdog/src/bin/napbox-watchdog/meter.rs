//! Measuring disk use, and judging it against the soft limit.

use std::{fs::File, path::Path};

use cap_std::{ambient_authority, fs::Dir};
use napbox_watchdog::{
    control::{CONTROL, ControlFile, DiskLimit, DiskUse, User},
    tree,
};

use crate::{identity, sys};

/// The exit status that asks PID 1 to stop the running commands.
pub const EXCEEDED: i32 = 3;
/// Growth that is let pass while over the limit, so that a shell's history file does not stop the clean-up.
const SLACK: u64 = 64 << 10;

pub fn run(limit: &DiskLimit, user: User) -> i32 {
    let (before, after) = measure(limit, user);
    if has_grown_past(limit, before, after) { EXCEEDED } else { 0 }
}

pub fn last_measured() -> u64 {
    DiskUse::load(Path::new(CONTROL)).map_or(0, |disk| disk.used)
}

/// For a keeper whose command has just ended, and began when `before` bytes were in use. Most commands are over
/// before PID 1 next measures, which would then blame the next one.
pub fn has_overfilled(limit: &DiskLimit, user: User, before: u64) -> bool {
    let written = sys::bytes_written_by_children();
    has_grown_past(limit, before, before + written) && has_grown_past(limit, before, measure(limit, user).1)
}

fn has_grown_past(limit: &DiskLimit, before: u64, after: u64) -> bool {
    after > limit.bytes && after > before + SLACK
}

/// Returns the last measurement and this one.
fn measure(limit: &DiskLimit, user: User) -> (u64, u64) {
    let _one_at_a_time = File::open(CONTROL).inspect(|folder| drop(folder.lock()));
    let size =
        |path: &Path| Dir::open_ambient_dir(path, ambient_authority()).map_or(0, |top| tree::measure(&top));
    let (own, borrowed) = identity::as_owner(user, || {
        (limit.folders.iter().map(|folder| size(folder)).sum::<u64>(), limit.borrowed.as_deref().map(size))
    });
    let before = DiskUse::load(Path::new(CONTROL)).unwrap_or_default();
    let baseline = borrowed.map(|now| before.baseline.unwrap_or(now));
    let after = DiskUse { used: own + borrowed.unwrap_or(0).saturating_sub(baseline.unwrap_or(0)), baseline };
    if after != before {
        let _ = after.save(Path::new(CONTROL));
    }
    (before.used, after.used)
}
