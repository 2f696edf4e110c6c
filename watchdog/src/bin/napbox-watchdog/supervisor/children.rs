//! The children that PID 1 forks, and what it does when they end.

use std::{
    io,
    ops::ControlFlow::{self, Break, Continue},
    os::unix::net::UnixStream,
    path::Path,
};

use napbox_protocol::{
    control::CONTROL,
    journal::{self, Query},
    messages::{CommandInfo, LaunchError, Reply, Step},
};
use rustix::process::Pid;

use super::{Flow, Supervisor};
use crate::{
    channel::{Channel, reply},
    disk::{
        meter::Reach,
        writers::{self, Suspect},
    },
    history,
    keeper::{self, Note, Order, Origin},
    log, processes, sys, transfer, tunnel,
};

/// A command, as PID 1 sees it.
pub struct Command {
    keeper: Pid,
    pub channel: Channel,
    pub info: CommandInfo,
    pub is_resident: bool,
    /// Whether its keeper takes it for the only command, and so for the cause of any OOM kill.
    alone: bool,
    /// Whether any process of its tree is alive. The keeper may outlast them, for a slow reader.
    pub alive: bool,
    pub first_exited: bool,
}

impl Command {
    pub fn keeper_pid(&self) -> i32 {
        self.keeper.as_raw_pid()
    }

    pub fn is_work(&self) -> bool {
        self.alive && !self.is_resident
    }

    pub fn as_suspect(&self) -> Option<Suspect> {
        let channel = self.channel.try_clone().ok().filter(|_| self.alive)?;
        Some(Suspect {
            keeper: self.keeper_pid(),
            channel,
        })
    }
}

/// A child that PID 1 can send orders to.
pub struct Child {
    pub pid: Pid,
    pub channel: Channel,
}

/// What a process does after it leaves the loop.
pub enum Job {
    Exit,
    Keep(Box<keeper::Assignment>),
    Transfer(transfer::Assignment),
    History {
        client: UnixStream,
        query: Query,
    },
    Tunnel(Channel),
    Measure {
        reach: Reach,
        suspects: Vec<Suspect>,
    },
    Reset,
}

impl Job {
    /// Returns the status to exit with.
    pub fn run(self, supervisor: Supervisor) -> i32 {
        if let Self::Exit = self {
            let code = supervisor.exit_code;
            // Waiting clients should see their connections end with the process, not just before.
            std::mem::forget(supervisor);
            return code;
        }
        // Dropping the rest closes the child's copies of PID 1's descriptors.
        let Supervisor {
            settings,
            oom,
            proxy,
            lease,
            ..
        } = { supervisor };
        let proxy_port = proxy.map(|proxy| proxy.listener);
        let pristine = lease.into_pristine();
        let result = match self {
            Self::Keep(assignment) => return keeper::run(*assignment, &settings, &oom),
            Self::Transfer(assignment) => {
                drop(proxy_port);
                transfer::run(assignment, &settings)
            }
            Self::History { client, query } => history::send(&client, query),
            Self::Tunnel(orders) => return tunnel::run(&orders, proxy_port.as_ref()),
            Self::Measure { reach, suspects } => {
                writers::enforce(&settings, reach, &suspects);
                Ok(())
            }
            Self::Reset => match pristine {
                Some(pristine) => pristine
                    .restore(settings.user)
                    .inspect_err(|error| log(&format!("cannot reset: {error}"))),
                None => return 1,
            },
            Self::Exit => Ok(()),
        };
        i32::from(result.is_err())
    }
}

impl Supervisor {
    /// Forks. The child leaves the loop with `job`; PID 1 gets the child's pid, or the error.
    pub(super) fn fork(&self, job: impl FnOnce() -> Job) -> ControlFlow<Job, io::Result<Pid>> {
        match sys::fork().transpose() {
            None => Break(job()),
            Some(result) => Continue(result),
        }
    }

    /// The same with a channel, for a child that takes `work` over. If there is none, that comes
    /// back.
    pub(super) fn fork_for<T>(
        &self,
        work: T,
        job: impl FnOnce(T, Channel) -> Job,
    ) -> ControlFlow<Job, Result<Child, (T, io::Error)>> {
        let (ours, theirs) = match Channel::pair() {
            Ok(pair) => pair,
            Err(error) => return Continue(Err((work, error))),
        };
        match sys::fork() {
            Ok(None) => Break(job(work, theirs)),
            Ok(Some(pid)) => Continue(Ok(Child { pid, channel: ours })),
            Err(error) => Continue(Err((work, error))),
        }
    }

    pub(super) fn start_command(&mut self, client: UnixStream, info: CommandInfo) -> Flow {
        let hard_left = self
            .clock_status()
            .hard_left
            .filter(|_| self.settings.self_stop);
        // Sent before the fork, so that the launch is on its way meanwhile.
        reply(&client, &Reply::Accepted(hard_left));
        self.start_keeper(Origin::Client(client), info)
    }

    pub(super) fn start_keeper(&mut self, origin: Origin, info: CommandInfo) -> Flow {
        // Only the oldest live command can still think that it is alone.
        let oldest = self.commands.iter_mut().find(|command| command.alive);
        let alone = oldest.is_none();
        if let Some(oldest) = oldest.filter(|oldest| oldest.alone) {
            oldest.alone = oldest.channel.send(&Order::NotAlone, None).is_err();
        }
        let is_resident = matches!(origin, Origin::Resident(_));
        let gauge = self.disk.begin_command();
        let job = |origin, channel| {
            Job::Keep(
                keeper::Assignment {
                    origin,
                    channel,
                    info: info.clone(),
                    alone,
                    gauge,
                }
                .into(),
            )
        };
        match self.fork_for(origin, job)? {
            Ok(Child {
                pid: keeper,
                channel,
            }) => self.commands.push(Command {
                keeper,
                channel,
                info,
                is_resident,
                alone,
                alive: true,
                first_exited: false,
            }),
            Err((Origin::Client(client), error)) => {
                let errno = error.raw_os_error().unwrap_or(0);
                reply(
                    &client,
                    &Reply::NotStarted(LaunchError {
                        step: Step::Fork,
                        errno,
                    }),
                );
            }
            Err((Origin::Resident(_), _)) => {}
        }
        Continue(())
    }

    pub(super) fn send_history(&mut self, client: UnixStream, query: Query) -> Flow {
        match self.fork_for(client, |client, _| Job::History { client, query })? {
            Ok(child) => self.historians.push(child.pid),
            Err((client, error)) => reply(&client, &Reply::Failed(error.to_string())),
        }
        // The new pid is no visitor's.
        self.lookout.arm();
        Continue(())
    }

    pub(super) fn order_all(&self, order: &Order) {
        for command in &self.commands {
            let _ = command.channel.send(order, None);
        }
    }

    pub(super) fn take_notes(&mut self) {
        let mut work_has_ended = false;
        for command in self.commands.iter_mut().filter(|command| command.alive) {
            while let Some(received) = command.channel.receive() {
                command.first_exited = true;
                command.alive = matches!(received.message, Note::FirstExited);
                work_has_ended |= !command.alive && !command.is_resident;
            }
        }
        if work_has_ended {
            self.mark_active();
        }
        self.take_transfer_notes();
    }

    pub(super) fn ensure_tunnel(&mut self) -> Flow {
        if self.tunnel.is_none() {
            self.tunnel = self.fork_for((), |(), orders| Job::Tunnel(orders))?.ok();
        }
        Continue(())
    }

    pub(super) fn serve_proxy_port(&mut self) -> Flow {
        self.ensure_tunnel()?;
        if let (None, Some(proxy)) = (&self.tunnel, &self.proxy) {
            // Nothing can fork. Turning the connection away beats waking for it for ever.
            drop(proxy.listener.accept());
        }
        Continue(())
    }

    pub(super) fn reap(&mut self) {
        processes::reap(|pid, status| self.child_exited(pid, processes::exit_code(status)));
    }

    fn child_exited(&mut self, pid: Pid, code: i32) {
        if let Some(index) = self
            .commands
            .iter()
            .position(|command| command.keeper == pid)
        {
            return self.keeper_exited(index, code);
        }
        if self.main.take_if(|main| *main == pid).is_some() {
            self.exit_code = code;
            return self.terminate_all();
        }
        let was_ours = self.transfer_exited(pid)
            || self.tunnel.take_if(|tunnel| tunnel.pid == pid).is_some()
            || self
                .historians
                .extract_if(.., |historian| *historian == pid)
                .count()
                > 0
            || self.measurement_ended(pid)
            || self.reset_ended(pid, code);
        if !was_ours {
            // An orphan of a stranger's, or of a keeper that was killed.
            self.mark_active();
        }
    }

    fn keeper_exited(&mut self, index: usize, code: i32) {
        if self.commands.remove(index).is_work() {
            self.mark_active();
        }
        if code != keeper::LEFT_NO_ENTRY {
            let is_running = |id| self.commands.iter().any(|command| command.info.id == id);
            journal::prune(Path::new(CONTROL), is_running);
        }
    }
}
