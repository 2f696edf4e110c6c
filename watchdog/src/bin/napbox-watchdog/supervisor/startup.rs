//! The two ways to start: as PID 1 of a napbox sandbox, or alone in anyone's container.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{net::UnixListener, process::CommandExt},
    path::Path,
};

use napbox_protocol::{
    control::{CONTROL, ControlFile, ETC, GATE, Phase, SOCKET},
    settings::Settings,
};
use rustix::{
    process::{getpid, setpgid},
    time::{TimerfdClockId, TimerfdFlags, timerfd_create},
};

use super::Supervisor;
use crate::{
    cgroup::OomCounter,
    context,
    deadlines::Deadlines,
    identity, log,
    lookout::Lookout,
    sys::{self, Signals},
};

impl Supervisor {
    /// It takes no work until it is configured.
    pub fn sandbox(settings: Settings) -> io::Result<Self> {
        let signals = take_charge()?;
        identity::enter_sandbox()?;
        let mut supervisor = Self::new(signals, settings, ETC)?;
        let control = Path::new(CONTROL);
        supervisor.relayed = Some(listen(Path::new(GATE)).map_err(context("listen"))?);
        // Some shared filesystems hold no sockets; the controller then uses the relay.
        supervisor.direct = listen(control).ok();
        Phase::Running
            .save(control)
            .map_err(context("write to the control folder"))?;
        log("started");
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
        let mut deadlines = Deadlines::default();
        deadlines.apply(&settings);
        let mut lookout = Lookout::new(etc);
        lookout.arm();
        Ok(Self {
            settings,
            is_configured: false,
            deadlines,
            signals,
            timer: timerfd_create(
                TimerfdClockId::Boottime,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?,
            lookout,
            oom: OomCounter::open(),
            direct: None,
            relayed: None,
            callers: Vec::new(),
            postponed: Vec::new(),
            holds: Vec::new(),
            commands: Vec::new(),
            transfers: Vec::new(),
            historians: Vec::new(),
            restarts: Vec::new(),
            main: None,
            exit_code: 0,
            proxy: None,
            tunnel: None,
            disk: Default::default(),
            lease: Default::default(),
            freeze: None,
            stopping: None,
        })
    }
}

fn take_charge() -> io::Result<Signals> {
    // Stopping signals every process in sight, which anywhere else would be the user's whole
    // session.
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

pub(super) fn execute<T: AsRef<OsStr>>(program: &T, arguments: &[T]) -> ! {
    // In the terminal's foreground group the command gets Ctrl-C once, not also through us.
    let _ = setpgid(None, None);
    let _ = rustix::termios::tcsetpgrp(io::stdin(), getpid());
    sys::unblock_signals();
    let error = std::process::Command::new(program).args(arguments).exec();
    log(&format!(
        "cannot run {}: {error}",
        program.as_ref().display()
    ));
    sys::exit(if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    })
}
