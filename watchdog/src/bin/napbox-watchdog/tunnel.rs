//! The child that carries bytes across the sandbox's wall: forwarded ports inwards, proxy
//! connections outwards.
//!
//! One process serves all connections, so they cost one place under the pids limit.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
};

use napbox_protocol::{
    control::{CONTROL, PROXY, SOCKET},
    frame::CHUNK,
    messages::Reply,
    outbox::Outbox,
    poller::{Event, Interest, Poller},
};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use crate::channel::{Channel, Received, reply};

struct Side {
    socket: OwnedFd,
    outbox: Outbox,
    reading: bool,
}

struct Pair([Side; 2]);

enum Ready {
    Orders,
    Proxy,
    Side(usize, usize),
}

pub fn run(orders: &Channel, proxy: Option<&TcpListener>) -> i32 {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            maximum: most,
        },
    );
    let mut pairs = Vec::<Option<Pair>>::new();
    let mut buffer = vec![0; CHUNK];
    loop {
        let mut poller = Poller::default();
        poller.readable(Some(orders), Ready::Orders);
        poller.readable(proxy, Ready::Proxy);
        for (index, Pair(sides)) in pairs.iter().flatten().enumerate() {
            for (which, side) in sides.iter().enumerate() {
                let read = side.reading && sides[1 - which].outbox.is_empty();
                let write = !side.outbox.is_empty();
                if read || write {
                    poller.watch(
                        &side.socket,
                        Interest { read, write },
                        Ready::Side(index, which),
                    );
                }
            }
        }
        for Event { token, hung_up } in poller.wait(None) {
            match token {
                Ready::Orders if hung_up => return 0,
                Ready::Orders => {
                    while let Some(Received {
                        message: port,
                        client: Some(client),
                    }) = orders.receive()
                    {
                        pairs.push(inwards(client, port));
                    }
                }
                Ready::Proxy => pairs.push(proxy.and_then(|listener| outwards(listener).ok())),
                Ready::Side(index, which) => {
                    pairs[index].take_if(|pair| !pair.serve(which, &mut buffer));
                }
            }
        }
        pairs.retain(Option::is_some);
    }
}

fn inwards(client: UnixStream, port: u16) -> Option<Pair> {
    let server = connect(Ipv4Addr::LOCALHOST.into(), port)
        .or_else(|_| connect(Ipv6Addr::LOCALHOST.into(), port));
    reply(
        &client,
        &if server.is_ok() {
            Reply::Done
        } else {
            Reply::Failed(format!("nothing listens on port {port}"))
        },
    );
    Pair::new(server.ok()?, client).ok()
}

/// Loopback refuses within the call, so no error by then means connected, or waiting in a full
/// backlog.
fn connect(address: IpAddr, port: u16) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    match net::connect(&socket, &SocketAddr::new(address, port)) {
        Ok(()) | Err(Errno::INPROGRESS) => sockopt::socket_error(&socket)?.map(|()| socket),
        Err(errno) => Err(errno),
    }
}

fn outwards(listener: &TcpListener) -> io::Result<Pair> {
    let (client, _) = listener.accept()?;
    Pair::new(
        client.into(),
        UnixStream::connect(Path::new(CONTROL).join(PROXY).join(SOCKET))?,
    )
}

impl Pair {
    fn new(tcp: OwnedFd, unix: UnixStream) -> io::Result<Self> {
        sockopt::set_tcp_nodelay(&tcp, true)?;
        sockopt::set_socket_send_buffer_size(&unix, 2 * CHUNK)?;
        rustix::io::ioctl_fionbio(&tcp, true)?;
        unix.set_nonblocking(true)?;
        Ok(Self([tcp, unix.into()].map(|socket| Side {
            socket,
            outbox: Outbox::default(),
            reading: true,
        })))
    }

    /// Serves one side. Returns whether either direction is still open.
    fn serve(&mut self, which: usize, buffer: &mut [u8]) -> bool {
        if let Ok(is_open) = self.pump(which, buffer) {
            return is_open;
        }
        // A server that refuses a request may hang up before it has read it all, and its answer
        // says why.
        self.pass_on_last_words(buffer);
        false
    }

    fn pass_on_last_words(&mut self, buffer: &mut [u8]) {
        for which in [0, 1] {
            if let Ok(read) = rustix::io::read(&self.0[which].socket, &mut *buffer) {
                let other = &mut self.0[1 - which];
                let _ = other.outbox.send(&other.socket, &[], &buffer[..read]);
            }
        }
    }

    fn pump(&mut self, which: usize, buffer: &mut [u8]) -> io::Result<bool> {
        let [first, second] = &mut self.0;
        let (side, other) = if which == 0 {
            (first, second)
        } else {
            (second, first)
        };
        side.outbox.flush(&side.socket)?;
        if side.reading && other.outbox.is_empty() {
            match rustix::io::read(&side.socket, &mut *buffer) {
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno.into()),
                Ok(0) => {
                    side.reading = false;
                    net::shutdown(&other.socket, Shutdown::Write)?;
                }
                Ok(read) => other.outbox.send(&other.socket, &[], &buffer[..read])?,
            }
        }
        Ok(side.reading || other.reading)
    }
}
