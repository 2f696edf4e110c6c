//! Starting a command's first process.

use std::{
    convert::Infallible,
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

use cap_std::{ambient_authority, fs::Dir};
use napbox_watchdog::{
    bundle::Bundle,
    control::{Settings, User},
    frame,
    protocol::{Launch, LaunchError, Program, REPORT_FD, Step},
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
    move |error| LaunchError { step, errno: error.into().raw_os_error().unwrap_or(libc::EINVAL) }
}

/// Forks rather than vforks: the workload could stop the child before its exec, and would stop the keeper with it.
pub fn spawn(
    launch: &Launch,
    settings: &Settings,
    mark: Option<u32>,
    throttle: Throttle,
) -> Result<Child, LaunchError> {
    // Unless the workload owns its pipes, it cannot open `/dev/stdout`.
    let (stdio, ends) =
        identity::as_owner(settings.user, || Stdio::open(launch)).map_err(at(Step::Prepare))?;
    let report = launch.report.then(|| memfd_create("report", MemfdFlags::CLOEXEC).map(File::from));
    let report = report.transpose().map_err(at(Step::Prepare))?;
    let (starting, verdict) = io::pipe().map_err(at(Step::Prepare))?;
    if let Some(pid) = sys::fork().map_err(at(Step::Fork))? {
        return Ok(Child { pid, starting: OwnedFd::from(starting).into(), stdio, report });
    }
    drop(stdio);
    let user = User { group: mark, ..settings.user };
    let mut verdict = Some(verdict);
    let Err(error) = throttle
        .apply()
        .map_err(at(Step::Prepare))
        .and_then(|()| execute(launch, (settings, user), ends, report, || drop(verdict.take())));
    let _ = verdict.map(|mut verdict| verdict.write_all(&frame::encode(&error)));
    sys::exit(127)
}

/// What the child said before [`Child::starting`] closed.
pub fn failure(mut starting: File) -> Option<LaunchError> {
    let mut bytes = [0; 16];
    let read = starting.read(&mut bytes).ok()?;
    frame::decode(&bytes[..read]).ok()
}

fn execute(
    launch: &Launch,
    (settings, user): (&Settings, User),
    ends: [OwnedFd; 3],
    report: Option<File>,
    started: impl FnOnce(),
) -> Result<Infallible, LaunchError> {
    prepare(launch, user, ends, report).map_err(at(Step::Prepare))?;
    env::set_current_dir(&launch.cwd).map_err(at(Step::Chdir))?;
    let Program::Argv(argv) = &launch.program else {
        started();
        let result = transfer(&launch.program).inspect_err(|error| drop(write!(io::stderr(), "{error}")));
        sys::exit(result.map_or(1, |()| 0))
    };
    let mut argv = argv.iter().map(|argument| OsStr::from_bytes(argument));
    let (name, image_path) = (argv.next().unwrap_or_default(), env::var_os("PATH").unwrap_or_default());
    let exec = |program: &OsStr| {
        let variables = settings.env.iter().chain(&launch.env).map(|(name, value)| (name, value));
        Command::new(program).arg0(name).args(argv.clone()).envs(variables).exec()
    };
    let mut error = exec(name);
    // A PATH of the user's own must not cost them the shell or the interpreter that runs their code.
    if error.kind() == io::ErrorKind::NotFound
        && !name.as_bytes().contains(&b'/')
        && let Some(program) =
            env::split_paths(&image_path).map(|folder| folder.join(name)).find(|it| it.is_file())
    {
        error = exec(program.as_os_str());
    }
    Err(at(Step::Exec)(error))
}

fn prepare(launch: &Launch, user: User, ends: [OwnedFd; 3], report: Option<File>) -> io::Result<()> {
    setsid()?;
    let [input, output, errors] = ends;
    if launch.terminal.is_some() {
        ioctl_tiocsctty(&input)?;
    }
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    stdio::dup2_stderr(errors)?;
    report.map(|report| sys::inherit_as(report, REPORT_FD)).transpose()?;
    // When memory runs out, the kernel is to pick the workload and not its watchers.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    identity::become_workload(user)?;
    // Should the keeper be killed, nothing would enforce the timeout.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    sys::unblock_signals();
    Ok(())
}

fn transfer(program: &Program) -> io::Result<()> {
    let here = Dir::open_ambient_dir(".", ambient_authority())?;
    let Program::Pack(paths, limit) = program else {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        return frame::decode::<Bundle>(&bytes)?.place(&here);
    };
    let mut bundle = Bundle::default();
    for path in paths {
        // The path asked for is followed, as `cp` would; what does not exist is reported by its absence.
        let Ok(real) = fs::canonicalize(path) else { continue };
        let (Some(parent), Some(name)) = (real.parent(), real.file_name()) else { continue };
        bundle.add(
            &Dir::open_ambient_dir(parent, ambient_authority())?,
            name.as_ref(),
            path.into(),
            *limit,
        )?;
    }
    io::stdout().write_all(&frame::encode(&bundle))?;
    io::stdout().flush()
}
