//! Holding the commands of a sandbox that is over its limit to small files, so that they can delete and hardly add.

use napbox_watchdog::control::User;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, prlimit, setrlimit, waitpid};

use super::SLACK;
use crate::{identity, processes, sys};

/// More than the slack, so that a command which runs into it is also killed for its growth.
const LARGEST_FILE: u64 = 2 * SLACK;
/// From this far over the limit, a command can write nothing at all and cannot undo that.
const FAR_OVER: i64 = -(160 << 20);

/// For a child that is about to execute a program, in a sandbox with this much room.
pub fn apply(room: i64) -> rustix::io::Result<()> {
    match room {
        0.. => Ok(()),
        FAR_OVER..0 => {
            setrlimit(Resource::Fsize, Rlimit { current: Some(LARGEST_FILE), ..getrlimit(Resource::Fsize) })
        }
        _ => setrlimit(Resource::Fsize, Rlimit { current: Some(0), maximum: Some(0) }),
    }
}

/// Frees the processes that started while the sandbox was over.
pub fn lift(user: User) {
    let is_throttled = |pid: &i32| {
        let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
        let soft =
            limits.lines().find_map(|line| line.strip_prefix("Max file size")?.split_whitespace().next());
        soft.and_then(|soft| soft.parse().ok()) == Some(LARGEST_FILE)
    };
    let throttled: Vec<i32> =
        processes::workload().iter().map(|process| process.pid).filter(is_throttled).collect();
    if throttled.is_empty() {
        return;
    }
    // Only a process of the same ids may change another's limits, and there is no way back from those.
    match sys::fork() {
        Ok(Some(child)) => drop(waitpid(Some(child), WaitOptions::UNTRACED)),
        Ok(None) => {
            if identity::become_workload(user).is_ok() {
                for pid in throttled {
                    let _ = prlimit(Pid::from_raw(pid), Resource::Fsize, getrlimit(Resource::Fsize));
                }
            }
            sys::exit(0)
        }
        Err(_) => {}
    }
}
