//! Holding the workload still for a checkpoint. The deadlines run on, and the client's death thaws
//! it.

use std::{ops::ControlFlow::Continue, os::unix::net::UnixStream, time::Duration};

use napbox_protocol::messages::Reply;

use super::{Flow, Postponed, Supervisor};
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

    /// Stops what still moves, and tells the holder once nothing does.
    fn hold_still(&mut self) {
        let Some(began) = self.pending else { return };
        let waited = now() - began;
        let is_still =
            |state| matches!(state, 'T' | 't') || (state == 'D' && waited > UNINTERRUPTIBLE_AFTER);
        let mut moving = processes::workload();
        moving.retain(|process| !is_still(process.state));
        for process in &moving {
            sys::kill(process.pid, libc::SIGSTOP);
            if !self.stopped.contains(&process.pid) {
                self.stopped.push(process.pid);
            }
        }
        let answer = if moving.is_empty() {
            Reply::Done
        } else if waited > GIVE_UP_AFTER {
            Reply::Failed("the sandbox's processes cannot be held still".into())
        } else {
            return;
        };
        reply(&self.holder, &answer);
        self.pending = None;
    }
}

impl Supervisor {
    pub(super) fn begin_freeze(&mut self, client: UnixStream) {
        // Clients take turns under the sandbox's lock, so an earlier one has gone.
        self.thaw();
        self.freeze = Some(Freeze {
            holder: client,
            stopped: Vec::new(),
            pending: Some(now()),
        });
    }

    pub(super) fn advance_freeze(&mut self) -> Flow {
        if let Some(freeze) = &mut self.freeze {
            freeze.hold_still();
            return Continue(());
        }
        while let Some(Postponed { client, request }) = self.postponed.pop() {
            self.serve(client, request)?;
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
