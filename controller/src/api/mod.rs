//! What the server, MCP and `--host` share: the JSON of requests and results, and the operator's policy.

mod events;
mod policy;
mod requests;

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    events::{Encoder, Encoding, StreamEvent},
    policy::{Policy, Reservation},
    requests::{ExecRequest, RunRequest, decode_base64},
};
use crate::{Created, Fleet, Info, Notice, Outcome, Result};

/// A sandbox, with what it took to get it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Converged {
    #[serde(flatten)]
    pub info: Info,
    pub outcome: Outcome,
    pub reasons: Vec<String>,
    /// Left out when there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Converged {
    pub async fn of(created: Created) -> Result<Self> {
        Ok(Self {
            info: created.sandbox.inspect().await?,
            outcome: created.outcome,
            reasons: created.reasons,
            warnings: Vec::new(),
        })
    }
}

/// The warnings of one request, which belong in its answer and not in the server's log.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    /// Also returns a fleet whose warnings go here.
    pub fn of(fleet: &Fleet) -> (Fleet, Self) {
        let warnings = Self::default();
        let kept = warnings.clone();
        let fleet = fleet.clone().with_notices(move |notice| match notice {
            Notice::Warning(text) => kept.0.lock().unwrap_or_else(PoisonError::into_inner).push(text.into()),
            Notice::Began(task) => tracing::info!("{task}"),
            _ => {}
        });
        (fleet, warnings)
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
