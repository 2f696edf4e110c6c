//! `/v1/sandboxes` and `/v1/capabilities`.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{
    Api,
    body::Body,
    caller::Caller,
    http::{Answer, Path, Query},
};
use crate::{
    Capability, Info, Options, Outcome,
    service::{
        Creation, Intent, Service,
        wire::{Converged, Named, Touched},
    },
};

pub fn routes() -> Api {
    Api::new()
        .routes(routes!(list))
        .routes(routes!(create, update, inspect, remove))
        .routes(routes!(touch))
        .routes(routes!(stop))
        .routes(routes!(fork))
        .routes(routes!(capabilities))
}

async fn converge(caller: &Caller, name: &str, intent: Intent) -> Answer<Json<Converged>> {
    let converged = caller.service.converge(name, intent).await?;
    Ok(Json(Converged {
        warnings: caller.warnings.take(),
        ..converged
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Creating {
    /// Stop what runs, if a new container is needed.
    force: Option<bool>,
    /// Delete any sandbox of that name first, workspace and all.
    replace: Option<bool>,
    /// The tag of a checkpoint to start from.
    from: Option<String>,
    /// The client means to remove it. If it does not, the sandbox is deleted a day after it is
    /// retired.
    temporary: Option<bool>,
}

/// Get a running sandbox that meets or exceeds the options, reusing the one of that name if it can.
#[utoipa::path(
    put, path = "/v1/sandboxes/{name}", params(("name" = String, Path, example = "job"), Creating),
    request_body = Options, responses((status = 200, description = "The sandbox", body = Converged)),
)]
async fn create(
    caller: Caller,
    Path(name): Path<String>,
    Query(how): Query<Creating>,
    Body(options): Body<Options>,
) -> Answer<Json<Converged>> {
    let temporary = how.temporary.unwrap_or(false);
    let creation = Creation {
        options,
        force: how.force.unwrap_or(false),
        replace: how.replace.unwrap_or(false),
        from: how.from,
        temporary,
    };
    let converged = converge(&caller, &name, Intent::Create(creation)).await?;
    if temporary && converged.outcome == Outcome::Created {
        caller.tenant.adopt_temporary(&name);
    }
    Ok(converged)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Updating {
    /// Stop what runs, if a new container is needed.
    force: Option<bool>,
}

/// Set exactly the options that are given.
#[utoipa::path(
    patch, path = "/v1/sandboxes/{name}", params(("name" = String, Path, example = "job"), Updating),
    request_body = Options, responses((status = 200, description = "The sandbox", body = Converged)),
)]
async fn update(
    caller: Caller,
    Path(name): Path<String>,
    Query(how): Query<Updating>,
    Body(options): Body<Options>,
) -> Answer<Json<Converged>> {
    converge(
        &caller,
        &name,
        Intent::Update {
            options,
            force: how.force.unwrap_or(false),
        },
    )
    .await
}

/// Make the sandbox that the body names an independent copy of this one.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/fork", params(("name" = String, Path, example = "job")),
    request_body = Named, responses((status = 200, description = "The copy", body = Converged)),
)]
async fn fork(
    caller: Caller,
    Path(name): Path<String>,
    Body(new): Body<Named>,
) -> Answer<Json<Converged>> {
    converge(&caller, &new.sandbox, Intent::Fork { of: name }).await
}

/// List the sandboxes, retired ones too.
#[utoipa::path(get, path = "/v1/sandboxes", responses((status = 200, description = "The sandboxes", body = Vec<Info>)))]
async fn list(caller: Caller) -> Answer<Json<Vec<Info>>> {
    Ok(Json(caller.service.list().await?))
}

/// Show one sandbox. This does not restart its idle clock.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}", params(("name" = String, Path, example = "job")),
    responses((status = 200, description = "The sandbox", body = Info)),
)]
async fn inspect(caller: Caller, Path(name): Path<String>) -> Answer<Json<Info>> {
    Ok(Json(caller.service.inspect(&name).await?))
}

/// Remove a sandbox, with its workspace.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")),
)]
async fn remove(caller: Caller, Path(name): Path<String>) -> Answer<StatusCode> {
    caller.service.remove(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Restart the idle clock, starting the sandbox again if it has stopped.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/touch", params(("name" = String, Path, example = "job")),
    responses(
        (status = 204, description = "It runs"),
        (status = 200, description = "It runs, with warnings", body = Touched),
    ),
)]
async fn touch(caller: Caller, Path(name): Path<String>) -> Answer<Response> {
    caller.service.touch(&name).await?;
    let warnings = caller.warnings.take();
    if warnings.is_empty() {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    Ok(Json(Touched { warnings }).into_response())
}

/// Stop a sandbox. Its files stay.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/stop", params(("name" = String, Path, example = "job")),
    responses((status = 204, description = "It has stopped")),
)]
async fn stop(caller: Caller, Path(name): Path<String>) -> Answer<StatusCode> {
    caller.service.stop(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What each isolation level offers on this host.
#[utoipa::path(
    get, path = "/v1/capabilities", responses((status = 200, description = "The levels", body = Vec<Capability>)),
)]
async fn capabilities(caller: Caller) -> Answer<Json<Vec<Capability>>> {
    Ok(Json(caller.service.capabilities().await?))
}
