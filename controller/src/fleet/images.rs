//! Getting any image that a spec names.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::stream;
use serde::{Deserialize, Serialize};

use super::{Fleet, digest};
use crate::{
    engine::ImageDetails,
    error::{Error, ErrorKind, Result},
    spec::{Package, Source},
};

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
        // Podman commits that of a sandbox into its checkpoint.
        env.remove("HOSTNAME");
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

impl Fleet {
    /// The image that `source` names now, fetched or built if it is missing.
    pub(super) async fn base_image(&self, source: &Source) -> Result<Image> {
        match source {
            Source::Image(reference) => self.pulled(reference).await,
            Source::Runtime(runtime) => {
                let baked = self.baked()?.remove(runtime).unwrap_or_default();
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
        if let Some(image) = self.engine().image(reference).await? {
            return Ok(image.into());
        }
        // The containerd store fetches no layer that it has unpacked already. It then runs the image, and cannot describe it.
        let described =
            self.with_container(reference, |id| async move { self.engine().image_of(&id).await }).await;
        described.map(Image::from).map_err(|error| {
            let message = format!(
                "the engine has no {reference} for this platform, even after getting it: {}",
                error.message
            );
            Error::new(ErrorKind::ImageUnavailable, message)
        })
    }

    /// Pulls an image, whether or not the engine has one of that name.
    pub(super) async fn fetch(&self, reference: &str) -> Result<()> {
        let task = self.notices.begin(format!("pulling {reference}"));
        self.engine().pull(reference, |line, bytes| task.progress(line, bytes)).await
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
            self.fetch(reference).await
        };
        let advice = "check the name, and `docker login` for a private registry";
        self.image_or(reference, Box::pin(pull))
            .await
            .map_err(|error| if error.fix.is_none() { error.fix(advice) } else { error })
    }

    /// An image with no files, for the proxy: it trusts nothing of the sandbox's image.
    pub(super) async fn empty_image(&self) -> Result<String> {
        Ok(self
            .image_or(EMPTY, self.engine().import(EMPTY, stream::iter([Ok(Bytes::from_static(&[0; 1024]))])))
            .await?
            .id)
    }
}
