//! The variables that commands see.

use std::collections::BTreeMap;

use napbox_protocol::control::PROXY_PORT;

use super::{
    container::{Container, Role},
    kit::{BAKED, CA_BUNDLE, HOOKS, KIT},
};
use crate::spec::{HOME, Language, Manager, Network, Source};

/// Runtimes size their pools by the host's cores unless one of these tells them the sandbox's share.
const THREAD_COUNTS: [&str; 9] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VIPS_CONCURRENCY",
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "CARGO_BUILD_JOBS",
];
const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "DENO_CERT",
];

impl Container {
    pub fn environment(&self) -> BTreeMap<String, String> {
        let inherited = &self.instance.image.env;
        let extend = |name: &str, paths: String| match inherited.get(name) {
            Some(theirs) => (name.to_owned(), format!("{paths}:{theirs}")),
            None => (name.to_owned(), paths),
        };
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        let user = if self.instance.owner.uid == 0 { "root" } else { "sandbox" };
        let packages = format!("{KIT}/packages");
        let mut env = BTreeMap::from([
            extend(
                "PATH",
                format!(
                    "{KIT}/bin:{HOME}/.local/bin:{packages}/python/bin:{packages}/node_modules/.bin:{BAKED}/python/bin:{BAKED}/node_modules/.bin"
                ),
            ),
            extend("NODE_PATH", format!("{HOME}/.local/lib/node_modules")),
            pair("HOME", if self.role == Role::Builder { "/root" } else { HOME }),
            pair("USER", user),
            pair("HOSTNAME", &self.hostname()),
            pair("LANG", inherited.get("LANG").map_or("C.UTF-8", String::as_str)),
            pair("PYTHONUNBUFFERED", "1"),
            pair("PIP_BREAK_SYSTEM_PACKAGES", "1"),
            pair("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            pair("NPM_CONFIG_PREFIX", &format!("{HOME}/.local")),
            pair("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
        ]);
        // A runtime's Python finds the packages by a .pth file, which no venv reads. Another's needs a hook.
        if matches!(self.spec.source, Source::Image(_)) && !self.spec.packages_of(Manager::Pip).is_empty() {
            env.extend([extend("PYTHONPATH", format!("{HOOKS}/site"))]);
        }
        if self.has_node_packages() {
            let theirs = inherited.get("NODE_OPTIONS").map_or("", String::as_str);
            env.extend([pair(
                "NODE_OPTIONS",
                format!("--require={HOOKS}/prefer-global.cjs {theirs}").trim_end(),
            )]);
        }
        let threads = self.spec.cpus.millis().div_ceil(1000).to_string();
        env.extend(
            THREAD_COUNTS
                .iter()
                .filter(|name| !inherited.contains_key(**name))
                .map(|name| pair(name, &threads)),
        );
        if self.kit().join(CA_BUNDLE).exists() {
            let unset = CA_VARIABLES.iter().filter(|name| !inherited.contains_key(**name));
            env.extend(unset.map(|name| pair(name, &format!("{KIT}/{CA_BUNDLE}"))));
        }
        if self.spec.network == Network::Filtered {
            let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
            for (name, value) in
                [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
            {
                env.extend([pair(name, value), pair(&name.to_uppercase(), value)]);
            }
            env.extend([pair("NODE_USE_ENV_PROXY", "1")]);
        }
        // An imported image has lost its own variables, and a microVM never gets them from the engine.
        let mut all = inherited.clone();
        all.extend(env);
        all.extend(self.installer_environment());
        all.extend(self.spec.env.clone());
        // A login shell resets PATH, and gets it back from here.
        all.extend(all.get("PATH").map(|path| pair("NAPBOX_PATH", path)));
        all
    }

    /// The variables that a package manager of napbox's own needs, whatever the image sets.
    fn installer_environment(&self) -> Vec<(String, String)> {
        let Some(indexes) = &self.indexes else { return Vec::new() };
        let bundle = format!("{KIT}/{CA_BUNDLE}");
        let trust = CA_VARIABLES.into_iter().chain(["npm_config_cafile"]).map(|name| (name, &*bundle));
        // An index on the host's loopback is behind the proxy too.
        let no_bypass = ["no_proxy", "NO_PROXY", "npm_config_noproxy"].map(|name| (name, ""));
        let has_bundle = self.kit().join(CA_BUNDLE).exists();
        let ours =
            trust.filter(|_| has_bundle).chain(no_bypass).map(|(name, value)| (name.into(), value.into()));
        ours.chain(indexes.variables.clone()).collect()
    }

    /// Whether `npm install -g` could bring another version of a package that is in `/node_modules`.
    fn has_node_packages(&self) -> bool {
        let has_node = self.spec.source.runtime().is_none_or(|it| it.languages().contains(&Language::Node));
        let has_packages =
            !self.spec.packages_of(Manager::Npm).is_empty() || !self.instance.image.modules.is_empty();
        self.role == Role::Named && has_node && has_packages
    }
}
