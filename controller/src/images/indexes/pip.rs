//! The host's pip settings.

use std::{env, fs, path::PathBuf};

use serde::Deserialize;

use super::{Found, Indexes, ask, check_unread, unreadable};
use crate::{error::Result, settings::variable, spec::Manager};

pub const DEFAULT_INDEX: &str =
    "python3 -c 'from pip._internal.models.index import PyPI; print(PyPI.simple_url)'";
const NO_PIP: i32 = 3;

/// What `ask_pip.py` prints.
#[derive(Default, Deserialize)]
struct Settings {
    default: Option<String>,
    index: Option<String>,
    extra: Vec<String>,
    links: Vec<String>,
    trusted: Vec<String>,
    no_index: bool,
    cert: Option<PathBuf>,
}

pub fn usual_files() -> Vec<PathBuf> {
    let home = env::home_dir().unwrap_or_default();
    let global = variable("XDG_CONFIG_DIRS").unwrap_or("/etc/xdg".into());
    let folders = env::split_paths(&global).chain([
        "/Library/Application Support".into(),
        home.join("Library/Application Support"),
        variable("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from),
    ]);
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(variable)
        .map(PathBuf::from);
    let mut files: Vec<PathBuf> = folders.map(|folder| folder.join("pip/pip.conf")).collect();
    files.extend(
        prefixes
            .chain(["/etc".into(), home.join(".pip")])
            .map(|folder| folder.join("pip.conf")),
    );
    files.extend(variable("PIP_CONFIG_FILE").map(PathBuf::from));
    files
}

pub async fn indexes() -> Result<Found> {
    let answer = ask("python3", &["-c", include_str!("ask_pip.py")]).await?;
    let settings = match answer.filter(|answer| answer.status.code() != Some(NO_PIP)) {
        Some(answer) => {
            serde_json::from_slice(&answer.stdout).map_err(|_| unreadable(Manager::Pip))?
        }
        None => without_pip()?,
    };
    Ok(Found {
        lacks_default: settings.index.is_none(),
        indexes: settings.into_indexes(),
    })
}

fn without_pip() -> Result<Settings> {
    let index = variable("PIP_INDEX_URL");
    if index.is_none() {
        check_unread(Manager::Pip, "index", "PIP_INDEX_URL")?;
    }
    let words = |name| {
        variable(name)
            .unwrap_or_default()
            .split_whitespace()
            .map(String::from)
            .collect()
    };
    Ok(Settings {
        index,
        extra: words("PIP_EXTRA_INDEX_URL"),
        trusted: words("PIP_TRUSTED_HOST"),
        ..Settings::default()
    })
}

impl Settings {
    fn into_indexes(self) -> Indexes {
        let mut indexes = Indexes::default();
        let mut add = |urls: &[String]| -> Vec<String> {
            urls.iter()
                .filter_map(|url| indexes.add_mirror(url))
                .map(String::from)
                .collect()
        };
        let index = add(self.index.as_slice());
        // An index that is a folder of the host's is out of reach, and the public one is no
        // stand-in for it.
        let has_no_index = self.no_index || (self.index.is_some() && index.is_empty());
        let lists = [
            // Where the host has made no choice, the image's own stands.
            (
                "PIP_INDEX_URL",
                if self.index == self.default {
                    Vec::new()
                } else {
                    index
                },
            ),
            ("PIP_EXTRA_INDEX_URL", add(&self.extra)),
            ("PIP_FIND_LINKS", add(&self.links)),
            ("PIP_TRUSTED_HOST", self.trusted.clone()),
            (
                "PIP_NO_INDEX",
                has_no_index.then(|| "1".into()).into_iter().collect(),
            ),
        ];
        let given = lists.into_iter().filter(|(_, words)| !words.is_empty());
        indexes.variables = given
            .map(|(name, words)| (name.into(), words.join(" ")))
            .collect();
        indexes.unverified = self
            .trusted
            .iter()
            .filter_map(|host| host.parse().ok())
            .collect();
        indexes.certificates = self
            .cert
            .and_then(|file| fs::read_to_string(file).ok())
            .unwrap_or_default();
        indexes
    }
}
