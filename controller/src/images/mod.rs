//! The images and packages that sandboxes on an engine are made of.

mod baked;
mod builder;
pub(crate) mod indexes;
mod installs;
mod layers;
mod runtimes;
mod sweep;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use tokio_util::io::ReaderStream;

pub(crate) use self::runtimes::{BASE, official_base, without_base};
use crate::{
    backend::{
        Deployed, Images, Provisions,
        engine::{EngineBackend, kit},
    },
    error::{Doing, Result},
    ids::random_id,
    spec::{Image, Isolation, Manager, Source, Spec},
    streams::blocking,
};

/// Each capture of a restored sandbox adds a layer, and Docker allows 125. From here on the image
/// is made flat.
const MOST_LAYERS: usize = 60;

#[derive(Clone)]
pub(crate) struct EngineImages {
    pub backend: EngineBackend,
}

/// The engine's name for the image that is kept under `key`.
pub(crate) fn custom_reference(key: &str) -> String {
    format!("napbox/custom:{key}")
}

impl EngineImages {
    async fn id_of(&self, key: &str) -> Result<String> {
        Ok(self.backend.pulled(&custom_reference(key)).await?.id)
    }
}

#[async_trait]
impl Images for EngineImages {
    async fn resolve(&self, source: &Source) -> Result<Image> {
        match source {
            Source::Image(reference) => self.backend.pulled(reference).await,
            Source::Runtime(runtime) => self.with_baked(*runtime).await,
        }
    }

    async fn build(&self, spec: &Spec, image: Image) -> Result<Provisions> {
        // A record's image may have been removed since, and may hold system packages that are no
        // longer wanted.
        let base = match self.backend.find_image(&image.base).await? {
            Some(_) if image.id == image.base => image,
            Some(base) => base,
            None => self.resolve(&spec.source).await?,
        };
        let mut system = spec.packages.clone();
        system.retain(|package| package.manager() == Some(Manager::System));
        let image = self.with_packages(base, &system, &spec.into()).await?;
        let installs = self.installs(spec, &image).await?;
        Ok(Provisions::new(image, installs))
    }

    async fn installs(&self, spec: &Spec, image: &Image) -> Result<Vec<PathBuf>> {
        self.installs_of(&spec.packages, image, &spec.into()).await
    }

    async fn equip(&self, spec: &Spec) -> Result<()> {
        self.equip_for(&spec.into()).await
    }

    async fn carry_over(&self, old: &Deployed) -> Result<Provisions> {
        let mut image = old.instance.image.clone();
        let has_own_root = !old.spec.read_only && old.spec.isolation != Isolation::Microvm;
        if has_own_root && self.backend.check_commits().await.is_ok() {
            let key = random_id();
            self.note_use(&key)?;
            image.id = self.capture(old, &key).await?;
        }
        let container = self.backend.container_of(old);
        let packages = container.kit().join("packages");
        blocking(move || kit::pass_on_temporary(&container)).await?;
        Ok(Provisions::captured(image, packages))
    }

    async fn capture(&self, sandbox: &Deployed, key: &str) -> Result<String> {
        let instance = &sandbox.instance;
        // A microVM's root is its image, unchanged.
        if sandbox.spec.isolation == Isolation::Microvm {
            return self.keep(&instance.image, key).await;
        }
        let engine = &self.backend.engine;
        let layers = engine
            .image(&instance.image.id)
            .await?
            .map_or(0, |image| image.layers);
        if layers >= MOST_LAYERS {
            engine.squash(&instance.id, &custom_reference(key)).await?;
        } else {
            self.backend
                .commit(&instance.id, &custom_reference(key), Vec::new())
                .await?;
        }
        self.id_of(key).await
    }

    async fn keep(&self, image: &Image, key: &str) -> Result<String> {
        self.backend
            .engine
            .tag(&image.id, &custom_reference(key))
            .await?;
        self.id_of(key).await
    }

    async fn import(&self, archive: &Path, key: &str) -> Result<String> {
        let file = tokio::fs::File::open(archive)
            .await
            .doing("read", archive)?;
        let chunks = ReaderStream::with_capacity(file, 1 << 20);
        self.backend
            .engine
            .import(&custom_reference(key), chunks)
            .await?;
        self.id_of(key).await
    }

    async fn export(&self, image: &Image, archive: &Path) -> Result<()> {
        self.backend.flatten(&image.id, archive).await
    }

    async fn remove(&self, key: &str) -> Result<()> {
        self.backend
            .engine
            .remove_image(&custom_reference(key))
            .await
    }
}
