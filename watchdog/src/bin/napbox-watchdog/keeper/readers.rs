//! The clients of one command, each at its own offset in the ring.

use std::{io, os::unix::net::UnixStream};

use napbox_protocol::{
    frame::{self, CHUNK, Inbox, Tag},
    messages::{Input, Reply},
    outbox::Outbox,
};

use super::{End, ring::Ring, stdio::Stdio};
use crate::channel::reply;

pub struct Reader {
    pub client: UnixStream,
    /// Whether this is the client that started the command.
    pub is_owner: bool,
    inbox: Inbox,
    outbox: Outbox,
    offset: u64,
    /// The offset at which its output ends, once that is known.
    until: Option<u64>,
    /// Whether its last message is in the outbox.
    concluded: bool,
    gone: bool,
}

impl Reader {
    pub fn owner(client: UnixStream) -> Self {
        Self {
            client,
            is_owner: true,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            offset: 0,
            until: None,
            concluded: false,
            gone: false,
        }
    }

    pub fn watcher(client: UnixStream, greeting: &Reply, offset: u64, until: Option<u64>) -> Self {
        reply(&client, greeting);
        Self {
            is_owner: false,
            offset,
            until,
            ..Self::owner(client)
        }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn is_blocked(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn end_at(&mut self, offset: u64) {
        self.until.get_or_insert(offset);
    }

    /// Lets the client go with nothing more said.
    pub fn dismiss(&mut self) {
        self.concluded = true;
    }

    /// Passes on one frame of input. While the command takes none, only a hang-up wakes us.
    pub fn take_input(&mut self, stdio: &mut Stdio, hung_up: bool) {
        if stdio.blocked_input().is_some() {
            self.gone |= hung_up;
            return;
        }
        match self.inbox.read(&self.client) {
            Ok(None) => {}
            Ok(Some((Tag::Stdin, bytes))) => stdio.write_input(&bytes),
            Ok(Some((_, payload))) => match frame::decode(&payload) {
                Ok(Input::CloseStdin) => stdio.close_input(),
                Ok(Input::Resize(size)) => stdio.resize(size),
                _ => self.gone = true,
            },
            Err(_) => self.gone = true,
        }
    }

    /// Sends as much as the client takes. Returns whether it has had everything, or an error if it
    /// left first.
    pub fn serve(&mut self, ring: &Ring, end_of_command: Option<&End>) -> io::Result<bool> {
        if self.gone && !self.concluded {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.outbox.flush(&self.client)?;
        while self.outbox.is_empty() && !self.concluded {
            let end = self.until.unwrap_or(ring.end());
            if self.offset < end.min(ring.start()) {
                self.offset = end.min(ring.start());
                self.say(&Reply::Gap(self.offset))?;
            } else if self.offset < end {
                let most = usize::try_from(end - self.offset).map_or(CHUNK, |left| left.min(CHUNK));
                let (stream, bytes) = ring.read(self.offset, most);
                self.outbox.send(
                    &self.client,
                    &frame::header(stream.into(), bytes.len()),
                    bytes,
                )?;
                self.offset += bytes.len() as u64;
            } else if self.until.is_some() {
                self.concluded = true;
                self.say_end(end_of_command)?;
            } else {
                break;
            }
        }
        Ok(self.concluded && self.outbox.is_empty())
    }

    fn say_end(&mut self, end: Option<&End>) -> io::Result<()> {
        let Some(End {
            exit,
            output_open,
            refused,
        }) = end
        else {
            return self.say(&Reply::Done);
        };
        let mut exit = exit.clone();
        if !self.is_owner {
            exit.report.clear();
        } else if !refused.is_empty() {
            self.say(&Reply::Refused(refused.clone()))?;
        }
        self.say(&Reply::Exited {
            exit,
            output_open: *output_open,
        })
    }

    fn say(&mut self, reply: &Reply) -> io::Result<()> {
        self.outbox.send(&self.client, &[], &frame::message(reply))
    }
}
