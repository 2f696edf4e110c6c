//! One command's share in the disk limit. Most commands are over before PID 1 next measures, which would then blame
//! the next one.

use napbox_watchdog::control::Settings;

use crate::{
    disk::{
        SLACK,
        gauge::Gauge,
        meter::{Meter, Reach, last_measured},
    },
    sys,
};

pub struct DiskShare<'a> {
    settings: &'a Settings,
    gauge: Gauge,
    /// Bytes in use when the command began.
    before: u64,
    /// What could be added then.
    pub room: i64,
}

impl<'a> DiskShare<'a> {
    pub fn begin(settings: &'a Settings, mut gauge: Gauge) -> Self {
        let mut before = if settings.disk.is_some() { last_measured() } else { 0 };
        // Files may have been deleted since.
        if gauge.room(settings, before) < 0
            && let Some(meter) = Meter::take(settings)
        {
            gauge.sample(settings);
            before = meter.measure(Reach::Everywhere);
        }
        let room = gauge.room(settings, before);
        Self { settings, gauge, before, room }
    }

    /// Whether the command, which has ended with `code`, passed the limit or was refused for it.
    pub fn was_exceeded(&mut self, code: i32, ran_alone: bool) -> bool {
        if self.settings.disk.is_none() {
            return false;
        }
        if self.room < 0 && code == 128 + libc::SIGXFSZ {
            return true;
        }
        self.gauge.sample(self.settings);
        let written = sys::bytes_written_by_children();
        let growth = self.gauge.growth.max(written);
        // A program that ignores SIGXFSZ fails having written no more than the slack.
        let failed_throttled = self.room < 0 && code != 0 && written > 0;
        let may_be_over =
            growth > SLACK && self.gauge.room(self.settings, self.before.saturating_add(growth)) < 0;
        let is_suspect = failed_throttled || (may_be_over && (ran_alone || written > SLACK));
        if !is_suspect {
            return false;
        }
        let Some(meter) = Meter::take(self.settings) else { return false };
        let used = meter.measure(Reach::Everywhere);
        meter.has_overfilled(self.before, used) || (failed_throttled && used > self.before)
    }
}
