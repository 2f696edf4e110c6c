//! Reaching a watchdog: by its socket where that crosses the mount, and otherwise by the relay.

use std::{
    io,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use napbox_protocol::{
    control::{ControlFile, Phase, SOCKET},
    journal::{self, Entry, Query},
    messages::VERSION,
};

use super::{
    EngineBackend,
    api::Engine,
    container::{Container, VM_LINK},
    relay::{Relay, Relays},
};
use crate::{
    backend::RunState,
    error::{Error, ErrorKind, Result},
    link::{Connector, Link},
    settings::Transport,
    spec::Instance,
};

impl EngineBackend {
    pub(super) fn connector_to(
        &self,
        control: PathBuf,
        instance: Option<&Instance>,
    ) -> EngineConnector {
        EngineConnector {
            relays: self.relays.clone(),
            transport: self.settings.transport,
            engine: self.engine.clone(),
            control,
            container: instance.map(|instance| instance.id.clone()),
            protocol: instance.map_or(VERSION, |instance| instance.protocol),
        }
    }

    pub(super) fn connector(&self, container: &Container) -> EngineConnector {
        self.connector_to(container.control(), Some(&container.instance))
    }

    pub(super) fn link(&self, container: &Container) -> Link {
        self.connector(container).into_link()
    }

    /// To the container's PID 1, which for a microVM is not the sandbox's.
    pub(super) fn outer_link(&self, container: &Container) -> Link {
        self.connector_to(container.outer_control(), Some(&container.instance))
            .into_link()
    }
}

#[derive(Clone)]
pub(crate) struct EngineConnector {
    pub relays: Arc<Relays>,
    pub transport: Transport,
    pub engine: Engine,
    pub control: PathBuf,
    /// The container's id or name. With none, there is no relay.
    pub container: Option<String>,
    pub protocol: u16,
}

impl EngineConnector {
    pub fn into_link(self) -> Link {
        let protocol = self.protocol;
        Link::new(self, protocol)
    }

    pub fn phase(&self) -> Option<Phase> {
        Phase::load(&self.control).ok()
    }

    /// Whether the watchdog seems to be gone, as far as can be told without the engine.
    pub fn has_left(&self) -> bool {
        self.phase() != Some(Phase::Running) || self.try_dial().is_err()
    }

    /// Whether its socket takes a connection, which proves that it runs whatever any engine says.
    pub fn listens(&self) -> bool {
        connect(self.guest_link().as_ref().unwrap_or(&self.control)).is_ok()
    }

    pub fn is_relayed(&self) -> bool {
        self.relay().is_some()
    }

    fn relay(&self) -> Option<Arc<Relay>> {
        self.relays.get(self.container.as_ref()?)
    }

    pub fn paused(&self) -> Error {
        let name: String = self
            .container
            .iter()
            .flat_map(|id| id.chars())
            .take(12)
            .collect();
        Error::new(ErrorKind::Unresponsive, "the sandbox's container is paused")
            .fix(format!("run `docker unpause {name}`"))
    }

    /// The way into a guest, if the sandbox was last started as one. The engine's exec would land
    /// beside it.
    fn guest_link(&self) -> Option<PathBuf> {
        Some(self.control.with_file_name(VM_LINK)).filter(|link| link.join(SOCKET).exists())
    }

    fn try_dial(&self) -> io::Result<UnixStream> {
        if let Some(Ok(stream)) = self.relay().map(|relay| relay.dial()) {
            return Ok(stream);
        }
        match self.guest_link() {
            Some(link) => connect(&link),
            None if self.transport == Transport::Relay => Err(io::ErrorKind::NotConnected.into()),
            None => connect(&self.control),
        }
    }
}

#[async_trait]
impl Connector for EngineConnector {
    async fn dial(&self) -> Result<Option<UnixStream>> {
        match self.try_dial() {
            Ok(stream) => return Ok(Some(stream)),
            // This says nothing about the sandbox, and must not pass for its having stopped.
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
                return Err(Error::io("connect to the sandbox", &error)
                    .fix("raise the limit with `ulimit -n`"));
            }
            Err(_) if self.phase() != Some(Phase::Running) || self.guest_link().is_some() => {
                return Ok(None);
            }
            Err(_) => {}
        }
        // It crashed, or its socket does not cross the mount.
        let Some(container) = &self.container else {
            return Ok(None);
        };
        let error = match self
            .relays
            .open(&self.engine, container, self.protocol)
            .await
        {
            Ok(relay) => return Ok(relay.dial().ok()),
            Err(error) => error,
        };
        match self.engine.state(container).await? {
            RunState::Paused => Err(self.paused()),
            RunState::Running if self.phase() == Some(Phase::Running) => Err(error),
            _ => Ok(None),
        }
    }

    fn dial_now(&self) -> Option<UnixStream> {
        self.try_dial().ok()
    }

    async fn obstacle(&self) -> Option<Error> {
        let state = self.engine.state(self.container.as_ref()?).await;
        (state == Ok(RunState::Paused)).then(|| self.paused())
    }

    async fn history(&self, query: Query) -> Result<Vec<Entry>> {
        Ok(journal::find(&self.control, query))
    }
}

/// Goes by a descriptor: a guest or a builder can put a symlink in the socket's place, and the path
/// may be too long for an address. Where there is no /proc this fails, and the relay takes over.
#[cfg(target_os = "linux")]
pub(super) fn connect(folder: &Path) -> io::Result<UnixStream> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{Mode, OFlags, open, openat};

    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = open(folder, flags | OFlags::DIRECTORY, Mode::empty())?;
    let socket = openat(folder, SOCKET, flags, Mode::empty())?;
    UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn connect(folder: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(folder.join(SOCKET))
}
