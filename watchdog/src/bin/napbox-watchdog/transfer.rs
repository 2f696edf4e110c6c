//! The child that serves one file call, with the ids of the workload's user and no more.

use std::{
    io,
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use napbox_files::{Placer, Purpose, Quota, Room, View, session::Session};
use napbox_protocol::{
    files::{Action, Operation},
    frame::CHUNK,
    poller::Poller,
    settings::{Settings, User},
};
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use crate::{channel::Channel, disk::meter::is_metered, identity, sys};

/// Room is asked for in steps that double up to this.
const LARGEST_STEP: u64 = 8 << 20;

pub struct Assignment {
    pub client: UnixStream,
    pub channel: Channel,
    pub user: User,
}

/// From the child to PID 1.
#[derive(Serialize, Deserialize)]
pub enum Note {
    /// Answered by a [`Verdict`].
    Needs {
        bytes: u64,
        /// What it was granted before, and no folder shows yet.
        unseen: u64,
    },
    /// The call is over, and only its answer is left to send.
    Done,
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    Granted,
    PastTheLimit,
    HostIsShort,
}

pub fn run(
    Assignment {
        client,
        channel,
        user,
    }: Assignment,
    settings: &Settings,
) -> io::Result<()> {
    client.set_nonblocking(false)?;
    let _ = sockopt::set_socket_send_buffer_size(&client, 4 * CHUNK);
    // When memory runs out, the kernel is to pick this and not the watchdog.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    identity::become_workload(user)?;
    sys::unblock_signals();
    let home = settings.env.iter().rfind(|(name, _)| name == "HOME");
    let home = home.map_or(PathBuf::from("/"), |(_, path)| path.into());
    let mut view = View::whole(
        home,
        Placer {
            purpose: Purpose::Inbound,
            ..Placer::default()
        },
    )?;

    let mut session = Session::new(&client, &client);
    let operation = session.receive()?;
    let grants = Arc::new(Grants {
        channel,
        balance: Mutex::default(),
    });
    if counts(&view, &operation, settings) {
        view.placer.quota = Some(grants.clone());
    }
    let result = session.perform(&view, &operation);
    // PID 1 has to hear of the end first, or the client could find the sandbox still busy.
    let _ = grants.channel.send(&Note::Done, None);
    session.conclude(result)
}

/// Whether the call could add to what the disk limit bounds.
fn counts(view: &View, Operation { path, action }: &Operation, settings: &Settings) -> bool {
    let destination = match action {
        Action::Rename { to } => to,
        _ if action.only_reads() => return false,
        _ => path,
    };
    let is_exempt = view
        .locate(destination)
        .is_ok_and(|found| !is_metered(settings, &found.absolute()));
    settings.disk.is_some() && !is_exempt
}

/// The room that PID 1 has granted.
struct Grants {
    channel: Channel,
    balance: Mutex<Balance>,
}

#[derive(Default)]
struct Balance {
    unspent: u64,
    /// What shows in no folder yet, the unspent included.
    unseen: u64,
    last_step: u64,
}

impl Grants {
    fn balance(&self) -> MutexGuard<'_, Balance> {
        self.balance.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self, bytes: u64, balance: &mut Balance) -> io::Result<()> {
        self.channel.send(
            &Note::Needs {
                bytes,
                unseen: balance.unseen,
            },
            None,
        )?;
        let verdict = loop {
            let mut poller = Poller::default();
            poller.readable(Some(&self.channel), ());
            let has_hung_up = poller.wait(None).iter().any(|event| event.hung_up);
            match self.channel.receive() {
                Some(received) => break received.message,
                None if has_hung_up => return Err(io::ErrorKind::BrokenPipe.into()),
                None => {}
            }
        };
        match verdict {
            Verdict::Granted => {}
            Verdict::PastTheLimit => return Err(Room::past_the_limit()),
            Verdict::HostIsShort => return Err(Room::host_is_short()),
        }
        balance.unspent += bytes;
        balance.unseen += bytes;
        balance.last_step = bytes;
        Ok(())
    }
}

impl Quota for Grants {
    fn reserve(&self, bytes: u64) -> io::Result<()> {
        let mut balance = self.balance();
        let needed = bytes.saturating_sub(balance.unspent);
        if needed == 0 {
            return Ok(());
        }
        let step = balance.last_step.saturating_mul(2).min(LARGEST_STEP);
        if step > needed && self.ask(step, &mut balance).is_ok() {
            return Ok(());
        }
        self.ask(needed, &mut balance)
    }

    fn spend(&self, bytes: u64) -> io::Result<()> {
        self.reserve(bytes)?;
        self.balance().unspent -= bytes;
        Ok(())
    }

    fn settle(&self, bytes: u64) {
        self.balance().unseen -= bytes;
    }
}
