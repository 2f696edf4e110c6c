//! The container's processes, as `/proc` lists them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
};

use napbox_watchdog::control::WATCHDOG_ID;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};

use crate::sys;

pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub name: String,
    /// Its state's letter: `T` is stopped.
    pub state: char,
}

/// The live processes that are not the watchdog's own.
pub fn workload() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok().filter(|pid| *pid != 1)?;
            (entry.metadata().ok()?.uid() != WATCHDOG_ID).then_some(())?;
            parse_stat(pid, &String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?))
        })
        // A folder in `/proc` belongs to the effective uid, which a child of ours may have lent to the workload.
        .filter(|process| {
            process.name != "watchdog" || status_field(process.pid, "Uid:").first() != Some(&WATCHDOG_ID)
        })
        .collect()
}

/// The numbers on one line of a process's status.
pub fn status_field(pid: i32, name: &str) -> Vec<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let line =
        String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix(name).map(String::from));
    line.unwrap_or_default().split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect()
}

fn parse_stat(pid: i32, stat: &str) -> Option<Process> {
    // The name is the workload's to choose, and may hold spaces and brackets.
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.splitn(19, ' ').collect();
    // A zombie with several threads is a live process whose first thread has ended.
    let dead = matches!(*fields.first()?, "Z" | "X") && matches!(*fields.get(17)?, "0" | "1");
    (!dead).then_some(Process {
        pid,
        parent: fields.get(1)?.parse().ok()?,
        name: name.to_owned(),
        state: rest.chars().next()?,
    })
}

/// Splits the workload into the processes below one of `roots`, and the rest.
pub fn split_by_ancestor(roots: impl IntoIterator<Item = i32>) -> (Vec<Process>, Vec<Process>) {
    let mut children = BTreeMap::<i32, Vec<Process>>::new();
    for process in workload() {
        children.entry(process.parent).or_default().push(process);
    }
    let (mut below, mut parents) = (Vec::new(), Vec::from_iter(roots));
    while let Some(parent) = parents.pop() {
        let generation = children.remove(&parent).unwrap_or_default();
        parents.extend(generation.iter().map(|process| process.pid));
        below.extend(generation);
    }
    (below, children.into_values().flatten().collect())
}

/// Kills all that `find` lists. It stops them first, until no new one appears: killing a process frees a
/// pid for its siblings to fork into, while a stopped one keeps its place.
pub fn kill_all(find: impl Fn() -> Vec<Process>) {
    const ROUNDS: usize = 16;
    let mut stopped = BTreeSet::new();
    for _ in 0..ROUNDS {
        let known = stopped.len();
        find().iter().filter(|it| stopped.insert(it.pid)).for_each(|it| sys::kill(it.pid, libc::SIGSTOP));
        if stopped.len() == known {
            break;
        }
    }
    stopped.into_iter().for_each(|pid| sys::kill(pid, libc::SIGKILL));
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
    status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0))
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
