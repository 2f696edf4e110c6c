//! The children that PID 1 forks, and what it does when they end.

use std::{
    io,
    ops::ControlFlow::{self, Continue},
    os::unix::net::UnixStream,
    path::Path,
};

use napbox_watchdog::{
    control::CONTROL,
    journal,
    protocol::{CommandInfo, LaunchError, Reply, Step},
};
use rustix::process::Pid;

use super::{Flow, Supervisor};
use crate::{
    channel::{Channel, reply},
    disk::{
        meter::Reach,
        writers::{self, Suspect},
    },
    keeper::{self, Assignment, Note, Order},
    log, processes, tunnel,
};

/// A command, as PID 1 sees it.
pub struct Command {
    keeper: Pid,
    pub channel: Channel,
    pub info: CommandInfo,
    alone: bool,
    /// Whether any process of its tree is alive. The keeper may outlast them, for a slow reader.
    pub alive: bool,
    pub first_exited: bool,
}

impl Command {
    pub fn keeper_pid(&self) -> i32 {
        self.keeper.as_raw_pid()
    }

    pub fn as_suspect(&self) -> Option<Suspect> {
        let channel = self.channel.try_clone().ok().filter(|_| self.alive)?;
        Some(Suspect { keeper: self.keeper_pid(), channel })
    }
}

/// What a process does after it leaves the loop.
pub enum Job {
    Exit,
    Keep(Assignment),
    Tunnel(Channel),
    Measure(Reach),
    Reset,
}

impl Job {
    pub fn run(self, supervisor: Supervisor) -> i32 {
        if let Self::Exit = self {
            let code = supervisor.exit_code;
            // Waiting clients should see their connections end with the process, not just before.
            std::mem::forget(supervisor);
            return code;
        }
        let suspects: Vec<Suspect> = match self {
            Self::Measure(_) => supervisor.commands.iter().filter_map(Command::as_suspect).collect(),
            _ => Vec::new(),
        };
        // Dropping the rest closes the child's copies of PID 1's descriptors.
        let (settings, oom, listener, pristine) = {
            let Supervisor { settings, oom, proxy, lease, .. } = { supervisor };
            (settings, oom, proxy.map(|(listener, _)| listener), lease.into_pristine())
        };
        match (self, pristine) {
            (Self::Keep(assignment), ..) => keeper::run(assignment, &settings, &oom),
            (Self::Tunnel(orders), ..) => tunnel::run(&orders, listener.as_ref()),
            (Self::Measure(reach), _) => {
                writers::enforce(&settings, reach, &suspects);
                0
            }
            (Self::Reset, Some(pristine)) => pristine
                .restore(settings.user)
                .inspect_err(|error| log(&format!("cannot reset: {error}")))
                .map_or(1, |()| 0),
            _ => 1,
        }
    }
}

impl Supervisor {
    pub(super) fn start_command(&mut self, client: UnixStream, info: CommandInfo) -> Flow {
        // Sent before the fork, so that the launch is on its way meanwhile.
        reply(&client, &Reply::Accepted(self.status_clock().hard_left.filter(|_| self.settings.self_stop)));
        // Only the oldest live command can still think that it is alone.
        let oldest = self.commands.iter_mut().find(|command| command.alive);
        let alone = oldest.is_none();
        if let Some(oldest) = oldest.filter(|oldest| oldest.alone) {
            oldest.alone = oldest.channel.send(&Order::NotAlone, None).is_err();
        }
        let mut client = Some(client);
        let gauge = self.disk.begin_command();
        let forked = self.fork_with_channel(|channel| {
            let client = client.take().expect("a job is made once");
            Job::Keep(Assignment { client, channel, info: info.clone(), alone, gauge })
        })?;
        match (forked, client) {
            (Ok((keeper, channel)), _) => {
                self.commands.push(Command {
                    keeper,
                    channel,
                    info,
                    alone,
                    alive: true,
                    first_exited: false,
                });
            }
            (Err(error), Some(client)) => {
                let errno = error.raw_os_error().unwrap_or(0);
                reply(&client, &Reply::NotStarted(LaunchError { step: Step::Fork, errno }));
            }
            (Err(_), None) => {}
        }
        Continue(())
    }

    fn fork_with_channel(
        &mut self,
        job: impl FnOnce(Channel) -> Job,
    ) -> ControlFlow<Job, io::Result<(Pid, Channel)>> {
        match Channel::pair() {
            Ok((ours, theirs)) => Continue(self.fork(|| job(theirs))?.map(|pid| (pid, ours))),
            Err(error) => Continue(Err(error)),
        }
    }

    pub(super) fn order_all(&self, order: &Order) {
        for command in &self.commands {
            let _ = command.channel.send(order, None);
        }
    }

    pub(super) fn take_notes(&mut self) {
        let mut ended = false;
        for command in self.commands.iter_mut().filter(|command| command.alive) {
            while let Some((note, _)) = command.channel.receive() {
                command.first_exited = true;
                command.alive = matches!(note, Note::FirstExited);
                ended |= !command.alive;
            }
        }
        if ended {
            self.mark_active();
        }
    }

    pub(super) fn ensure_tunnel(&mut self) -> Flow {
        if self.tunnel.is_none() {
            self.tunnel = self.fork_with_channel(Job::Tunnel)?.ok();
        }
        Continue(())
    }

    pub(super) fn serve_proxy_port(&mut self) -> Flow {
        self.ensure_tunnel()?;
        if let (None, Some((listener, _))) = (&self.tunnel, &self.proxy) {
            // Nothing can fork. Turning the connection away beats waking for it for ever.
            drop(listener.accept());
        }
        Continue(())
    }

    pub(super) fn reap(&mut self) {
        let mut ended = Vec::new();
        processes::reap(|pid, status| ended.push((pid, processes::exit_code(status))));
        for (pid, code) in ended {
            if let Some(index) = self.commands.iter().position(|command| command.keeper == pid) {
                self.keeper_ended(index, code);
            } else if self.main.take_if(|main| *main == pid).is_some() {
                self.exit_code = code;
                self.terminate_all();
            } else if self.tunnel.take_if(|(tunnel, _)| *tunnel == pid).is_none()
                && !self.measurement_ended(pid)
                && !self.reset_ended(pid, code)
            {
                // An orphan of a stranger's, or of a keeper that was killed.
                self.mark_active();
            }
        }
    }

    fn keeper_ended(&mut self, index: usize, code: i32) {
        if self.commands.remove(index).alive {
            self.mark_active();
        }
        if code != keeper::LEFT_NO_ENTRY {
            journal::prune(Path::new(CONTROL), |id| {
                self.commands.iter().any(|command| command.info.id == id)
            });
        }
    }
}
