//! The child that owns one command. As a subreaper it inherits every orphan of that command, so the
//! command's tree is exactly its descendants, whatever they do with `setsid` or double forks.

mod disk;
mod launch;
mod mask;
mod readers;
mod ring;
mod stdio;
mod stragglers;
mod tree;

use std::{fs::File, os::unix::fs::FileExt, os::unix::net::UnixStream, path::Path, time::Duration};

use napbox_watchdog::{
    control::{CONTROL, Settings},
    frame::{self, CHUNK, Inbox},
    journal::{Entry, Stream},
    poller::Poller,
    protocol::{Cause, CommandInfo, Exit, Input, Launch, MAX_REPORT, Reply, StopReason, Watch},
};
use rustix::process::{Pid, WaitStatus, getpid, set_child_subreaper};
use serde::{Deserialize, Serialize};

use self::{disk::DiskShare, readers::Reader, ring::Ring, stdio::Stdio, stragglers::Stragglers, tree::Tree};
use crate::{
    cgroup::OomCounter,
    channel::{Channel, reply},
    deadlines::now,
    disk::gauge::Gauge,
    processes,
    sys::{self, Signals},
};

/// A keeper's exit status when it added nothing to the journal.
pub const LEFT_NO_ENTRY: i32 = 0;
/// How often to kill again while a tree is dying.
const KILL_AGAIN: Duration = Duration::from_millis(20);
/// How often to look for members of the tree whose end brings no signal.
const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// How often, and how many times, to try again to write the journal on a full disk. Meanwhile the keeper answers for it.
const JOURNAL_AGAIN: Duration = Duration::from_secs(1);
const JOURNAL_ATTEMPTS: u32 = 3600;

pub struct Assignment {
    pub client: UnixStream,
    pub channel: Channel,
    pub info: CommandInfo,
    pub alone: bool,
    pub gauge: Gauge,
}

/// How a command ended.
struct End {
    exit: Exit,
    /// Whether a process that it left behind can still write to its output.
    output_open: bool,
}

/// The end of the first process, while the output may not have ended yet.
struct FirstExit {
    status: WaitStatus,
    at: Duration,
    stragglers: Stragglers,
}

/// From PID 1 to a keeper.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Watch(Watch),
    Signal(i32),
    Kill(Cause),
    Stopping(StopReason),
    /// Another command has started, so an OOM kill need not be this one's.
    NotAlone,
}

/// From a keeper to PID 1.
#[derive(Serialize, Deserialize)]
pub enum Note {
    FirstExited,
    AllExited,
}

struct Keeper<'a> {
    channel: Channel,
    info: CommandInfo,
    first: Pid,
    tree: Tree,
    began: Duration,
    timeout: Option<Duration>,
    /// Holds the child's reason if it cannot start, and closes when it has.
    starting: Option<File>,
    stdio: Stdio,
    report: Option<File>,
    ring: Ring,
    readers: Vec<Reader>,
    oom: &'a OomCounter,
    oom_before: u64,
    settings: &'a Settings,
    disk: DiskShare<'a>,
    alone: bool,
    detached: bool,
    first_exit: Option<FirstExit>,
    has_children: bool,
    killing: bool,
    stopping: bool,
    cause: Option<Cause>,
    end: Option<End>,
    /// Whether the journal is to know of this command; a spare has none.
    journaled: Option<bool>,
    /// How many more times to try a journal entry that could not be written.
    journal_attempts: u32,
}

enum Ready {
    Orders,
    Signals,
    Starting,
    Output(Stream),
    Input,
    Reader(usize),
}

pub fn run(assignment: Assignment, settings: &Settings, oom: &OomCounter) -> i32 {
    // Under gVisor, an inherited signalfd would go on watching PID 1.
    let Ok(signals) = &Signals::trap() else { return LEFT_NO_ENTRY };
    let Assignment { client, channel, info, alone, gauge } = assignment;
    let _ = set_child_subreaper(Some(getpid()));
    let disk = DiskShare::begin(settings, gauge);
    let (oom_before, launch) = (oom.read(), await_launch(&client, &channel));
    let (began, tree) = (now(), Tree::new(settings.marks_commands));
    let child = launch.as_ref().map(|launch| launch::spawn(launch, settings, tree.mark(), disk.throttle));
    let (launch, child) = match (launch, child) {
        (Some(launch), Some(Ok(child))) => (launch, child),
        (_, failure) => {
            let _ = channel.send(&Note::AllExited, None);
            failure
                .and_then(Result::err)
                .into_iter()
                .for_each(|error| reply(&client, &Reply::NotStarted(error)));
            return LEFT_NO_ENTRY;
        }
    };
    let mut keeper = Keeper {
        channel,
        info,
        first: child.pid,
        tree,
        began,
        timeout: launch.timeout.map(|timeout| began.saturating_add(timeout)),
        starting: Some(child.starting),
        stdio: child.stdio,
        report: child.report,
        ring: Ring::default(),
        readers: vec![Reader::owner(client)],
        oom,
        oom_before,
        settings,
        disk,
        alone,
        detached: launch.detached,
        first_exit: None,
        has_children: true,
        killing: false,
        stopping: false,
        cause: None,
        end: None,
        journal_attempts: 0,
        journaled: settings.spare.is_none().then_some(false),
    };
    drop(launch);
    let mut buffer = Vec::with_capacity(CHUNK);
    while keeper.is_needed() {
        keeper.turn(signals, &mut buffer);
    }
    LEFT_NO_ENTRY + i32::from(keeper.journaled == Some(true))
}

/// Gives up if the client leaves, or takes so long that it must be stuck.
fn await_launch(client: &UnixStream, channel: &Channel) -> Option<Launch> {
    const PATIENCE: Duration = Duration::from_secs(60);
    let mut inbox = Inbox::default();
    loop {
        if let Some((_, payload)) = inbox.read(client).ok()? {
            let Input::Launch(launch) = frame::decode(&payload).ok()? else { return None };
            return Some(launch);
        }
        let mut poller = Poller::default();
        poller.readable(Some(client), true);
        poller.watch(channel, false, false, false);
        poller.wait(Some(PATIENCE)).first().filter(|(is_client, _)| *is_client)?;
    }
}

impl Keeper<'_> {
    fn is_needed(&self) -> bool {
        let is_awaited = !self.readers.is_empty() || self.journal_attempts > 0;
        self.has_children || self.end.is_none() || (is_awaited && !self.stopping)
    }

    /// Only the owner holds the command back, and only until it has ended.
    fn is_held_back(&self) -> bool {
        self.end.is_none() && self.owner_offset().is_some_and(|offset| offset < self.ring.end())
    }

    fn watches_strays(&self) -> bool {
        self.has_children && self.first_exit.is_some() && self.tree.mark().is_some()
    }

    /// How long to wait if nothing happens.
    fn patience(&self) -> Option<Duration> {
        let deadline = match &self.first_exit {
            None => self.timeout,
            Some(first) if self.end.is_none() && !self.is_held_back() => Some(first.stragglers.next_look()),
            Some(_) => None,
        };
        let waits = [
            deadline.map(|at| at.saturating_sub(now())).filter(|_| !self.killing),
            (self.killing && self.has_children).then_some(KILL_AGAIN),
            self.watches_strays().then_some(LOOK_AGAIN),
            (self.journal_attempts > 0).then_some(JOURNAL_AGAIN),
        ];
        waits.into_iter().flatten().min()
    }

    fn turn(&mut self, signals: &Signals, buffer: &mut Vec<u8>) {
        let mut poller = Poller::default();
        poller.readable(Some(&self.channel), Ready::Orders);
        poller.readable(Some(signals), Ready::Signals);
        poller.readable(self.starting.as_ref(), Ready::Starting);
        let held_back = self.is_held_back();
        if self.starting.is_none() && !held_back {
            for stream in [Stream::Stdout, Stream::Stderr] {
                poller.readable(self.stdio.output(stream), Ready::Output(stream));
            }
        }
        if let Some(input) = self.stdio.blocked_input() {
            poller.watch(input, false, true, Ready::Input);
        }
        let takes_input = self.stdio.blocked_input().is_none();
        for (index, reader) in self.readers.iter().enumerate() {
            poller.watch(&reader.client, takes_input, reader.is_blocked(), Ready::Reader(index));
        }
        let events = poller.wait(self.patience());
        if events.is_empty() && self.journal_attempts > 0 {
            self.retry_journal();
        }
        if let Some(first) = self.first_exit.as_mut().filter(|_| held_back) {
            first.stragglers.excuse();
        }
        for (ready, hung_up) in events {
            match ready {
                Ready::Orders => self.take_orders(),
                Ready::Signals => self.reap(signals),
                Ready::Starting => self.confirm_start(),
                Ready::Output(stream) => {
                    let keep_from = self.owner_offset();
                    self.stdio.read(stream, buffer, |bytes| self.ring.push(stream, bytes, keep_from));
                }
                Ready::Input => self.stdio.flush_input(hung_up),
                Ready::Reader(index) => self.readers[index].take_input(&mut self.stdio, hung_up),
            }
        }
        if self.watches_strays() {
            self.reap(signals);
        }
        if self.first_exit.is_none() && self.timeout.is_some_and(|at| at <= now()) {
            self.cause.get_or_insert(Cause::Timeout);
            self.killing = true;
        }
        if self.killing && self.has_children {
            processes::kill_all(|| self.tree.members());
            // It has our uid, and so is not listed, until just before it executes its program.
            if self.first_exit.is_none() {
                sys::kill(self.first.as_raw_pid(), libc::SIGKILL);
            }
        }
        if self.end.is_none() && self.has_ended() {
            self.conclude(buffer);
        }
        self.serve_readers();
    }

    fn has_ended(&mut self) -> bool {
        let Some(first) = self.first_exit.as_mut().filter(|_| self.starting.is_none()) else { return false };
        // A command that is being killed has ended only when its whole tree has.
        if self.killing || !self.has_children {
            return !self.has_children;
        }
        // A terminal hangs up on the others.
        self.stdio.is_terminal()
            || !self.stdio.has_writers()
            || first.stragglers.are_overdue(self.ring.end(), self.settings.user, || self.tree.members())
    }

    fn owner_offset(&self) -> Option<u64> {
        self.readers.first().filter(|reader| reader.is_owner).map(Reader::offset)
    }

    fn take_orders(&mut self) {
        while let Some((order, client)) = self.channel.receive() {
            match order {
                Order::Watch(watch) => {
                    let until = (!watch.follow || self.end.is_some()).then(|| self.ring.end());
                    let started = Reply::Started { terminal: self.stdio.is_terminal() };
                    self.readers
                        .extend(client.map(|client| Reader::watcher(client, &started, watch.offset, until)));
                    continue;
                }
                Order::Signal(signal) => {
                    self.tree.members().iter().for_each(|process| sys::kill(process.pid, signal))
                }
                Order::Kill(cause) => (self.cause, self.killing) = (self.cause.or(Some(cause)), true),
                Order::Stopping(reason) => {
                    self.stopping = true;
                    if self.first_exit.is_none() {
                        self.cause.get_or_insert(Cause::Stopped(reason));
                    }
                    // The owner may be too slow for the time that is left; it finds the rest in the journal.
                    if self.owner_offset().is_some() || self.journal_attempts > 0 {
                        self.write_journal();
                    }
                }
                Order::NotAlone => self.alone = false,
            }
            client.iter().for_each(|client| reply(client, &Reply::Done));
        }
    }

    fn reap(&mut self, signals: &Signals) {
        while signals.next().is_some() {}
        let had_children = self.has_children;
        self.has_children = processes::reap(|pid, status| {
            if pid == self.first && self.first_exit.is_none() {
                self.first_exit =
                    Some(FirstExit { status, at: now(), stragglers: Stragglers::new(self.ring.end()) });
            }
        }) || self.tree.has_strays();
        if had_children && !self.has_children {
            let _ = self.channel.send(&Note::AllExited, None);
        }
    }

    fn confirm_start(&mut self) {
        let failure = self.starting.take().and_then(launch::failure);
        if failure.is_some() {
            // Its status tells nothing, but PID 1 must hear of its end before the client does.
            let _ = rustix::process::wait(rustix::process::WaitOptions::empty());
            let _ = self.channel.send(&Note::AllExited, None);
        } else if self.detached {
            self.write_journal();
        }
        let answer = failure.map_or(Reply::Started { terminal: self.stdio.is_terminal() }, Reply::NotStarted);
        self.readers.iter().filter(|reader| reader.is_owner).for_each(|owner| reply(&owner.client, &answer));
        if failure.is_some() {
            sys::exit(LEFT_NO_ENTRY);
        }
        if self.detached {
            self.readers.iter_mut().filter(|reader| reader.is_owner).for_each(Reader::dismiss);
        }
        if let Some(notice) = self.disk.throttle.notice() {
            self.say(&notice);
        }
    }

    /// Adds a line of our own to the command's output.
    fn say(&mut self, line: &str) {
        let keep_from = self.owner_offset();
        if self.stdio.is_terminal() {
            self.ring.push(Stream::Stdout, format!("{line}\r\n").as_bytes(), keep_from);
        } else {
            self.ring.push(Stream::Stderr, format!("{line}\n").as_bytes(), keep_from);
        }
    }

    /// Records the end of the command. Others of its tree may live on, and their output still drains into the ring.
    fn conclude(&mut self, buffer: &mut Vec<u8>) {
        let Some(FirstExit { status, at, .. }) = self.first_exit else { return };
        let duration = at - self.began;
        // Asked before the last read, so that nothing can arrive between the two unnoticed.
        let output_open = self.has_children && !self.stdio.is_terminal() && self.stdio.has_writers();
        let keep_from = self.owner_offset();
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.stdio.drain(stream, buffer, |bytes| self.ring.push(stream, bytes, keep_from));
        }
        if self.has_children {
            let _ = self.channel.send(&Note::FirstExited, None);
        }
        let code = processes::exit_code(status);
        if self.cause.is_none() && self.disk.was_exceeded(code, self.alone) {
            self.cause = Some(Cause::Disk);
        }
        // The kernel counts kills for the whole sandbox, and does not say whose they were.
        let suspect = self.alone || (code == 128 + libc::SIGKILL && self.cause.is_none());
        let mut report = vec![0; if self.report.is_some() { MAX_REPORT } else { 0 }];
        let length = self.report.take().and_then(|file| file.read_at(&mut report, 0).ok());
        report.truncate(length.unwrap_or(0));
        let oom_killed = suspect && self.oom.read() > self.oom_before;
        let signal = status.terminating_signal();
        let exit = Exit { code, signal, cause: self.cause, oom_killed, duration, report };
        self.end = Some(End { exit, output_open });
        self.readers.iter_mut().for_each(|reader| reader.end_at(self.ring.end()));
        if self.journaled == Some(true) {
            self.write_journal();
        }
    }

    fn serve_readers(&mut self) {
        let mut orphaned = false;
        self.readers.retain_mut(|reader| {
            let served = reader.serve(&self.ring, self.end.as_ref());
            orphaned |= reader.is_owner && served.is_err();
            served.is_ok_and(|done| !done)
        });
        if orphaned {
            self.stdio.close_input();
            self.write_journal();
        }
    }

    fn write_journal(&mut self) {
        let Some(journaled) = &mut self.journaled else { return };
        *journaled = true;
        let mut entry = Entry {
            info: self.info.clone(),
            // The report may hold secrets, and is for the owner alone.
            exit: self.end.as_ref().map(|end| Exit { report: Vec::new(), ..end.exit.clone() }),
            offset: self.ring.start(),
            output: self.ring.runs(),
            output_open: self.end.as_ref().is_some_and(|end| end.output_open),
        };
        self.journal_attempts = 0;
        if entry.save(Path::new(CONTROL)).is_ok() {
            return;
        }
        self.journal_attempts = JOURNAL_ATTEMPTS;
        // On a full disk it has to fit the block that it has, which may be of 4 KiB or of 1.
        for bytes in [2048, 0] {
            entry.shorten(bytes);
            if entry.save(Path::new(CONTROL)).is_ok() {
                return;
            }
        }
    }

    fn retry_journal(&mut self) {
        let left = self.journal_attempts - 1;
        self.write_journal();
        self.journal_attempts = self.journal_attempts.min(left);
    }
}
