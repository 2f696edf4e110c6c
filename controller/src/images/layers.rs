//! Images with packages baked in, cached by their set of packages.

use std::{collections::BTreeSet, fs::File, path::PathBuf, time::SystemTime};

use super::{EngineImages, builder::Layer, custom_reference};
use crate::{
    backend::engine::{Level, state::PACKAGES},
    error::{Doing, Result},
    ids::digest,
    spec::{Image, Manager, Package, Runtime},
};

/// A file of this prefix in the cache stands for an image, and tells when it was last used.
pub(super) const IMAGE_STAMP: &str = "image-";
/// An image has this variable if it reads what npm installs and has no npm, as with Bun and Deno.
const BORROWS_NPM: &str = "NAPBOX_BORROWS_NPM";

fn of_manager(packages: &BTreeSet<Package>, manager: Manager) -> impl Iterator<Item = &Package> {
    packages
        .iter()
        .filter(move |package| package.manager() == Some(manager))
}

impl EngineImages {
    /// The cached folders of the pip and npm packages among these.
    pub(super) async fn installs_of(
        &self,
        packages: &BTreeSet<Package>,
        image: &Image,
        level: &Level,
    ) -> Result<Vec<PathBuf>> {
        let mut installs = Vec::new();
        for manager in [Manager::Pip, Manager::Npm] {
            let wanted: Vec<Package> = of_manager(packages, manager).cloned().collect();
            if wanted.is_empty() {
                continue;
            }
            self.equip_for(level).await?;
            let installer = match manager {
                Manager::Npm if image.env.contains_key(BORROWS_NPM) => {
                    &self.runtime(Runtime::Node).await?
                }
                _ => image,
            };
            installs.push(self.install(manager, &wanted, installer, level).await?);
        }
        Ok(installs)
    }

    /// The result still counts as the same image.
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
        let origin = [self.backend.state.scope(), &image.id, &level.key()];
        let key = digest(origin.into_iter().chain(names.iter().map(String::as_str)));
        self.note_use(&key)?;
        let reference = custom_reference(&key);
        let build = async {
            self.equip_for(level).await?;
            let modules = of_manager(packages, Manager::Npm).map(|package| package.name().into());
            let layer = Layer {
                title: format!("installing {}", names.join(", ")),
                script: r#"[ $# = 0 ] || install_system "$@"; keep_packages"#,
                modules: image.has_alias.then(|| modules.collect()),
                arguments: of_manager(packages, Manager::System)
                    .map(Package::specifier)
                    .collect(),
                installs: self.installs_of(packages, &image, level).await?,
                env: Vec::new(),
                level: level.clone(),
            };
            self.add_layer(image.clone(), layer, &reference).await
        };
        let built = self.backend.image_or(&reference, Box::pin(build)).await?;
        Ok(Image {
            base: image.base,
            ..built
        })
    }

    /// A sweep removes the image of this key some time after the last such note, unless a container
    /// uses it.
    pub(super) fn note_use(&self, key: &str) -> Result<()> {
        let stamp = self
            .backend
            .state
            .prepare(PACKAGES, &format!("{IMAGE_STAMP}{key}"))?;
        File::create(&stamp)
            .and_then(|file| file.set_modified(SystemTime::now()))
            .doing("write", &stamp)
    }
}
