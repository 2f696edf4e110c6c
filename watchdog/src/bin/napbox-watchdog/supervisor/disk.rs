//! When the disk is measured: every second while the sandbox is busy, and once more after the last activity.

use std::{ops::ControlFlow::Continue, time::Duration};

use napbox_watchdog::{control::Settings, protocol::Cause};
use rustix::process::Pid;

use super::{Command, Flow, Job, Supervisor};
use crate::{deadlines::now, keeper::Order, log, meter, processes};

const WHILE_BUSY: Duration = Duration::from_secs(1);
const AFTER_ACTIVITY: Duration = Duration::from_millis(100);
/// A pause also lasts this many times the last measurement, so that a large tree costs a tenth of a core.
const REST: u32 = 9;

#[derive(Default)]
pub struct Meter {
    /// The measuring child, and when it began.
    running: Option<(Pid, Duration)>,
    last_ended: Duration,
    last_took: Duration,
    /// Whether files may have changed since the last measurement began.
    pub owed: bool,
}

impl Meter {
    /// A borrowed folder is measured at once, so that its first size is known before any command adds to it.
    pub fn new(settings: &Settings) -> Self {
        let owed = settings.disk.as_ref().is_some_and(|limit| limit.borrowed.is_some());
        Self { last_ended: if owed { Duration::ZERO } else { now() }, owed, ..Self::default() }
    }
}

impl Supervisor {
    pub(super) fn next_measurement(&self) -> Option<Duration> {
        let Meter { running, last_ended, last_took, owed } = self.meter;
        let wanted = self.settings.disk.is_some() && (owed || self.is_busy());
        let pause = if owed { AFTER_ACTIVITY } else { WHILE_BUSY };
        (wanted && running.is_none() && self.stopping.is_none())
            .then(|| last_ended + pause.max(last_took * REST))
    }

    pub(super) fn advance_meter(&mut self) -> Flow {
        if self.next_measurement().is_some_and(|next| next <= now()) {
            self.meter.running = self.fork(|| Job::Measure)?.ok().map(|pid| (pid, now()));
            (self.meter.last_ended, self.meter.owed) = (now(), false);
            self.lookout.arm();
        }
        Continue(())
    }

    /// Returns whether `pid` was the measuring child.
    pub(super) fn measurement_ended(&mut self, pid: Pid, code: i32) -> bool {
        let Some((_, began)) = self.meter.running.take_if(|(meter, _)| *meter == pid) else { return false };
        (self.meter.last_ended, self.meter.last_took) = (now(), now() - began);
        if code == meter::EXCEEDED {
            log("the disk limit is passed; stopping the running commands");
            self.order_all(&Order::Kill(Cause::Disk));
            let keepers = || self.commands.iter().map(Command::keeper_pid);
            processes::kill_all(|| processes::split_by_ancestor(keepers()).1);
        }
        true
    }
}
