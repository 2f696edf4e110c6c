//! Runs that wait while their client copies files in or out.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};

use super::tenants::Tenant;
use crate::{Error, Files, Result, run::Courier};

/// A client that hangs up ends a pause sooner.
const LONGEST: Duration = Duration::from_secs(3600);

pub struct PausedRun {
    pub files: Files,
    pub resume: oneshot::Sender<()>,
}

/// Lends a run's files to its client, under a name that no sandbox can have.
pub struct Pauses {
    tenant: Arc<Tenant>,
    announce: mpsc::UnboundedSender<String>,
}

impl Pauses {
    /// Also returns the names of the pauses, as they begin.
    pub fn new(tenant: Arc<Tenant>) -> (Self, mpsc::UnboundedReceiver<String>) {
        let (announce, names) = mpsc::unbounded_channel();
        (Self { tenant, announce }, names)
    }
}

impl fmt::Debug for Pauses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pauses").finish_non_exhaustive()
    }
}

/// Takes the files back when dropped.
struct Loan<'a> {
    tenant: &'a Tenant,
    name: String,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.tenant.paused_runs().remove(&self.name);
    }
}

#[async_trait]
impl Courier for Pauses {
    async fn visit(&self, files: &Files) -> Result<()> {
        let loan = Loan {
            tenant: &self.tenant,
            name: format!("_{}", uuid::Uuid::new_v4()),
        };
        let (resume, resumed) = oneshot::channel();
        self.tenant.paused_runs().insert(
            loan.name.clone(),
            PausedRun {
                files: files.clone(),
                resume,
            },
        );
        let _ = self.announce.send(loan.name.clone());
        match tokio::time::timeout(LONGEST, resumed).await {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::invalid("the run was paused for an hour")
                .fix("use a named sandbox for such copies")),
        }
    }
}
