//! Keys. Each has a fleet of its own, in a state folder below the operator's, and a queue of its own.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    extract::{Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::Next,
    response::Response,
};
use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    Server,
    connections::Peer,
    http::{Answer, Failure, holding},
    isol8::{Live, SESSION_PREFIX},
    keys::named_keys,
};
use crate::{
    Error, ErrorKind, Fleet, Input, Network, Result, Sandbox, Settings,
    api::{Policy, Reservation, Warnings},
    budget::Budget,
    spec::check_name,
};

pub type Caller = axum::Extension<Arc<Tenant>>;
type InputSlot = Arc<tokio::sync::Mutex<Option<Input>>>;

/// How many connections a key may have besides those of its admitted requests.
const SPARE_CONNECTIONS: usize = 512;

/// A key, as one request has it: its `fleet` charges that request for memory.
#[derive(Clone)]
pub struct Tenant {
    pub name: String,
    pub fleet: Fleet,
    trusted: bool,
    /// Requests that run or wait, and those of them that make containers or runs.
    admitted: Arc<Semaphore>,
    working: Arc<Semaphore>,
    /// Open standard inputs, by token.
    inputs: Arc<Mutex<HashMap<String, InputSlot>>>,
    /// isol8's sessions, by sandbox.
    sessions: Arc<Mutex<HashMap<String, Live>>>,
    /// The sandboxes with no name that a private server has made.
    temporaries: Arc<Mutex<HashSet<String>>>,
    connections: Arc<Semaphore>,
    budget: Budget,
}

/// A request's place, until dropped.
pub struct Ticket {
    _admitted: OwnedSemaphorePermit,
    _working: Option<OwnedSemaphorePermit>,
    _reservation: Option<Reservation>,
}

impl Tenant {
    pub fn policy(&self) -> Policy<'_> {
        Policy { fleet: &self.fleet, trusted: self.trusted }
    }

    pub fn widest_network(&self) -> Network {
        if self.trusted { Network::Open } else { self.fleet.settings().policy_network }
    }

    /// A place for work that adds no container, and so need not queue.
    pub fn admit(&self) -> Result<Ticket> {
        let full = |_| {
            Error::new(ErrorKind::TooManyRequests, "too many requests are running or waiting")
                .fix("try again shortly")
        };
        Ok(Ticket {
            _admitted: self.admitted.clone().try_acquire_owned().map_err(full)?,
            _working: None,
            _reservation: None,
        })
    }

    /// Waits for a turn among the `max_runs`.
    pub async fn queue(&self, reservation: Option<Reservation>) -> Result<Ticket> {
        let ticket = self.admit()?;
        Ok(Ticket {
            _working: self.working.clone().acquire_owned().await.ok(),
            _reservation: reservation,
            ..ticket
        })
    }

    /// How many requests hold a place.
    pub fn load(&self) -> usize {
        let Settings { max_runs, max_queue, .. } = *self.fleet.settings();
        max_runs + max_queue - self.admitted.available_permits()
    }

    /// isol8's sessions expire with their files, so no named sandbox may be taken for one.
    pub fn own_name<'a>(&self, name: &'a str) -> Result<&'a str> {
        let reserved = || {
            Error::invalid(format!("names that start with {SESSION_PREFIX} are reserved"))
                .fix("choose another")
        };
        if name.starts_with(SESSION_PREFIX) { Err(reserved()) } else { check_name(name).map(|()| name) }
    }

    pub async fn sandbox(&self, name: &str) -> Result<Sandbox> {
        self.fleet.sandbox(self.own_name(name)?).await
    }

    /// A sandbox to run commands in, and where their warnings go.
    pub async fn runnable(&self, name: &str) -> Result<(Sandbox, Warnings)> {
        let (fleet, warnings) = Warnings::of(&self.fleet);
        let sandbox = fleet.sandbox(self.own_name(name)?).await?;
        self.policy().permits(&sandbox.spec()).map(|()| (sandbox, warnings))
    }

    /// Notes a sandbox that its client will remove, unless that crashes.
    pub fn adopt_temporary(&self, name: &str) -> Result<()> {
        if self.trusted {
            self.temporaries.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
        }
        self.fleet.mark_temporary(name)
    }

    /// For a private server whose client has gone.
    pub async fn remove_temporaries(&self) {
        let names = std::mem::take(&mut *self.temporaries.lock().unwrap_or_else(PoisonError::into_inner));
        join_all(names.iter().map(|name| self.fleet.remove(name))).await;
    }

    pub fn inputs(&self) -> MutexGuard<'_, HashMap<String, InputSlot>> {
        self.inputs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn sessions(&self) -> MutexGuard<'_, HashMap<String, Live>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Tenants(Vec<([u8; 32], Arc<Tenant>)>);

impl Tenants {
    pub fn open(keys: Vec<String>, file: Option<&Path>, settings: &Settings, trusted: bool) -> Result<Self> {
        let operator = Fleet::open(settings.clone())?;
        let keys = named_keys(&keys, file)?;
        let names: HashSet<&String> = keys.values().collect();
        let mut by_name = HashMap::new();
        for (name, budget) in names.iter().zip(Budget::divide(names.len())) {
            let requests = settings.max_runs + settings.max_queue;
            let tenant = Tenant {
                fleet: if trusted { operator.clone() } else { operator.confined_tenant(name)? },
                name: (*name).clone(),
                trusted,
                admitted: Semaphore::new(requests).into(),
                working: Semaphore::new(settings.max_runs.max(1)).into(),
                inputs: Arc::default(),
                sessions: Arc::default(),
                temporaries: Arc::default(),
                connections: Semaphore::new(requests + SPARE_CONNECTIONS).into(),
                budget,
            };
            by_name.insert(*name, Arc::new(tenant));
        }
        Ok(Self(keys.iter().map(|(key, name)| (Sha256::digest(key).into(), by_name[name].clone())).collect()))
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Tenant>> {
        self.0.iter().map(|(_, tenant)| tenant)
    }

    /// Digests are compared, all of them and in constant time, so that timing tells nothing of any key.
    fn find(&self, key: &[u8]) -> Option<Arc<Tenant>> {
        let offered: [u8; 32] = Sha256::digest(key).into();
        self.0.iter().fold(
            None,
            |found, (known, tenant)| if known.ct_eq(&offered).into() { Some(tenant.clone()) } else { found },
        )
    }
}

pub async fn authenticate(
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let refuse = |status, message| Failure(status, Error::new(ErrorKind::Unauthorized, message));
    let header = request
        .headers()
        .get(AUTHORIZATION)
        .ok_or_else(|| refuse(StatusCode::UNAUTHORIZED, "Missing Authorization header"))?;
    let key = match header.as_bytes().split_at_checked(7) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key,
        _ => header.as_bytes(),
    };
    let tenant = server
        .tenants
        .find(key.trim_ascii())
        .ok_or_else(|| refuse(StatusCode::FORBIDDEN, "Invalid API key"))?;
    if let Some(peer) = request.extensions().get::<Peer>() {
        peer.identify(&tenant.connections)?;
    }
    let account = tenant.budget.open_account();
    let mut tenant = Tenant::clone(&tenant);
    tenant.fleet.account = account.clone();
    request.extensions_mut().insert(Arc::new(tenant));
    Ok(holding(next.run(request).await, account))
}
