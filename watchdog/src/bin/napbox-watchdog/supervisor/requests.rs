//! Reading each connection's request, and answering it or handing it to a child. Status, kill and
//! stop take no fork, and so work at the pids limit.

use std::{io, ops::ControlFlow::Continue, os::unix::net::UnixStream};

use napbox_protocol::{
    frame::{self, Inbox},
    messages::{Cause, CommandId, Reply, Request, StopReason, VERSION, When},
};

use super::{Flow, Supervisor, configure::Proxy};
use crate::{channel::reply, keeper::Order};

/// A connection whose request has not arrived yet.
pub struct Caller {
    pub client: UnixStream,
    inbox: Inbox,
}

/// A request that waits for the end of a freeze.
pub struct Postponed {
    pub client: UnixStream,
    pub request: Request,
}

impl Supervisor {
    pub(super) fn accept_direct(&mut self) {
        let accepted = self
            .direct
            .as_ref()
            .and_then(|listener| listener.accept().ok());
        self.admit(accepted.map(|(client, _)| client));
    }

    pub(super) fn accept_relayed(&mut self) {
        // Until it took our uid, the relay looked like a stranger.
        self.lookout.expect_relays();
        if self.lookout.occupied {
            self.look_around();
            self.lookout.arm();
        }
        let accepted = self
            .relayed
            .as_ref()
            .and_then(|listener| listener.accept().ok());
        self.admit(accepted.map(|(client, _)| client));
    }

    fn admit(&mut self, client: Option<UnixStream>) {
        if let Some(client) = client
            && client.set_nonblocking(true).is_ok()
        {
            self.callers.push(Caller {
                client,
                inbox: Inbox::default(),
            });
        }
    }

    pub(super) fn serve_callers(&mut self) -> Flow {
        for index in (0..self.callers.len()).rev() {
            let Caller { client, inbox } = &mut self.callers[index];
            let Some(frame) = inbox.read(&*client).transpose() else {
                continue;
            };
            let Caller { client, .. } = self.callers.swap_remove(index);
            match frame.and_then(|(_, payload)| frame::decode::<(u16, Request)>(&payload)) {
                Ok((version, request)) if version == VERSION || request.is_in_every_version() => {
                    self.serve(client, request)?;
                }
                _ => reply(&client, &Reply::Unsupported),
            }
        }
        Continue(())
    }

    pub(super) fn serve(&mut self, client: UnixStream, request: Request) -> Flow {
        match request {
            Request::Stop(when) => self.stop_if(when, client),
            Request::Watch(watch) => self.hand_over(watch.id, &Order::Watch(watch), &client),
            Request::Kill(id, None) => self.hand_over(id, &Order::Kill(Cause::Cancelled), &client),
            Request::Kill(id, Some(signal)) => self.hand_over(id, &Order::Signal(signal), &client),
            Request::History(query) => self.send_history(client, query)?,
            _ if self.stopping.is_some() => reply(&client, &Reply::Stopping),

            Request::Status => reply(&client, &Reply::Status(self.status())),
            Request::Configure(settings) => reply(&client, &self.configure(*settings)),
            Request::Freeze => self.begin_freeze(client),
            Request::Ping => {
                let proxy_lost = self.proxy.as_ref().is_some_and(Proxy::is_lost);
                reply(&client, &Reply::Pong { proxy_lost });
            }
            _ if !self.is_configured => reply(&client, &Reply::Unconfigured),

            Request::Touch => {
                self.mark_active();
                reply(&client, &Reply::Status(self.status()));
            }
            Request::Hold => {
                reply(&client, &Reply::Done);
                self.holds.push(client);
            }
            Request::Claim { creator } => self.claim(client, creator),
            Request::Connect(port) => self.connect(client, port)?,
            Request::Exec(_) | Request::Files(_) if self.main.is_some() => {
                reply(
                    &client,
                    &Reply::Failed("commands run in the guest, not beside it".into()),
                );
            }
            Request::Exec(_) | Request::Files(_) if self.freeze.is_some() => {
                self.postponed.push(Postponed { client, request });
            }
            Request::Exec(info) => self.start_command(client, info)?,
            Request::Files(user) => self.start_transfer(client, user)?,
        }
        Continue(())
    }

    fn connect(&mut self, client: UnixStream, port: u16) -> Flow {
        self.ensure_tunnel()?;
        self.mark_active();
        if self
            .tunnel
            .as_ref()
            .is_none_or(|tunnel| tunnel.channel.send(&port, Some(&client)).is_err())
        {
            reply(
                &client,
                &Reply::Failed("the sandbox has no room for another connection".into()),
            );
        }
        Continue(())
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
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                reply(
                    client,
                    &Reply::Failed("too many requests for this command at once".into()),
                );
            }
            _ => reply(client, &Reply::UnknownCommand),
        }
    }
}
