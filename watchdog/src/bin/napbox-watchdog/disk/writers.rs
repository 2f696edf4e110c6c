//! Who has written, by the kernel's counters for each process.

use std::{fs, io, iter::Sum, thread, time::Duration};

use napbox_protocol::{
    messages::Cause,
    settings::{Settings, User},
};

use super::{
    SLACK,
    meter::{Meter, Reach, last_measured},
};
use crate::{
    channel::Channel,
    identity,
    keeper::Order,
    log,
    processes::{self, Process},
};

/// How long killed writers get to die before their last bytes are measured.
const DYING: Duration = Duration::from_millis(20);

/// A command, as the measuring child knows it.
pub struct Suspect {
    pub keeper: i32,
    pub channel: Channel,
}

impl Suspect {
    fn tree(&self) -> Vec<Process> {
        processes::split_by_ancestor([self.keeper]).descendants
    }

    /// Even a way of writing that no counter shows takes CPU time.
    fn has_worked(&self) -> bool {
        self.tree().iter().any(|process| !process.cpu.is_zero())
    }
}

/// A process's counters include those of the children that it has reaped.
#[derive(Clone, Copy, Default)]
struct Written {
    /// Bytes bound for a disk. Some filesystems, and gVisor, do not count them.
    to_disk: u64,
    /// Bytes that were passed to any kind of `write`.
    anywhere: u64,
}

impl Sum for Written {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            to_disk: sum.to_disk + part.to_disk,
            anywhere: sum.anywhere + part.anywhere,
        })
    }
}

/// `None` if the process hides its counters.
fn written_by(pid: i32) -> Option<Written> {
    let text = match fs::read_to_string(format!("/proc/{pid}/io")) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return None,
        text => text.unwrap_or_default(),
    };
    let field = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.parse().ok())
            .unwrap_or(0)
    };
    Some(Written {
        to_disk: field("write_bytes: "),
        anywhere: field("wchar: "),
    })
}

/// Of our own processes, and of the workload's.
fn written(own: &[i32], workload: &[Process], user: User) -> Option<Written> {
    // The kernel shows a process's counters only to one that uses every capability that the other
    // holds.
    let own: Written =
        identity::fully_capable(|| own.iter().map(|pid| written_by(*pid)).sum::<Option<_>>())?;
    let theirs = || {
        workload
            .iter()
            .map(|process| written_by(process.pid))
            .sum::<Option<Written>>()
    };
    Some([own, identity::as_owner(user, theirs)?].into_iter().sum())
}

/// An upper bound on all that the sandbox has written since it started, if one is to be had.
pub fn total(keepers: impl Iterator<Item = i32>, user: User) -> Option<u64> {
    let own: Vec<i32> = keepers.chain([1]).collect();
    let written = written(&own, &processes::workload(), user)?;
    Some(written.to_disk + written.anywhere).filter(|total| *total > 0)
}

/// Whether the children that this process has reaped could have written a file of this size.
pub fn may_have_written(bytes: u64, user: User) -> bool {
    let own = rustix::process::getpid().as_raw_pid();
    // Deleting files counts for the first, and printing for the second.
    written(&[own], &[], user)
        .is_some_and(|written| written.to_disk >= bytes && written.anywhere >= bytes)
}

/// Measures, and if the sandbox has grown past its room, kills those who filled it.
pub fn enforce(settings: &Settings, reach: Reach, suspects: &[Suspect]) {
    let Some(meter) = Meter::take(settings) else {
        return;
    };
    let before = last_measured();
    let used = meter.measure(reach);
    if !meter.has_overfilled(before, used) {
        return;
    }
    let writers = match writers_among(suspects, settings.user) {
        Some(writers) => writers,
        // The writer may have ended. One that has not is found out by its next growth.
        None if meter.room(before) >= 0 => return,
        None => suspects
            .iter()
            .filter(|suspect| suspect.has_worked())
            .collect(),
    };
    log("the disk limit is passed; stopping the commands that wrote");
    for writer in writers {
        let _ = writer.channel.send(&Order::Kill(Cause::Disk), None);
    }
    // Those of no command: the engine's exec has a parent outside, and an orphan has PID 1.
    processes::kill_all(|| processes::split_by_ancestor([0, 1]).descendants);
    // What they wrote during the measurement would otherwise be laid at the door of those who are
    // left.
    thread::sleep(DYING);
    meter.measure(reach);
}

/// Those who wrote at least a tenth as much as the busiest, unless the counters point at nobody.
fn writers_among(suspects: &[Suspect], user: User) -> Option<Vec<&Suspect>> {
    let of_tree = |suspect: &Suspect| written(&[suspect.keeper], &suspect.tree(), user);
    let counters: Vec<Option<Written>> = suspects.iter().map(of_tree).collect();
    let counts_disk = counters
        .iter()
        .flatten()
        .any(|written| written.to_disk > SLACK);
    let bytes = |written: &Written| {
        if counts_disk {
            written.to_disk
        } else {
            written.anywhere
        }
    };
    let most = counters.iter().flatten().map(bytes).max().unwrap_or(0);
    if most <= SLACK {
        return None;
    }
    let is_writer = |written: &Option<Written>| written.is_none_or(|it| bytes(&it) >= most / 10);
    let writers = suspects
        .iter()
        .zip(&counters)
        .filter(|(_, written)| is_writer(written));
    Some(writers.map(|(suspect, _)| suspect).collect())
}
