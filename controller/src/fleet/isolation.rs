//! What each isolation level can promise here, and refusing whatever would promise less than was asked.

use std::{collections::BTreeMap, fs, path::Path};

use serde::{Deserialize, Serialize};

use super::Fleet;
use crate::{
    error::{Error, ErrorKind, Result},
    spec::{Isolation, Network, Options, Spec},
};

/// The name under which engines know gVisor.
pub(crate) const RUNSC: &str = "runsc";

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
    /// Whether the CPU keeps the sandbox from the host: true only for a microVM under KVM that has been seen to boot.
    pub hardware_isolated: bool,
    /// Whether its sandboxes can be checkpointed.
    pub checkpoint: bool,
    /// Whether a checkpoint ends the running processes.
    pub checkpoint_restarts_workload: bool,
}

/// The part of a spec that an install inherits.
#[derive(Debug, Clone)]
pub(super) struct Level {
    pub isolation: Isolation,
    pub oci_runtime: Option<String>,
    pub emulated: bool,
}

impl Level {
    pub const CONTAINER: Self = Self { isolation: Isolation::Container, oci_runtime: None, emulated: false };

    /// Keeps caches apart: what a weaker level made is never served to a stronger one.
    pub fn key(&self) -> String {
        let emulated = self.emulated && self.isolation == Isolation::Microvm;
        format!("{} {} {emulated}", self.isolation, self.oci_runtime.as_deref().unwrap_or_default())
    }
}

impl From<&Spec> for Level {
    fn from(spec: &Spec) -> Self {
        Self { isolation: spec.isolation, oci_runtime: spec.oci_runtime.clone(), emulated: spec.emulated }
    }
}

/// Why KVM cannot work, as far as files tell. That `/dev/kvm` opens proves nothing.
fn kvm_obstacle() -> Option<&'static str> {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if !Path::new("/dev/kvm").exists() {
        Some("there is no /dev/kvm")
    } else if !flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm") {
        Some("/dev/kvm is unusable: the CPU has neither vmx nor svm")
    } else {
        None
    }
}

fn required(level: &str, why: &str) -> Error {
    Error::new(ErrorKind::IsolationRequired, format!("hardware isolation is required, and the active level is {level}: {why}"))
        .fix("use a host with working KVM and `napbox setup --isolation microvm`, or drop --require-isolation and NAPBOX_REQUIRE_ISOLATION")
}

fn shortfall(spec: &Spec) -> Option<&'static str> {
    match spec.isolation {
        Isolation::Container => Some("it shares the host's kernel"),
        Isolation::Gvisor => Some("its kernel is a process on the host's"),
        Isolation::Microvm => spec.emulated.then_some("it is emulated in software"),
    }
}

impl Fleet {
    /// What each isolation level offers here.
    pub async fn capabilities(&self) -> Result<Vec<Capability>> {
        let (mut all, emulated) = (Vec::new(), self.settings().emulate_microvm);
        for &isolation in Isolation::ALL {
            let reason = self.obstacle(&Level { isolation, oci_runtime: None, emulated }).await?;
            let available = reason.is_none();
            let hardware_isolated = available && isolation == Isolation::Microvm && !emulated;
            all.push(Capability {
                isolation,
                available,
                reason,
                hardware_isolated,
                checkpoint: available,
                checkpoint_restarts_workload: false,
            });
        }
        Ok(all)
    }

    pub(super) fn usual_level(&self) -> Level {
        let usual = Level::from(&self.default_spec());
        if self.settings().require_isolation {
            Level { isolation: Isolation::Microvm, ..usual }
        } else {
            usual
        }
    }

    /// The spec of `options` over `base`. If hardware isolation is required, it has that or this fails.
    pub(super) async fn resolve(&self, options: &Options, base: Spec) -> Result<Spec> {
        let spec = options.over(base)?;
        if !options.require_isolation && !self.settings().require_isolation {
            return Ok(spec);
        }
        let is_chosen =
            options.isolation.is_some() || spec.oci_runtime.is_some() || spec.isolation == Isolation::Microvm;
        if let Some(why) = shortfall(&spec).filter(|_| is_chosen) {
            return Err(required(spec.isolation.as_str(), why));
        }
        let microvm = Spec { isolation: Isolation::Microvm, ..spec.clone() };
        let obstacle = match shortfall(&microvm) {
            Some(why) => Some(why.to_owned()),
            None => self.obstacle(&Level::from(&microvm)).await?,
        };
        let Some(obstacle) = obstacle else { return Ok(microvm) };
        let why = shortfall(&spec)
            .map_or(obstacle.clone(), |why| format!("{why}, and a microvm will not do: {obstacle}"));
        Err(required(spec.isolation.as_str(), &why))
    }

    /// For a sandbox that exists already, which the setting must not let a command into either.
    pub(super) fn check_required(&self, spec: &Spec) -> Result<()> {
        shortfall(spec)
            .filter(|_| self.settings().require_isolation)
            .map_or(Ok(()), |why| Err(required(spec.isolation.as_str(), why)))
    }

    pub(super) async fn check_level(&self, spec: &Spec) -> Result<()> {
        let obstacle = match self.obstacle(&spec.into()).await? {
            None if spec.isolation == Isolation::Gvisor => {
                self.runsc_obstacle(spec.network).await?.map(String::from)
            }
            obstacle => obstacle,
        };
        let Some(obstacle) = obstacle else { return Ok(()) };
        let (level, fix) = match &spec.oci_runtime {
            Some(name) => (format!("the OCI runtime {name:?}"), "register it with the engine".into()),
            None => (
                format!("the isolation {}", spec.isolation),
                format!("see `napbox setup --isolation {}`, or choose another", spec.isolation),
            ),
        };
        Err(Error::new(ErrorKind::IsolationUnavailable, format!("{level} is not available: {obstacle}"))
            .fix(fix))
    }

    /// The flags that runsc is registered with could leave a sandbox without the network that it asked for.
    async fn runsc_obstacle(&self, network: Network) -> Result<Option<&'static str>> {
        if network == Network::None {
            return Ok(None);
        }
        let flags = self
            .engine()
            .probe()
            .await?
            .runtimes
            .remove(RUNSC)
            .unwrap_or_default()
            .join(" ")
            .replace('=', " ");
        Ok(match network {
            Network::Open if flags.contains("network none") => Some(
                "runsc is registered with --network=none, which allows only the networks none and filtered",
            ),
            Network::Filtered if !flags.contains("host-uds all") && !flags.contains("host-uds open") => {
                Some("a filtered network, which installs use too, needs runsc's --host-uds=all")
            }
            _ => None,
        })
    }

    async fn obstacle(&self, level: &Level) -> Result<Option<String>> {
        if level.isolation == Isolation::Microvm {
            let obstacle = match level.emulated {
                _ if !cfg!(all(target_os = "linux", target_arch = "x86_64")) => {
                    Some("QEMU's microvm machine needs Linux on x86-64")
                }
                true => (!self.settings().emulate_microvm)
                    .then_some("it was emulated, and emulate_microvm is off"),
                false => kvm_obstacle(),
            };
            return if obstacle.is_some() || level.emulated {
                Ok(obstacle.map(String::from))
            } else {
                Box::pin(self.prove_kvm()).await
            };
        }
        let traits = self.engine().traits().await?;
        let Some(runtime) =
            level.oci_runtime.as_deref().or((level.isolation == Isolation::Gvisor).then_some(RUNSC))
        else {
            return Ok(None);
        };
        if traits.podman {
            return Ok(Some("Podman's API would ignore the choice of runtime".into()));
        }
        // A runtime can be added by a reload, which the cache does not notice.
        let has = |runtimes: &BTreeMap<String, Vec<String>>| runtimes.contains_key(runtime);
        Ok((!has(&traits.runtimes) && !has(&self.engine().probe().await?.runtimes))
            .then(|| format!("the engine has no runtime named {runtime}")))
    }
}
