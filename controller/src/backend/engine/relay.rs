//! The host's end of the relay: one engine exec that carries every connection to a watchdog.

use std::{
    collections::HashMap,
    io::{self, Write},
    os::unix::net::UnixStream,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use napbox_protocol::{
    control::WATCHDOG_ID,
    messages::VERSION,
    mux::{self, End},
};
use tokio::sync::OnceCell;

use super::api::Engine;
use crate::error::{Error, Result};

const HEARTBEAT: Duration = Duration::from_secs(10);

/// The relays of one controller, by container. Callers who want the same one share its opening.
#[derive(Default)]
pub(crate) struct Relays(Mutex<HashMap<String, Arc<OnceCell<Arc<Relay>>>>>);

pub(crate) struct Relay {
    sockets: Sender<UnixStream>,
    bell: UnixStream,
    thread: JoinHandle<io::Result<()>>,
}

impl Relays {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Arc<OnceCell<Arc<Relay>>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The container's latest, which may have ended.
    pub fn get(&self, container: &str) -> Option<Arc<Relay>> {
        self.all().get(container)?.get().cloned()
    }

    /// For a container that has been started again.
    pub fn forget(&self, container: &str) {
        self.all().remove(container);
    }

    pub async fn open(
        &self,
        engine: &Engine,
        container: &str,
        protocol: u16,
    ) -> Result<Arc<Relay>> {
        let slot = {
            let mut all = self.all();
            all.retain(|_, slot| {
                slot.get()
                    .map_or(Arc::strong_count(slot) > 1, |relay| relay.is_open())
            });
            all.entry(container.into()).or_default().clone()
        };
        slot.get_or_try_init(|| Relay::open(engine, container, protocol))
            .await
            .cloned()
    }
}

impl Relay {
    async fn open(engine: &Engine, container: &str, protocol: u16) -> Result<Arc<Self>> {
        tracing::debug!("opening a relay to {container}");
        let argv = vec!["/.napbox/watchdog".into(), "relay".into()];
        let trunk = engine
            .exec(container, format!("{WATCHDOG_ID}:{WATCHDOG_ID}"), argv)
            .await?;
        // The relay of protocol 1 would end at the first.
        let heartbeat = (protocol == VERSION).then_some(HEARTBEAT);
        Self::start(trunk, heartbeat)
            .map(Arc::new)
            .map_err(|error| Error::io("start the relay", &error))
    }

    fn start(trunk: tokio::net::UnixStream, heartbeat: Option<Duration>) -> io::Result<Self> {
        let trunk = trunk.into_std()?;
        let (sender, sockets) = mpsc::channel();
        let (ringer, bell) = UnixStream::pair()?;
        let carry = move || {
            mux::run(
                &trunk,
                &trunk,
                &End::Caller {
                    sockets,
                    bell,
                    heartbeat,
                },
            )
        };
        Ok(Self {
            sockets: sender,
            bell: ringer,
            thread: thread::Builder::new().spawn(carry)?,
        })
    }

    fn is_open(&self) -> bool {
        !self.thread.is_finished()
    }

    /// A socket that behaves as one connected to the watchdog would.
    pub fn dial(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.sockets
            .send(theirs)
            .map_err(|_| io::ErrorKind::NotConnected)?;
        (&self.bell).write_all(&[0])?;
        Ok(ours)
    }
}
