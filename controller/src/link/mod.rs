//! A watchdog over any byte stream: its commands, file calls and tunnels. This knows no path and no
//! engine; a [`Connector`] brings the stream.

mod capture;
mod command;
mod connection;
pub(crate) mod files;
mod input;
mod outcome;
mod process;

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use napbox_protocol::{
    frame,
    journal::{Entry, Query},
    messages::{CgroupLimits, Reply, Request, Status, VERSION},
    settings::Settings,
};

#[cfg(feature = "cli")]
pub(crate) use self::capture::whole_characters;
pub(crate) use self::connection::Connection;
pub use self::{
    command::{Command, CommandId},
    input::Input,
    outcome::{Cutoff, Event, Exit, Output},
    process::{Canceller, Process},
};
use crate::error::{Error, ErrorKind, Result};

/// A watchdog answers within microseconds, so after this long it may be paused.
const PROMPT: Duration = Duration::from_millis(500);
/// How long an unpaused one gets, on a host that is badly overloaded.
const PATIENCE: Duration = Duration::from_secs(60);
/// New work waits for as long as a checkpoint takes.
const PATIENCE_FOR_WORK: Duration = Duration::from_secs(15 * 60);
/// More entries than any journal holds.
const MAX_HISTORY: usize = 10_000;

/// A back end's way to one watchdog.
#[async_trait]
pub(crate) trait Connector: Send + Sync {
    /// A new connection, or none if the watchdog is not running.
    async fn dial(&self) -> Result<Option<UnixStream>>;

    /// The same with no waiting, as a destructor needs. It may fail although the watchdog runs.
    fn dial_now(&self) -> Option<UnixStream>;

    /// The reason why a watchdog is slow to answer, if waiting will not help.
    async fn obstacle(&self) -> Option<Error>;

    /// What a watchdog that cannot be asked has left in its journal.
    async fn history(&self, query: Query) -> Result<Vec<Entry>>;
}

#[derive(Clone)]
pub(crate) struct Link {
    connector: Arc<dyn Connector>,
    /// The version that the watchdog speaks.
    protocol: u16,
}

/// A reply, and the connection on which more may follow.
pub(crate) struct Answer {
    pub reply: Reply,
    pub connection: Connection,
}

impl Link {
    pub fn new(connector: impl Connector + 'static, protocol: u16) -> Self {
        Self {
            connector: Arc::new(connector),
            protocol,
        }
    }

    /// Sends a request. `None` means that the watchdog is not running, and did not act on it.
    pub async fn ask(&self, request: &Request) -> Result<Option<Answer>> {
        let Some(stream) = self.connector.dial().await? else {
            return Ok(None);
        };
        let mut connection = Connection::new(stream)?;
        if self.protocol != VERSION && !request.is_in_every_version() {
            return Ok(Some(Answer {
                reply: Reply::Unsupported,
                connection,
            }));
        }
        if connection.send(&(self.protocol, request)).await.is_err() {
            return Ok(None);
        }
        let is_work = matches!(request, Request::Exec(_) | Request::Files(_));
        for patience in [PROMPT, if is_work { PATIENCE_FOR_WORK } else { PATIENCE }] {
            if let Ok(reply) = tokio::time::timeout(patience, connection.frames.message()).await {
                return Ok(reply?.map(|reply| Answer { reply, connection }));
            }
            if let Some(obstacle) = self.connector.obstacle().await {
                return Err(obstacle);
            }
        }
        Err(Error::new(
            ErrorKind::Unresponsive,
            "the sandbox's watchdog does not answer",
        )
        .fix("try `napbox stop`"))
    }

    /// Asks for work. `None` means that the sandbox has to be brought back first.
    pub async fn ask_for_work(&self, request: &Request) -> Result<Option<Answer>> {
        let answer = self.ask(request).await?;
        Ok(answer.filter(|it| {
            !matches!(
                it.reply,
                Reply::Stopping | Reply::Unsupported | Reply::Unconfigured
            )
        }))
    }

    /// The same for a request after which the connection is the caller's to use.
    pub async fn open(&self, request: &Request) -> Result<Option<Connection>> {
        match self.ask_for_work(request).await? {
            Some(Answer {
                reply: Reply::Done,
                connection,
            }) => Ok(Some(connection)),
            Some(other) => Err(unexpected(&other.reply)),
            None => Ok(None),
        }
    }

    /// `None` if the sandbox has stopped or is stopping.
    pub async fn status(&self) -> Result<Option<Status>> {
        self.status_after(&Request::Status).await
    }

    /// Restarts the idle clock. `None` also if the watchdog has no settings yet.
    pub async fn touch(&self) -> Result<Option<Status>> {
        self.status_after(&Request::Touch).await
    }

    pub async fn status_after(&self, request: &Request) -> Result<Option<Status>> {
        match self.ask_for_work(request).await?.map(|answer| answer.reply) {
            Some(Reply::Status(status)) => Ok(Some(status)),
            Some(other) => Err(unexpected(&other)),
            None => Ok(None),
        }
    }

    /// Whether the watchdog runs, or may: one that cannot be asked is given the benefit of the
    /// doubt.
    pub async fn answers(&self) -> bool {
        !matches!(self.status().await, Ok(None))
    }

    /// Returns the limits that the watchdog finds in force, unless it has stopped.
    pub async fn configure(&self, settings: Settings) -> Result<Option<CgroupLimits>> {
        match self
            .ask(&Request::Configure(settings.into()))
            .await?
            .map(|answer| answer.reply)
        {
            Some(Reply::Configured(limits)) => Ok(Some(limits)),
            Some(Reply::Stopping) | None => Ok(None),
            Some(Reply::Failed(cause)) => Err(Error::new(
                ErrorKind::Engine,
                format!("the sandbox did not start: {cause}"),
            )),
            Some(other) => Err(unexpected(&other)),
        }
    }

    /// Whether the watchdog runs, and the proxy of its filtered network has died.
    pub async fn has_lost_proxy(&self) -> Result<bool> {
        let answer = self.ask(&Request::Ping).await?;
        Ok(answer.is_some_and(|it| it.reply == Reply::Pong { proxy_lost: true }))
    }

    /// Entries of the journal, whether or not the sandbox runs.
    pub async fn history(&self, query: Query) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        if let Some(Answer {
            reply,
            mut connection,
        }) = self.ask(&Request::History(query)).await?
        {
            let mut next = Some(reply);
            while let Some(Reply::Entry(mut entry)) = next {
                if entries.len() == MAX_HISTORY || (query != Query::All && !entries.is_empty()) {
                    return Err(garbled(io::Error::other("a journal with no end")));
                }
                if query == Query::All {
                    entry.output = Vec::new();
                }
                entries.push(*entry);
                next = connection.frames.message().await?;
            }
            if next == Some(Reply::Done) {
                return Ok(entries);
            }
        }
        self.connector.history(query).await
    }

    /// Sends a request with no waiting, as a destructor must. Returns whether it was sent.
    pub fn tell(&self, request: &Request) -> bool {
        let message = frame::message(&(self.protocol, request));
        self.connector
            .dial_now()
            .is_some_and(|mut stream| stream.write_all(&message).is_ok())
    }
}

fn garbled(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Unresponsive,
        format!("the sandbox's watchdog sent nonsense: {error}"),
    )
    .caused_by(error)
}

/// The error for a reply that refuses, or that does not belong to the request.
pub(crate) fn unexpected(reply: &Reply) -> Error {
    match reply {
        Reply::Failed(reason) => Error::new(ErrorKind::NotStarted, reason),
        Reply::Unsupported => Error::new(
            ErrorKind::Busy,
            "the sandbox runs another version's watchdog",
        )
        .fix("run `napbox create` for it once it is idle; its files are kept"),
        _ => garbled(io::Error::other("a reply out of turn")),
    }
}
