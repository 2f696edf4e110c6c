//! The folders that a checkpoint holds beside its image.

use std::path::{Path, PathBuf};

use napbox_files::{At, Copier, Placer, paths};
use napbox_protocol::settings::Ids;

use crate::{
    backend::engine::state::write_public,
    error::{Doing, Result},
    files::open_folder,
    streams::blocking,
};

pub(super) const PARTS: [&str; 5] = ["workspace", "home", "tmp", "var-tmp", PACKAGES];
pub(super) const PACKAGES: &str = "packages";
/// A checkpoint has this file if a reader has to change modes in it for a moment, and so cannot
/// share it.
pub(super) const HAS_SHUT_FILES: &str = "has-shut-files";

pub(super) struct Part {
    pub name: &'static str,
    /// Where it is copied from, if that exists.
    pub source: PathBuf,
}

pub(super) async fn copy_parts(parts: Vec<Part>, folder: &Path, owner: Option<Ids>) -> Result<()> {
    let folder = folder.to_owned();
    blocking(move || {
        parts
            .iter()
            .try_for_each(|part| copy_part(part, &folder, owner))
    })
    .await
}

fn copy_part(Part { name, source }: &Part, folder: &Path, owner: Option<Ids>) -> Result<()> {
    if !source.exists() {
        return Ok(());
    }
    // Packages never change, so their copies are links.
    let copier = Copier {
        placer: Placer {
            owner,
            ..Placer::default()
        },
        shares_files: *name == PACKAGES,
    };
    let from = At {
        folder: &open_folder(paths::parent(source))?,
        name: paths::name(source),
    };
    let to = At {
        folder: &open_folder(folder)?,
        name: name.as_ref(),
    };
    if copier.copy(from, to).doing("copy", source)?.has_shut_files {
        write_public(&folder.join(HAS_SHUT_FILES), "", 0o644)?;
    }
    Ok(())
}
