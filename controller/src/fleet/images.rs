//! Images: the runtimes' recipes, and getting any image that a spec names.
//!
//! A runtime's image is tagged with the digest of its definition, so it is built again only when that changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::OnceLock,
};

use bytes::Bytes;
use futures_util::{future::BoxFuture, stream};
use serde::{Deserialize, Serialize};

use super::{Fleet, builder::Layer, digest, home::save_json, isolation::Level};
use crate::{
    engine::ImageDetails,
    error::{Error, ErrorKind, Result},
    spec::{Manager, Package, Runtime, Source},
};

/// What `setup` bootstraps where no registry answers. If it is there, runtimes are built on it.
pub(crate) const BASE: &str = "napbox/base:trixie";
pub(super) const BAKED_FILE: &str = "baked.json";
const EMPTY: &str = "napbox/empty:1";
/// The variable that lists the npm packages baked into an image. Every image of ours has it, and with it `/sandbox`.
pub(super) const MODULES: &str = "NAPBOX_MODULES";
pub(super) const INSTALL_SYSTEM: &str = include_str!("../../images/install-system.sh");
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a container needs to know of its image.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Image {
    pub id: String,
    /// The id that it counts as: its own, or that of the image that packages were added to.
    pub base: String,
    pub env: BTreeMap<String, String>,
    pub modules: Vec<String>,
    /// Whether it has `/sandbox` as a symlink to the workspace.
    pub has_alias: bool,
}

impl From<ImageDetails> for Image {
    fn from(details: ImageDetails) -> Self {
        let pairs = details.env.iter().filter_map(|variable| variable.split_once('='));
        let mut env: BTreeMap<String, String> =
            pairs.map(|(name, value)| (name.into(), value.into())).collect();
        env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        let list = env.get(MODULES).cloned();
        // The list is the image's to choose, and its names become paths on the host.
        let modules = list
            .iter()
            .flat_map(|it| it.split(','))
            .filter_map(|name| Some(name.parse::<Package>().ok()?.name().into()));
        Self {
            base: details.id.clone(),
            id: details.id,
            env,
            modules: modules.collect(),
            has_alias: list.is_some(),
        }
    }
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
    /// Gets a runtime's image ahead of its first use. Returns whether that took any work.
    pub async fn pull(&self, runtime: Runtime) -> Result<bool> {
        let was_missing = !self.has_image(runtime).await?;
        self.base_image(&Source::Runtime(runtime)).await?;
        self.engine()
            .tag(reference(runtime), &format!("napbox/{runtime}:{}", env!("CARGO_PKG_VERSION")))
            .await?;
        Ok(was_missing)
    }

    /// Has all later sandboxes of `runtime` start with these packages installed, besides those baked in
    /// before. Returns whether that took any work.
    pub async fn bake(&self, runtime: Runtime, packages: &[Package]) -> Result<bool> {
        let _lock = self.home().lock("baked", "all").await?;
        let (mut baked, source) = (self.baked(), Source::Runtime(runtime));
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

    pub(crate) fn baked(&self) -> Baked {
        fs::read(self.home().root().join(BAKED_FILE))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    pub(crate) async fn has_image(&self, runtime: Runtime) -> Result<bool> {
        Ok(self.engine().image(reference(runtime)).await?.is_some())
    }

    /// The image that `source` names now, fetched or built if it is missing.
    pub(super) async fn base_image(&self, source: &Source) -> Result<Image> {
        match source {
            Source::Image(reference) => self.pulled(reference).await,
            Source::Runtime(runtime) => {
                let baked = self.baked().remove(runtime).unwrap_or_default();
                let image = self
                    .with_packages(self.runtime_image(*runtime).await?, &baked, &self.usual_level())
                    .await?;
                Ok(Image { base: image.id.clone(), ..image })
            }
        }
    }

    /// The image under `reference`, made by `make` if there is none. Concurrent callers share one making.
    pub(super) async fn image_or(
        &self,
        reference: &str,
        make: impl Future<Output = Result<()>>,
    ) -> Result<Image> {
        if let Some(image) = self.engine().image(reference).await? {
            return Ok(image.into());
        }
        let _lock = self.home().lock("image", &digest([reference])).await?;
        if self.engine().image(reference).await?.is_none() {
            make.await?;
        }
        let missing = || {
            Error::new(
                ErrorKind::ImageUnavailable,
                format!("the engine does not have {reference} after getting it"),
            )
        };
        Ok(self.engine().image(reference).await?.ok_or_else(missing)?.into())
    }

    pub(crate) async fn pulled(&self, reference: &str) -> Result<Image> {
        let pull = async {
            // Whoever has that name on a registry is not us.
            if reference.starts_with("napbox/") {
                return Err(Error::new(
                    ErrorKind::ImageUnavailable,
                    format!("the engine has no image {reference}"),
                ));
            }
            let task = self.notices.begin(format!("pulling {reference}"));
            self.engine().pull(reference, |line, bytes| task.progress(line, bytes)).await
        };
        let advice = "check the name, and `docker login` for a private registry";
        self.image_or(reference, pull)
            .await
            .map_err(|error| if error.fix.is_none() { error.fix(advice) } else { error })
    }

    pub(super) fn runtime_image(&self, runtime: Runtime) -> BoxFuture<'_, Result<Image>> {
        Box::pin(self.built(runtime.as_str(), Recipe::of(runtime)))
    }

    /// The image in which microVMs run.
    pub(crate) fn toolkit(&self) -> BoxFuture<'_, Result<Image>> {
        Box::pin(self.built("microvm", TOOLKIT))
    }

    pub(crate) async fn has_toolkit(&self) -> Result<bool> {
        Ok(self.engine().image(&format!("napbox/microvm:{}", TOOLKIT.digest())).await?.is_some())
    }

    async fn built(&self, name: &str, recipe: Recipe) -> Result<Image> {
        let reference = format!("napbox/{name}:{}", recipe.digest());
        let build = async {
            let bootstrapped = self.engine().image(BASE).await?.map(Image::from);
            let official = recipe.words("official").next().filter(|_| bootstrapped.is_none());
            let parent = match (official, recipe.parent(), bootstrapped) {
                (None, Some(parent), _) => self.runtime_image(parent).await?,
                (None, None, Some(base)) => base,
                (official, ..) => {
                    self.pulled(official.unwrap_or(BASE)).await.map_err(|error| match error.kind {
                        ErrorKind::ImageUnavailable => {
                            error.fix("with no registry, `napbox setup` makes a base from your Debian mirror")
                        }
                        _ => error,
                    })?
                }
            };
            let npm: Vec<&str> = recipe.words("npm").collect();
            let installs = match npm.is_empty() {
                true => Vec::new(),
                false => {
                    vec![
                        self.install(
                            Manager::Npm,
                            &npm,
                            &self.runtime_image(Runtime::Node).await?,
                            &Level::CONTAINER,
                        )
                        .await?,
                    ]
                }
            };
            let kept = npm
                .iter()
                .filter(|_| recipe.1.contains("keep_packages"))
                .filter_map(|it| it.parse::<Package>().ok());
            let layer = Layer {
                title: format!("building the {name} image"),
                script: recipe.1,
                level: Level::CONTAINER,
                arguments: Vec::new(),
                installs,
                env: recipe.words("env").map(String::from).collect(),
                modules: Some(kept.map(|package| package.name().into()).collect()),
            };
            self.build(parent, layer, &reference).await?;
            self.engine().tag(&reference, &format!("napbox/{name}:{}", env!("CARGO_PKG_VERSION"))).await
        };
        self.image_or(&reference, build).await
    }

    /// An image with no files, for the proxy: it trusts nothing of the sandbox's image.
    pub(super) async fn empty_image(&self) -> Result<String> {
        Ok(self
            .image_or(EMPTY, self.engine().import(EMPTY, stream::iter([Ok(Bytes::from_static(&[0; 1024]))])))
            .await?
            .id)
    }

    /// The official image that the other runtimes start from.
    pub(crate) fn official_base() -> &'static str {
        Recipe::of(Runtime::Bash).words("official").next().unwrap_or(BASE)
    }
}
