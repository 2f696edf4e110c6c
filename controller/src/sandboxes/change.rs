//! Acting on the reuse decision, for a sandbox that has a record.

use napbox_protocol::{
    control::wall_clock,
    messages::{Status, VERSION},
};

use super::{
    Sandboxes,
    rebuild::{Force, Origin, Rebuild},
};
use crate::{
    backend::{Deployed, LockedRecord, RunState},
    error::{ErrorKind, Result},
    spec::{
        Image, Record, Spec, keywords,
        reuse::{self, Existing, Fit, Plan},
        table::Step,
    },
};

keywords! {
    /// What it took to get the sandbox that was asked for.
    Outcome {
        /// There was none.
        Created = "created",
        /// It was running, and served as it was.
        Reused = "reused",
        /// It had stopped, and was started again.
        Restarted = "restarted",
        /// It was changed while it ran; its processes survived.
        Adjusted = "adjusted",
        /// It has a new container. Only workspace and home were kept.
        Rebuilt = "rebuilt",
    }
}

pub(crate) struct Change {
    pub sandbox: Deployed,
    pub outcome: Outcome,
    pub reasons: Vec<String>,
}

pub(super) struct Wanted {
    pub spec: Spec,
    pub image: Image,
    pub fit: Fit,
    pub force: Force,
}

enum Presence {
    Running(Status),
    Stopped,
    Gone,
}

impl Sandboxes {
    pub(super) async fn change(
        &self,
        locked: &mut LockedRecord,
        record: &Record,
        wanted: Wanted,
    ) -> Result<Change> {
        let anew = |reason| Plan::anew(&record.spec, &wanted.spec, wanted.fit, reason);
        let Some(mut sandbox) = Deployed::of(locked.name(), record) else {
            return self
                .renew(locked, record, anew("it was retired"), wanted)
                .await;
        };
        if sandbox.instance.protocol != VERSION {
            let plan = anew("its watchdog is of another version");
            return self.upgrade(locked, record, &sandbox, plan, wanted).await;
        }
        // The settings of a sandbox that another napbox made may name other hooks.
        let is_stale = self.backend.refresh(&sandbox)? || record.unsettled;
        let status = match self.touch(&sandbox).await? {
            Presence::Running(status) => Some(status),
            Presence::Stopped => None,
            Presence::Gone => {
                return self
                    .renew(locked, record, anew("its container was removed"), wanted)
                    .await;
            }
        };
        let existing = Existing {
            spec: &record.spec,
            image: &sandbox.instance.image.base,
            created: sandbox.instance.created,
            expires: sandbox.instance.expires,
            busy: status.as_ref().is_some_and(|status| status.busy),
        };
        let mut plan = reuse::decide(
            &existing,
            &wanted.spec,
            &wanted.image.base,
            wanted.fit,
            wall_clock(),
        );
        let needs_adjusting =
            plan.step != Step::Rebuild && (plan.spec != record.spec || record.unsettled);
        if needs_adjusting && !self.adjust(locked, record, &mut sandbox, &plan).await? {
            plan.step = Step::Rebuild;
            plan.reasons
                .push("its limits cannot be changed in place here".into());
        }
        if plan.step == Step::Rebuild {
            return self.renew(locked, record, plan, wanted).await;
        }
        if status.is_some() {
            let is_as_wanted = plan.step == Step::Keep && !is_stale;
            if is_as_wanted || self.reconfigure(locked, &mut sandbox).await? {
                self.backend.revive_proxy(&sandbox).await?;
                let outcome = if plan.step == Step::Keep {
                    Outcome::Reused
                } else {
                    Outcome::Adjusted
                };
                return Ok(Change {
                    sandbox,
                    outcome,
                    reasons: plan.reasons,
                });
            }
            self.backend.settled_state(&sandbox).await?;
        }
        self.backend.start(&mut sandbox).await?;
        if sandbox.record() != *record {
            locked.save(&sandbox.record()).await?;
        }
        Ok(Change {
            sandbox,
            outcome: Outcome::Restarted,
            reasons: plan.reasons,
        })
    }

    /// Touching it first means that it cannot idle out between here and the caller's first command.
    async fn touch(&self, sandbox: &Deployed) -> Result<Presence> {
        let link = self.link(sandbox);
        if let Some(status) = link.touch().await? {
            return Ok(Presence::Running(status));
        }
        Ok(match self.backend.settled_state(sandbox).await? {
            RunState::Gone => Presence::Gone,
            RunState::Running => link
                .touch()
                .await?
                .map_or(Presence::Stopped, Presence::Running),
            RunState::Paused | RunState::Stopped { .. } => Presence::Stopped,
        })
    }

    /// On the image alone.
    async fn renew(
        &self,
        locked: &mut LockedRecord,
        old: &Record,
        plan: Plan,
        wanted: Wanted,
    ) -> Result<Change> {
        self.renew_from(Origin::Image(wanted.image), locked, old, plan, wanted.force)
            .await
    }

    /// A new watchdog is no reason to lose any file.
    async fn upgrade(
        &self,
        locked: &mut LockedRecord,
        record: &Record,
        old: &Deployed,
        plan: Plan,
        wanted: Wanted,
    ) -> Result<Change> {
        let keeps_image =
            wanted.image.base == old.instance.image.base && plan.spec.packages == old.spec.packages;
        if !keeps_image || self.backend.state(&old.instance.id).await? == RunState::Gone {
            return self.renew(locked, record, plan, wanted).await;
        }
        self.backend.admit(&plan.spec).await?;
        self.halt_for_rebuild(old, wanted.force, &plan.reasons)
            .await?;
        let origin = Origin::Provisions(self.images.carry_over(old).await?);
        self.renew_from(origin, locked, record, plan, wanted.force)
            .await
    }

    async fn renew_from(
        &self,
        origin: Origin,
        locked: &mut LockedRecord,
        old: &Record,
        plan: Plan,
        force: Force,
    ) -> Result<Change> {
        let Plan { spec, reasons, .. } = plan;
        let kept = match origin {
            Origin::Image(_) => "; only /workspace and $HOME were kept",
            Origin::Provisions(_) => ", with its files",
        };
        let rebuild = Rebuild {
            old,
            force,
            reasons: &reasons,
        };
        let sandbox = self.rebuild(locked, rebuild, spec, origin).await?;
        self.notices.warn(format!(
            "{} has a new container ({}){kept}",
            sandbox.name,
            reasons.join(", ")
        ));
        Ok(Change {
            sandbox,
            outcome: Outcome::Rebuilt,
            reasons,
        })
    }

    /// Applies a live change, all but telling the watchdog. Returns false if the back end cannot.
    async fn adjust(
        &self,
        locked: &mut LockedRecord,
        record: &Record,
        sandbox: &mut Deployed,
        plan: &Plan,
    ) -> Result<bool> {
        let old = &record.spec;
        let is_resized = old.memory != plan.spec.memory
            || old.cpus != plan.spec.cpus
            || old.pids != plan.spec.pids;
        if is_resized {
            self.backend.admit(&plan.spec).await?;
        }
        // Of an unsettled sandbox, neither the packages nor the limits are known.
        let mut installs = None;
        if old.packages != plan.spec.packages || record.unsettled {
            installs = Some(
                self.images
                    .installs(&plan.spec, &sandbox.instance.image)
                    .await?,
            );
        }
        locked.unsettle().await?;
        let mut changed = sandbox.clone();
        changed.spec = plan.spec.clone();
        changed.instance.expires = plan.expires;
        if is_resized || record.unsettled {
            let next = changed.record();
            let (resized, _drafted) =
                tokio::join!(self.backend.resize(&changed), locked.draft(&next));
            // After an error the limits may be either, so the record stays unsettled.
            if !resized? && is_resized {
                locked.save(record).await?;
                return Ok(false);
            }
        }
        *sandbox = changed;
        if let Some(installs) = installs {
            self.backend.stock(sandbox, installs).await?;
        }
        Ok(true)
    }

    /// Returns false if the sandbox stopped meanwhile.
    pub(super) async fn reconfigure(
        &self,
        locked: &mut LockedRecord,
        sandbox: &mut Deployed,
    ) -> Result<bool> {
        let configured = self.backend.configure(sandbox).await;
        let has_settings = match &configured {
            Ok(_) => true,
            Err(error) => error.kind == ErrorKind::LimitsUnavailable,
        };
        if has_settings {
            locked.save(&sandbox.record()).await?;
        }
        configured
    }
}
