//! The package cache: pip and npm installs as folders, system packages as images, each by its set of packages.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{
    Fleet,
    builder::Layer,
    cell::Provisions,
    digest,
    home::{PACKAGES, write_public},
    images::Image,
    indexes,
    isolation::Level,
    random_id,
};
use crate::{
    error::{Doing, Result},
    files::remove_tree,
    link::Command,
    spec::{Manager, Package, Runtime, Spec, WORKSPACE},
};

/// A file of this prefix in the cache stands for an image, and tells when it was last used.
const IMAGE_STAMP: &str = "image-";
/// The prefix of an install that a newer one has replaced.
pub(super) const SUPERSEDED: &str = "superseded-";
/// In an install: the fingerprint of the index settings that it was made with. Its time is the install's.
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
        return if folder.is_dir() { Cached::Old } else { Cached::Unusable };
    };
    let age =
        folder.join(SOURCE).metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
    if source != fingerprint {
        Cached::Unusable
    } else if packages.iter().all(Package::is_pinned) || age.is_none_or(|age| age < FRESH_FOR) {
        Cached::Fresh
    } else {
        Cached::Old
    }
}

pub(super) fn custom_reference(key: &str) -> String {
    format!("napbox/custom:{key}")
}

fn specifiers(packages: &BTreeSet<Package>, manager: Manager) -> Vec<&str> {
    packages.iter().filter(|package| package.manager() == Some(manager)).map(Package::specifier).collect()
}

impl Fleet {
    /// All that a new container of `spec` needs: its image with the system packages, and the other installs.
    pub(super) async fn provisions(&self, spec: &Spec, image: Image) -> Result<Provisions> {
        // A record's image may have been removed since, and may hold system packages that are no longer wanted.
        let image = match self.engine().image(&image.base).await? {
            Some(_) if image.id == image.base => image,
            Some(base) => base.into(),
            None => self.base_image(&spec.source).await?,
        };
        let system = spec
            .packages
            .iter()
            .filter(|package| package.manager() == Some(Manager::System))
            .cloned()
            .collect();
        let image = self.with_packages(image, &system, &spec.into()).await?;
        let installs = self.installs(spec, &image).await?;
        Ok(Provisions::new(image, installs))
    }

    /// The cached folders of the spec's pip and npm packages.
    pub(super) async fn installs(&self, spec: &Spec, image: &Image) -> Result<Vec<PathBuf>> {
        self.installs_of(&spec.packages, image, &spec.into()).await
    }

    async fn installs_of(
        &self,
        packages: &BTreeSet<Package>,
        image: &Image,
        level: &Level,
    ) -> Result<Vec<PathBuf>> {
        let mut installs = Vec::new();
        for manager in [Manager::Pip, Manager::Npm] {
            let wanted: Vec<Package> =
                packages.iter().filter(|it| it.manager() == Some(manager)).cloned().collect();
            // Bun and Deno read what npm installs, and have none of their own.
            if !wanted.is_empty() && manager == Manager::Npm && image.env.contains_key("NAPBOX_BORROWS_NPM") {
                installs.push(
                    self.install(manager, &wanted, &self.runtime_image(Runtime::Node).await?, level).await?,
                );
            } else if !wanted.is_empty() {
                installs.push(self.install(manager, &wanted, image, level).await?);
            }
        }
        Ok(installs)
    }

    /// The folder that holds these packages. It enters the cache in one step, and only when it is whole.
    pub(super) async fn install(
        &self,
        manager: Manager,
        packages: &[Package],
        image: &Image,
        level: &Level,
    ) -> Result<PathBuf> {
        let specifiers: Vec<&str> = packages.iter().map(Package::specifier).collect();
        let key = format!(
            "{manager}-{}",
            digest([&*image.id, &level.key()].into_iter().chain(specifiers.iter().copied()))
        );
        let _lock = self.home().lock(PACKAGES, &key).await?;
        let folder = self.home().prepare(PACKAGES, &key)?;
        let cached = judge(&folder, &indexes::fingerprint(manager), packages);
        if cached != Cached::Fresh {
            match Box::pin(self.install_afresh(manager, &specifiers, image, level, &folder)).await {
                Err(error) if cached == Cached::Old => {
                    self.notices
                        .warn(format!("using an earlier install of {}: {error}", specifiers.join(", ")));
                }
                installed => installed?,
            }
        }
        fs::File::open(&folder)
            .and_then(|folder| folder.set_modified(SystemTime::now()))
            .doing("use", &folder)?;
        Ok(folder)
    }

    async fn install_afresh(
        &self,
        manager: Manager,
        packages: &[&str],
        image: &Image,
        level: &Level,
        folder: &Path,
    ) -> Result<()> {
        let title = format!("installing {} with {manager}", packages.join(", "));
        let bare = Image { modules: Vec::new(), ..image.clone() };
        let workshop = self.workshop((manager, level), bare, Vec::new(), title).await?;
        let line = match manager {
            Manager::Pip => {
                "python3 -m pip install --no-input --no-cache-dir --progress-bar off --target python"
            }
            _ => "npm install --prefix . --no-audit --no-fund",
        };
        let command = Command::new(line.split(' ').chain(["--"]).chain(packages.iter().copied()))
            .env("PYTHONPATH", "")
            // Without this npm 12 runs no install script, and leaves native modules broken.
            .env("npm_config_dangerously_allow_all_scripts", "true")
            .cwd(WORKSPACE);
        let install = async {
            workshop.run(command).await?;
            // Nothing that the install started may go on writing.
            self.engine().remove(workshop.lease.container()).await?;
            let new = workshop.cell.folder.join("workspace");
            remove_tree(&new.join(SOURCE))?;
            write_public(&new.join(SOURCE), indexes::fingerprint(manager), 0o644)?;
            if !folder.exists() {
                return fs::rename(&new, folder).doing("cache", folder);
            }
            renameat_with(CWD, &new, CWD, folder, RenameFlags::EXCHANGE).doing("cache", folder)?;
            let old = self.home().path(PACKAGES, &format!("{SUPERSEDED}{}", random_id()));
            fs::rename(&new, old).doing("cache", folder)
        };
        let installed = install.await;
        self.note_leftover(workshop.lease.release().await);
        installed
    }

    /// `image` with these packages baked in. The result still counts as the same image.
    pub(super) async fn with_packages(
        &self,
        image: Image,
        packages: &BTreeSet<Package>,
        level: &Level,
    ) -> Result<Image> {
        if packages.is_empty() {
            return Ok(image);
        }
        let names: Vec<String> = packages.iter().map(Package::to_string).collect();
        // Each state folder has its own, since one's sweep must not remove another's.
        let key = digest(
            [self.home().scope(), &image.id, &level.key()]
                .into_iter()
                .chain(names.iter().map(String::as_str)),
        );
        let (reference, stamp) =
            (custom_reference(&key), self.home().prepare(PACKAGES, &format!("{IMAGE_STAMP}{key}"))?);
        fs::File::create(&stamp)
            .and_then(|stamp| stamp.set_modified(SystemTime::now()))
            .doing("write", &stamp)?;
        let build = async {
            let npm = packages.iter().filter(|package| package.manager() == Some(Manager::Npm));
            let layer = Layer {
                title: format!("installing {}", names.join(", ")),
                script: r#"[ $# = 0 ] || install_system "$@"; keep_packages"#,
                arguments: specifiers(packages, Manager::System),
                installs: self.installs_of(packages, &image, level).await?,
                env: Vec::new(),
                level: level.clone(),
                modules: image.has_alias.then(|| npm.map(|package| package.name().into()).collect()),
            };
            self.build(image.clone(), layer, &reference).await
        };
        Ok(Image { base: image.base.clone(), ..self.image_or(&reference, Box::pin(build)).await? })
    }

    /// Makes an image of a container's files, which a sweep removes once nothing uses it. Returns its id.
    pub(super) async fn keep_root(&self, container: &str) -> Result<String> {
        let key = random_id();
        write_public(&self.home().prepare(PACKAGES, &format!("{IMAGE_STAMP}{key}"))?, "", 0o644)?;
        let reference = custom_reference(&key);
        self.commit(container, &reference, Vec::new()).await?;
        Ok(self.pulled(&reference).await?.id)
    }

    /// Removes the image that a cache entry stands for, if any. Returns whether the entry can go.
    pub(super) async fn drop_custom_image(&self, entry: &str) -> bool {
        let Some(key) = entry.strip_prefix(IMAGE_STAMP) else { return true };
        self.engine().remove_image(&custom_reference(key)).await.is_ok()
    }
}
