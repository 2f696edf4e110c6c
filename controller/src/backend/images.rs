//! What instances are made of.

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::Deployed;
use crate::{
    error::Result,
    spec::{Image, Source, Spec},
};

/// Gets, builds and keeps images. One that is kept has a `key`, by which it is removed again.
#[async_trait]
pub(crate) trait Images: Send + Sync {
    /// The image that `source` names now, fetched or built if it is missing.
    async fn resolve(&self, source: &Source) -> Result<Image>;

    /// `image` with the spec's packages.
    async fn build(&self, spec: &Spec, image: Image) -> Result<Provisions>;

    /// The folders of the spec's pip and npm packages.
    async fn installs(&self, spec: &Spec, image: &Image) -> Result<Vec<PathBuf>>;

    /// Gets what the spec's isolation needs besides the sandbox's own image.
    async fn equip(&self, spec: &Spec) -> Result<()>;

    /// All that an instance which has stopped holds, for the one that is to take its place.
    async fn carry_over(&self, old: &Deployed) -> Result<Provisions>;

    /// Keeps an instance's root filesystem as it is now. Returns the image's id, as the next two
    /// do.
    async fn capture(&self, sandbox: &Deployed, key: &str) -> Result<String>;

    /// Keeps an image that exists.
    async fn keep(&self, image: &Image, key: &str) -> Result<String>;

    /// Keeps the files of a tar archive as an image.
    async fn import(&self, archive: &Path, key: &str) -> Result<String>;

    /// Writes an image's files as one flat tar archive.
    async fn export(&self, image: &Image, archive: &Path) -> Result<()>;

    /// Fails while an instance uses it.
    async fn remove(&self, key: &str) -> Result<()>;
}

/// What a new instance is made of, besides its spec.
#[derive(Clone)]
pub(crate) struct Provisions {
    pub image: Image,
    /// Folders of pip and npm packages.
    pub installs: Vec<PathBuf>,
    /// Whether the image is an earlier instance's, whose temporary folders may hold the user's
    /// files.
    pub is_captured: bool,
}

impl Provisions {
    pub fn new(image: Image, installs: Vec<PathBuf>) -> Self {
        Self {
            image,
            installs,
            is_captured: false,
        }
    }

    pub fn captured(image: Image, packages: PathBuf) -> Self {
        Self {
            image,
            installs: vec![packages],
            is_captured: true,
        }
    }
}
