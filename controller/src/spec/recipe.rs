//! How napbox's own images are made. Each is tagged with the digest of its recipe, so it is built
//! again only when that changes.

use std::sync::OnceLock;

use super::Runtime;
use crate::ids::digest;

/// The shell functions that every script of an image may call.
pub(crate) const INSTALL_SYSTEM: &str = include_str!("../../images/install-system.sh");

/// A folder of `images`.
pub(crate) struct Recipe {
    pub name: &'static str,
    /// Lines of `KEY=WORDS`.
    settings: &'static str,
    pub script: &'static str,
}

macro_rules! recipe {
    ($name:literal) => {
        Recipe {
            name: $name,
            settings: include_str!(concat!("../../images/", $name, "/recipe")),
            script: include_str!(concat!("../../images/", $name, "/install.sh")),
        }
    };
}

impl Recipe {
    /// The image in which microVMs run.
    pub const TOOLKIT: Self = recipe!("microvm");

    pub fn of(runtime: Runtime) -> Self {
        match runtime {
            Runtime::Python => recipe!("python"),
            Runtime::Node => recipe!("node"),
            Runtime::Bun => recipe!("bun"),
            Runtime::Deno => recipe!("deno"),
            Runtime::Bash => recipe!("bash"),
            Runtime::NodePython => recipe!("node-python"),
            Runtime::Media => recipe!("media"),
            Runtime::Browser => recipe!("browser"),
        }
    }

    pub fn words(&self, key: &str) -> impl Iterator<Item = &'static str> {
        let values = self
            .settings
            .lines()
            .filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='));
        values.flat_map(str::split_whitespace)
    }

    pub fn parent(&self) -> Option<Runtime> {
        self.words("parent").next()?.parse().ok()
    }

    fn digest(&self) -> String {
        let parent = self
            .parent()
            .map(|parent| Self::of(parent).digest())
            .unwrap_or_default();
        digest([&*parent, INSTALL_SYSTEM, self.settings, self.script])
    }

    pub fn reference(&self) -> String {
        format!("napbox/{}:{}", self.name, self.digest())
    }

    /// The tag for people to use.
    pub fn versioned_reference(&self) -> String {
        format!("napbox/{}:{}", self.name, env!("CARGO_PKG_VERSION"))
    }
}

impl Runtime {
    /// Its recipe's reference, which every one-off run asks for.
    pub(crate) fn reference(self) -> &'static str {
        static ALL: [OnceLock<String>; Runtime::ALL.len()] = [const { OnceLock::new() }; _];
        ALL[self as usize].get_or_init(|| Recipe::of(self).reference())
    }
}
