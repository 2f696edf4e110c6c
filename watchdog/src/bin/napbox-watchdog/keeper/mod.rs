//! The child that owns one command. As a subreaper it inherits every orphan of that command, so the
//! command's tree is exactly its descendants, whatever they do with `setsid` or double forks.

mod launch;
mod mask;
mod readers;
mod ring;
mod stdio;
mod tree;

use std::{fs::File, os::unix::fs::FileExt, os::unix::net::UnixStream, path::Path, time::Duration};

use napbox_watchdog::{
    control::{CONTROL, Settings},
    frame::{self, CHUNK, Inbox},
    journal::{Entry, Stream},
    poller::Poller,
    protocol::{Cause, CommandInfo, Exit, Input, Launch, Reply, StopReason, Watch},
};
use rustix::process::{Pid, WaitStatus, getpid, set_child_subreaper};
use serde::{Deserialize, Serialize};

use self::{readers::Reader, ring::Ring, stdio::Stdio, tree::Tree};
use crate::{
    cgroup::OomCounter,
    channel::{Channel, reply},
    deadlines::now,
    meter, processes,
    sys::{self, Signals},
};

/// A keeper's exit status when it added nothing to the journal.
pub const LEFT_NO_ENTRY: i32 = 0;
/// How often to kill again while a tree is dying.
const KILL_AGAIN: Duration = Duration::from_millis(20);
/// How often to look for members of the tree whose end brings no signal.
const LOOK_AGAIN: Duration = Duration::from_millis(100);
const MAX_REPORT: usize = 1 << 20;

pub struct Assignment {
    pub client: UnixStream,
    pub channel: Channel,
    pub info: CommandInfo,
    pub alone: bool,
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
    disk_before: u64,
    alone: bool,
    detached: bool,
    status: Option<WaitStatus>,
    has_children: bool,
    killing: bool,
    stopping: bool,
    cause: Option<Cause>,
    exit: Option<Exit>,
    /// Whether the journal is to know of this command; a spare has none.
    journaled: Option<bool>,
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
    let Assignment { client, channel, info, alone } = assignment;
    let _ = set_child_subreaper(Some(getpid()));
    let disk_before = settings.disk.as_ref().map_or(0, |_| meter::last_measured());
    let (oom_before, launch) = (oom.read(), await_launch(&client, &channel));
    let (began, tree) = (now(), Tree::new(settings.marks_commands));
    let child = launch.as_ref().map(|launch| launch::spawn(launch, settings, tree.mark()));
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
        disk_before,
        alone,
        detached: launch.detached,
        status: None,
        has_children: true,
        killing: false,
        stopping: false,
        cause: None,
        exit: None,
        journaled: settings.spare.is_none().then_some(false),
    };
    drop(launch);
    let mut buffer = Vec::with_capacity(CHUNK);
    while keeper.has_children || keeper.exit.is_none() || !(keeper.readers.is_empty() || keeper.stopping) {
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
    fn turn(&mut self, signals: &Signals, buffer: &mut Vec<u8>) {
        let mut poller = Poller::default();
        poller.readable(Some(&self.channel), Ready::Orders);
        poller.readable(Some(signals), Ready::Signals);
        poller.readable(self.starting.as_ref(), Ready::Starting);
        // Only the owner holds the command back, and only until its first process has exited.
        let held_back =
            self.exit.is_none() && self.owner_offset().is_some_and(|offset| offset < self.ring.end());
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
        let polls = self.has_children && self.status.is_some() && self.tree.mark().is_some();
        let timeout = self
            .timeout
            .filter(|_| self.status.is_none())
            .map(|at| at.saturating_sub(now()))
            .or(polls.then_some(LOOK_AGAIN));
        for (ready, hung_up) in
            poller.wait(if self.killing && self.has_children { Some(KILL_AGAIN) } else { timeout })
        {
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
        if polls {
            self.reap(signals);
        }
        if self.status.is_none() && self.timeout.is_some_and(|at| at <= now()) {
            self.cause.get_or_insert(Cause::Timeout);
            self.killing = true;
        }
        if self.killing && self.has_children {
            processes::kill_all(|| self.tree.members());
            // It has our uid, and so is not listed, until just before it executes its program.
            self.status.is_none().then(|| sys::kill(self.first.as_raw_pid(), libc::SIGKILL));
        }
        // A command that is being killed has ended only when its whole tree has.
        if let (Some(status), None, None) = (self.status, &self.exit, &self.starting)
            && !(self.killing && self.has_children)
        {
            self.conclude(status, buffer);
        }
        self.serve_readers();
    }

    fn owner_offset(&self) -> Option<u64> {
        self.readers.first().filter(|reader| reader.is_owner).map(Reader::offset)
    }

    fn take_orders(&mut self) {
        while let Some((order, client)) = self.channel.receive() {
            match order {
                Order::Watch(watch) => {
                    let until = (!watch.follow || self.exit.is_some()).then(|| self.ring.end());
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
                    (self.cause, self.stopping) = (self.cause.or(Some(Cause::Stopped(reason))), true);
                    // The owner may be too slow for the time that is left; it finds the rest in the journal.
                    if self.owner_offset().is_some() {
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
            if pid == self.first && self.status.is_none() {
                self.status = Some(status);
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
    }

    /// Records the end of the first process. Others may live on, and their output still drains into the ring.
    fn conclude(&mut self, status: WaitStatus, buffer: &mut Vec<u8>) {
        let duration = now() - self.began;
        let keep_from = self.owner_offset();
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.stdio.drain(stream, buffer, |bytes| self.ring.push(stream, bytes, keep_from));
        }
        if self.has_children {
            let _ = self.channel.send(&Note::FirstExited, None);
        }
        if self
            .settings
            .disk
            .as_ref()
            .is_some_and(|limit| meter::has_overfilled(limit, self.settings.user, self.disk_before))
        {
            self.cause.get_or_insert(Cause::Disk);
        }
        let code = processes::exit_code(status);
        // The kernel counts kills for the whole sandbox, and does not say whose they were.
        let suspect = self.alone || (code == 128 + libc::SIGKILL && self.cause.is_none());
        let mut report = vec![0; if self.report.is_some() { MAX_REPORT } else { 0 }];
        let length = self.report.take().and_then(|file| file.read_at(&mut report, 0).ok());
        report.truncate(length.unwrap_or(0));
        let oom_killed = suspect && self.oom.read() > self.oom_before;
        let signal = status.terminating_signal();
        self.exit = Some(Exit { code, signal, cause: self.cause, oom_killed, duration, report });
        self.readers.iter_mut().for_each(|reader| reader.end_at(self.ring.end()));
        if self.journaled == Some(true) {
            self.write_journal();
        }
    }

    fn serve_readers(&mut self) {
        let mut orphaned = false;
        self.readers.retain_mut(|reader| {
            let served = reader.serve(&self.ring, self.exit.as_ref());
            orphaned |= reader.is_owner && served.is_err();
            served.is_ok_and(|done| !done)
        });
        if orphaned {
            self.stdio.close_input();
            self.write_journal();
        }
    }

    fn write_journal(&mut self) {
        if let Some(journaled) = &mut self.journaled {
            *journaled = true;
            // The report may hold secrets, and is for the owner alone.
            let exit = self.exit.clone().map(|exit| Exit { report: Vec::new(), ..exit });
            let entry =
                Entry { info: self.info.clone(), exit, offset: self.ring.start(), output: self.ring.runs() };
            let _ = entry.save(Path::new(CONTROL));
        }
    }
}
