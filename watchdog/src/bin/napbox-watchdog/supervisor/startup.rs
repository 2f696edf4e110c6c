//! The two ways to start: as PID 1 of a napbox sandbox, or alone in anyone's container.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    net::{Ipv4Addr, TcpListener},
    os::unix::{
        net::{UnixListener, UnixStream},
        process::CommandExt,
    },
    path::Path,
};

use napbox_watchdog::control::{
    CONTROL, ControlFile, ETC, GATE, LIFELINE, PROXY, PROXY_PORT, Phase, SOCKET, Settings,
};
use rustix::{
    process::{getpid, setpgid},
    time::{TimerfdClockId, TimerfdFlags, timerfd_create},
};

use super::{DiskWatch, Lease, Supervisor};
use crate::{
    cgroup::{self, OomCounter},
    deadlines::Deadlines,
    identity, log,
    lookout::Lookout,
    seccomp,
    sys::{self, Signals},
    while_,
};

impl Supervisor {
    pub fn sandbox(generation: &str) -> io::Result<Self> {
        let signals = take_charge()?;
        let settings = identity::enter_sandbox(generation)?;
        let allocations = match settings.user.capable {
            true => None,
            false => seccomp::install(settings.user.uid == 0, settings.disk.is_some())
                .map_err(while_("install the seccomp filter"))?,
        };
        let mut supervisor = Self::new(signals, settings, ETC)?;
        let control = Path::new(CONTROL);
        if supervisor.settings.filtered {
            let lifeline = connect_lifeline();
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, BACKLOG)?;
            supervisor.proxy = Some((listener, lifeline.map_err(while_("reach the proxy"))?));
        }
        supervisor.lease = Lease::new(&supervisor.settings);
        supervisor.disk = DiskWatch::new(&supervisor.settings, allocations);
        supervisor.relayed = Some(listen(Path::new(GATE)).map_err(while_("listen"))?);
        // Some shared filesystems hold no sockets; the controller then uses the relay.
        supervisor.direct = listen(control).ok();
        let _ = cgroup::limits().save(control);
        Phase::Running.save(control).map_err(while_("write to the control folder"))?;
        log("started");
        if let [program, arguments @ ..] = &supervisor.settings.main[..] {
            let as_workload = || {
                identity::become_workload(supervisor.settings.user)
                    .unwrap_or_else(|_| sys::exit(crate::OWN_FAILURE));
                execute(program, arguments)
            };
            supervisor.main = Some(sys::fork()?.unwrap_or_else(as_workload));
        }
        Ok(supervisor)
    }

    pub fn alone(settings: Settings, command: &[OsString]) -> io::Result<Self> {
        let mut supervisor = Self::new(take_charge()?, settings, "/etc")?;
        if let [program, arguments @ ..] = command {
            supervisor.main = Some(sys::fork()?.unwrap_or_else(|| execute(program, arguments)));
        }
        Ok(supervisor)
    }

    fn new(signals: Signals, settings: Settings, etc: &str) -> io::Result<Self> {
        let (mut deadlines, mut lookout) = (Deadlines::default(), Lookout::new(etc));
        deadlines.apply(&settings);
        lookout.arm();
        Ok(Self {
            settings,
            deadlines,
            signals,
            timer: timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?,
            lookout,
            oom: OomCounter::open(),
            direct: None,
            relayed: None,
            callers: Vec::new(),
            commands: Vec::new(),
            main: None,
            exit_code: 0,
            proxy: None,
            tunnel: None,
            disk: DiskWatch::default(),
            lease: Lease::default(),
            freeze: None,
            postponed: Vec::new(),
            stopping: None,
        })
    }
}

const BACKLOG: i32 = 4096;

/// The proxy lives for as long as this connection does.
pub(super) fn connect_lifeline() -> io::Result<UnixStream> {
    let lifeline = UnixStream::connect(Path::new(CONTROL).join(PROXY).join(LIFELINE))?;
    lifeline.set_nonblocking(true)?;
    Ok(lifeline)
}

fn take_charge() -> io::Result<Signals> {
    // Stopping signals every process in sight, which anywhere else would be the user's whole session.
    if !getpid().is_init() {
        return Err(io::Error::other(
            "not PID 1; make it the container's entrypoint, and run without --init",
        ));
    }
    let signals = Signals::trap();
    sys::default_signal_dispositions();
    signals
}

fn listen(folder: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(folder.join(SOCKET));
    let listener = UnixListener::bind(folder.join(SOCKET))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn execute<T: AsRef<OsStr>>(program: &T, arguments: &[T]) -> ! {
    // In the terminal's foreground group the command gets Ctrl-C once, not also through us.
    let _ = setpgid(None, None);
    let _ = rustix::termios::tcsetpgrp(io::stdin(), getpid());
    sys::unblock_signals();
    let error = std::process::Command::new(program).args(arguments).exec();
    log(&format!("cannot run {}: {error}", program.as_ref().display()));
    sys::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
