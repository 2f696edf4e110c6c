//! Server-sent events.

use std::{convert::Infallible, sync::Arc};

use async_stream::try_stream;
use axum::response::{
    IntoResponse, Response,
    sse::{self, KeepAlive, Sse},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

use super::tenants::{Tenant, Ticket};
use crate::{
    Process, Result, Running,
    api::{Encoder, StreamEvent, Warnings},
};

/// Sends each item as one `data:` line, and an error as `on_error` has it.
pub fn respond<T: Serialize + 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
    on_error: fn(crate::Error) -> T,
) -> Response {
    let event = move |item: Result<T>| {
        sse::Event::default().json_data(item.unwrap_or_else(on_error)).unwrap_or_default()
    };
    Sse::new(items.map(event).map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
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
    let stream = try_stream! {
        let (_ticket, open, process) = (ticket, open, source.process());
        yield StreamEvent::Start { id: process.id(), terminal: process.has_terminal(), input: open.as_ref().map(|it| it.1.clone()) };
        let mut exit = None;
        while let Some(event) = process.next().await? {
            for event in encoder.encode(event) {
                if let StreamEvent::Exit(_) = event { exit = Some(event) } else { yield event }
            }
        }
        if let Streamed::Run(running) = source {
            let fetched = running.finish().await?;
            if fetched != crate::Fetched::default() {
                let files = fetched.files.into_iter().map(|(path, bytes)| (path, BASE64_STANDARD.encode(bytes))).collect();
                yield StreamEvent::Files { files, missing: fetched.missing };
            }
        }
        for event in warnings.take().into_iter().map(|message| StreamEvent::Warning { message }).chain(exit) {
            yield event;
        }
    };
    respond(stream, StreamEvent::Error)
}
