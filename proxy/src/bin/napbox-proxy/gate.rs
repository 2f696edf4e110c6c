//! The one way out: holding a destination against the rules, and connecting to it.

use std::{io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use http_body_util::Empty;
use hyper::{
    Request,
    header::{HOST, HeaderMap, HeaderValue, PROXY_AUTHORIZATION},
};
use hyper_util::rt::TokioIo;
use napbox_proxy::{
    config::{Config, Secret, Upstream},
    rules::{Endpoint, Host, Rules, any_matches, is_public},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    time::timeout,
};

use crate::{forward, refusal::Refusal};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The host's own proxy, if it is the way to `target`.
pub fn upstream_for<'a>(config: &'a Config, target: &Endpoint) -> Option<&'a Upstream> {
    config
        .upstream
        .as_ref()
        .filter(|upstream| !any_matches(&upstream.bypass, &target.host, target.port))
}

/// Connects to `target`, or to the upstream proxy that leads there, if the rules allow it.
pub async fn dial(config: &Config, target: &Endpoint) -> Result<TcpStream, Refusal> {
    let rules = &config.rules;
    if !rules.permits(&target.host, target.port) {
        return Err(forbidden(rules, target));
    }
    let Some(upstream) = upstream_for(config, target) else {
        let addresses = vetted(rules, target, resolve(target).await?).await?;
        return Ok(connect(addresses).await?);
    };
    // Behind a company's proxy, often only that proxy can resolve outside names.
    if let Ok(addresses) = resolve(target).await {
        vetted(rules, target, addresses).await?;
    }
    Ok(connect(resolve(&upstream.endpoint).await?).await?)
}

/// A stream whose other end is `target` itself.
pub async fn reach(config: &Config, target: &Endpoint) -> Result<Box<dyn Stream>, Refusal> {
    let stream = dial(config, target).await?;
    let Some(upstream) = upstream_for(config, target) else {
        return Ok(Box::new(stream));
    };
    let request = Request::connect(target.to_string()).header(HOST, target.to_string());
    let mut request = request
        .body(Empty::<Bytes>::new())
        .map_err(io::Error::other)?;
    log_in(upstream, request.headers_mut())?;
    let response = forward::handshake(stream)
        .await?
        .send_request(request)
        .await?;
    // After any other answer the upstream would take the client's bytes for further requests.
    if !response.status().is_success() {
        return Err(
            io::Error::other(format!("the host's proxy answered {}", response.status())).into(),
        );
    }
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}

pub fn log_in(upstream: &Upstream, headers: &mut HeaderMap) -> io::Result<()> {
    if let Some(login) = &upstream.authorization {
        headers.insert(PROXY_AUTHORIZATION, header_value(login)?);
    }
    Ok(())
}

pub fn header_value(secret: &Secret) -> io::Result<HeaderValue> {
    HeaderValue::try_from(&secret.0)
        .map_err(|_| io::Error::other("its login holds a control character"))
}

fn forbidden(rules: &Rules, target: &Endpoint) -> Refusal {
    let rule = if [80, 443].contains(&target.port) {
        target.host.to_string()
    } else {
        target.to_string()
    };
    let way_out = match any_matches(&rules.deny, &target.host, target.port) {
        true => "drop the --deny that covers it".into(),
        false => format!("add --allow {rule}"),
    };
    Refusal::Forbidden(format!(
        "the network filter blocked {rule}; to permit it, {way_out}"
    ))
}

async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    match &endpoint.host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, endpoint.port)]),
        Host::Name(name) => Ok(lookup_host((name.as_str(), endpoint.port)).await?.collect()),
    }
}

/// The addresses that may be connected to. These very ones are used, so a second lookup cannot swap
/// them.
async fn vetted(
    rules: &Rules,
    target: &Endpoint,
    addresses: Vec<SocketAddr>,
) -> Result<Vec<SocketAddr>, Refusal> {
    if rules.mirrors.contains(target) {
        return Ok(addresses);
    }
    let first = *addresses
        .first()
        .ok_or(io::Error::from(io::ErrorKind::NotFound))?;
    let mut permitted = Vec::new();
    for address in addresses {
        if rules.permits_address(address.ip(), address.port())
            || shares_a_mirror(rules, address).await
        {
            permitted.push(address);
        }
    }
    if permitted.is_empty() {
        return Err(forbidden(
            rules,
            &Endpoint {
                host: Host::Address(first.ip()),
                port: first.port(),
            },
        ));
    }
    Ok(permitted)
}

/// An index often serves its files under another name at the same private address.
async fn shares_a_mirror(rules: &Rules, address: SocketAddr) -> bool {
    for mirror in rules
        .mirrors
        .iter()
        .filter(|mirror| mirror.port == address.port() && !is_public(address.ip()))
    {
        if resolve(mirror)
            .await
            .is_ok_and(|addresses| addresses.contains(&address))
        {
            return true;
        }
    }
    false
}

async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in addresses {
        match timeout(CONNECT_WITHIN, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
            Ok(Err(error)) => failure = error,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(failure)
}
