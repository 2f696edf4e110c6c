//! Whether the sandbox is busy, when it is due to stop, and the status that tells of both.

use std::{path::Path, time::Duration};

use napbox_protocol::{
    control::{CONTROL, ControlFile, DiskUse},
    messages::{LiveCommand, Status, StopReason, Usage},
};

use super::{Command, Supervisor};
use crate::{
    cgroup,
    channel::has_hung_up,
    deadlines::now,
    keeper::Tree,
    processes::{self, Process},
};

/// How many commands a status lists, so that it fits a socket's buffer.
const LISTED_COMMANDS: usize = 512;
const LISTED_STRANGERS: usize = 16;
/// What a status calls the work that has no command line.
const FILE_CALL: &str = "a file call";

impl Supervisor {
    pub(super) fn has_work(&self) -> bool {
        self.main.is_some()
            || self.freeze.is_some()
            || self.lease.is_in_use()
            || self.has_file_work()
            || self.commands.iter().any(Command::is_work)
    }

    fn has_file_work(&self) -> bool {
        !self.holds.is_empty() || self.transfers.iter().any(|transfer| transfer.is_working)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.has_work() || self.lookout.occupied
    }

    pub(super) fn residents(&self) -> impl Iterator<Item = &Command> {
        self.commands
            .iter()
            .filter(|command| command.alive && command.is_resident)
    }

    /// Restarts the idle clock.
    pub(super) fn mark_active(&mut self) {
        self.deadlines.touch();
        self.disk.owed = true;
        if !self.has_work() {
            self.lookout.arm();
        }
    }

    pub(super) fn release_holds(&mut self) {
        if self
            .holds
            .extract_if(.., |holder| has_hung_up(holder))
            .count()
            > 0
        {
            self.mark_active();
        }
    }

    pub(super) fn stranger_left(&mut self) {
        self.look_around();
        self.mark_active();
    }

    /// While there is work of ours, strangers change nothing, and a scan would only find that work.
    pub(super) fn look_around(&mut self) {
        let strangers = if self.has_work() {
            Vec::new()
        } else {
            self.strangers()
        };
        self.lookout.watch(strangers.first());
    }

    /// The processes that no command or file call accounts for.
    fn strangers(&self) -> Vec<Process> {
        let keepers = self.commands.iter().map(Command::keeper_pid);
        let mut strangers = processes::split_by_ancestor(keepers).others;
        strangers.retain(|process| {
            self.transfers
                .iter()
                .all(|it| it.pid.as_raw_pid() != process.pid)
        });
        for resident in self.residents() {
            let tree = Tree::of(resident.keeper_pid(), &self.settings);
            strangers.retain(|process| !tree.has_mark(process));
        }
        strangers
    }

    /// The deadline that has passed, after a last look for strangers.
    pub(super) fn due(&mut self) -> Option<StopReason> {
        self.deadlines.due(self.is_busy(), now())?;
        self.look_around();
        // Residents take new pids too.
        if !self.is_busy() && self.settings.residents.is_empty() && self.lookout.missed_a_visit() {
            self.mark_active();
        }
        self.deadlines.due(self.is_busy(), now())
    }

    /// The part of the status that takes no system call.
    pub(super) fn clock_status(&self) -> Status {
        let left =
            |deadline: Option<Duration>| deadline.map(|deadline| deadline.saturating_sub(now()));
        Status {
            busy: self.is_busy(),
            idle_left: left(self.deadlines.idle()).filter(|_| !self.is_busy()),
            lifetime_left: left(self.deadlines.lifetime()),
            hard_left: left(self.deadlines.hard()),
            ..Status::default()
        }
    }

    pub(super) fn status(&mut self) -> Status {
        // A client that has seen its work end must not find it running.
        self.take_notes();
        self.check_lease();
        self.release_holds();
        self.look_around();
        let live = |command: &Command| LiveCommand {
            info: command.info.clone(),
            first_exited: command.first_exited,
        };
        let strangers = if self.is_busy() {
            self.strangers()
        } else {
            Vec::new()
        };
        let names = strangers
            .into_iter()
            .map(|process| process.name)
            .take(LISTED_STRANGERS);
        Status {
            commands: self
                .commands
                .iter()
                .filter(|it| it.is_work())
                .map(live)
                .take(LISTED_COMMANDS)
                .collect(),
            residents: self
                .residents()
                .map(|resident| resident.info.clone())
                .collect(),
            strangers: names
                .chain(self.has_file_work().then(|| FILE_CALL.into()))
                .collect(),
            memory_used: cgroup::memory_used(),
            usage: Usage {
                disk: DiskUse::load(Path::new(CONTROL)).ok().map(|disk| disk.used),
                cpu: cgroup::cpu_time(),
                memory_peak: cgroup::memory_peak(),
            },
            ..self.clock_status()
        }
    }
}
