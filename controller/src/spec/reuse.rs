//! Meet-or-exceed: whether an existing sandbox serves a request, and what has to change if not.

use std::time::Duration;

use super::{
    Spec, Timeout,
    table::{self, Step},
};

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
fn merge(have: &Spec, want: &Spec, fit: Fit) -> Spec {
    match fit {
        Fit::AtLeast => table::merge(have, want),
        Fit::Exactly => want.clone(),
    }
}

/// Decides what to do for `want`, whose image has the id `image`.
pub fn decide(existing: &Existing<'_>, want: &Spec, image: &str, fit: Fit, now: Duration) -> Plan {
    let have = existing.spec;
    let spec = merge(have, want, fit);
    let expires = expiry(existing, spec.lifetime, now);
    let mut plan = Plan {
        step: Step::Keep,
        spec,
        expires,
        reasons: Vec::new(),
    };
    if image != existing.image && have.source == want.source {
        plan.add(
            Step::Rebuild,
            format!("{} is now another image", want.source),
        );
    } else if image != existing.image {
        plan.add(
            Step::Rebuild,
            format!("image changes from {} to {}", have.source, want.source),
        );
    }
    for difference in table::differences(have, &plan.spec) {
        plan.add(difference.step, difference.reason);
    }
    let has_ended = existing.expires.is_some_and(|end| end <= now);
    let is_dying = expires
        .zip(want.lifetime.duration())
        .is_some_and(|(end, lifetime)| end < now + lifetime / 4);
    if !existing.busy && has_ended {
        plan.add(Step::Rebuild, "its lifetime has ended".into());
    } else if !existing.busy && is_dying {
        plan.add(
            Step::Rebuild,
            "less than a quarter of its lifetime is left".into(),
        );
    }
    plan
}

impl Plan {
    /// For a sandbox that needs a new container whatever is asked, for this `reason`.
    pub fn anew(have: &Spec, want: &Spec, fit: Fit, reason: &str) -> Self {
        let spec = merge(have, want, fit);
        let mut plan = Self {
            step: Step::Rebuild,
            spec,
            expires: None,
            reasons: vec![reason.into()],
        };
        for difference in table::differences(have, &plan.spec) {
            plan.add(difference.step, difference.reason);
        }
        plan
    }

    pub fn add(&mut self, step: Step, reason: String) {
        if step != Step::Keep {
            self.step = self.step.max(step);
            self.reasons.push(reason);
        }
    }
}

/// A shorter lifetime counts from now and never ends later than the old one; a longer one never
/// ends sooner.
fn expiry(existing: &Existing<'_>, lifetime: Timeout, now: Duration) -> Option<Duration> {
    let length = lifetime.duration()?;
    Some(
        match (lifetime.cmp(&existing.spec.lifetime), existing.expires) {
            (_, None) => now + length,
            (std::cmp::Ordering::Less, Some(end)) => end.min(now + length),
            (std::cmp::Ordering::Equal, Some(end)) => end,
            (std::cmp::Ordering::Greater, Some(end)) => end.max(existing.created + length),
        },
    )
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample};

    use super::*;
    use crate::spec::{Cpus, Isolation, Network, Size};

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
        Existing {
            spec,
            image: "a",
            created,
            expires: spec.lifetime.duration().map(|it| created + it),
            busy,
        }
    }

    fn ask(have: &Spec, want: &Spec) -> Plan {
        decide(
            &aged(have, Duration::ZERO, false),
            want,
            "a",
            Fit::AtLeast,
            NOW,
        )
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
        assert_eq!(
            ask(&with("pip:My_Pkg==1"), &with("pip:my-pkg")).step,
            Step::Keep
        );
        assert_eq!(
            ask(&with("pip:a==1"), &with("pip:a==2")).spec,
            with("pip:a==2")
        );
    }
}
