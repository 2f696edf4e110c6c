//! What the proxy is told at its start, and the two folders that it has.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::rules::{Endpoint, HostRule, Rules};

/// The folder that the sandbox's watchdog sees too. It holds `socket`, `lifeline` and [`REFUSED`].
pub const SHARED: &str = "/shared";
/// In [`SHARED`]: what was refused and why, a line each.
pub const REFUSED: &str = "refused";

/// The folder that no sandbox sees.
pub const PRIVATE: &str = "/private";
/// In [`PRIVATE`]: the [`Config`] as JSON. The proxy deletes it once it has read it.
pub const CONFIG: &str = "config.json";
/// In [`PRIVATE`]: the certificate that the sandbox has to trust, if the proxy opens TLS for any
/// host.
pub const AUTHORITY: &str = "authority.pem";

/// All that the proxy knows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Config {
    /// What may be reached.
    pub rules: Rules,
    /// The host's own proxy.
    pub upstream: Option<Upstream>,
    /// What is added to requests on their way out.
    pub credentials: Vec<Credential>,
    /// The authorities, in PEM, by which a host that gets a credential is verified.
    pub trusted: String,
    /// Hosts whose certificate the operator has chosen not to verify.
    pub unverified: Vec<HostRule>,
}

/// A proxy through which ours reaches the outside.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Upstream {
    /// Where it listens.
    pub endpoint: Endpoint,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<Secret>,
    /// Hosts that are reached without it.
    pub bypass: Vec<HostRule>,
}

/// A scheme, a host and a port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Whether the scheme is `https`.
    pub tls: bool,
    /// The host and the port.
    pub endpoint: Endpoint,
}

/// A login that the sandbox gets the use of, and never the value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// The only origin that it is sent to.
    pub origin: Origin,
    /// Where an origin has several, a request gets the one with the longest prefix of its path, or
    /// else the first.
    pub path: String,
    /// The value of `Authorization`.
    pub authorization: Secret,
    /// Whether it is kept from all requests but GET and HEAD.
    pub read_only: bool,
}

impl Config {
    /// Whether requests to `origin` have to be seen in the clear.
    pub fn has_credential(&self, origin: &Origin) -> bool {
        self.credentials
            .iter()
            .any(|credential| credential.origin == *origin)
    }

    /// The credential for one request.
    pub fn credential(&self, origin: &Origin, method: &str, path: &str) -> Option<&Credential> {
        let is_read = matches!(method, "GET" | "HEAD");
        let mut usable = self
            .credentials
            .iter()
            .filter(|it| it.origin == *origin && (is_read || !it.read_only));
        let closest = usable
            .clone()
            .filter(|it| path.starts_with(&it.path))
            .max_by_key(|it| it.path.len());
        closest.or_else(|| usable.next())
    }
}

/// Text that no log shows.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(tls: bool, authority: &str) -> Origin {
        Origin {
            tls,
            endpoint: Endpoint::parse(authority, 443).unwrap(),
        }
    }

    #[test]
    fn a_credential_goes_only_to_its_origin_and_only_with_reads() {
        let credential = |path: &str| Credential {
            origin: origin(true, "index.test"),
            path: path.into(),
            authorization: Secret(path.into()),
            read_only: true,
        };
        let config = Config {
            credentials: vec![credential("/a/"), credential("/a/b/")],
            ..Config::default()
        };
        let chosen = |origin, method, path| {
            config
                .credential(&origin, method, path)
                .map(|it| it.path.clone())
        };
        assert_eq!(
            chosen(origin(true, "INDEX.test."), "GET", "/a/b/c").unwrap(),
            "/a/b/"
        );
        assert_eq!(
            chosen(origin(true, "index.test"), "HEAD", "/files/c").unwrap(),
            "/a/"
        );
        assert_eq!(chosen(origin(true, "index.test"), "PUT", "/a/c"), None);
        for other in [
            origin(false, "index.test"),
            origin(true, "index.test:444"),
            origin(true, "a.index.test"),
        ] {
            assert_eq!(chosen(other, "GET", "/a/c"), None);
        }
    }
}
