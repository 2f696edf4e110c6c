//! The child that measures disk use once, and judges it against the soft limit.

use std::path::Path;

use cap_std::{ambient_authority, fs::Dir};
use napbox_watchdog::{
    control::{CONTROL, ControlFile, DiskLimit, DiskUse, User},
    tree,
};

use crate::identity;

/// The exit status that asks PID 1 to stop the running commands.
pub const EXCEEDED: i32 = 3;
/// Growth that is let pass while over the limit, so that a shell's history file does not stop the clean-up.
const SLACK: u64 = 64 << 10;

pub fn run(limit: &DiskLimit, user: User) -> i32 {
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
    if after.used > limit.bytes && after.used > before.used + SLACK { EXCEEDED } else { 0 }
}
