//! How this host reaches the outside: its proxy, and its trusted certificates.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use napbox_proxy::{
    config::{Credential, Secret, Upstream},
    rules::{Endpoint, HostRule},
};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::{
    error::{Error, Result},
    settings::variable,
};

/// What an installer and its proxy are told.
#[derive(Debug, Clone, Default)]
pub(crate) struct Indexes {
    /// For the package manager. They hold no login.
    pub variables: Vec<(String, String)>,
    pub mirrors: Vec<Endpoint>,
    pub credentials: Vec<Credential>,
    pub unverified: Vec<HostRule>,
    /// Authorities, in PEM, that the manager trusts besides the host's.
    pub certificates: String,
}

fn either_case(name: &str) -> Option<String> {
    variable(&name.to_lowercase()).or_else(|| variable(name))
}

pub(crate) fn endpoint_of(url: &Url) -> Option<Endpoint> {
    Endpoint::parse(url.host_str()?, url.port_or_known_default()?)
}

pub(crate) fn basic_login(user: &[u8], password: &[u8]) -> Secret {
    Secret(format!(
        "Basic {}",
        BASE64_STANDARD.encode([user, password].join(&b':'))
    ))
}

/// The user and password in a URL, as a header's value.
pub(crate) fn login_of(url: &Url) -> Option<Secret> {
    let user: Vec<u8> = percent_decode_str(url.username()).collect();
    let password: Vec<u8> = percent_decode_str(url.password().unwrap_or_default()).collect();
    (!user.is_empty() || !password.is_empty()).then(|| basic_login(&user, &password))
}

pub(crate) fn upstream_proxy() -> Result<Option<Upstream>> {
    let Some(text) = either_case("HTTPS_PROXY").or_else(|| either_case("HTTP_PROXY")) else {
        return Ok(None);
    };
    let url = Url::parse(&if text.contains("://") {
        text
    } else {
        format!("http://{text}")
    })
    .ok();
    let url = url.filter(|url| url.scheme() == "http");
    let Some((endpoint, url)) = url.and_then(|url| Some((endpoint_of(&url)?, url))) else {
        return Err(
            Error::invalid("the host's HTTPS_PROXY or HTTP_PROXY is not an http:// proxy")
                .fix("write http://HOST:PORT"),
        );
    };
    // By custom, a name here covers its subdomains too.
    let direct = either_case("NO_PROXY").unwrap_or_default();
    let direct = direct
        .split([',', ' '])
        .map(|name| name.trim_start_matches("*.").trim_start_matches('.'));
    Ok(Some(Upstream {
        endpoint,
        authorization: login_of(&url),
        bypass: direct
            .flat_map(|name| [name.parse::<HostRule>(), format!("*.{name}").parse()])
            .flatten()
            .collect(),
    }))
}

/// The certificates that this host trusts, so that a sandbox works behind a proxy that inspects
/// TLS. Those in `more` are added.
pub(crate) fn ca_bundle(more: &str) -> Option<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let usual = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem",
        "/etc/ssl/cert.pem",
    ];
    let named = [
        "SSL_CERT_FILE",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "NODE_EXTRA_CA_CERTS",
    ]
    .into_iter()
    .filter_map(variable);
    let system = usual
        .into_iter()
        .find(|path| fs::exists(path).unwrap_or(false))
        .map(String::from);
    let files = std::collections::BTreeSet::from_iter(named.chain(system));
    let text: String = files
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok())
        .chain([more.into()])
        .collect();
    // Only the certificates: such a file may hold a private key as well.
    let bodies = text
        .split(BEGIN)
        .skip(1)
        .filter_map(|rest| Some(rest.split_once(END)?.0));
    Some(
        bodies
            .map(|body| format!("{BEGIN}{body}{END}\n"))
            .collect::<String>(),
    )
    .filter(|bundle| !bundle.is_empty())
}
