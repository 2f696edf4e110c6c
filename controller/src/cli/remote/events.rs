//! A server's stream of events, as a command's.

use std::{io, path::PathBuf, pin::Pin};

use futures_util::TryStreamExt;
use napbox_watchdog::bundle::Item;
use reqwest::{Method, RequestBuilder};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio_util::io::StreamReader;

use super::{Remote, send};
use crate::{
    CancellationToken, Error, ErrorKind, Event, Exit, Fetched, Result, TerminalSize,
    api::{StreamEvent, decode_base64},
    cli::{
        backend::{Events, Feed},
        console::warn,
    },
    code::transfer,
};

pub struct RemoteEvents {
    /// There are none after the last event. Dropping them hangs up, which cancels the command.
    lines: Option<Lines<Pin<Box<dyn AsyncBufRead + Send>>>>,
    cancel: CancellationToken,
    feed: Option<RemoteFeed>,
    terminal: bool,
    outputs: Vec<(PathBuf, Option<PathBuf>)>,
    /// Whether the stream would be cut short if it ended now. Only logs that are not followed may have no exit.
    pub awaits_exit: bool,
    fetched: Fetched,
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Lost,
        format!("the server's stream broke off, and the command may have run in part: {cause}"),
    )
}

impl RemoteEvents {
    pub async fn open(
        remote: &Remote,
        request: RequestBuilder,
        cancel: Option<CancellationToken>,
        outputs: Vec<(PathBuf, Option<PathBuf>)>,
    ) -> Result<Self> {
        let reader: Pin<Box<dyn AsyncBufRead + Send>> =
            Box::pin(StreamReader::new(send(request).await?.bytes_stream().map_err(io::Error::other)));
        let mut events = Self {
            lines: Some(reader.lines()),
            cancel: cancel.unwrap_or_default(),
            feed: None,
            terminal: false,
            outputs,
            awaits_exit: true,
            fetched: Fetched::default(),
        };
        let Some(StreamEvent::Start { terminal, input, .. }) = events.read().await? else {
            return Err(broken("it did not start"));
        };
        (events.terminal, events.feed) = (terminal, input.map(|token| RemoteFeed(remote.clone(), token)));
        Ok(events)
    }

    async fn read(&mut self) -> Result<Option<StreamEvent>> {
        while let Some(lines) = &mut self.lines {
            let Some(line) = self.cancel.run_until_cancelled(lines.next_line()).await else {
                self.lines = None;
                return Ok(Some(StreamEvent::Exit(Exit {
                    exit_code: 137,
                    signal: Some(9),
                    cancelled: true,
                    ..Exit::default()
                })));
            };
            match line.map_err(broken)?.as_deref().map(|line| line.strip_prefix("data: ")) {
                Some(Some(json)) => return serde_json::from_str(json).map(Some).map_err(broken),
                Some(None) => {}
                None => self.lines = None,
            }
        }
        Ok(None)
    }
}

impl Events for RemoteEvents {
    type Feed = RemoteFeed;

    async fn next(&mut self) -> Result<Option<Event>> {
        while let Some(event) = self.read().await? {
            match event {
                StreamEvent::Stdout { data, .. } => {
                    return Ok(Some(Event::Stdout(decode_base64(&data)?.into())));
                }
                StreamEvent::Stderr { data, .. } => {
                    return Ok(Some(Event::Stderr(decode_base64(&data)?.into())));
                }
                StreamEvent::Gap { missed, .. } => return Ok(Some(Event::Gap(missed))),
                StreamEvent::Exit(exit) => {
                    self.awaits_exit = false;
                    return Ok(Some(Event::Exit(exit)));
                }
                StreamEvent::Error(error) => return Err(error),
                StreamEvent::Warning { message } => warn(&message),
                StreamEvent::Files { files, missing } => {
                    let files = files
                        .into_iter()
                        .map(|(path, data)| Ok((path, decode_base64(&data)?)))
                        .collect::<Result<_>>()?;
                    self.fetched = Fetched { files, missing };
                }
                StreamEvent::Start { .. } => {}
            }
        }
        if self.awaits_exit { Err(broken("it ended before the command did")) } else { Ok(None) }
    }

    fn feed(&mut self) -> Option<RemoteFeed> {
        self.feed.take()
    }

    fn has_terminal(&self) -> bool {
        self.terminal
    }

    async fn finish(self) -> Result<Fetched> {
        let Fetched { files, missing } = self.fetched;
        for (asked, destination) in
            self.outputs.into_iter().filter(|(asked, _)| !missing.contains_key(&asked.display().to_string()))
        {
            let below = |(path, bytes): (&String, &Vec<u8>)| {
                Some((
                    std::path::Path::new(path).strip_prefix(&asked).ok()?.to_owned(),
                    Item::File(0o644, bytes.clone().into()),
                ))
            };
            let mut items: Vec<_> = files.iter().filter_map(below).collect();
            if items.first().is_none_or(|(below, _)| *below != PathBuf::new()) {
                items.insert(0, (PathBuf::new(), Item::Folder));
            }
            transfer::receive(&asked, items, destination)?;
        }
        Ok(Fetched { missing, ..Fetched::default() })
    }
}

pub struct RemoteFeed(Remote, String);

impl RemoteFeed {
    async fn post(&self, query: &str, bytes: &[u8]) -> bool {
        send(self.0.request(Method::POST, &format!("inputs/{}?{query}", self.1)).body(bytes.to_vec()))
            .await
            .is_ok()
    }
}

impl Feed for RemoteFeed {
    async fn write(&mut self, bytes: &[u8]) -> bool {
        self.post("", bytes).await
    }

    async fn resize(&mut self, size: TerminalSize) -> bool {
        self.post(&format!("rows={}&columns={}", size.rows, size.columns), &[]).await
    }

    async fn close(self) {
        self.post("close=true", &[]).await;
    }
}
