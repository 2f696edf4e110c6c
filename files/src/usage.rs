//! Adding up the disk that folders take, while a workload may be changing them. No symlink is
//! followed.

use std::{collections::BTreeSet, path::Path};

use cap_fs_ext::DirExt;
use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata, MetadataExt},
};

/// How deep a walk goes. Each level holds two descriptors.
const MAX_DEPTH: usize = 400;

/// Free space that writers leave on top of what is to be kept free, as it takes a moment to stop
/// them.
pub const BRAKING_ROOM: u64 = 192 << 20;

/// A sum in which each file counts once, however many names it has.
#[derive(Debug, Default)]
pub struct Tally {
    /// The sum so far.
    pub bytes: u64,
    /// Whether some folder lay too deep to be seen.
    pub incomplete: bool,
    /// By device and inode.
    seen: BTreeSet<(u64, u64)>,
}

impl Tally {
    /// Leaves a file or folder out, wherever a walk meets it.
    pub fn exclude(&mut self, path: &Path) {
        if let Ok(metadata) = std::fs::metadata(path) {
            self.is_new(&Metadata::from_just_metadata(metadata));
        }
    }

    /// Adds all below `top` on the same filesystem, as far as it can be read. Returns how much that
    /// was.
    pub fn add_tree(&mut self, top: &Path) -> u64 {
        self.add_changed(top, i64::MIN)
    }

    /// The same, for what has changed at or after a time in seconds since the Unix epoch.
    pub fn add_changed(&mut self, top: &Path, since: i64) -> u64 {
        let before = self.bytes;
        if let Ok(top) = Dir::open_ambient_dir(top, ambient_authority())
            && let Ok(metadata) = top.dir_metadata()
            && self.is_new(&metadata)
        {
            self.walk(&top, metadata.dev(), since, 0);
        }
        self.bytes - before
    }

    /// Adds a file that no folder lists.
    pub fn add_unlinked(&mut self, metadata: std::fs::Metadata) {
        let metadata = Metadata::from_just_metadata(metadata);
        if self.is_new(&metadata) {
            self.bytes += metadata.blocks() * 512;
        }
    }

    fn is_new(&mut self, metadata: &Metadata) -> bool {
        self.seen.insert((metadata.dev(), metadata.ino()))
    }

    fn walk(&mut self, folder: &Dir, device: u64, since: i64, depth: usize) {
        for entry in folder.entries().into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else {
                continue;
            };
            let is_foreign = metadata.is_dir() && metadata.dev() != device;
            if is_foreign || self.seen.contains(&(metadata.dev(), metadata.ino())) {
                continue;
            }
            if metadata.is_dir() || metadata.nlink() > 1 {
                self.is_new(&metadata);
            }
            if metadata.ctime() >= since {
                self.bytes += metadata.blocks() * 512;
            }
            if !metadata.is_dir() {
                continue;
            }
            if depth == MAX_DEPTH {
                self.incomplete = true;
            } else if let Ok(below) = folder.open_dir_nofollow(entry.file_name()) {
                self.walk(&below, device, since, depth + 1);
            }
        }
    }
}

/// How many more bytes a filesystem can take before less than `keep_free` is left. There is no such
/// bound on one that is no larger than that.
pub fn spare_space(space: &rustix::fs::StatVfs, keep_free: u64) -> Option<i64> {
    let size = space.f_blocks.saturating_mul(space.f_frsize);
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    (keep_free > 0 && size > keep_free).then(|| difference(free, keep_free + BRAKING_ROOM))
}

/// `left - right`, which may be negative.
pub fn difference(left: u64, right: u64) -> i64 {
    let signed = |bytes| i64::try_from(bytes).unwrap_or(i64::MAX);
    signed(left) - signed(right)
}
