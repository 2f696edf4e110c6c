//! Server-sent events.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use async_stream::{stream, try_stream};
use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

use super::{
    http::json_in_pieces,
    tenants::{Tenant, Ticket},
};
use crate::{
    Event, Fetched, Process, Result, Running,
    api::{Encoder, StreamEvent, Warnings},
    code::transfer::in_base64,
};

/// Proxies close a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The most output in one event. As JSON it can be six times that, and waits in memory for a reader that stalls.
const EVENT_BYTES: usize = 32 << 10;

fn frame(event: &impl Serialize) -> Bytes {
    let mut frame = b"data: ".to_vec();
    let _ = serde_json::to_writer(&mut frame, event);
    frame.extend(b"\n\n");
    frame.into()
}

/// Sends each item as one `data:` line, and an error as `on_error` has it.
pub fn respond<T: Serialize + 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
    on_error: fn(crate::Error) -> T,
) -> Response {
    send(items.map(move |item| frame(&item.unwrap_or_else(on_error))))
}

fn send(frames: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let kept_alive = stream! {
        let mut frames = std::pin::pin!(frames);
        let mut is_between_events = true;
        loop {
            match tokio::time::timeout(KEEP_ALIVE, frames.next()).await {
                Ok(Some(bytes)) => {
                    is_between_events = bytes.ends_with(b"\n\n");
                    yield io::Result::Ok(bytes);
                }
                Ok(None) => return,
                Err(_) if is_between_events => yield Ok(Bytes::from_static(b":\n\n")),
                Err(_) => {}
            }
        }
    };
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(kept_alive)).into_response()
}

/// An event, or for much output several.
pub fn in_parts(event: Event) -> Vec<Event> {
    let parts =
        |bytes: &Bytes| bytes.chunks(EVENT_BYTES).map(|part| bytes.slice_ref(part)).collect::<Vec<_>>();
    match event {
        Event::Stdout(bytes) => parts(&bytes).into_iter().map(Event::Stdout).collect(),
        Event::Stderr(bytes) => parts(&bytes).into_iter().map(Event::Stderr).collect(),
        other => vec![other],
    }
}

/// [`StreamEvent::Files`], with no encoded copy of the files.
#[derive(Serialize)]
#[serde(tag = "type", rename = "files")]
struct FilesEvent {
    #[serde(serialize_with = "in_base64")]
    files: BTreeMap<String, Vec<u8>>,
    missing: BTreeMap<String, String>,
}

pub enum Streamed {
    Command(Box<Process>),
    Run(Box<Running>),
}

impl Streamed {
    fn process(&mut self) -> &mut Process {
        match self {
            Self::Command(process) => process,
            Self::Run(running) => running,
        }
    }
}

/// Keeps an input writable for as long as its stream lasts.
struct OpenInput(Arc<Tenant>, String);

impl Drop for OpenInput {
    fn drop(&mut self) {
        self.0.inputs().remove(&self.1);
    }
}

/// The stream owns the process, so a client that disconnects drops it, and that cancels it.
pub fn events(
    tenant: Arc<Tenant>,
    mut source: Streamed,
    mut encoder: Encoder,
    takes_input: bool,
    (ticket, warnings): (Ticket, Warnings),
) -> Response {
    let open = source.process().input().filter(|_| takes_input).map(|input| {
        let token = uuid::Uuid::new_v4().to_string();
        tenant.inputs().insert(token.clone(), Arc::new(Some(input).into()));
        OpenInput(tenant.clone(), token)
    });
    let frames = try_stream! {
        let _ticket = ticket;
        let input = open.as_ref().map(|open| open.1.clone());
        let process = source.process();
        yield frame(&StreamEvent::Start { id: process.id(), terminal: process.has_terminal(), input });
        let mut exit = None;
        while let Some(event) = process.next().await? {
            for part in in_parts(event) {
                for event in encoder.encode(part) {
                    if let StreamEvent::Exit(_) = event { exit = Some(event) } else { yield frame(&event) }
                }
            }
        }
        if let Streamed::Run(running) = source {
            let Fetched { files, missing } = running.finish().await?;
            if !files.is_empty() || !missing.is_empty() {
                let (sender, mut pieces) = tokio::sync::mpsc::channel(2);
                json_in_pieces(FilesEvent { files, missing }, sender);
                yield Bytes::from_static(b"data: ");
                while let Some(Ok(piece)) = pieces.recv().await {
                    yield piece;
                }
                yield Bytes::from_static(b"\n\n");
            }
        }
        for event in warnings.take().into_iter().map(|message| StreamEvent::Warning { message }).chain(exit) {
            yield frame(&event);
        }
    };
    send(frames.map(|frames: Result<Bytes>| frames.unwrap_or_else(|error| frame(&StreamEvent::Error(error)))))
}
