//! Meet-or-exceed: whether an existing sandbox serves a request, and what has to change if not.

use std::{collections::BTreeSet, fmt::Display, time::Duration};

use super::{Isolation, Manager, Spec, Timeout};

/// A sandbox that has a container. Times are since the Unix epoch.
#[derive(Debug, Clone)]
pub struct Existing<'a> {
    pub spec: &'a Spec,
    pub image: &'a str,
    pub created: Duration,
    pub expires: Option<Duration>,
    pub busy: bool,
}

/// How capacities are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    AtLeast,
    Exactly,
}

/// What it takes, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Keep,
    Adjust,
    Rebuild,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub step: Step,
    /// The spec to end up with.
    pub spec: Spec,
    /// The end of the lifetime, unless the sandbox is rebuilt.
    pub expires: Option<Duration>,
    pub reasons: Vec<String>,
}

/// `want`, with the larger of each capacity.
pub fn merge(have: &Spec, want: &Spec, fit: Fit) -> Spec {
    if fit == Fit::Exactly {
        return want.clone();
    }
    let mut packages: BTreeSet<_> =
        have.packages.iter().filter(|it| it.fits(&want.source)).cloned().collect();
    let missing: Vec<_> =
        want.packages.iter().filter(|new| !packages.iter().any(|old| old.satisfies(new))).collect();
    packages.retain(|old| want.packages.contains(old) || !missing.iter().any(|new| new.is_same_as(old)));
    packages.extend(missing.into_iter().cloned());
    Spec {
        memory: have.memory.max(want.memory),
        cpus: have.cpus.max(want.cpus),
        pids: have.pids.max(want.pids),
        shm: have.shm.max(want.shm),
        disk: have.disk.max(want.disk),
        packages,
        ..want.clone()
    }
}

/// Decides what to do for `want`, whose image has the id `image`.
pub fn decide(existing: &Existing<'_>, want: &Spec, image: &str, fit: Fit, now: Duration) -> Plan {
    let (have, spec) = (existing.spec, merge(existing.spec, want, fit));
    let mut changes = differences(have, &spec);
    if image != existing.image {
        let reason = match have.source == spec.source {
            true => format!("{} is now another image", spec.source),
            false => format!("image changes from {} to {}", have.source, spec.source),
        };
        changes.insert(0, (Step::Rebuild, reason));
    }
    let expires = expiry(existing, spec.lifetime, now);
    let is_past = |expires: Option<Duration>| expires.is_some_and(|end| end <= now);
    let is_dying =
        expires.zip(spec.lifetime.duration()).is_some_and(|(end, lifetime)| end < now + lifetime / 4);
    if !existing.busy && is_past(existing.expires) {
        changes.push((Step::Rebuild, "its lifetime has ended".into()));
    } else if !existing.busy && is_dying {
        changes.push((Step::Rebuild, "less than a quarter of its lifetime is left".into()));
    }
    let step = changes.iter().map(|(step, _)| *step).max().unwrap_or(Step::Keep);
    Plan { step, spec, expires, reasons: changes.into_iter().map(|(_, reason)| reason).collect() }
}

/// A shorter lifetime counts from now and never ends later than the old one; a longer one never ends sooner.
fn expiry(existing: &Existing<'_>, lifetime: Timeout, now: Duration) -> Option<Duration> {
    let length = lifetime.duration()?;
    Some(match (lifetime.cmp(&existing.spec.lifetime), existing.expires) {
        (_, None) => now + length,
        (std::cmp::Ordering::Less, Some(end)) => end.min(now + length),
        (std::cmp::Ordering::Equal, Some(end)) => end,
        (std::cmp::Ordering::Greater, Some(end)) => end.max(existing.created + length),
    })
}

/// Every difference but the image's, with what it takes and in plain words.
pub fn differences(old: &Spec, new: &Spec) -> Vec<(Step, String)> {
    let mut changes = Vec::new();
    let mut compare = |step, field: &str, old: &dyn Display, new: &dyn Display| {
        let (old, new) = (old.to_string(), new.to_string());
        if old != new {
            changes.push((step, format!("{field} changes from {old} to {new}")));
        }
    };
    let switch = |on| if on { "on" } else { "off" };
    compare(Step::Rebuild, "network", &old.network, &new.network);
    let level = |spec: &Spec| match (&spec.oci_runtime, spec.isolation) {
        (Some(runtime), _) => format!("the OCI runtime {runtime}"),
        (_, Isolation::Microvm) if spec.emulated => "an emulated microvm".into(),
        (_, level) => level.to_string(),
    };
    compare(Step::Rebuild, "isolation", &level(old), &level(new));
    compare(Step::Rebuild, "allow", &list(&old.allow), &list(&new.allow));
    compare(Step::Rebuild, "deny", &list(&old.deny), &list(&new.deny));
    compare(Step::Rebuild, "read-only", &switch(old.read_only), &switch(new.read_only));
    compare(Step::Rebuild, "user", &old.user, &new.user);
    compare(Step::Rebuild, "mount", &list(&old.mounts), &list(&new.mounts));
    compare(Step::Rebuild, "self-stop", &switch(old.self_stop), &switch(new.self_stop));
    compare(Step::Rebuild, "shm", &old.shm, &new.shm);
    let in_place = old.packages_of(Manager::System) == new.packages_of(Manager::System)
        && (old.mounts_node_modules() || new.packages_of(Manager::Npm).is_empty());
    compare(
        if in_place { Step::Adjust } else { Step::Rebuild },
        "install",
        &list(&old.packages),
        &list(&new.packages),
    );
    compare(Step::Adjust, "memory", &old.memory, &new.memory);
    compare(Step::Adjust, "cpus", &old.cpus, &new.cpus);
    compare(Step::Adjust, "pids", &old.pids, &new.pids);
    compare(Step::Adjust, "disk", &old.disk, &new.disk);
    compare(Step::Adjust, "idle", &old.idle, &new.idle);
    compare(Step::Adjust, "lifetime", &old.lifetime, &new.lifetime);
    compare(Step::Adjust, "grace", &old.grace, &new.grace);
    // Values may be private, and reasons go to the event log.
    for (field, old, new) in [("env", &old.env, &new.env), ("label", &old.labels, &new.labels)] {
        let names: BTreeSet<_> =
            old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).collect();
        if !names.is_empty() {
            changes.push((Step::Adjust, format!("{field} changes for {}", list(&names))));
        }
    }
    changes
}

fn list<T: Display>(items: &BTreeSet<T>) -> String {
    if items.is_empty() {
        "nothing".into()
    } else {
        items.iter().map(T::to_string).collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample};

    use super::*;
    use crate::spec::{Cpus, Network, Size};

    const NOW: Duration = Duration::from_secs(10_000);

    fn minutes(count: u64) -> Duration {
        Duration::from_secs(60 * count)
    }

    prop_compose! {
        fn spec()(
            sizes in [1..4u64, 1..4u64, 1..4u64, 1..4u64],
            cpus in 1..3u16,
            lifetime in prop_oneof![Just(Timeout::Off), (1..4u64).prop_map(|n| minutes(20 * n).into())],
            network in sample::select(Network::ALL),
            read_only: bool,
            isolation in sample::select(Isolation::ALL),
            packages in sample::subsequence(vec!["pip:a", "pip:b==1", "npm:a", "system:c"], 0..3),
        ) -> Spec {
            Spec {
                memory: Size::gib(sizes[0]),
                shm: Size::mib(sizes[1]),
                disk: Size::gib(sizes[2]),
                cpus: Cpus::whole(cpus),
                packages: packages.iter().map(|text| text.parse().unwrap()).collect(),
                network,
                read_only,
                isolation,
                ..Spec::new(minutes(sizes[3]).into(), lifetime)
            }
        }
    }

    fn aged(spec: &Spec, age: Duration, busy: bool) -> Existing<'_> {
        let created = NOW - age;
        Existing { spec, image: "a", created, expires: spec.lifetime.duration().map(|it| created + it), busy }
    }

    fn ask(have: &Spec, want: &Spec) -> Plan {
        decide(&aged(have, Duration::ZERO, false), want, "a", Fit::AtLeast, NOW)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_result_serves_the_request_and_loses_no_capacity(have in spec(), want in spec()) {
            let got = ask(&have, &want).spec;
            for asked in [&have, &want] {
                prop_assert!(got.memory >= asked.memory && got.cpus >= asked.cpus);
                prop_assert!(got.shm >= asked.shm && got.disk >= asked.disk);
                prop_assert!(got.packages.is_superset(&asked.packages));
            }
            prop_assert_eq!((got.network, got.read_only, got.idle), (want.network, want.read_only, want.idle));
            prop_assert_eq!(ask(&got, &want).step, Step::Keep);
        }

        #[test]
        fn another_identity_is_never_reused(have in spec(), want in spec(), busy: bool, moved: bool) {
            let plan = decide(&aged(&have, minutes(1), busy), &want, if moved { "b" } else { "a" }, Fit::AtLeast, NOW);
            if moved || have.isolation != want.isolation || have.network != want.network || have.read_only != want.read_only {
                prop_assert_eq!(plan.step, Step::Rebuild);
            }
            prop_assert_eq!(plan.step == Step::Keep, plan.reasons.is_empty());
        }

        #[test]
        fn alternating_requests_settle(first in spec(), second in spec()) {
            let second = Spec { isolation: first.isolation, network: first.network, read_only: first.read_only, ..second };
            let mut have = ask(&first, &second).spec;
            for want in [&first, &second, &first] {
                let plan = ask(&have, want);
                prop_assert_ne!(plan.step, Step::Rebuild);
                have = plan.spec;
            }
        }

        #[test]
        fn no_job_starts_in_a_dying_sandbox(have in spec(), want in spec(), age in 0..90u64) {
            let existing = aged(&have, minutes(age), false);
            let plan = decide(&existing, &want, "a", Fit::Exactly, NOW);
            prop_assert_eq!(&plan.spec, &want);
            prop_assert_eq!(plan.expires.is_some(), want.lifetime != Timeout::Off);
            if let (Some(end), Some(lifetime)) = (plan.expires, want.lifetime.duration()) {
                prop_assert!(plan.step == Step::Rebuild || end >= NOW + lifetime / 4);
                if want.lifetime < have.lifetime {
                    prop_assert_eq!(end, existing.expires.unwrap_or(Duration::MAX).min(NOW + lifetime));
                }
            }
        }
    }

    #[test]
    fn a_pinned_package_serves_its_bare_name_and_gives_way_to_another_pin() {
        let with = |text: &str| Spec {
            packages: [text.parse().unwrap()].into(),
            ..Spec::new(Timeout::Off, Timeout::Off)
        };
        assert_eq!(ask(&with("pip:My_Pkg==1"), &with("pip:my-pkg")).step, Step::Keep);
        assert_eq!(ask(&with("pip:a==1"), &with("pip:a==2")).spec, with("pip:a==2"));
    }
}
