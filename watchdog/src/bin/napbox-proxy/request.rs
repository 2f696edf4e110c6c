//! The head of a proxy request: where it leads, and what to send on.

use std::io::Read;

use napbox_watchdog::rules::{Host, Upstream};

const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 128;

#[derive(Debug)]
pub struct Request {
    pub host: Host,
    pub port: u16,
    /// What a plain HTTP request asks for. A tunnel has none.
    plain: Option<Plain>,
    /// Bytes that arrived behind the head.
    early: Vec<u8>,
}

#[derive(Debug)]
struct Plain {
    method: String,
    path: String,
    version: u8,
    headers: Vec<u8>,
}

impl Request {
    pub fn read(mut client: impl Read) -> Result<Self, &'static str> {
        let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
        while bytes.len() < MAX_HEAD {
            let read =
                client.read(&mut chunk).ok().filter(|read| *read > 0).ok_or("the request is incomplete")?;
            bytes.extend_from_slice(&chunk[..read]);
            if let Some(request) = Self::parse(&bytes)? {
                return Ok(request);
            }
        }
        Err("the request's head is larger than 64 KiB")
    }

    fn parse(bytes: &[u8]) -> Result<Option<Self>, &'static str> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = head.parse(bytes).map_err(|_| "the request is not HTTP")?
        else {
            return Ok(None);
        };
        let (method, target) = (head.method.unwrap_or_default(), head.path.unwrap_or_default());
        let (authority, plain) = if method == "CONNECT" {
            (target, None)
        } else {
            let rest = target
                .strip_prefix("http://")
                .ok_or("this is a proxy: ask for an http:// URL, or CONNECT")?;
            let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            let path = if path.starts_with('/') { path.to_owned() } else { format!("/{path}") };
            let (method, version) = (method.to_owned(), head.version.unwrap_or(1));
            (authority, Some(Plain { method, path, version, headers: onward_headers(head.headers) }))
        };
        let (host, port) = Host::with_port(authority).ok_or("the host name is malformed")?;
        let port = port.unwrap_or(if plain.is_some() { 80 } else { 443 });
        Ok(Some(Self { host, port, plain, early: bytes[length..].to_vec() }))
    }

    pub fn is_tunnel(&self) -> bool {
        self.plain.is_none()
    }

    /// The bytes for the server, or for the host's own proxy. `Host` is set to the name that was checked.
    pub fn onward(&self, upstream: Option<&Upstream>) -> Vec<u8> {
        let Self { host, port, .. } = self;
        let authority =
            if *port == 80 && !self.is_tunnel() { host.to_string() } else { format!("{host}:{port}") };
        let (line, headers) = match (&self.plain, upstream) {
            (None, None) => return self.early.clone(),
            (None, Some(_)) => (format!("CONNECT {authority} HTTP/1.1"), &[][..]),
            (Some(Plain { method, path, version, headers }), _) => {
                let origin = upstream.map_or(String::new(), |_| format!("http://{authority}"));
                (format!("{method} {origin}{path} HTTP/1.{version}"), &headers[..])
            }
        };
        let credentials = upstream.and_then(|upstream| upstream.authorization.as_ref());
        let credentials =
            credentials.map_or(String::new(), |value| format!("Proxy-Authorization: {value}\r\n"));
        [format!("{line}\r\nHost: {authority}\r\n{credentials}").as_bytes(), headers, b"\r\n", &self.early]
            .concat()
    }
}

/// Only a connection's first request is checked, so the server is told to close it after that one.
fn onward_headers(headers: &[httparse::Header<'_>]) -> Vec<u8> {
    let upgrades = headers.iter().any(|header| header.name.eq_ignore_ascii_case("upgrade"));
    let mut onward = Vec::from(if upgrades { "Connection: upgrade\r\n" } else { "Connection: close\r\n" });
    let ours = ["host", "connection", "keep-alive", "proxy-connection", "proxy-authorization"];
    for header in
        headers.iter().filter(|header| !ours.iter().any(|name| header.name.eq_ignore_ascii_case(name)))
    {
        onward.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
    }
    onward
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_plain_request_goes_on_under_the_name_that_was_checked() {
        let text =
            "POST http://OK.test:81?q HTTP/1.1\r\nHost: bad.test\r\nProxy-Connection: x\r\nA: b\r\n\r\nbody";
        let onward = Request::read(text.as_bytes()).unwrap().onward(None);
        let expected = "POST /?q HTTP/1.1\r\nHost: ok.test:81\r\nConnection: close\r\nA: b\r\n\r\nbody";
        assert_eq!(String::from_utf8(onward).unwrap(), expected);
    }

    #[test]
    fn an_endless_head_is_refused() {
        let endless = b"GET http://ok.test/ HTTP/1.1\r\nA: ".chain(std::io::repeat(b'a'));
        assert!(Request::read(endless).unwrap_err().contains("64 KiB"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_accepted_host_is_plain_text(target in r"(http://)?[a-b.@:/\\#%\x00\r\n\[\]0-1]{0,12}", tunnel: bool) {
            let text = format!("{} {target} HTTP/1.1\r\n\r\n", if tunnel { "CONNECT" } else { "GET" });
            if let Ok(request) = Request::read(text.as_bytes()) {
                prop_assert!(request.host.to_string().chars().all(|c| c.is_ascii_alphanumeric() || ".:[]".contains(c)));
            }
        }
    }
}
