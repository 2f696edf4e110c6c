//! `/v1`: commands and runs. A client that disconnects cancels what it was waiting for, unless that
//! is detached.

use std::sync::Arc;

use axum::{Json, http::StatusCode, response::Response};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api,
    body::Body,
    caller::Caller,
    http::{Answer, Path, Query, body_chunks, json_answer},
    pause::Pauses,
    streams::EventStream,
};
use crate::{
    CommandId, CommandSummary, Error, ErrorKind, Exit, Ran, TerminalSize,
    service::{
        self, Execution, Service,
        wire::{Detached, Encoder, Encoding, ExecRequest, RunRequest},
    },
};

pub fn routes() -> Api {
    Api::new()
        .routes(routes!(exec))
        .routes(routes!(exec_stream))
        .routes(routes!(detach, commands))
        .routes(routes!(logs))
        .routes(routes!(wait))
        .routes(routes!(kill))
        .routes(routes!(run))
        .routes(routes!(run_stream))
        .routes(routes!(resume))
        .routes(routes!(input))
}

/// How a command or a run ended, and what it printed. Only a run has files.
#[derive(Serialize, ToSchema)]
struct Finished {
    #[serde(flatten)]
    ran: Ran,
    warnings: Vec<String>,
}

async fn finished(caller: &Caller, mut execution: Box<dyn Execution>) -> Answer<Response> {
    let output = execution.collect().await?;
    let ran = Ran {
        output,
        fetched: execution.finish().await?,
    };
    Ok(json_answer(
        Finished {
            ran,
            warnings: caller.warnings.take(),
        },
        &caller.account,
    ))
}

/// Only a stream learns where to write the input.
fn closed(request: ExecRequest) -> ExecRequest {
    ExecRequest {
        open_stdin: false,
        ..request
    }
}

/// Run a command to its end. A status other than 0 is a result, not an error.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/exec", params(("name" = String, Path, example = "job")),
    request_body = ExecRequest, responses((status = 200, description = "The result", body = Finished)),
)]
async fn exec(
    caller: Caller,
    Path(name): Path<String>,
    Body(request): Body<ExecRequest>,
) -> Answer<Response> {
    let execution = caller
        .service
        .spawn(&name, closed(request).into_command()?)
        .await?;
    finished(&caller, execution).await
}

/// Run a command, and stream its events. Each `data:` line is a StreamEvent.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/exec/stream", params(("name" = String, Path, example = "job")),
    request_body = ExecRequest,
    responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")),
)]
async fn exec_stream(
    caller: Caller,
    Path(name): Path<String>,
    Body(request): Body<ExecRequest>,
) -> Answer<Response> {
    let encoder = Encoder::new(request.encoding, 0);
    let command = request.into_command()?;
    let takes_input = command.launch.stdin;
    let execution = caller.service.spawn(&name, command).await?;
    Ok(EventStream {
        caller,
        encoder,
        takes_input,
    }
    .respond(execution))
}

/// Start a command that nobody has to read.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/commands", params(("name" = String, Path, example = "job")),
    request_body = ExecRequest, responses((status = 200, description = "Its id", body = Detached)),
)]
async fn detach(
    caller: Caller,
    Path(name): Path<String>,
    Body(request): Body<ExecRequest>,
) -> Answer<Json<Detached>> {
    let id = caller
        .service
        .detach(&name, request.into_command()?)
        .await?;
    Ok(Json(Detached {
        id,
        warnings: caller.warnings.take(),
    }))
}

/// List the commands that run, and the latest that ended unattended.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/commands", params(("name" = String, Path, example = "job")),
    responses((status = 200, description = "The commands", body = Vec<CommandSummary>)),
)]
async fn commands(caller: Caller, Path(name): Path<String>) -> Answer<Json<Vec<CommandSummary>>> {
    Ok(Json(caller.service.commands(&name).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// How many bytes to skip.
    offset: Option<u64>,
    /// Go on until the command ends.
    follow: Option<bool>,
    encoding: Option<Encoding>,
}

/// Stream a command's recent output. Each `data:` line is a StreamEvent.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/commands/{id}/logs",
    params(("name" = String, Path, example = "job"), ("id" = CommandId, Path), Reading),
    responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")),
)]
async fn logs(
    caller: Caller,
    Path((name, id)): Path<(String, CommandId)>,
    Query(reading): Query<Reading>,
) -> Answer<Response> {
    let offset = reading.offset.unwrap_or(0);
    let follow = reading.follow.unwrap_or(false);
    let execution = caller
        .service
        .logs(&name, service::Reading { id, offset, follow })
        .await?;
    let encoder = Encoder::new(reading.encoding, offset);
    Ok(EventStream {
        caller,
        encoder,
        takes_input: execution.has_terminal(),
    }
    .respond(execution))
}

/// Wait for a command to end.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/commands/{id}/wait",
    params(("name" = String, Path, example = "job"), ("id" = CommandId, Path)),
    responses((status = 200, description = "How it ended", body = Exit)),
)]
async fn wait(caller: Caller, Path((name, id)): Path<(String, CommandId)>) -> Answer<Json<Exit>> {
    Ok(Json(caller.service.wait(&name, id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Signal {
    /// A Linux signal number. With none, the command is killed and reported as cancelled.
    #[param(minimum = 1, maximum = 64)]
    signal: Option<i32>,
}

/// Signal a command's whole tree.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/commands/{id}/kill",
    params(("name" = String, Path, example = "job"), ("id" = CommandId, Path), Signal),
    responses((status = 204, description = "It was sent")),
)]
async fn kill(
    caller: Caller,
    Path((name, id)): Path<(String, CommandId)>,
    Query(Signal { signal }): Query<Signal>,
) -> Answer<StatusCode> {
    caller.service.kill(&name, id, signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Run code or a command in a throwaway sandbox, or in a session.
#[utoipa::path(
    post, path = "/v1/run", request_body = RunRequest,
    responses((status = 200, description = "The result", body = Finished)),
)]
async fn run(caller: Caller, Body(request): Body<RunRequest>) -> Answer<Response> {
    if request.pauses {
        return Err(Error::invalid("only a stream can pause")
            .fix("use /v1/run/stream")
            .into());
    }
    let run = RunRequest {
        exec: closed(request.exec),
        ..request
    }
    .into_run()?;
    let execution = caller.service.start(run).await?;
    finished(&caller, execution).await
}

/// The same, as a stream. Each `data:` line is a StreamEvent.
#[utoipa::path(
    post, path = "/v1/run/stream", request_body = RunRequest,
    responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")),
)]
async fn run_stream(caller: Caller, Body(request): Body<RunRequest>) -> Answer<Response> {
    let encoder = Encoder::new(request.exec.encoding, 0);
    let pauses = request.pauses;
    let mut run = request.into_run()?;
    let service = caller.service.clone();
    let stream = EventStream {
        caller,
        encoder,
        takes_input: run.command.launch.stdin,
    };
    if !pauses {
        return Ok(stream.respond(service.start(run).await?));
    }
    let (courier, pauses) = Pauses::new(stream.caller.tenant.clone());
    run.courier = Some(Arc::new(courier));
    Ok(stream.respond_with_pauses(async move { service.start(run).await }, pauses))
}

/// Let a run go on from the pause that has this name.
#[utoipa::path(
    post, path = "/v1/runs/{name}/resume", params(("name" = String, Path)),
    responses((status = 204, description = "It goes on")),
)]
async fn resume(caller: Caller, Path(name): Path<String>) -> Answer<StatusCode> {
    let paused = caller.tenant.paused_runs().remove(&name);
    let paused = paused.ok_or_else(|| Error::new(ErrorKind::NotFound, "that pause has ended"))?;
    let _ = paused.resume.send(());
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Writing {
    /// End the input after these bytes.
    close: Option<bool>,
    /// With `columns`, resize the terminal.
    rows: Option<u16>,
    columns: Option<u16>,
}

/// Write to the standard input that a stream's `start` event names.
#[utoipa::path(
    post, path = "/v1/inputs/{token}", params(("token" = String, Path), Writing),
    request_body(content_type = "application/octet-stream"),
    responses((status = 204, description = "It was written")),
)]
async fn input(
    caller: Caller,
    Path(token): Path<String>,
    Query(writing): Query<Writing>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let ended = || Error::new(ErrorKind::NotFound, "that input has ended");
    let slot = caller
        .tenant
        .inputs()
        .get(&token)
        .cloned()
        .ok_or_else(ended)?;
    let mut slot = slot.lock().await;
    let input = slot.as_mut().ok_or_else(ended)?;
    if let Some((rows, columns)) = writing.rows.zip(writing.columns) {
        input.resize(TerminalSize { rows, columns }).await?;
    }
    let mut chunks = body_chunks(body);
    while let Some(chunk) = chunks.try_next().await? {
        caller.account.charge(2 * chunk.len()).await?;
        input.write(&chunk).await?;
        caller.account.keep_only(0);
    }
    if let Some(input) = slot.take_if(|_| writing.close == Some(true)) {
        input.close().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
