//! The sandbox verbs against a server's `/v1`.

mod events;
mod files;

use std::path::Path;

use futures_util::StreamExt;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use self::events::RemoteEvents;
use super::{
    backend::{Backend, Intent},
    console::warn,
};
use crate::{
    Capability, Checkpoint, Command, CommandId, CommandSummary, Error, ErrorKind, Info, Options, Result, Run,
    api::{Converged, ExecRequest, RunRequest},
    error::Doing,
    spec::check_name,
};

#[derive(Clone)]
pub struct Remote {
    client: Client,
    base: String,
    key: String,
}

fn unreachable(error: &reqwest::Error) -> Error {
    let cause = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
    let kind = if error.is_connect() { ErrorKind::EngineUnavailable } else { ErrorKind::Lost };
    Error::new(kind, format!("cannot talk to the server: {}", cause.unwrap_or(error)))
        .fix("check --host, and that `napbox serve` runs there")
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(|error| unreachable(&error))?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let foreign = || {
        Error::new(ErrorKind::EngineUnavailable, format!("the server answered {status}"))
            .fix("check that --host is a napbox server")
    };
    Err(response.json().await.unwrap_or_else(|_| foreign()))
}

async fn fetch<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    send(request).await?.json().await.map_err(|error| unreachable(&error))
}

fn show_warnings(answer: &Value) {
    answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).for_each(warn);
}

async fn save(response: Response, file: std::fs::File, path: &Path) -> Result<()> {
    let (mut chunks, mut file) = (response.bytes_stream(), tokio::fs::File::from_std(file));
    while let Some(chunk) = chunks.next().await {
        file.write_all(&chunk.map_err(|error| unreachable(&error))?).await.doing("write", path)?;
    }
    file.flush().await.doing("write", path)
}

async fn body_of(path: &Path) -> Result<reqwest::Body> {
    let file = tokio::fs::File::open(path).await.doing("read", path)?;
    Ok(reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(file, 1 << 20)))
}

impl Remote {
    pub fn new(host: &str, key: Option<String>) -> Result<Self> {
        let key =
            key.ok_or_else(|| Error::invalid("a server needs a key").fix("give --key or NAPBOX_KEY"))?;
        let is_local = ["localhost", "127.", "[::1]"]
            .iter()
            .any(|name| host.trim_start_matches("http://").starts_with(name));
        let builder = Client::builder().tls_built_in_native_certs(host.starts_with("https://"));
        let (builder, base) = match host.strip_prefix("unix://") {
            Some(socket) => (builder.unix_socket(socket), "http://localhost".to_owned()),
            None if host.contains("://") => (builder, host.trim_end_matches('/').into()),
            None => (builder, format!("http://{host}")),
        };
        let client = if is_local { builder.no_proxy() } else { builder }
            .build()
            .map_err(|error| unreachable(&error))?;
        Ok(Self { client, base, key })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}/v1/{path}", self.base)).bearer_auth(self.key.trim())
    }

    /// A request about one sandbox or checkpoint. A valid name needs no escaping.
    fn about(&self, method: Method, area: &str, name: &str, rest: &str) -> Result<RequestBuilder> {
        check_name(name).map(|()| self.request(method, &format!("{area}/{name}{rest}")))
    }

    fn sandbox(&self, method: Method, name: &str, rest: &str) -> Result<RequestBuilder> {
        self.about(method, "sandboxes", name, rest)
    }
}

impl Backend for Remote {
    type Process = RemoteEvents;
    type Running = RemoteEvents;

    async fn converge(&self, name: &str, options: &Options, intent: Intent<'_>) -> Result<Converged> {
        let request = match intent {
            Intent::Update { force } => {
                self.sandbox(Method::PATCH, name, "")?.query(&[("force", force)]).json(options)
            }
            Intent::Create { force, replace, from } => self
                .sandbox(Method::PUT, name, "")?
                .query(&[("force", force), ("replace", replace)])
                .query(&[("from", from)])
                .json(options),
            Intent::Fork { of } => self.sandbox(Method::POST, of, "/fork")?.json(&json!({ "sandbox": name })),
        };
        let mut converged: Converged = fetch(request).await?;
        converged.warnings.drain(..).for_each(|warning| warn(&warning));
        Ok(converged)
    }

    async fn list(&self) -> Result<Vec<Info>> {
        fetch(self.request(Method::GET, "sandboxes")).await
    }

    async fn inspect(&self, name: &str) -> Result<Info> {
        fetch(self.sandbox(Method::GET, name, "")?).await
    }

    async fn touch(&self, name: &str) -> Result<()> {
        let response = send(self.sandbox(Method::POST, name, "/touch")?).await?;
        show_warnings(&response.json().await.unwrap_or_default());
        Ok(())
    }

    async fn stop(&self, name: &str) -> Result<()> {
        send(self.sandbox(Method::POST, name, "/stop")?).await.map(drop)
    }

    async fn remove(&self, name: &str) -> Result<()> {
        send(self.sandbox(Method::DELETE, name, "")?).await.map(drop)
    }

    /// A server's spares are its own affair.
    async fn remove_spares(&self) -> Result<()> {
        Ok(())
    }

    async fn spawn(&self, name: &str, command: Command) -> Result<RemoteEvents> {
        let request = self.sandbox(Method::POST, name, "/exec/stream")?.json(&ExecRequest::of(&command)?);
        RemoteEvents::open(self, request, command.cancel, Vec::new()).await
    }

    async fn detach(&self, name: &str, command: Command) -> Result<CommandId> {
        let answer: Value =
            fetch(self.sandbox(Method::POST, name, "/commands")?.json(&ExecRequest::of(&command)?)).await?;
        show_warnings(&answer);
        answer["id"].as_str().unwrap_or_default().parse()
    }

    async fn start(&self, run: Run) -> Result<RemoteEvents> {
        let request = self.request(Method::POST, "run/stream").json(&RunRequest::of(&run)?);
        RemoteEvents::open(self, request, run.command.cancel, run.outputs).await
    }

    async fn commands(&self, name: &str) -> Result<Vec<CommandSummary>> {
        fetch(self.sandbox(Method::GET, name, "/commands")?).await
    }

    async fn logs(&self, name: &str, id: CommandId, offset: u64, follow: bool) -> Result<RemoteEvents> {
        let request = self.sandbox(
            Method::GET,
            name,
            &format!("/commands/{id}/logs?encoding=base64&offset={offset}&follow={follow}"),
        )?;
        let mut events = RemoteEvents::open(self, request, None, Vec::new()).await?;
        events.awaits_exit = follow;
        Ok(events)
    }

    async fn kill(&self, name: &str, id: CommandId, signal: Option<i32>) -> Result<()> {
        send(self.sandbox(Method::POST, name, &format!("/commands/{id}/kill"))?.query(&[("signal", signal)]))
            .await
            .map(drop)
    }

    async fn copy_in(&self, name: &str, source: &Path, target: &Path) -> Result<()> {
        files::copy_in(self, name, source, target).await
    }

    async fn copy_out(&self, name: &str, source: &Path, target: &Path) -> Result<()> {
        files::copy_out(self, name, source, target).await
    }

    async fn capabilities(&self) -> Result<Vec<Capability>> {
        fetch(self.request(Method::GET, "capabilities")).await
    }

    async fn checkpoint(&self, name: &str, tag: &str) -> Result<Checkpoint> {
        fetch(self.about(Method::PUT, "checkpoints", tag, "")?.json(&json!({ "sandbox": name }))).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        fetch(self.request(Method::GET, "checkpoints")).await
    }

    async fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        send(self.about(Method::DELETE, "checkpoints", tag, "")?).await.map(drop)
    }

    async fn export(&self, tag: &str, file: std::fs::File) -> Result<()> {
        save(
            send(self.about(Method::GET, "checkpoints", tag, "/archive")?).await?,
            file,
            "the archive".as_ref(),
        )
        .await
    }

    async fn import(&self, path: &Path, tag: Option<&str>) -> Result<Checkpoint> {
        fetch(self.request(Method::POST, "checkpoints").query(&[("tag", tag)]).body(body_of(path).await?))
            .await
    }
}
