//! The small things that users type: names, keywords, pairs and mounts.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use super::{HOME, WORKSPACE, WORKSPACE_ALIAS};
use crate::error::{Error, Result};

/// Gives types the same form in JSON as on the command line.
macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
pub(crate) use as_text;

/// Describes a type that is text in JSON, for the OpenAPI document.
macro_rules! schema {
    ($type:ty => |$it:ident| $build:expr) => {
        #[cfg(feature = "cli")]
        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                let $it = utoipa::openapi::ObjectBuilder::new()
                    .schema_type(utoipa::openapi::Type::String);
                $build.into()
            }
        }

        #[cfg(feature = "cli")]
        impl utoipa::ToSchema for $type {}
    };
}
pub(crate) use schema;

/// An enum of words, read in either letter case. An unknown word's error lists the known ones.
macro_rules! keywords {
    ($(#[$doc:meta])* $type:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(strum::Display, strum::EnumString,  strum::VariantArray)]
        #[strum(ascii_case_insensitive, parse_err_ty = $crate::Error, parse_err_fn = Self::unknown)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_doc])* #[strum(serialize = $word)] $variant,)*
        }

        #[allow(dead_code, reason = "not every private type needs both")]
        impl $type {
            /// Every value.
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            /// The word for it.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            fn unknown(text: &str) -> $crate::Error {
                $crate::Error::invalid(format!("unknown {} {text:?}", stringify!($type).to_lowercase()))
                    .fix(format!("use one of {}", [$($word),*].join(", ")))
            }
        }

        $crate::spec::as_text!($type);
        $crate::spec::schema!($type => |it| it.enum_values(Some([$($word),*])));
    };
}
pub(crate) use keywords;

keywords! {
    /// What a sandbox can reach.
    Network {
        /// Only its own loopback.
        None = "none",
        /// The allowed hosts, through an HTTP and HTTPS proxy.
        Filtered = "filtered",
        /// All that the engine's default network can.
        Open = "open",
    }
}

keywords! {
    /// Who commands run as.
    User {
        /// An unprivileged user whose files the caller owns.
        Sandbox = "sandbox",
        /// Uid 0, with no capability.
        Root = "root",
    }
}

keywords! {
    /// What stands between a sandbox and the host, from weakest to strongest.
    Isolation {
        /// Namespaces and cgroups, on the host's kernel.
        Container = "container",
        /// gVisor's kernel in user space.
        Gvisor = "gvisor",
        /// A kernel of its own, in a virtual machine.
        Microvm = "microvm",
    }
}

const MAX_NAME: usize = 64;

/// Names go into paths and container names, so they are plain.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain
        && name.starts_with(char::is_alphanumeric)
        && name.len() <= MAX_NAME
        && !name.contains("..")
    {
        return Ok(());
    }
    let shown: String = name.chars().take(2 * MAX_NAME).collect();
    Err(
        Error::invalid(format!("{shown:?} is not a valid name")).fix(format!(
            "use up to {MAX_NAME} letters, digits, '-', '_' or single '.', \
         starting with a letter or digit"
        )),
    )
}

/// Linux's limit on one argument or variable.
const MAX_VARIABLE: usize = (128 << 10) - 2;

pub(crate) fn check_variable(name: &str, value: &str) -> Result<()> {
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        return Err(Error::invalid(format!("{name:?} cannot be a variable"))
            .fix("give a name with no '=', and no NUL"));
    }
    if name.len() + value.len() > MAX_VARIABLE {
        return Err(
            Error::invalid(format!("the variable {name} is over 128 KiB")).fix("pass it in a file"),
        );
    }
    Ok(())
}

/// `KEY=VALUE`, as typed for a variable or a label.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Pair(pub String, pub String);

impl FromStr for Pair {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = text
            .split_once('=')
            .filter(|(key, _)| !key.is_empty())
            .ok_or_else(|| {
                Error::invalid(format!("{text:?} is not KEY=VALUE"))
                    .fix("give a name, then '=', then the value")
            })?;
        Ok(Self(key.into(), value.into()))
    }
}

/// A file or folder of the host's, seen inside a sandbox: `SRC:DST`, or `SRC:DST:rw`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mount {
    /// The path on the host.
    pub source: PathBuf,
    /// The absolute path inside.
    pub target: PathBuf,
    /// Whether commands may change it.
    pub writable: bool,
}

impl Mount {
    pub(super) fn check(&self) -> Result<()> {
        let target = &self.target;
        if !target.is_absolute() || target.components().any(|part| part == Component::ParentDir) {
            return Err(
                Error::invalid(format!("cannot mount at {}", target.display()))
                    .fix("give an absolute path with no '..', like ./data:/data"),
            );
        }
        let hides_ours = [WORKSPACE, WORKSPACE_ALIAS, HOME]
            .iter()
            .any(|ours| Path::new(ours).starts_with(target));
        if hides_ours
            || ["/.napbox", "/proc"]
                .iter()
                .any(|ours| target.starts_with(ours))
        {
            return Err(Error::invalid(format!(
                "a mount at {} would hide what napbox needs",
                target.display()
            ))
            .fix("choose another path, or give your own workspace with --workspace DIR"));
        }
        Ok(())
    }
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (paths, writable) = match text.rsplit_once(':') {
            Some((paths, mode)) if ["rw", "ro"].contains(&&*mode.to_lowercase()) => {
                (paths, mode.to_lowercase() == "rw")
            }
            _ => (text, false),
        };
        let (source, target) = paths
            .rsplit_once(':')
            .filter(|(source, _)| !source.is_empty())
            .ok_or_else(|| {
                Error::invalid(format!("{text:?} is not a mount"))
                    .fix("write SRC:DST, or SRC:DST:rw to allow writing")
            })?;
        let mount = Self {
            source: source.into(),
            target: Path::new(target).components().collect(),
            writable,
        };
        mount.check()?;
        Ok(mount)
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}:{}{}",
            self.source.display(),
            self.target.display(),
            if self.writable { ":rw" } else { "" }
        )
    }
}

as_text!(Mount);
schema!(Mount => |it| it.examples(["/srv/data:/data"]));
