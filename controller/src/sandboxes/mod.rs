//! The life cycle of named sandboxes, on any back end.
//!
//! Every sequence of steps is ordered so that a process killed between two of them leaves what the
//! next call, or a sweep, can mend. The tests fail each step in turn.

mod change;
mod commands;
mod handle;
mod listing;
mod rebuild;
mod reconcile;
mod remove;
mod sweep;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use napbox_protocol::messages::Status;

pub(crate) use self::{
    change::Change,
    rebuild::{Force, Origin},
    reconcile::Mode,
};
pub use self::{
    change::Outcome,
    commands::{CommandState, CommandSummary},
    handle::{Created, Sandbox},
    listing::{Info, State},
};
use crate::{
    backend::{Backend, Deployed, FleetEvent, Images, LockedRecord, Store, Stored},
    budget::Account,
    error::Result,
    link::Link,
    notice::Notices,
    settings::Settings,
    spec::Record,
};

#[derive(Clone)]
pub(crate) struct Sandboxes {
    pub backend: Arc<dyn Backend>,
    pub store: Arc<dyn Store>,
    pub images: Arc<dyn Images>,
    pub settings: Arc<Settings>,
    pub notices: Notices,
    /// Where a server's request is charged for the memory that it holds.
    pub account: Account,
}

impl Sandboxes {
    pub async fn lock(&self, name: &str) -> Result<LockedRecord> {
        LockedRecord::take(&self.store, name).await
    }

    /// The record, for a caller that does not hold the lock. It waits only for a sandbox that is
    /// being made.
    pub async fn record(&self, name: &str) -> Result<Record> {
        if let Stored::Whole(record) = self.store.get(name).await?.stored {
            return Ok(*record);
        }
        self.lock(name).await?.read_existing().await
    }

    pub fn link(&self, sandbox: &Deployed) -> Link {
        self.backend.connect(&sandbox.name, Some(&sandbox.instance))
    }

    fn announce(&self, name: &str, event: &str, reasons: &[String]) {
        self.store.publish(&FleetEvent::now(name, event, reasons));
    }
}

fn what_runs(status: &Status) -> Vec<String> {
    let commands = status.commands.iter().map(|command| &command.info.label);
    commands.chain(&status.strangers).cloned().collect()
}
