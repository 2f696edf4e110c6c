//! What PID 1 and a keeper tell each other.

use napbox_protocol::messages::{Cause, Reply, StopReason, Watch};
use serde::{Deserialize, Serialize};

use super::{Keeper, readers::Reader};
use crate::{
    channel::{Received, reply},
    sys,
};

/// From PID 1 to a keeper.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Watch(Watch),
    Signal(i32),
    Kill(Cause),
    Stopping(StopReason),
    /// Another command has started, so an OOM kill need not be this one's.
    NotAlone,
    /// The disk limit is now this.
    DiskLimit(u64),
}

/// From a keeper to PID 1.
#[derive(Serialize, Deserialize)]
pub enum Note {
    FirstExited,
    AllExited,
}

impl Keeper<'_> {
    pub(super) fn take_orders(&mut self) {
        while let Some(Received {
            message: order,
            client,
        }) = self.channel.receive()
        {
            match order {
                Order::Watch(watch) => {
                    let until = (!watch.follow || self.end.is_some()).then(|| self.ring.end());
                    let started = Reply::Started {
                        terminal: self.stdio.is_terminal(),
                    };
                    self.readers.extend(
                        client.map(|client| Reader::watcher(client, &started, watch.offset, until)),
                    );
                    continue;
                }
                Order::Signal(signal) => {
                    for process in self.tree.members() {
                        sys::kill(process.pid, signal);
                    }
                }
                Order::Kill(cause) => {
                    self.cause.get_or_insert(cause);
                    self.killing = true;
                }
                Order::Stopping(reason) => {
                    self.stopping = true;
                    if self.first_exit.is_none() {
                        self.cause.get_or_insert(Cause::Stopped(reason));
                    }
                    // The owner may be too slow for the time that is left; it finds the rest in the
                    // journal.
                    if self.owner_offset().is_some() || self.journal.next_attempt().is_some() {
                        self.write_journal();
                    }
                }
                Order::NotAlone => self.alone = false,
                Order::DiskLimit(bytes) => self.disk.set_limit(bytes),
            }
            if let Some(client) = client {
                reply(&client, &Reply::Done);
            }
        }
    }
}
