//! The cache of pip and npm installs: a folder for each set of packages.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{
    EngineImages,
    builder::{Builder, Job},
    indexes,
};
use crate::{
    backend::{
        Provisions,
        engine::{
            Level,
            state::{PACKAGES, age_of, mark_used, write_public},
        },
    },
    error::{Doing, Result},
    files::remove_tree,
    ids::{digest, random_id},
    link::Command,
    spec::{Image, Manager, Package, WORKSPACE},
};

/// The prefix of an install that a newer one has replaced.
pub(super) const SUPERSEDED: &str = "superseded-";
/// In an install: the fingerprint of the index settings that it was made with. Its time is the
/// install's.
const SOURCE: &str = "source";
/// How long an install stands for packages that name no exact version.
const FRESH_FOR: Duration = Duration::from_secs(24 * 3600);

/// How well a cached install serves.
#[derive(PartialEq, Eq)]
enum Cached {
    Fresh,
    /// Newer versions may exist. It is still better than none.
    Old,
    Unusable,
}

fn judge(folder: &Path, fingerprint: &str, packages: &[Package]) -> Cached {
    let Ok(source) = fs::read_to_string(folder.join(SOURCE)) else {
        return if folder.is_dir() {
            Cached::Old
        } else {
            Cached::Unusable
        };
    };
    if source != fingerprint {
        return Cached::Unusable;
    }
    let is_recent = age_of(&folder.join(SOURCE)).is_none_or(|age| age < FRESH_FOR);
    if is_recent || packages.iter().all(Package::is_pinned) {
        Cached::Fresh
    } else {
        Cached::Old
    }
}

fn install_command(manager: Manager, specifiers: &[&str]) -> Command {
    let line = match manager {
        Manager::Pip => {
            "python3 -m pip install --no-input --no-cache-dir --progress-bar off --target python --"
        }
        _ => "npm install --prefix . --no-audit --no-fund --",
    };
    Command::new(line.split(' ').chain(specifiers.iter().copied()))
        .env("PYTHONPATH", "")
        // Without this npm 12 runs no install script, and leaves native modules broken.
        .env("npm_config_dangerously_allow_all_scripts", "true")
        .cwd(WORKSPACE)
}

impl EngineImages {
    /// The folder that holds these packages. It enters the cache in one step, and only when it is
    /// whole.
    pub(super) async fn install(
        &self,
        manager: Manager,
        packages: &[Package],
        image: &Image,
        level: &Level,
    ) -> Result<PathBuf> {
        let specifiers: Vec<&str> = packages.iter().map(Package::specifier).collect();
        let origin = [&*image.id, &level.key()];
        let key = format!(
            "{manager}-{}",
            digest(origin.into_iter().chain(specifiers.iter().copied()))
        );
        let _lock = self.backend.state.lock(PACKAGES, &key).await?;
        let folder = self.backend.state.prepare(PACKAGES, &key)?;
        let cached = judge(&folder, &indexes::fingerprint(manager), packages);
        if cached != Cached::Fresh {
            let job = Job {
                title: format!("installing {} with {manager}", specifiers.join(", ")),
                manager,
                level,
                provisions: Provisions::new(image.without_modules(), Vec::new()),
            };
            match Box::pin(self.install_afresh(job, &specifiers, &folder)).await {
                Err(error) if cached == Cached::Old => {
                    self.backend.notices.warn(format!(
                        "using an earlier install of {}: {error}",
                        specifiers.join(", ")
                    ));
                }
                installed => installed?,
            }
        }
        mark_used(&folder)?;
        Ok(folder)
    }

    async fn install_afresh(&self, job: Job<'_>, specifiers: &[&str], folder: &Path) -> Result<()> {
        let manager = job.manager;
        let builder = Builder::start(&self.backend, job).await?;
        let installed = async {
            builder.run(install_command(manager, specifiers)).await?;
            // Nothing that the install started may go on writing.
            builder.lease.kill().await?;
            self.cache(&builder.container.folder.workspace(), manager, folder)
        };
        let installed = installed.await;
        self.backend
            .notices
            .note_leftover(builder.lease.release().await);
        installed
    }

    fn cache(&self, new: &Path, manager: Manager, folder: &Path) -> Result<()> {
        remove_tree(&new.join(SOURCE))?;
        write_public(&new.join(SOURCE), indexes::fingerprint(manager), 0o644)?;
        if !folder.exists() {
            return fs::rename(new, folder).doing("cache", folder);
        }
        renameat_with(CWD, new, CWD, folder, RenameFlags::EXCHANGE).doing("cache", folder)?;
        let superseded = self
            .backend
            .state
            .path(PACKAGES, &format!("{SUPERSEDED}{}", random_id()));
        fs::rename(new, superseded).doing("cache", folder)
    }
}
