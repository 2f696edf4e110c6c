//! The container's end of the relay: the engine's exec runs it where a socket cannot cross the mount.

use std::{fs::File, io, os::fd::AsFd, os::unix::net::UnixStream, path::Path};

use napbox_watchdog::{
    control::{GATE, SOCKET},
    mux::{self, End},
};

use crate::sys::Signals;

pub fn run() -> io::Result<()> {
    // The TERM of a stop must not cut off the last words of the commands.
    let _signals = Signals::trap()?;
    let source = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::io::ioctl_fionbio(&source, true)?;
    rustix::io::ioctl_fionbio(io::stdout(), true)?;
    match mux::run(source, io::stdout(), &End::Callee(&|| UnixStream::connect(Path::new(GATE).join(SOCKET))))
    {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
        result => result,
    }
}
