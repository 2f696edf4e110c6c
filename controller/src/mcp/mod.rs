//! `napbox mcp`: the library as tools for a model, on standard input and output.

mod render;

use std::time::Duration;

use rmcp::{
    RoleServer, ServerHandler, ServiceExt,
    handler::server::wrapper::Parameters,
    model::{CallToolResult, Implementation, ProgressNotificationParam, ServerCapabilities, ServerConfig},
    schemars::{self, JsonSchema},
    service::RequestContext,
    tool, tool_handler, tool_router,
};
use serde::Deserialize;

use crate::{
    Code, Command, Error, ErrorKind, Fleet, Language, Options, Place, Result, Run, Runtime, Workspace,
    api::{Policy, Warnings},
    error::blocking,
    fleet::Mode,
};

/// The model's sandboxes are kept apart from the user's own, which may have mounts and networks.
const TENANT: &str = "mcp";
/// Clients commonly give up on a call after a minute, unless they ask for progress and count from that.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(50);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Tools(Fleet);

/// What both kinds of run take.
#[derive(Deserialize, JsonSchema)]
struct Needs {
    /// Packages to install first, such as "numpy" or "lodash@4". A prefix of pip:, npm: or system: picks the manager.
    #[serde(default)]
    packages: Vec<String>,
    /// Hosts that the code may reach over HTTP and HTTPS, such as "*.example.com". By default there is no network.
    /// A named sandbox keeps its list until another is given.
    #[serde(default)]
    allow_hosts: Vec<String>,
    /// An image with more tools: "media" has ffmpeg and libvips, "browser" has Chromium and Playwright.
    runtime: Option<String>,
    /// Seconds until it is killed.
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
    /// The source. Print what you want to see.
    code: String,
    /// "python" (the default), "node" for JavaScript, "bun" or "deno" for TypeScript, or "bash".
    language: Option<String>,
    /// The name of a sandbox in which files, packages and environment variables are kept between calls; a program's own
    /// variables never are. It keeps the runtime of its first use. With no name, nothing is kept.
    sandbox: Option<String>,
    /// Files that the code writes and that you want back, such as "plot.png". Pictures come back as images.
    #[serde(default)]
    outputs: Vec<String>,
    #[serde(flatten)]
    needs: Needs,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// The sandbox's name. It is created on first use, with Python, Node.js, git and curl.
    sandbox: String,
    /// A line for sh, run in /workspace.
    command: String,
    #[serde(flatten)]
    needs: Needs,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    #[serde(flatten)]
    at: Location,
}

#[derive(Deserialize, JsonSchema)]
struct Location {
    /// The sandbox's name.
    sandbox: String,
    /// A path relative to /workspace. By default, /workspace itself.
    #[serde(default)]
    path: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    #[serde(flatten)]
    at: Location,
    /// How many bytes of a text file to skip, to read on where the last call stopped.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    #[serde(flatten)]
    at: Location,
    /// The text that replaces the file's contents.
    content: String,
}

impl Needs {
    fn apply(self, run: Run) -> Result<Run> {
        let options = Options {
            install: self.packages.iter().map(|package| package.parse()).collect::<Result<_>>()?,
            allow: self
                .allow_hosts
                .iter()
                .map(|host| host.parse().map_err(Error::invalid))
                .collect::<Result<_>>()?,
            runtime: self.runtime.map(|runtime| runtime.parse()).transpose()?.or(run.options.runtime),
            ..Options::new()
        };
        let timeout = self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Ok(timeout
            .into_iter()
            .fold(run.options(options), |run, timeout| run.with(|command| command.timeout(timeout))))
    }
}

impl Tools {
    fn policy(&self) -> Policy<'_> {
        Policy { fleet: &self.0, trusted: false }
    }

    async fn run(&self, run: Result<Run>, context: RequestContext<RoleServer>) -> CallToolResult {
        let (fleet, warnings) = Warnings::of(&self.0);
        let ran = async {
            let (run, _reservation) = self.policy().run(run?).await?;
            fleet.run(run.with(|it| it.max_output(render::COLLECTED).cancel_on(context.ct.clone()))).await
        };
        let ran = tokio::select! {
            ran = ran => ran,
            never = report_progress(&context) => match never {},
        };
        render::result(ran.map(|ran| render::ran(&ran, &warnings.take())))
    }

    async fn files(
        &self,
        sandbox: &str,
        work: impl FnOnce(Workspace) -> Result<render::Blocks> + Send + 'static,
    ) -> CallToolResult {
        let done = async {
            let workspace = self
                .0
                .sandbox(sandbox)
                .await
                .map_err(|error| error.fix("write a file or run a command in it first"))?
                .workspace()?;
            blocking(move || work(workspace)).await
        };
        render::result(done.await)
    }
}

/// Says that a call is still under way, if the client has asked to be told.
async fn report_progress(context: &RequestContext<RoleServer>) -> std::convert::Infallible {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    let began = std::time::Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        let progress = ProgressNotificationParam::new(token.clone(), began.elapsed().as_secs_f64());
        let _ = context.peer.notify_progress(progress).await;
    }
}

#[tool_router]
impl Tools {
    #[tool(
        description = "Run Python, JavaScript, TypeScript or Bash code in an isolated sandbox, and return its output and exit code. \
        There is no network unless hosts are allowed, but packages can always be installed. The timeout is 30 seconds by default."
    )]
    async fn run_code(
        &self,
        Parameters(it): Parameters<RunCode>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        let run = || {
            let language: Option<Language> = it
                .language
                .map(|name| {
                    name.to_lowercase().replace("javascript", "node").replace("typescript", "bun").parse()
                })
                .transpose()?;
            let mut run = Run::code(Code::new(it.code).language(language.unwrap_or(Language::Python)));
            if let Some(name) = it.sandbox {
                // A new one gets what run_command would give it, so that the two tools can share it.
                let is_general = !matches!(language, Some(Language::Bun | Language::Deno))
                    && !self.0.sandbox_names().contains(&name);
                (run.options.runtime, run.place) =
                    (is_general.then_some(Runtime::NodePython), Place::Named(name));
            }
            it.needs.apply(it.outputs.into_iter().fold(run, Run::fetch))
        };
        self.run(run(), context).await
    }

    #[tool(
        description = "Run a shell command in a named sandbox, and return its output and exit code. Files in /workspace and $HOME \
        are kept between calls, and a process started with & lives on. The timeout is 50 seconds by default."
    )]
    async fn run_command(
        &self,
        Parameters(it): Parameters<RunCommand>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        let timeout = self.0.settings().policy_timeout.min(COMMAND_TIMEOUT.into());
        self.run(
            it.needs.apply(
                Run::command(Command::shell(it.command).timeout(timeout)).place(Place::Named(it.sandbox)),
            ),
            context,
        )
        .await
    }

    #[tool(
        description = "Read a file from a sandbox's workspace. A picture comes back as an image, and long text in parts.",
        annotations(read_only_hint = true)
    )]
    async fn read_file(&self, Parameters(ReadFile { at, offset }): Parameters<ReadFile>) -> CallToolResult {
        self.files(&at.sandbox, move |files| render::file(files.open(&at.path)?, &at.path, offset)).await
    }

    #[tool(
        description = "Write a text file in a sandbox's workspace, making missing folders. The sandbox is created on first use."
    )]
    async fn write_file(
        &self,
        Parameters(WriteFile { at, content }): Parameters<WriteFile>,
    ) -> CallToolResult {
        let ready = async {
            if self.0.sandbox(&at.sandbox).await.is_err_and(|error| error.kind == ErrorKind::NotFound) {
                let _reservation = self.policy().room_for(&at.sandbox)?;
                self.0
                    .converge(&at.sandbox, &self.policy().options(Options::new())?, Mode::Amend, false)
                    .await?;
            }
            Ok(())
        };
        if let Err(error) = ready.await {
            return render::result(Err(error));
        }
        self.files(&at.sandbox, move |files| {
            files.write(&at.path, &content).map(|()| render::text(format!("Wrote {} bytes.", content.len())))
        })
        .await
    }

    #[tool(description = "List a folder of a sandbox's workspace.", annotations(read_only_hint = true))]
    async fn list_files(&self, Parameters(ListFiles { at }): Parameters<ListFiles>) -> CallToolResult {
        self.files(&at.sandbox, move |files| Ok(render::listing(&files.list(&at.path)?))).await
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("napbox", env!("CARGO_PKG_VERSION")))
            .with_instructions("Sandboxes for running code. They stop by themselves when idle, and come back with their files when next used.")
    }
}

/// Serves one client until it closes standard input.
pub async fn serve(fleet: &Fleet) -> Result<()> {
    let failed = |error: &dyn std::fmt::Display| {
        Error::invalid(format!("the MCP session failed: {error}")).fix("have an MCP client start this")
    };
    let service = Tools(fleet.confined_tenant(TENANT)?)
        .serve(rmcp::transport::stdio())
        .await
        .map_err(|error| failed(&error))?;
    service.waiting().await.map(drop).map_err(|error| failed(&error))
}
