//! The JSON of `/v1`, which the server and [`super::Remote`] share.

mod events;
mod requests;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    events::{Encoder, Encoding, StreamEvent},
    requests::{ExecRequest, RunRequest, decode_base64},
};
use crate::{CommandId, Info, Notice, Outcome};

/// Carries a warning, percent-encoded, where the body has no place for one.
pub const WARNING_HEADER: &str = "napbox-warning";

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

/// A command that has been started, and that nobody has to read.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Detached {
    pub id: CommandId,
    /// Left out when there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A sandbox that runs, although not as it was.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Touched {
    pub warnings: Vec<String>,
}

/// A sandbox's name.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Named {
    pub sandbox: String,
}

/// The warnings of one request, which belong in its answer and not in the server's log.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    fn list(&self) -> MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A listener for a fleet whose warnings are to go here.
    pub fn listener(&self) -> impl Fn(Notice<'_>) + Send + Sync + 'static {
        let warnings = self.clone();
        move |notice| match notice {
            Notice::Warning(text) => warnings.list().push(text.into()),
            Notice::Began(task) => tracing::info!("{task}"),
            Notice::Progress { .. } | Notice::Ended(_) => {}
        }
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.list())
    }
}
