//! How this host reaches the outside: its proxy, its trusted certificates and its package indexes.

use std::{env, fs, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use napbox_watchdog::rules::{HostRule, Upstream};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::{
    error::{Error, Result},
    settings::variable,
    spec::Manager,
};

fn either_case(name: &str) -> Option<String> {
    variable(&name.to_lowercase()).or_else(|| variable(name))
}

pub(super) fn upstream_proxy() -> Result<Option<Upstream>> {
    let Some(text) = either_case("HTTPS_PROXY").or_else(|| either_case("HTTP_PROXY")) else {
        return Ok(None);
    };
    let url = Url::parse(&if text.contains("://") { text } else { format!("http://{text}") }).ok();
    let Some(url) = url.filter(|url| url.scheme() == "http") else {
        return Err(Error::invalid("the host's HTTPS_PROXY or HTTP_PROXY is not an http:// proxy")
            .fix("write http://HOST:PORT"));
    };
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let login: Vec<u8> = percent_decode_str(&login).collect();
    // By custom, a name here covers its subdomains too.
    let direct = either_case("NO_PROXY").unwrap_or_default();
    let direct = direct.split([',', ' ']).map(|name| name.trim_start_matches("*.").trim_start_matches('.'));
    Ok(Some(Upstream {
        address: format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(80)),
        authorization: (!url.username().is_empty())
            .then(|| format!("Basic {}", BASE64_STANDARD.encode(login))),
        bypass: direct
            .flat_map(|name| [name.parse::<HostRule>(), format!("*.{name}").parse()])
            .flatten()
            .collect(),
    }))
}

/// The certificates that this host trusts, so that a sandbox works behind a proxy that inspects TLS.
pub(super) fn ca_bundle() -> Option<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let usual = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem",
        "/etc/ssl/cert.pem",
    ];
    let named = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"]
        .into_iter()
        .filter_map(variable);
    let system = usual.into_iter().find(|path| fs::exists(path).unwrap_or(false)).map(String::from);
    let files = std::collections::BTreeSet::from_iter(named.chain(system));
    let text: String = files.iter().filter_map(|path| fs::read_to_string(path).ok()).collect();
    // Only the certificates: such a file may hold a private key as well.
    let bodies = text.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    Some(bodies.map(|body| format!("{BEGIN}{body}{END}\n")).collect::<String>())
        .filter(|bundle| !bundle.is_empty())
}

/// The variables that point a package manager at this host's indexes.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Indexes {
    pub variables: Vec<(String, String)>,
    /// Logins to those indexes, and to no other registry.
    pub secrets: Vec<(String, String)>,
}

/// `key = value` lines, with indented lines continuing the value, as pip and npm write their settings.
fn settings_in(text: &str) -> Vec<(String, String)> {
    let mut pairs = Vec::<(String, String)>::new();
    for line in text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(|line| !line.trim_start().starts_with(['#', ';', '[']))
    {
        match (line.split_once('=').filter(|(key, _)| !key.contains("://")), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key.trim().into(), value.trim().trim_matches('"').into())),
            (None, Some((_, value))) => *value = format!("{value} {}", line.trim()).trim().into(),
            (None, None) => {}
        }
    }
    pairs
}

impl Indexes {
    pub fn of_host(manager: Manager) -> Self {
        let home = env::home_dir().unwrap_or_default();
        let config = variable("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        let (prefix, files) = match manager {
            Manager::System => return Self::default(),
            Manager::Pip => {
                let usual = ["/etc/pip.conf".into(), home.join(".pip/pip.conf"), config.join("pip/pip.conf")];
                ("PIP_", usual.into_iter().chain(variable("PIP_CONFIG_FILE").map(PathBuf::from)).collect())
            }
            Manager::Npm => (
                "NPM_CONFIG_",
                vec![either_case("NPM_CONFIG_USERCONFIG").map_or(home.join(".npmrc"), PathBuf::from)],
            ),
        };
        let from_files =
            files.iter().filter_map(|file| fs::read_to_string(file).ok()).flat_map(|text| settings_in(&text));
        let from_env = env::vars_os().filter_map(|(name, value)| {
            let (name, value) = (name.into_string().ok()?, value.into_string().ok()?);
            Some((name.to_uppercase().strip_prefix(prefix)?.to_lowercase(), value))
        });
        Self::pick(manager, from_files.chain(from_env).collect())
    }

    /// Later settings win, as they do when they become variables.
    fn pick(manager: Manager, settings: Vec<(String, String)>) -> Self {
        let mut indexes = Self::default();
        let is_registry = |key: &str| key.eq_ignore_ascii_case("registry") || key.ends_with(":registry");
        for (key, value) in &settings {
            let pip_key = key.to_uppercase().replace('-', "_");
            let name = match manager {
                Manager::Pip if ["INDEX_URL", "EXTRA_INDEX_URL", "TRUSTED_HOST"].contains(&&*pip_key) => {
                    format!("PIP_{pip_key}")
                }
                Manager::Npm if is_registry(key) => format!("npm_config_{}", key.to_lowercase()),
                _ => continue,
            };
            indexes.variables.push((name, value.clone()));
        }
        let registries: Vec<Url> =
            urls_in(&indexes.variables.iter().map(|(_, url)| format!("{url} ")).collect::<String>());
        for (key, value) in settings.into_iter().filter(|(key, _)| key.starts_with("//")) {
            let scope =
                Url::parse(&format!("https:{}", key.rsplit_once(':').map_or("", |(scope, _)| scope))).ok();
            if scope.is_some_and(|scope| registries.iter().any(|registry| registry.host() == scope.host())) {
                let named =
                    value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')).and_then(variable);
                indexes.secrets.push((format!("npm_config_{key}"), named.unwrap_or(value)));
            }
        }
        indexes
    }
}

/// Every HTTP or HTTPS URL in `text`.
pub(super) fn urls_in(text: &str) -> Vec<Url> {
    let words = text.split(|c: char| c.is_whitespace() || "'\"".contains(c));
    words.filter_map(|word| Url::parse(&word[word.find("http")?..]).ok()).filter(Url::has_host).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_configured_registrys_login_is_passed_on() {
        let npmrc = "\u{feff}registry=https://mirror.test/npm/\r\n//mirror.test/npm/:_authToken=a\r\n//other.test/:_authToken=b\r\n";
        let indexes = Indexes::pick(Manager::Npm, settings_in(npmrc));
        assert_eq!(indexes.variables, [("npm_config_registry".into(), "https://mirror.test/npm/".into())]);
        assert_eq!(indexes.secrets, [("npm_config_//mirror.test/npm/:_authToken".into(), "a".into())]);
    }

    #[test]
    fn pips_settings_may_span_lines() {
        let conf = "[global]\n# note\nExtra-Index-URL =\n  https://a.test/simple\n  https://b.test/?x=1\n\ntimeout = 5\n";
        let expected = ("PIP_EXTRA_INDEX_URL".into(), "https://a.test/simple https://b.test/?x=1".into());
        assert_eq!(Indexes::pick(Manager::Pip, settings_in(conf)).variables, [expected]);
    }
}
