//! What an instance needs to know of its image.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Package;

/// The variable that lists the npm packages baked into an image. Every image of ours has it, and
/// with it `/sandbox`.
pub(crate) const MODULES: &str = "NAPBOX_MODULES";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Image {
    pub id: String,
    /// The id that it counts as: its own, or that of the image that packages were added to.
    pub base: String,
    pub env: BTreeMap<String, String>,
    pub modules: Vec<String>,
    /// Whether it has `/sandbox` as a symlink to the workspace.
    pub has_alias: bool,
}

impl Image {
    pub fn new(id: String, mut env: BTreeMap<String, String>) -> Self {
        // Podman commits that of a sandbox into its checkpoint.
        env.remove("HOSTNAME");
        env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        // The list is the image's to choose, and its names become paths on the host.
        let listed = env
            .get(MODULES)
            .into_iter()
            .flat_map(|list| list.split(','));
        let packages = listed.filter_map(|name| name.parse::<Package>().ok());
        Self {
            base: id.clone(),
            id,
            modules: packages.map(|package| package.name().into()).collect(),
            has_alias: env.contains_key(MODULES),
            env,
        }
    }

    /// For a package manager, which is not to see the baked npm packages.
    pub fn without_modules(&self) -> Self {
        Self {
            modules: Vec::new(),
            ..self.clone()
        }
    }
}
