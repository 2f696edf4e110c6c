//! One command's share in the disk limit. Most commands are over before PID 1 next measures, which
//! would then blame the next one.

use std::borrow::Cow;

use napbox_protocol::settings::Settings;

use crate::{
    disk::{
        SLACK,
        gauge::Gauge,
        meter::{Meter, Reach, last_measured},
        throttle::{LARGEST_FILE, Throttle},
        writers,
    },
    sys,
};

pub struct DiskShare<'a> {
    /// A copy, as the limit may change while the command runs.
    settings: Cow<'a, Settings>,
    gauge: Gauge,
    /// Bytes in use when the command began.
    before: u64,
    pub throttle: Throttle,
}

impl<'a> DiskShare<'a> {
    pub fn begin(settings: &'a Settings, mut gauge: Gauge) -> Self {
        let mut before = if settings.disk.is_some() {
            last_measured()
        } else {
            0
        };
        let mut throttle = Throttle::Off;
        // Files may have been deleted since.
        if gauge.room(settings, before) < 0
            && let Some(meter) = Meter::take(settings)
        {
            gauge.sample(settings);
            before = meter.measure(Reach::Everywhere);
            let room = gauge.room(settings, before);
            if room < 0 {
                throttle = Throttle::choose(room, meter.added_while_over());
            }
        }
        Self {
            settings: Cow::Borrowed(settings),
            gauge,
            before,
            throttle,
        }
    }

    pub fn set_limit(&mut self, bytes: u64) {
        if let Some(limit) = &mut self.settings.to_mut().disk {
            limit.bytes = bytes;
        }
    }

    /// Whether the command, which has ended with `code`, passed the limit or was refused for it.
    pub fn was_exceeded(&mut self, code: i32, ran_alone: bool) -> bool {
        if self.settings.disk.is_none() {
            return false;
        }
        let is_throttled = self.throttle != Throttle::Off;
        // A shell goes on past a file that was cut short, and may well exit with 0.
        let was_refused = is_throttled
            && (code == 128 + libc::SIGXFSZ
                || writers::may_have_written(LARGEST_FILE, self.settings.user));
        let earlier = self.gauge.growth;
        let fall = self.gauge.sample(&self.settings);
        let written = sys::bytes_written_by_children();
        let growth = earlier.saturating_add(fall.max(written));
        // A program that ignores SIGXFSZ fails having written no more than the slack.
        let failed_throttled = is_throttled && code != 0 && written > 0;
        let may_be_over = growth > SLACK
            && self
                .gauge
                .room(&self.settings, self.before.saturating_add(growth))
                < 0;
        let is_suspect =
            was_refused || failed_throttled || (may_be_over && (ran_alone || written > SLACK));
        if !is_suspect {
            return false;
        }
        let Some(meter) = Meter::take(&self.settings) else {
            return false;
        };
        let used = meter.measure(Reach::Everywhere);
        was_refused
            || meter.has_overfilled(self.before, used)
            || (failed_throttled && used > self.before)
    }
}
