//! The runtimes as sandboxes get them: with the packages that `setup` has baked in.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::PathBuf,
};

use super::EngineImages;
use crate::{
    backend::engine::state::save_json,
    error::{Doing, Error, Result},
    spec::{Image, Package, Recipe, Runtime, Source},
};

pub(crate) type Baked = BTreeMap<Runtime, BTreeSet<Package>>;

impl EngineImages {
    fn baked_file(&self) -> PathBuf {
        self.backend.state.root().join("baked.json")
    }

    pub fn baked(&self) -> Result<Baked> {
        let path = self.baked_file();
        let json = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Baked::new()),
            json => json.doing("read", &path)?,
        };
        serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|error| {
            Error::invalid(format!("{} is damaged: {error}", path.display()))
                .fix("mend it, or delete it to bake nothing in")
        })
    }

    pub fn save_baked(&self, baked: &Baked) -> Result<()> {
        save_json(&self.baked_file(), baked)
    }

    /// Returns whether that changed anything.
    pub async fn bake(&self, runtime: Runtime, packages: &[Package]) -> Result<bool> {
        let _lock = self.backend.state.lock("baked", "all").await?;
        let mut baked = self.baked()?;
        let list = baked.entry(runtime).or_default();
        let before = list.clone();
        for package in packages {
            let package = package.resolve(&Source::Runtime(runtime))?;
            list.retain(|old| !old.is_same_as(&package));
            list.insert(package);
        }
        let has_changed = *list != before;
        self.with_packages(
            self.runtime(runtime).await?,
            list,
            &self.backend.usual_level(),
        )
        .await?;
        self.save_baked(&baked)?;
        Ok(has_changed)
    }

    pub(super) async fn with_baked(&self, runtime: Runtime) -> Result<Image> {
        let packages = self.baked()?.remove(&runtime).unwrap_or_default();
        let plain = self.runtime(runtime).await?;
        let image = self
            .with_packages(plain, &packages, &self.backend.usual_level())
            .await?;
        Ok(Image {
            base: image.id.clone(),
            ..image
        })
    }

    /// Gets a runtime's image if it is missing.
    pub async fn provide(&self, runtime: Runtime) -> Result<()> {
        self.with_baked(runtime).await?;
        self.backend
            .engine
            .tag(
                runtime.reference(),
                &Recipe::of(runtime).versioned_reference(),
            )
            .await
    }

    /// The same, with the latest updates. Returns whether the image has changed.
    pub async fn update(&self, runtime: Runtime) -> Result<bool> {
        let before = self.backend.find_image(runtime.reference()).await?;
        self.runtime(runtime).await?;
        // With no network, the image that is here is still of use.
        if let Err(error) = Box::pin(self.upgrade(runtime)).await {
            self.backend
                .notices
                .warn(format!("{runtime} may lack updates: {error}"));
        }
        self.provide(runtime).await?;
        let after = self.runtime(runtime).await?;
        Ok(before.is_none_or(|before| before.id != after.id))
    }
}
