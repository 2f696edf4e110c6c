//! Keys. Each has a fleet of its own, in a state folder below the operator's, and a quota of its
//! own.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::{isol8::Live, keys::named_keys, pause::PausedRun};
use crate::{
    Fleet, Network, Result, Settings,
    budget::Budget,
    service::{Feed, Policy, Quota},
};

/// An open standard input. One request at a time writes to it, and the last takes it out.
pub type InputSlot = Arc<tokio::sync::Mutex<Option<Box<dyn Feed>>>>;

/// How many connections a key may have besides those of its admitted requests.
const SPARE_CONNECTIONS: usize = 512;

/// All that is kept of a key between its requests.
pub struct Tenant {
    pub name: String,
    pub fleet: Fleet,
    /// There is none for a private server's client, who is the operator.
    pub policy: Option<Policy>,
    pub quota: Quota,
    pub connections: Arc<Semaphore>,
    pub budget: Budget,
    /// By token.
    inputs: Mutex<HashMap<String, InputSlot>>,
    /// By the names that they go by meanwhile.
    paused_runs: Mutex<HashMap<String, PausedRun>>,
    /// isol8's sessions, by sandbox.
    sessions: Mutex<HashMap<String, Live>>,
    /// The sandboxes with no name that a private server has made.
    temporaries: Mutex<HashSet<String>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tenant {
    pub fn widest_network(&self) -> Network {
        self.policy
            .as_ref()
            .map_or(Network::Open, |policy| policy.settings().policy_network)
    }

    /// Notes a sandbox that a private server's client will remove, unless that crashes.
    pub fn adopt_temporary(&self, name: &str) {
        if self.policy.is_none() {
            locked(&self.temporaries).insert(name.into());
        }
    }

    /// For a private server whose client has gone.
    pub async fn remove_temporaries(&self) {
        let names = std::mem::take(&mut *locked(&self.temporaries));
        join_all(names.iter().map(|name| self.fleet.remove(name))).await;
    }

    pub fn inputs(&self) -> MutexGuard<'_, HashMap<String, InputSlot>> {
        locked(&self.inputs)
    }

    pub fn paused_runs(&self) -> MutexGuard<'_, HashMap<String, PausedRun>> {
        locked(&self.paused_runs)
    }

    pub fn sessions(&self) -> MutexGuard<'_, HashMap<String, Live>> {
        locked(&self.sessions)
    }
}

/// Whom a server serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Clients,
    /// Its own operator, on the operator's fleet and with no policy.
    Operator,
}

pub struct Tenants(Vec<Key>);

struct Key {
    digest: [u8; 32],
    tenant: Arc<Tenant>,
}

impl Tenants {
    pub fn open(
        keys: Vec<String>,
        file: Option<&Path>,
        settings: &Settings,
        audience: Audience,
    ) -> Result<Self> {
        let operator = Fleet::open(settings.clone())?;
        let keys = named_keys(&keys, file)?;
        let names: HashSet<&String> = keys.values().collect();
        let policy = (audience == Audience::Clients).then(|| Policy(settings.clone().into()));
        let mut by_name = HashMap::new();
        for (name, budget) in names.iter().zip(Budget::divide(names.len())) {
            let tenant = Tenant {
                name: (*name).clone(),
                fleet: match audience {
                    Audience::Clients => operator.confined_tenant(name)?,
                    Audience::Operator => operator.clone(),
                },
                policy: policy.clone(),
                quota: Quota::new(settings),
                connections: Semaphore::new(
                    settings.max_runs + settings.max_queue + SPARE_CONNECTIONS,
                )
                .into(),
                budget,
                inputs: Mutex::default(),
                paused_runs: Mutex::default(),
                sessions: Mutex::default(),
                temporaries: Mutex::default(),
            };
            by_name.insert(*name, Arc::new(tenant));
        }
        let key = |(key, name)| Key {
            digest: Sha256::digest(key).into(),
            tenant: by_name[name].clone(),
        };
        Ok(Self(keys.iter().map(key).collect()))
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Tenant>> {
        self.0.iter().map(|key| &key.tenant)
    }

    /// Digests are compared, all of them and in constant time, so that timing tells nothing of any
    /// key.
    pub fn find(&self, key: &[u8]) -> Option<Arc<Tenant>> {
        let offered: [u8; 32] = Sha256::digest(key).into();
        let mut found = None;
        for known in &self.0 {
            if known.digest.ct_eq(&offered).into() {
                found = Some(known.tenant.clone());
            }
        }
        found
    }
}
