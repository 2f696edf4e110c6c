//! PID 1's loop. It alone reaps orphans and decides when to stop, and it never waits on a client.

mod activity;
mod children;
mod configure;
mod disk;
mod freeze;
mod lease;
mod requests;
mod residents;
mod startup;
mod stop;
mod transfers;

use std::{
    ops::ControlFlow::{self, Break},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    time::Duration,
};

use napbox_protocol::{
    messages::StopReason,
    poller::{Event, Poller},
    settings::Settings,
};
use rustix::{
    process::Pid,
    time::{Itimerspec, TimerfdTimerFlags, timerfd_settime},
};

use self::{
    children::{Child, Command, Job},
    configure::Proxy,
    disk::DiskWatch,
    freeze::Freeze,
    lease::Lease,
    requests::{Caller, Postponed},
    residents::Restart,
    stop::Stopping,
    transfers::Transfer,
};
use crate::{
    cgroup::OomCounter,
    deadlines::{Deadlines, now},
    lookout::Lookout,
    sys::{self, Signals},
};

/// How often to look again where the kernel cannot tell when a stranger ends.
const FALLBACK_POLL: Duration = Duration::from_millis(100);

pub struct Supervisor {
    settings: Settings,
    /// Whether the settings are a controller's, and not those of the command line.
    is_configured: bool,
    deadlines: Deadlines,
    signals: Signals,
    timer: OwnedFd,
    lookout: Lookout,
    oom: OomCounter,
    /// The host's socket and the relay's. There are none when the watchdog serves alone.
    direct: Option<UnixListener>,
    relayed: Option<UnixListener>,
    callers: Vec<Caller>,
    postponed: Vec<Postponed>,
    /// Connections that keep the sandbox busy.
    holds: Vec<UnixStream>,
    commands: Vec<Command>,
    transfers: Vec<Transfer>,
    /// The children that are sending the journal.
    historians: Vec<Pid>,
    restarts: Vec<Restart>,
    /// The program that we exit with, and the status to exit with.
    main: Option<Pid>,
    exit_code: i32,
    proxy: Option<Proxy>,
    tunnel: Option<Child>,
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
    Hold,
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
        self.advance_residents()?;
        self.set_timer();
        for event in self.wait() {
            match event.token {
                Ready::Signals => self.take_signals(),
                Ready::Timer if self.lookout.needs_polling() => self.stranger_left(),
                Ready::Stranger => self.stranger_left(),
                Ready::Notes => self.take_notes(),
                Ready::Lease => self.check_lease(),
                Ready::Hold => self.release_holds(),
                Ready::Thaw => self.thaw(),
                Ready::Allocation => self.judge_held_call(),
                Ready::Proxy => self.serve_proxy_port()?,
                Ready::Direct => self.accept_direct(),
                Ready::Relayed => self.accept_relayed(),
                Ready::Timer | Ready::Caller => {}
            }
        }
        self.serve_callers()
    }

    fn wait(&self) -> Vec<Event<Ready>> {
        let mut poller = Poller::default();
        poller.readable(Some(&self.signals), Ready::Signals);
        poller.readable(Some(&self.timer), Ready::Timer);
        poller.readable(self.lookout.stranger.as_ref(), Ready::Stranger);
        for command in self.commands.iter().filter(|command| command.alive) {
            poller.readable(Some(&command.channel), Ready::Notes);
        }
        for transfer in self.transfers.iter().filter(|transfer| transfer.is_working) {
            poller.readable(Some(&transfer.channel), Ready::Notes);
        }
        for holder in &self.holds {
            poller.readable(Some(holder), Ready::Hold);
        }
        poller.readable(self.lease.holder(), Ready::Lease);
        poller.readable(
            self.freeze.as_ref().map(|freeze| &freeze.holder),
            Ready::Thaw,
        );
        if self.tunnel.is_none() {
            poller.readable(
                self.proxy.as_ref().map(|proxy| &proxy.listener),
                Ready::Proxy,
            );
        }
        poller.readable(self.disk.listener.as_ref(), Ready::Allocation);
        poller.readable(self.direct.as_ref(), Ready::Direct);
        poller.readable(self.relayed.as_ref(), Ready::Relayed);
        for caller in &self.callers {
            poller.readable(Some(&caller.client), Ready::Caller);
        }
        poller.wait(None)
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
            None => self
                .deadlines
                .next(self.is_busy())
                .filter(|_| self.settings.self_stop),
        };
        let wake_ups = [
            deadline,
            self.lookout.needs_polling().then(|| now() + FALLBACK_POLL),
            self.next_disk_check(),
            self.next_resident_start(),
            self.lease.next_check(),
            self.freeze.as_ref().and_then(Freeze::next_check),
        ];
        // Zero disarms the timer, and setting it clears an expiry that was not read.
        let next = wake_ups
            .into_iter()
            .flatten()
            .min()
            .map(|next| next.max(Duration::from_nanos(1)));
        let it_value = next
            .and_then(|next| next.try_into().ok())
            .unwrap_or_default();
        let time = Itimerspec {
            it_interval: Default::default(),
            it_value,
        };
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
}
