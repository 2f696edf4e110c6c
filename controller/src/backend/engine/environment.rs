//! The variables that commands see.

use std::collections::BTreeMap;

use napbox_protocol::control::PROXY_PORT;

use super::{
    container::{Container, Role},
    kit::{BAKED, CA_BUNDLE, HOOKS, KIT},
};
use crate::spec::{HOME, Language, Manager, Network, Source};

/// Runtimes size their pools by the host's cores unless one of these tells them the sandbox's
/// share.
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

/// Variables that are laid over an image's.
struct Environment(BTreeMap<String, String>);

impl Environment {
    fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), value.into());
    }

    fn set_unless_inherited(&mut self, name: &str, value: &str) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }

    fn prepend(&mut self, name: &str, ours: &str, separator: char) {
        match self.0.get(name).filter(|theirs| !theirs.is_empty()) {
            Some(theirs) => self.set(name, &format!("{ours}{separator}{theirs}")),
            None => self.set(name, ours),
        }
    }
}

impl Container {
    pub fn environment(&self) -> BTreeMap<String, String> {
        // An imported image has lost its own variables, and a microVM never gets them from the
        // engine.
        let mut env = Environment(self.instance.image.env.clone());
        env.set(
            "HOME",
            if self.role == Role::Builder {
                "/root"
            } else {
                HOME
            },
        );
        env.set(
            "USER",
            if self.instance.owner.uid == 0 {
                "root"
            } else {
                "sandbox"
            },
        );
        env.set("HOSTNAME", &self.hostname());
        env.set_unless_inherited("LANG", "C.UTF-8");
        env.set("PYTHONUNBUFFERED", "1");
        let threads = self.spec.cpus.millis().div_ceil(1000).to_string();
        for name in THREAD_COUNTS {
            env.set_unless_inherited(name, &threads);
        }
        self.add_packages(&mut env);
        self.add_network(&mut env);

        let Environment(mut all) = env;
        all.extend(self.spec.env.clone());
        // A login shell resets PATH, and gets it back from here.
        if let Some(path) = all.get("PATH").cloned() {
            all.insert("NAPBOX_PATH".into(), path);
        }
        all
    }

    fn add_packages(&self, env: &mut Environment) {
        let programs = [
            format!("{KIT}/bin"),
            format!("{HOME}/.local/bin"),
            format!("{KIT}/packages/python/bin"),
            format!("{KIT}/packages/node_modules/.bin"),
            format!("{BAKED}/python/bin"),
            format!("{BAKED}/node_modules/.bin"),
        ];
        env.prepend("PATH", &programs.join(":"), ':');
        env.prepend("NODE_PATH", &format!("{HOME}/.local/lib/node_modules"), ':');
        env.set("PIP_BREAK_SYSTEM_PACKAGES", "1");
        env.set("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        env.set("NPM_CONFIG_PREFIX", &format!("{HOME}/.local"));
        env.set("NPM_CONFIG_UPDATE_NOTIFIER", "false");
        // A runtime's Python finds the packages by a .pth file, which no venv reads. Another's
        // needs a hook.
        if matches!(self.spec.source, Source::Image(_))
            && !self.spec.packages_of(Manager::Pip).is_empty()
        {
            env.prepend("PYTHONPATH", &format!("{HOOKS}/site"), ':');
        }
        if self.has_node_packages() {
            env.prepend(
                "NODE_OPTIONS",
                &format!("--require={HOOKS}/prefer-global.cjs"),
                ' ',
            );
        }
    }

    fn add_network(&self, env: &mut Environment) {
        let bundle = self
            .kit()
            .join(CA_BUNDLE)
            .exists()
            .then(|| format!("{KIT}/{CA_BUNDLE}"));
        if let Some(bundle) = &bundle {
            for name in CA_VARIABLES {
                env.set_unless_inherited(name, bundle);
            }
        }
        if self.spec.network == Network::Filtered {
            for name in ["http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY"] {
                env.set(name, &format!("http://127.0.0.1:{PROXY_PORT}"));
            }
            for name in ["no_proxy", "NO_PROXY"] {
                env.set(name, "localhost,127.0.0.1,::1");
            }
            env.set("NODE_USE_ENV_PROXY", "1");
        }

        // A package manager of napbox's own needs the rest, whatever the image sets.
        let Some(indexes) = &self.indexes else { return };
        if let Some(bundle) = &bundle {
            for name in CA_VARIABLES.into_iter().chain(["npm_config_cafile"]) {
                env.set(name, bundle);
            }
        }
        // An index on the host's loopback is behind the proxy too.
        for name in ["no_proxy", "NO_PROXY", "npm_config_noproxy"] {
            env.set(name, "");
        }
        env.0.extend(indexes.variables.clone());
    }

    /// Whether `npm install -g` could bring another version of a package that is in
    /// `/node_modules`.
    fn has_node_packages(&self) -> bool {
        let has_node = self
            .spec
            .source
            .runtime()
            .is_none_or(|it| it.languages().contains(&Language::Node));
        let has_packages = !self.spec.packages_of(Manager::Npm).is_empty()
            || !self.instance.image.modules.is_empty();
        self.role == Role::Named && has_node && has_packages
    }
}
