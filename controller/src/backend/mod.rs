//! The seam between the life cycle and the place where sandboxes run: a [`Backend`] has the
//! instances, a [`Store`] the records, and [`Images`] what instances are made of.

pub(crate) mod engine;
#[cfg(test)]
pub(crate) mod fake;
mod images;
mod store;

use std::{collections::BTreeMap, path::PathBuf};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use napbox_protocol::messages::{Status, StopReason, When};
use serde::{Deserialize, Serialize};

pub use self::store::FleetEvent;
pub(crate) use self::{
    images::{Images, Provisions},
    store::{Found, Lock, LockedRecord, Revision, Store, Stored, unknown},
};
use crate::{
    error::Result,
    files::HostFiles,
    link::Link,
    spec::{Instance, Isolation, Options, Record, Spec},
    sweep::SweepLog,
};

/// Makes, starts and removes the instances of named sandboxes. Whoever changes one holds its
/// sandbox's lock.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    async fn capabilities(&self) -> Result<Vec<Capability>>;

    /// The spec of `options` over `base`, with the host paths and the isolation that they come to
    /// here.
    async fn resolve(&self, options: &Options, base: Spec) -> Result<Spec>;

    /// Checks what can be known before any image is fetched or anything is made.
    async fn admit(&self, spec: &Spec) -> Result<()>;

    /// For a sandbox that would be new. One that exists has to be able to start, so that it can
    /// free space.
    fn check_room(&self) -> Result<()>;

    /// Makes an instance beside any that the sandbox has, on the same files, and does not start it.
    async fn prepare(&self, name: &str, spec: Spec, provisions: Provisions) -> Result<Deployed>;

    /// Returns once its watchdog takes work, and notes whether its limits are in force.
    async fn start(&self, sandbox: &mut Deployed) -> Result<()>;

    /// Gives its watchdog the spec's settings, and notes the same. Returns false if it is not
    /// running.
    async fn configure(&self, sandbox: &mut Deployed) -> Result<bool>;

    /// Sets its limits to the spec's. Returns false if that takes a new instance.
    async fn resize(&self, sandbox: &Deployed) -> Result<bool>;

    /// Replaces its pip and npm packages, also while it runs.
    async fn stock(&self, sandbox: &Deployed, installs: Vec<PathBuf>) -> Result<()>;

    /// Gives it this napbox's programs for its next start. Returns whether it had another's.
    fn refresh(&self, sandbox: &Deployed) -> Result<bool>;

    /// Starts its proxy again, if it has one that has died.
    async fn revive_proxy(&self, sandbox: &Deployed) -> Result<()>;

    async fn has_lost_proxy(&self, sandbox: &Deployed) -> Result<bool>;

    async fn state(&self, id: &str) -> Result<RunState>;

    /// The state of one whose watchdog did not answer, once any start or stop that is under way is
    /// over.
    async fn settled_state(&self, sandbox: &Deployed) -> Result<RunState>;

    /// Fails with [`crate::ErrorKind::Engine`] if its instance is another back end's, so that this
    /// one's word on it means nothing.
    async fn check_is_here(&self, sandbox: &Deployed) -> Result<()>;

    /// With no instance, the link still reaches the finished commands.
    fn connect(&self, name: &str, instance: Option<&Instance>) -> Link;

    /// Whether it can be seen at once to run. False proves nothing.
    fn is_listening(&self, sandbox: &Deployed) -> bool;

    /// Asks its watchdog to stop, and returns once that has exited; or with its status, if `when`
    /// does not hold.
    async fn halt(&self, sandbox: &Deployed, when: When) -> Result<Option<Status>>;

    /// Stops an instance from outside, and returns once [`Self::state`] agrees.
    async fn stop(&self, id: &str) -> Result<()>;

    /// Removes an instance with all that is only its own. The sandbox's files stay.
    async fn destroy(&self, sandbox: &Deployed) -> Result<()>;

    /// Removes one that no record describes.
    async fn remove(&self, id: &str) -> Result<()>;

    /// The instances of one sandbox, or of all, whatever the records say.
    async fn list(&self, name: Option<&str>) -> Result<Vec<Listed>>;

    /// Exits from now on. The stream rides out an outage, but misses the exits during one.
    async fn exits(&self) -> Result<BoxStream<'static, Exited>>;

    /// What its last watchdog said as it ended.
    fn stop_reason(&self, name: &str) -> Option<StopReason>;

    fn volume(&self, name: &str) -> Volume;

    /// Its files as far as this host sees them, which is the fast way to them.
    fn host_files(
        &self,
        name: &str,
        spec: &Spec,
        instance: Option<&Instance>,
        reach: Reach,
    ) -> Result<HostFiles>;

    /// The variables that its commands see.
    fn environment(&self, sandbox: &Deployed) -> BTreeMap<String, String>;

    /// Clears what unfinished changes have left beside the `current` instance.
    async fn sweep(&self, name: &str, current: Option<&Deployed>, log: &mut SweepLog)
    -> Result<()>;
}

/// A named sandbox that has an instance.
#[derive(Debug, Clone)]
pub(crate) struct Deployed {
    pub name: String,
    pub spec: Spec,
    pub instance: Instance,
}

impl Deployed {
    pub fn of(name: &str, record: &Record) -> Option<Self> {
        let instance = record.instance.clone()?;
        Some(Self {
            name: name.into(),
            spec: record.spec.clone(),
            instance,
        })
    }

    pub fn record(&self) -> Record {
        Record::new(self.spec.clone(), Some(self.instance.clone()))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunState {
    Running,
    Paused,
    Stopped { oom_killed: bool },
    Gone,
}

#[derive(Debug, Clone)]
pub(crate) struct Listed {
    pub id: String,
    /// Its sandbox's.
    pub name: String,
    pub is_running: bool,
    /// Whether it is the sandbox's proxy, which ends with the sandbox by itself.
    pub is_proxy: bool,
}

pub(crate) struct Exited {
    pub name: String,
    /// Whether the watchdog ended by itself.
    pub was_clean: bool,
}

/// Where a sandbox's files are.
pub(crate) struct Volume {
    pub workspace: PathBuf,
    /// Bytes in use, when they were last measured.
    pub used: Option<u64>,
}

/// Which of a sandbox's folders a caller is to reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Workspace,
    WorkspaceAndHome,
}

/// What one isolation level offers on this host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Capability {
    /// The level.
    pub isolation: Isolation,
    /// Whether a sandbox can have it.
    pub available: bool,
    /// Why not.
    pub reason: Option<String>,
    /// Whether the CPU keeps the sandbox from the host: true only for a microVM under KVM that has
    /// been seen to boot.
    pub hardware_isolated: bool,
    /// Whether its sandboxes can be checkpointed.
    pub checkpoint: bool,
    /// Whether a checkpoint ends the running processes.
    pub checkpoint_restarts_workload: bool,
}
