//! The host's end of the relay: one engine exec that carries every connection to a watchdog.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    sync::mpsc::{self, Sender},
    thread::{self, JoinHandle},
};

use napbox_watchdog::{
    control::WATCHDOG_ID,
    mux::{self, End},
};

use crate::{
    engine::Engine,
    error::{Error, Result},
};

pub(super) struct Relay {
    sockets: Sender<UnixStream>,
    bell: UnixStream,
    thread: JoinHandle<io::Result<()>>,
}

impl Relay {
    pub async fn open(engine: &Engine, container: &str) -> Result<Self> {
        tracing::debug!("opening a relay to {container}");
        let argv = vec!["/.napbox/watchdog".into(), "relay".into()];
        let trunk = engine.exec(container, format!("{WATCHDOG_ID}:{WATCHDOG_ID}"), argv).await?;
        let start = || {
            let (trunk, (sender, sockets), (ringer, bell)) =
                (trunk.into_std()?, mpsc::channel(), UnixStream::pair()?);
            let thread = thread::Builder::new()
                .spawn(move || mux::run(&trunk, &trunk, &End::Caller { sockets, bell }))?;
            Ok(Self { sockets: sender, bell: ringer, thread })
        };
        start().map_err(|error| Error::io("start the relay", &error))
    }

    pub fn is_open(&self) -> bool {
        !self.thread.is_finished()
    }

    /// A socket that behaves as one connected to the watchdog would.
    pub fn dial(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.sockets.send(theirs).map_err(|_| io::ErrorKind::NotConnected)?;
        (&self.bell).write_all(&[0])?;
        Ok(ours)
    }
}
