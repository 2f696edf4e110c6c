//! isol8's sessions: named sandboxes under a reserved prefix, which expire with their files when
//! unused.

use std::{
    collections::BTreeMap,
    fs::File,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{Json, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::TryStreamExt;
use napbox_protocol::files::Action;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Error, ErrorKind, Files, Language, Pair, Result,
    files::operation,
    ids::digest,
    server::{
        MAX_BODY, Server,
        body::Body,
        caller::Caller,
        http::{Answer, Path, Query, json_answer},
        tenants::Tenant,
    },
    service::{RESERVED_PREFIX, wire::decode_base64},
    streams::blocking,
};

use super::envelope::in_workspace;

const ID_LABEL: &str = "isol8.session";
const FIXED_LABEL: &str = "isol8.options";
const MAX_ID: usize = 1024;

/// What is known of a session only while the server runs.
#[derive(Default)]
pub struct Live {
    executions: usize,
    /// Those of its first execution. They are never stored, so after a restart the next execution's
    /// count.
    secrets: Option<BTreeMap<String, String>>,
}

pub(super) fn name_of(id: &str) -> Result<String> {
    if id.len() > MAX_ID {
        Err(Error::invalid(format!(
            "a sessionId may have {MAX_ID} bytes"
        )))
    } else {
        Ok(format!("{RESERVED_PREFIX}{}", digest([id])))
    }
}

/// What a session's first execution fixes, besides the sandbox's own options.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Fixed {
    pub runtime: Language,
    pub timeout_ms: Option<f64>,
    pub max_output: Option<usize>,
}

pub(super) fn labels(id: &str, fixed: Fixed) -> Vec<Pair> {
    vec![
        Pair(ID_LABEL.into(), id.into()),
        Pair(FIXED_LABEL.into(), json!(fixed).to_string()),
    ]
}

pub(super) async fn fixed(tenant: &Tenant, name: &str) -> Option<Fixed> {
    serde_json::from_str(
        tenant
            .fleet
            .sandbox(name)
            .await
            .ok()?
            .spec()
            .labels
            .get(FIXED_LABEL)?,
    )
    .ok()
}

/// The session's first secrets, with any that this execution adds: to ignore those would leave them
/// unmasked.
pub(super) fn remember_secrets(
    tenant: &Tenant,
    name: &str,
    given: Option<BTreeMap<String, String>>,
) -> Result<Option<BTreeMap<String, String>>> {
    const MOST_BYTES: usize = 256 << 10;
    if given
        .iter()
        .flatten()
        .map(|(name, value)| name.len() + value.len() + 64)
        .sum::<usize>()
        > MOST_BYTES
    {
        return Err(Error::new(
            ErrorKind::TooLarge,
            "a session's secrets may total 256 KiB",
        ));
    }
    let mut sessions = tenant.sessions();
    // Requests that failed leave entries with no sandbox.
    if sessions.len() > 2 * tenant.fleet.settings().policy_sandboxes {
        let names = tenant.fleet.sandbox_names();
        sessions.retain(|name, live| live.executions > 0 || names.contains(name));
    }
    let first = sessions
        .entry(name.into())
        .or_default()
        .secrets
        .get_or_insert_with(|| given.clone().unwrap_or_default());
    Ok(Some(
        first
            .clone()
            .into_iter()
            .chain(given.into_iter().flatten())
            .collect(),
    ))
}

/// Its time is when the session was last used.
fn stamp(tenant: &Tenant, name: &str) -> Option<PathBuf> {
    tenant
        .fleet
        .backend
        .state
        .sandbox(name)
        .ok()
        .map(|folder| folder.join("last-used"))
}

/// The folder's own time stands in if the server died before the first stamp.
fn last_used(tenant: &Tenant, name: &str) -> Option<SystemTime> {
    let stamp = stamp(tenant, name)?;
    stamp
        .metadata()
        .or(stamp.parent()?.metadata())
        .and_then(|metadata| metadata.modified())
        .ok()
}

/// A use of a session, which keeps it from expiring until dropped.
pub(super) struct Visit(Arc<Tenant>, String);

impl Visit {
    pub fn begin(tenant: &Arc<Tenant>, id: String) -> Self {
        let name = name_of(&id).unwrap_or_default();
        tenant
            .sessions()
            .entry(name.clone())
            .or_default()
            .executions += 1;
        Self(tenant.clone(), name)
    }

    pub fn note(&self) {
        let _ =
            stamp(&self.0, &self.1).map(|path| File::create(path)?.set_modified(SystemTime::now()));
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.note();
        self.0
            .sessions()
            .entry(self.1.clone())
            .and_modify(|live| live.executions = live.executions.saturating_sub(1));
    }
}

fn is_active(tenant: &Tenant, name: &str) -> bool {
    tenant
        .sessions()
        .get(name)
        .is_some_and(|live| live.executions > 0)
}

/// Every session's sandbox and id.
async fn all(tenant: &Tenant) -> Vec<(String, String)> {
    let mut sessions = Vec::new();
    for name in tenant
        .fleet
        .sandbox_names()
        .into_iter()
        .filter(|name| name.starts_with(RESERVED_PREFIX))
    {
        let id = tenant
            .fleet
            .sandbox(&name)
            .await
            .ok()
            .and_then(|sandbox| sandbox.spec().labels.remove(ID_LABEL));
        sessions.extend(
            id.filter(|id| name_of(id).as_ref() == Ok(&name))
                .map(|id| (name, id)),
        );
    }
    sessions
}

pub async fn expire_sessions(server: Arc<Server>) {
    let Some(expiry) = server
        .tenants
        .all()
        .next()
        .and_then(|tenant| tenant.fleet.settings().session_expiry.duration())
    else {
        return;
    };
    loop {
        tokio::time::sleep((expiry / 4).clamp(Duration::from_millis(100), Duration::from_secs(60)))
            .await;
        for tenant in server.tenants.all() {
            for (name, _) in all(tenant).await {
                let is_stale = last_used(tenant, &name)
                    .and_then(|time| time.elapsed().ok())
                    .is_some_and(|unused| unused >= expiry);
                if is_stale && !is_active(tenant, &name) {
                    tenant
                        .fleet
                        .remove(&name)
                        .await
                        .unwrap_or_else(|error| tracing::warn!("expiring a session: {error}"));
                }
            }
            let names = tenant.fleet.sandbox_names();
            tenant
                .sessions()
                .retain(|name, live| live.executions > 0 || names.contains(name));
        }
    }
}

pub async fn list(Caller { tenant, .. }: Caller) -> Json<Value> {
    let describe = |(name, id): (String, String)| {
        let time = humantime::format_rfc3339_millis(
            last_used(&tenant, &name).unwrap_or(SystemTime::now()),
        );
        json!({ "id": id, "isActive": is_active(&tenant, &name), "lastAccessedAt": time.to_string() })
    };
    Json(json!({ "sessions": all(&tenant).await.into_iter().map(describe).collect::<Vec<_>>() }))
}

pub async fn remove(Caller { tenant, .. }: Caller, Path(id): Path<String>) -> Answer<Json<Value>> {
    let name = name_of(&id)?;
    tenant.sessions().remove(&name);
    match tenant.fleet.remove(&name).await {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(Json(json!({ "ok": true }))),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileRequest {
    session_id: Option<String>,
    path: Option<String>,
    content: Option<String>,
}

impl FileRequest {
    async fn open(&self, caller: &Caller) -> Result<(Files, PathBuf)> {
        let (Some(id), Some(path)) = (&self.session_id, &self.path) else {
            return Err(Error::invalid("Missing sessionId or path"));
        };
        let sandbox = caller
            .fleet()
            .sandbox(&name_of(id)?)
            .await
            .map_err(|error| match error.kind {
                ErrorKind::NotFound => Error::new(ErrorKind::NotFound, "Session not found"),
                _ => error,
            })?;
        drop(Visit::begin(&caller.tenant, id.clone()));
        Ok((sandbox.files(), in_workspace(path)?))
    }
}

pub async fn write_file(caller: Caller, Body(request): Body<FileRequest>) -> Answer<Json<Value>> {
    let _ticket = caller.tenant.quota.admit()?;
    let (files, path) = request.open(&caller).await?;
    let bytes = decode_base64(
        &request
            .content
            .ok_or_else(|| Error::invalid("Missing content"))?,
    )?;
    files.write(path, bytes).await?;
    Ok(Json(json!({ "ok": true })))
}

pub async fn read_file(caller: Caller, Query(request): Query<FileRequest>) -> Answer<Response> {
    let (files, path) = request.open(&caller).await?;
    let _ticket = caller.tenant.quota.queue(None).await?;
    let mut outcome = files
        .call(operation(path, Action::Read { offset: 0 }), None)
        .await?;
    let size = usize::try_from(outcome.entry()?.size).unwrap_or(usize::MAX);
    if size > MAX_BODY.as_usize() {
        let error = Error::new(ErrorKind::TooLarge, format!("the file is over {MAX_BODY}"));
        return Err(error.fix("use a named sandbox under /v1").into());
    }
    caller.account.charge(3 * size).await?;
    let mut chunks = outcome.into_output()?;
    let mut bytes = Vec::with_capacity(size);
    // The file may have grown since.
    while bytes.len() < size
        && let Some(chunk) = chunks.try_next().await?
    {
        bytes.extend_from_slice(&chunk[..chunk.len().min(size - bytes.len())]);
    }
    let content = blocking(move || Ok(BASE64_STANDARD.encode(bytes))).await?;
    Ok(json_answer(
        BTreeMap::from([("content", content)]),
        &caller.account,
    ))
}
