//! What a sweep is asked, and what it reports. Each part of the controller sweeps its own things,
//! and skips whatever another process has locked.

use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    spec::{Span, keywords},
};

/// What a sweep may do beyond the usual.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[group(skip)]
#[non_exhaustive]
pub struct Sweep {
    /// Say what would be done, and do nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Delete the workspaces of sandboxes that were retired at least this long ago
    #[arg(long, value_name = "D")]
    pub workspaces_older_than: Option<Span>,
    /// Delete cached packages that were last used at least this long ago (default 7d)
    #[arg(long, value_name = "D")]
    pub packages_older_than: Option<Span>,
}

keywords! {
    /// What a sweep did.
    Action {
        /// It stopped a sandbox that has self-stop off.
        Stopped = "stopped",
        /// It removed a container, and kept the workspace.
        Retired = "retired",
        /// It deleted a retired sandbox, workspace and all.
        Removed = "removed",
        /// It deleted debris or a cache.
        Cleared = "cleared",
        /// It could not deal with something, and went on.
        Failed = "failed",
    }
}

/// One thing that a sweep did, or would do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Swept {
    /// What it did.
    pub action: Action,
    /// To what.
    pub name: String,
    /// Why.
    pub reason: String,
}

pub(crate) struct SweepLog {
    pub options: Sweep,
    pub done: Vec<Swept>,
}

impl SweepLog {
    pub fn new(options: Sweep) -> Self {
        Self {
            options,
            done: Vec::new(),
        }
    }

    pub fn note(&mut self, action: Action, name: &str, reason: &str) {
        self.done.push(Swept {
            action,
            name: name.into(),
            reason: reason.into(),
        });
    }

    /// Takes the step unless this is a dry run, and notes it.
    pub async fn act(
        &mut self,
        action: Action,
        name: &str,
        reason: &str,
        step: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if !self.options.dry_run {
            step.await?;
        }
        self.note(action, name, reason);
        Ok(())
    }

    /// One thing's failure does not end the sweep.
    pub fn note_failure(&mut self, name: &str, result: Result<()>) {
        if let Err(error) = result {
            self.note(Action::Failed, name, &error.to_string());
        }
    }
}
