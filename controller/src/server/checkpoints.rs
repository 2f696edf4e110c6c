//! `/v1`: checkpoints and forks.

use std::io;

use axum::{Extension, Json, http::StatusCode, response::Response};
use futures_util::TryStreamExt;
use serde::Deserialize;

use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api,
    http::{Answer, Body, Chunks, Path, Query, chunked},
    sandboxes::converged,
    tenants::Caller,
};
use crate::{
    Checkpoint,
    api::{Converged, Warnings},
};

/// What an archive takes in memory on its way, with the largest manifest.
const ARCHIVE_BUFFERS: usize = 8 << 20;

pub fn routes() -> Api {
    Api::new()
        .routes(routes!(list, import))
        .routes(routes!(take, discard))
        .routes(routes!(export))
        .routes(routes!(fork))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// A sandbox's name.
    sandbox: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Tag {
    /// The tag to give it, in place of the archive's own.
    tag: Option<String>,
}

/// List the checkpoints.
#[utoipa::path(get, path = "/v1/checkpoints", operation_id = "list_checkpoints", responses((status = 200, description = "The checkpoints", body = Vec<Checkpoint>)))]
async fn list(Extension(tenant): Caller) -> Json<Vec<Checkpoint>> {
    Json(tenant.fleet.checkpoints())
}

/// Save a sandbox under this tag. Its processes carry on.
#[utoipa::path(put, path = "/v1/checkpoints/{tag}", params(("tag" = String, Path)), request_body = Named, responses((status = 200, description = "The checkpoint", body = Checkpoint)))]
async fn take(
    Extension(tenant): Caller,
    Path(tag): Path<String>,
    Body(Named { sandbox }): Body<Named>,
) -> Answer<Json<Checkpoint>> {
    let _ticket = tenant.queue(Some(tenant.policy().room_for_checkpoint(Some(&tag))?)).await?;
    Ok(Json(tenant.fleet.checkpoint(tenant.own_name(&sandbox)?, &tag).await?))
}

/// Remove a checkpoint.
#[utoipa::path(delete, path = "/v1/checkpoints/{tag}", params(("tag" = String, Path)), responses((status = 204, description = "It is gone")))]
async fn discard(Extension(tenant): Caller, Path(tag): Path<String>) -> Answer<StatusCode> {
    tenant.fleet.remove_checkpoint(&tag).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a checkpoint as one archive.
#[utoipa::path(get, path = "/v1/checkpoints/{tag}/archive", params(("tag" = String, Path)), responses((status = 200, description = "The archive", content_type = "application/octet-stream")))]
async fn export(Extension(tenant): Caller, Path(tag): Path<String>) -> Answer<Response> {
    tenant.fleet.find_checkpoint(&tag)?;
    let ticket = tenant.queue(None).await?;
    tenant.fleet.account.charge(ARCHIVE_BUFFERS).await?;
    let (sender, response) = chunked("application/octet-stream");
    tokio::spawn(async move {
        let _ticket = ticket;
        if let Err(error) = tenant.fleet.export_checkpoint(&tag, Chunks(sender.clone())).await {
            let _ = sender.send(Err(io::Error::other(error))).await;
        }
    });
    Ok(response)
}

/// Upload an archive as a checkpoint. It comes with no mounts and no network.
#[utoipa::path(post, path = "/v1/checkpoints", params(Tag), request_body(content_type = "application/octet-stream"), responses((status = 200, description = "The checkpoint", body = Checkpoint)))]
async fn import(
    Extension(tenant): Caller,
    Query(Tag { tag }): Query<Tag>,
    body: axum::body::Body,
) -> Answer<Json<Checkpoint>> {
    let _ticket = tenant.queue(Some(tenant.policy().room_for_checkpoint(tag.as_deref())?)).await?;
    tenant.fleet.account.charge(ARCHIVE_BUFFERS).await?;
    let archive = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    Ok(Json(tenant.fleet.import_checkpoint(archive, tag.as_deref()).await?))
}

/// Make the sandbox that the body names an independent copy of this one.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/fork", params(("name" = String, Path, example = "job")), request_body = Named, responses((status = 200, description = "The copy", body = Converged)))]
async fn fork(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Body(Named { sandbox: new }): Body<Named>,
) -> Answer<Json<Converged>> {
    let reservation = tenant.runnable(&name).await.and(tenant.policy().room_for(tenant.own_name(&new)?))?;
    let (ticket, (fleet, warnings)) = (tenant.queue(Some(reservation)).await?, Warnings::of(&tenant.fleet));
    let change = async move {
        let _ticket = ticket;
        fleet.fork(&name, &new).await
    };
    converged(change, warnings).await
}
