//! `/v1`: a sandbox's files, as raw bytes in flat memory.

use axum::{
    Json,
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use napbox_protocol::files::Action;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{
    Api,
    caller::Caller,
    http::{Answer, Path, Query, announced_length, body_chunks, download, json_answer},
};
use crate::{Entry, Files, Result, files::operation, service::Service, streams::Chunks};

/// The most of one file or archive that is in memory on its way.
const BUFFERS: u64 = 3 << 20;

pub fn routes() -> Api {
    Api::new()
        .routes(routes!(read, write, remove))
        .routes(routes!(list, mkdir))
        .routes(routes!(pack, unpack))
        .routes(routes!(stat))
        .routes(routes!(rename))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct At {
    /// Absolute, or below `~`, or relative to the workspace.
    path: String,
}

/// Someone who writes 755 means octal, and would otherwise get a file that its owner cannot read.
fn permission_bits<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u32>, D::Error> {
    match u32::deserialize(deserializer)? {
        mode @ ..=0o777 => Ok(Some(mode)),
        _ => Err(serde::de::Error::custom(
            "it is decimal, and at most 511; write 493 for octal 755",
        )),
    }
}

impl Caller {
    /// Those of a sandbox, or of a run that is paused.
    async fn files(&self, name: &str) -> Result<Files> {
        let paused = self
            .tenant
            .paused_runs()
            .get(name)
            .map(|run| run.files.clone());
        match paused {
            Some(files) => Ok(self.tenant.quota.guard_files(files)),
            None => self.service.files(name).await,
        }
    }

    async fn change_files(
        &self,
        name: &str,
        at: At,
        action: Action,
        input: Option<Chunks>,
    ) -> Answer<StatusCode> {
        self.files(name)
            .await?
            .call(operation(at.path, action), input)
            .await?;
        Ok(StatusCode::NO_CONTENT)
    }

    /// For a stream of this `length`, if that is known.
    async fn charge_buffers(&self, length: Option<u64>) -> Result<()> {
        let bytes = length.unwrap_or(BUFFERS).min(BUFFERS);
        self.account
            .charge(usize::try_from(bytes).unwrap_or(usize::MAX))
            .await
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// How many bytes to skip.
    offset: Option<u64>,
}

/// Download a file.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/files", params(("name" = String, Path, example = "job"), At, Reading),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")),
)]
async fn read(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(reading): Query<Reading>,
) -> Answer<Response> {
    let offset = reading.offset.unwrap_or(0);
    let mut outcome = caller
        .files(&name)
        .await?
        .call(operation(at.path, Action::Read { offset }), None)
        .await?;
    let length = outcome.entry()?.size.saturating_sub(offset);
    caller.charge_buffers(Some(length)).await?;
    let mut chunks = outcome.into_output()?;
    // Files in /proc and /sys are small, and not of the size that they claim.
    let Some(first) = chunks.try_next().await? else {
        return Ok(download(Body::empty()));
    };
    let Some(second) = chunks.try_next().await? else {
        return Ok(download(first.into()));
    };
    let is_sized = length >= (first.len() + second.len()) as u64;
    let mut response = download(Body::from_stream(
        stream::iter([Ok(first), Ok(second)]).chain(chunks),
    ));
    if is_sized {
        response
            .headers_mut()
            .insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(response)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Writing {
    /// Permission bits, as a decimal number: 493 is rwxr-xr-x.
    #[param(maximum = 511)]
    #[serde(default, deserialize_with = "permission_bits")]
    mode: Option<u32>,
    /// Make a symlink to this target, and ignore the body.
    symlink: Option<String>,
}

/// Upload a file, making missing folders. It replaces an old one only once it is whole, and may be
/// as large as the sandbox's disk limit leaves room for.
#[utoipa::path(
    put, path = "/v1/sandboxes/{name}/files", params(("name" = String, Path, example = "job"), At, Writing),
    request_body(content_type = "application/octet-stream"),
    responses((status = 204, description = "It was written")),
)]
async fn write(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(writing): Query<Writing>,
    headers: HeaderMap,
    body: Body,
) -> Answer<StatusCode> {
    if let Some(target) = writing.symlink {
        let target = std::path::Path::new(&target).into();
        return caller
            .change_files(&name, at, Action::Symlink { target }, None)
            .await;
    }
    let length = announced_length(&headers);
    caller.charge_buffers(length).await?;
    let action = Action::Write {
        mode: writing.mode,
        length,
        exclusive: false,
    };
    caller
        .change_files(&name, at, action, Some(body_chunks(body)))
        .await
}

/// Remove a file, a symlink or a whole folder.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{name}/files", operation_id = "remove_file",
    params(("name" = String, Path, example = "job"), At), responses((status = 204, description = "It is gone")),
)]
async fn remove(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
) -> Answer<StatusCode> {
    caller.change_files(&name, at, Action::Remove, None).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// List what the folders hold too.
    recursive: Option<bool>,
    /// List what matches, such as `**/*.py`. A name that starts with a dot is matched only by a
    /// dot.
    glob: Option<String>,
}

/// List a folder.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/folders", operation_id = "list_folder",
    params(("name" = String, Path, example = "job"), At, Listing),
    responses((status = 200, description = "What it holds", body = Vec<Entry>)),
)]
async fn list(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(listing): Query<Listing>,
) -> Answer<Response> {
    let action = Action::List {
        glob: listing.glob,
        recursive: listing.recursive.unwrap_or(false),
    };
    let entries = caller
        .files(&name)
        .await?
        .entries(at.path.as_ref(), action)
        .await?;
    Ok(json_answer(entries, &caller.account))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Making {
    /// Permission bits, as a decimal number.
    #[param(maximum = 511)]
    #[serde(default, deserialize_with = "permission_bits")]
    mode: Option<u32>,
}

/// Make a folder, and any missing above it.
#[utoipa::path(
    put, path = "/v1/sandboxes/{name}/folders", params(("name" = String, Path, example = "job"), At, Making),
    responses((status = 204, description = "It is there")),
)]
async fn mkdir(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(Making { mode }): Query<Making>,
) -> Answer<StatusCode> {
    caller
        .change_files(&name, at, Action::MakeFolder { mode }, None)
        .await
}

/// Say what a path is, following symlinks.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/stat", params(("name" = String, Path, example = "job"), At),
    responses((status = 200, description = "What it is", body = Entry)),
)]
async fn stat(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
) -> Answer<Json<Entry>> {
    Ok(Json(caller.files(&name).await?.stat(at.path).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Renaming {
    /// The new path.
    to: String,
}

/// Move a file or folder, in place of any file or empty folder.
#[utoipa::path(
    post, path = "/v1/sandboxes/{name}/rename", params(("name" = String, Path, example = "job"), At, Renaming),
    responses((status = 204, description = "It has moved")),
)]
async fn rename(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(Renaming { to }): Query<Renaming>,
) -> Answer<StatusCode> {
    caller.files(&name).await?.rename(at.path, to).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Packing {
    /// Pack only what matches below the path, by its path from there.
    glob: Option<String>,
    /// Leave holes out, as GNU sparse files.
    sparse: Option<bool>,
}

/// Download a file or a tree as a tar archive, in which it has its own name, or `.` if the path
/// ends in `/.`.
#[utoipa::path(
    get, path = "/v1/sandboxes/{name}/archive", params(("name" = String, Path, example = "job"), At, Packing),
    responses((status = 200, description = "The archive", content_type = "application/octet-stream")),
)]
async fn pack(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(packing): Query<Packing>,
) -> Answer<Response> {
    caller.charge_buffers(None).await?;
    let action = Action::Pack {
        glob: packing.glob,
        sparse: packing.sparse.unwrap_or(false),
    };
    let archive = caller
        .files(&name)
        .await?
        .call(operation(at.path, action), None)
        .await?
        .into_output()?;
    Ok(download(Body::from_stream(archive)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Unpacking {
    /// The archive's one top name. It is then placed as by `cp -a`: in the path if that is a folder
    /// or ends in `/`, and otherwise as the path.
    top: Option<String>,
}

/// Unpack a plain tar archive into a folder, with modes, times and links.
#[utoipa::path(
    put, path = "/v1/sandboxes/{name}/archive", params(("name" = String, Path, example = "job"), At, Unpacking),
    request_body(content_type = "application/octet-stream"),
    responses((status = 204, description = "It was unpacked")),
)]
async fn unpack(
    caller: Caller,
    Path(name): Path<String>,
    Query(at): Query<At>,
    Query(Unpacking { top }): Query<Unpacking>,
    body: Body,
) -> Answer<StatusCode> {
    caller.charge_buffers(None).await?;
    let top = top.map(|top| std::path::PathBuf::from(top).into());
    caller
        .change_files(&name, at, Action::Unpack { top }, Some(body_chunks(body)))
        .await
}
