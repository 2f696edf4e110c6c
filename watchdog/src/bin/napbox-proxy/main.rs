//! The HTTP and HTTPS proxy of a filtered network. It runs in a container of its own, outside the sandbox,
//! and exits when the sandbox's watchdog does. It is a binary of its own because it has threads and a
//! resolver, which PID 1 should not. For the same reason it is also the [`bridge`] to a microVM.

mod bridge;
mod request;

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    thread,
    time::Duration,
};

use napbox_watchdog::{
    control::{ControlFile, LIFELINE, REFUSED, SOCKET},
    frame::CHUNK,
    poller::Poller,
    rules::{Host, Rules, Upstream, any_matches, is_public},
};
use rustix::{fs::Mode, process::umask};

use self::request::Request;

/// Where the sandbox's `proxy` folder is mounted in this container.
const FOLDER: &str = "/proxy";
const PATIENCE: Duration = Duration::from_secs(30);
const STACK: usize = 256 << 10;
const MAX_REFUSED_LOG: u64 = 64 << 10;

fn main() -> io::Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["offer", socket, trunk, ref lifeline @ ..] => {
            bridge::offer(socket.as_ref(), trunk.as_ref(), lifeline.first().map(Path::new))
        }
        ["answer", trunk] => bridge::answer(trunk.as_ref()),
        ["stop", socket] => bridge::stop(socket.as_ref()),
        _ => filter(),
    }
}

fn filter() -> io::Result<()> {
    let folder = Path::new(FOLDER);
    // The watchdog and the controller reach these files through the folder's group.
    umask(Mode::from_raw_mode(0o007));
    let listener = UnixListener::bind(folder.join(SOCKET))?;
    let lifeline = UnixListener::bind(folder.join(LIFELINE))?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // At the pids limit the connection is dropped, and the next may fare better.
            let _ = thread::Builder::new().stack_size(STACK).spawn(move || serve(&client));
        }
    });
    let mut poller = Poller::default();
    poller.readable(Some(&lifeline), ());
    if poller.wait(Some(PATIENCE)).is_empty() {
        return Err(io::Error::other("the sandbox never started"));
    }
    let _ = lifeline.accept()?.0.read(&mut [0]);
    Ok(())
}

enum Refusal {
    Malformed(&'static str),
    /// Holds what was refused, and the way out.
    Forbidden(String),
    Unreachable(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

fn serve(mut client: &UnixStream) -> io::Result<()> {
    let (status, reason) = match open(client) {
        Ok(server) => return splice(client, &server),
        Err(Refusal::Malformed(problem)) => (400, problem.to_owned()),
        Err(Refusal::Unreachable(error)) => (502, format!("cannot reach the host: {error}")),
        Err(Refusal::Forbidden(reason)) => {
            let _ = note_refusal(&reason);
            (403, reason)
        }
    };
    // Clients show at most the status line of a failed CONNECT, so the reason goes there too.
    let body = format!("napbox: {reason}\n");
    let head =
        format!("HTTP/1.1 {status} napbox: {reason}\r\nConnection: close\r\nContent-Length: {}", body.len());
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes())
}

/// Reads the request, and returns the server's connection with the request passed on.
fn open(mut client: &UnixStream) -> Result<TcpStream, Refusal> {
    client.set_read_timeout(Some(PATIENCE))?;
    let request = Request::read(client).map_err(Refusal::Malformed)?;
    client.set_read_timeout(None)?;
    let (rules, host, port) = (Rules::load(Path::new(FOLDER))?, &request.host, request.port);
    if !rules.permits(host, port) {
        return Err(forbidden(&rules, host, port));
    }
    let upstream = rules.upstream.as_ref().filter(|upstream| !any_matches(&upstream.bypass, host, port));
    let is_mirror = rules.mirrors.contains(&(host.clone(), port));
    let addresses = match resolve(host, port) {
        // Behind a company's proxy, often only that proxy can resolve outside names.
        Err(_) if upstream.is_some() => Vec::new(),
        addresses => vetted(&rules, addresses?, is_mirror)?,
    };
    let mut server = match upstream {
        Some(Upstream { address, .. }) => connect(address.to_socket_addrs()?)?,
        None => connect(addresses)?,
    };
    server.set_nodelay(true)?;
    if request.is_tunnel() && upstream.is_none() {
        client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
    }
    server.write_all(&request.onward(upstream))?;
    Ok(server)
}

fn forbidden(rules: &Rules, host: &Host, port: u16) -> Refusal {
    let rule = if [80, 443].contains(&port) { host.to_string() } else { format!("{host}:{port}") };
    let way_out = match any_matches(&rules.deny, host, port) {
        true => "drop the --deny that covers it".into(),
        false => format!("add --allow {rule}"),
    };
    Refusal::Forbidden(format!("the network filter blocked {rule}; to permit it, {way_out}"))
}

fn resolve(host: &Host, port: u16) -> io::Result<Vec<SocketAddr>> {
    match host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, port)]),
        Host::Name(name) => Ok((name.as_str(), port).to_socket_addrs()?.collect()),
    }
}

/// The addresses that may be connected to. These very ones are used, so a second lookup cannot swap them.
fn vetted(
    rules: &Rules,
    mut addresses: Vec<SocketAddr>,
    is_mirror: bool,
) -> Result<Vec<SocketAddr>, Refusal> {
    // An index often serves its files under another name at the same private address.
    let shares_a_mirror = |address: &SocketAddr| {
        let mut mirrors = rules.mirrors.iter().filter_map(|(host, port)| resolve(host, *port).ok()).flatten();
        !is_public(address.ip())
            && mirrors.any(|mirror| mirror.ip() == address.ip() && mirror.port() == address.port())
    };
    let first = addresses.first().copied().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
    addresses.retain(|it| is_mirror || rules.permits_address(it.ip(), it.port()) || shares_a_mirror(it));
    if addresses.is_empty() {
        Err(forbidden(rules, &Host::Address(first.ip()), first.port()))
    } else {
        Ok(addresses)
    }
}

fn connect(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE / 3));
    }
    outcome
}

fn splice(client: &UnixStream, server: &TcpStream) -> io::Result<()> {
    fn carry(from: impl Read, mut to: impl Write) -> Shutdown {
        io::copy(&mut io::BufReader::with_capacity(CHUNK / 4, from), &mut to)
            .map_or(Shutdown::Both, |_| Shutdown::Write)
    }
    thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(STACK)
            .spawn_scoped(scope, || server.shutdown(carry(client, server)))?;
        client.shutdown(carry(server, client))
    })
}

fn note_refusal(reason: &str) -> io::Result<()> {
    let mut log = fs::File::options().create(true).append(true).open(Path::new(FOLDER).join(REFUSED))?;
    if log.metadata()?.len() > MAX_REFUSED_LOG {
        log.set_len(0)?;
    }
    log.write_all(format!("{reason}\n").as_bytes())
}
