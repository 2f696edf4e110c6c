//! The control folder, where the watchdog keeps what has to outlast it. The workload cannot reach
//! it.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    time::{Duration, SystemTime},
};

use rustix::fs::{Mode, OFlags, openat};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{frame, messages::StopReason};

/// The uid and gid of the watchdog. Debian and systemd leave it unassigned, and it fits a rootless
/// engine's range.
pub const WATCHDOG_ID: u32 = 65123;
/// A tmpfs in the container that only the watchdog's uid can enter.
pub const GATE: &str = "/.napbox/gate";
/// The control folder, as the watchdog sees it.
pub const CONTROL: &str = "/.napbox/gate/control";
/// The folder that holds the files mounted over `/etc/passwd` and its like.
pub const ETC: &str = "/.napbox/etc";
/// The loopback port that leads to a filtered network's proxy.
pub const PROXY_PORT: u16 = 31280;

/// The commands' working folder, to which relative paths refer.
pub const WORKSPACE: &str = "/workspace";
/// The same folder, under the name that other tools give it.
pub const WORKSPACE_ALIAS: &str = "/sandbox";

/// What the disk meter remembers across starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskUse {
    /// Bytes at the last measurement.
    pub used: u64,
    /// The size of the borrowed folder when it was first seen.
    pub baseline: Option<u64>,
    /// The part of `used` that no folder of the host's shows.
    #[serde(deserialize_with = "frame::added")]
    pub unshared: u64,
    /// While it has no room: the least that any command has found in use at its start.
    #[serde(deserialize_with = "frame::added")]
    pub least_while_over: Option<u64>,
}

/// Where a sandbox is in its life, as its watchdog last wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It listens. If its container is not running, it crashed.
    Running,
    /// It is stopping or has stopped.
    Stopped(StopReason),
}

/// A file of the control folder, and the type that it holds.
pub trait ControlFile: Serialize + DeserializeOwned {
    /// The file's name.
    const NAME: &str;

    /// Reads it from `folder`.
    fn load(folder: &Path) -> io::Result<Self> {
        read(&folder.join(Self::NAME))
    }

    /// Replaces it in `folder`.
    fn save(&self, folder: &Path) -> io::Result<()> {
        replace(&folder.join(Self::NAME), &frame::encode(self))
    }
}

impl ControlFile for Phase {
    const NAME: &str = "phase";
}

impl ControlFile for DiskUse {
    const NAME: &str = "disk";
}

/// The watchdog's socket, in the control folder and, for the relay, in the gate.
pub const SOCKET: &str = "socket";
/// The subfolder that is shared with a filtered network's proxy.
pub const PROXY: &str = "proxy";
/// In [`PROXY`]: the proxy exits when the one connection to this socket closes.
pub const LIFELINE: &str = "lifeline";

/// Opens a file of a control folder. A guest's kernel can write there, so the file may be a symlink
/// or a FIFO, and its folder a symlink.
pub fn open(path: &Path) -> io::Result<fs::File> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder = rustix::fs::open(
        parent,
        OFlags::NOFOLLOW | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}

/// Reads a file of a control folder, however huge it has been made.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let mut bytes = Vec::new();
    open(path)?
        .take(frame::MAX_PAYLOAD as u64)
        .read_to_end(&mut bytes)?;
    frame::decode(&bytes)
}

/// Replaces a file in one step, readable by its owner and the folder's group. Each file has one
/// writer at a time.
///
/// On a full disk it is written over the blocks that it has, or had before [`set_aside`], if it
/// fits them.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let _ = fs::remove_file(&draft);
    let Err(error) = write_new(&draft, bytes).and_then(|()| fs::rename(&draft, path)) else {
        return Ok(());
    };
    let _ = fs::remove_file(&draft);
    let is_full = matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    );
    let old = if path.exists() {
        path.to_owned()
    } else {
        path.with_extension("old")
    };
    if is_full && overwrite(&old, bytes).is_ok() {
        fs::rename(old, path)
    } else {
        Err(error)
    }
}

/// Makes a file count as missing, and keeps its blocks for its successor.
pub fn set_aside(path: &Path) {
    let _ = fs::rename(path, path.with_extension("old"));
}

fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::create_new(path)?;
    // In a guest the file is not the writer's own, and the watchdog's umask has already done this.
    let _ = file.set_permissions(fs::Permissions::from_mode(0o640));
    file.write_all(bytes)
}

fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = fs::File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if bytes.len() as u64 > file.metadata()?.blocks() * 512 {
        return Err(io::ErrorKind::StorageFull.into());
    }
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)
}

/// The wall clock, since the Unix epoch.
pub fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
