//! CONNECT: bytes are carried as they are, unless the host has a credential.

use std::{io, sync::Arc};

use http_body_util::{Either, Full};
use hyper::{Request, Response, body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use napbox_proxy::{
    config::Origin,
    rules::{Endpoint, Host},
};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, copy_buf, split};

use crate::{
    Proxy,
    forward::{self, Answer, Forwarder},
    gate::{self, Stream},
    refusal,
};

const BUFFER: usize = 64 << 10;
/// The first byte of every kind of TLS record.
const TLS_RECORDS: std::ops::RangeInclusive<u8> = 20..=24;

pub async fn open(proxy: Arc<Proxy>, request: Request<Incoming>) -> Answer {
    let origin = Origin {
        tls: true,
        endpoint: forward::endpoint_of(request.uri(), 443)?,
    };
    let server = gate::reach(&proxy.config, &origin.endpoint).await?;
    let client = hyper::upgrade::on(request);
    if proxy.config.has_credential(&origin) {
        tokio::spawn(intercept(proxy, origin, client));
    } else {
        tokio::spawn(carry(origin.endpoint, client, server));
    }
    Ok(Response::new(Either::Right(Full::default())))
}

/// Stands in for the server, so that each request can be given the credential.
async fn intercept(proxy: Arc<Proxy>, origin: Origin, client: OnUpgrade) -> io::Result<()> {
    let client = TokioIo::new(client.await.map_err(io::Error::other)?);
    let tls = proxy.tls.as_ref().ok_or(io::ErrorKind::Unsupported)?;
    let client = tls.accept(client).await?;
    let forwarder = Arc::new(Forwarder::new(proxy));
    let answer = move |request| {
        let forwarder = forwarder.clone();
        let origin = origin.clone();
        async move { forwarder.send(origin, request).await }
    };
    forward::serve(client, answer).await;
    Ok(())
}

async fn carry(target: Endpoint, client: OnUpgrade, server: Box<dyn Stream>) -> io::Result<()> {
    let (mut from_client, mut to_client) =
        split(TokioIo::new(client.await.map_err(io::Error::other)?));
    let (from_server, mut to_server) = split(server);
    let outwards = async {
        to_server
            .write_all(&checked_opening(&mut from_client, &target.host).await?)
            .await?;
        copy_buf(
            &mut BufReader::with_capacity(BUFFER, from_client),
            &mut to_server,
        )
        .await?;
        to_server.shutdown().await
    };
    // This does not wait for the check, as in some protocols the server speaks first.
    let inwards = async {
        copy_buf(
            &mut BufReader::with_capacity(BUFFER, from_server),
            &mut to_client,
        )
        .await?;
        to_client.shutdown().await
    };
    tokio::try_join!(outwards, inwards).map(drop)
}

/// The client's first bytes. If they are TLS, they are a whole hello that names no other host than
/// `host`: one address often serves many sites, and picks among them by that name.
async fn checked_opening(
    client: &mut (impl AsyncRead + Unpin),
    host: &Host,
) -> io::Result<Vec<u8>> {
    let mut opening = Vec::with_capacity(4096);
    client.read_buf(&mut opening).await?;
    if !opening
        .first()
        .is_some_and(|first| TLS_RECORDS.contains(first))
    {
        return Ok(opening);
    }
    let refuse = |problem: String| {
        refusal::log(&format!(
            "the network filter blocked a tunnel to {host}: its TLS hello {problem}"
        ));
        io::Error::from(io::ErrorKind::PermissionDenied)
    };
    // The acceptor bounds how much it takes.
    let mut acceptor = Acceptor::default();
    let mut fed = 0;
    let hello = loop {
        if fed == opening.len() && client.read_buf(&mut opening).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        fed += acceptor.read_tls(&mut &opening[fed..])?;
        if let Some(hello) = acceptor
            .accept()
            .map_err(|_| refuse("cannot be read".into()))?
        {
            break hello;
        }
    };
    match hello.client_hello().server_name() {
        Some(name) if Host::with_port(name) != Some((host.clone(), None)) => {
            Err(refuse(format!("names {name}")))
        }
        _ => Ok(opening),
    }
}
