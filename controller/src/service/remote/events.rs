//! A server's stream of events, as a command's.

use std::fmt::Display;

use async_trait::async_trait;
use futures_util::{StreamExt, stream::BoxStream};
use reqwest::{Method, RequestBuilder};
use sse_stream::{Sse, SseStream};

use super::{client::Client, files::RemoteFiles};
use crate::{
    CancellationToken, Command, CommandId, Error, ErrorKind, Event, Exit, Fetched, Output, Result,
    Size, TerminalSize,
    budget::Account,
    run::{RunInput, RunOutput, deliver, fetch},
    service::{
        Execution, Feed,
        wire::{StreamEvent, decode_base64},
    },
};

/// What this end knows of a stream before it opens.
#[derive(Default)]
pub(super) struct Expected {
    pub cancel: CancellationToken,
    pub max_output: Option<Size>,
    /// Only logs that are not followed may end with no exit.
    pub may_end_early: bool,
    /// What is to be copied in and out when a run pauses.
    pub inputs: Vec<RunInput>,
    pub outputs: Vec<RunOutput>,
}

impl Expected {
    pub fn of(command: &Command) -> Self {
        Self {
            cancel: command.cancel.clone().unwrap_or_default(),
            max_output: command.max_output,
            ..Self::default()
        }
    }
}

pub(super) struct RemoteExecution {
    client: Client,
    /// There are none after the last. Dropping them hangs up, which cancels the command.
    events: Option<BoxStream<'static, Result<Sse, sse_stream::Error>>>,
    expected: Expected,
    id: CommandId,
    terminal: bool,
    input: Option<String>,
    fetched: Fetched,
}

fn broken(cause: impl Display) -> Error {
    let message =
        format!("the server's stream broke off, and the command may have run in part: {cause}");
    Error::new(ErrorKind::Lost, message)
}

impl RemoteExecution {
    pub async fn open(
        client: &Client,
        request: RequestBuilder,
        expected: Expected,
    ) -> Result<Box<dyn Execution>> {
        let events = SseStream::from_bytes_stream(client.download(request).await?);
        let mut execution = Self {
            client: client.clone(),
            events: Some(events.boxed()),
            expected,
            id: CommandId(0),
            terminal: false,
            input: None,
            fetched: Fetched::default(),
        };
        loop {
            match execution.read().await? {
                Some(StreamEvent::Paused { name }) => {
                    let inputs = std::mem::take(&mut execution.expected.inputs);
                    deliver(&RemoteFiles::open(client, &name), inputs).await?;
                    execution.resume(&name).await?;
                }
                Some(StreamEvent::Start {
                    id,
                    terminal,
                    input,
                }) => {
                    return Ok(Box::new(Self {
                        id,
                        terminal,
                        input,
                        ..execution
                    }));
                }
                Some(StreamEvent::Error(error)) => return Err(error),
                _ => return Err(broken("it did not start")),
            }
        }
    }

    async fn resume(&mut self, name: &str) -> Result<()> {
        self.client
            .send(
                self.client
                    .request(Method::POST, &format!("runs/{name}/resume")),
            )
            .await
            .map(drop)
    }

    async fn read(&mut self) -> Result<Option<StreamEvent>> {
        while let Some(events) = &mut self.events {
            let Some(event) = self
                .expected
                .cancel
                .run_until_cancelled(events.next())
                .await
            else {
                self.events = None;
                let cancelled = Exit {
                    exit_code: 137,
                    signal: Some(9),
                    cancelled: true,
                    ..Exit::default()
                };
                return Ok(Some(StreamEvent::Exit(cancelled)));
            };
            match event.transpose().map_err(broken)? {
                Some(Sse {
                    data: Some(json), ..
                }) => {
                    return serde_json::from_str(&json).map(Some).map_err(broken);
                }
                Some(_) => {}
                None => self.events = None,
            }
        }
        Ok(None)
    }
}

#[async_trait]
impl Execution for RemoteExecution {
    fn id(&self) -> CommandId {
        self.id
    }

    fn has_terminal(&self) -> bool {
        self.terminal
    }

    fn take_input(&mut self) -> Option<Box<dyn Feed>> {
        Some(Box::new(RemoteFeed {
            client: self.client.clone(),
            token: self.input.take()?,
        }))
    }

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
                    self.expected.may_end_early = true;
                    return Ok(Some(Event::Exit(exit)));
                }
                StreamEvent::Error(error) => return Err(error),
                StreamEvent::Warning { message } => self.client.notices.warn(message),
                StreamEvent::Paused { name } => {
                    let files = RemoteFiles::open(&self.client, &name);
                    self.fetched = fetch(&files, &self.expected.outputs, &Account::default()).await;
                    self.resume(&name).await?;
                }
                // This client fetches its outputs by itself.
                StreamEvent::Start { .. } | StreamEvent::Files { .. } => {}
            }
        }
        if self.expected.may_end_early {
            Ok(None)
        } else {
            Err(broken("it ended before the command did"))
        }
    }

    async fn collect(&mut self) -> Result<Output> {
        let cap = self.expected.max_output.unwrap_or(Size::mib(1)).as_usize();
        let mut output = Output::default();
        while let Some(event) = self.next().await? {
            output.record(event, cap);
        }
        Ok(output)
    }

    async fn finish(self: Box<Self>) -> Result<Fetched> {
        Ok(self.fetched)
    }
}

struct RemoteFeed {
    client: Client,
    token: String,
}

impl RemoteFeed {
    async fn post(&self, query: &str, bytes: &[u8]) -> Result<()> {
        let request = self
            .client
            .request(Method::POST, &format!("inputs/{}?{query}", self.token));
        self.client
            .send(request.body(bytes.to_vec()))
            .await
            .map(drop)
    }
}

#[async_trait]
impl Feed for RemoteFeed {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.post("", bytes).await
    }

    async fn resize(&mut self, size: TerminalSize) -> Result<()> {
        self.post(&format!("rows={}&columns={}", size.rows, size.columns), &[])
            .await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.post("close=true", &[]).await
    }
}
