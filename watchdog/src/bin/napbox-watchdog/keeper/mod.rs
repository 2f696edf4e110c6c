//! The child that owns one command. As a subreaper it inherits every orphan of that command, so the
//! command's tree is exactly its descendants, whatever they do with `setsid` or double forks.

mod disk;
mod ending;
mod journal;
mod launch;
mod mask;
mod orders;
mod readers;
mod refusals;
mod ring;
mod stdio;
mod stragglers;
mod tree;

use std::{fs::File, os::unix::net::UnixStream, time::Duration};

use napbox_protocol::{
    frame::{self, CHUNK, Inbox},
    journal::Stream,
    messages::{Cause, CommandInfo, Exit, Input, Launch, Reply},
    poller::{Event, Interest, Poller},
    settings::Settings,
};
use rustix::process::{Pid, WaitStatus, getpid, set_child_subreaper};

use self::{
    disk::DiskShare, journal::Journal, readers::Reader, refusals::Refusals, ring::Ring,
    stdio::Stdio, stragglers::Stragglers,
};
pub use self::{
    orders::{Note, Order},
    tree::Tree,
};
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

/// Who wants a command run.
pub enum Origin {
    /// A client, which has yet to send the launch.
    Client(UnixStream),
    Resident(Launch),
}

pub struct Assignment {
    pub origin: Origin,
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
    /// What the proxy refused meanwhile.
    refused: Vec<String>,
}

/// The end of the first process, while the output may not have ended yet.
struct FirstExit {
    status: WaitStatus,
    at: Duration,
    stragglers: Stragglers,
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
    journal: Journal,
    refusals: Option<Refusals<'a>>,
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
    let Ok(signals) = &Signals::trap() else {
        return LEFT_NO_ENTRY;
    };
    let Assignment {
        origin,
        channel,
        info,
        alone,
        gauge,
    } = assignment;
    let _ = set_child_subreaper(Some(getpid()));
    let disk = DiskShare::begin(settings, gauge);
    let oom_before = oom.read();
    let refusals = Refusals::begin(settings);
    let (launch, client) = match origin {
        Origin::Client(client) => (await_launch(&client, &channel), Some(client)),
        Origin::Resident(launch) => (Some(launch), None),
    };
    let Some(launch) = launch else {
        let _ = channel.send(&Note::AllExited, None);
        return LEFT_NO_ENTRY;
    };
    let began = now();
    let tree = Tree::of(getpid().as_raw_pid(), settings);
    let child = match launch::spawn(&launch, settings, tree.mark(), disk.throttle) {
        Ok(child) => child,
        Err(error) => {
            let _ = channel.send(&Note::AllExited, None);
            if let Some(client) = &client {
                reply(client, &Reply::NotStarted(error));
            }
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
        readers: client.into_iter().map(Reader::owner).collect(),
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
        journal: Journal::new(settings),
        refusals,
    };
    drop(launch);
    let mut buffer = Vec::with_capacity(CHUNK);
    while keeper.is_needed() {
        keeper.turn(signals, &mut buffer);
    }
    LEFT_NO_ENTRY + i32::from(keeper.journal.has_entry)
}

/// Gives up if the client leaves, or takes so long that it must be stuck.
fn await_launch(client: &UnixStream, channel: &Channel) -> Option<Launch> {
    const PATIENCE: Duration = Duration::from_secs(60);
    let mut inbox = Inbox::default();
    loop {
        if let Some((_, payload)) = inbox.read(client).ok()? {
            let Input::Launch(launch) = frame::decode(&payload).ok()? else {
                return None;
            };
            return Some(launch);
        }
        let mut poller = Poller::default();
        poller.readable(Some(client), true);
        poller.watch(channel, Interest::HANG_UP, false);
        poller
            .wait(Some(PATIENCE))
            .first()
            .filter(|is_client| is_client.token)?;
    }
}

impl Keeper<'_> {
    fn is_needed(&self) -> bool {
        let is_awaited = !self.readers.is_empty() || self.journal.next_attempt().is_some();
        self.has_children || self.end.is_none() || (is_awaited && !self.stopping)
    }

    /// Only the owner holds the command back, and only until it has ended.
    fn is_held_back(&self) -> bool {
        self.end.is_none()
            && self
                .owner_offset()
                .is_some_and(|offset| offset < self.ring.end())
    }

    fn watches_strays(&self) -> bool {
        self.has_children && self.first_exit.is_some() && self.tree.mark().is_some()
    }

    /// How long to wait if nothing happens.
    fn patience(&self) -> Option<Duration> {
        let deadline = match &self.first_exit {
            None => self.timeout,
            Some(first) if self.end.is_none() && !self.is_held_back() => {
                Some(first.stragglers.next_look())
            }
            Some(_) => None,
        };
        let waits = [
            deadline
                .map(|at| at.saturating_sub(now()))
                .filter(|_| !self.killing),
            (self.killing && self.has_children).then_some(KILL_AGAIN),
            self.watches_strays().then_some(LOOK_AGAIN),
            self.journal.next_attempt(),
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
            poller.watch(input, Interest::WRITE, Ready::Input);
        }
        let takes_input = self.stdio.blocked_input().is_none();
        for (index, reader) in self.readers.iter().enumerate() {
            poller.watch(
                &reader.client,
                Interest {
                    read: takes_input,
                    write: reader.is_blocked(),
                },
                Ready::Reader(index),
            );
        }
        let events = poller.wait(self.patience());
        if events.is_empty() && self.journal.next_attempt().is_some() {
            self.write_journal();
        }
        if let Some(first) = self.first_exit.as_mut().filter(|_| held_back) {
            first.stragglers.excuse();
        }
        for Event { token, hung_up } in events {
            match token {
                Ready::Orders => self.take_orders(),
                Ready::Signals => self.reap(signals),
                Ready::Starting => self.confirm_start(),
                Ready::Output(stream) => {
                    let keep_from = self.owner_offset();
                    self.stdio.read(stream, buffer, |bytes| {
                        self.ring.push(stream, bytes, keep_from)
                    });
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

    fn owner_offset(&self) -> Option<u64> {
        self.readers
            .first()
            .filter(|reader| reader.is_owner)
            .map(Reader::offset)
    }

    fn reap(&mut self, signals: &Signals) {
        while signals.next().is_some() {}
        let had_children = self.has_children;
        self.has_children = processes::reap(|pid, status| {
            if pid == self.first && self.first_exit.is_none() {
                self.first_exit = Some(FirstExit {
                    status,
                    at: now(),
                    stragglers: Stragglers::new(self.ring.end()),
                });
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
        let answer = match failure {
            Some(error) => Reply::NotStarted(error),
            None => Reply::Started {
                terminal: self.stdio.is_terminal(),
            },
        };
        if let Some(owner) = self.readers.iter_mut().find(|reader| reader.is_owner) {
            reply(&owner.client, &answer);
            if self.detached && failure.is_none() {
                owner.dismiss();
            }
        }
        if failure.is_some() {
            sys::exit(LEFT_NO_ENTRY);
        }
        if let Some(notice) = self.disk.throttle.notice() {
            self.say(&notice);
        }
    }

    /// Adds a line of our own to the command's output.
    fn say(&mut self, line: &str) {
        let keep_from = self.owner_offset();
        if self.stdio.is_terminal() {
            self.ring
                .push(Stream::Stdout, format!("{line}\r\n").as_bytes(), keep_from);
        } else {
            self.ring
                .push(Stream::Stderr, format!("{line}\n").as_bytes(), keep_from);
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
}
