//! What each part of a spec is. A field that has no row here does not compile.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    path::PathBuf,
};

#[cfg(feature = "cli")]
use super::bounds::{self, Request};
use super::{Cpus, Isolation, Manager, Network, Package, Size, Source, Span, Spec, Timeout, User};
#[cfg(feature = "cli")]
use crate::error::Result;

/// What a difference takes, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Keep,
    Adjust,
    Rebuild,
}

/// One field in which two specs differ.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Difference {
    pub flag: &'static str,
    pub step: Step,
    /// In plain words.
    pub reason: String,
}

macro_rules! table {
    ($($field:ident, $word:literal, $flag:literal: $kind:ident, $step:ident, $bound:ident;)*) => {
        /// `want`, with at least the capacities of `have`.
        pub(crate) fn merge(have: &Spec, want: &Spec) -> Spec {
            let mut spec = Spec { $($field: $kind::merge(&have.$field, &want.$field),)* };
            spec.packages.retain(|package| package.fits(&want.source));
            spec
        }

        /// What a `create` that names nothing means for a sandbox that exists.
        pub(crate) fn left_out(defaults: &Spec, existing: &Spec) -> Spec {
            Spec { $($field: $kind::left_out(&defaults.$field, &existing.$field),)* }
        }

        pub(crate) fn differences(old: &Spec, new: &Spec) -> Vec<Difference> {
            let mut differences = Vec::new();
            $(if old.$field != new.$field {
                let reason = format!("{} changes {}", $word, Value::change(&old.$field, &new.$field));
                differences.push(Difference { flag: $flag, step: $step(old, new), reason });
            })*
            differences
        }

        /// Holds a client's request to the operator's policy.
        #[cfg(feature = "cli")]
        pub(crate) fn bound(request: &mut Request<'_>) -> Result<()> {
            $(bounds::$bound(request)?;)*
            Ok(())
        }
    };
}

table! {
    // field     word           flag                    kind      a change takes   policy
    source,      "image",       "--runtime or --image": Identity, by_image_id,     image;
    network,     "network",     "--network":            Identity, rebuild,         network;
    isolation,   "isolation",   "--isolation":          Identity, rebuild,         isolation;
    oci_runtime, "OCI runtime", "--oci-runtime":        Identity, rebuild,         oci_runtime;
    emulated,    "emulation",   "emulate_microvm":      Identity, if_microvm,      free;
    allow,       "allow",       "--allow":              Identity, rebuild,         allow;
    deny,        "deny",        "--deny":               Identity, rebuild,         free;
    read_only,   "read-only",   "--read-only":          Identity, rebuild,         free;
    user,        "user",        "--user":               Identity, rebuild,         user;
    mounts,      "mount",       "--mount":              Identity, rebuild,         mounts;
    self_stop,   "self-stop",   "--no-self-stop":       Identity, rebuild,         self_stop;
    shm,         "shm",         "--shm":                Capacity, rebuild,         shm;
    packages,    "install",     "--install":            Capacity, by_manager,      free;
    memory,      "memory",      "--memory":             Capacity, adjust,          memory;
    cpus,        "cpus",        "--cpus":               Capacity, adjust,          cpus;
    pids,        "pids",        "--pids":               Capacity, adjust,          pids;
    disk,        "disk",        "--disk":               Capacity, adjust,          disk;
    idle,        "idle",        "--idle":               Setting,  adjust,          idle;
    lifetime,    "lifetime",    "--lifetime":           Setting,  adjust,          lifetime;
    grace,       "grace",       "--grace":              Setting,  adjust,          grace;
    env,         "env",         "--env":                Setting,  adjust,          free;
    labels,      "label",       "--label":              Setting,  adjust,          free;
    workspace,   "workspace",   "--workspace":          Setting,  rebuild,         workspace;
}

/// A sandbox serves if it has at least this much. Left out, it means the default.
struct Capacity;
/// A sandbox is given this. Left out, it stays as it is.
struct Setting;
/// A sandbox serves only if it has just this. Left out, it means the default.
struct Identity;

impl Capacity {
    fn merge<T: Grows>(have: &T, want: &T) -> T {
        have.grown_to(want)
    }

    fn left_out<T: Clone>(default: &T, _existing: &T) -> T {
        default.clone()
    }
}

impl Setting {
    fn merge<T: Clone>(_have: &T, want: &T) -> T {
        want.clone()
    }

    fn left_out<T: Clone>(_default: &T, existing: &T) -> T {
        existing.clone()
    }
}

impl Identity {
    fn merge<T: Clone>(_have: &T, want: &T) -> T {
        want.clone()
    }

    fn left_out<T: Clone>(default: &T, _existing: &T) -> T {
        default.clone()
    }
}

fn adjust(_old: &Spec, _new: &Spec) -> Step {
    Step::Adjust
}

fn rebuild(_old: &Spec, _new: &Spec) -> Step {
    Step::Rebuild
}

/// Two names may be of one image, and one name of two, so images are compared apart from this
/// table.
fn by_image_id(_old: &Spec, _new: &Spec) -> Step {
    Step::Keep
}

fn if_microvm(old: &Spec, new: &Spec) -> Step {
    if [old, new]
        .iter()
        .all(|spec| spec.isolation == Isolation::Microvm)
    {
        Step::Rebuild
    } else {
        Step::Keep
    }
}

/// pip and npm packages arrive live, in a folder that has to be mounted already.
fn by_manager(old: &Spec, new: &Spec) -> Step {
    let same_image = old.packages_of(Manager::System) == new.packages_of(Manager::System);
    let has_mount = old.mounts_node_modules() || new.packages_of(Manager::Npm).is_empty();
    if same_image && has_mount {
        Step::Adjust
    } else {
        Step::Rebuild
    }
}

trait Grows {
    fn grown_to(&self, want: &Self) -> Self;
}

macro_rules! grows_by_order {
    ($($type:ty),*) => {$(
        impl Grows for $type {
            fn grown_to(&self, want: &Self) -> Self {
                *self.max(want)
            }
        }
    )*};
}
grows_by_order!(Size, Cpus, u32);

/// A pinned package serves its bare name, and gives way to another pin.
impl Grows for BTreeSet<Package> {
    fn grown_to(&self, want: &Self) -> Self {
        let missing: Vec<_> = want
            .iter()
            .filter(|new| !self.iter().any(|old| old.satisfies(new)))
            .collect();
        let stays =
            |old: &&Package| want.contains(old) || !missing.iter().any(|new| new.is_same_as(old));
        self.iter()
            .filter(stays)
            .chain(missing.iter().copied())
            .cloned()
            .collect()
    }
}

/// How a reason tells of a field.
trait Value {
    fn shown(&self) -> String;

    fn change(&self, new: &Self) -> String {
        format!("from {} to {}", self.shown(), new.shown())
    }
}

macro_rules! shown_as_typed {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn shown(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
shown_as_typed!(
    Source, Network, Isolation, User, Size, Cpus, u32, Timeout, Span, String
);

impl Value for bool {
    fn shown(&self) -> String {
        if *self { "on" } else { "off" }.into()
    }
}

impl Value for PathBuf {
    fn shown(&self) -> String {
        self.display().to_string()
    }
}

impl<T: Value> Value for Option<T> {
    fn shown(&self) -> String {
        self.as_ref().map_or("nothing".into(), T::shown)
    }
}

impl<T: Display> Value for BTreeSet<T> {
    fn shown(&self) -> String {
        let items: Vec<String> = self.iter().map(T::to_string).collect();
        if items.is_empty() {
            "nothing".into()
        } else {
            items.join(", ")
        }
    }
}

/// Only the names: values may be private, and reasons go to the event log.
impl Value for BTreeMap<String, String> {
    fn shown(&self) -> String {
        BTreeSet::from_iter(self.keys()).shown()
    }

    fn change(&self, new: &Self) -> String {
        let differs = |name: &&String| self.get(*name) != new.get(*name);
        format!(
            "for {}",
            BTreeSet::from_iter(self.keys().chain(new.keys()).filter(differs)).shown()
        )
    }
}
