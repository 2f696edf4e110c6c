//! Judging a host.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use serde::Serialize;

use super::{
    deep,
    facts::{Facts, Init},
    remedy::Step,
};
use crate::{
    backend::{
        Backend,
        engine::{
            SCOPE_LABEL,
            api::{Profile, is_too_old},
            state::free_space,
        },
    },
    error::{Error, Result},
    fleet::Fleet,
    spec::{Runtime, Size, keywords},
};

/// The watchdog's and the commands' uids have to be inside the user's range.
const SUBORDINATE_IDS: u64 = 65_536;

keywords! {
    /// How a check came out.
    Verdict {
        /// All is well.
        Ok = "ok",
        /// Sandboxes work, with a drawback.
        Warning = "warning",
        /// The host is not ready.
        Failure = "failure",
    }
}

/// One thing that was checked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What it is about.
    pub name: &'static str,
    /// How it came out.
    pub verdict: Verdict,
    /// What was found.
    pub detail: String,
    /// What mends it.
    pub fix: Option<String>,
    #[serde(skip)]
    pub(super) steps: Vec<Step>,
}

impl Check {
    pub(super) fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self {
            name,
            verdict: Verdict::Ok,
            detail: detail.into(),
            fix: None,
            steps: Vec::new(),
        }
    }

    pub(super) fn bad(
        self,
        verdict: Verdict,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            verdict,
            detail: detail.into(),
            fix: Some(fix.into()),
            ..self
        }
    }

    pub(super) fn failed(name: &'static str, error: &Error) -> Self {
        Self {
            verdict: Verdict::Failure,
            fix: error.fix.clone(),
            ..Self::ok(name, &error.message)
        }
    }

    /// Gives it commands that `setup` can run, followed by `afterwards`.
    fn mended_by(self, steps: Vec<Step>, afterwards: &str) -> Self {
        let line = steps
            .iter()
            .map(Step::to_string)
            .collect::<Vec<_>>()
            .join(" && ");
        if steps.is_empty() {
            self
        } else {
            Self {
                fix: Some(format!("{line}{afterwards}")),
                steps,
                ..self
            }
        }
    }
}

/// What [`doctor`] found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether no check failed.
    pub ready: bool,
    /// The checks that apply to this host and engine.
    pub checks: Vec<Check>,
}

impl Report {
    /// The report for a host whose settings or state folder cannot even be opened.
    pub fn unusable(error: &Error) -> Self {
        Self {
            ready: false,
            checks: vec![Check::failed("state", error)],
        }
    }
}

/// Checks whether this host can run sandboxes. With `deep`, proves it with a real one.
pub async fn doctor(fleet: &Fleet, deep: bool) -> Report {
    let facts = Facts::gather(&fleet.backend.engine);
    let profile = fleet.backend.engine.probe().await;
    let mut checks = judge(&facts, &profile, fleet.settings().no_limits);
    checks.push(state_folder(fleet));
    if let Ok(profile) = &profile {
        checks.push(disk(fleet, profile));
        if let Err(error) = fleet.backend.check_commits().await {
            checks.push(Check::failed("userns-remap", &error));
        }
        let (images, scopes) = tokio::join!(images(fleet), other_scopes(fleet));
        checks.push(images.unwrap_or_else(|error| Check::failed("images", &error)));
        checks.push(scopes.unwrap_or_else(|error| Check::failed("scopes", &error)));
        if deep {
            checks.extend(deep::prove(fleet).await);
        }
    }
    Report {
        ready: checks.iter().all(|check| check.verdict != Verdict::Failure),
        checks,
    }
}

/// The checks that rest on facts alone.
pub(super) fn judge(facts: &Facts, profile: &Result<Profile>, no_limits: bool) -> Vec<Check> {
    let profile = match profile {
        Ok(profile) => profile,
        Err(error) => return without_engine(facts, error),
    };
    let kind = if profile.podman { "Podman" } else { "Docker" };
    let mode = if profile.rootless {
        "rootless"
    } else {
        "rootful"
    };
    let mut checks = vec![
        Check::ok("engine", format!("{kind} {}, {mode}", profile.version)),
        Check::ok("socket", &facts.address),
        Check::ok("api", &profile.api),
        cgroups(facts, profile, no_limits),
    ];
    if profile.rootless {
        // The engine works, so it may have its ids from a directory service, or run in a virtual
        // machine.
        let advisory = |check: Check| match check.verdict {
            Verdict::Failure => Check {
                verdict: Verdict::Warning,
                steps: Vec::new(),
                ..check
            },
            _ => check,
        };
        checks.extend(rootless(facts).into_iter().map(advisory));
    }
    let modules = [
        SecurityModule {
            name: "seccomp",
            is_in_kernel: true,
            is_in_use: profile.seccomp,
            fix: "remove \"seccomp-profile\" from the engine's settings, and restart it",
        },
        SecurityModule {
            name: "apparmor",
            is_in_kernel: facts.kernel_apparmor && !profile.rootless,
            is_in_use: profile.apparmor,
            fix: "install apparmor, and restart the engine",
        },
        SecurityModule {
            name: "selinux",
            is_in_kernel: facts.selinux_enforcing,
            is_in_use: profile.selinux,
            fix: "set \"selinux-enabled\": true in /etc/docker/daemon.json",
        },
    ];
    checks.extend(modules.map(SecurityModule::check));
    checks
}

struct SecurityModule {
    name: &'static str,
    is_in_kernel: bool,
    is_in_use: bool,
    fix: &'static str,
}

impl SecurityModule {
    fn check(self) -> Check {
        if self.is_in_use {
            return Check::ok(self.name, "in use");
        }
        let check = Check::ok(self.name, "not on this host");
        if self.is_in_kernel {
            return check.bad(
                Verdict::Warning,
                "the engine does not confine containers with it",
                self.fix,
            );
        }
        check
    }
}

fn without_engine(facts: &Facts, error: &Error) -> Vec<Check> {
    if facts.socket_denied {
        return vec![
            Check::failed("socket", error)
                .mended_by(facts.join_docker_group(), ", then log in again"),
        ];
    }
    if is_too_old(error) {
        return vec![Check::failed("api", error)];
    }
    // It is there and hangs, so there is nothing to start.
    if facts.socket_accepts {
        return vec![Check::failed("engine", error)];
    }
    // These are the usual reasons why a rootless engine does not come up.
    let has_only_podman = facts.has_podman && !facts.has_dockerd;
    let would_be_rootless = facts.uid != 0 && (facts.address.contains("/user/") || has_only_podman);
    let mut checks = if would_be_rootless {
        rootless(facts)
    } else {
        Vec::new()
    };
    checks.push(Check::failed("engine", error).mended_by(facts.get_engine(), ""));
    checks
}

fn cgroups(facts: &Facts, profile: &Profile, no_limits: bool) -> Check {
    let version = if profile.cgroup_v2 { "v2" } else { "v1" };
    let check = Check::ok("cgroups", format!("{version}, with memory, cpu and pids"));
    let delegated = facts
        .delegated
        .as_deref()
        .filter(|_| profile.rootless && profile.cgroup_v2);
    let undelegated =
        |name: &&str| delegated.is_some_and(|list| !list.split_whitespace().any(|it| it == *name));
    let missing: BTreeSet<&str> = ["memory", "cpu", "pids"]
        .into_iter()
        .filter(undelegated)
        .chain(profile.unenforced.iter().map(String::as_str))
        .collect();
    if missing.is_empty() {
        return check;
    }
    let verdict = if no_limits {
        Verdict::Warning
    } else {
        Verdict::Failure
    };
    let detail = format!(
        "{version}: limits on {} would be accepted and ignored",
        Vec::from_iter(missing).join(", ")
    );
    let fix = "boot with systemd.unified_cgroup_hierarchy=1, or use a rootful engine; \
     NAPBOX_NO_LIMITS=1 runs without limits";
    match (profile.rootless, profile.cgroup_v2) {
        (true, true) if facts.init == Init::Systemd => check
            .bad(verdict, detail, "")
            .mended_by(facts.delegate_controllers(), ", then log in again"),
        (true, _) => check.bad(verdict, detail, fix),
        (false, _) => check.bad(
            verdict,
            detail,
            "boot with cgroup_enable=memory, on a kernel that has these controllers",
        ),
    }
}

fn rootless(facts: &Facts) -> Vec<Check> {
    let mut ids = Check::ok("subuid", "the user has subordinate uids and gids");
    if facts
        .subordinate_ids
        .iter()
        .any(|count| *count < SUBORDINATE_IDS)
    {
        let detail = format!(
            "{} has fewer than {SUBORDINATE_IDS} subordinate uids or gids",
            facts.user
        );
        ids = ids
            .bad(Verdict::Failure, detail, "")
            .mended_by(facts.add_subordinate_ids(), ", then restart the engine");
    }
    let mut namespaces = Check::ok("userns", "user namespaces are allowed");
    if let Some(sysctl) = facts.userns_blocker {
        namespaces = namespaces
            .bad(Verdict::Failure, format!("{sysctl} is 0"), "")
            .mended_by(facts.allow_user_namespaces(sysctl), "");
    }
    let mut linger = Check::ok("linger", "sandboxes outlive a logout");
    if facts.init == Init::Systemd && !facts.lingers {
        let enable = vec![facts.as_root(["loginctl", "enable-linger", &facts.user])];
        linger = linger
            .bad(
                Verdict::Warning,
                "a logout would end the engine and its sandboxes",
                "",
            )
            .mended_by(enable, "");
    }
    vec![ids, namespaces, linger]
}

fn state_folder(fleet: &Fleet) -> Check {
    let root = fleet.backend.state.root();
    // Bit 3 of the mount flags is "noexec" on Linux; the watchdog is run from here.
    let is_noexec = cfg!(target_os = "linux")
        && rustix::fs::statvfs(root).is_ok_and(|it| it.f_flag.bits() & 8 != 0);
    let check = Check::ok("state", root.display().to_string());
    let elsewhere = "set NAPBOX_HOME to another folder";
    match fleet.backend.state.try_lock("doctor", "probe") {
        Err(error) => check.bad(Verdict::Failure, error.message, elsewhere),
        Ok(_) if is_noexec => check.bad(
            Verdict::Failure,
            format!("{} is mounted noexec", root.display()),
            elsewhere,
        ),
        Ok(_) => check,
    }
}

fn disk(fleet: &Fleet, profile: &Profile) -> Check {
    let places = [fleet.backend.state.root()]
        .into_iter()
        .chain(profile.storage.as_deref());
    let Some((free, place)) = places
        .filter_map(|place| Some((free_space(place).ok()?, place)))
        .min()
    else {
        return Check::ok("disk", "not measured");
    };
    let check = Check::ok(
        "disk",
        format!("{} free under {}", free.rounded(), place.display()),
    );
    let detail = check.detail.clone();
    let fix = "free space, as with `napbox sweep` and `docker image prune`";
    match free {
        _ if free < Size::mib(256) || fleet.backend.check_room().is_err() => {
            check.bad(Verdict::Failure, detail, fix)
        }
        _ if free < Size::gib(2) => check.bad(Verdict::Warning, detail, fix),
        _ => check,
    }
}

async fn images(fleet: &Fleet) -> Result<Check> {
    let images = fleet.images();
    let present = try_join_all(
        Runtime::ALL
            .iter()
            .map(|runtime| images.has_runtime(*runtime)),
    )
    .await?;
    let mut names = Vec::new();
    for (runtime, is_present) in Runtime::ALL.iter().zip(present) {
        if is_present {
            names.push(runtime.as_str());
        }
    }
    let check = Check::ok("images", names.join(", "));
    if names.is_empty() {
        return Ok(check.bad(Verdict::Warning, "no runtime is built yet", "napbox setup"));
    }
    Ok(check)
}

async fn other_scopes(fleet: &Fleet) -> Result<Check> {
    let containers = fleet.backend.engine.list(vec![SCOPE_LABEL.into()]).await?;
    let scopes = containers
        .iter()
        .filter_map(|listed| listed.labels.get(SCOPE_LABEL));
    let others: Vec<_> = scopes
        .filter(|scope| ![fleet.backend.state.scope(), ""].contains(&scope.as_str()))
        .collect();
    let check = Check::ok(
        "scopes",
        "no other state folder has containers on this engine",
    );
    let detail = format!(
        "{} containers of {} other state folders share this engine",
        others.len(),
        BTreeSet::from_iter(&others).len()
    );
    let fix = format!("none is needed; `docker ps -a --filter label={SCOPE_LABEL}` lists them");
    Ok(if others.is_empty() {
        check
    } else {
        check.bad(Verdict::Warning, detail, fix)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rootless_host_under_systemd_gets_a_command_for_each_fault() {
        let facts = Facts {
            user: "ada".into(),
            uid: 1000,
            init: Init::Systemd,
            delegated: Some("memory pids\n".into()),
            userns_blocker: Some("user.max_user_namespaces"),
            selinux_enforcing: true,
            ..Facts::default()
        };
        let profile = Profile {
            podman: true,
            rootless: true,
            cgroup_v2: true,
            seccomp: true,
            selinux: true,
            ..Profile::default()
        };
        let faults: Vec<_> = judge(&facts, &Ok(profile), false)
            .into_iter()
            .filter(|it| it.verdict != Verdict::Ok)
            .collect();
        let expected = [
            ("cgroups", "Delegate=cpu"),
            ("subuid", "--add-subuids"),
            ("userns", "sysctl"),
            ("linger", "enable-linger ada"),
        ];
        assert_eq!(faults.len(), expected.len());
        for (check, (name, command)) in faults.iter().zip(expected) {
            assert!(
                check.name == name && check.fix.as_ref().unwrap().contains(command),
                "{check:?}"
            );
        }
        assert!(faults[0].detail.contains("on cpu would"));
    }
}
