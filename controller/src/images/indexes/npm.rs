//! The host's npm settings.

use std::{collections::BTreeMap, env, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use napbox_proxy::config::Secret;
use serde::Deserialize;
use url::Url;

use super::{Found, Indexes, ask, check_unread, unreadable, variables};
use crate::{backend::engine::host_network::basic_login, error::Result, spec::Manager};

pub const DEFAULT_REGISTRY: &str = "npm config get registry";
const PREFIX: &str = "npm_config_";

/// What `ask-npm.cjs` prints.
#[derive(Default, Deserialize)]
struct Settings {
    /// `registry`, `@SCOPE:registry`, and logins such as `//HOST/PATH/:_authToken`.
    values: BTreeMap<String, String>,
    is_default: bool,
    is_lax: bool,
    certificates: String,
}

pub fn usual_files() -> Vec<PathBuf> {
    let is_file = |name: &str| ["userconfig", "globalconfig"].contains(&&*name.to_lowercase());
    let named = variables(PREFIX)
        .into_iter()
        .filter(|(name, _)| is_file(name))
        .map(|(_, path)| path.into());
    let usual = ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"].map(PathBuf::from);
    named
        .chain(usual)
        .chain(env::home_dir().map(|home| home.join(".npmrc")))
        .collect()
}

pub async fn indexes() -> Result<Found> {
    let settings = match ask("npm", &["exec", "--call", r#"printf %s "$npm_execpath""#]).await? {
        // Not from within that call, whose shell would drop the variables that have a host in their
        // name.
        Some(located) => {
            let script = String::from_utf8_lossy(&located.stdout);
            let answer = ask("node", &["--eval", include_str!("ask-npm.cjs"), &script]).await?;
            answer
                .and_then(|it| serde_json::from_slice(&it.stdout).ok())
                .ok_or_else(|| unreadable(Manager::Npm))?
        }
        None => without_npm()?,
    };
    Ok(Found {
        lacks_default: !settings.values.contains_key("registry"),
        indexes: settings.into_indexes(),
    })
}

fn without_npm() -> Result<Settings> {
    let normal = |key: String| {
        if key.starts_with("//") {
            key
        } else {
            key.to_lowercase()
        }
    };
    let values: BTreeMap<_, _> = variables(PREFIX)
        .into_iter()
        .map(|(key, value)| (normal(key), value))
        .collect();
    if !values.contains_key("registry") {
        check_unread(Manager::Npm, "registry", "npm_config_registry")?;
    }
    Ok(Settings {
        values,
        ..Settings::default()
    })
}

impl Settings {
    fn into_indexes(self) -> Indexes {
        let mut indexes = Indexes {
            certificates: self.certificates.clone(),
            ..Indexes::default()
        };
        for (key, value) in self
            .values
            .iter()
            .filter(|(key, _)| *key == "registry" || key.ends_with(":registry"))
        {
            let Some(url) = indexes.add_mirror(value) else {
                continue;
            };
            for (path, login) in self.logins_at(&url) {
                indexes.add_login(&url, &path, login);
            }
            // Where the host has made no choice, the image's own stands.
            if key != "registry" || !self.is_default {
                indexes
                    .variables
                    .push((format!("{PREFIX}{key}"), url.into()));
            }
        }
        if self.is_lax {
            indexes.unverified.extend("*".parse().ok());
            indexes
                .variables
                .push((format!("{PREFIX}strict_ssl"), "false".into()));
        }
        indexes
    }

    /// The logins for a registry's host, each with the path that it is for.
    fn logins_at(&self, registry: &Url) -> Vec<(String, Secret)> {
        let login = |(key, value): (&String, &String)| {
            let (place, field) = key.rsplit_once(':').filter(|_| key.starts_with("//"))?;
            let url = Url::parse(&format!("{}:{place}", registry.scheme())).ok()?;
            let login = match field {
                "_authToken" => Secret(format!("Bearer {value}")),
                "_auth" => Secret(format!("Basic {value}")),
                "username" => {
                    let password = BASE64_STANDARD
                        .decode(self.values.get(&format!("{place}:_password"))?)
                        .ok()?;
                    basic_login(value.as_bytes(), &password)
                }
                _ => return None,
            };
            (url.origin() == registry.origin()).then(|| (url.path().to_owned(), login))
        };
        self.values.iter().filter_map(login).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_go_to_the_proxy_and_only_for_registries_in_use() {
        let values = [
            ("registry", "https://ada:pw@mirror.test/npm/"),
            ("@team:registry", "https://team.test:8443/"),
            ("//team.test:8443/:username", "ada"),
            ("//team.test:8443/:_password", "cHc="),
            ("//team.test/:_authToken", "other-port"),
            ("//unused.test/:_authToken", "unused"),
        ];
        let values = values.map(|(key, value)| (key.into(), value.into())).into();
        let indexes = Settings {
            values,
            ..Settings::default()
        }
        .into_indexes();
        let sent: Vec<_> = indexes
            .credentials
            .iter()
            .map(|it| format!("{} {}", it.origin.endpoint, it.authorization.0))
            .collect();
        assert_eq!(
            sent,
            [
                "team.test:8443 Basic YWRhOnB3",
                "mirror.test:443 Basic YWRhOnB3"
            ]
        );
        assert!(indexes.variables.contains(&(
            "npm_config_registry".into(),
            "https://mirror.test/npm/".into()
        )));
    }
}
