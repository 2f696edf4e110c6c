//! The runtimes' recipes, and building their images.
//!
//! A runtime's image is tagged with the digest of its definition, so it is built again only when that changes, or
//! when `pull` finds it out of date.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    sync::OnceLock,
    time::Duration,
};

use futures_util::future::BoxFuture;
use napbox_protocol::control::wall_clock;

use super::{
    Fleet,
    builder::Layer,
    digest,
    home::save_json,
    images::{INSTALL_SYSTEM, Image},
    isolation::Level,
};
use crate::{
    engine::is_unreachable,
    error::{Doing, Error, ErrorKind, Result},
    spec::{Manager, Package, Runtime, Source},
};

/// What `setup` bootstraps where no registry answers. Runtimes are built on it for as long as none does.
pub(crate) const BASE: &str = "napbox/base:trixie";
pub(super) const BAKED_FILE: &str = "baked.json";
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
    let built = image.env.get(BUILT).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    built.is_some_and(|built| wall_clock().saturating_sub(built) < REBUILD_AFTER)
}

/// The packages that `setup` has baked into each runtime.
pub(crate) type Baked = BTreeMap<Runtime, BTreeSet<Package>>;

/// `images/NAME/recipe` and `install.sh`.
struct Recipe(&'static str, &'static str);

macro_rules! recipe {
    ($name:literal) => {
        Recipe(
            include_str!(concat!("../../images/", $name, "/recipe")),
            include_str!(concat!("../../images/", $name, "/install.sh")),
        )
    };
}

const TOOLKIT: Recipe = recipe!("microvm");

impl Recipe {
    fn of(runtime: Runtime) -> Self {
        match runtime {
            Runtime::Python => recipe!("python"),
            Runtime::Node => recipe!("node"),
            Runtime::Bun => recipe!("bun"),
            Runtime::Deno => recipe!("deno"),
            Runtime::Bash => recipe!("bash"),
            Runtime::NodePython => recipe!("node-python"),
            Runtime::Media => recipe!("media"),
            Runtime::Browser => recipe!("browser"),
        }
    }

    fn words(&self, key: &str) -> impl Iterator<Item = &'static str> {
        self.0
            .lines()
            .filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='))
            .flat_map(str::split_whitespace)
    }

    fn parent(&self) -> Option<Runtime> {
        self.words("parent").next()?.parse().ok()
    }

    fn digest(&self) -> String {
        digest([
            &*self.parent().map(|parent| Self::of(parent).digest()).unwrap_or_default(),
            INSTALL_SYSTEM,
            self.0,
            self.1,
        ])
    }
}

pub(super) fn reference(runtime: Runtime) -> &'static str {
    static ALL: [OnceLock<String>; Runtime::ALL.len()] = [const { OnceLock::new() }; _];
    ALL[runtime as usize].get_or_init(|| format!("napbox/{runtime}:{}", Recipe::of(runtime).digest()))
}

impl Fleet {
    /// Gets a runtime's image ahead of its first use, with the latest updates. Returns whether it has changed.
    pub async fn pull(&self, runtime: Runtime) -> Result<bool> {
        let before = self.engine().image(reference(runtime)).await?.map(|image| image.id);
        if before.is_none() {
            self.runtime_image(runtime).await?;
        }
        // With no network, the image that is here is still of use.
        if let Err(error) = Box::pin(self.update_runtime(runtime)).await {
            self.notices.warn(format!("{runtime} may lack updates: {error}"));
        }
        self.provide(runtime).await?;
        let has_changed = before != Some(self.runtime_image(runtime).await?.id);
        if has_changed {
            self.remove_spares().await?;
        }
        Ok(has_changed)
    }

    /// Gets a runtime's image, with what is baked into it, if it is missing.
    pub(crate) async fn provide(&self, runtime: Runtime) -> Result<()> {
        self.base_image(&Source::Runtime(runtime)).await?;
        self.engine()
            .tag(reference(runtime), &format!("napbox/{runtime}:{}", env!("CARGO_PKG_VERSION")))
            .await
    }

    async fn update_runtime(&self, runtime: Runtime) -> Result<()> {
        let image = self.runtime_of_age(runtime, Age::Recent).await?;
        let _lock = self.home().lock("image", &digest([reference(runtime)])).await?;
        let layer = Layer {
            title: format!("updating the {runtime} image"),
            script: include_str!("../../images/upgrade.sh"),
            level: Level::CONTAINER,
            arguments: Vec::new(),
            installs: Vec::new(),
            env: Vec::new(),
            modules: Some(Vec::new()),
        };
        self.build(image, layer, reference(runtime)).await
    }

    /// Has all later sandboxes of `runtime` start with these packages installed, besides those baked in
    /// before. Returns whether that took any work.
    pub async fn bake(&self, runtime: Runtime, packages: &[Package]) -> Result<bool> {
        let _lock = self.home().lock("baked", "all").await?;
        let mut baked = self.baked()?;
        let source = Source::Runtime(runtime);
        let list = baked.entry(runtime).or_default();
        let before = list.clone();
        for package in packages.iter().map(|package| package.resolve(&source)) {
            let package = package?;
            list.retain(|old| !old.is_same_as(&package));
            list.insert(package);
        }
        let changed = *list != before;
        self.with_packages(self.runtime_image(runtime).await?, list, &self.usual_level()).await?;
        save_json(&self.home().root().join(BAKED_FILE), &baked).map(|()| changed)
    }

    pub(crate) fn baked(&self) -> Result<Baked> {
        let path = self.home().root().join(BAKED_FILE);
        let json = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Baked::new()),
            json => json.doing("read", &path)?,
        };
        serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|error| {
            Error::invalid(format!("{} is damaged: {error}", path.display()))
                .fix("mend it, or delete it to bake nothing in")
        })
    }

    pub(crate) async fn has_image(&self, runtime: Runtime) -> Result<bool> {
        Ok(self.engine().image(reference(runtime)).await?.is_some())
    }

    pub(super) fn runtime_image(&self, runtime: Runtime) -> BoxFuture<'_, Result<Image>> {
        self.runtime_of_age(runtime, Age::Any)
    }

    fn runtime_of_age(&self, runtime: Runtime, age: Age) -> BoxFuture<'_, Result<Image>> {
        Box::pin(self.built(runtime.as_str(), Recipe::of(runtime), age))
    }

    /// The image in which microVMs run.
    pub(crate) fn toolkit(&self) -> BoxFuture<'_, Result<Image>> {
        Box::pin(self.built("microvm", TOOLKIT, Age::Any))
    }

    pub(crate) async fn has_toolkit(&self) -> Result<bool> {
        Ok(self.engine().image(&format!("napbox/microvm:{}", TOOLKIT.digest())).await?.is_some())
    }

    /// The official image where a registry has it, else the parent runtime or the bootstrapped base.
    async fn parent_of(&self, recipe: &Recipe, age: Age) -> Result<Image> {
        if let Some(official) = recipe.words("official").next() {
            if age == Age::Recent {
                // If this fails, the copy that is here or the error below is all that can be had.
                let _ = self.fetch(official).await;
            }
            let error = match self.pulled(official).await {
                Err(error) if error.kind == ErrorKind::ImageUnavailable => error,
                pulled => return pulled,
            };
            if self.engine().image(BASE).await?.is_none() {
                return Err(Self::without_base(error));
            }
            if !is_unreachable(&error) {
                self.notices.warn(format!("building on {BASE} instead: {}", error.message));
            }
        }
        match recipe.parent() {
            Some(parent) => self.runtime_of_age(parent, age).await,
            None => self.pulled(BASE).await,
        }
    }

    /// Gives the error of pulling an official base its way out.
    pub(crate) fn without_base(error: Error) -> Error {
        if is_unreachable(&error) {
            error.fix("with no registry, `napbox setup` makes a base from your Debian mirror")
        } else {
            error.fix(
                "mend that and try again, or set NAPBOX_DEBIAN_MIRROR for `napbox setup` to make a base from",
            )
        }
    }

    async fn built(&self, name: &str, recipe: Recipe, age: Age) -> Result<Image> {
        let reference = format!("napbox/{name}:{}", recipe.digest());
        let build = async || {
            let parent = self.parent_of(&recipe, age).await?;

            let npm: Vec<Package> = recipe.words("npm").map(str::parse).collect::<Result<_>>()?;
            let mut installs = Vec::new();
            if !npm.is_empty() {
                let node = self.runtime_image(Runtime::Node).await?;
                installs.push(self.install(Manager::Npm, &npm, &node, &Level::CONTAINER).await?);
            }
            let kept = npm.iter().filter(|_| recipe.1.contains("keep_packages"));
            let stamp = format!("{BUILT}={}", wall_clock().as_secs());
            let layer = Layer {
                title: format!("building the {name} image"),
                script: recipe.1,
                level: Level::CONTAINER,
                arguments: Vec::new(),
                installs,
                env: recipe.words("env").map(String::from).chain([stamp]).collect(),
                modules: Some(kept.map(|package| package.name().into()).collect()),
            };
            self.build(parent, layer, &reference).await?;
            self.engine().tag(&reference, &format!("napbox/{name}:{}", env!("CARGO_PKG_VERSION"))).await
        };
        let image = self.image_or(&reference, Box::pin(build())).await?;
        if age == Age::Any || is_recent(&image) {
            return Ok(image);
        }
        let _lock = self.home().lock("image", &digest([&*reference])).await?;
        if !is_recent(&self.pulled(&reference).await?) {
            build().await?;
        }
        self.pulled(&reference).await
    }

    /// The official image that the other runtimes start from.
    pub(crate) fn official_base() -> &'static str {
        Recipe::of(Runtime::Bash).words("official").next().unwrap_or(BASE)
    }
}
