//! An upper estimate of what has been written: how far free space has fallen.

use std::path::{Path, PathBuf};

use napbox_files::usage::{difference, spare_space};
use napbox_protocol::settings::Settings;
use rustix::fs::{StatVfs, StatVfsMountFlags, statvfs};

#[derive(Clone, Default)]
pub struct Gauge {
    filesystems: Vec<Filesystem>,
    /// How many bytes can be added before some filesystem has too little free.
    spare: Option<i64>,
    /// The sum of all falls, whoever caused them. Rises are left out, as they may be a neighbour's.
    pub growth: u64,
}

#[derive(Clone)]
struct Filesystem {
    path: PathBuf,
    free: u64,
}

fn free_bytes(space: &StatVfs) -> u64 {
    space.f_bfree.saturating_mul(space.f_frsize)
}

impl Gauge {
    /// Watches the state folder's filesystem, that of a borrowed workspace, and the engine's.
    pub fn new(settings: &Settings) -> Self {
        let Some(limit) = &settings.disk else {
            return Self::default();
        };
        let paths = limit
            .folders
            .first()
            .into_iter()
            .chain(&limit.borrowed)
            .map(PathBuf::as_path);
        let watch = |path: &Path| {
            let space = statvfs(path)
                .ok()
                .filter(|space| !space.f_flag.contains(StatVfsMountFlags::RDONLY))?;
            Some(Filesystem {
                path: path.into(),
                free: free_bytes(&space),
            })
        };
        let mut gauge = Self {
            filesystems: paths.chain([Path::new("/")]).filter_map(watch).collect(),
            ..Self::default()
        };
        gauge.sample(settings);
        gauge
    }

    /// Returns how far free space has fallen since the last sample.
    pub fn sample(&mut self, settings: &Settings) -> u64 {
        // The paths are mostly on one filesystem, so their falls are not added up.
        let mut fall = 0;
        let keep_free = settings.disk.as_ref().map_or(0, |limit| limit.keep_free);
        self.spare = None;
        for filesystem in &mut self.filesystems {
            let Ok(space) = statvfs(&filesystem.path) else {
                continue;
            };
            fall = fall.max(filesystem.free.saturating_sub(free_bytes(&space)));
            filesystem.free = free_bytes(&space);
            self.spare = self
                .spare
                .into_iter()
                .chain(spare_space(&space, keep_free))
                .min();
        }
        self.growth = self.growth.saturating_add(fall);
        fall
    }

    /// Whether it is the host's free space, and not the limit, that has no room for `bytes`.
    pub fn host_lacks(&self, bytes: u64) -> bool {
        self.spare
            .is_some_and(|spare| spare.max(0).unsigned_abs() < bytes)
    }

    /// What a sandbox that holds `used` bytes may add. It is negative for one that is over.
    pub fn room(&self, settings: &Settings, used: u64) -> i64 {
        let limit = settings.disk.as_ref().map_or(u64::MAX, |limit| limit.bytes);
        difference(limit, used).min(self.spare.unwrap_or(i64::MAX))
    }
}
