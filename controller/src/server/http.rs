//! Responses, and extractors whose refusals are such errors.

use std::io::{self, Write};

use axum::{
    Json,
    body::{Bytes, HttpBody},
    extract::{self, FromRequestParts},
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::mpsc;

pub use super::body::Body;
use crate::{Error, ErrorKind, budget::Account, error::on_own_thread};

const LONGEST_MESSAGE: usize = 12_000;
/// How much of a large answer is made ready at a time.
const PIECE: usize = 64 << 10;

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
        // A message may quote the request, which may be huge.
        let message = error.message.chars().take(LONGEST_MESSAGE).collect();
        let error =
            Error { message, fix: error.fix.map(|fix| fix.chars().take(LONGEST_MESSAGE).collect()), ..error };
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

/// Keeps a request charged until its answer has left, which a client that does not read can put off for good.
pub fn holding(response: Response, account: Account) -> Response {
    struct Held(Bytes, #[expect(dead_code, reason = "it is there to be dropped")] Account);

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
    head.headers
        .extend(length.filter(|length| *length > 0).map(|length| (header::CONTENT_LENGTH, length.into())));
    let body =
        body.map_frame(move |frame| frame.map_data(|bytes| Bytes::from_owner(Held(bytes, account.clone()))));
    Response::from_parts(head, axum::body::Body::new(body))
}

/// The sending end of a body that a thread writes.
pub struct Chunks(pub mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(16 * PIECE)];
        self.0.blocking_send(Ok(Bytes::copy_from_slice(piece))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A response whose chunks come from another task. An error cuts the connection, so that it cannot pass for whole.
pub fn chunked(content_type: &'static str) -> (mpsc::Sender<io::Result<Bytes>>, Response) {
    let (sender, mut receiver) = mpsc::channel(2);
    let body = axum::body::Body::from_stream(futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context)
    }));
    (sender, ([(header::CONTENT_TYPE, content_type)], body).into_response())
}

/// Writes `value` as JSON a piece at a time, as escaping can make it six times as large.
pub fn json_in_pieces(value: impl Serialize + Send + 'static, sender: mpsc::Sender<io::Result<Bytes>>) {
    let sink = Chunks(sender.clone());
    let write = move || {
        let mut sink = io::BufWriter::with_capacity(PIECE, sink);
        let written =
            serde_json::to_writer(&mut sink, &value).map_err(io::Error::from).and_then(|()| sink.flush());
        written.map_err(|error| Error::io("send the answer", &error))
    };
    tokio::spawn(async move {
        if let Err(error) = on_own_thread(write).await {
            let _ = sender.send(Err(io::Error::other(error))).await;
        }
    });
}

/// An answer that may be large, which it is only if the request has been charged for it.
pub fn json_answer(value: impl Serialize + Send + 'static, account: &Account) -> Response {
    if account.held() == 0 {
        return Json(value).into_response();
    }
    let (sender, response) = chunked("application/json");
    json_in_pieces(value, sender);
    response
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
