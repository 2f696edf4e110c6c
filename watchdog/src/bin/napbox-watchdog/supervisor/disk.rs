//! When the disk is measured: at once if the limit may be near, and otherwise now and then while
//! the sandbox is busy.

use std::{ops::ControlFlow::Continue, os::fd::OwnedFd, time::Duration};

use napbox_protocol::settings::Settings;
use rustix::process::Pid;

use super::{Command, Flow, Job, Supervisor};
use crate::{
    deadlines::now,
    disk::{
        SLACK,
        allocations::{Allocation, Asker},
        gauge::Gauge,
        meter::{Reach, last_measured},
        writers,
    },
    processes, sys,
    transfer::Verdict,
};

const WHILE_BUSY: Duration = Duration::from_secs(1);
const AFTER_ACTIVITY: Duration = Duration::from_millis(100);
/// A pause also lasts this many times the last measurement, so that a large tree costs a fiftieth
/// of a core.
const ROUTINE_REST: u32 = 49;
/// The same, close to the limit.
const WARY_REST: u32 = 9;

/// Bytes a second that no writer exceeds. Samples are spaced so that such a one could not use up
/// the room.
const FASTEST_WRITER: u64 = 4 << 30;
const SHORTEST_GAP: Duration = Duration::from_millis(10);
/// The gap just after a command has started in a sandbox that is over. It widens as the command
/// runs on.
const FIRST_GAP: Duration = Duration::from_micros(200);

/// With this much written past the room, a measurement starts with no rest.
const URGENT: u64 = 16 << 20;
/// With this much, the workload waits for its result.
const ALARMING: u64 = 64 << 20;
/// Until this much has been written, searching the root filesystem is not worth its cost.
const WORTH_A_SEARCH: u64 = 8 << 20;

#[derive(Default)]
pub struct DiskWatch {
    /// Its growth counts from the start of the last measurement that has ended.
    gauge: Gauge,
    sampled: Duration,
    command_began: Duration,
    /// What ended commands had written when the last measurement began.
    written_by_ended: u64,
    /// All growth since the start.
    total_growth: u64,
    used: u64,
    /// The sandbox's write counters when the gauge began to count.
    written: Option<u64>,
    /// What `fallocate` has taken since the start, which those counters miss.
    allocated: u64,
    /// The latest allocation, which the kernel may not have carried out yet.
    last_granted: u64,
    running: Option<Measurement>,
    last_ended: Duration,
    last_took: Duration,
    /// Whether files may have changed since the last measurement began.
    pub owed: bool,
    pub listener: Option<OwnedFd>,
    /// Allocations that the estimate has no room for, and that wait for the next measurement.
    doubtful: Vec<Allocation>,
}

struct Measurement {
    pid: Option<Pid>,
    began: Duration,
    growth: u64,
    written: Option<u64>,
    /// Its result decides these.
    allocations: Vec<Allocation>,
    /// The processes that wait for it.
    paused: Option<Vec<i32>>,
}

impl DiskWatch {
    pub fn new(settings: &Settings, listener: Option<OwnedFd>) -> Self {
        // A borrowed folder is measured at once, so that its first size is known before any command
        // adds to it.
        let owed = settings
            .disk
            .as_ref()
            .is_some_and(|limit| limit.borrowed.is_some());
        Self {
            gauge: Gauge::new(settings),
            used: last_measured(),
            written: Some(0),
            last_ended: if owed { Duration::ZERO } else { now() },
            owed,
            listener,
            ..Self::default()
        }
    }

    /// Returns the gauge that the command's keeper goes on from.
    pub fn begin_command(&mut self) -> Gauge {
        self.command_began = now();
        let mut gauge = self.gauge.clone();
        // A neighbour that deletes files hides a fall in free space.
        let written = sys::bytes_written_by_children().saturating_sub(self.written_by_ended);
        gauge.growth = gauge.growth.max(written);
        gauge
    }

    /// What may still be added, if all growth is the sandbox's own.
    fn room(&self, settings: &Settings) -> i64 {
        self.gauge
            .room(settings, self.used.saturating_add(self.gauge.growth))
    }

    /// By the last measurement.
    fn is_over(&self, settings: &Settings) -> bool {
        self.gauge.room(settings, self.used) < 0
    }

    fn shortest_gap(&self, settings: &Settings) -> Duration {
        if !self.is_over(settings) {
            return SHORTEST_GAP;
        }
        (self.sampled.saturating_sub(self.command_began) / 32).clamp(FIRST_GAP, SHORTEST_GAP)
    }

    /// How much of the growth there was no room for.
    fn excess(&self, settings: &Settings) -> u64 {
        self.room(settings)
            .min(0)
            .unsigned_abs()
            .min(self.gauge.growth)
    }

    /// Counts bytes that have been written, or are about to be, until a measurement sees them.
    pub fn expect(&mut self, bytes: u64) {
        self.gauge.growth = self.gauge.growth.saturating_add(bytes);
    }
}

impl Supervisor {
    fn may_be_writing(&self) -> bool {
        self.is_busy() || self.residents().next().is_some()
    }

    fn watches_disk(&self) -> bool {
        self.settings.disk.is_some() && (self.disk.owed || self.may_be_writing())
    }

    pub(super) fn next_disk_check(&self) -> Option<Duration> {
        let room = self.disk.room(&self.settings).max(0).unsigned_abs();
        let gap = Duration::from_millis(room / (FASTEST_WRITER / 1000))
            .clamp(self.disk.shortest_gap(&self.settings), WHILE_BUSY);
        let sample =
            (self.watches_disk() && self.may_be_writing()).then_some(self.disk.sampled + gap);
        sample.into_iter().chain(self.next_measurement()).min()
    }

    fn next_measurement(&self) -> Option<Duration> {
        let disk = &self.disk;
        if !self.watches_disk() || disk.running.is_some() {
            return None;
        }
        let excess = disk.excess(&self.settings);
        let rest = if excess >= URGENT || !disk.doubtful.is_empty() {
            Duration::ZERO
        } else if excess > SLACK && disk.is_over(&self.settings) {
            // The workload waits for each of these, and a clean-up has to get on between them.
            let is_new_command = disk.command_began + disk.last_took > disk.last_ended;
            if is_new_command {
                Duration::ZERO
            } else {
                disk.last_took
            }
        } else if excess > SLACK {
            disk.last_took * WARY_REST
        } else if self.stopping.is_some() {
            return None;
        } else {
            (disk.last_took * ROUTINE_REST).max(if disk.owed {
                AFTER_ACTIVITY
            } else {
                WHILE_BUSY
            })
        };
        Some(disk.last_ended + rest)
    }

    pub(super) fn advance_disk_watch(&mut self) -> Flow {
        if self.watches_disk()
            && self.disk.sampled + self.disk.shortest_gap(&self.settings) <= now()
        {
            self.sample_disk();
        }
        if self.next_measurement().is_some_and(|next| next <= now()) {
            self.begin_measurement()?;
        }
        let tolerated = if self.disk.is_over(&self.settings) {
            SLACK
        } else {
            ALARMING
        };
        let is_alarming = self.disk.excess(&self.settings) > tolerated;
        if let Some(measurement) = self
            .disk
            .running
            .as_mut()
            .filter(|it| is_alarming && it.paused.is_none())
        {
            let moving = || {
                processes::workload()
                    .into_iter()
                    .filter(|process| process.state != 'T')
                    .collect()
            };
            measurement.paused = Some(processes::stop_all(moving));
        }
        Continue(())
    }

    fn sample_disk(&mut self) {
        let fall = self.disk.gauge.sample(&self.settings);
        self.disk.sampled = now();
        self.disk.total_growth = self.disk.total_growth.saturating_add(fall);
        // A neighbour's writing must not have this sandbox measured and paused without end.
        if fall > 0 && self.disk.excess(&self.settings) > SLACK {
            self.discount_neighbours();
        }
    }

    /// Lowers the estimate to what the sandbox itself can have written.
    fn discount_neighbours(&mut self) {
        if let Some(before) = self.disk.written
            && let Some(own) = self
                .written()
                .and_then(|written| written.checked_sub(before))
        {
            self.disk.gauge.growth = self.disk.gauge.growth.min(own);
        }
    }

    fn written(&self) -> Option<u64> {
        let keepers = self.commands.iter().map(Command::keeper_pid);
        Some(writers::total(keepers, self.settings.user)? + self.disk.allocated)
    }

    fn begin_measurement(&mut self) -> Flow {
        let is_near = self.disk.excess(&self.settings) > SLACK || !self.disk.doubtful.is_empty();
        let searches = is_near || self.disk.total_growth >= WORTH_A_SEARCH;
        let reach = if searches {
            Reach::Everywhere
        } else {
            Reach::KnownFolders
        };
        // The measurement may miss an allocation that is under way, so that stays in the estimate.
        // A caller that is waiting again has finished its last one.
        let last_granted = std::mem::take(&mut self.disk.last_granted);
        let under_way = if self.disk.doubtful.is_empty() {
            last_granted
        } else {
            0
        };
        let written = || {
            self.written()
                .map(|written| written.saturating_sub(under_way))
        };
        let mut measurement = Measurement {
            pid: None,
            began: now(),
            // What went to a folder that is not known yet stays in the estimate.
            growth: if searches {
                self.disk.gauge.growth.saturating_sub(under_way)
            } else {
                0
            },
            written: if searches {
                written()
            } else {
                self.disk.written
            },
            allocations: std::mem::take(&mut self.disk.doubtful),
            paused: None,
        };
        let suspects = || {
            self.commands
                .iter()
                .filter_map(Command::as_suspect)
                .collect::<Vec<_>>()
        };
        measurement.pid = self
            .fork(|| Job::Measure {
                reach,
                suspects: suspects(),
            })?
            .ok();
        self.disk.owed = false;
        self.disk.written_by_ended = sys::bytes_written_by_children();
        self.lookout.arm();
        if measurement.pid.is_some() {
            self.disk.running = Some(measurement);
        } else if is_near {
            // Holding every pid must not be a way past the limit.

            writers::enforce(&self.settings, reach, &suspects());
            self.conclude_measurement(measurement);
        } else {
            self.disk.last_ended = now();
        }
        Continue(())
    }

    /// Returns whether `pid` was the measuring child.
    pub(super) fn measurement_ended(&mut self, pid: Pid) -> bool {
        let Some(measurement) = self.disk.running.take_if(|it| it.pid == Some(pid)) else {
            return false;
        };
        self.conclude_measurement(measurement);
        true
    }

    fn conclude_measurement(&mut self, measurement: Measurement) {
        let disk = &mut self.disk;
        disk.last_ended = now();
        disk.last_took = now() - measurement.began;
        disk.used = last_measured();
        disk.written = measurement.written;
        disk.gauge.growth = disk.gauge.growth.saturating_sub(measurement.growth);
        disk.gauge.sample(&self.settings);
        if !measurement.allocations.is_empty() {
            self.discount_neighbours();
        }
        for allocation in measurement.allocations {
            if self.has_room_for(&allocation) {
                self.grant(allocation)
            } else {
                self.refuse(&allocation)
            }
        }
        let paused = measurement.paused.unwrap_or_default();
        match &mut self.freeze {
            Some(freeze) => freeze.stopped.extend(paused),
            None => processes::resume(paused),
        }
    }

    pub(super) fn judge_held_call(&mut self) {
        let listener = self.disk.listener.as_ref();
        if let Some(allocation) = listener.and_then(|it| Allocation::receive(it, &self.settings)) {
            self.judge(allocation);
        }
    }

    /// Only a measurement can refuse.
    pub(super) fn judge(&mut self, allocation: Allocation) {
        self.sample_disk();
        self.disk.owed = true;
        if self.has_room_for(&allocation) {
            self.grant(allocation);
        } else {
            self.disk.doubtful.push(allocation);
        }
    }

    fn has_room_for(&self, allocation: &Allocation) -> bool {
        let room = self.disk.room(&self.settings).max(0).unsigned_abs();
        let unseen: u64 = self.transfers.iter().map(|transfer| transfer.unseen).sum();
        // The slack is for the blocks in which the filesystem keeps track of the allocation.
        allocation.bytes <= room.saturating_sub(unseen + SLACK)
    }

    fn grant(&mut self, Allocation { asker, bytes }: Allocation) {
        self.disk.expect(bytes);
        match asker {
            Asker::HeldCall(id) => {
                self.disk.allocated += bytes;
                self.disk.last_granted = bytes;
                if let Some(listener) = &self.disk.listener {
                    sys::answer_call(listener, id, None);
                }
            }
            Asker::Transfer(pid) => {
                if let Some(transfer) = self
                    .transfers
                    .iter_mut()
                    .find(|transfer| transfer.pid == pid)
                {
                    transfer.unseen += bytes;
                    let _ = transfer.channel.send(&Verdict::Granted, None);
                }
            }
        }
    }

    fn refuse(&self, allocation: &Allocation) {
        match allocation.asker {
            Asker::HeldCall(id) => {
                if let Some(listener) = &self.disk.listener {
                    sys::answer_call(listener, id, Some(libc::ENOSPC));
                }
            }
            Asker::Transfer(pid) => {
                let is_host = self.disk.gauge.host_lacks(allocation.bytes + SLACK);
                let verdict = if is_host {
                    Verdict::HostIsShort
                } else {
                    Verdict::PastTheLimit
                };
                if let Some(transfer) = self.transfers.iter().find(|transfer| transfer.pid == pid) {
                    let _ = transfer.channel.send(&verdict, None);
                }
            }
        }
    }
}
