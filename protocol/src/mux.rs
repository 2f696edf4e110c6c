//! The relay: many connections over one byte stream, the trunk. Both of its ends run this loop.
//!
//! Each channel may have [`WINDOW`] bytes in flight, so a stalled reader holds up nobody else and
//! memory is bounded.
//!
//! A trunk that crosses a network can die without a word. So while any channel is open the caller
//! may send a heartbeat, and either end gives up on a trunk that has then been silent for too long.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::mpsc::Receiver,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    frame::{self, CHUNK, Inbox},
    outbox::Outbox,
    poller::{Event, Interest, Poller},
};

const WINDOW: usize = 2 * CHUNK;
/// Channels pause while the trunk is behind, so only a broken peer gets it this far.
const MAX_BACKLOG: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
enum Packet {
    Open,
    Data(ByteBuf),
    /// This many bytes have left the receiver's buffer.
    Credit(usize),
    /// The sender has no more to write.
    Finish,
    /// The sender's peer has gone, and reads no more either.
    Close,
    /// A heartbeat, with the time between two of them. It belongs to no channel.
    Ping(Duration),
    Pong,
}

/// How many heartbeats may go unanswered.
const MISSED_BEATS: u32 = 6;

/// Where an end's channels come from.
pub enum End<'a> {
    /// This end opens them: each socket from `sockets`, announced by a byte on `bell`, becomes one.
    Caller {
        /// The local ends of new channels.
        sockets: Receiver<UnixStream>,
        /// Closing it ends the loop.
        bell: UnixStream,
        /// The time between heartbeats, if there are to be any.
        heartbeat: Option<Duration>,
    },
    /// This end answers each new channel with a fresh connection.
    Callee(&'a dyn Fn() -> io::Result<UnixStream>),
}

struct Channel {
    socket: UnixStream,
    outbox: Outbox,
    credit: usize,
    reading: bool,
    /// What to do to the socket once the outbox has drained.
    closing: Option<Shutdown>,
}

struct Mux<W> {
    sink: W,
    outbox: Outbox,
    channels: BTreeMap<u64, Channel>,
    /// How many channels this end has opened.
    opened: u64,
    heartbeat: Option<Duration>,
    /// How many heartbeats' time has passed with no packet, and when the last of them ended.
    silent_beats: u32,
    last_beat: Instant,
}

enum Ready {
    Source,
    Sink,
    Bell,
    Channel(u64),
}

/// Carries channels until the trunk ends. `source` and `sink` must not block.
pub fn run(mut source: impl Read + AsFd, sink: impl AsFd, end: &End<'_>) -> io::Result<()> {
    let mut mux = Mux {
        sink,
        outbox: Outbox::default(),
        channels: BTreeMap::new(),
        opened: 0,
        heartbeat: match end {
            End::Caller { heartbeat, .. } => *heartbeat,
            End::Callee(_) => None,
        },
        silent_beats: 0,
        last_beat: Instant::now(),
    };
    let mut inbox = Inbox::default();
    let mut buffer = vec![0; CHUNK];
    loop {
        let patience = mux.beat(end)?;
        let mut poller = Poller::default();
        poller.readable(Some(&source), Ready::Source);
        poller.watch(
            &mux.sink,
            Interest {
                read: false,
                write: !mux.outbox.is_empty(),
            },
            Ready::Sink,
        );
        if let End::Caller { bell, .. } = end {
            poller.readable(Some(bell), Ready::Bell);
        }
        for (id, channel) in &mux.channels {
            let read = channel.reading && channel.credit > 0 && mux.outbox.is_empty();
            let write = !channel.outbox.is_empty();
            if read || write || !channel.reading {
                poller.watch(
                    &channel.socket,
                    Interest { read, write },
                    Ready::Channel(*id),
                );
            }
        }
        for Event { token, hung_up } in poller.wait(patience) {
            match (token, end) {
                (Ready::Source, _) => {
                    mux.silent_beats = 0;
                    while let Some((_, payload)) = inbox.read(&mut source)? {
                        let (id, packet) = frame::decode(&payload)?;
                        mux.receive(id, packet, end)?;
                    }
                }
                (Ready::Sink, _) if hung_up => return Ok(()),
                (Ready::Sink, _) => drop(mux.outbox.flush(&mux.sink)?),
                (Ready::Bell, End::Caller { sockets, bell, .. }) => {
                    if (&*bell).read(&mut buffer)? == 0 {
                        return Ok(());
                    }
                    for socket in sockets.try_iter() {
                        mux.open(socket)?;
                    }
                }
                (Ready::Bell, End::Callee(_)) => {}
                (Ready::Channel(id), _) => mux.pump(id, hung_up, &mut buffer)?,
            }
        }
    }
}

impl<W: AsFd> Mux<W> {
    /// Keeps the heartbeat, and returns the time until it is next due. Beats are counted, not
    /// timed, so that an end that was itself suspended does not blame the other.
    fn beat(&mut self, end: &End<'_>) -> io::Result<Option<Duration>> {
        let Some(interval) = self.heartbeat.filter(|_| !self.channels.is_empty()) else {
            return Ok(None);
        };
        if self.last_beat.elapsed() >= interval {
            self.last_beat = Instant::now();
            self.silent_beats += 1;
            if self.silent_beats > MISSED_BEATS {
                return Err(io::ErrorKind::TimedOut.into());
            }
            if let End::Caller { .. } = end {
                self.send(0, &Packet::Ping(interval))?;
            }
        }
        Ok(Some(interval.saturating_sub(self.last_beat.elapsed())))
    }

    fn open(&mut self, socket: UnixStream) -> io::Result<()> {
        self.opened += 1;
        self.add(self.opened, socket)?;
        self.send(self.opened, &Packet::Open)
    }

    fn send(&mut self, id: u64, packet: &Packet) -> io::Result<()> {
        if self.outbox.len() > MAX_BACKLOG {
            return Err(io::Error::other("the other end sends and does not read"));
        }
        self.outbox
            .send(&self.sink, &[], &frame::message(&(id, packet)))
    }

    fn add(&mut self, id: u64, socket: UnixStream) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let outbox = Outbox::default();
        self.channels.insert(
            id,
            Channel {
                socket,
                outbox,
                credit: WINDOW,
                reading: true,
                closing: None,
            },
        );
        Ok(())
    }

    fn receive(&mut self, id: u64, packet: Packet, end: &End<'_>) -> io::Result<()> {
        match (&packet, end) {
            (Packet::Open, End::Callee(connect)) => {
                let added = connect().and_then(|socket| self.add(id, socket));
                return added.or_else(|_| self.send(id, &Packet::Close));
            }
            (Packet::Ping(interval), End::Callee(_)) => {
                self.heartbeat = Some(*interval);
                return self.send(0, &Packet::Pong);
            }
            _ => {}
        }
        let Some(channel) = self.channels.get_mut(&id) else {
            return Ok(());
        };
        let mut delivered = 0;
        match packet {
            Packet::Data(bytes) if channel.outbox.len() + bytes.len() <= WINDOW => {
                let offered = channel.outbox.len() + bytes.len();
                // A peer that has gone is noticed by reading, after its last words.
                let _ = channel.outbox.send(&channel.socket, &[], &bytes);
                delivered = offered - channel.outbox.len();
            }
            Packet::Data(_) | Packet::Open | Packet::Ping(_) | Packet::Pong => {
                return Err(io::ErrorKind::InvalidData.into());
            }
            Packet::Credit(bytes) => {
                channel.credit = channel.credit.saturating_add(bytes).min(WINDOW)
            }
            Packet::Finish => channel.closing = Some(Shutdown::Write),
            Packet::Close => {
                channel.closing = Some(Shutdown::Both);
                channel.reading = false;
            }
        }
        self.settle(id, delivered)
    }

    /// Returns credit for `delivered` bytes, and passes on an end of stream that was waiting behind
    /// them.
    fn settle(&mut self, id: u64, delivered: usize) -> io::Result<()> {
        if let Some(channel) = self
            .channels
            .get_mut(&id)
            .filter(|channel| channel.outbox.is_empty())
        {
            match channel.closing.take() {
                Some(Shutdown::Both) => drop(self.channels.remove(&id)),
                Some(how) => drop(channel.socket.shutdown(how)),
                None => {}
            }
        }
        if delivered > 0 {
            self.send(id, &Packet::Credit(delivered))
        } else {
            Ok(())
        }
    }

    fn pump(&mut self, id: u64, hung_up: bool, buffer: &mut [u8]) -> io::Result<()> {
        let Some(channel) = self.channels.get_mut(&id) else {
            return Ok(());
        };
        let delivered = channel
            .outbox
            .flush(&channel.socket)
            .unwrap_or_else(|_| std::mem::take(&mut channel.outbox).len());
        if channel.reading && channel.credit > 0 {
            match channel
                .socket
                .read(&mut buffer[..channel.credit.min(CHUNK)])
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => {
                    channel.reading = false;
                    self.send(id, &Packet::Finish)?;
                }
                Ok(read) => {
                    channel.credit -= read;
                    self.send(id, &Packet::Data(ByteBuf::from(&buffer[..read])))?;
                }
            }
        } else if hung_up && !channel.reading {
            self.channels.remove(&id);
            return self.send(id, &Packet::Close);
        }
        self.settle(id, delivered)
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, sync::mpsc, thread};

    use super::*;

    #[test]
    fn a_silent_trunk_is_given_up_while_a_channel_is_open() {
        let (near, _silent) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let (open, sockets) = mpsc::channel();
        let (mut ring, bell) = UnixStream::pair().unwrap();
        let (_ours, theirs) = UnixStream::pair().unwrap();
        open.send(theirs).unwrap();
        ring.write_all(&[0]).unwrap();
        let end = End::Caller {
            sockets,
            bell,
            heartbeat: Some(Duration::from_millis(5)),
        };
        assert_eq!(
            run(&near, &near, &end).unwrap_err().kind(),
            io::ErrorKind::TimedOut
        );
    }

    #[test]
    fn a_stalled_channel_holds_up_no_other_and_half_closes_cross() {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        far.set_nonblocking(true).unwrap();
        let (open, sockets) = mpsc::channel();
        let (mut ring, bell) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            run(
                &near,
                &near,
                &End::Caller {
                    sockets,
                    bell,
                    heartbeat: None,
                },
            )
        });
        let echo = || {
            let (ours, theirs) = UnixStream::pair()?;
            thread::spawn(move || io::copy(&mut &theirs, &mut &theirs));
            Ok(ours)
        };
        thread::spawn(move || run(&far, &far, &End::Callee(&echo)));
        let data: Vec<u8> = (0..=250u8).cycle().take(8 * WINDOW).collect();
        let mut send = || {
            let (ours, theirs) = UnixStream::pair().unwrap();
            open.send(theirs).unwrap();
            ring.write_all(&[0]).unwrap();
            let mut writer = ours.try_clone().unwrap();
            let data = data.clone();
            thread::spawn(move || {
                writer
                    .write_all(&data)
                    .and_then(|()| writer.shutdown(Shutdown::Write))
            });
            ours
        };
        let stalled = send();
        let lively = send();
        for mut channel in [lively, stalled] {
            let mut echoed = Vec::new();
            channel.read_to_end(&mut echoed).unwrap();
            assert!(echoed == data);
        }
    }
}
