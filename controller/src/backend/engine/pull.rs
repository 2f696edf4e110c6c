//! Getting an image that the engine lacks.

use bytes::Bytes;
use futures_util::stream;

use super::{EngineBackend, state::FileLock};
use crate::{
    error::{Error, ErrorKind, Result},
    ids::digest,
    spec::Image,
};

const EMPTY: &str = "napbox/empty:1";

impl EngineBackend {
    pub async fn find_image(&self, reference: &str) -> Result<Option<Image>> {
        Ok(self.engine.image(reference).await?.map(Image::from))
    }

    pub async fn lock_image(&self, reference: &str) -> Result<FileLock> {
        self.state.lock("image", &digest([reference])).await
    }

    /// The image under `reference`, made by `make` if there is none. Concurrent callers share one
    /// making.
    pub async fn image_or(
        &self,
        reference: &str,
        make: impl Future<Output = Result<()>>,
    ) -> Result<Image> {
        if let Some(image) = self.find_image(reference).await? {
            return Ok(image);
        }
        let _lock = self.lock_image(reference).await?;
        if self.find_image(reference).await?.is_none() {
            make.await?;
        }
        if let Some(image) = self.find_image(reference).await? {
            return Ok(image);
        }
        // The containerd store fetches no layer that it has unpacked already. It then runs the
        // image, and cannot describe it.
        let described =
            self.with_container(
                reference,
                |id| async move { self.engine.image_of(&id).await },
            );
        described.await.map(Image::from).map_err(|error| {
            let cause = error.message;
            let message = format!(
                "the engine has no {reference} for this platform, even after getting it: {cause}"
            );
            Error::new(ErrorKind::ImageUnavailable, message)
        })
    }

    /// Pulls an image, whether or not the engine has one of that name.
    pub async fn fetch(&self, reference: &str) -> Result<()> {
        let task = self.notices.begin(format!("pulling {reference}"));
        self.engine
            .pull(reference, |line, bytes| task.progress(line, bytes))
            .await
    }

    pub async fn pulled(&self, reference: &str) -> Result<Image> {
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
        match self.image_or(reference, Box::pin(pull)).await {
            Err(error) if error.fix.is_none() => {
                Err(error.fix("check the name, and `docker login` for a private registry"))
            }
            pulled => pulled,
        }
    }

    /// An image with no files, for the proxy: it trusts nothing of the sandbox's image.
    pub(super) async fn empty_image(&self) -> Result<String> {
        let empty_archive = stream::iter([Ok(Bytes::from_static(&[0; 1024]))]);
        let image = self
            .image_or(EMPTY, self.engine.import(EMPTY, empty_archive))
            .await?;
        Ok(image.id)
    }
}
