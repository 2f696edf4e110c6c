//! The routes of isol8's server (version 0.20), so that programs written for it keep working.
//!
//! WebSocket upgrades find no route here, which makes its client fall back to server-sent events.

mod envelope;
mod sessions;

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::SystemTime};

use async_stream::try_stream;
use axum::{
    Router,
    response::Response,
    routing::{delete, get, post},
};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

use self::envelope::{Answering, Envelope, Execution};
pub use self::sessions::{Live, expire_sessions};
use super::{
    Server,
    body::Body,
    caller::Caller,
    http::{Answer, json_answer},
    streams::{in_parts, respond},
};
use crate::{
    Error, ErrorKind, Event, Exit, Fetched, Language, Result,
    link::whole_characters,
    run::in_base64,
    service::wire::{Encoder, StreamEvent},
};

/// What isol8 advises for a timeout: the status of SIGKILL.
const TIMED_OUT: i32 = 137;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/execute", post(execute))
        .route("/execute/stream", post(execute_stream))
        .route("/file", get(sessions::read_file).post(sessions::write_file))
        .route("/session/{*id}", delete(sessions::remove))
        .route("/sessions", get(sessions::list))
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Setup,
    Code,
}

enum Step {
    Event(Phase, Event),
    Fetched(Fetched),
}

fn status(exit: &Exit) -> i32 {
    if exit.timed_out {
        TIMED_OUT
    } else {
        exit.exit_code
    }
}

/// The setup script's events and then, unless that failed, the code's. The reader keeps `kept`
/// bytes of each stream.
fn steps(caller: Caller, execution: Execution, kept: usize) -> impl Stream<Item = Result<Step>> {
    try_stream! {
        let Execution { run, setup, session, ticket: _ticket, .. } = execution;
        let visit = session.map(|id| sessions::Visit::begin(&caller.tenant, id));
        let stage = caller.fleet().stage(run).await.map_err(in_their_words)?;
        if let Some(visit) = &visit {
            visit.note();
        }
        if let Some(setup) = setup {
            let mut process = stage.spawn(setup).await?;
            process.will_keep(kept);
            while let Some(event) = process.next().await? {
                let failed = matches!(&event, Event::Exit(exit) if !exit.success());
                for part in in_parts(event) {
                    yield Step::Event(Phase::Setup, part);
                }
                if failed { return }
            }
        }
        let mut running = stage.start().await?;
        running.will_keep(kept);
        while let Some(event) = running.next().await? {
            for part in in_parts(event) {
                yield Step::Event(Phase::Code, part);
            }
        }
        yield Step::Fetched(running.finish().await?);
    }
}

fn in_their_words(error: Error) -> Error {
    match error
        .message
        .split_once(" failed (exit code")
        .filter(|_| error.kind == ErrorKind::InstallFailed)
    {
        Some((_, rest)) => Error::new(
            error.kind,
            format!(
                "Package install failed (exit code{}",
                rest.replacen(":\n", ": ", 1)
            ),
        ),
        None => error,
    }
}

/// The start of a stream, which is all that isol8 keeps.
#[derive(Default)]
struct Head {
    bytes: Vec<u8>,
    total: usize,
}

impl Head {
    fn push(&mut self, bytes: &[u8], cap: usize) {
        self.total += bytes.len();
        self.bytes
            .extend_from_slice(&bytes[..bytes.len().min(cap.saturating_sub(self.bytes.len()))]);
    }

    fn into_text(mut self, cap: usize, suffix: &str) -> String {
        if self.total > cap {
            self.bytes.truncate(whole_characters(&self.bytes));
            self.bytes.extend(
                format!(
                    "\n\n--- OUTPUT TRUNCATED ({} bytes, limit: {cap}) ---",
                    self.total
                )
                .bytes(),
            );
        }
        self.bytes.extend(suffix.bytes());
        String::from_utf8_lossy(&self.bytes).trim_end().into()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Executed {
    stdout: String,
    stderr: String,
    exit_code: i32,
    duration_ms: u64,
    truncated: bool,
    execution_id: String,
    runtime: Language,
    timestamp: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<Files>,
}

#[derive(Serialize)]
struct Files(#[serde(serialize_with = "in_base64")] BTreeMap<String, Vec<u8>>);

async fn execute(caller: Caller, Body(envelope): Body<Envelope>) -> Answer<Response> {
    let execution = envelope.into_execution(&caller, Answering::AtOnce).await?;
    let runtime = execution.runtime;
    let cap = execution.max_output;
    let wants_files = !execution.run.outputs.is_empty();
    // Text takes up to three times the bytes that it was made from.
    let mut steps = pin!(steps(caller.clone(), execution, 3 * cap));
    let [mut stdout, mut stderr] = <[Head; 2]>::default();
    let mut exit = Exit::default();
    let mut files = None;
    while let Some(step) = steps.next().await {
        match step? {
            Step::Event(Phase::Setup, Event::Exit(exit)) if !exit.success() => {
                let message = format!(
                    "Setup script failed (exit code {}): {}",
                    status(&exit),
                    stderr.into_text(cap, "")
                );
                return Err(Error::new(ErrorKind::NotStarted, message).into());
            }
            Step::Event(Phase::Setup, Event::Exit(_)) => [stdout, stderr] = Default::default(),
            Step::Event(_, Event::Stdout(bytes)) => stdout.push(&bytes, cap),
            Step::Event(_, Event::Stderr(bytes)) => stderr.push(&bytes, cap),
            Step::Event(_, Event::Exit(end)) => exit = end,
            Step::Event(_, Event::Gap(_)) => {}
            Step::Fetched(fetched) => files = wants_files.then_some(Files(fetched.files)),
        }
    }
    let executed = Executed {
        truncated: stdout.total > cap || stderr.total > cap,
        stdout: stdout.into_text(cap, ""),
        stderr: stderr.into_text(
            cap,
            if exit.timed_out {
                "\n--- EXECUTION TIMED OUT ---"
            } else {
                ""
            },
        ),
        exit_code: status(&exit),
        duration_ms: exit.duration_ms,
        execution_id: uuid::Uuid::new_v4().to_string(),
        runtime,
        timestamp: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        files,
    };
    Ok(json_answer(executed, &caller.account))
}

#[derive(Serialize)]
struct Line {
    r#type: &'static str,
    data: String,
    /// Left out unless there is a setup script to tell the code from.
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<&'static str>,
}

async fn execute_stream(caller: Caller, Body(envelope): Body<Envelope>) -> Answer<Response> {
    let execution = envelope
        .into_execution(&caller, Answering::AsStream)
        .await?;
    let has_setup = execution.setup.is_some();
    let mut encoder = Encoder::new(None, 0);
    let lines = steps(caller, execution, 0).flat_map(move |step| {
        let lines = match step {
            Ok(Step::Event(phase, event)) => encoder
                .encode(event)
                .into_iter()
                .flat_map(|event| lines(event, phase, has_setup))
                .map(Ok)
                .collect(),
            Ok(Step::Fetched(_)) => Vec::new(),
            Err(error) => vec![Err(error)],
        };
        futures_util::stream::iter(lines)
    });
    Ok(respond(lines, |error| Line {
        r#type: "error",
        data: error.to_string(),
        phase: None,
    }))
}

fn lines(event: StreamEvent, phase: Phase, has_setup: bool) -> Vec<Line> {
    let line = |r#type, data| Line {
        r#type,
        data,
        phase: has_setup.then_some(if phase == Phase::Setup {
            "setup"
        } else {
            "code"
        }),
    };
    match event {
        StreamEvent::Stdout { data, .. } => vec![line("stdout", data)],
        StreamEvent::Stderr { data, .. } => vec![line("stderr", data)],
        StreamEvent::Exit(exit) => {
            let error = match (phase, exit.timed_out) {
                (Phase::Setup, true) => Some("SETUP SCRIPT TIMED OUT".into()),
                (Phase::Setup, false) => (!exit.success())
                    .then(|| format!("Setup script failed (exit code {})", exit.exit_code)),
                (Phase::Code, timed_out) => timed_out.then(|| "EXECUTION TIMED OUT".into()),
            };
            error
                .map(|error| line("error", error))
                .into_iter()
                .chain([line("exit", status(&exit).to_string())])
                .collect()
        }
        _ => Vec::new(),
    }
}
