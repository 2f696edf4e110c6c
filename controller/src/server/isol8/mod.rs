//! The routes of isol8's server (version 0.20), so that programs written for it keep working.
//!
//! WebSocket upgrades find no route here, which makes its client fall back to server-sent events.

mod envelope;
mod sessions;

use std::{pin::pin, sync::Arc, time::SystemTime};

use async_stream::try_stream;
use axum::{
    Extension, Json, Router,
    response::Response,
    routing::{delete, get, post},
};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde_json::{Value, json};

use self::envelope::{Envelope, Execution};
pub use self::sessions::{Live, SESSION_PREFIX, expire_sessions};
use super::{
    Server,
    http::{Answer, Body},
    streams::respond,
    tenants::{Caller, Tenant, Ticket},
};
use crate::{
    Error, ErrorKind, Event, Exit, Fetched, Output, Result,
    api::{Encoder, StreamEvent},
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
    if exit.timed_out { TIMED_OUT } else { exit.exit_code }
}

/// The setup script's events and then, unless that failed, the code's.
fn steps(tenant: Arc<Tenant>, execution: Execution, ticket: Ticket) -> impl Stream<Item = Result<Step>> {
    try_stream! {
        let (_ticket, Execution { run, setup, session, .. }) = (ticket, execution);
        let visit = session.map(|id| sessions::Visit::begin(&tenant, id));
        let stage = tenant.fleet.stage(run).await.map_err(in_their_words)?;
        visit.iter().for_each(sessions::Visit::note);
        if let Some(setup) = setup {
            let mut process = stage.spawn(setup).await?;
            while let Some(event) = process.next().await? {
                let failed = matches!(&event, Event::Exit(exit) if !exit.success());
                yield Step::Event(Phase::Setup, event);
                if failed { return }
            }
        }
        let mut running = stage.start().await?;
        while let Some(event) = running.next().await? {
            yield Step::Event(Phase::Code, event);
        }
        yield Step::Fetched(running.finish().await?);
    }
}

fn in_their_words(error: Error) -> Error {
    match error.message.split_once(" failed (exit code").filter(|_| error.kind == ErrorKind::InstallFailed) {
        Some((_, rest)) => Error::new(
            error.kind,
            format!("Package install failed (exit code{}", rest.replacen(":\n", ": ", 1)),
        ),
        None => error,
    }
}

async fn execute(Extension(tenant): Caller, Body(envelope): Body<Envelope>) -> Answer<Json<Value>> {
    let (execution, reservation) = envelope.into_execution(&tenant, true).await?;
    let (runtime, cap, wants_files) =
        (execution.runtime, execution.max_output, !execution.run.outputs.is_empty());
    let mut steps = pin!(steps(tenant.clone(), execution, tenant.queue(reservation).await?));
    let (mut output, mut totals, mut files) = (Output::default(), [0; 2], None);
    while let Some(step) = steps.next().await {
        match step? {
            Step::Event(Phase::Setup, Event::Exit(exit)) if !exit.success() => {
                let message = format!(
                    "Setup script failed (exit code {}): {}",
                    status(&exit),
                    output.stderr_text().trim_end()
                );
                return Err(Error::new(ErrorKind::NotStarted, message).into());
            }
            Step::Event(Phase::Setup, Event::Exit(_)) => (output, totals) = Default::default(),
            Step::Event(_, event) => {
                match &event {
                    Event::Stdout(bytes) => totals[0] += bytes.len(),
                    Event::Stderr(bytes) => totals[1] += bytes.len(),
                    _ => {}
                }
                output.record(event, cap);
            }
            Step::Fetched(fetched) => files = Some(json!(fetched)["files"].take()).filter(|_| wants_files),
        }
    }
    let cut = |total: usize| {
        if total > cap {
            format!("\n\n--- OUTPUT TRUNCATED ({total} bytes, limit: {cap}) ---")
        } else {
            String::new()
        }
    };
    let late = if output.exit.timed_out { "\n--- EXECUTION TIMED OUT ---" } else { "" };
    let mut result = json!({
        "stdout": format!("{}{}", output.stdout_text(), cut(totals[0])).trim_end(),
        "stderr": format!("{}{}{late}", output.stderr_text(), cut(totals[1])).trim_end(),
        "exitCode": status(&output.exit),
        "durationMs": output.exit.duration_ms,
        "truncated": output.truncated,
        "executionId": uuid::Uuid::new_v4().to_string(),
        "runtime": runtime,
        "timestamp": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
    });
    files.into_iter().for_each(|files| result["files"] = files);
    Ok(Json(result))
}

#[derive(Serialize)]
struct Line {
    r#type: &'static str,
    data: String,
    /// Left out unless there is a setup script to tell the code from.
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<&'static str>,
}

async fn execute_stream(Extension(tenant): Caller, Body(envelope): Body<Envelope>) -> Answer<Response> {
    let (execution, reservation) = envelope.into_execution(&tenant, false).await?;
    let (has_setup, mut encoder) = (execution.setup.is_some(), Encoder::new(None, 0));
    let lines = steps(tenant.clone(), execution, tenant.queue(reservation).await?).flat_map(move |step| {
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
    Ok(respond(lines, |error| Line { r#type: "error", data: error.to_string(), phase: None }))
}

fn lines(event: StreamEvent, phase: Phase, has_setup: bool) -> Vec<Line> {
    let line = |r#type, data| Line {
        r#type,
        data,
        phase: has_setup.then_some(if phase == Phase::Setup { "setup" } else { "code" }),
    };
    match event {
        StreamEvent::Stdout { data, .. } => vec![line("stdout", data)],
        StreamEvent::Stderr { data, .. } => vec![line("stderr", data)],
        StreamEvent::Exit(exit) => {
            let error = match (phase, exit.timed_out) {
                (Phase::Setup, true) => Some("SETUP SCRIPT TIMED OUT".into()),
                (Phase::Setup, false) => {
                    (!exit.success()).then(|| format!("Setup script failed (exit code {})", exit.exit_code))
                }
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
