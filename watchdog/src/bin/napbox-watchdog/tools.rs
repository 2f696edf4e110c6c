//! What the binary does when it is not a supervisor.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::{fs::PermissionsExt, net::UnixStream},
    },
    path::Path,
};

use napbox_protocol::{
    control::{GATE, SOCKET},
    mux::{self, End},
};

use crate::{identity, sys::Signals};

/// Without the standard library's buffers.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

/// The container's end of the relay, which the engine's exec runs where no socket crosses a mount.
pub fn relay() -> io::Result<()> {
    identity::become_relay()?;
    // The TERM of a stop must not cut off the last words of the commands.
    let _signals = Signals::trap()?;
    let source = unbuffered(io::stdin())?;
    rustix::io::ioctl_fionbio(&source, true)?;
    rustix::io::ioctl_fionbio(io::stdout(), true)?;
    let connect = || UnixStream::connect(Path::new(GATE).join(SOCKET));
    match mux::run(source, io::stdout(), &End::Callee(&connect)) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
        result => result,
    }
}

pub fn install(path: &Path) -> io::Result<()> {
    io::copy(&mut File::open("/proc/self/exe")?, &mut File::create(path)?)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))
}
