//! A spare's life: claimed by a connection, emptied and reset when that closes, and claimed again.

use std::{ops::ControlFlow::Continue, os::unix::net::UnixStream, time::Duration};

use napbox_protocol::{
    messages::{Reply, StopReason},
    settings::{Settings, Spare},
};
use rustix::process::Pid;

use super::{Flow, Job, Supervisor};
use crate::{
    channel::{has_hung_up, reply},
    deadlines::now,
    processes,
    reset::Pristine,
    sys,
};

/// How often to look whether the killed processes have gone. Those that are our children wake us
/// sooner.
const EMPTYING_POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Lease {
    state: State,
    /// A client that is next as soon as the reset is done.
    next: Option<UnixStream>,
    /// There is none if the spare cannot be reset.
    pristine: Option<Pristine>,
    /// With less lifetime left than this, the spare stops rather than start a run that it might cut
    /// short.
    margin: Duration,
}

#[derive(Default)]
enum State {
    #[default]
    NotASpare,
    AwaitingCreator,
    Free,
    Held(UnixStream),
    Emptying,
    Resetting(Pid),
}

impl Lease {
    pub fn new(settings: &Settings) -> Self {
        let Some(spare) = settings.spare else {
            return Self::default();
        };
        let pristine = (spare == Spare::Reusable)
            .then(|| Pristine::record(settings))
            .flatten();
        let lifetime = settings
            .expires
            .unwrap_or_default()
            .saturating_sub(napbox_protocol::control::wall_clock());
        Self {
            state: State::AwaitingCreator,
            next: None,
            pristine,
            margin: lifetime * 3 / 4,
        }
    }

    pub fn holder(&self) -> Option<&UnixStream> {
        if let State::Held(holder) = &self.state {
            Some(holder)
        } else {
            None
        }
    }

    pub fn is_in_use(&self) -> bool {
        matches!(
            self.state,
            State::Held(_) | State::Emptying | State::Resetting(_)
        )
    }

    pub fn is_resetting(&self) -> bool {
        matches!(self.state, State::Emptying | State::Resetting(_))
    }

    pub fn next_check(&self) -> Option<Duration> {
        matches!(self.state, State::Emptying).then(|| now() + EMPTYING_POLL)
    }

    pub fn into_pristine(self) -> Option<Pristine> {
        self.pristine
    }
}

impl Supervisor {
    pub(super) fn claim(&mut self, client: UnixStream, creator: bool) {
        self.check_lease();
        let too_old = self
            .deadlines
            .lifetime()
            .is_some_and(|end| end < now() + self.lease.margin);
        match self.lease.state {
            State::Free if too_old => {
                self.begin_stop(StopReason::Lifetime);
                reply(&client, &Reply::Stopping);
            }
            State::AwaitingCreator if !creator => reply(&client, &Reply::Taken),
            State::Free | State::AwaitingCreator => {
                reply(&client, &Reply::Done);
                self.lease.state = State::Held(client);
            }
            State::Emptying | State::Resetting(_) if self.lease.next.is_none() => {
                self.lease.next = Some(client)
            }
            _ => reply(&client, &Reply::Taken),
        }
    }

    /// Ends the claim if its holder has gone.
    pub(super) fn check_lease(&mut self) {
        if self.lease.holder().is_some_and(has_hung_up) {
            self.lease.state = State::Emptying;
        }
    }

    pub(super) fn advance_lease(&mut self) -> Flow {
        if !matches!(self.lease.state, State::Emptying) {
            return Continue(());
        }
        // Keepers go by themselves once their trees have; the tunnel may hold the last run's
        // connections.
        let occupied = !processes::workload().is_empty();
        if occupied {
            processes::kill_all(processes::workload);
        }
        if let Some(tunnel) = &self.tunnel {
            sys::kill(tunnel.pid.as_raw_pid(), libc::SIGKILL);
        }
        if self.lease.pristine.is_none() {
            self.discard();
        } else if !occupied
            && self.tunnel.is_none()
            && self.commands.iter().all(|command| !command.alive)
        {
            match self.fork(|| Job::Reset)? {
                Ok(child) => self.lease.state = State::Resetting(child),
                Err(_) => self.discard(),
            }
            return Continue(());
        }
        self.advance_stop()
    }

    /// Returns whether `pid` was the resetting child.
    pub(super) fn reset_ended(&mut self, pid: Pid, code: i32) -> bool {
        if !matches!(self.lease.state, State::Resetting(child) if child == pid) {
            return false;
        }
        if code != 0 || self.stopping.is_some() {
            self.discard();
            return true;
        }
        self.lease.state = State::Free;
        self.restarts.clear();
        self.look_around();
        self.mark_active();
        if let Some(next) = self.lease.next.take() {
            self.claim(next, false);
        }
        true
    }

    fn discard(&mut self) {
        self.lease.state = State::NotASpare;
        self.lease.next = None;
        self.begin_stop(StopReason::Requested);
    }
}
