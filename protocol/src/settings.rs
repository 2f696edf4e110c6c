//! What a watchdog is told by [`crate::messages::Request::Configure`]. It lives in PID 1's memory.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    frame,
    messages::{CommandInfo, Launch},
};

/// A sandbox's settings. The user, the mounts, the network, the spare's role and the main program
/// take effect once, at the first Configure; all else can change live.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Names the container that these settings are for. Any other refuses them.
    pub generation: String,
    /// The idle timeout.
    pub idle: Option<Duration>,
    /// The end of the lifetime, since the Unix epoch.
    pub expires: Option<Duration>,
    /// The time between TERM and KILL.
    pub grace: Duration,
    /// Whether the watchdog acts on the deadlines, or only reports them.
    pub self_stop: bool,
    /// Who commands run as, unless they name another.
    #[serde(with = "frame::nested")]
    pub user: User,
    /// Variables on top of the image's.
    pub env: Vec<(String, String)>,
    /// Mount points of tmpfs that are to belong to the workload.
    pub scratch: Vec<PathBuf>,
    /// Mounts to check before any command runs.
    pub pinned: Vec<PinnedMount>,
    /// There is one if the network is filtered.
    #[serde(with = "frame::nested")]
    pub filter: Option<Filter>,
    /// The limit on disk use.
    #[serde(with = "frame::nested")]
    pub disk: Option<DiskLimit>,
    /// Whether the sandbox is claimed for one run at a time.
    pub spare: Option<Spare>,
    /// Whether each command's processes are marked with a group, where subreapers do not work.
    pub marks_commands: bool,
    /// A program to run as the workload and to exit with, such as a VMM. No command runs beside it.
    pub main: Vec<String>,
    /// What the watchdog keeps running.
    pub residents: Vec<Resident>,
}

/// A command that the watchdog starts by itself, and again whenever it has ended. It does not make
/// the sandbox busy. Clients reach it by its id, like any other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Resident {
    /// Its id and label.
    pub info: CommandInfo,
    /// How to run it.
    #[serde(with = "frame::nested")]
    pub launch: Launch,
}

/// A filtered network, whose proxy is behind [`crate::control::PROXY_PORT`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// The file in which the proxy notes what it refuses, a line each.
    pub refusals: PathBuf,
}

/// A mount that must show this very file or folder, and not one that was swapped in on the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedMount {
    /// Its path in the container.
    pub target: PathBuf,
    /// The inode that was checked.
    pub inode: u64,
}

/// A user and a group, by number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    /// The user.
    pub uid: u32,
    /// The group.
    pub gid: u32,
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

impl From<Ids> for User {
    fn from(Ids { uid, gid }: Ids) -> Self {
        Self {
            uid,
            gid,
            ..Self::default()
        }
    }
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
    /// Mounts that do not count.
    pub exempt: Vec<PathBuf>,
    /// Bytes that the workload is to leave free on each filesystem that is larger than that.
    pub keep_free: u64,
    /// When the container was made, since the Unix epoch. Older files are the image's.
    pub created: Duration,
}
