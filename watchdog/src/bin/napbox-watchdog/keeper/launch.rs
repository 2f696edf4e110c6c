//! Starting a command's first process.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    process::Command,
};

use napbox_protocol::{
    frame,
    messages::{Launch, LaunchError, REPORT_FD, Step},
    settings::{Settings, User},
};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, ioctl_tiocsctty, set_parent_process_death_signal, setsid},
    stdio,
};

use super::stdio::Stdio;
use crate::{disk::throttle::Throttle, identity, sys};

pub struct Child {
    pub pid: Pid,
    pub starting: File,
    pub stdio: Stdio,
    pub report: Option<File>,
}

fn at<E: Into<io::Error>>(step: Step) -> impl Fn(E) -> LaunchError {
    move |error| LaunchError {
        step,
        errno: error.into().raw_os_error().unwrap_or(libc::EINVAL),
    }
}

/// Forks rather than vforks: the workload could stop the child before its exec, and would stop the
/// keeper with it.
pub fn spawn(
    launch: &Launch,
    settings: &Settings,
    mark: Option<u32>,
    throttle: Throttle,
) -> Result<Child, LaunchError> {
    let user = identity::choose_user(settings, launch.user).map_err(at(Step::Prepare))?;
    let user = User {
        group: mark,
        ..user
    };
    // Unless the workload owns its pipes, it cannot open `/dev/stdout`.
    let (stdio, ends) =
        identity::as_owner(user, || Stdio::open(launch)).map_err(at(Step::Prepare))?;
    let report = launch
        .report
        .then(|| memfd_create("report", MemfdFlags::CLOEXEC).map(File::from));
    let report = report.transpose().map_err(at(Step::Prepare))?;
    let (starting, mut verdict) = io::pipe().map_err(at(Step::Prepare))?;
    if let Some(pid) = sys::fork().map_err(at(Step::Fork))? {
        return Ok(Child {
            pid,
            starting: OwnedFd::from(starting).into(),
            stdio,
            report,
        });
    }
    drop(stdio);
    let prepared = prepare(launch, user, ends, report).and_then(|()| Ok(throttle.apply()?));
    let error = match prepared {
        Ok(()) => execute(launch, settings),
        Err(error) => at(Step::Prepare)(error),
    };
    let _ = verdict.write_all(&frame::encode(&error));
    sys::exit(127)
}

/// What the child said before [`Child::starting`] closed.
pub fn failure(mut starting: File) -> Option<LaunchError> {
    let mut bytes = [0; 16];
    let read = starting.read(&mut bytes).ok()?;
    frame::decode(&bytes[..read]).ok()
}

/// Returns only if the program cannot be started.
fn execute(launch: &Launch, settings: &Settings) -> LaunchError {
    if let Err(error) = env::set_current_dir(&launch.cwd) {
        return at(Step::Chdir)(error);
    }
    let mut argv = launch
        .argv
        .iter()
        .map(|argument| OsStr::from_bytes(argument));
    let name = argv.next().unwrap_or_default();
    let image_path = env::var_os("PATH").unwrap_or_default();
    let exec = |program: &OsStr| {
        let variables = settings
            .env
            .iter()
            .chain(&launch.env)
            .map(|(name, value)| (name, value));
        Command::new(program)
            .arg0(name)
            .args(argv.clone())
            .envs(variables)
            .exec()
    };
    let mut error = exec(name);
    // A PATH of the user's own must not cost them the shell or the interpreter that runs their
    // code.
    if error.kind() == io::ErrorKind::NotFound
        && !name.as_bytes().contains(&b'/')
        && let Some(program) = env::split_paths(&image_path)
            .map(|folder| folder.join(name))
            .find(|it| it.is_file())
    {
        error = exec(program.as_os_str());
    }
    at(Step::Exec)(error)
}

fn prepare(
    launch: &Launch,
    user: User,
    ends: [OwnedFd; 3],
    report: Option<File>,
) -> io::Result<()> {
    setsid()?;
    let [input, output, errors] = ends;
    if launch.terminal.is_some() {
        ioctl_tiocsctty(&input)?;
    }
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    stdio::dup2_stderr(errors)?;
    if let Some(report) = report {
        sys::inherit_as(report, REPORT_FD)?;
    }
    // When memory runs out, the kernel is to pick the workload and not its watchers.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    identity::become_workload(user)?;
    // Should the keeper be killed, nothing would enforce the timeout.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    sys::unblock_signals();
    Ok(())
}
