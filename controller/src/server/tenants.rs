//! Keys. Each has a fleet of its own, in a state folder below the operator's, and a queue of its own.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    extract::{Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::Next,
    response::Response,
};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    Server,
    http::{Answer, Failure},
    isol8::{Live, SESSION_PREFIX},
};
use crate::{
    Error, ErrorKind, Fleet, Input, Network, Result, Sandbox, Settings,
    api::{Policy, Reservation, Warnings},
    error::Doing,
    fleet::digest,
    spec::check_name,
};

pub type Caller = axum::Extension<Arc<Tenant>>;

pub struct Tenant {
    pub name: String,
    pub fleet: Fleet,
    trusted: bool,
    /// Requests that run or wait, and those of them that make containers or runs.
    admitted: Arc<Semaphore>,
    working: Arc<Semaphore>,
    /// Open standard inputs, by token.
    inputs: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Input>>>>>,
    /// isol8's sessions, by sandbox.
    sessions: Mutex<HashMap<String, Live>>,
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

    pub fn inputs(&self) -> MutexGuard<'_, HashMap<String, Arc<tokio::sync::Mutex<Option<Input>>>>> {
        self.inputs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn sessions(&self) -> MutexGuard<'_, HashMap<String, Live>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Tenants(Vec<([u8; 32], Arc<Tenant>)>);

/// Each key with its name. A key without one is named by its digest, so a name is what lets a key be changed.
fn named_keys(keys: Vec<String>, file: Option<&Path>) -> Result<BTreeMap<String, String>> {
    let text = file.map(|path| fs::read_to_string(path).doing("read", path)).transpose()?.unwrap_or_default();
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let from_file = lines.map(|line| {
        line.split_once(char::is_whitespace).map_or((None, line), |(name, key)| (Some(name), key.trim()))
    });
    let mut named = BTreeMap::new();
    for (name, key) in keys.iter().map(|key| (None, key.trim())).chain(from_file) {
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid(format!(
                "the key of {} is empty, or holds a space, a comment or a character that is not ASCII",
                name.unwrap_or("--key")
            ))
            .fix("make one with `openssl rand -hex 24`"));
        }
        let name = name.map_or_else(|| format!("key-{}", digest([key])), String::from);
        check_name(&name)?;
        if named.insert(key.to_owned(), name.clone()).is_some_and(|other| other != name) {
            return Err(
                Error::invalid(format!("the key of {name} is listed under another name too")).fix("keep one")
            );
        }
    }
    if named.is_empty() {
        Err(Error::invalid("a server needs a key").fix("give --key, NAPBOX_KEY or --key-file"))
    } else {
        Ok(named)
    }
}

impl Tenants {
    pub fn open(keys: Vec<String>, file: Option<&Path>, settings: &Settings, trusted: bool) -> Result<Self> {
        let (operator, mut by_name, mut all) = (Fleet::open(settings.clone())?, HashMap::new(), Vec::new());
        for (key, name) in named_keys(keys, file)? {
            if !by_name.contains_key(&name) {
                let (admitted, working) = (
                    Semaphore::new(settings.max_runs + settings.max_queue),
                    Semaphore::new(settings.max_runs.max(1)),
                );
                let tenant = Tenant {
                    fleet: if trusted { operator.clone() } else { operator.tenant(&name)? },
                    name: name.clone(),
                    trusted,
                    admitted: admitted.into(),
                    working: working.into(),
                    inputs: Mutex::default(),
                    sessions: Mutex::default(),
                };
                by_name.insert(name.clone(), Arc::new(tenant));
            }
            all.push((Sha256::digest(key).into(), by_name[&name].clone()));
        }
        Ok(Self(all))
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
    request.extensions_mut().insert(tenant);
    Ok(next.run(request).await)
}
