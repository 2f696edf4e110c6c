//! Requests to a server, and its errors as ours.

use futures_util::{StreamExt, TryStreamExt};
use percent_encoding::percent_decode;
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::{
    Error, ErrorKind, Result, notice::Notices, service::wire::WARNING_HEADER, streams::Chunks,
};

#[derive(Clone)]
pub(super) struct Client {
    http: reqwest::Client,
    base: String,
    key: String,
    pub notices: Notices,
}

fn unreachable(error: reqwest::Error) -> Error {
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
        error.source()
    });
    let cause = chain.last().unwrap_or(&error).to_string();
    let kind = if error.is_connect() {
        ErrorKind::EngineUnavailable
    } else {
        ErrorKind::Lost
    };
    Error::new(kind, format!("cannot talk to the server: {cause}"))
        .fix("check --host, and that `napbox serve` runs there")
        .caused_by(error)
}

impl Client {
    pub fn new(host: &str, key: String, notices: Notices) -> Result<Self> {
        let mut builder =
            reqwest::Client::builder().tls_built_in_native_certs(host.starts_with("https://"));
        let authority = host.trim_start_matches("http://");
        if ["localhost", "127.", "[::1]"]
            .iter()
            .any(|name| authority.starts_with(name))
        {
            builder = builder.no_proxy();
        }
        let base = match host.strip_prefix("unix://") {
            Some(socket) => {
                builder = builder.unix_socket(socket);
                "http://localhost".to_owned()
            }
            None if host.contains("://") => host.trim_end_matches('/').into(),
            None => format!("http://{host}"),
        };
        Ok(Self {
            http: builder.build().map_err(unreachable)?,
            base,
            key,
            notices,
        })
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http
            .request(method, format!("{}/v1/{path}", self.base))
            .bearer_auth(self.key.trim())
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(unreachable)?;
        for warning in response.headers().get_all(WARNING_HEADER) {
            self.notices
                .warn(percent_decode(warning.as_bytes()).decode_utf8_lossy());
        }
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let foreign = |_| {
            Error::new(
                ErrorKind::EngineUnavailable,
                format!("the server answered {status}"),
            )
            .fix("check that --host is a napbox server")
        };
        Err(response.json().await.unwrap_or_else(foreign))
    }

    /// Sends `body` as it comes. If that fails, its error is the request's.
    pub async fn upload(&self, request: RequestBuilder, body: Chunks) -> Result<Response> {
        let (sender, mut failure) = oneshot::channel();
        let mut sender = Some(sender);
        let body = body
            .inspect_err(move |error| drop(sender.take().map(|sender| sender.send(error.clone()))));
        let sent = self
            .send(request.body(reqwest::Body::wrap_stream(body)))
            .await;
        failure.try_recv().map_or(sent, Err)
    }

    pub async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        json(self.send(request).await?).await
    }

    pub async fn download(&self, request: RequestBuilder) -> Result<Chunks> {
        Ok(self
            .send(request)
            .await?
            .bytes_stream()
            .map_err(unreachable)
            .boxed())
    }

    pub fn warn_of(&self, warnings: Vec<String>) {
        for warning in warnings {
            self.notices.warn(warning);
        }
    }
}

pub(super) async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    response.json().await.map_err(unreachable)
}
