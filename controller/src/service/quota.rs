//! How much one client may have and do at once.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, ErrorKind, Result, Settings, spec::bounds::forbidden};

/// Clones share their counts.
#[derive(Clone)]
pub struct Quota {
    most_requests: usize,
    /// Requests that run or wait, and those of them that make containers or runs.
    admitted: Arc<Semaphore>,
    working: Arc<Semaphore>,
    pub(super) sandboxes: Names,
    pub(super) checkpoints: Names,
}

/// A request's place, until dropped.
pub struct Ticket {
    _admitted: OwnedSemaphorePermit,
    _working: Option<OwnedSemaphorePermit>,
    _reservation: Option<Reservation>,
}

impl Quota {
    pub fn new(settings: &Settings) -> Self {
        let most_requests = settings.max_runs + settings.max_queue;
        let names = |kind| Names {
            kind,
            most: settings.policy_sandboxes,
            pending: Arc::default(),
        };
        Self {
            most_requests,
            admitted: Semaphore::new(most_requests).into(),
            working: Semaphore::new(settings.max_runs.max(1)).into(),
            sandboxes: names("sandboxes"),
            checkpoints: names("checkpoints"),
        }
    }

    /// A place for work that adds no container, and so need not queue.
    pub fn admit(&self) -> Result<Ticket> {
        let Ok(admitted) = self.admitted.clone().try_acquire_owned() else {
            let error = Error::new(
                ErrorKind::TooManyRequests,
                "too many requests are running or waiting",
            );
            return Err(error.fix("try again shortly"));
        };
        Ok(Ticket {
            _admitted: admitted,
            _working: None,
            _reservation: None,
        })
    }

    /// Waits for a turn among the `max_runs`.
    pub async fn queue(&self, reservation: Option<Reservation>) -> Result<Ticket> {
        let ticket = self.admit()?;
        let working = self.working.clone().acquire_owned().await.ok();
        Ok(Ticket {
            _working: working,
            _reservation: reservation,
            ..ticket
        })
    }

    /// How many requests hold a place.
    pub fn load(&self) -> usize {
        self.most_requests - self.admitted.available_permits()
    }
}

/// The names of one kind that are being made, so that requests cannot race past the limit.
#[derive(Clone)]
pub(super) struct Names {
    kind: &'static str,
    most: usize,
    pending: Arc<Mutex<Vec<String>>>,
}

/// A name that counts until dropped.
pub struct Reservation {
    names: Names,
    name: String,
}

impl Names {
    fn pending(&self) -> MutexGuard<'_, Vec<String>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A place for `name`: one of those that are `existing`, or one more.
    pub async fn reserve(
        &self,
        name: &str,
        existing: impl Future<Output = Result<Vec<String>>>,
    ) -> Result<Reservation> {
        // Those that came first are counted first, so that none is missed as it goes from pending
        // to made.
        let earlier = {
            let mut pending = self.pending();
            let earlier = pending.clone();
            pending.push(name.into());
            earlier
        };
        let reservation = Reservation {
            names: self.clone(),
            name: name.into(),
        };
        let taken: BTreeSet<String> = existing.await?.into_iter().chain(earlier).collect();
        if taken.len() >= self.most && !taken.contains(name) {
            return Err(forbidden(
                format!("more than {} {}", self.most, self.kind),
                Some("policy_sandboxes"),
            ));
        }
        Ok(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut pending = self.names.pending();
        if let Some(index) = pending.iter().position(|name| *name == self.name) {
            pending.swap_remove(index);
        }
    }
}
