//! Responses, and extractors whose refusals are such errors.

use std::{io::Write, time::Duration};

use axum::{
    Json,
    body::{Body, BodyDataStream, Bytes, HttpBody},
    extract::{self, FromRequestParts},
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    Error, ErrorKind,
    budget::Account,
    streams::{self, Chunks},
};

const LONGEST_MESSAGE: usize = 12_000;
/// How long a body that is no longer wanted is read on.
const LINGER: Duration = Duration::from_secs(2);

pub type Answer<T> = Result<T, Failure>;

/// An error with its status. The body has `error` beside napbox's own fields, as isol8's clients
/// quote that.
pub struct Failure(pub StatusCode, pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorKind as Kind;
        let status = match error.kind {
            Kind::InvalidInput | Kind::OutsideWorkspace | Kind::IsAFolder => {
                StatusCode::BAD_REQUEST
            }
            Kind::Unauthorized => StatusCode::UNAUTHORIZED,
            Kind::Forbidden | Kind::PermissionDenied => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Busy | Kind::Lost => StatusCode::CONFLICT,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
            Kind::CommandNotFound
            | Kind::CommandNotRunnable
            | Kind::NotStarted
            | Kind::InstallFailed => StatusCode::UNPROCESSABLE_ENTITY,
            Kind::ImageUnavailable | Kind::IsolationRequired | Kind::IsolationUnavailable => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Kind::EngineUnavailable
            | Kind::LimitsUnavailable
            | Kind::HostFull
            | Kind::Unresponsive => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Engine | Kind::Io => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(status, mut error) = self;
        // A message may quote the request, which may be huge.
        for text in std::iter::once(&mut error.message).chain(&mut error.fix) {
            *text = text.chars().take(LONGEST_MESSAGE).collect();
        }
        let mut body = json!(error);
        body["error"] = error.to_string().into();
        let mut response = (status, Json(body)).into_response();
        match status {
            StatusCode::TOO_MANY_REQUESTS => {
                response.headers_mut().insert(header::RETRY_AFTER, 1.into())
            }
            StatusCode::UNAUTHORIZED => response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            _ => None,
        };
        response
    }
}

/// Every operation can fail in the same ways, so the document says that once for all of them.
pub fn with_error_responses(mut document: Value) -> Value {
    let failure = json!({ "description": "An error", "content": { "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } } });
    let paths = document["paths"]
        .as_object_mut()
        .into_iter()
        .flat_map(|paths| paths.values_mut());
    for operation in paths
        .filter_map(Value::as_object_mut)
        .flat_map(|methods| methods.values_mut())
    {
        operation["responses"]["4XX"] = failure.clone();
        operation["responses"]["5XX"] = failure.clone();
    }
    document
}

/// Keeps a request charged until its answer has left, which a client that does not read can put off
/// for good.
pub fn holding(response: Response, account: Account) -> Response {
    struct Held(
        Bytes,
        #[expect(dead_code, reason = "it is there to be dropped")] Account,
    );

    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    let length = response.body().size_hint().exact();
    if length.is_some() && account.held() == 0 {
        return response;
    }
    let (mut head, body) = response.into_parts();
    head.headers.extend(
        length
            .filter(|length| *length > 0)
            .map(|length| (header::CONTENT_LENGTH, length.into())),
    );
    let body = body.map_frame(move |frame| {
        frame.map_data(|bytes| Bytes::from_owner(Held(bytes, account.clone())))
    });
    Response::from_parts(head, Body::new(body))
}

/// A stream that ends in an error cuts the connection, so that it cannot pass for whole.
pub fn download(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response()
}

/// A request's body. What is left when it is dropped is read and thrown away for a moment: many
/// clients read no answer until they have sent all, and would only see a broken pipe.
pub fn body_chunks(body: Body) -> Chunks {
    struct Lingering(Option<BodyDataStream>);

    impl Drop for Lingering {
        fn drop(&mut self) {
            if let Some(rest) = self.0.take().filter(|rest| !rest.is_end_stream()) {
                tokio::spawn(tokio::time::timeout(
                    LINGER,
                    rest.take_while(|it| std::future::ready(it.is_ok())).count(),
                ));
            }
        }
    }

    let chunks = stream::unfold(
        Lingering(Some(body.into_data_stream())),
        async |mut body| {
            let Some(chunk) = body.0.as_mut()?.next().await else {
                body.0 = None;
                return None;
            };
            Some((
                chunk.map_err(|error| Error::invalid(format!("the upload was cut short: {error}"))),
                body,
            ))
        },
    );
    chunks.boxed()
}

/// `value` as JSON, a piece at a time, as escaping can make it six times as large.
pub fn json_in_pieces(value: impl Serialize + Send + 'static) -> Chunks {
    streams::from_writer(move |sink| {
        let written = serde_json::to_writer(&mut *sink, &value)
            .map_err(Into::into)
            .and_then(|()| sink.flush());
        written.map_err(|error| Error::io("send the answer", &error))
    })
}

/// An answer that may be large, which it is only if the request has been charged for it.
pub fn json_answer(value: impl Serialize + Send + 'static, account: &Account) -> Response {
    if account.held() == 0 {
        return Json(value).into_response();
    }
    (
        [(header::CONTENT_TYPE, "application/json")],
        Body::from_stream(json_in_pieces(value)),
    )
        .into_response()
}

pub fn announced_length(headers: &header::HeaderMap) -> Option<u64> {
    headers
        .get(header::CONTENT_LENGTH)?
        .to_str()
        .ok()?
        .parse()
        .ok()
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
