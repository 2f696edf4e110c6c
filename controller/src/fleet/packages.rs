//! The package cache: pip and npm installs as folders, system packages as images, each by its set of packages.

use std::{collections::BTreeSet, fs, path::PathBuf, time::SystemTime};

use super::{Fleet, builder::Layer, digest, home::PACKAGES, images::Image, isolation::Level};
use crate::{
    error::{Doing, Result},
    sandbox::Command,
    spec::{Manager, Package, Runtime, Spec, WORKSPACE},
};

/// A file of this prefix in the cache stands for an image, and tells when it was last used.
const IMAGE_STAMP: &str = "image-";

pub(super) fn custom_reference(key: &str) -> String {
    format!("napbox/custom:{key}")
}

fn specifiers(packages: &BTreeSet<Package>, manager: Manager) -> Vec<&str> {
    packages.iter().filter(|package| package.manager() == Some(manager)).map(Package::specifier).collect()
}

impl Fleet {
    /// All that a new container of `spec` needs: its image with the system packages, and the other installs.
    pub(super) async fn provisions(&self, spec: &Spec, image: Image) -> Result<(Image, Vec<PathBuf>)> {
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
        Ok((image, installs))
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
            let wanted = specifiers(packages, manager);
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
        packages: &[&str],
        image: &Image,
        level: &Level,
    ) -> Result<PathBuf> {
        let key = format!(
            "{manager}-{}",
            digest([&*image.id, &level.key()].into_iter().chain(packages.iter().copied()))
        );
        let (_lock, folder) = (self.home().lock(PACKAGES, &key).await?, self.home().prepare(PACKAGES, &key)?);
        if fs::File::open(&folder).and_then(|folder| folder.set_modified(SystemTime::now())).is_ok() {
            return Ok(folder);
        }
        let title = format!("installing {} with {manager}", packages.join(", "));
        let workshop = Box::pin(self.workshop(
            (manager, level),
            Image { modules: Vec::new(), ..image.clone() },
            Vec::new(),
            title,
        ))
        .await?;
        let with_packages =
            |line: &str| Command::new(line.split(' ').chain(["--"]).chain(packages.iter().copied()));
        let installed = async {
            if manager == Manager::Pip {
                let line =
                    "python3 -m pip install --no-input --no-cache-dir --progress-bar off --target python";
                workshop.fetch(with_packages(line).env("PYTHONPATH", "")).await?;
            } else {
                // Packages' own scripts run apart, where no login to the registry is.
                workshop
                    .fetch(with_packages("npm install --prefix . --ignore-scripts --no-audit --no-fund"))
                    .await?;
                workshop.run(Command::new(["npm", "rebuild", "--prefix", WORKSPACE])).await?;
            }
            // Nothing that the install started may go on writing.
            self.engine().remove(workshop.lease.container()).await?;
            fs::rename(workshop.cell.folder.join("workspace"), &folder).doing("cache", &folder)
        };
        let installed = installed.await;
        installed.and(workshop.lease.release().await).map(|()| folder)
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

    /// Removes the image that a cache entry stands for, if any. Returns whether the entry can go.
    pub(super) async fn drop_custom_image(&self, entry: &str) -> bool {
        let Some(key) = entry.strip_prefix(IMAGE_STAMP) else { return true };
        self.engine().remove_image(&custom_reference(key)).await.is_ok()
    }
}
