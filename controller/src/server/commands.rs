//! `/v1`: commands and runs. A client that disconnects cancels what it was waiting for, unless that is detached.

use axum::{Extension, Json, http::StatusCode, response::Response};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api,
    http::{Answer, Body, Path, Query, json_answer},
    streams::{Streamed, events},
    tenants::{Caller, Tenant, Ticket},
};
use crate::{
    CommandId, CommandSummary, Error, ErrorKind, Exit, Ran, Result, Run, TerminalSize,
    api::{Encoder, Encoding, ExecRequest, RunRequest, Warnings},
};

pub fn routes() -> Api {
    let routes = [
        routes!(exec),
        routes!(exec_stream),
        routes!(detach, commands),
        routes!(logs),
        routes!(wait),
        routes!(kill),
        routes!(run),
        routes!(run_stream),
        routes!(input),
    ];
    routes.into_iter().fold(Api::new(), Api::routes)
}

/// How a command or a run ended, and what it printed. Only a run has files.
#[derive(Serialize, ToSchema)]
struct Finished {
    #[serde(flatten)]
    ran: Ran,
    warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Detached {
    id: CommandId,
    /// Left out when there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

/// Run a command to its end. A status other than 0 is a result, not an error.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/exec", params(("name" = String, Path, example = "job")), request_body = ExecRequest, responses((status = 200, description = "The result", body = Finished)))]
async fn exec(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Body(request): Body<ExecRequest>,
) -> Answer<Response> {
    let (command, _ticket, (sandbox, warnings)) =
        (closed(request).into_command()?, tenant.admit()?, tenant.runnable(&name).await?);
    let output = sandbox.exec(command).await?;
    Ok(json_answer(
        Finished { ran: Ran { output, ..Ran::default() }, warnings: warnings.take() },
        &tenant.fleet.account,
    ))
}

/// Only a stream learns where to write the input.
fn closed(request: ExecRequest) -> ExecRequest {
    ExecRequest { open_stdin: false, ..request }
}

/// Run a command, and stream its events. Each `data:` line is a StreamEvent.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/exec/stream", params(("name" = String, Path, example = "job")), request_body = ExecRequest, responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")))]
async fn exec_stream(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Body(request): Body<ExecRequest>,
) -> Answer<Response> {
    let (encoder, command) = (Encoder::new(request.encoding, 0), request.into_command()?);
    let (ticket, takes_input, (sandbox, warnings)) =
        (tenant.admit()?, command.launch.stdin, tenant.runnable(&name).await?);
    let process = sandbox.spawn(command).await?;
    Ok(events(tenant, Streamed::Command(process.into()), encoder, takes_input, (ticket, warnings)))
}

/// Start a command that nobody has to read.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/commands", params(("name" = String, Path, example = "job")), request_body = ExecRequest, responses((status = 200, description = "Its id", body = Detached)))]
async fn detach(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Body(request): Body<ExecRequest>,
) -> Answer<Json<Detached>> {
    let _ticket = tenant.admit()?;
    let (sandbox, warnings) = tenant.runnable(&name).await?;
    let id = sandbox.detach(request.into_command()?).await?;
    Ok(Json(Detached { id, warnings: warnings.take() }))
}

/// List the commands that run, and the latest that ended unattended.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/commands", params(("name" = String, Path, example = "job")), responses((status = 200, description = "The commands", body = Vec<CommandSummary>)))]
async fn commands(Extension(tenant): Caller, Path(name): Path<String>) -> Answer<Json<Vec<CommandSummary>>> {
    Ok(Json(tenant.sandbox(&name).await?.commands().await?))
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
#[utoipa::path(get, path = "/v1/sandboxes/{name}/commands/{id}/logs", params(("name" = String, Path, example = "job"), ("id" = CommandId, Path), Reading), responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")))]
async fn logs(
    Extension(tenant): Caller,
    Path((name, id)): Path<(String, CommandId)>,
    Query(reading): Query<Reading>,
) -> Answer<Response> {
    let (ticket, offset) = (tenant.admit()?, reading.offset.unwrap_or(0));
    let process = tenant.sandbox(&name).await?.logs(id, offset, reading.follow.unwrap_or(false)).await?;
    let takes_input = process.has_terminal();
    Ok(events(
        tenant,
        Streamed::Command(process.into()),
        Encoder::new(reading.encoding, offset),
        takes_input,
        (ticket, Warnings::default()),
    ))
}

/// Wait for a command to end.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/commands/{id}/wait", params(("name" = String, Path, example = "job"), ("id" = CommandId, Path)), responses((status = 200, description = "How it ended", body = Exit)))]
async fn wait(Extension(tenant): Caller, Path((name, id)): Path<(String, CommandId)>) -> Answer<Json<Exit>> {
    let _ticket = tenant.admit()?;
    Ok(Json(tenant.sandbox(&name).await?.wait(id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Signal {
    /// A Linux signal number. With none, the command is killed and reported as cancelled.
    #[param(minimum = 1, maximum = 64)]
    signal: Option<i32>,
}

/// Signal a command's whole tree.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/commands/{id}/kill", params(("name" = String, Path, example = "job"), ("id" = CommandId, Path), Signal), responses((status = 204, description = "It was sent")))]
async fn kill(
    Extension(tenant): Caller,
    Path((name, id)): Path<(String, CommandId)>,
    Query(Signal { signal }): Query<Signal>,
) -> Answer<StatusCode> {
    tenant.sandbox(&name).await?.kill(id, signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn admit(tenant: &Tenant, request: RunRequest) -> Result<(Run, Ticket)> {
    request.sandbox.as_deref().map(|name| tenant.own_name(name)).transpose()?;
    let (run, reservation) = tenant.policy().run(request.into_run()?).await?;
    Ok((run, tenant.queue(reservation).await?))
}

/// Run code or a command in a throwaway sandbox, or in a session.
#[utoipa::path(post, path = "/v1/run", request_body = RunRequest, responses((status = 200, description = "The result", body = Finished)))]
async fn run(Extension(tenant): Caller, Body(request): Body<RunRequest>) -> Answer<Response> {
    let (run, _ticket) = admit(&tenant, RunRequest { exec: closed(request.exec), ..request }).await?;
    let (fleet, warnings) = Warnings::of(&tenant.fleet);
    Ok(json_answer(Finished { ran: fleet.run(run).await?, warnings: warnings.take() }, &fleet.account))
}

/// The same, as a stream. Each `data:` line is a StreamEvent.
#[utoipa::path(post, path = "/v1/run/stream", request_body = RunRequest, responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")))]
async fn run_stream(Extension(tenant): Caller, Body(request): Body<RunRequest>) -> Answer<Response> {
    let (encoder, (fleet, warnings)) = (Encoder::new(request.exec.encoding, 0), Warnings::of(&tenant.fleet));
    let (run, ticket) = admit(&tenant, request).await?;
    let takes_input = run.command.launch.stdin;
    let running = fleet.start(run).await?;
    Ok(events(tenant, Streamed::Run(running.into()), encoder, takes_input, (ticket, warnings)))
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
#[utoipa::path(post, path = "/v1/inputs/{token}", params(("token" = String, Path), Writing), request_body(content_type = "application/octet-stream"), responses((status = 204, description = "It was written")))]
async fn input(
    Extension(tenant): Caller,
    Path(token): Path<String>,
    Query(writing): Query<Writing>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let ended = || Error::new(ErrorKind::NotFound, "that input has ended");
    let slot = tenant.inputs().get(&token).cloned().ok_or_else(ended)?;
    let mut slot = slot.lock().await;
    let input = slot.as_mut().ok_or_else(ended)?;
    if let Some((rows, columns)) = writing.rows.zip(writing.columns) {
        input.resize(TerminalSize { rows, columns }).await.map_err(|_| ended())?;
    }
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Error::invalid(format!("the body was cut short: {error}")))?;
        tenant.fleet.account.charge(2 * chunk.len()).await?;
        input.write(&chunk).await.map_err(|_| ended())?;
        tenant.fleet.account.keep_only(0);
    }
    if let Some(input) = slot.take_if(|_| writing.close == Some(true)) {
        input.close().await.map_err(|_| ended())?;
    }
    Ok(StatusCode::NO_CONTENT)
}
