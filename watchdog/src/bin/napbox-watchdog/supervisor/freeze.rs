//! Holding the workload still for a checkpoint. The deadlines run on, and the client's death thaws it.

use std::{ops::ControlFlow::Continue, os::unix::net::UnixStream, time::Duration};

use napbox_watchdog::protocol::Reply;

use super::{Flow, Supervisor};
use crate::{channel::reply, deadlines::now, processes, sys};

const LOOK_AGAIN: Duration = Duration::from_millis(2);
/// A parent in vfork sleeps until its child execs, so once that child is stopped it never will be.
const UNINTERRUPTIBLE_AFTER: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

pub struct Freeze {
    pub holder: UnixStream,
    /// Those that we stopped, parents first. One that was stopped already stays so.
    pub stopped: Vec<i32>,
    /// When it began, until all are still.
    pending: Option<Duration>,
}

impl Freeze {
    pub fn next_check(&self) -> Option<Duration> {
        self.pending.map(|_| now() + LOOK_AGAIN)
    }
}

impl Supervisor {
    pub(super) fn begin_freeze(&mut self, client: UnixStream) {
        // Clients take turns under the sandbox's lock, so an earlier one has gone.
        self.thaw();
        self.freeze = Some(Freeze { holder: client, stopped: Vec::new(), pending: Some(now()) });
    }

    pub(super) fn advance_freeze(&mut self) -> Flow {
        match &mut self.freeze {
            Some(Freeze { holder, stopped, pending: pending @ Some(_) }) => {
                let waited = now() - pending.unwrap_or_default();
                let is_still =
                    |state| matches!(state, 'T' | 't') || (state == 'D' && waited > UNINTERRUPTIBLE_AFTER);
                let moving: Vec<_> =
                    processes::workload().into_iter().filter(|it| !is_still(it.state)).collect();
                for process in &moving {
                    sys::kill(process.pid, libc::SIGSTOP);
                    stopped.extend((!stopped.contains(&process.pid)).then_some(process.pid));
                }
                if moving.is_empty() || waited > GIVE_UP_AFTER {
                    let failed = Reply::Failed("the sandbox's processes cannot be held still".into());
                    reply(holder, if moving.is_empty() { &Reply::Done } else { &failed });
                    *pending = None;
                }
            }
            Some(_) => {}
            None => {
                while let Some((client, info)) = self.postponed.pop().filter(|_| self.stopping.is_none()) {
                    self.start_command(client, info)?;
                }
            }
        }
        Continue(())
    }

    pub(super) fn thaw(&mut self) {
        if let Some(freeze) = self.freeze.take() {
            processes::resume(freeze.stopped);
            self.mark_active();
        }
    }
}
