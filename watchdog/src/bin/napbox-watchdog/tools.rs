//! What the binary does when it is not a supervisor.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    time::Duration,
};

use napbox_files::{At, Placer, Purpose, View, session::Session};
use napbox_protocol::{
    control::{GATE, SOCKET},
    files::Action,
    mux::{self, End},
    poller::Poller,
    settings::Ids,
};
use rustix::{fs::Mode, process::umask};

use crate::{identity, sys::Signals};

/// How long a probe waits for a controller that may have died.
const PROBE_PATIENCE: Duration = Duration::from_secs(30);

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

/// Serves a controller that cannot reach a volume itself, until standard input ends. It runs as root
/// in a container that has only that volume. A folder that it is asked to make is handed to the owner,
/// with all that it may hold already.
pub fn serve_files(owner: Ids) -> io::Result<()> {
    umask(Mode::from_raw_mode(0o022));
    let placer = Placer { purpose: Purpose::Inbound, owner: Some(owner), quota: None };
    let view = View::whole("/".into(), placer)?;
    let mut session = Session::new(unbuffered(io::stdin())?, unbuffered(io::stdout())?);
    while let Ok(operation) = session.receive() {
        let mut result = session.perform(&view, &operation);
        if result.is_ok() && matches!(operation.action, Action::MakeFolder { .. }) {
            result = view.with_place(&operation.path, |at| hand_over(&view.placer, at));
        }
        session.conclude(result)?;
    }
    Ok(())
}

fn hand_over(placer: &Placer, at: At<'_>) -> io::Result<()> {
    if placer.is_given(at) { Ok(()) } else { placer.give_tree(at) }
}

/// Leaves the file `tried` once it has tried to listen.
pub fn probe(folder: &Path) -> io::Result<()> {
    umask(Mode::empty());
    let listener = UnixListener::bind(folder.join(SOCKET));
    fs::write(folder.join("tried"), "")?;
    let listener = listener?;
    let mut poller = Poller::default();
    poller.readable(Some(&listener), ());
    poller.wait(Some(PROBE_PATIENCE));
    Ok(())
}
