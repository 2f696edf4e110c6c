//! The control folder: the one place on the host that the watchdog can reach and the workload cannot.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::{Mode, OFlags, openat};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{frame, protocol::StopReason};

/// The uid and gid of the watchdog. Debian and systemd leave it unassigned, and it fits a rootless engine's range.
pub const WATCHDOG_ID: u32 = 65123;
/// A tmpfs in the container that only the watchdog's uid can enter.
pub const GATE: &str = "/.napbox/gate";
/// The control folder, as the watchdog sees it.
pub const CONTROL: &str = "/.napbox/gate/control";
/// The folder that holds the files mounted over `/etc/passwd` and its like.
pub const ETC: &str = "/.napbox/etc";
/// The loopback port that leads to a filtered network's proxy.
pub const PROXY_PORT: u16 = 31280;

/// What the watchdog reads at every start and on [`crate::protocol::Request::Reload`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Names the container that these settings are for; no other may start on this folder.
    pub generation: String,
    /// The idle timeout.
    pub idle: Option<Duration>,
    /// The end of the lifetime, since the Unix epoch.
    pub expires: Option<Duration>,
    /// The time between TERM and KILL.
    pub grace: Duration,
    /// Whether the watchdog acts on the deadlines, or only reports them.
    pub self_stop: bool,
    /// Who commands run as.
    pub user: User,
    /// Variables on top of the image's.
    pub env: Vec<(String, String)>,
    /// Mount points of tmpfs that are to belong to the workload.
    pub scratch: Vec<PathBuf>,
    /// Whether [`PROXY_PORT`] is served.
    pub filtered: bool,
    /// The soft limit on disk use.
    pub disk: Option<DiskLimit>,
    /// Whether the sandbox is claimed for one run at a time.
    pub spare: Option<Spare>,
    /// Whether each command's processes are marked with a group, where subreapers do not work.
    pub marks_commands: bool,
    /// A program to run as the workload and to exit with, such as a VMM. No other command is then accepted.
    pub main: Vec<String>,
    /// The rest of [`Self::disk`].
    #[serde(deserialize_with = "frame::added")]
    pub disk_context: DiskContext,
    /// Mounts to check before any command runs.
    #[serde(deserialize_with = "frame::added")]
    pub pinned: Vec<PinnedMount>,
}

/// A mount that must show this very file or folder, and not one that was swapped in for it on the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedMount {
    /// Its path in the container.
    pub target: PathBuf,
    /// The inode that was checked.
    pub inode: u64,
}

/// What else the disk meter needs to know.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskContext {
    /// Bytes that the workload is to leave free on each filesystem that is larger than that.
    pub keep_free: u64,
    /// When the container was made, since the Unix epoch. What is older in its root filesystem is the image's.
    pub created: Duration,
    /// Mounts that do not count.
    pub exempt: Vec<PathBuf>,
}

/// The limits that the watchdog finds in its own cgroup. Each is `None` where none is in force.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupLimits {
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// Thousandths of a CPU.
    pub millicpus: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u64>,
}

/// The workload's identity inside the container.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// Its user id.
    pub uid: u32,
    /// Its group id.
    pub gid: u32,
    /// A further group, such as that of `/dev/kvm`.
    pub group: Option<u32>,
    /// Whether it keeps the container's capabilities, as a system package manager must.
    pub capable: bool,
}

/// What becomes of a spare when its claim ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Spare {
    /// It is reset for the next claim.
    Reusable,
    /// It stops.
    SingleUse,
}

/// What the disk meter counts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DiskLimit {
    /// The limit.
    pub bytes: u64,
    /// Folders that count in full.
    pub folders: Vec<PathBuf>,
    /// A folder of the user's, which counts for its growth.
    pub borrowed: Option<PathBuf>,
}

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

impl ControlFile for Settings {
    const NAME: &str = "settings";
}

impl ControlFile for Phase {
    const NAME: &str = "phase";
}

impl ControlFile for DiskUse {
    const NAME: &str = "disk";
}

impl ControlFile for CgroupLimits {
    const NAME: &str = "limits";
}

/// The watchdog's socket, in the control folder and, for the relay, in the gate.
pub const SOCKET: &str = "socket";
/// The subfolder that is shared with a filtered network's proxy.
pub const PROXY: &str = "proxy";
/// In [`PROXY`]: the proxy exits when the one connection to this socket closes.
pub const LIFELINE: &str = "lifeline";

/// Opens a file of a control folder. A guest's kernel can write there, so the file may be a symlink or a FIFO,
/// and its folder a symlink.
pub fn open(path: &Path) -> io::Result<fs::File> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder =
        fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY).open(parent)?;
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}

/// Reads a file of a control folder, however huge it has been made.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let mut bytes = Vec::new();
    open(path)?.take(frame::MAX_PAYLOAD as u64).read_to_end(&mut bytes)?;
    frame::decode(&bytes)
}

/// Replaces a file in one step, readable by its owner and the folder's group. Each file has one writer at a time.
///
/// On a full disk it is written over the blocks that it has, or had before [`set_aside`], if it fits them.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let _ = fs::remove_file(&draft);
    let Err(error) = write_new(&draft, bytes).and_then(|()| fs::rename(&draft, path)) else { return Ok(()) };
    let _ = fs::remove_file(&draft);
    let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let old = if path.exists() { path.to_owned() } else { path.with_extension("old") };
    if is_full && overwrite(&old, bytes).is_ok() { fs::rename(old, path) } else { Err(error) }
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
    let mut file =
        fs::File::options().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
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
