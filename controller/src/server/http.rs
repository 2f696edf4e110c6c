//! Errors as responses, and extractors whose refusals are such errors.

use axum::{
    Json,
    body::Bytes,
    extract::{self, FromRequest, FromRequestParts, Request},
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::MAX_BODY;
use crate::{Error, ErrorKind};

pub type Answer<T> = Result<T, Failure>;

/// An error with its status. The body has `error` beside napbox's own fields, as isol8's clients quote that.
pub struct Failure(pub StatusCode, pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorKind as Kind;
        let status = match error.kind {
            Kind::InvalidInput | Kind::OutsideWorkspace => StatusCode::BAD_REQUEST,
            Kind::Unauthorized => StatusCode::UNAUTHORIZED,
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Busy | Kind::Lost => StatusCode::CONFLICT,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
            Kind::CommandNotFound | Kind::CommandNotRunnable | Kind::NotStarted | Kind::InstallFailed => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Kind::ImageUnavailable | Kind::IsolationRequired | Kind::IsolationUnavailable => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Kind::EngineUnavailable | Kind::LimitsUnavailable | Kind::HostFull | Kind::Unresponsive => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Kind::Engine | Kind::Io => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(status, error) = self;
        let mut body = json!(error);
        body["error"] = error.to_string().into();
        let mut response = (status, Json(body)).into_response();
        match status {
            StatusCode::TOO_MANY_REQUESTS => response.headers_mut().insert(header::RETRY_AFTER, 1.into()),
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        response
    }
}

/// Every operation can fail in the same ways, so the document says that once for all of them.
pub fn with_error_responses(mut document: Value) -> Value {
    let failure = json!({ "description": "An error", "content": { "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } } });
    let paths = document["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut());
    for operation in paths.filter_map(Value::as_object_mut).flat_map(|methods| methods.values_mut()) {
        (operation["responses"]["4XX"], operation["responses"]["5XX"]) = (failure.clone(), failure.clone());
    }
    document
}

/// A JSON body, whatever its content type says. An empty one is `{}`.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Answer<Self> {
        let too_large = || {
            Error::new(ErrorKind::TooLarge, format!("the body is over {MAX_BODY}"))
                .fix("upload large files by themselves")
        };
        if announced_length(request.headers()).is_some_and(|length| length > MAX_BODY.as_bytes()) {
            return Err(too_large().into());
        }
        let bytes =
            Bytes::from_request(request, state).await.map_err(|rejection| match rejection.status() {
                StatusCode::PAYLOAD_TOO_LARGE => too_large(),
                _ => Error::invalid(rejection.body_text()),
            })?;
        let json = Some(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii())
            .filter(|json| !json.is_empty());
        match json.unwrap_or(b"{}") {
            json @ [b'{', ..] => serde_json::from_slice(json)
                .map(Self)
                .map_err(|error| Error::invalid(format!("bad request: {error}")).into()),
            _ => Err(Error::invalid("the body is not a JSON object").into()),
        }
    }
}

pub fn announced_length(headers: &header::HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

macro_rules! from_parts {
    ($($name:ident),*) => {$(
        pub struct $name<T>(pub T);

        impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for $name<T> {
            type Rejection = Failure;

            async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
                let extracted = extract::$name::<T>::from_request_parts(parts, state).await;
                extracted.map(|it| Self(it.0)).map_err(|rejection| Error::invalid(rejection.body_text()).into())
            }
        }
    )*};
}
from_parts!(Path, Query);
