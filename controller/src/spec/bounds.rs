//! How an operator's policy bounds each option. The last column of [`super::table`] names these.

use std::{fmt::Display, path::Path};

use napbox_proxy::rules::is_public;

use super::{Cpus, Isolation, Network, Options, Size, Spec, Timeout, User};
use crate::error::{Error, ErrorKind, Result};

/// The most that a client may ask for, and for isolation the least.
pub(crate) struct Bounds<'a> {
    pub memory: Size,
    pub cpus: Cpus,
    pub pids: u32,
    pub disk: Size,
    pub idle: Timeout,
    pub lifetime: Timeout,
    pub network: Network,
    pub isolation: Isolation,
    pub images: &'a [String],
    pub allows_path: &'a dyn Fn(&Path) -> bool,
}

pub(crate) struct Request<'a> {
    pub options: Options,
    /// What the options would come to. What they leave out is lowered where that is above a bound.
    pub outcome: Option<Spec>,
    pub bounds: Bounds<'a>,
}

/// With no `setting`, no operator can allow it.
pub(crate) fn forbidden(what: impl Display, setting: Option<&str>) -> Error {
    let error = Error::new(
        ErrorKind::Forbidden,
        format!("this server's policy does not allow {what}"),
    );
    match setting {
        Some(setting) => error.fix(format!(
            "ask for less, or have the operator change {setting}"
        )),
        None => error.fix("leave that out"),
    }
}

fn at_most<T: Ord + Display>(word: &str, given: Option<T>, most: T, setting: &str) -> Result<()> {
    match given {
        Some(given) if given > most => Err(forbidden(
            format!("{word} {given}, only up to {most}"),
            Some(setting),
        )),
        _ => Ok(()),
    }
}

macro_rules! quantities {
    ($($field:ident up to $bound:ident,)*) => {$(
        pub(super) fn $field(request: &mut Request<'_>) -> Result<()> {
            let most = request.bounds.$bound;
            if request.outcome.as_ref().is_some_and(|outcome| outcome.$field > most) {
                request.options.$field.get_or_insert(most);
            }
            at_most(stringify!($field), request.options.$field, most, concat!("policy_", stringify!($bound)))
        }
    )*};
}

quantities! {
    memory up to memory,
    shm up to memory,
    cpus up to cpus,
    pids up to pids,
    disk up to disk,
    idle up to idle,
    lifetime up to lifetime,
}

/// For an option that gives a client no more of the host.
pub(super) fn free(_request: &Request<'_>) -> Result<()> {
    Ok(())
}

pub(super) fn grace(request: &Request<'_>) -> Result<()> {
    let grace = request.options.grace.map(|grace| Timeout::After(grace.0));
    at_most("grace", grace, request.bounds.idle, "policy_idle")
}

pub(super) fn network(
    Request {
        options, bounds, ..
    }: &Request<'_>,
) -> Result<()> {
    let implied = options.has_rules().then_some(Network::Filtered);
    at_most(
        "the network",
        options.network.or(implied),
        bounds.network,
        "policy_network",
    )
}

pub(super) fn allow(
    Request {
        options, bounds, ..
    }: &Request<'_>,
) -> Result<()> {
    let private = options
        .allow
        .iter()
        .find(|rule| rule.address().is_some_and(|address| !is_public(address)));
    match private {
        Some(rule) if bounds.network != Network::Open => Err(forbidden(
            format!("the private address {rule}"),
            Some("policy_network"),
        )),
        _ => Ok(()),
    }
}

pub(super) fn isolation(
    Request {
        options, bounds, ..
    }: &Request<'_>,
) -> Result<()> {
    match options.isolation {
        Some(level) if level < bounds.isolation => Err(forbidden(
            format!("the isolation {level}"),
            Some("isolation"),
        )),
        _ => Ok(()),
    }
}

fn never(is_asked: bool, what: &str) -> Result<()> {
    if is_asked {
        Err(forbidden(what, None))
    } else {
        Ok(())
    }
}

pub(super) fn oci_runtime(request: &Request<'_>) -> Result<()> {
    never(
        request.options.oci_runtime.is_some(),
        "choosing an OCI runtime",
    )
}

pub(super) fn user(request: &Request<'_>) -> Result<()> {
    never(request.options.user == Some(User::Root), "the user root")
}

pub(super) fn self_stop(request: &Request<'_>) -> Result<()> {
    never(
        request.options.no_self_stop == Some(true),
        "turning self-stop off",
    )
}

pub(super) fn image(
    Request {
        options, bounds, ..
    }: &Request<'_>,
) -> Result<()> {
    let Some(image) = &options.image else {
        return Ok(());
    };
    // These are other keys' checkpoints and packages, by name or by id.
    let is_id = image.starts_with("sha256:") || image.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_anothers = is_id || image.contains("napbox/custom");
    let matches = |pattern: &String| match pattern.strip_suffix('*') {
        Some(prefix) => image.starts_with(prefix),
        None => pattern == image,
    };
    if is_anothers || !bounds.images.iter().any(matches) {
        return Err(forbidden(
            format!("the image {image}"),
            Some("policy_images"),
        ));
    }
    Ok(())
}

pub(super) fn mounts(request: &Request<'_>) -> Result<()> {
    request
        .options
        .mounts
        .iter()
        .try_for_each(|mount| host_path(request, &mount.source))
}

pub(super) fn workspace(request: &Request<'_>) -> Result<()> {
    request
        .options
        .workspace
        .iter()
        .try_for_each(|path| host_path(request, path))
}

fn host_path(request: &Request<'_>, path: &Path) -> Result<()> {
    if (request.bounds.allows_path)(path) {
        return Ok(());
    }
    Err(forbidden(
        format!("the host path {}", path.display()),
        Some("policy_paths"),
    ))
}
