//! Reaching a watchdog: by its socket where that crosses the mount, otherwise by the relay.

use std::{
    collections::HashMap,
    io::{self, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use napbox_watchdog::{
    control::{ControlFile, PROXY, Phase, SOCKET},
    frame,
    protocol::{Reply, Request, Status, VERSION},
};

use super::{connection::Connection, relay::Relay};
use crate::{
    engine::{Engine, RunState},
    error::{Error, ErrorKind, Result},
    settings::Transport,
};

/// A watchdog answers within microseconds, so after this long the engine is asked whether it is paused.
const PROMPT: Duration = Duration::from_millis(500);
/// How long an unpaused one gets, on a host that is badly overloaded.
const PATIENCE: Duration = Duration::from_secs(60);
/// Beside a microVM's control folder: that of the container around it, and the folder of the socket to the guest.
pub(crate) const VM_CONTROL: &str = "vm/control";
pub(crate) const VM_LINK: &str = "vm/link";

/// What all links of one controller share.
pub(crate) struct Wires {
    transport: Transport,
    /// By container.
    relays: Mutex<HashMap<String, Arc<Relay>>>,
    opening_relay: tokio::sync::Mutex<()>,
}

impl Wires {
    pub fn new(transport: Transport) -> Self {
        Self { transport, relays: Mutex::default(), opening_relay: tokio::sync::Mutex::default() }
    }

    fn relays(&self) -> std::sync::MutexGuard<'_, HashMap<String, Arc<Relay>>> {
        self.relays.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone)]
pub(crate) struct Link {
    pub wires: Arc<Wires>,
    pub engine: Engine,
    pub control: Arc<Path>,
    /// The container's id or name.
    pub container: Arc<str>,
}

impl Link {
    pub fn phase(&self) -> Option<Phase> {
        Phase::load(&self.control).ok()
    }

    /// Whether the watchdog seems to be gone, as far as can be told without the engine.
    pub fn has_left(&self) -> bool {
        self.phase() != Some(Phase::Running) || self.dial_now().is_err()
    }

    /// Whether its socket takes a connection, which proves that it runs whatever any engine says.
    pub fn listens(&self) -> bool {
        connect(&self.guest_link().unwrap_or_else(|| self.control.to_path_buf())).is_ok()
    }

    /// The same for the proxy of a filtered network.
    pub fn proxy_listens(&self) -> bool {
        connect(&self.proxy_folder()).is_ok()
    }

    /// Whether the watchdog runs, or may: one that cannot be asked is given the benefit of the doubt.
    pub async fn answers(&self) -> bool {
        !matches!(self.status_after(&Request::Status).await, Ok(None))
    }

    pub fn is_relayed(&self) -> bool {
        self.wires.relays().contains_key(&*self.container)
    }

    /// Sends a request. `None` means that the watchdog is not running, and did not act on it.
    pub async fn ask(&self, request: &Request) -> Result<Option<(Reply, Connection)>> {
        let Some(stream) = self.dial().await? else { return Ok(None) };
        let stream = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream));
        let mut connection = Connection::new(stream.map_err(|error| Error::io("use a socket", &error))?);
        if connection.send(&(VERSION, request)).await.is_err() {
            return Ok(None);
        }
        // A command waits for as long as a checkpoint takes.
        let rounds = if matches!(request, Request::Exec(_)) { 15 } else { 1 };
        for patience in [PROMPT, PATIENCE * rounds] {
            if let Ok(reply) = tokio::time::timeout(patience, connection.frames.reply()).await {
                return Ok(reply.map_err(garbled)?.map(|reply| (reply, connection)));
            }
            if self.engine.state(&self.container).await == Ok(RunState::Paused) {
                return Err(self.paused());
            }
        }
        Err(Error::new(ErrorKind::Unresponsive, "the sandbox's watchdog does not answer")
            .fix("try `napbox stop`"))
    }

    /// The status that answers `request`, or `None` if the sandbox has stopped or is stopping.
    pub async fn status_after(&self, request: &Request) -> Result<Option<Status>> {
        match self.ask(request).await? {
            Some((Reply::Status(status), _)) => Ok(Some(status)),
            Some((Reply::Stopping, _)) | None => Ok(None),
            Some((other, _)) => Err(unexpected(&other)),
        }
    }

    /// Sends a request with no waiting and no engine call, as a destructor must. Returns whether it was sent.
    pub fn tell(&self, request: &Request) -> bool {
        self.dial_now().and_then(|mut stream| stream.write_all(&frame::message(&(VERSION, request)))).is_ok()
    }

    pub fn paused(&self) -> Error {
        let name: String = self.container.chars().take(12).collect();
        Error::new(ErrorKind::Unresponsive, "the sandbox's container is paused")
            .fix(format!("run `docker unpause {name}`"))
    }

    /// The way into a guest, if the sandbox was last started as one. The engine's exec would land beside it.
    fn guest_link(&self) -> Option<PathBuf> {
        Some(self.control.with_file_name(VM_LINK)).filter(|link| link.join(SOCKET).exists())
    }

    /// The folder that a filtered network's proxy writes to.
    pub fn proxy_folder(&self) -> PathBuf {
        self.guest_link()
            .map_or(self.control.to_path_buf(), |_| self.control.with_file_name(VM_CONTROL))
            .join(PROXY)
    }

    fn dial_now(&self) -> io::Result<UnixStream> {
        let relay = self.wires.relays().get(&*self.container).cloned();
        match (relay.map(|relay| relay.dial()), self.guest_link()) {
            (Some(Ok(stream)), _) => Ok(stream),
            (_, Some(link)) => connect(&link),
            _ if self.wires.transport == Transport::Relay => Err(io::ErrorKind::NotConnected.into()),
            _ => connect(&self.control),
        }
    }

    async fn dial(&self) -> Result<Option<UnixStream>> {
        match self.dial_now() {
            Ok(stream) => return Ok(Some(stream)),
            // This says nothing about the sandbox, and must not pass for its having stopped.
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
                return Err(
                    Error::io("connect to the sandbox", &error).fix("raise the limit with `ulimit -n`")
                );
            }
            Err(_) if self.phase() != Some(Phase::Running) || self.guest_link().is_some() => return Ok(None),
            Err(_) => {}
        }
        // It crashed, or its socket does not cross the mount.
        let _one_at_a_time = self.wires.opening_relay.lock().await;
        if let Ok(stream) = self.dial_now() {
            return Ok(Some(stream));
        }
        let relay = match Relay::open(&self.engine, &self.container).await {
            Ok(relay) => Arc::new(relay),
            Err(error) => {
                return match self.engine.state(&self.container).await? {
                    RunState::Paused => Err(self.paused()),
                    RunState::Running if self.phase() == Some(Phase::Running) => Err(error),
                    _ => Ok(None),
                };
            }
        };
        let mut relays = self.wires.relays();
        relays.retain(|_, relay| relay.is_open());
        relays.insert(self.container.to_string(), relay.clone());
        Ok(relay.dial().ok())
    }
}

/// Goes by a descriptor: a guest or a builder can put a symlink in the socket's place, and the path may be too long
/// for an address. Where there is no /proc this fails, and the relay takes over.
#[cfg(target_os = "linux")]
fn connect(folder: &Path) -> io::Result<UnixStream> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{Mode, OFlags, open, openat};

    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = open(folder, flags | OFlags::DIRECTORY, Mode::empty())?;
    let socket = openat(folder, SOCKET, flags, Mode::empty())?;
    UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
}

#[cfg(not(target_os = "linux"))]
fn connect(folder: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(folder.join(SOCKET))
}

pub(super) fn garbled(error: io::Error) -> Error {
    Error::new(ErrorKind::Unresponsive, format!("the sandbox's watchdog sent nonsense: {error}"))
}

/// The error for a reply that refuses, or that does not belong to the request.
pub(crate) fn unexpected(reply: &Reply) -> Error {
    match reply {
        Reply::Failed(reason) => Error::new(ErrorKind::NotStarted, reason),
        Reply::Unsupported => Error::new(ErrorKind::Busy, "the sandbox runs another version's watchdog")
            .fix("run `napbox create` for it once it is idle; its workspace is kept"),
        _ => garbled(io::Error::other("a reply out of turn")),
    }
}
