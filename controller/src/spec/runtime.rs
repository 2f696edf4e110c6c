//! The runtimes, and the languages and package managers that each has.

use std::path::Path;

use super::{Manager, keywords};

keywords! {
    /// One of napbox's own images.
    Runtime {
        /// Python 3 with pip.
        Python = "python",
        /// Node.js with npm.
        Node = "node",
        /// Bun.
        Bun = "bun",
        /// Deno.
        Deno = "deno",
        /// Bash, coreutils and apt.
        Bash = "bash",
        /// Node.js and Python, with git and curl.
        NodePython = "node-python",
        /// `node-python` with ffmpeg and libvips.
        Media = "media",
        /// `node-python` with headless Chromium, Playwright and axe.
        Browser = "browser",
    }
}

keywords! {
    /// A language that napbox can run source code in.
    Language {
        /// Python 3.
        Python = "python",
        /// JavaScript, under Node.js.
        Node = "node",
        /// TypeScript or JavaScript, under Bun.
        Bun = "bun",
        /// TypeScript or JavaScript, under Deno.
        Deno = "deno",
        /// Bash.
        Bash = "bash",
    }
}

impl Runtime {
    /// Its languages. Code is in the first unless it says otherwise.
    pub fn languages(self) -> &'static [Language] {
        use Language::{Bash, Bun, Deno, Node, Python};
        match self {
            Self::Python => &[Python, Bash],
            Self::Node => &[Node, Bash],
            Self::Bun => &[Bun, Bash],
            Self::Deno => &[Deno, Bash],
            Self::Bash => &[Bash],
            Self::NodePython | Self::Media => &[Python, Node, Bash],
            Self::Browser => &[Node, Python, Bash],
        }
    }

    pub(crate) fn has(self, manager: Manager) -> bool {
        self.languages()
            .iter()
            .any(|language| language.manager() == manager)
    }

    /// The language that it exists for, if there is just one.
    pub(crate) fn sole_language(self) -> Option<Language> {
        self.languages()
            .first()
            .copied()
            .filter(|language| language.runtime() == self)
    }
}

impl Language {
    /// The smallest runtime that has it.
    pub fn runtime(self) -> Runtime {
        match self {
            Self::Python => Runtime::Python,
            Self::Node => Runtime::Node,
            Self::Bun => Runtime::Bun,
            Self::Deno => Runtime::Deno,
            Self::Bash => Runtime::Bash,
        }
    }

    /// The language of a file, by its extension in any letter case.
    pub fn of_file(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "py" => Some(Self::Python),
            "js" | "mjs" | "cjs" => Some(Self::Node),
            "ts" => Some(Self::Bun),
            "mts" => Some(Self::Deno),
            "sh" => Some(Self::Bash),
            _ => None,
        }
    }

    /// Where its packages come from.
    pub fn manager(self) -> Manager {
        match self {
            Self::Python => Manager::Pip,
            Self::Node | Self::Bun | Self::Deno => Manager::Npm,
            Self::Bash => Manager::System,
        }
    }
}
