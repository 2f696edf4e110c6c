//! The container's processes, as `/proc` lists them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    time::Duration,
};

use napbox_protocol::control::WATCHDOG_ID;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};

use crate::sys;

/// Linux reports 100 ticks a second to programs on every architecture that napbox runs on.
const MILLIS_PER_TICK: u64 = 10;

pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub name: String,
    /// Its state's letter: `T` is stopped.
    pub state: char,
    /// The CPU time of it and of the children that it has reaped.
    pub cpu: Duration,
}

/// The live processes that are not the watchdog's own.
pub fn workload() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            let pid = entry
                .file_name()
                .to_str()?
                .parse()
                .ok()
                .filter(|pid| *pid != 1)?;
            if entry.metadata().ok()?.uid() == WATCHDOG_ID {
                return None;
            }
            parse_stat(
                pid,
                &String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?),
            )
        })
        // A folder in `/proc` belongs to the effective uid, which a child of ours may have lent to
        // the workload.
        .filter(|process| {
            process.name != "watchdog"
                || status_field(process.pid, "Uid:").first() != Some(&WATCHDOG_ID)
        })
        .collect()
}

/// The numbers on one line of a process's status.
pub fn status_field(pid: i32, name: &str) -> Vec<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix(name).map(String::from));
    line.unwrap_or_default()
        .split_ascii_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect()
}

fn parse_stat(pid: i32, stat: &str) -> Option<Process> {
    // The name is the workload's to choose, and may hold spaces and brackets.
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.splitn(19, ' ').collect();
    // A zombie with several threads is a live process whose first thread has ended.
    let dead = matches!(*fields.first()?, "Z" | "X") && matches!(*fields.get(17)?, "0" | "1");
    let ticks: u64 = fields
        .get(11..15)?
        .iter()
        .filter_map(|field| field.parse::<u64>().ok())
        .sum();
    (!dead).then_some(Process {
        pid,
        parent: fields.get(1)?.parse().ok()?,
        name: name.to_owned(),
        state: rest.chars().next()?,
        cpu: Duration::from_millis(ticks * MILLIS_PER_TICK),
    })
}

pub struct Split {
    pub descendants: Vec<Process>,
    pub others: Vec<Process>,
}

/// Splits the workload into the processes below one of `roots`, and the rest.
pub fn split_by_ancestor(roots: impl IntoIterator<Item = i32>) -> Split {
    let mut children = BTreeMap::<i32, Vec<Process>>::new();
    for process in workload() {
        children.entry(process.parent).or_default().push(process);
    }
    let mut descendants = Vec::new();
    let mut parents = Vec::from_iter(roots);
    while let Some(parent) = parents.pop() {
        let generation = children.remove(&parent).unwrap_or_default();
        parents.extend(generation.iter().map(|process| process.pid));
        descendants.extend(generation);
    }
    Split {
        descendants,
        others: children.into_values().flatten().collect(),
    }
}

/// Stops all that `find` lists, until no new one appears. Returns them in that order, parents
/// first.
pub fn stop_all(find: impl Fn() -> Vec<Process>) -> Vec<i32> {
    const ROUNDS: usize = 16;
    let mut known = BTreeSet::new();
    let mut stopped = Vec::new();
    for _ in 0..ROUNDS {
        let before = stopped.len();
        for process in find().iter().filter(|process| known.insert(process.pid)) {
            sys::kill(process.pid, libc::SIGSTOP);
            stopped.push(process.pid);
        }
        if stopped.len() == before {
            break;
        }
    }
    stopped
}

/// Children go first, so that a shell never sees its job stopped.
pub fn resume(stopped: Vec<i32>) {
    for pid in stopped.into_iter().rev() {
        sys::kill(pid, libc::SIGCONT);
    }
}

/// Kills all that `find` lists. It stops them first: killing a process frees a pid for its siblings
/// to fork into, while a stopped one keeps its place.
pub fn kill_all(find: impl Fn() -> Vec<Process>) {
    for pid in stop_all(find) {
        sys::kill(pid, libc::SIGKILL);
    }
}

/// Reaps every child that has ended. Returns whether any child is left.
pub fn reap(mut ended: impl FnMut(Pid, WaitStatus)) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => ended(pid, status),
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// A status as a shell reports it.
pub fn exit_code(status: WaitStatus) -> i32 {
    status
        .exit_status()
        .unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let rest = "0 0 0 0 0 0 0 0 0 0 0 0 0 20 0";
        let process = parse_stat(7, &format!("7 (a) Z 9 (b) S 3 {rest} 1 0 0")).unwrap();
        assert_eq!((process.name.as_str(), process.parent), ("a) Z 9 (b", 3));
        assert!(parse_stat(7, &format!("7 (gone) Z 3 {rest} 1 0 0")).is_none());
        assert!(parse_stat(7, &format!("7 (threads) Z 3 {rest} 2 0 0")).is_some());
    }
}
