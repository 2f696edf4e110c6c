//! The ends of a microVM's serial ports. Each port is the trunk of a relay, and carries many
//! connections.
//!
//! This is a binary of its own because it has threads, which PID 1 should not.

use std::{
    fs::File,
    io::{self, Write},
    net::{Ipv4Addr, TcpStream},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    sync::mpsc,
    thread,
};

use napbox_protocol::{
    control::PROXY_PORT,
    frame,
    messages::{Request, VERSION, When},
    mux::{self, End},
};

fn main() -> io::Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["offer", socket, trunk] => offer(socket.as_ref(), trunk.as_ref(), None),
        ["offer", socket, trunk, lifeline] => {
            offer(socket.as_ref(), trunk.as_ref(), Some(lifeline.as_ref()))
        }
        ["answer", trunk] => answer(trunk.as_ref()),
        ["stop", socket] => stop(socket.as_ref()),
        _ => Err(io::Error::other(
            "usage: offer SOCKET TRUNK [LIFELINE] | answer TRUNK | stop SOCKET",
        )),
    }
}

/// In the guest the port is a device. Outside it is a socket, which QEMU connects to.
fn open_trunk(path: &Path) -> io::Result<File> {
    let trunk = match path.exists() {
        true => File::options().read(true).write(true).open(path)?,
        false => OwnedFd::from(UnixListener::bind(path)?.accept()?.0).into(),
    };
    rustix::io::ioctl_fionbio(&trunk, true)?;
    Ok(trunk)
}

/// The end of the trunk is the end of the guest, and no failure.
fn carry(trunk: &File, end: &End<'_>) -> io::Result<()> {
    let _ = mux::run(trunk, trunk, end);
    Ok(())
}

/// Sends each connection to `socket` down the trunk. A `lifeline` only has to accept the watchdog's
/// connection.
fn offer(socket: &Path, trunk: &Path, lifeline: Option<&Path>) -> io::Result<()> {
    let _lifeline = lifeline.map(UnixListener::bind).transpose()?;
    let listener = UnixListener::bind(socket)?;
    let (sender, sockets) = mpsc::channel();
    let (mut ringer, bell) = UnixStream::pair()?;
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .all(|client| sender.send(client).is_ok() && ringer.write_all(&[0]).is_ok())
    });
    carry(
        &open_trunk(trunk)?,
        &End::Caller {
            sockets,
            bell,
            heartbeat: None,
        },
    )
}

/// Leads each connection that comes up the trunk to the container's own way to the proxy.
fn answer(trunk: &Path) -> io::Result<()> {
    // The relay only reads, writes and shuts down, which any stream socket can.
    let connect =
        || Ok(OwnedFd::from(TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_PORT))?).into());
    carry(&open_trunk(trunk)?, &End::Callee(&connect))
}

/// Asks the guest's watchdog to stop. Fails if it does not take the request, as while the guest
/// boots.
fn stop(socket: &Path) -> io::Result<()> {
    let mut watchdog = UnixStream::connect(socket)?;
    watchdog.set_read_timeout(Some(std::time::Duration::from_secs(3)))?;
    watchdog.write_all(&frame::message(&(VERSION, Request::Stop(When::Now))))?;
    io::Read::read_exact(&mut watchdog, &mut [0])
}
