//! Giving a sandbox a new instance. The old one is touched only once the new one exists, and is
//! removed only once the new one runs.

use napbox_protocol::messages::{Status, When};

use super::{Sandboxes, what_runs};
use crate::{
    backend::{Deployed, Lock, LockedRecord, Provisions},
    error::{Error, ErrorKind, Result},
    spec::{Image, Record, Spec},
};

/// Whether what runs may be stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Force {
    No,
    Yes,
}

impl From<bool> for Force {
    fn from(is_forced: bool) -> Self {
        if is_forced { Self::Yes } else { Self::No }
    }
}

/// What a new instance is made from.
pub(crate) enum Origin {
    /// An image, to which the spec's packages are yet to be added.
    Image(Image),
    /// All that it needs.
    Provisions(Provisions),
}

pub(super) struct Rebuild<'a> {
    pub old: &'a Record,
    pub force: Force,
    pub reasons: &'a [String],
}

impl Sandboxes {
    pub(super) async fn build_first(
        &self,
        locked: &mut LockedRecord,
        spec: Spec,
        origin: Origin,
    ) -> Result<Deployed> {
        let built = async {
            let provisions = self.provide(&spec, origin).await?;
            let _place = self.reserve_place().await?;
            let mut sandbox = self
                .backend
                .prepare(locked.name(), spec, provisions)
                .await?;
            self.put_in_service(locked, &mut sandbox).await?;
            Ok(sandbox)
        };
        let built = built.await;
        if built.is_err() {
            self.notices.note_leftover(self.erase(locked).await);
        }
        built
    }

    pub(super) async fn rebuild(
        &self,
        locked: &mut LockedRecord,
        rebuild: Rebuild<'_>,
        spec: Spec,
        origin: Origin,
    ) -> Result<Deployed> {
        let old = Deployed::of(locked.name(), rebuild.old);
        if let Some(old) = &old
            && rebuild.force == Force::No
            && let Some(status) = self.link(old).status().await?
            && status.busy
        {
            return Err(busy(&old.name, &status, rebuild.reasons));
        }
        self.backend.admit(&spec).await?;
        let provisions = self.provide(&spec, origin).await?;
        let _place = if old.is_none() {
            self.reserve_place().await?
        } else {
            None
        };
        let mut new = self
            .backend
            .prepare(locked.name(), spec, provisions)
            .await?;
        let switched = async {
            if let Some(old) = &old {
                self.halt_for_rebuild(old, rebuild.force, rebuild.reasons)
                    .await?;
            }
            self.put_in_service(locked, &mut new).await
        };
        if let Err(error) = switched.await {
            self.notices
                .note_leftover(self.roll_back(locked, rebuild.old, &new).await);
            return Err(error);
        }
        if let Some(old) = &old {
            self.notices.note_leftover(self.backend.destroy(old).await);
        }
        Ok(new)
    }

    async fn provide(&self, spec: &Spec, origin: Origin) -> Result<Provisions> {
        self.images.equip(spec).await?;
        match origin {
            Origin::Provisions(provisions) => Ok(provisions),
            Origin::Image(image) => self.images.build(spec, image).await,
        }
    }

    /// The record comes first, so that nothing runs that no record names.
    async fn put_in_service(
        &self,
        locked: &mut LockedRecord,
        sandbox: &mut Deployed,
    ) -> Result<()> {
        let expected = sandbox.record();
        locked.save(&expected).await?;
        self.backend.start(sandbox).await?;
        if sandbox.record() != expected {
            locked.save(&sandbox.record()).await?;
        }
        Ok(())
    }

    /// The new instance is stopped first, so that two never share the files. The record then goes
    /// back, so that it never names an instance that is gone.
    async fn roll_back(
        &self,
        locked: &mut LockedRecord,
        old: &Record,
        new: &Deployed,
    ) -> Result<()> {
        self.backend.stop(&new.instance.id).await?;
        // A save that failed may have taken effect.
        locked.load().await?;
        locked.save(old).await?;
        self.backend.destroy(new).await
    }

    pub(super) async fn halt_for_rebuild(
        &self,
        old: &Deployed,
        force: Force,
        reasons: &[String],
    ) -> Result<()> {
        let when = match force {
            Force::Yes => When::Now,
            Force::No => When::NotBusy,
        };
        match self.backend.halt(old, when).await? {
            Some(status) => Err(busy(&old.name, &status, reasons)),
            None => Ok(()),
        }
    }

    /// Under `max_sandboxes`, new instances are counted over all tenants, and made one at a time.
    async fn reserve_place(&self) -> Result<Option<Lock>> {
        let Some(most) = self.settings.max_sandboxes else {
            return Ok(None);
        };
        let lock = self.store.lock_quota().await?;
        self.retire_expired(usize::MAX).await;
        if self.store.count_deployed().await? >= most {
            let message = format!("there are {most} sandboxes already, which is max_sandboxes");
            return Err(Error::new(ErrorKind::HostFull, message)
                .fix("remove one with `napbox rm`, or raise the setting"));
        }
        Ok(Some(lock))
    }
}

fn busy(name: &str, status: &Status, reasons: &[String]) -> Error {
    let running = what_runs(status).join(", ");
    let reasons = reasons.join(", ");
    let message =
        format!("{name} needs a new container ({reasons}) but is busy running: {running:?}");
    Error::new(ErrorKind::Busy, message).fix("wait for that to end, or add --force to stop it")
}
