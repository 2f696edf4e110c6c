//! What each isolation level can promise here, and refusing whatever would promise less than was
//! asked.

use super::{EngineBackend, blueprint::RUNSC};
use crate::{
    backend::Capability,
    error::{Error, ErrorKind, Result},
    spec::{Isolation, Network, Options, Spec},
};

/// The part of a spec that an install inherits.
#[derive(Debug, Clone)]
pub(crate) struct Level {
    pub isolation: Isolation,
    pub oci_runtime: Option<String>,
    pub emulated: bool,
}

impl Level {
    pub const CONTAINER: Self = Self {
        isolation: Isolation::Container,
        oci_runtime: None,
        emulated: false,
    };

    /// Keeps caches apart: what a weaker level made is never served to a stronger one.
    pub fn key(&self) -> String {
        let emulated = self.emulated && self.isolation == Isolation::Microvm;
        format!(
            "{} {} {emulated}",
            self.isolation,
            self.oci_runtime.as_deref().unwrap_or_default()
        )
    }
}

impl From<&Spec> for Level {
    fn from(spec: &Spec) -> Self {
        Self {
            isolation: spec.isolation,
            oci_runtime: spec.oci_runtime.clone(),
            emulated: spec.emulated,
        }
    }
}

impl EngineBackend {
    pub(super) async fn offered_levels(&self) -> Result<Vec<Capability>> {
        let emulated = self.settings.emulate_microvm;
        let mut all = Vec::new();
        for &isolation in Isolation::ALL {
            let reason = self
                .obstacle(&Level {
                    isolation,
                    oci_runtime: None,
                    emulated,
                })
                .await?;
            let available = reason.is_none();
            all.push(Capability {
                isolation,
                available,
                reason,
                hardware_isolated: available && isolation == Isolation::Microvm && !emulated,
                checkpoint: available,
                checkpoint_restarts_workload: false,
            });
        }
        Ok(all)
    }

    pub fn usual_level(&self) -> Level {
        let mut level = Level::from(&self.settings.default_spec());
        if self.settings.require_isolation {
            level.isolation = Isolation::Microvm;
        }
        level
    }

    /// If hardware isolation is required, the spec gets that or this fails.
    pub(super) async fn with_required_isolation(
        &self,
        spec: Spec,
        options: &Options,
    ) -> Result<Spec> {
        if !options.require_isolation && !self.settings.require_isolation {
            return Ok(spec);
        }
        let is_chosen = options.isolation.is_some()
            || spec.oci_runtime.is_some()
            || spec.isolation == Isolation::Microvm;
        if is_chosen {
            spec.check_hardware_isolated()?;
        }
        let microvm = Spec {
            isolation: Isolation::Microvm,
            ..spec.clone()
        };
        let obstacle = match microvm.isolation_shortfall() {
            Some(why) => Some(why.to_owned()),
            None => self.obstacle(&Level::from(&microvm)).await?,
        };
        let Some(obstacle) = obstacle else {
            return Ok(microvm);
        };
        Err(
            spec.not_hardware_isolated(&match spec.isolation_shortfall() {
                Some(why) => format!("{why}, and a microvm will not do: {obstacle}"),
                None => obstacle,
            }),
        )
    }

    pub(super) async fn check_level(&self, spec: &Spec) -> Result<()> {
        let mut obstacle = self.obstacle(&spec.into()).await?;
        if obstacle.is_none() && spec.isolation == Isolation::Gvisor {
            obstacle = self.runsc_obstacle(spec.network).await?.map(String::from);
        }
        let Some(obstacle) = obstacle else {
            return Ok(());
        };
        let unavailable = |level| {
            Error::new(
                ErrorKind::IsolationUnavailable,
                format!("{level} is not available: {obstacle}"),
            )
        };
        let isolation = spec.isolation;
        Err(match &spec.oci_runtime {
            Some(name) => {
                unavailable(format!("the OCI runtime {name:?}")).fix("register it with the engine")
            }
            None => unavailable(format!("the isolation {isolation}")).fix(format!(
                "see `napbox setup --isolation {isolation}`, or choose another"
            )),
        })
    }

    /// The flags that runsc is registered with could leave a sandbox without the network that it
    /// asked for.
    async fn runsc_obstacle(&self, network: Network) -> Result<Option<&'static str>> {
        if network == Network::None {
            return Ok(None);
        }
        let flags = self
            .engine
            .probe()
            .await?
            .runtimes
            .remove(RUNSC)
            .unwrap_or_default();
        let flags = flags.join(" ").replace('=', " ");
        Ok(match network {
            Network::Open if flags.contains("network none") => Some(
                "runsc is registered with --network=none, \
                 which allows only the networks none and filtered",
            ),
            Network::Filtered
                if !flags.contains("host-uds all") && !flags.contains("host-uds open") =>
            {
                Some("a filtered network, which installs use too, needs runsc's --host-uds=all")
            }
            _ => None,
        })
    }

    async fn obstacle(&self, level: &Level) -> Result<Option<String>> {
        if level.isolation == Isolation::Microvm {
            return self.microvm_obstacle(level).await;
        }
        let profile = self.engine.profile().await?;
        let runtime = match &level.oci_runtime {
            Some(runtime) => runtime,
            None if level.isolation == Isolation::Gvisor => RUNSC,
            None => return Ok(None),
        };
        if profile.podman {
            return Ok(Some(
                "Podman's API would ignore the choice of runtime".into(),
            ));
        }
        // A runtime can be added by a reload, which the cache does not notice.
        if profile.runtimes.contains_key(runtime)
            || self.engine.probe().await?.runtimes.contains_key(runtime)
        {
            return Ok(None);
        }
        Ok(Some(format!("the engine has no runtime named {runtime}")))
    }

    async fn microvm_obstacle(&self, level: &Level) -> Result<Option<String>> {
        if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
            return Ok(Some("QEMU's microvm machine needs Linux on x86-64".into()));
        }
        if !level.emulated {
            return self.kvm_obstacle().await;
        }
        if !self.settings.emulate_microvm {
            return Ok(Some("it was emulated, and emulate_microvm is off".into()));
        }
        Ok(None)
    }
}
