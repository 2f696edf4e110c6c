//! The three deadlines, as arithmetic on the boot clock, which no change of the wall clock moves.

use std::time::Duration;

use napbox_protocol::{control::wall_clock, messages::StopReason, settings::Settings};
use rustix::time::{ClockId, clock_gettime};

/// Time since boot, suspensions included.
pub fn now() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

#[derive(Debug, Default)]
pub struct Deadlines {
    idle: Option<Duration>,
    expires: Option<Expiry>,
    last_active: Duration,
}

/// The end of the lifetime, on both clocks.
#[derive(Debug, Clone, Copy)]
struct Expiry {
    wall: Duration,
    boot: Duration,
}

impl Deadlines {
    /// Takes new settings. An unchanged lifetime is not converted again, in case the wall clock has
    /// stepped.
    pub fn apply(&mut self, settings: &Settings) {
        self.idle = settings.idle;
        if settings.expires != self.expires.map(|expiry| expiry.wall) {
            let clock = wall_clock();
            self.expires = settings.expires.map(|wall| Expiry {
                wall,
                boot: (now() + wall).saturating_sub(clock),
            });
        }
        self.touch();
    }

    pub fn touch(&mut self) {
        self.last_active = now();
    }

    pub fn idle(&self) -> Option<Duration> {
        self.idle.map(|idle| self.last_active + idle)
    }

    pub fn lifetime(&self) -> Option<Duration> {
        self.expires.map(|expiry| expiry.boot)
    }

    pub fn hard(&self) -> Option<Duration> {
        self.lifetime()
            .map(|lifetime| lifetime + self.idle.unwrap_or_default())
    }

    /// When to stop if nothing changes.
    pub fn next(&self, busy: bool) -> Option<Duration> {
        if busy {
            self.hard()
        } else {
            self.idle().into_iter().chain(self.lifetime()).min()
        }
    }

    /// Why to stop at `now`, if at all.
    pub fn due(&self, busy: bool, now: Duration) -> Option<StopReason> {
        let expired = self.lifetime().is_some_and(|lifetime| lifetime <= now);
        let reason = if expired {
            StopReason::Lifetime
        } else {
            StopReason::Idle
        };
        self.next(busy)
            .is_some_and(|next| next <= now)
            .then_some(reason)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option::of, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn stops_exactly_when_one_of_the_three_rules_says(
            idle in of(1..20u64), lifetime in of(1..40u64), active in 0..60u64, since in 0..30u64, busy: bool,
        ) {
            let seconds = Duration::from_secs;
            let now = active + since;
            let deadlines = Deadlines {
                idle: idle.map(seconds),
                expires: lifetime.map(|end| Expiry { wall: Duration::ZERO, boot: seconds(end) }),
                last_active: seconds(active),
            };
            let expected = match lifetime {
                Some(end) if now >= end + idle.unwrap_or(0) || (now >= end && !busy) => Some(StopReason::Lifetime),
                _ => (!busy && idle.is_some_and(|idle| since >= idle)).then_some(StopReason::Idle),
            };
            prop_assert_eq!(deadlines.due(busy, seconds(now)), expected);
        }
    }

    #[test]
    fn configuring_after_a_wall_clock_step_keeps_the_lifetime() {
        // Converted under a clock that has since jumped: by today's, the lifetime ended in 1970.
        let wall = Duration::from_secs(1000);
        let boot = now() + Duration::from_secs(60);
        let mut deadlines = Deadlines {
            expires: Some(Expiry { wall, boot }),
            ..Deadlines::default()
        };
        deadlines.apply(&Settings {
            expires: Some(wall),
            ..Settings::default()
        });
        assert_eq!(deadlines.lifetime(), Some(boot));
    }
}
