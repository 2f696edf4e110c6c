//! Who is asking: one request's key, service, memory and warnings.

use std::sync::Arc;

use axum::{
    extract::{FromRequestParts, Request, State},
    http::{HeaderValue, StatusCode, header::AUTHORIZATION, request::Parts},
    middleware::Next,
    response::Response,
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{
    Server,
    connections::Peer,
    http::{Answer, Failure, holding},
    tenants::Tenant,
};
use crate::{
    Error, ErrorKind, Fleet,
    budget::Account,
    service::{
        Guarded, Local,
        wire::{WARNING_HEADER, Warnings},
    },
};

/// How much of the warnings goes into headers, which clients bound.
const HEADER_WARNINGS: usize = 4;
const HEADER_WARNING_CHARS: usize = 500;

#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub service: Guarded<Local>,
    pub account: Account,
    pub warnings: Warnings,
}

impl Caller {
    fn new(tenant: Arc<Tenant>) -> Self {
        let account = tenant.budget.open_account();
        let warnings = Warnings::default();
        let fleet = tenant
            .fleet
            .for_request(account.clone(), warnings.listener());
        let service = Guarded {
            inner: Local(fleet),
            policy: tenant.policy.clone(),
            quota: tenant.quota.clone(),
        };
        Self {
            tenant,
            service,
            account,
            warnings,
        }
    }

    /// Past the guard, for isol8's sessions.
    pub fn fleet(&self) -> &Fleet {
        &self.service.inner.0
    }
}

fn refusal(status: StatusCode, message: &str) -> Failure {
    Failure(status, Error::new(ErrorKind::Unauthorized, message))
}

fn no_key() -> Failure {
    refusal(StatusCode::UNAUTHORIZED, "Missing Authorization header")
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _state: &S) -> Answer<Self> {
        parts.extensions.get::<Self>().cloned().ok_or_else(no_key)
    }
}

pub async fn authenticate(
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let header = request
        .headers()
        .get(AUTHORIZATION)
        .ok_or_else(no_key)?
        .as_bytes();
    let key = match header.split_at_checked("bearer ".len()) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key,
        _ => header,
    };
    let tenant = server.tenants.find(key.trim_ascii());
    let tenant = tenant.ok_or_else(|| refusal(StatusCode::FORBIDDEN, "Invalid API key"))?;
    if let Some(peer) = request.extensions().get::<Peer>() {
        peer.identify(&tenant.connections)?;
    }
    let caller = Caller::new(tenant);
    let account = caller.account.clone();
    let warnings = caller.warnings.clone();
    request.extensions_mut().insert(caller);
    let mut response = next.run(request).await;
    // A stream sends its own, at its end.
    if !super::streams::is_event_stream(&response) {
        add_warnings(&mut response, warnings.take());
    }
    Ok(holding(response, account))
}

/// For the warnings that the body had no place for. Clients join repeated headers with commas.
fn add_warnings(response: &mut Response, warnings: Vec<String>) {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b',');
    for warning in warnings.iter().take(HEADER_WARNINGS) {
        let start: String = warning.chars().take(HEADER_WARNING_CHARS).collect();
        if let Ok(value) = HeaderValue::try_from(utf8_percent_encode(&start, ESCAPED).to_string()) {
            response.headers_mut().append(WARNING_HEADER, value);
        }
    }
}
