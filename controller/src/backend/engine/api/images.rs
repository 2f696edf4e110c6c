//! The engine's calls on images.

use std::{collections::HashMap, io};

use bollard::{
    auth::DockerCredentials,
    errors::Error as ApiError,
    models::{ContainerConfig, CreateImageInfo},
    query_parameters::{
        CommitContainerOptions, CreateImageOptions, InspectImageOptions, RemoveImageOptions,
        TagImageOptions,
    },
};
use bytes::Bytes;
use docker_credential::DockerCredential;
use futures_util::{Stream, StreamExt, TryStreamExt};

use super::Engine;
use crate::{
    error::{Error, ErrorKind, Result},
    spec::Image,
};

#[derive(Debug, Clone)]
pub(crate) struct ImageDetails {
    pub id: String,
    pub env: Vec<String>,
    pub layers: usize,
}

impl From<ImageDetails> for Image {
    fn from(details: ImageDetails) -> Self {
        let pairs = details
            .env
            .iter()
            .filter_map(|variable| variable.split_once('='));
        let env = pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self::new(details.id, env)
    }
}

/// What to make of a container's files.
pub(crate) struct Commit {
    pub reference: String,
    pub env: Vec<String>,
    pub labels: HashMap<String, String>,
}

/// A reference's repository, and its tag or digest. Without one, a pull would fetch every tag.
fn split(reference: &str) -> (&str, &str) {
    let tagged = || {
        reference
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
    };
    reference
        .split_once('@')
        .or_else(tagged)
        .unwrap_or((reference, "latest"))
}

/// Docker files its login to its own registry under the first of these, and Podman under the
/// second.
const HUB_KEYS: [&str; 3] = [
    "https://index.docker.io/v1/",
    "docker.io",
    "index.docker.io",
];

/// Whether a pull failed because no registry can be reached from here, and not for something that
/// one said or did. Engines pass on only the text of Go's network errors.
pub(crate) fn is_unreachable(error: &Error) -> bool {
    const SYMPTOMS: [&str; 6] = [
        "dial tcp",
        "no such host",
        "deadline exceeded",
        "Client.Timeout",
        "proxyconnect",
        "Forbidden",
    ];
    error.kind == ErrorKind::ImageUnavailable
        && SYMPTOMS
            .iter()
            .any(|symptom| error.message.contains(symptom))
}

/// The user's Docker or Podman credentials for the registry of `repository`.
fn credentials(repository: &str, default_registry: &str) -> Option<DockerCredentials> {
    let first = repository.split_once('/').map(|(first, _)| first);
    let named = first.filter(|host| host.contains(['.', ':']) || *host == "localhost");
    let server = named.unwrap_or(default_registry);
    let is_hub = server.is_empty() || HUB_KEYS.contains(&server);
    let keys = if is_hub { &HUB_KEYS[..] } else { &[server][..] };
    let found = keys.iter().find_map(|key| {
        docker_credential::get_credential(key)
            .or_else(|_| docker_credential::get_podman_credential(key))
            .ok()
    });
    let (username, password, identitytoken) = match found? {
        DockerCredential::UsernamePassword(username, password) => {
            (Some(username), Some(password), None)
        }
        DockerCredential::IdentityToken(token) => (None, None, Some(token)),
    };
    Some(DockerCredentials {
        username,
        password,
        identitytoken,
        serveraddress: Some(server.into()),
        ..Default::default()
    })
}

impl Engine {
    pub async fn image(&self, reference: &str) -> Result<Option<ImageDetails>> {
        let inspected = self
            .quick(
                self.docker()
                    .await?
                    .inspect_image(reference, None::<InspectImageOptions>),
            )
            .await?;
        // The containerd store describes an image that it has only for another platform with empty
        // fields.
        if let Err(ApiError::JsonDataError { .. } | ApiError::JsonSerdeError { .. }) = inspected {
            return Ok(None);
        }
        let image = self.optional(&format!("inspect the image {reference}"), inspected)?;
        Ok(image
            .filter(|image| {
                image
                    .root_fs
                    .as_ref()
                    .is_some_and(|root| !root.typ.is_empty())
            })
            .map(|image| ImageDetails {
                id: image.id.unwrap_or_default(),
                env: image
                    .config
                    .and_then(|config| config.env)
                    .unwrap_or_default(),
                layers: image
                    .root_fs
                    .and_then(|root| root.layers)
                    .map_or(0, |layers| layers.len()),
            }))
    }

    /// What a container that was given no variables shows of its image.
    pub async fn image_of(&self, container: &str) -> Result<ImageDetails> {
        let inspected = self
            .quick(self.docker().await?.inspect_container(container, None))
            .await?;
        let details = inspected.map_err(|error| self.failed("inspect the container", error))?;
        let env = details
            .config
            .and_then(|config| config.env)
            .unwrap_or_default();
        Ok(ImageDetails {
            id: details.image.unwrap_or_default(),
            env,
            layers: 0,
        })
    }

    /// `progress` gets the latest status, with bytes done and in all over the layers seen so far.
    pub async fn pull(
        &self,
        reference: &str,
        progress: impl Fn(&str, Option<(u64, u64)>),
    ) -> Result<()> {
        let (repository, tag) = split(reference);
        let options = CreateImageOptions {
            from_image: Some(repository.into()),
            tag: Some(tag.into()),
            ..Default::default()
        };
        let credentials = credentials(repository, &self.profile().await?.default_registry);
        let mut updates = self
            .docker()
            .await?
            .create_image(Some(options), None, credentials);
        let mut layers = HashMap::new();
        while let Some(update) = self.slow(updates.next()).await? {
            let CreateImageInfo {
                id,
                status,
                progress_detail,
                ..
            } = update.map_err(|error| {
                let error = self.failed(&format!("pull {reference}"), error);
                if error.kind == ErrorKind::Engine {
                    error.with_kind(ErrorKind::ImageUnavailable)
                } else {
                    error
                }
            })?;
            let status = status.unwrap_or_default();
            if let Some((done, total)) = progress_detail.and_then(|it| it.current.zip(it.total))
                && status == "Downloading"
            {
                layers.insert(id, (done.unsigned_abs(), total.unsigned_abs()));
            }
            progress(
                &status,
                layers
                    .values()
                    .copied()
                    .reduce(|sum, layer| (sum.0 + layer.0, sum.1 + layer.1)),
            );
        }
        Ok(())
    }

    /// Makes an image of a root filesystem's tar archive.
    pub async fn import(
        &self,
        reference: &str,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        // Podman 4 ignores a tag that is given apart.
        let options = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(reference.into()),
            ..Default::default()
        };
        let updates = self.docker().await?.create_image(
            Some(options),
            Some(bollard::body_try_stream(archive)),
            None,
        );
        self.slow(updates.try_for_each(async |_| Ok(())))
            .await?
            .map_err(|error| self.failed(&format!("import {reference}"), error))
    }

    /// Makes an image of a container's files that has one layer, and none of its image's settings.
    pub async fn squash(&self, container: &str, reference: &str) -> Result<()> {
        let archive = self
            .docker()
            .await?
            .export_container(container)
            .map_err(io::Error::other);
        self.import(reference, archive).await
    }

    /// Never pauses the container: that would freeze its deadlines for ever if this process died.
    pub async fn commit(&self, container: &str, commit: Commit) -> Result<()> {
        let (repo, tag) = split(&commit.reference);
        // Docker reads the body and Podman the changes.
        let mut changes = vec!["ENTRYPOINT []".to_owned(), r#"CMD ["sh"]"#.to_owned()];
        changes.extend(commit.env.iter().map(|variable| format!("ENV {variable}")));
        changes.extend(
            commit
                .labels
                .iter()
                .map(|(key, value)| format!("LABEL {key}={value:?}")),
        );
        let options = CommitContainerOptions {
            container: Some(container.into()),
            repo: Some(repo.into()),
            tag: Some(tag.into()),
            pause: false,
            changes: self.profile().await?.podman.then(|| changes.join("\n")),
            ..Default::default()
        };
        let config = ContainerConfig {
            entrypoint: Some(Vec::new()),
            cmd: Some(vec!["sh".into()]),
            env: Some(commit.env),
            labels: Some(commit.labels),
            ..Default::default()
        };
        let committed = self
            .slow(self.docker().await?.commit_container(options, config))
            .await?;
        committed
            .map(drop)
            .map_err(|error| self.failed(&format!("commit {}", commit.reference), error))
    }

    pub async fn tag(&self, image: &str, reference: &str) -> Result<()> {
        let (repo, tag) = split(reference);
        let options = TagImageOptions {
            repo: Some(repo.into()),
            tag: Some(tag.into()),
        };
        let tagged = self
            .quick(self.docker().await?.tag_image(image, Some(options)))
            .await?;
        tagged.map_err(|error| self.failed(&format!("tag {reference}"), error))
    }

    /// Fails while a container uses the image.
    pub async fn remove_image(&self, reference: &str) -> Result<()> {
        let removed = self
            .slow(
                self.docker()
                    .await?
                    .remove_image(reference, None::<RemoveImageOptions>, None),
            )
            .await?;
        self.optional(&format!("remove the image {reference}"), removed)
            .map(drop)
    }
}
