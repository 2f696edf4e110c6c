//! Memory, CPU, pids and disk: whether this host can give what is asked, and whether the kernel
//! enforces it.

use napbox_protocol::messages::CgroupLimits;

use super::{
    EngineBackend,
    api::{Limits, Profile},
    container::Container,
};
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    settings::USUAL_FREE_DISK,
    spec::{Isolation, Size, Spec},
};

/// The kernel rounds a memory limit down to a page, of which this is the largest size in use.
const PAGE: u64 = 64 << 10;

fn unenforceable(limits: &str, cause: &str) -> Error {
    Error::new(
        ErrorKind::LimitsUnavailable,
        format!("cannot enforce limits on {limits}: {cause}"),
    )
    .fix("see `napbox doctor`, or set NAPBOX_NO_LIMITS=1 to run without them")
}

fn check_capacity(spec: &Spec, profile: &Profile) -> Result<()> {
    if i64::from(spec.cpus.millis()) > profile.cpus * 1000 {
        let message = format!(
            "{} CPUs were asked for, and the engine has {}",
            spec.cpus, profile.cpus
        );
        return Err(Error::invalid(message).fix("lower --cpus"));
    }
    if let Some(total) = profile
        .memory
        .map(Size::bytes)
        .filter(|total| spec.memory > *total)
    {
        let message = format!(
            "{} of memory was asked for, and the engine has {}",
            spec.memory,
            total.rounded()
        );
        return Err(Error::invalid(message).fix("lower --memory"));
    }
    Ok(())
}

/// The names of the limits that `found` does not hold to.
fn ignored(asked: Limits, found: CgroupLimits) -> Vec<&'static str> {
    let holds = [
        (
            "memory",
            found
                .memory
                .is_some_and(|bytes| bytes.abs_diff(asked.memory) < PAGE),
        ),
        ("cpu", found.millicpus == Some(asked.millicpus.into())),
        ("pids", found.pids == Some(asked.pids.into())),
    ];
    holds
        .into_iter()
        .filter(|(_, holds)| !holds)
        .map(|(name, _)| name)
        .collect()
}

impl EngineBackend {
    pub(super) async fn check_limits(&self, spec: &Spec) -> Result<()> {
        let profile = self.engine.profile().await?;
        if !profile.unenforced.is_empty() && !self.settings.no_limits {
            let cause = match (profile.rootless, profile.cgroup_v2) {
                (true, false) => "a rootless engine has no cgroups under cgroup v1",
                (true, true) => "those cgroup controllers are not delegated to this user",
                (false, _) => "the kernel lacks those cgroup controllers",
            };
            return Err(unenforceable(&profile.unenforced.join(", "), cause));
        }
        check_capacity(spec, profile)
    }

    pub(super) fn check_free_disk(&self) -> Result<()> {
        let Some(least) = self.settings.min_free_disk else {
            return Ok(());
        };
        let space = rustix::fs::statvfs(self.state.root()).doing("measure", self.state.root())?;
        let size = Size::bytes(space.f_blocks.saturating_mul(space.f_frsize));
        let free = Size::bytes(space.f_bavail.saturating_mul(space.f_frsize));
        if free >= least || (least == USUAL_FREE_DISK && size <= least) {
            return Ok(());
        }
        let message = format!(
            "only {} is free under the state folder, and min_free_disk is {least}",
            free.rounded()
        );
        Err(Error::new(ErrorKind::HostFull, message)
            .fix("free space with `napbox sweep` or `napbox rm`"))
    }

    pub(super) fn keep_free(&self) -> u64 {
        self.settings.min_free_disk.map_or(0, Size::as_bytes)
    }

    /// `None` where the host would ignore them, so that the engine does not report them as in
    /// force.
    pub(super) async fn limits(&self, spec: &Spec) -> Result<Option<Limits>> {
        let limits = Limits {
            memory: spec.memory.as_bytes(),
            millicpus: spec.cpus.millis(),
            pids: spec.pids,
        };
        Ok(self
            .engine
            .profile()
            .await?
            .unenforced
            .is_empty()
            .then_some(limits))
    }

    /// Whether the limits are in force, by what the watchdog has read from its cgroup. An engine
    /// may accept them and apply none, which is an error unless `no_limits` is set.
    pub(super) async fn confirm_limits(
        &self,
        container: &Container,
        found: CgroupLimits,
    ) -> Result<bool> {
        let Some(asked) = self.limits(&container.spec).await? else {
            return Ok(false);
        };
        // Another runtime keeps the host's cgroup to itself.
        let shows_cgroup =
            container.spec.isolation != Isolation::Gvisor && container.spec.oci_runtime.is_none();
        if !shows_cgroup {
            return Ok(true);
        }
        let ignored = ignored(
            if container.is_microvm() {
                asked.with_vmm()
            } else {
                asked
            },
            found,
        );
        if ignored.is_empty() || self.settings.no_limits {
            return Ok(ignored.is_empty());
        }
        Err(unenforceable(
            &ignored.join(", "),
            "the engine accepted them, and the sandbox's cgroup does not have them",
        ))
    }
}
