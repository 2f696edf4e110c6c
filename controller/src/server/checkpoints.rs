//! `/v1/checkpoints`.

use axum::{Json, http::StatusCode, response::Response};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{
    Api,
    body::Body,
    caller::Caller,
    http::{Answer, Path, Query, body_chunks, download},
};
use crate::{
    Checkpoint,
    service::{Service, wire::Named},
};

/// What an archive takes in memory on its way, with the largest manifest.
const ARCHIVE_BUFFERS: usize = 8 << 20;

pub fn routes() -> Api {
    Api::new()
        .routes(routes!(list, import))
        .routes(routes!(take, discard))
        .routes(routes!(export))
}

/// List the checkpoints.
#[utoipa::path(
    get, path = "/v1/checkpoints", operation_id = "list_checkpoints",
    responses((status = 200, description = "The checkpoints", body = Vec<Checkpoint>)),
)]
async fn list(caller: Caller) -> Answer<Json<Vec<Checkpoint>>> {
    Ok(Json(caller.service.checkpoints().await?))
}

/// Save a sandbox under this tag. Its processes carry on.
#[utoipa::path(
    put, path = "/v1/checkpoints/{tag}", params(("tag" = String, Path)), request_body = Named,
    responses((status = 200, description = "The checkpoint", body = Checkpoint)),
)]
async fn take(
    caller: Caller,
    Path(tag): Path<String>,
    Body(named): Body<Named>,
) -> Answer<Json<Checkpoint>> {
    Ok(Json(caller.service.checkpoint(&named.sandbox, &tag).await?))
}

/// Remove a checkpoint.
#[utoipa::path(
    delete, path = "/v1/checkpoints/{tag}", params(("tag" = String, Path)),
    responses((status = 204, description = "It is gone")),
)]
async fn discard(caller: Caller, Path(tag): Path<String>) -> Answer<StatusCode> {
    caller.service.remove_checkpoint(&tag).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a checkpoint as one archive.
#[utoipa::path(
    get, path = "/v1/checkpoints/{tag}/archive", params(("tag" = String, Path)),
    responses((status = 200, description = "The archive", content_type = "application/octet-stream")),
)]
async fn export(caller: Caller, Path(tag): Path<String>) -> Answer<Response> {
    let archive = caller.service.export(&tag).await?;
    caller.account.charge(ARCHIVE_BUFFERS).await?;
    Ok(download(axum::body::Body::from_stream(archive)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Tag {
    /// The tag to give it, in place of the archive's own.
    tag: Option<String>,
}

/// Upload an archive as a checkpoint. It comes with no mounts and no network.
#[utoipa::path(
    post, path = "/v1/checkpoints", params(Tag), request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "The checkpoint", body = Checkpoint)),
)]
async fn import(
    caller: Caller,
    Query(Tag { tag }): Query<Tag>,
    body: axum::body::Body,
) -> Answer<Json<Checkpoint>> {
    caller.account.charge(ARCHIVE_BUFFERS).await?;
    Ok(Json(
        caller
            .service
            .import(body_chunks(body), tag.as_deref())
            .await?,
    ))
}
