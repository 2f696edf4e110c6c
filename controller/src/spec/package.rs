//! A package to install. Its text is data: it can be neither an option, a path nor a URL.

use std::{fmt, str::FromStr};

use super::{Source, as_text, keywords, schema};
use crate::error::{Error, Result};

keywords! {
    /// A package manager.
    Manager {
        /// Python's.
        Pip = "pip",
        /// That of Node.js, whose packages also serve Bun and Deno.
        Npm = "npm",
        /// The image's own: apt, apk or dnf.
        System = "system",
    }
}

/// `[pip:|npm:|system:]NAME`, with a version in the manager's own notation if one is wanted.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Package {
    manager: Option<Manager>,
    specifier: String,
}

impl Package {
    /// Its manager, once that is known.
    pub fn manager(&self) -> Option<Manager> {
        self.manager
    }

    /// Its name and version, with no prefix.
    pub fn specifier(&self) -> &str {
        &self.specifier
    }

    /// Its name alone.
    pub fn name(&self) -> &str {
        let version = self.specifier[1..].find(|c: char| "@=<>!~[ ".contains(c));
        &self.specifier[..version.map_or(self.specifier.len(), |index| index + 1)]
    }

    /// The same package, from `manager` unless it names its own.
    pub fn or_from(self, manager: Manager) -> Self {
        Self {
            manager: self.manager.or(Some(manager)),
            ..self
        }
    }

    /// Whether it names one exact version, so that installing it again would give the same.
    pub(crate) fn is_pinned(&self) -> bool {
        let version = &self.specifier[self.name().len()..];
        let is_plain = |version: &str| {
            version
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c))
        };
        let is_whole = |version: &str| {
            version
                .split('.')
                .take(3)
                .filter(|it| it.starts_with(char::is_numeric))
                .count()
                == 3
        };
        match version.strip_prefix('@') {
            Some(npm) => is_plain(npm) && is_whole(npm),
            None => version
                .split_once("==")
                .is_some_and(|(_, pip)| is_plain(pip.trim())),
        }
    }

    /// Whether the two are versions of one package.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let canonical = |package: &Self| match package.manager {
            Some(Manager::Pip) => package.name().to_lowercase().replace(['_', '.'], "-"),
            _ => package.name().to_owned(),
        };
        self.manager == other.manager && canonical(self) == canonical(other)
    }

    /// Whether having this one meets a request for `wanted`.
    pub(super) fn satisfies(&self, wanted: &Self) -> bool {
        self == wanted || (self.is_same_as(wanted) && wanted.name() == wanted.specifier)
    }

    pub(super) fn fits(&self, source: &Source) -> bool {
        source
            .runtime()
            .zip(self.manager)
            .is_none_or(|(runtime, manager)| runtime.has(manager))
    }

    /// Settles its manager for a sandbox made from `source`.
    pub(crate) fn resolve(&self, source: &Source) -> Result<Self> {
        let implied = source
            .runtime()
            .and_then(|runtime| runtime.sole_language())
            .map(|language| language.manager());
        let Some(manager) = self.manager.or(implied) else {
            return Err(
                Error::invalid(format!("{source} has several package managers"))
                    .fix(format!("write pip:{self}, npm:{self} or system:{self}")),
            );
        };
        let package = self.clone().or_from(manager);
        if !package.fits(source) {
            return Err(
                Error::invalid(format!("the runtime {source} cannot use {package}"))
                    .fix("use --runtime node-python, which has both pip and npm"),
            );
        }
        // To apt, a final '-' means "remove".
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "+-.=~:_".contains(c);
        if manager == Manager::System
            && (!self.specifier.chars().all(is_plain) || self.specifier.ends_with('-'))
        {
            return Err(
                Error::invalid(format!("{:?} is not a system package", self.specifier))
                    .fix("write NAME or NAME=VERSION"),
            );
        }
        Ok(package)
    }
}

impl FromStr for Package {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let prefixed = text
            .trim()
            .split_once(':')
            .and_then(|(prefix, rest)| Some((prefix.parse().ok()?, rest)));
        let (manager, specifier) =
            prefixed.map_or((None, text.trim()), |(manager, rest)| (Some(manager), rest));
        let package = Self {
            manager,
            specifier: specifier.into(),
        };
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        let well_formed = || {
            let (name, version) = specifier.split_at(package.name().len());
            let scoped = name.strip_prefix('@').and_then(|rest| rest.split_once('/'));
            // Only Debian's versions hold a colon, after an epoch; elsewhere it would start a URL.
            let is_epoch =
                |(before, _): (&str, &str)| before.trim_start_matches('=').parse::<u32>().is_ok();
            scoped.map_or_else(
                || is_name(name),
                |(scope, name)| is_name(scope) && is_name(name),
            ) && version
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "@=<>!~^*.,+-_[]|: ".contains(c))
                && version.split_once(':').is_none_or(is_epoch)
                && !version.contains("@.")
        };
        if (1..=256).contains(&specifier.len()) && specifier.is_ascii() && well_formed() {
            return Ok(package);
        }
        Err(Error::invalid(format!("{text:?} is not a package")).fix(
            "give one name at a time, with an optional version, \
             like numpy==2.1 or npm:lodash@4; not a path, URL or option",
        ))
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.manager
            .map_or(Ok(()), |manager| write!(f, "{manager}:"))?;
        f.write_str(&self.specifier)
    }
}

as_text!(Package);
schema!(Package => |it| it.examples(["pip:numpy==2.1"]));

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_an_exact_version_is_pinned() {
        let is_pinned = |text: &str| text.parse::<Package>().unwrap().is_pinned();
        for text in ["six==1.16.0", "a[x]==2", "zod@3.22.4", "@s/p@1.0.0-rc.1"] {
            assert!(is_pinned(text), "{text}");
        }
        for text in [
            "six",
            "six>=1",
            "six==1.*",
            "zod@3",
            "zod@^3.22.4",
            "zod@latest",
            "@s/p",
        ] {
            assert!(!is_pinned(text), "{text}");
        }
    }

    #[test]
    fn names_and_versions_pass_and_all_else_is_refused() {
        let good = [
            ("pip:a[x,y]>=1,<2", "a"),
            ("@s/p@^1.2", "@s/p"),
            ("SYSTEM:g++=4:14.2-1", "g++"),
            (" a ", "a"),
        ];
        for (text, name) in good {
            assert_eq!(text.parse::<Package>().unwrap().name(), name);
        }
        let bad = [
            "",
            "-e",
            "--index-url=x",
            "a;b",
            "$(a)",
            "a\nRUN b",
            "./a",
            "a/b",
            "a@git+https://x",
            "a@..",
            "é",
        ];
        for text in bad {
            assert!(text.parse::<Package>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_accepted_package_is_an_option(text in r"(pip:|npm:)?[-a@/=:$ ;é]{0,6}") {
            if let Ok(package) = text.parse::<Package>() {
                prop_assert!(!package.specifier().starts_with(['-', ' ', '/']) && !package.specifier().contains(['$', ';']));
                prop_assert_eq!(package.to_string().parse(), Ok(package));
            }
        }
    }
}
