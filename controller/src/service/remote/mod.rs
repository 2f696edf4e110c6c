//! The verbs against a server's `/v1`.

mod client;
mod events;
mod files;

use async_trait::async_trait;
use reqwest::{Method, RequestBuilder};

use self::{
    client::Client,
    events::{Expected, RemoteExecution},
    files::RemoteFiles,
};
use super::{
    Creation, Execution, Intent, Reading, Service,
    wire::{Converged, Detached, ExecRequest, Named, RunRequest, Touched},
};
use crate::{
    Capability, Checkpoint, Command, CommandId, CommandSummary, Error, Files, Info, Notice, Result,
    Run, Spec, notice::Notices, spec::check_name, streams::Chunks,
};

#[derive(Clone)]
pub struct Remote(Client);

impl Remote {
    /// The server's warnings go to `listener`.
    pub fn new(
        host: &str,
        key: Option<String>,
        listener: impl Fn(Notice<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let key = key.ok_or_else(|| {
            Error::invalid("a server needs a key").fix("give --key or NAPBOX_KEY")
        })?;
        Client::new(host, key, Notices::new(listener)).map(Self)
    }

    /// A valid name needs no escaping.
    fn sandbox(&self, method: Method, name: &str, rest: &str) -> Result<RequestBuilder> {
        check_name(name)?;
        Ok(self.0.request(method, &format!("sandboxes/{name}{rest}")))
    }

    fn tagged(&self, method: Method, tag: &str, rest: &str) -> Result<RequestBuilder> {
        check_name(tag)?;
        Ok(self.0.request(method, &format!("checkpoints/{tag}{rest}")))
    }
}

#[async_trait]
impl Service for Remote {
    async fn converge(&self, name: &str, intent: Intent) -> Result<Converged> {
        let request = match intent {
            Intent::Create(Creation {
                options,
                force,
                replace,
                from,
                temporary,
            }) => self
                .sandbox(Method::PUT, name, "")?
                .query(&[
                    ("force", force),
                    ("replace", replace),
                    ("temporary", temporary),
                ])
                .query(&[("from", from)])
                .json(&options),
            Intent::Update { options, force } => self
                .sandbox(Method::PATCH, name, "")?
                .query(&[("force", force)])
                .json(&options),
            Intent::Fork { of } => self.sandbox(Method::POST, &of, "/fork")?.json(&Named {
                sandbox: name.into(),
            }),
        };
        let mut converged: Converged = self.0.fetch(request).await?;
        self.0.warn_of(std::mem::take(&mut converged.warnings));
        Ok(converged)
    }

    async fn list(&self) -> Result<Vec<Info>> {
        self.0.fetch(self.0.request(Method::GET, "sandboxes")).await
    }

    async fn inspect(&self, name: &str) -> Result<Info> {
        self.0.fetch(self.sandbox(Method::GET, name, "")?).await
    }

    async fn names(&self) -> Result<Vec<String>> {
        Ok(self
            .list()
            .await?
            .into_iter()
            .map(|info| info.name)
            .collect())
    }

    async fn spec(&self, name: &str) -> Result<Spec> {
        Ok(self.inspect(name).await?.spec)
    }

    async fn touch(&self, name: &str) -> Result<()> {
        let response = self
            .0
            .send(self.sandbox(Method::POST, name, "/touch")?)
            .await?;
        // With no warnings there is no body.
        self.0.warn_of(
            response
                .json::<Touched>()
                .await
                .unwrap_or_default()
                .warnings,
        );
        Ok(())
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.0
            .send(self.sandbox(Method::POST, name, "/stop")?)
            .await
            .map(drop)
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.0
            .send(self.sandbox(Method::DELETE, name, "")?)
            .await
            .map(drop)
    }

    /// A server's spares are its own affair.
    async fn remove_spares(&self) -> Result<()> {
        Ok(())
    }

    async fn spawn(&self, name: &str, command: Command) -> Result<Box<dyn Execution>> {
        let request = self
            .sandbox(Method::POST, name, "/exec/stream")?
            .json(&ExecRequest::of(&command)?);
        RemoteExecution::open(&self.0, request, Expected::of(&command)).await
    }

    async fn detach(&self, name: &str, command: Command) -> Result<CommandId> {
        let request = self
            .sandbox(Method::POST, name, "/commands")?
            .json(&ExecRequest::of(&command)?);
        let Detached { id, warnings } = self.0.fetch(request).await?;
        self.0.warn_of(warnings);
        Ok(id)
    }

    async fn start(&self, mut run: Run) -> Result<Box<dyn Execution>> {
        run.check_files()?;
        let request = self
            .0
            .request(Method::POST, "run/stream")
            .json(&RunRequest::of(&run)?);
        let expected = Expected {
            inputs: run.inputs,
            outputs: run.outputs,
            ..Expected::of(&run.command)
        };
        RemoteExecution::open(&self.0, request, expected).await
    }

    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>> {
        self.0
            .fetch(self.sandbox(Method::GET, name, "/commands")?)
            .await
    }

    async fn logs(
        &self,
        name: &str,
        Reading { id, offset, follow }: Reading,
    ) -> Result<Box<dyn Execution>> {
        let route = format!("/commands/{id}/logs?encoding=base64&offset={offset}&follow={follow}");
        let expected = Expected {
            may_end_early: !follow,
            ..Expected::default()
        };
        RemoteExecution::open(&self.0, self.sandbox(Method::GET, name, &route)?, expected).await
    }

    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()> {
        let request = self.sandbox(Method::POST, name, &format!("/commands/{id}/kill"))?;
        self.0
            .send(request.query(&[("signal", signal)]))
            .await
            .map(drop)
    }

    async fn files(&self, name: &str) -> Result<Files> {
        check_name(name)?;
        Ok(RemoteFiles::open(&self.0, name))
    }

    async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.0
            .fetch(self.0.request(Method::GET, "capabilities"))
            .await
    }

    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        self.0
            .fetch(self.tagged(Method::PUT, tag, "")?.json(&Named {
                sandbox: name.into(),
            }))
            .await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.0
            .fetch(self.0.request(Method::GET, "checkpoints"))
            .await
    }

    async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        self.0
            .send(self.tagged(Method::DELETE, tag, "")?)
            .await
            .map(drop)
    }

    async fn export(&self, tag: &str) -> Result<Chunks> {
        self.0
            .download(self.tagged(Method::GET, tag, "/archive")?)
            .await
    }

    async fn import(&self, archive: Chunks, tag: Option<&str>) -> Result<Checkpoint> {
        let request = self
            .0
            .request(Method::POST, "checkpoints")
            .query(&[("tag", tag)]);
        client::json(self.0.upload(request, archive).await?).await
    }
}
