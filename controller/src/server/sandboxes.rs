//! `/v1/sandboxes` and `/v1/capabilities`.

use axum::{
    Extension, Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api,
    http::{Answer, Body, Path, Query},
    tenants::Caller,
};
use crate::{
    Capability, Created, Info, Options, Outcome, Result,
    api::{Converged, Warnings},
    fleet::Overwrite,
};

pub fn routes() -> Api {
    Api::new()
        .routes(routes!(list))
        .routes(routes!(create, update, inspect, remove))
        .routes(routes!(touch))
        .routes(routes!(stop))
        .routes(routes!(capabilities))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct How {
    /// Stop what runs, if a new container is needed.
    force: Option<bool>,
    /// Delete any sandbox of that name first, workspace and all.
    replace: Option<bool>,
    /// The tag of a checkpoint to start from.
    from: Option<String>,
    /// The client means to remove it. If it does not, the sandbox is deleted a day after it is retired.
    temporary: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Force {
    /// Stop what runs, if a new container is needed.
    force: Option<bool>,
}

/// Finishes the change even if the client leaves, so that no container is left half made.
pub async fn converged(
    change: impl Future<Output = Result<Created>> + Send + 'static,
    warnings: Warnings,
) -> Answer<Json<Converged>> {
    let created = tokio::spawn(change)
        .await
        .map_err(|error| crate::Error::new(crate::ErrorKind::Io, error.to_string()))??;
    Ok(Json(Converged { warnings: warnings.take(), ..Converged::of(created).await? }))
}

/// Get a running sandbox that meets or exceeds the options, reusing the one of that name if it can.
#[utoipa::path(put, path = "/v1/sandboxes/{name}", params(("name" = String, Path, example = "job"), How), request_body = Options, responses((status = 200, description = "The sandbox", body = Converged)))]
async fn create(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(how): Query<How>,
    Body(options): Body<Options>,
) -> Answer<Json<Converged>> {
    let (force, replace, policy) =
        (how.force.unwrap_or(false), how.replace.unwrap_or(false), tenant.policy());
    let origin = how.from.as_deref().map(|tag| tenant.fleet.find_checkpoint(tag)).transpose()?;
    let options = match origin {
        Some(origin) => policy.options_over(options, origin.spec)?,
        None if replace => policy.options(options)?,
        None => policy.options_for(&name, options).await?,
    };
    let (ticket, (fleet, warnings)) =
        (tenant.queue(Some(policy.room_for(tenant.own_name(&name)?)?)).await?, Warnings::of(&tenant.fleet));
    let change = async move {
        let _ticket = ticket;
        let created = match how.from {
            Some(tag) => fleet.restore_over(&name, &tag, &options, Overwrite { replace, force }).await,
            None if replace => fleet.replace(&name, &options, force).await,
            None if force => fleet.create_forcibly(&name, &options).await,
            None => fleet.create(&name, &options).await,
        }?;
        if how.temporary == Some(true) && created.outcome == Outcome::Created {
            tenant.adopt_temporary(&name)?;
        }
        Ok(created)
    };
    converged(change, warnings).await
}

/// Set exactly the options that are given.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}", params(("name" = String, Path, example = "job"), Force), request_body = Options, responses((status = 200, description = "The sandbox", body = Converged)))]
async fn update(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(Force { force }): Query<Force>,
    Body(options): Body<Options>,
) -> Answer<Json<Converged>> {
    let options = tenant.policy().options_over(options, tenant.sandbox(&name).await?.spec())?;
    let (ticket, (fleet, warnings)) = (tenant.queue(None).await?, Warnings::of(&tenant.fleet));
    let change = async move {
        let _ticket = ticket;
        fleet.update(&name, &options, force.unwrap_or(false)).await
    };
    converged(change, warnings).await
}

/// List the sandboxes, retired ones too.
#[utoipa::path(get, path = "/v1/sandboxes", responses((status = 200, description = "The sandboxes", body = Vec<Info>)))]
async fn list(Extension(tenant): Caller) -> Answer<Json<Vec<Info>>> {
    Ok(Json(
        tenant.fleet.list().await?.into_iter().filter(|info| tenant.own_name(&info.name).is_ok()).collect(),
    ))
}

/// Show one sandbox. This does not restart its idle clock.
#[utoipa::path(get, path = "/v1/sandboxes/{name}", params(("name" = String, Path, example = "job")), responses((status = 200, description = "The sandbox", body = Info)))]
async fn inspect(Extension(tenant): Caller, Path(name): Path<String>) -> Answer<Json<Info>> {
    Ok(Json(tenant.fleet.inspect(tenant.own_name(&name)?).await?))
}

/// Remove a sandbox, with its workspace.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}", params(("name" = String, Path)), responses((status = 204, description = "It is gone")))]
async fn remove(Extension(tenant): Caller, Path(name): Path<String>) -> Answer<StatusCode> {
    tenant.fleet.remove(tenant.own_name(&name)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
struct Touched {
    warnings: Vec<String>,
}

/// Restart the idle clock, starting the sandbox again if it has stopped.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/touch", params(("name" = String, Path, example = "job")), responses((status = 204, description = "It runs"), (status = 200, description = "It runs, with warnings", body = Touched)))]
async fn touch(Extension(tenant): Caller, Path(name): Path<String>) -> Answer<Response> {
    let (fleet, warnings) = Warnings::of(&tenant.fleet);
    fleet.sandbox(tenant.own_name(&name)?).await?.touch().await?;
    let warnings = warnings.take();
    Ok(if warnings.is_empty() {
        StatusCode::NO_CONTENT.into_response()
    } else {
        Json(Touched { warnings }).into_response()
    })
}

/// Stop a sandbox. Its files stay.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/stop", params(("name" = String, Path, example = "job")), responses((status = 204, description = "It has stopped")))]
async fn stop(Extension(tenant): Caller, Path(name): Path<String>) -> Answer<StatusCode> {
    tenant.fleet.stop(tenant.own_name(&name)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What each isolation level offers on this host.
#[utoipa::path(get, path = "/v1/capabilities", responses((status = 200, description = "The levels", body = Vec<Capability>)))]
async fn capabilities(Extension(tenant): Caller) -> Answer<Json<Vec<Capability>>> {
    Ok(Json(tenant.fleet.capabilities().await?))
}
