//! The operator's bounds on what a client may ask for. They are the `policy_*` settings.

use std::{path::Path, sync::Arc};

use crate::{
    Options, Result, Run, Settings, Spec,
    run::CODE_TIMEOUT,
    spec::{
        bounds::{Bounds, Request, forbidden},
        table,
    },
};

#[derive(Clone)]
pub struct Policy(pub Arc<Settings>);

impl Policy {
    pub fn settings(&self) -> &Settings {
        &self.0
    }

    /// Checks the options. With the `base` that they are laid over, what they leave out is lowered
    /// too.
    pub fn bound(&self, options: Options, base: Option<Spec>) -> Result<Options> {
        let settings = self.settings();
        // Packages are resolved later, once the language is known.
        let outcome = base
            .map(|base| {
                Options {
                    install: Vec::new(),
                    ..options.clone()
                }
                .over(base)
            })
            .transpose()?;
        let allows_path = |path: &Path| {
            path.canonicalize()
                .is_ok_and(|real| settings.policy_allows(&real))
        };
        let bounds = Bounds {
            memory: settings.policy_memory,
            cpus: settings.policy_cpus,
            pids: settings.policy_pids,
            disk: settings.policy_disk,
            idle: settings.policy_idle,
            lifetime: settings.policy_lifetime,
            network: settings.policy_network,
            isolation: settings.isolation,
            images: &settings.policy_images,
            allows_path: &allows_path,
        };
        let mut request = Request {
            options,
            outcome,
            bounds,
        };
        table::bound(&mut request)?;
        Ok(request.options)
    }

    /// Whether commands may still run in a sandbox that was made under an earlier, wider policy.
    pub fn permits(&self, spec: &Spec) -> Result<()> {
        let excess = if spec.isolation < self.0.isolation {
            format!("the isolation {}", spec.isolation)
        } else if spec.network > self.0.policy_network {
            format!("the network {}", spec.network)
        } else {
            return Ok(());
        };
        Err(forbidden(format!("{excess}, which this sandbox has"), None)
            .fix("create it again, which keeps its files; a session has to be ended"))
    }

    /// Bounds a run, which may be in a `session` that exists.
    pub fn bound_run(&self, mut run: Run, session: Option<&Spec>) -> Result<Run> {
        let most = self.0.policy_timeout;
        let usual = if run.code.is_some() {
            most.min(CODE_TIMEOUT.into())
        } else {
            most
        };
        if *run.command.timeout.get_or_insert(usual) > most {
            return Err(forbidden(
                format!("a timeout over {most}"),
                Some("policy_timeout"),
            ));
        }
        if let Some(spec) = session {
            self.permits(spec)?;
        }
        // Lowered defaults would read as changes to a session that exists.
        let base = session.is_none().then(|| self.0.default_spec());
        run.options = self.bound(run.options, base)?;
        Ok(run)
    }
}
