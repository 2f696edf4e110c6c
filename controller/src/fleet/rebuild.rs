//! Giving a named sandbox a new container.

use std::path::PathBuf;

use napbox_protocol::messages::{Request, Status, When};

use super::{
    Fleet,
    cell::{Cell, Provisions, Role},
    home::{Home, Lock, SANDBOXES, TENANTS, names_in},
    images::Image,
    listing::what_runs,
    record::{Record, Stored},
};
use crate::{
    error::{Error, ErrorKind, Result},
    spec::Spec,
};

/// What a new container is made from.
pub(super) enum Origin {
    /// An image, to which the spec's packages are yet to be added.
    Image(Image),
    /// All that it needs.
    Checkpoint(Provisions),
}

impl Fleet {
    /// Gives the sandbox a new container. The old one is touched only once the new one exists, and is
    /// removed only once the new one runs.
    pub(super) async fn rebuild(
        &self,
        name: &str,
        old: Option<&Record>,
        spec: Spec,
        origin: Origin,
        force: bool,
        reasons: &[String],
    ) -> Result<Cell> {
        let (folder, old_cell) = (self.home().sandbox(name)?, old.and_then(|record| self.cell(name, record)));
        if let (Some(old), false) = (&old_cell, force)
            && let Some(status) =
                self.link(old).status_after(&Request::Status).await?.filter(|status| status.busy)
        {
            return Err(busy(name, &status, reasons));
        }
        self.check_paths(&spec)?;
        let owner = self.admit(&spec).await?;
        if old.is_none() {
            self.check_free_disk()?;
        }
        self.home().trim_ballast();
        let provisions = match origin {
            Origin::Checkpoint(provisions) => provisions,
            Origin::Image(image) => self.provisions(&spec, image).await?,
        };
        let _quota = if old_cell.is_none() { self.reserve_place().await? } else { None };
        let attempt = async {
            let mut cell =
                self.assemble(Role::Named, (name, folder.clone()), spec, owner, provisions).await?;
            let start = async {
                if let Some(old) = &old_cell {
                    self.halt_for_rebuild(old, force, reasons).await?;
                }
                self.settle(&cell)?;
                let was_expected = cell.container.limited;
                self.boot(&mut cell).await?;
                if cell.container.limited == was_expected { Ok(()) } else { self.settle(&cell) }
            };
            match start.await {
                Ok(()) => Ok(cell),
                Err(error) => {
                    // The record goes back first, so that it never names a container that is gone.
                    let undo = async {
                        old.map_or(Ok(()), |record| record.save(&folder))?;
                        self.dismantle(&cell).await
                    };
                    self.note_leftover(undo.await);
                    Err(error)
                }
            }
        };
        let result = attempt.await;
        let leftovers = match (&result, &old_cell) {
            (Ok(_), Some(old)) => self.dismantle(old).await,
            (Err(_), _) if old.is_none() => self.home().discard(&folder).await,
            _ => Ok(()),
        };
        self.note_leftover(leftovers);
        result
    }

    pub(super) async fn halt_for_rebuild(&self, old: &Cell, force: bool, reasons: &[String]) -> Result<()> {
        let refusal = self.halt(old, if force { When::Now } else { When::NotBusy }).await?;
        refusal.map_or(Ok(()), |status| Err(busy(&old.name, &status, reasons)))
    }

    /// Under `max_sandboxes`, new containers are counted over all tenants, and made one at a time.
    async fn reserve_place(&self) -> Result<Option<Lock>> {
        let Some(most) = self.settings().max_sandboxes else { return Ok(None) };
        let host = Home::open(self.home().outermost())?;
        let lock = host.lock("quota", SANDBOXES).await?;
        self.retire_expired(usize::MAX).await;
        let tenants = host.names(TENANTS).into_iter().map(|name| host.path(TENANTS, &name));
        let areas = tenants.chain([host.root().into()]).map(|root| root.join(SANDBOXES));
        let folders = areas.flat_map(|area| names_in(&area).into_iter().map(move |name| area.join(name)));
        let has_container = |folder: &PathBuf| matches!(Record::load(folder), Ok(Stored::Whole(it)) if it.container.is_some());
        if folders.filter(has_container).count() >= most {
            return Err(Error::new(
                ErrorKind::HostFull,
                format!("there are {most} sandboxes already, which is max_sandboxes"),
            )
            .fix("remove one with `napbox rm`, or raise the setting"));
        }
        Ok(Some(lock))
    }
}

fn busy(name: &str, status: &Status, reasons: &[String]) -> Error {
    let (running, reasons) = (what_runs(status).join(", "), reasons.join(", "));
    Error::new(
        ErrorKind::Busy,
        format!("{name} needs a new container ({reasons}) but is busy running: {running:?}"),
    )
    .fix("wait for that to end, or add --force to stop it")
}
