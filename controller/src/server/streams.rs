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
use tokio::sync::mpsc::UnboundedReceiver;

use super::{caller::Caller, http::json_in_pieces, tenants::Tenant};
use crate::{
    Event, Fetched, Result,
    run::in_base64,
    service::{
        Execution,
        wire::{Encoder, StreamEvent},
    },
};

const EVENT_STREAM: &str = "text/event-stream";

/// Proxies close a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The most output in one event. As JSON it can be six times that, and waits in memory for a reader
/// that stalls.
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

pub fn is_event_stream(response: &Response) -> bool {
    response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind == EVENT_STREAM)
}

/// axum's own would hold each event whole, and a run's files can be large.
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
    let headers = [
        (header::CONTENT_TYPE, EVENT_STREAM),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, Body::from_stream(kept_alive)).into_response()
}

/// An event, or for much output several.
pub fn in_parts(event: Event) -> Vec<Event> {
    let parts = |bytes: &Bytes| {
        bytes
            .chunks(EVENT_BYTES)
            .map(|part| bytes.slice_ref(part))
            .collect::<Vec<_>>()
    };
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

/// Keeps an input writable for as long as its stream lasts.
struct OpenInput {
    tenant: Arc<Tenant>,
    token: String,
}

impl Drop for OpenInput {
    fn drop(&mut self) {
        self.tenant.inputs().remove(&self.token);
    }
}

/// The answer that carries one execution. It owns that, so a client that disconnects cancels it.
pub struct EventStream {
    pub caller: Caller,
    pub encoder: Encoder,
    pub takes_input: bool,
}

impl EventStream {
    pub fn respond(self, execution: Box<dyn Execution>) -> Response {
        send(self.frames(std::future::ready(Ok(execution))))
    }

    /// For a run that may pause before it has started.
    pub fn respond_with_pauses(
        self,
        start: impl Future<Output = Result<Box<dyn Execution>>> + Send + 'static,
        mut pauses: UnboundedReceiver<String>,
    ) -> Response {
        let mut frames = Box::pin(self.frames(start));
        send(stream! {
            loop {
                tokio::select! {
                    Some(name) = pauses.recv() => yield frame(&StreamEvent::Paused { name }),
                    next = frames.next() => match next {
                        Some(bytes) => yield bytes,
                        None => return,
                    },
                }
            }
        })
    }

    fn open_input(&self, execution: &mut dyn Execution) -> Option<OpenInput> {
        let input = self.takes_input.then(|| execution.take_input())??;
        let token = uuid::Uuid::new_v4().to_string();
        self.caller
            .tenant
            .inputs()
            .insert(token.clone(), Arc::new(Some(input).into()));
        Some(OpenInput {
            tenant: self.caller.tenant.clone(),
            token,
        })
    }

    fn frames(
        mut self,
        start: impl Future<Output = Result<Box<dyn Execution>>> + Send + 'static,
    ) -> impl Stream<Item = Bytes> + Send + 'static {
        let frames = try_stream! {
            let mut execution = start.await?;
            let open = self.open_input(&mut *execution);
            let input = open.as_ref().map(|open| open.token.clone());
            yield frame(&StreamEvent::Start { id: execution.id(), terminal: execution.has_terminal(), input });
            // The exit comes last, after the files and the warnings.
            let mut exit = None;
            while let Some(event) = execution.next().await? {
                for event in in_parts(event).into_iter().flat_map(|part| self.encoder.encode(part)) {
                    match event {
                        StreamEvent::Exit(_) => exit = Some(event),
                        _ => yield frame(&event),
                    }
                }
            }
            let Fetched { files, missing } = execution.finish().await?;
            if !files.is_empty() || !missing.is_empty() {
                let mut pieces = json_in_pieces(FilesEvent { files, missing });
                yield Bytes::from_static(b"data: ");
                while let Some(Ok(piece)) = pieces.next().await {
                    yield piece;
                }
                yield Bytes::from_static(b"\n\n");
            }
            for message in self.caller.warnings.take() {
                yield frame(&StreamEvent::Warning { message });
            }
            if let Some(exit) = exit {
                yield frame(&exit);
            }
        };
        frames.map(|next: Result<Bytes>| {
            next.unwrap_or_else(|error| frame(&StreamEvent::Error(error)))
        })
    }
}
