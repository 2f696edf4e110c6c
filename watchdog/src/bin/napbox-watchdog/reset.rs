//! The child that makes a spare as good as new. Whatever it cannot undo, or cannot prove undone, is
//! a failure.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use cap_std::fs::Dir;
use napbox_files::remove;
use napbox_protocol::{
    control::GATE,
    settings::{Settings, User},
};
use rustix::fs::{self as rfs, IFlags, Timestamps, UTIME_NOW};

use crate::{
    identity,
    sys::{self, Ipc},
};

/// A spare's state before its first run.
pub struct Pristine {
    folders: Vec<(PathBuf, fs::Permissions)>,
    sockets: Vec<String>,
}

impl Pristine {
    /// `None` if the workload could write somewhere that is not ours to wipe: a mount of the
    /// user's, an image's volume, or `/dev` when it is root.
    pub fn record(settings: &Settings) -> Option<Self> {
        let shared = ["/dev/shm", "/dev/mqueue"]
            .map(PathBuf::from)
            .into_iter()
            .filter(|folder| folder.exists());
        let scratch: Vec<PathBuf> = settings.scratch.iter().cloned().chain(shared).collect();
        for mount in fs::read_to_string("/proc/mounts").ok()?.lines() {
            let [_, point, kind, options, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let ours =
                point.starts_with(GATE) || scratch.iter().any(|folder| folder == Path::new(point));
            let stateless = matches!(kind, "proc" | "devpts" | "devtmpfs");
            if options.starts_with("rw")
                && !ours
                && !stateless
                && !is_closed_to(settings.user, point, kind)
            {
                return None;
            }
        }
        let with_mode = |folder: PathBuf| {
            fs::metadata(&folder)
                .ok()
                .map(|it| (folder, it.permissions()))
        };
        Some(Self {
            folders: scratch.into_iter().map(with_mode).collect::<Option<_>>()?,
            sockets: sockets(),
        })
    }

    /// Every process of the last run has gone by now.
    pub fn restore(&self, user: User) -> io::Result<()> {
        identity::become_workload(user)?;
        for (path, mode) in &self.folders {
            wipe(path, mode, user)?;
        }
        for (table, kind) in [
            ("shm", Ipc::Memory),
            ("msg", Ipc::Queue),
            ("sem", Ipc::Semaphores),
        ] {
            let objects = fs::read_to_string(format!("/proc/sysvipc/{table}"))?;
            let mut ids = objects
                .lines()
                .filter_map(|line| line.split_ascii_whitespace().nth(1)?.parse().ok());
            ids.try_for_each(|id| sys::remove_ipc(kind, id))?;
        }
        // A closed connection lingers in the kernel until its peer has answered.
        for _ in 0..20 {
            if sockets() == self.sockets {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(1));
        }
        Err(io::Error::other("sockets of the last run linger"))
    }
}

/// Engines mount devices, and a few small files and tmpfs of their own, writable for root alone.
fn is_closed_to(user: User, point: &str, kind: &str) -> bool {
    fs::metadata(point).is_ok_and(|metadata| {
        let is_device = !metadata.is_dir() && !metadata.is_file();
        let engines_own =
            metadata.is_file() || (kind == "tmpfs" && ["/dev", "/sys/fs/cgroup"].contains(&point));
        is_device || (engines_own && metadata.uid() != user.uid && metadata.mode() & 0o022 == 0)
    })
}

fn wipe(path: &Path, mode: &fs::Permissions, user: User) -> io::Result<()> {
    let owned = fs::metadata(path)?.uid() == user.uid;
    if owned {
        fs::set_permissions(path, mode.clone())?;
    }
    let folder = fs::File::open(path)?;
    if owned {
        let mut names = vec![0; 4096];
        let length = rfs::flistxattr(&folder, &mut names)?;
        for name in names[..length]
            .split(|byte| *byte == 0)
            .filter(|name| !name.is_empty())
        {
            if !name.starts_with(b"security.") {
                rfs::fremovexattr(&folder, name)?;
            }
        }
        if rfs::ioctl_getflags(&folder).is_ok_and(|flags| !flags.is_empty()) {
            rfs::ioctl_setflags(&folder, IFlags::empty())?;
        }
    }
    let folder = Dir::from_std_file(folder);
    remove::empty(&folder)?;
    let now = rfs::Timespec {
        tv_sec: 0,
        tv_nsec: UTIME_NOW,
    };
    Ok(rfs::futimens(
        &folder,
        &Timestamps {
            last_access: now,
            last_modification: now,
        },
    )?)
}

/// How many sockets of each protocol are in use in this network namespace.
fn sockets() -> Vec<String> {
    let read = |table| fs::read_to_string(table).unwrap_or_default();
    let tables = read("/proc/net/sockstat") + &read("/proc/net/sockstat6");
    let counts = tables
        .lines()
        .filter_map(|line| line.split_once(" inuse ")?.1.split(' ').next());
    counts.map(str::to_owned).collect()
}
