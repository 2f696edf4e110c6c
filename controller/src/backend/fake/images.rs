//! Images that are only names.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use async_trait::async_trait;

use super::Fake;
use crate::{
    backend::{Deployed, Images, Provisions},
    error::Result,
    spec::{Image, Source, Spec},
};

impl Fake {
    pub fn installs_of(spec: &Spec) -> Vec<PathBuf> {
        spec.packages
            .iter()
            .map(|package| package.to_string().into())
            .collect()
    }
}

#[async_trait]
impl Images for Fake {
    async fn resolve(&self, source: &Source) -> Result<Image> {
        self.step("resolve", |_| {
            Image::new(source.to_string(), BTreeMap::new())
        })
    }

    async fn build(&self, spec: &Spec, image: Image) -> Result<Provisions> {
        self.step("build", |_| Provisions::new(image, Self::installs_of(spec)))
    }

    async fn installs(&self, spec: &Spec, _: &Image) -> Result<Vec<PathBuf>> {
        self.step("installs", |_| Self::installs_of(spec))
    }

    async fn equip(&self, _: &Spec) -> Result<()> {
        self.step("equip", |_| ())
    }

    async fn carry_over(&self, old: &Deployed) -> Result<Provisions> {
        self.step("carry over", |world| {
            Provisions::new(
                old.instance.image.clone(),
                world.instances[&old.instance.id].installs.clone(),
            )
        })
    }

    async fn capture(&self, _: &Deployed, key: &str) -> Result<String> {
        self.step("capture", |_| key.into())
    }

    async fn keep(&self, image: &Image, _: &str) -> Result<String> {
        self.step("keep", |_| image.id.clone())
    }

    async fn import(&self, _: &Path, key: &str) -> Result<String> {
        self.step("import", |_| key.into())
    }

    async fn export(&self, _: &Image, _: &Path) -> Result<()> {
        self.step("export", |_| ())
    }

    async fn remove(&self, _: &str) -> Result<()> {
        self.step("remove image", |_| ())
    }
}
