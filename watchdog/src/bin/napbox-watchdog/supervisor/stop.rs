//! Stopping: TERM to everything, KILL after the grace, and exit the moment the last process has
//! gone.

use std::{
    ops::ControlFlow::{Break, Continue},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use napbox_protocol::{
    control::{CONTROL, ControlFile, Phase},
    messages::StopReason,
};

use super::{Flow, Job, Supervisor};
use crate::{deadlines::now, keeper::Order, log, processes, sys};

/// How long keepers get to record their commands' ends after the KILL.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Stopping {
    pub until: Duration,
    killed: bool,
    /// Clients that learn of our exit by the end of their connection.
    pub waiting: Vec<UnixStream>,
}

impl Supervisor {
    pub(super) fn begin_stop(&mut self, reason: StopReason) {
        if self.stopping.is_some() {
            return;
        }
        log(&format!("stopping: {reason}"));
        if self.relayed.is_some() {
            let _ = Phase::Stopped(reason).save(Path::new(CONTROL));
        }
        self.thaw();
        self.order_all(&Order::Stopping(reason));
        self.terminate_all();
    }

    pub(super) fn terminate_all(&mut self) {
        if self.stopping.is_none() {
            // A VMM is told alone, as its helpers must outlast the guest's own stop.
            let vmm = self.main.filter(|_| !self.settings.main.is_empty());
            sys::kill(vmm.map_or(-1, |pid| pid.as_raw_pid()), libc::SIGTERM);
            // A stopped process could not act on it.
            sys::kill(-1, libc::SIGCONT);
            self.stopping = Some(Stopping {
                until: now() + self.settings.grace,
                killed: false,
                waiting: Vec::new(),
            });
        }
    }

    pub(super) fn advance_stop(&mut self) -> Flow {
        let Some(stopping) = &mut self.stopping else {
            return Continue(());
        };
        let overdue = now() >= stopping.until;
        if overdue && stopping.killed {
            return Break(Job::Exit);
        }
        if overdue {
            processes::kill_all(processes::workload);
            stopping.killed = true;
            stopping.until = now() + LAST_WORDS;
        }
        if self.main.is_none() && self.commands.is_empty() && self.historians.is_empty() {
            self.lookout.watch(processes::workload().first());
            if !self.lookout.occupied {
                return Break(Job::Exit);
            }
        }
        Continue(())
    }
}
