//! How much memory a server's requests may hold. Each takes its share before it reads, and waits
//! while there is none.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    error::{Error, ErrorKind, Result},
    spec::Size,
};

/// What any request may hold unasked.
pub(crate) const UNCOUNTED: usize = 32 << 10;
/// The most of the pool that one key can hold. It fits the largest single request.
const SHARE: Size = Size::mib(272);
const WAIT: Duration = Duration::from_secs(30);

/// One key's memory. The semaphores count bytes.
#[derive(Clone)]
pub(crate) struct Budget {
    /// What no other key can take, so that small requests are served whatever the others do.
    own: Arc<Semaphore>,
    share: Arc<Semaphore>,
    pool: Arc<Semaphore>,
}

#[cfg(feature = "cli")]
impl Budget {
    /// One for each of so many keys.
    pub fn divide(keys: usize) -> impl Iterator<Item = Self> {
        const POOL: Size = Size::mib(320);
        const ALL_OWN: Size = Size::mib(48);
        let own = (ALL_OWN.as_usize() / keys.max(1))
            .clamp(Size::mib(1).as_usize(), Size::mib(16).as_usize());
        let pool = Arc::new(Semaphore::new(POOL.as_usize()));
        std::iter::repeat_with(move || Self {
            own: Arc::new(Semaphore::new(own)),
            share: Arc::new(Semaphore::new(SHARE.as_usize())),
            pool: pool.clone(),
        })
    }

    pub fn open_account(&self) -> Account {
        Account(Some(Arc::new(Ledger {
            budget: self.clone(),
            charges: Mutex::default(),
        })))
    }
}

/// What one request holds, until the last clone is dropped. The default has no bound.
#[derive(Clone, Default)]
pub(crate) struct Account(Option<Arc<Ledger>>);

struct Ledger {
    budget: Budget,
    /// Each charge holds the same number of permits from one semaphore or from two.
    charges: Mutex<Vec<Vec<OwnedSemaphorePermit>>>,
}

impl Ledger {
    fn charges(&self) -> MutexGuard<'_, Vec<Vec<OwnedSemaphorePermit>>> {
        self.charges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Account {
    /// Waits until `bytes` more may be held.
    pub async fn charge(&self, bytes: usize) -> Result<()> {
        let Some(ledger) = self.0.as_ref().filter(|_| bytes > UNCOUNTED) else {
            return Ok(());
        };
        let Some(count) = u32::try_from(bytes)
            .ok()
            .filter(|_| bytes <= SHARE.as_usize())
        else {
            let message = format!("this would take over {SHARE} of the server's memory");
            return Err(Error::new(ErrorKind::TooLarge, message).fix("ask for it in parts"));
        };
        let Budget { own, share, pool } = ledger.budget.clone();
        let from_own = async {
            // Waiting in line here would hold up the smaller charges behind it.
            loop {
                match own.clone().try_acquire_many_owned(count) {
                    Ok(permit) => return vec![permit],
                    Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        let from_pool = async {
            let share = share.acquire_many_owned(count).await;
            let pool = pool.acquire_many_owned(count).await;
            share.into_iter().chain(pool).collect()
        };
        let permits = tokio::select! {
            biased;
            permits = from_own => permits,
            permits = from_pool => permits,
            () = tokio::time::sleep(WAIT) => {
                let message = "the requests under way hold all the memory that this key may use";
                return Err(Error::new(ErrorKind::TooManyRequests, message).fix("try again when some have ended"));
            }
        };
        ledger.charges().push(permits);
        Ok(())
    }

    pub fn is_bounded(&self) -> bool {
        self.0.is_some()
    }

    pub fn held(&self) -> usize {
        let of_charge = |permits: &Vec<OwnedSemaphorePermit>| {
            permits.first().map_or(0, OwnedSemaphorePermit::num_permits)
        };
        self.0
            .as_ref()
            .map_or(0, |ledger| ledger.charges().iter().map(of_charge).sum())
    }

    /// Gives back all but `bytes`, the latest charges first.
    pub fn keep_only(&self, bytes: usize) {
        let mut excess = self.held().saturating_sub(bytes);
        let Some(ledger) = &self.0 else { return };
        for permits in ledger.charges().iter_mut().rev() {
            let returned = permits
                .first()
                .map_or(0, |permit| permit.num_permits().min(excess));
            permits
                .iter_mut()
                .for_each(|permit| drop(permit.split(returned)));
            excess -= returned;
        }
    }
}
