//! File calls on a server.

use std::path::Path;

use async_trait::async_trait;
use napbox_protocol::files::{Action, Operation};
use reqwest::Method;

use super::client::Client;
use crate::{
    Entry, Error, Files, Result, files::FileService, link::files::Outcome, streams::Chunks,
};

pub(super) struct RemoteFiles {
    client: Client,
    /// A sandbox's name, or a paused run's.
    name: String,
}

impl RemoteFiles {
    pub fn open(client: &Client, name: &str) -> Files {
        Files::new(Self {
            client: client.clone(),
            name: name.into(),
        })
    }
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::invalid(format!(
            "a server takes paths in UTF-8 only, and {} is not",
            path.display()
        ))
        .fix("copy the folder that it is in")
    })
}

#[async_trait]
impl FileService for RemoteFiles {
    async fn call(
        &self,
        Operation { path, action }: Operation,
        input: Option<Chunks>,
    ) -> Result<Outcome> {
        let path = text(&path)?;
        let route = |method, route| {
            self.client
                .request(method, &format!("sandboxes/{}/{route}", self.name))
                .query(&[("path", path)])
        };
        let request = match &action {
            Action::Read { offset } => route(Method::GET, "files").query(&[("offset", offset)]),
            Action::Write {
                exclusive: true, ..
            } => {
                return Err(Error::invalid("a server makes no exclusive write"));
            }
            Action::Write { mode, .. } => route(Method::PUT, "files").query(&[("mode", mode)]),
            Action::Symlink { target } => {
                route(Method::PUT, "files").query(&[("symlink", text(target)?)])
            }
            Action::Remove => route(Method::DELETE, "files"),
            Action::Stat => route(Method::GET, "stat"),
            Action::List { glob, recursive } => route(Method::GET, "folders")
                .query(&[("glob", glob)])
                .query(&[("recursive", recursive)]),
            Action::MakeFolder { mode } => route(Method::PUT, "folders").query(&[("mode", mode)]),
            Action::Rename { to } => route(Method::POST, "rename").query(&[("to", text(to)?)]),
            Action::Pack { glob, sparse } => route(Method::GET, "archive")
                .query(&[("glob", glob)])
                .query(&[("sparse", sparse)]),
            Action::Unpack { top } => route(Method::PUT, "archive")
                .query(&[("top", top.as_deref().map(text).transpose()?)]),
        };
        let mut outcome = Outcome::default();
        match (action, input) {
            (_, Some(input)) => drop(self.client.upload(request, input).await?),
            (Action::Read { .. } | Action::Pack { .. }, None) => {
                outcome.output = Some(self.client.download(request).await?)
            }
            (Action::Stat, None) => outcome
                .entries
                .push(self.client.fetch::<Entry>(request).await?.into()),
            (Action::List { .. }, None) => {
                outcome.entries.extend(
                    self.client
                        .fetch::<Vec<Entry>>(request)
                        .await?
                        .into_iter()
                        .map(Into::into),
                );
            }
            (_, None) => drop(self.client.send(request).await?),
        }
        Ok(outcome)
    }
}
