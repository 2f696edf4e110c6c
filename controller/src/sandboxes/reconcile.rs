//! `create` and `update`: finding out what is asked, and what is there.

use super::{
    Sandboxes,
    change::{Change, Outcome, Wanted},
    rebuild::{Force, Origin},
};
use crate::{
    backend::{Deployed, LockedRecord, Stored, unknown},
    error::{Error, ErrorKind, Result},
    spec::{Options, Record, Spec, reuse::Fit, table},
};

/// What a request means for what it leaves out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Its default, but no change for a setting.
    Declare,
    /// No change, and what it names is set exactly.
    Update,
    /// No change, and what it names is met or exceeded. A missing sandbox is created.
    Amend,
    /// The same, for a sandbox that has to exist.
    Extend,
}

impl Sandboxes {
    pub(crate) async fn reconcile(
        &self,
        name: &str,
        options: &Options,
        mode: Mode,
        force: Force,
    ) -> Result<Change> {
        let mut locked = self.lock(name).await?;
        let record = match locked.load().await? {
            Stored::Whole(record) => self.claim(name, *record, force).await?,
            Stored::Damaged(_) if force == Force::Yes && mode == Mode::Declare => {
                self.replace_damaged_record(&mut locked, options).await?
            }
            Stored::Damaged(error) => return Err(error),
            Stored::Absent | Stored::Unfinished if matches!(mode, Mode::Update | Mode::Extend) => {
                return Err(unknown(name));
            }
            Stored::Absent | Stored::Unfinished => {
                let spec = self.admit_new(options).await?;
                let image = self.images.resolve(&spec.source).await?;
                return self.create(&mut locked, spec, Origin::Image(image)).await;
            }
        };
        let wanted = self.wanted(name, &record, options, mode, force).await?;
        let change = self.change(&mut locked, &record, wanted).await?;
        if change.outcome == Outcome::Rebuilt && mode == Mode::Declare {
            self.warn_of_defaults(options, &record.spec, &change.sandbox.spec);
        }
        self.announce(name, change.outcome.as_str(), &change.reasons);
        Ok(change)
    }

    /// Deletes any sandbox of that name, files and all, and creates it afresh.
    pub(crate) async fn replace(
        &self,
        name: &str,
        options: &Options,
        force: Force,
    ) -> Result<Change> {
        let mut locked = self.lock(name).await?;
        // Nothing is deleted for a request that cannot be met.
        let spec = self.admit_new(options).await?;
        let image = self.images.resolve(&spec.source).await?;
        let provisions = self.images.build(&spec, image).await?;
        self.vacate(&mut locked, force).await?;
        self.create(&mut locked, spec, Origin::Provisions(provisions))
            .await
    }

    /// Deletes the sandbox, if there is one, to make way for another.
    pub(crate) async fn vacate(&self, locked: &mut LockedRecord, force: Force) -> Result<()> {
        if let Some(record) = locked.read().await?
            && let Some(old) = Deployed::of(locked.name(), &record)
        {
            self.halt_for_rebuild(&old, force, &["it is to be replaced".into()])
                .await?;
        }
        self.erase(locked).await
    }

    /// For a name that has no instance. A failure deletes whatever it has.
    pub(crate) async fn create(
        &self,
        locked: &mut LockedRecord,
        spec: Spec,
        origin: Origin,
    ) -> Result<Change> {
        let sandbox = self.build_first(locked, spec, origin).await?;
        self.announce(&sandbox.name, Outcome::Created.as_str(), &[]);
        Ok(Change {
            sandbox,
            outcome: Outcome::Created,
            reasons: Vec::new(),
        })
    }

    async fn admit_new(&self, options: &Options) -> Result<Spec> {
        let spec = self
            .backend
            .resolve(options, self.settings.default_spec())
            .await?;
        self.backend.check_room()?;
        self.backend.admit(&spec).await?;
        Ok(spec)
    }

    async fn wanted(
        &self,
        name: &str,
        record: &Record,
        options: &Options,
        mode: Mode,
        force: Force,
    ) -> Result<Wanted> {
        let base = match mode {
            Mode::Declare => table::left_out(&self.settings.default_spec(), &record.spec),
            Mode::Update | Mode::Amend | Mode::Extend => record.spec.clone(),
        };
        let spec = self.backend.resolve(options, base).await?;
        if spec.workspace != record.spec.workspace {
            return Err(Error::invalid(format!(
                "{name} already has another workspace, and keeps it"
            ))
            .fix("choose another name, or start afresh with `napbox create --replace`"));
        }
        // Only a request that speaks of the image follows a tag that has moved.
        let speaks_of_image = mode == Mode::Declare || options.source().is_some();
        let image = match &record.instance {
            Some(instance) if !speaks_of_image => instance.image.clone(),
            _ => self.images.resolve(&spec.source).await?,
        };
        let fit = if mode == Mode::Update {
            Fit::Exactly
        } else {
            Fit::AtLeast
        };
        Ok(Wanted {
            spec,
            image,
            fit,
            force,
        })
    }

    /// Refuses a sandbox of another back end's. By force, one that has stopped there counts as
    /// retired.
    async fn claim(&self, name: &str, record: Record, force: Force) -> Result<Record> {
        let Some(sandbox) = Deployed::of(name, &record) else {
            return Ok(record);
        };
        let Err(error) = self.backend.check_is_here(&sandbox).await else {
            return Ok(record);
        };
        let is_elsewhere = error.kind == ErrorKind::Engine;
        if is_elsewhere && force == Force::Yes && !self.backend.is_listening(&sandbox) {
            return Ok(Record::retired(record.spec));
        }
        Err(error)
    }

    /// The damaged one is kept beside the new one, and the sandbox is then retired.
    async fn replace_damaged_record(
        &self,
        locked: &mut LockedRecord,
        options: &Options,
    ) -> Result<Record> {
        let name = locked.name().to_owned();
        let spec = self
            .backend
            .resolve(options, self.settings.default_spec())
            .await?;
        self.backend.admit(&spec).await?;
        self.stop_unrecorded(&name).await?;
        self.remove_instances(&name).await?;
        if let Some(kept) = self.store.keep_damaged(&name).await? {
            self.notices
                .warn(format!("the damaged record of {name} is kept as {kept}"));
        }
        let record = Record::retired(spec);
        locked.save(&record).await?;
        Ok(record)
    }

    fn warn_of_defaults(&self, options: &Options, old: &Spec, new: &Spec) {
        let Ok(asked) = options.over(old.clone()) else {
            return;
        };
        let named = table::differences(old, &asked);
        for table::Difference { flag, .. } in table::differences(old, new) {
            if named.iter().all(|difference| difference.flag != flag) {
                self.notices.warn(format!(
                    "{flag} was left out, so its default caused a rebuild; \
                     `napbox update` changes only what it names"
                ));
            }
        }
    }

    /// Changes only the variables, and only if the sandbox still has the instance that it had. This
    /// starts nothing.
    pub(super) async fn keep_variables(
        &self,
        name: &str,
        instance: Option<&str>,
        changes: &Options,
    ) -> Result<()> {
        let mut locked = self.lock(name).await?;
        let record = locked.read().await?.filter(|record| !record.unsettled);
        let current = record.and_then(|record| Deployed::of(name, &record));
        let Some(mut sandbox) = current.filter(|sandbox| Some(&*sandbox.instance.id) == instance)
        else {
            return Err(Error::new(
                ErrorKind::NotFound,
                "it was removed or changed meanwhile",
            ));
        };
        sandbox.spec = changes.over(sandbox.spec)?;
        self.reconfigure(&mut locked, &mut sandbox).await?;
        Ok(())
    }
}
