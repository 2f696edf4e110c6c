//! PID 1's loop. It alone reaps orphans and decides when to stop, and it never waits on a client.

mod children;
mod disk;
mod freeze;
mod lease;
mod requests;
mod startup;
mod stop;

use std::{
    net::TcpListener,
    ops::ControlFlow::{self, Break, Continue},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    time::Duration,
};

use napbox_watchdog::{
    control::Settings,
    frame::Inbox,
    poller::Poller,
    protocol::{CommandInfo, StopReason},
};
use rustix::{
    process::Pid,
    time::{Itimerspec, TimerfdTimerFlags, timerfd_settime},
};

use self::{
    children::{Command, Job},
    disk::DiskWatch,
    freeze::Freeze,
    lease::Lease,
    stop::Stopping,
};
use crate::{
    cgroup::OomCounter,
    channel::Channel,
    deadlines::{Deadlines, now},
    lookout::Lookout,
    sys::{self, Signals},
};

/// How often to look again where the kernel cannot tell when a stranger ends.
const FALLBACK_POLL: Duration = Duration::from_millis(100);

pub struct Supervisor {
    settings: Settings,
    deadlines: Deadlines,
    signals: Signals,
    timer: OwnedFd,
    lookout: Lookout,
    oom: OomCounter,
    /// The host's socket and the relay's. There are none when the watchdog serves alone.
    direct: Option<UnixListener>,
    relayed: Option<UnixListener>,
    /// Connections whose request has not arrived yet.
    callers: Vec<(UnixStream, Inbox)>,
    /// Commands that arrived during a freeze.
    postponed: Vec<(UnixStream, CommandInfo)>,
    commands: Vec<Command>,
    /// The command given on our own command line, and its status once it has ended.
    main: Option<Pid>,
    exit_code: i32,
    /// The port that leads to the proxy, and the connection that keeps the proxy alive.
    proxy: Option<(TcpListener, UnixStream)>,
    tunnel: Option<(Pid, Channel)>,
    disk: DiskWatch,
    lease: Lease,
    freeze: Option<Freeze>,
    stopping: Option<Stopping>,
}

/// `Break` leaves the loop: PID 1 in order to exit, or a forked child in order to do its job.
type Flow = ControlFlow<Job>;

enum Ready {
    Signals,
    Timer,
    Stranger,
    Notes,
    Lease,
    Thaw,
    Allocation,
    Proxy,
    Direct,
    Relayed,
    Caller,
}

impl Supervisor {
    /// Returns the status to exit with, in PID 1 and in each child that it forks.
    pub fn run(mut self) -> i32 {
        loop {
            if let Break(job) = self.turn() {
                return job.run(self);
            }
        }
    }

    fn turn(&mut self) -> Flow {
        self.check_deadlines();
        self.advance_stop()?;
        self.advance_lease()?;
        self.advance_disk_watch()?;
        self.advance_freeze()?;
        self.set_timer();

        let mut poller = Poller::default();
        poller.readable(Some(&self.signals), Ready::Signals);
        poller.readable(Some(&self.timer), Ready::Timer);
        poller.readable(self.lookout.stranger.as_ref(), Ready::Stranger);
        for command in self.commands.iter().filter(|command| command.alive) {
            poller.readable(Some(&command.channel), Ready::Notes);
        }
        poller.readable(self.lease.holder(), Ready::Lease);
        poller.readable(self.freeze.as_ref().map(|freeze| &freeze.holder), Ready::Thaw);
        poller.readable(self.proxy.as_ref().filter(|_| self.tunnel.is_none()).map(|it| &it.0), Ready::Proxy);
        poller.readable(self.disk.listener.as_ref(), Ready::Allocation);
        poller.readable(self.direct.as_ref(), Ready::Direct);
        poller.readable(self.relayed.as_ref(), Ready::Relayed);
        for (caller, _) in &self.callers {
            poller.readable(Some(caller), Ready::Caller);
        }
        for (ready, _) in poller.wait(None) {
            match ready {
                Ready::Signals => self.take_signals(),
                Ready::Timer if self.lookout.occupied && self.lookout.stranger.is_none() => {
                    self.stranger_left()
                }
                Ready::Stranger => self.stranger_left(),
                Ready::Notes => self.take_notes(),
                Ready::Lease => self.check_lease(),
                Ready::Thaw => self.thaw(),
                Ready::Allocation => self.judge_allocation(),
                Ready::Proxy => self.serve_proxy_port()?,
                Ready::Direct => self.accept(false),
                Ready::Relayed => self.accept(true),
                Ready::Timer | Ready::Caller => {}
            }
        }
        self.serve_callers()
    }

    fn has_work(&self) -> bool {
        self.main.is_some()
            || self.freeze.is_some()
            || self.lease.is_in_use()
            || self.commands.iter().any(|command| command.alive)
    }

    fn is_busy(&self) -> bool {
        self.has_work() || self.lookout.occupied
    }

    /// Restarts the idle clock.
    fn mark_active(&mut self) {
        self.deadlines.touch();
        self.disk.owed = true;
        if !self.has_work() {
            self.lookout.arm();
        }
    }

    fn stranger_left(&mut self) {
        self.look_around();
        self.mark_active();
    }

    /// While there is work of ours, strangers change nothing, and a scan would only find that work.
    fn look_around(&mut self) {
        if self.has_work() {
            (self.lookout.occupied, self.lookout.stranger) = (false, None);
        } else {
            self.lookout.look();
        }
    }

    /// The deadline that has passed, after a last look for strangers.
    fn due(&mut self) -> Option<StopReason> {
        self.deadlines.due(self.is_busy(), now())?;
        self.look_around();
        if !self.is_busy() && self.lookout.missed_a_visit() {
            self.mark_active();
        }
        self.deadlines.due(self.is_busy(), now())
    }

    fn check_deadlines(&mut self) {
        if self.settings.self_stop
            && self.stopping.is_none()
            && let Some(reason) = self.due()
        {
            self.begin_stop(reason);
        }
    }

    fn set_timer(&self) {
        let deadline = match &self.stopping {
            Some(stopping) => Some(stopping.until),
            None => self.deadlines.next(self.is_busy()).filter(|_| self.settings.self_stop),
        };
        let poll = (self.lookout.occupied && self.lookout.stranger.is_none()).then(|| now() + FALLBACK_POLL);
        let next = [
            deadline,
            poll,
            self.next_disk_check(),
            self.lease.next_check(),
            self.freeze.as_ref().and_then(Freeze::next_check),
        ]
        .into_iter()
        .flatten()
        .min();
        // Zero disarms the timer, and setting it clears an expiry that was not read.
        let next = next.map(|next| next.max(Duration::from_nanos(1)));
        let it_value = next.and_then(|next| next.try_into().ok()).unwrap_or_default();
        let time = Itimerspec { it_interval: Default::default(), it_value };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &time);
    }

    fn take_signals(&mut self) {
        while let Some(signal) = self.signals.next() {
            match (signal, self.main) {
                (libc::SIGCHLD, _) => self.reap(),
                (libc::SIGIO, _) => self.look_around(),
                (libc::SIGTERM, _) | (libc::SIGINT | libc::SIGHUP, None) => {
                    self.begin_stop(StopReason::Requested)
                }
                // These are about our own use of a pipe or the terminal.
                (libc::SIGPIPE | libc::SIGTTIN | libc::SIGTTOU, _) | (_, None) => {}
                (_, Some(main)) => sys::kill(main.as_raw_pid(), signal),
            }
        }
    }

    /// Forks. The child leaves the loop with `job`; PID 1 gets the child's pid, or the error.
    fn fork(&mut self, job: impl FnOnce() -> Job) -> ControlFlow<Job, std::io::Result<Pid>> {
        match sys::fork().transpose() {
            None => Break(job()),
            Some(result) => Continue(result),
        }
    }
}
