//! `/v1`: a workspace's files, as raw bytes in flat memory.

use std::io::{Read, Write};

use axum::{
    Extension, Json,
    body::{Body, Bytes},
    http::{HeaderMap, StatusCode, header},
    response::Response,
};
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::sync::mpsc;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{
    Api,
    http::{Answer, Path, Query, announced_length, chunked, json_answer},
    tenants::{Caller, Tenant},
};
use crate::{
    Entry, Error, Result, Workspace,
    error::{Doing, on_own_thread},
};

const CHUNK: u64 = 512 << 10;
/// The most of one file that is in memory on its way.
const BUFFERS: u64 = 3 << 20;
/// What a name in a listing takes in memory.
const ENTRY_COST: usize = 400;
const LINGER: std::time::Duration = std::time::Duration::from_secs(2);

pub fn routes() -> Api {
    Api::new().routes(routes!(read, write, remove)).routes(routes!(list, mkdir)).routes(routes!(stat))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct At {
    /// Relative to the workspace, or starting with /workspace or /sandbox.
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct As {
    /// Permission bits, as a decimal number: 493 is rwxr-xr-x.
    #[param(maximum = 511)]
    #[serde(default, deserialize_with = "permission_bits")]
    mode: Option<u32>,
    /// Make a symlink to this target, and ignore the body.
    symlink: Option<String>,
}

/// Someone who writes 755 means octal, and would otherwise get a file that its owner cannot read.
fn permission_bits<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let mode = u32::deserialize(deserializer)?;
    if mode <= 0o777 {
        Ok(Some(mode))
    } else {
        Err(serde::de::Error::custom("it is decimal, and at most 511; write 493 for octal 755"))
    }
}

async fn with_files<T: Send + 'static>(
    tenant: &Tenant,
    name: &str,
    work: impl FnOnce(Workspace) -> Result<T> + Send + 'static,
) -> Result<T> {
    let _ticket = tenant.admit()?;
    let workspace = tenant.sandbox(name).await?.workspace()?;
    on_own_thread(move || work(workspace)).await
}

fn buffers_for(length: u64) -> usize {
    usize::try_from(length.min(BUFFERS)).unwrap_or(usize::MAX)
}

/// Download a file.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files", params(("name" = String, Path, example = "job"), At), responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")))]
async fn read(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(At { path }): Query<At>,
) -> Answer<Response> {
    let file = with_files(&tenant, &name, |files| files.open(path)).await?;
    let ticket = tenant.admit()?;
    let mut left = file.metadata().map_or(0, |metadata| metadata.len());
    tenant.fleet.account.charge(buffers_for(left)).await?;
    let (sender, mut response) = chunked("application/octet-stream");
    response.headers_mut().insert(header::CONTENT_LENGTH, left.into());
    tokio::spawn(on_own_thread(move || {
        let _ticket = ticket;
        while left > 0 {
            let mut chunk = Vec::with_capacity(usize::try_from(left.min(CHUNK)).unwrap_or(0));
            let read = (&file).take(left.min(CHUNK)).read_to_end(&mut chunk).unwrap_or(0);
            left = if read > 0 && sender.blocking_send(Ok(chunk.into())).is_ok() {
                left - read as u64
            } else {
                0
            };
        }
        Ok(())
    }));
    Ok(response)
}

/// Upload a file, making missing folders. It replaces an old one only once it is whole, and may be as large
/// as the sandbox's disk limit leaves room for.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/files", params(("name" = String, Path, example = "job"), At, As), request_body(content_type = "application/octet-stream"), responses((status = 204, description = "It was written")))]
async fn write(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(At { path }): Query<At>,
    Query(how): Query<As>,
    headers: HeaderMap,
    body: Body,
) -> Answer<StatusCode> {
    let (_ticket, sandbox) = (tenant.admit()?, tenant.sandbox(&name).await?);
    let files = sandbox.workspace()?;
    let announced = announced_length(&headers);
    if let Some(length) = announced {
        let files = files.clone();
        let path = path.clone();
        on_own_thread(move || files.reserve(path.as_ref(), length)).await?;
    }
    tenant.fleet.account.charge(buffers_for(announced.unwrap_or(u64::MAX))).await?;
    let (sender, mut receiver) = mpsc::channel::<Option<Bytes>>(4);
    let store = on_own_thread(move || {
        if let Some(target) = how.symlink {
            return files.symlink(target, &path);
        }
        let mut upload = files.upload(&path)?;
        while let Some(chunk) =
            receiver.blocking_recv().ok_or_else(|| Error::invalid("the upload was cut short"))?
        {
            upload.write_all(&chunk).doing("write", path.as_ref())?;
        }
        upload.finish().and_then(|()| how.mode.map_or(Ok(()), |mode| files.set_mode(&path, mode)))
    });
    // `None` marks the true end; a body that fails just drops the sender.
    let receive = async move {
        let mut chunks = body.into_data_stream();
        while let Ok(chunk) = chunks.next().await.transpose() {
            let is_last = chunk.is_none();
            if sender.send(chunk).await.is_err() && !is_last {
                // Many clients read no answer until they have sent all, and would only see a broken pipe.
                let _ = tokio::time::timeout(LINGER, chunks.count()).await;
                return;
            }
            if is_last {
                return;
            }
        }
    };
    tokio::join!(store, receive).0?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a file, a symlink or a whole folder.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/files", operation_id = "remove_file", params(("name" = String, Path, example = "job"), At), responses((status = 204, description = "It is gone")))]
async fn remove(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(At { path }): Query<At>,
) -> Answer<StatusCode> {
    with_files(&tenant, &name, |files| files.remove(path)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a folder.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/folders", operation_id = "list_folder", params(("name" = String, Path, example = "job"), At), responses((status = 200, description = "What it holds", body = Vec<Entry>)))]
async fn list(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(At { path }): Query<At>,
) -> Answer<Response> {
    let folder = path.clone();
    let count = with_files(&tenant, &name, move |files| files.count(folder.as_ref())).await?;
    tenant.fleet.account.charge(count * ENTRY_COST).await?;
    Ok(json_answer(with_files(&tenant, &name, |files| files.list(path)).await?, &tenant.fleet.account))
}

/// Make a folder, and any missing above it.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/folders", params(("name" = String, Path, example = "job"), At, ("mode" = Option<u32>, Query, description = "Permission bits, as a decimal number.")), responses((status = 204, description = "It is there")))]
async fn mkdir(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(At { path }): Query<At>,
    Query(how): Query<As>,
) -> Answer<StatusCode> {
    with_files(&tenant, &name, move |files| {
        files.mkdir(&path).and_then(|()| how.mode.map_or(Ok(()), |mode| files.set_mode(&path, mode)))
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Say what a path is, following symlinks.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/stat", params(("name" = String, Path, example = "job"), At), responses((status = 200, description = "What it is", body = Entry)))]
async fn stat(
    Extension(tenant): Caller,
    Path(name): Path<String>,
    Query(At { path }): Query<At>,
) -> Answer<Json<Entry>> {
    Ok(Json(with_files(&tenant, &name, |files| files.stat(path)).await?))
}
