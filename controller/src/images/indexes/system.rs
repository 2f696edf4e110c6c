//! The mirrors of the host's own system packages.

use std::{fs, path::Path};

use super::{Indexes, ask};
use crate::backend::engine::state::names_in;

pub(crate) struct Repository {
    pub release: String,
    pub url: String,
}

/// Those that apt is set up with, if this host has it.
pub(crate) async fn apt_repositories() -> Vec<Repository> {
    let query = [
        "indextargets",
        "--no-release-info",
        "--format",
        "$(RELEASE) $(REPO_URI)",
    ];
    let Ok(Some(answer)) = ask("apt-get", &query).await else {
        return Vec::new();
    };
    let repository = |line: &str| {
        line.split_once(' ').map(|(release, url)| Repository {
            release: release.into(),
            url: url.into(),
        })
    };
    String::from_utf8_lossy(&answer.stdout)
        .lines()
        .filter_map(repository)
        .collect()
}

pub async fn indexes(debian_mirror: Option<&str>) -> Indexes {
    let mut urls: Vec<String> = apt_repositories()
        .await
        .into_iter()
        .map(|repository| repository.url)
        .collect();
    urls.extend(debian_mirror.map(String::from));
    let dnf = Path::new("/etc/yum.repos.d");
    for file in names_in(dnf)
        .iter()
        .map(|name| dnf.join(name))
        .chain(["/etc/apk/repositories".into()])
    {
        let text = fs::read_to_string(file).unwrap_or_default();
        let words = text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .flat_map(str::split_whitespace);
        urls.extend(words.filter_map(|word| Some(word[word.find("http")?..].to_owned())));
    }
    urls.sort();
    urls.dedup();
    let mut indexes = Indexes::default();
    for url in urls {
        indexes.add_mirror(&url);
    }
    indexes
}
