//! `create` and `update`: acting on the reuse decision.

use napbox_protocol::{
    control::wall_clock,
    messages::{Request, VERSION},
};

use super::{
    Fleet, Sandbox,
    cell::Cell,
    home::SANDBOXES,
    images::Image,
    kit,
    rebuild::Origin,
    record::{Record, Stored, unknown},
};
use crate::{
    engine::RunState,
    error::{Error, ErrorKind, Result},
    spec::{
        Isolation, Options, Spec, keywords,
        reuse::{self, Existing, Fit, Plan},
        table::{self, Step},
    },
    streams::blocking,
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

/// A running sandbox, and how it came to be.
#[non_exhaustive]
pub struct Created {
    /// The sandbox.
    pub sandbox: Sandbox,
    /// What it took.
    pub outcome: Outcome,
    /// Why, in plain words.
    pub reasons: Vec<String>,
}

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

type Change = (Cell, Outcome, Vec<String>);

impl Fleet {
    /// Returns a running sandbox that meets or exceeds `options`, reusing the one of that name if it can.
    /// An option that is left out means its default, but deadlines, variables and labels stay as they are.
    ///
    /// Fails with [`crate::ErrorKind::Busy`] if that takes a rebuild while something runs; [`Sandbox::stop`] it first
    /// or use [`Self::create_forcibly`].
    pub async fn create(&self, name: &str, options: &Options) -> Result<Created> {
        self.converge(name, options, Mode::Declare, false).await
    }

    /// As [`Self::create`], but a rebuild stops whatever runs.
    pub async fn create_forcibly(&self, name: &str, options: &Options) -> Result<Created> {
        self.converge(name, options, Mode::Declare, true).await
    }

    /// Sets exactly the options that are given, and leaves the rest. With `force`, a rebuild stops whatever runs.
    pub async fn update(&self, name: &str, options: &Options, force: bool) -> Result<Created> {
        self.converge(name, options, Mode::Update, force).await
    }

    /// Deletes any sandbox of that name, workspace and all, and creates it afresh.
    pub async fn replace(&self, name: &str, options: &Options, force: bool) -> Result<Created> {
        self.home().sandbox(name)?;
        let spec = self.resolve(&self.anchored(options)?, self.default_spec()).await?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        // Nothing is deleted for a request that cannot be met.
        self.admit(&spec).await?;
        self.check_free_disk()?;
        let image = self.base_image(&spec.source).await?;
        self.provisions(&spec, image.clone()).await?;
        if let Some(old) = self.record(name).await?.and_then(|record| self.cell(name, &record)) {
            self.halt_for_rebuild(&old, force, &["it is to be replaced".into()]).await?;
        }
        self.erase(name).await?;
        let cell = self.rebuild(name, None, spec, Origin::Image(image), force, &[]).await?;
        Ok(self.announce((cell, Outcome::Created, Vec::new())))
    }

    pub(crate) async fn converge(
        &self,
        name: &str,
        options: &Options,
        mode: Mode,
        force: bool,
    ) -> Result<Created> {
        self.home().sandbox(name)?;
        let options = self.anchored(options)?;
        let _lock = self.home().lock(SANDBOXES, name).await?;
        let found = match self.load_record(name).await? {
            Stored::Whole(record) => Some(self.on_this_engine(name, *record, force).await?),
            Stored::Damaged(_) if force && mode == Mode::Declare => {
                let spec = self.resolve(&options, self.default_spec()).await?;
                self.admit(&spec).await?;
                Some(self.replace_damaged_record(name, spec).await?)
            }
            Stored::Damaged(error) => return Err(error),
            Stored::Absent | Stored::Unfinished => None,
        };
        let Some(record) = found else {
            if matches!(mode, Mode::Update | Mode::Extend) {
                return Err(unknown(name));
            }
            let spec = self.resolve(&options, self.default_spec()).await?;
            self.check_free_disk()?;
            self.admit(&spec).await?;
            let image = self.base_image(&spec.source).await?;
            let cell = self.rebuild(name, None, spec, Origin::Image(image), force, &[]).await?;
            return Ok(self.announce((cell, Outcome::Created, Vec::new())));
        };
        let have = &record.spec;
        let defaults = table::left_out(&self.default_spec(), have);
        let want =
            self.resolve(&options, if mode == Mode::Declare { defaults } else { have.clone() }).await?;
        if want.workspace != have.workspace {
            return Err(Error::invalid(format!("{name} already has another workspace, and keeps it"))
                .fix("choose another name, or start afresh with `napbox create --replace`"));
        }
        let fit = if mode == Mode::Update { Fit::Exactly } else { Fit::AtLeast };
        // Only a request that speaks of the image follows a tag that has moved.
        let image = match &record.container {
            Some(container) if mode != Mode::Declare && options.source().is_none() => container.image.clone(),
            _ => self.base_image(&want.source).await?,
        };
        let change = self.change(name, &record, &want, image, fit, force).await?;
        let (cell, outcome, reasons) = &change;
        if *outcome == Outcome::Rebuilt {
            let reasons = reasons.join(", ");
            self.notices
                .warn(format!("{name} has a new container ({reasons}); only /workspace and $HOME were kept"));
            if mode == Mode::Declare {
                self.warn_of_defaults(&options, have, &cell.spec);
            }
        }
        Ok(self.announce(change))
    }

    /// Refuses a sandbox of another engine's. By `force`, one that has stopped there counts as retired.
    async fn on_this_engine(&self, name: &str, record: Record, force: bool) -> Result<Record> {
        let Some(cell) = self.cell(name, &record) else { return Ok(record) };
        match self.check_engine(&cell).await {
            Err(error) if error.kind == ErrorKind::Engine && force && !self.connector(&cell).listens() => {
                Ok(Record::new(record.spec, None))
            }
            checked => checked.map(|()| record),
        }
    }

    /// Changes only the variables, and only if `sandbox` is still the one that it was. This starts nothing.
    pub(crate) async fn keep_variables(&self, sandbox: &Sandbox, changes: &Options) -> Result<()> {
        let name = sandbox.name();
        let _lock = self.home().lock(SANDBOXES, name).await?;
        let current = self.record(name).await?.filter(|record| !record.unsettled);
        let is_same =
            |cell: &Cell| sandbox.cell().is_some_and(|known| known.container.id == cell.container.id);
        let Some(mut cell) = current.and_then(|record| self.cell(name, &record)).filter(is_same) else {
            return Err(Error::new(ErrorKind::NotFound, "it was removed or changed meanwhile"));
        };
        cell.spec = changes.over(cell.spec)?;
        self.reload(&mut cell).await.map(drop)
    }

    /// Brings a stopped or retired sandbox back with the spec that it had.
    pub(super) async fn revive(&self, name: &str) -> Result<Cell> {
        let created = self.converge(name, &Options::new(), Mode::Update, false).await?;

        created.sandbox.cell().ok_or_else(|| unknown(name))
    }

    async fn change(
        &self,
        name: &str,
        record: &Record,
        want: &Spec,
        image: Image,
        fit: Fit,
        force: bool,
    ) -> Result<Change> {
        let rebuild = async |spec, reasons: Vec<String>| {
            let cell =
                self.rebuild(name, Some(record), spec, Origin::Image(image.clone()), force, &reasons).await?;
            Ok((cell, Outcome::Rebuilt, reasons))
        };
        let gone = async |reason: &str| {
            let plan = Plan::anew(&record.spec, want, fit, reason);
            rebuild(plan.spec, plan.reasons).await
        };
        let Some(mut cell) = self.cell(name, record) else { return gone("it was retired").await };
        if cell.container.protocol != VERSION {
            let plan = Plan::anew(&record.spec, want, fit, "its watchdog is of another version");
            let origin = self.upgraded(&cell, &plan, image.clone(), force).await?;
            let cell = self.rebuild(name, Some(record), plan.spec, origin, force, &plan.reasons).await?;
            return Ok((cell, Outcome::Rebuilt, plan.reasons));
        }
        // The settings of a sandbox that another napbox made may name other hooks.
        let is_stale = self.refresh_kit(&cell)? || record.unsettled || cell.container.engine.is_none();
        if cell.container.engine.is_none() {
            cell.container.engine = Some(self.engine().identity().await?);
        }
        // Touching first means that it cannot idle out between here and the caller's first command.
        let mut status = self.link(&cell).status_after(&Request::Touch).await?;
        if status.is_none() {
            self.home().trim_ballast();
            match self.settled_state(&cell).await? {
                RunState::Gone => return gone("its container was removed").await,
                RunState::Running => status = self.link(&cell).status_after(&Request::Touch).await?,
                _ => {}
            }
        }
        let existing = Existing {
            spec: &record.spec,
            image: &cell.container.image.base,
            created: cell.container.created,
            expires: cell.container.expires,
            busy: status.as_ref().is_some_and(|status| status.busy),
        };
        let mut plan = reuse::decide(&existing, want, &image.base, fit, wall_clock());
        if plan.step != Step::Rebuild
            && (plan.spec != record.spec || record.unsettled)
            && !self.adjust(record, &mut cell, &plan).await?
        {
            plan.step = Step::Rebuild;
            plan.reasons.push("its limits cannot be changed in place here".into());
        }
        if plan.step == Step::Rebuild {
            return rebuild(plan.spec, plan.reasons).await;
        }
        if status.is_some() && (plan.step == Step::Keep && !is_stale || self.reload(&mut cell).await?) {
            self.replace_dead_proxy(&cell).await?;
            return Ok((
                cell,
                if plan.step == Step::Keep { Outcome::Reused } else { Outcome::Adjusted },
                plan.reasons,
            ));
        }
        if status.is_some() {
            self.settled_state(&cell).await?;
        }
        // Before any mount point is made below it.
        self.check_paths(&cell.spec)?;
        self.boot(&mut cell).await?;
        if record.unsettled || cell.spec != record.spec || record.container.as_ref() != Some(&cell.container)
        {
            self.settle(&cell)?;
        }
        Ok((cell, Outcome::Restarted, plan.reasons))
    }

    /// A new watchdog is no reason to lose any file.
    async fn upgraded(&self, old: &Cell, plan: &Plan, image: Image, force: bool) -> Result<Origin> {
        let is_same = image.base == old.container.image.base && plan.spec.packages == old.spec.packages;
        if !is_same || self.engine().state(&old.container.id).await? == RunState::Gone {
            return Ok(Origin::Image(image));
        }
        self.admit(&plan.spec).await?;
        self.halt_for_rebuild(old, force, &plan.reasons).await?;
        let mut image = old.container.image.clone();
        if !old.spec.read_only && !old.is_microvm() && self.check_commits().await.is_ok() {
            image.id = self.keep_root(&old.container.id).await?;
        }
        let provisions = super::cell::Provisions::new(image, vec![old.kit().join("packages")]);
        Ok(Origin::Checkpoint(super::cell::Provisions { is_checkpoint: true, ..provisions }))
    }

    /// Applies a live change, all but telling the watchdog. Returns false if the engine cannot.
    async fn adjust(&self, record: &Record, cell: &mut Cell, plan: &Plan) -> Result<bool> {
        let (old, new) = (self.limits(&record.spec).await?, self.limits(&plan.spec).await?);
        // runsc has no update, and a guest's memory is fixed at its boot.
        if old != new && cell.spec.isolation != Isolation::Container {
            return Ok(false);
        }
        if old != new {
            self.admit(&plan.spec).await?;
        }
        let restock = record.spec.packages != plan.spec.packages || record.unsettled;
        let installs =
            if restock { Some(self.installs(&plan.spec, &cell.container.image).await?) } else { None };
        Record::unsettle(&cell.folder)?;
        let mut changed = cell.clone();
        changed.spec = plan.spec.clone();
        changed.container.expires = plan.expires;
        if let Some(limits) =
            new.filter(|_| old != new || (record.unsettled && cell.spec.isolation == Isolation::Container))
        {
            let next = Record::new(changed.spec.clone(), Some(changed.container.clone()));
            let folder = cell.folder.clone();
            let (updated, _drafted) = tokio::join!(
                self.engine().update(&cell.container.id, limits),
                blocking(move || next.draft(&folder))
            );
            if old != new && updated != Ok(true) {
                return record.save(&cell.folder).and(updated);
            }
        }
        *cell = changed;
        if let Some(installs) = installs {
            let cell = cell.clone();
            blocking(move || kit::stock(&cell, &installs)).await?;
        }
        Ok(true)
    }

    /// Returns false if the sandbox stopped meanwhile.
    async fn reload(&self, cell: &mut Cell) -> Result<bool> {
        let found = self.configure(cell, Vec::new()).await?;
        let running = found.is_some();
        let limited = match found {
            Some(found) => self.confirm_limits(cell, found).await,
            None => Ok(cell.container.limited),
        };
        cell.container.limited = limited == Ok(true);
        self.settle(cell)?;
        limited.map(|_| running)
    }

    pub(super) fn settle(&self, cell: &Cell) -> Result<()> {
        Record::new(cell.spec.clone(), Some(cell.container.clone())).save(&cell.folder)
    }

    fn warn_of_defaults(&self, options: &Options, old: &Spec, new: &Spec) {
        let named =
            options.over(old.clone()).map(|asked| table::differences(old, &asked)).unwrap_or_default();
        for table::Difference { flag, .. } in table::differences(old, new) {
            if named.iter().all(|difference| difference.flag != flag) {
                self.notices.warn(format!("{flag} was left out, so its default caused a rebuild; `napbox update` changes only what it names"));
            }
        }
    }

    pub(super) fn announce(&self, (cell, outcome, reasons): Change) -> Created {
        self.log_event(&cell.name, outcome.as_str(), &reasons);
        Created {
            sandbox: Sandbox::new(self, &cell.name.clone(), cell.spec.clone(), Some(cell)),
            outcome,
            reasons,
        }
    }
}
