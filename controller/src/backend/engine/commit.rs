//! Making an image of a container's files, and getting at an image's.

use std::path::Path;

use super::{
    EngineBackend,
    api::{Blueprint, Commit},
    container::Role,
    labels::{NAME_LABEL, ROLE_LABEL, SCOPE_LABEL, SPEC_LABEL},
};
use crate::error::{Doing, Error, ErrorKind, Result};

/// How many of a container's new files are looked for in its image.
const WITNESSES: usize = 2;

impl EngineBackend {
    /// Under `userns-remap` sandboxes run outside the remapped range, and a commit skips the files
    /// of such owners.
    pub async fn check_commits(&self) -> Result<()> {
        if !self.engine.profile().await?.remaps_users {
            return Ok(());
        }
        let message = "under userns-remap this engine would leave a sandbox's files out \
         of images and checkpoints";
        Err(Error::new(ErrorKind::Engine, message)
            .fix("use an engine without userns-remap, or a rootless one"))
    }

    /// An engine cannot drop a container's labels from its image, only empty them. That is enough
    /// to keep containers that others make from it out of our scope.
    pub async fn commit(&self, container: &str, reference: &str, env: Vec<String>) -> Result<()> {
        let labels = [SCOPE_LABEL, NAME_LABEL, ROLE_LABEL, SPEC_LABEL]
            .map(|label| (label.into(), String::new()))
            .into();
        let earlier = self.engine.image(reference).await?;
        let commit = self.engine.commit(
            container,
            Commit {
                reference: reference.into(),
                env,
                labels,
            },
        );
        let (witnesses, committed) = tokio::join!(self.witnesses(container), commit);
        committed?;
        let checked = async { self.look_for(&witnesses?, container, reference).await }.await;
        if checked.is_err() {
            self.notices.note_leftover(match earlier {
                Some(earlier) => self.engine.tag(&earlier.id, reference).await,
                None => self.engine.remove_image(reference).await,
            });
        }
        checked
    }

    /// A few of the container's new files, from all over it.
    async fn witnesses(&self, container: &str) -> Result<Vec<String>> {
        let mut paths = self.engine.added_paths(container).await?;
        paths.sort();
        // What comes before a path below it is a folder.
        let is_leaf = |index: &usize| {
            paths
                .get(index + 1)
                .is_none_or(|next| !Path::new(next).starts_with(&paths[*index]))
        };
        let leaves = (0..paths.len())
            .filter(is_leaf)
            .map(|index| paths[index].clone());
        Ok(fastrand::choose_multiple(leaves, WITNESSES))
    }

    /// An engine that skips files in a commit reports success all the same.
    async fn look_for(&self, witnesses: &[String], original: &str, image: &str) -> Result<()> {
        if witnesses.is_empty() {
            return Ok(());
        }
        let look = |copy: String| async move {
            for path in witnesses {
                // No image holds a socket, so only a regular file counts as missed.
                if !self.engine.has_file(&copy, path).await?
                    && self.engine.has_file(original, path).await?
                {
                    let message = format!("the engine left {path} out of the image that it made");
                    return Err(
                        Error::new(ErrorKind::Engine, message).fix("see the engine's own log")
                    );
                }
            }
            Ok(())
        };
        self.with_container(image, look).await
    }

    /// Writes an image's files as one flat tar archive.
    pub async fn flatten(&self, image: &str, path: &Path) -> Result<()> {
        let file = tokio::io::BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::create(path).await.doing("make", path)?,
        );
        self.with_container(
            image,
            |id| async move { self.engine.export(&id, file).await },
        )
        .await
    }

    /// Lends `work` a container of `image` that is never started, as engines get at an image's
    /// files only so.
    pub async fn with_container<T, F: Future<Output = Result<T>>>(
        &self,
        image: &str,
        work: impl FnOnce(String) -> F,
    ) -> Result<T> {
        let reservation = self.reserve(Role::Builder, "files")?;
        let name = &reservation.name;
        let blueprint = Blueprint {
            name: self.spare_container(name),
            image: image.into(),
            entrypoint: vec!["/never-started".into()],
            labels: self.labels(name, reservation.role),
            ..Blueprint::default()
        };
        let lend = async {
            let id = self.engine.create(blueprint).await?;
            let done = work(id.clone()).await;
            self.notices.note_leftover(self.engine.remove(&id).await);
            done
        };
        let done = lend.await;
        self.notices
            .note_leftover(self.state.discard(&self.spare_folder(name)).await);
        done
    }
}
