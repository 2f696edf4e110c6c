//! Sending requests on, one at a time. Nothing of the client's reaches a server but as a parsed
//! request.

use std::{error::Error, io, sync::Arc};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::{
    Request, Response, StatusCode, Uri,
    body::Incoming,
    client::conn::http1::{self as client, SendRequest},
    header::{AUTHORIZATION, HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE},
    server::conn::http1 as server,
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use napbox_proxy::{config::Origin, rules::Endpoint};
use tokio::{io::copy_bidirectional, sync::Mutex};

use crate::{
    Proxy,
    gate::{self, Stream},
    refusal::Refusal,
};

pub type Body = Either<Incoming, Full<Bytes>>;
pub type Answer = Result<Response<Body>, Refusal>;

/// Answers each request of one connection.
pub async fn serve<F: Future<Output = Answer> + Send>(
    client: impl Stream + 'static,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let service = service_fn(move |request| {
        let answer = answer(request);
        async move { answer.await.or_else(Refusal::into_response) }
    });
    let mut builder = server::Builder::new();
    builder
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .half_close(true);
    let _ = builder
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
}

pub async fn handshake<B>(server: impl Stream + 'static) -> hyper::Result<SendRequest<B>>
where
    B: hyper::body::Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let mut builder = client::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true);
    let (sender, connection) = builder.handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// Where a plain request leads.
pub fn origin_of(request: &Request<Incoming>) -> Result<Origin, Refusal> {
    if request.uri().scheme_str() != Some("http") {
        return Err(Refusal::Malformed(
            "this is a proxy: ask for an http:// URL, or CONNECT",
        ));
    }
    Ok(Origin {
        tls: false,
        endpoint: endpoint_of(request.uri(), 80)?,
    })
}

pub fn endpoint_of(uri: &Uri, usual_port: u16) -> Result<Endpoint, Refusal> {
    let endpoint = uri
        .authority()
        .and_then(|authority| Endpoint::parse(authority.as_str(), usual_port));
    endpoint.ok_or(Refusal::Malformed("the host name is malformed"))
}

/// Serves one client connection.
pub struct Forwarder {
    proxy: Arc<Proxy>,
    /// The connection that the last request went over. It passed the gate for that origin, and
    /// serves no other.
    last: Mutex<Option<Connection>>,
}

struct Connection {
    origin: Origin,
    sender: SendRequest<Incoming>,
}

impl Forwarder {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        Self {
            proxy,
            last: Mutex::default(),
        }
    }

    pub async fn send(&self, origin: Origin, mut request: Request<Incoming>) -> Answer {
        self.address(&origin, &mut request)?;
        let client = request
            .headers()
            .contains_key(UPGRADE)
            .then(|| upgrade::on(&mut request));
        let mut response = self.exchange(origin, request).await?;
        if let Some(client) =
            client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            tokio::spawn(splice(client, upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }

    /// Makes the request one for `origin`, whatever its own headers say.
    fn address(&self, origin: &Origin, request: &mut Request<Incoming>) -> io::Result<()> {
        let config = &self.proxy.config;
        let endpoint = &origin.endpoint;
        let usual_port = if origin.tls { 443 } else { 80 };
        let authority = if endpoint.port == usual_port {
            endpoint.host.to_string()
        } else {
            endpoint.to_string()
        };
        let credential = config.credential(origin, request.method().as_str(), request.uri().path());
        let upstream = gate::upstream_for(config, endpoint).filter(|_| !origin.tls);

        let prefix = if upstream.is_some() {
            format!("http://{authority}")
        } else {
            String::new()
        };
        let query = request
            .uri()
            .query()
            .map(|query| format!("?{query}"))
            .unwrap_or_default();
        *request.uri_mut() = format!("{prefix}{}{query}", request.uri().path())
            .parse()
            .map_err(io::Error::other)?;

        let headers = request.headers_mut();
        headers.remove("proxy-connection");
        headers.remove(PROXY_AUTHORIZATION);
        headers.insert(
            HOST,
            HeaderValue::try_from(authority).map_err(io::Error::other)?,
        );
        if let Some(credential) = credential {
            headers.insert(
                AUTHORIZATION,
                gate::header_value(&credential.authorization)?,
            );
        }
        upstream.map_or(Ok(()), |upstream| gate::log_in(upstream, headers))
    }

    async fn exchange(
        &self,
        origin: Origin,
        request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Refusal> {
        let mut last = self.last.lock().await;
        if let Some(open) = last.as_mut().filter(|open| open.origin == origin)
            && open.sender.ready().await.is_ok()
        {
            return open
                .sender
                .send_request(request)
                .await
                .map_err(|_| Refusal::HungUp);
        }
        let sender = self.connect(&origin).await?;
        Ok(last
            .insert(Connection { origin, sender })
            .sender
            .send_request(request)
            .await?)
    }

    async fn connect(&self, origin: &Origin) -> Result<SendRequest<Incoming>, Refusal> {
        let Proxy { config, tls } = &*self.proxy;
        if !origin.tls {
            return Ok(handshake(gate::dial(config, &origin.endpoint).await?).await?);
        }
        let tls = tls
            .as_ref()
            .ok_or(Refusal::Malformed("this host is reached by CONNECT"))?;
        let server = gate::reach(config, &origin.endpoint).await?;
        Ok(handshake(tls.connect(&origin.endpoint, server).await?).await?)
    }
}

async fn splice(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let _ = copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
    }
}
