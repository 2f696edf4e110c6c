//! Building the runtimes' images from their recipes.

use std::time::Duration;

use futures_util::future::BoxFuture;
use napbox_protocol::control::wall_clock;

use super::{EngineImages, builder::Layer};
use crate::{
    backend::engine::{Level, api::is_unreachable},
    error::{Error, ErrorKind, Result},
    spec::{Image, Isolation, Manager, Package, Recipe, Runtime},
};

/// What `setup` bootstraps where no registry answers. Runtimes are built on it for as long as none
/// does.
pub(crate) const BASE: &str = "napbox/base:trixie";
/// The variable in which a runtime's image says when it was built, in seconds since the Unix epoch.
const BUILT: &str = "NAPBOX_BUILT";
/// At this age `pull` builds a runtime anew, for the updates that do not come through apt.
const REBUILD_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// Which images may be built on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    Any,
    Recent,
}

fn is_recent(image: &Image) -> bool {
    let Some(seconds) = image
        .env
        .get(BUILT)
        .and_then(|seconds| seconds.parse().ok())
    else {
        return false;
    };
    wall_clock().saturating_sub(Duration::from_secs(seconds)) < REBUILD_AFTER
}

/// The official image that the other runtimes start from.
pub(crate) fn official_base() -> &'static str {
    Recipe::of(Runtime::Bash)
        .words("official")
        .next()
        .unwrap_or(BASE)
}

/// Gives the error of pulling an official base its way out.
pub(crate) fn without_base(error: Error) -> Error {
    if is_unreachable(&error) {
        error.fix("with no registry, `napbox setup` makes a base from your Debian mirror")
    } else {
        error.fix(
            "mend that and try again, or set NAPBOX_DEBIAN_MIRROR for `napbox setup` to \
             make a base from",
        )
    }
}

impl EngineImages {
    pub async fn has_runtime(&self, runtime: Runtime) -> Result<bool> {
        Ok(self
            .backend
            .find_image(runtime.reference())
            .await?
            .is_some())
    }

    pub async fn has_toolkit(&self) -> Result<bool> {
        Ok(self
            .backend
            .find_image(&Recipe::TOOLKIT.reference())
            .await?
            .is_some())
    }

    /// Without what is baked into it.
    pub(super) fn runtime(&self, runtime: Runtime) -> BoxFuture<'_, Result<Image>> {
        self.image_of(Recipe::of(runtime), Age::Any)
    }

    /// The image in which microVMs run.
    pub fn toolkit(&self) -> BoxFuture<'_, Result<Image>> {
        self.image_of(Recipe::TOOLKIT, Age::Any)
    }

    pub(super) async fn equip_for(&self, level: &Level) -> Result<()> {
        if level.isolation == Isolation::Microvm {
            self.toolkit().await?;
        }
        Ok(())
    }

    /// Gives a runtime's image the latest updates.
    pub(super) async fn upgrade(&self, runtime: Runtime) -> Result<()> {
        let image = self.image_of(Recipe::of(runtime), Age::Recent).await?;
        let _lock = self.backend.lock_image(runtime.reference()).await?;
        let layer = Layer {
            title: format!("updating the {runtime} image"),
            script: include_str!("../../images/upgrade.sh"),
            level: Level::CONTAINER,
            arguments: Vec::new(),
            installs: Vec::new(),
            env: Vec::new(),
            modules: Some(Vec::new()),
        };
        self.add_layer(image, layer, runtime.reference()).await
    }

    /// Boxed, as one recipe may be built on another.
    fn image_of(&self, recipe: Recipe, age: Age) -> BoxFuture<'_, Result<Image>> {
        Box::pin(async move {
            let reference = recipe.reference();
            let image = self
                .backend
                .image_or(&reference, Box::pin(self.follow(&recipe, age)))
                .await?;
            if age == Age::Any || is_recent(&image) {
                return Ok(image);
            }
            let _lock = self.backend.lock_image(&reference).await?;
            if !is_recent(&self.backend.pulled(&reference).await?) {
                self.follow(&recipe, age).await?;
            }
            self.backend.pulled(&reference).await
        })
    }

    async fn follow(&self, recipe: &Recipe, age: Age) -> Result<()> {
        let parent = self.parent_of(recipe, age).await?;
        let npm: Vec<Package> = recipe.words("npm").map(str::parse).collect::<Result<_>>()?;
        let mut installs = Vec::new();
        if !npm.is_empty() {
            let node = self.runtime(Runtime::Node).await?;
            installs.push(
                self.install(Manager::Npm, &npm, &node, &Level::CONTAINER)
                    .await?,
            );
        }
        let mut modules = Vec::new();
        if recipe.script.contains("keep_packages") {
            modules.extend(npm.iter().map(|package| package.name().to_owned()));
        }
        let mut env: Vec<String> = recipe.words("env").map(String::from).collect();
        env.push(format!("{BUILT}={}", wall_clock().as_secs()));
        let layer = Layer {
            title: format!("building the {} image", recipe.name),
            script: recipe.script,
            level: Level::CONTAINER,
            arguments: Vec::new(),
            installs,
            env,
            modules: Some(modules),
        };
        let reference = recipe.reference();
        self.add_layer(parent, layer, &reference).await?;
        self.backend
            .engine
            .tag(&reference, &recipe.versioned_reference())
            .await
    }

    /// The official image where a registry has it, else the parent runtime or the bootstrapped
    /// base.
    async fn parent_of(&self, recipe: &Recipe, age: Age) -> Result<Image> {
        if let Some(official) = recipe.words("official").next() {
            if age == Age::Recent {
                // If this fails, the copy that is here or the error below is all that can be had.
                let _ = self.backend.fetch(official).await;
            }
            let error = match self.backend.pulled(official).await {
                Err(error) if error.kind == ErrorKind::ImageUnavailable => error,
                pulled => return pulled,
            };
            if self.backend.find_image(BASE).await?.is_none() {
                return Err(without_base(error));
            }
            if !is_unreachable(&error) {
                self.backend
                    .notices
                    .warn(format!("building on {BASE} instead: {}", error.message));
            }
        }
        match recipe.parent() {
            Some(parent) => self.image_of(Recipe::of(parent), age).await,
            None => self.backend.pulled(BASE).await,
        }
    }
}
