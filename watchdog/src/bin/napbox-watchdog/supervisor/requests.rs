//! Reading each connection's request, and answering it or handing it to a child. Only `Exec` and `Connect` fork.

use std::{ops::ControlFlow::Continue, os::unix::net::UnixStream, path::Path, time::Duration};

use napbox_watchdog::{
    control::{CONTROL, ControlFile, Settings},
    frame::{self, Inbox},
    protocol::{Cause, CommandId, Reply, Request, Status, StopReason, VERSION, When},
};

use super::{Flow, Supervisor, children::Command, startup::connect_lifeline};
use crate::{
    cgroup,
    channel::{has_hung_up, reply},
    deadlines::now,
    keeper::Order,
    processes,
};

/// How many commands a status lists, so that it fits a socket's buffer.
const LISTED_COMMANDS: usize = 512;
const LISTED_STRANGERS: usize = 16;

impl Supervisor {
    pub(super) fn accept(&mut self, relayed: bool) {
        if relayed {
            // Until it took our uid, the relay looked like a stranger.
            self.lookout.expect_relays();
            if self.lookout.occupied {
                self.look_around();
                self.lookout.arm();
            }
        }
        let listener = if relayed { &self.relayed } else { &self.direct };
        if let Some(Ok((client, _))) = listener.as_ref().map(|listener| listener.accept())
            && client.set_nonblocking(true).is_ok()
        {
            self.callers.push((client, Inbox::default()));
        }
    }

    pub(super) fn serve_callers(&mut self) -> Flow {
        for index in (0..self.callers.len()).rev() {
            let (client, inbox) = &mut self.callers[index];
            let Some(frame) = inbox.read(&*client).transpose() else { continue };
            let (client, _) = self.callers.swap_remove(index);
            match frame.and_then(|(_, payload)| frame::decode(&payload)) {
                Ok((VERSION, request) | (_, request @ (Request::Status | Request::Stop(_)))) => {
                    self.serve(client, request)?;
                }
                _ => reply(&client, &Reply::Unsupported),
            }
        }
        Continue(())
    }

    fn serve(&mut self, client: UnixStream, request: Request) -> Flow {
        match request {
            Request::Stop(when) => self.stop_if(when, client),
            Request::Watch(watch) => self.hand_over(watch.id, &Order::Watch(watch), &client),
            Request::Kill(id, None) => self.hand_over(id, &Order::Kill(Cause::Cancelled), &client),
            Request::Kill(id, Some(signal)) => self.hand_over(id, &Order::Signal(signal), &client),
            _ if self.stopping.is_some() => reply(&client, &Reply::Stopping),
            Request::Status => reply(&client, &Reply::Status(self.status())),
            Request::Touch => self.touch(&client),
            Request::Reload => match Settings::load(Path::new(CONTROL)) {
                Ok(settings) => {
                    self.deadlines.apply(&settings);
                    self.settings = settings;
                    let _ = cgroup::limits().save(Path::new(CONTROL));
                    self.adopt_new_proxy();
                    self.touch(&client);
                }
                Err(error) => reply(&client, &Reply::Failed(format!("cannot read the settings: {error}"))),
            },
            Request::Exec(_) if self.main.is_some() => {
                reply(&client, &Reply::Failed("commands run in the guest, not beside it".into()))
            }
            Request::Exec(info) if self.freeze.is_some() => self.postponed.push((client, info)),
            Request::Exec(info) => self.start_command(client, info)?,
            Request::Freeze => self.begin_freeze(client),
            Request::Claim { creator } => self.claim(client, creator),
            Request::Connect(port) => {
                self.ensure_tunnel()?;
                self.mark_active();
                if self.tunnel.as_ref().is_none_or(|(_, orders)| orders.send(&port, Some(&client)).is_err()) {
                    reply(&client, &Reply::Failed("the sandbox has no room for another connection".into()));
                }
            }
        }
        Continue(())
    }

    /// The controller replaces a proxy that has died, and then asks for a reload.
    fn adopt_new_proxy(&mut self) {
        if let Some((_, lifeline)) = &mut self.proxy
            && has_hung_up(lifeline)
            && let Ok(new) = connect_lifeline()
        {
            *lifeline = new;
        }
    }

    fn touch(&mut self, client: &UnixStream) {
        self.mark_active();
        reply(client, &Reply::Status(self.status()));
    }

    fn stop_if(&mut self, when: When, client: UnixStream) {
        let status = self.status();
        let reason = match when {
            When::Now => Some(StopReason::Requested),
            When::NotBusy => (!status.busy).then_some(StopReason::Requested),
            When::Due => self.due().filter(|_| !status.busy),
        };
        if let Some(reason) = reason {
            self.begin_stop(reason);
        }
        match &mut self.stopping {
            Some(stopping) => {
                reply(&client, &Reply::Stopping);
                stopping.waiting.push(client);
            }
            None => reply(&client, &Reply::Status(status)),
        }
    }

    fn hand_over(&self, id: CommandId, order: &Order, client: &UnixStream) {
        let command = self.commands.iter().find(|command| command.info.id == id);
        match command.map(|command| command.channel.send(order, Some(client))) {
            Some(Ok(())) => {}
            Some(Err(error)) if error.kind() == std::io::ErrorKind::WouldBlock => {
                reply(client, &Reply::Failed("too many requests for this command at once".into()));
            }
            _ => reply(client, &Reply::UnknownCommand),
        }
    }

    pub(super) fn status_clock(&self) -> Status {
        let left = |deadline: Option<Duration>| deadline.map(|deadline| deadline.saturating_sub(now()));
        Status {
            busy: self.is_busy(),
            idle_left: left(self.deadlines.idle()).filter(|_| !self.is_busy()),
            lifetime_left: left(self.deadlines.lifetime()),
            hard_left: left(self.deadlines.hard()),
            ..Status::default()
        }
    }

    fn status(&mut self) -> Status {
        // A client that has seen its command end must not find it running.
        self.take_notes();
        self.check_lease();
        self.look_around();
        let alive = self.commands.iter().filter(|command| command.alive);
        let keepers = self.commands.iter().map(Command::keeper_pid);
        let strangers = if self.is_busy() { processes::split_by_ancestor(keepers).1 } else { Vec::new() };
        Status {
            commands: alive.map(|it| (it.info.clone(), it.first_exited)).take(LISTED_COMMANDS).collect(),
            strangers: strangers.into_iter().map(|process| process.name).take(LISTED_STRANGERS).collect(),
            memory_used: cgroup::memory_used(),
            ..self.status_clock()
        }
    }
}
