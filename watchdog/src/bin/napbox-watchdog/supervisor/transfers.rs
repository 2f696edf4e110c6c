//! PID 1's side of file calls: forking the child, and granting it room on the disk.

use std::{ops::ControlFlow::Continue, os::unix::net::UnixStream};

use napbox_protocol::{
    files::FileReply,
    messages::Reply,
    settings::{Ids, User},
};
use rustix::process::Pid;

use super::{Flow, Job, Supervisor};
use crate::{
    channel::{Channel, reply},
    disk::allocations::{Allocation, Asker},
    identity,
    transfer::{Assignment, Note},
};

/// A file call, as PID 1 sees it.
pub struct Transfer {
    pub pid: Pid,
    pub channel: Channel,
    /// Whether it is still at work. The child may outlast that, for a slow reader.
    pub is_working: bool,
    /// Bytes that it has been granted, and that no measurement can see.
    pub unseen: u64,
}

impl Supervisor {
    pub(super) fn start_transfer(&mut self, client: UnixStream, user: Option<Ids>) -> Flow {
        let user: User = match identity::choose_user(&self.settings, user) {
            Ok(user) => user,
            Err(error) => {
                reply(&client, &Reply::Failed(error.to_string()));
                return Continue(());
            }
        };
        reply(&client, &Reply::Done);
        let job = |client, channel| {
            Job::Transfer(Assignment {
                client,
                channel,
                user,
            })
        };
        match self.fork_for(client, job)? {
            Ok(child) => {
                self.transfers.push(Transfer {
                    pid: child.pid,
                    channel: child.channel,
                    is_working: true,
                    unseen: 0,
                });
            }
            Err((client, _)) => {
                let error = std::io::Error::other(
                    "the sandbox is at its pids limit; end some commands, or raise --pids",
                );
                reply(&client, &FileReply::Failed(error.into()));
            }
        }
        Continue(())
    }

    pub(super) fn take_transfer_notes(&mut self) {
        for index in 0..self.transfers.len() {
            while let Some(received) = self.transfers[index].channel.receive() {
                let transfer = &mut self.transfers[index];
                match received.message {
                    Note::Needs { bytes, unseen } => {
                        transfer.unseen = unseen;
                        let asker = Asker::Transfer(transfer.pid);
                        self.judge(Allocation { asker, bytes });
                    }
                    Note::Done => self.end_transfer(index),
                }
            }
        }
    }

    /// Returns whether `pid` was a file call's child.
    pub(super) fn transfer_exited(&mut self, pid: Pid) -> bool {
        let Some(index) = self
            .transfers
            .iter()
            .position(|transfer| transfer.pid == pid)
        else {
            return false;
        };
        self.end_transfer(index);
        self.transfers.remove(index);
        true
    }

    fn end_transfer(&mut self, index: usize) {
        let transfer = &mut self.transfers[index];
        if std::mem::take(&mut transfer.is_working) {
            self.disk.expect(std::mem::take(&mut transfer.unseen));
            self.mark_active();
        }
    }
}
