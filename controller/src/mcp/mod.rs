//! `napbox mcp`: the service as tools for a model, on standard input and output.

mod arguments;
mod render;

use std::{convert::Infallible, fmt::Display, time::Duration};

use rmcp::{
    RoleServer, ServerHandler, ServiceExt,
    handler::server::wrapper::Parameters,
    model::{
        CallToolResult, Implementation, ProgressNotificationParam, ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
    tool, tool_handler, tool_router,
};

use self::arguments::{ListFiles, ReadFile, RunCode, RunCommand, WriteFile};
use crate::{
    Code, Command, Error, ErrorKind, Files, Fleet, Language, Place, Ran, Result, Run, Runtime,
    service::{Creation, Guarded, Intent, Local, Policy, Quota, Service, if_found, wire::Warnings},
};

/// The model's sandboxes are kept apart from the user's own, which may have mounts and networks.
const TENANT: &str = "mcp";
/// Clients commonly give up on a call after a minute, unless they ask for progress and count from
/// that.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(50);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Tools {
    service: Guarded<Local>,
}

impl Tools {
    /// The service for one call, whose warnings go to `warnings`.
    fn warning_to(&self, warnings: &Warnings) -> Guarded<Local> {
        let fleet = self
            .service
            .inner
            .0
            .clone()
            .with_notices(warnings.listener());
        Guarded {
            inner: Local(fleet),
            ..self.service.clone()
        }
    }

    async fn run(&self, run: Result<Run>, context: RequestContext<RoleServer>) -> CallToolResult {
        let warnings = Warnings::default();
        let to_the_end = async {
            let run = run?.with(|command| {
                command
                    .max_output(render::COLLECTED)
                    .cancel_on(context.ct.clone())
            });
            let mut execution = self.warning_to(&warnings).start(run).await?;
            let output = execution.collect().await?;
            let ran = Ran {
                output,
                fetched: execution.finish().await?,
            };
            Ok(render::ran(&ran, &warnings.take()))
        };
        tokio::select! {
            blocks = to_the_end => render::result(blocks),
            never = report_progress(&context) => match never {},
        }
    }

    async fn with_files(
        &self,
        sandbox: &str,
        work: impl AsyncFnOnce(Files) -> Result<render::Blocks>,
    ) -> CallToolResult {
        let warnings = Warnings::default();
        let files = self
            .warning_to(&warnings)
            .files(sandbox)
            .await
            .map_err(|error| match error.kind {
                ErrorKind::NotFound => error.fix("write a file or run a command in it first"),
                _ => error,
            });
        let blocks = match files {
            Ok(files) => work(files).await,
            Err(error) => Err(error),
        };
        render::result(blocks.map(|blocks| {
            [
                blocks,
                warnings.take().into_iter().flat_map(render::text).collect(),
            ]
            .concat()
        }))
    }

    async fn code_run(&self, arguments: RunCode) -> Result<Run> {
        let language = match arguments.language {
            Some(name) => name
                .to_lowercase()
                .replace("javascript", "node")
                .replace("typescript", "bun")
                .parse()?,
            None => Language::Python,
        };
        let mut run = Run::code(Code::new(arguments.code).language(language));
        if let Some(name) = arguments.sandbox {
            // A new one gets what run_command would give it, so that the two tools can share it.
            if Runtime::NodePython.languages().contains(&language)
                && !self.service.names().await?.contains(&name)
            {
                run.options.runtime = Some(Runtime::NodePython);
            }
            run.place = Place::Named(name);
        }
        for path in arguments.outputs {
            run = run.fetch(path);
        }
        arguments.needs.apply(run)
    }

    async fn create_if_missing(&self, name: &str) -> Result<()> {
        if if_found(self.service.spec(name).await)?.is_none() {
            self.service
                .converge(name, Intent::Create(Creation::default()))
                .await?;
        }
        Ok(())
    }
}

/// Says that a call is still under way, if the client has asked to be told.
async fn report_progress(context: &RequestContext<RoleServer>) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else {
        return std::future::pending().await;
    };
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
        description = "Run Python, JavaScript, TypeScript or Bash code in an isolated sandbox, and \
        return its output and exit code. There is no network unless hosts are allowed, but packages \
        can always be installed. The timeout is 30 seconds by default."
    )]
    async fn run_code(
        &self,
        Parameters(arguments): Parameters<RunCode>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        self.run(self.code_run(arguments).await, context).await
    }

    #[tool(
        description = "Run a shell command in a named sandbox, and return its output and exit code. \
        Files in /workspace and $HOME are kept between calls, and a process started with & lives on. \
        The timeout is 50 seconds by default."
    )]
    async fn run_command(
        &self,
        Parameters(arguments): Parameters<RunCommand>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        let timeout = self
            .service
            .inner
            .0
            .settings()
            .policy_timeout
            .min(COMMAND_TIMEOUT.into());
        let command = Command::shell(arguments.command).timeout(timeout);
        let run = Run::command(command).place(Place::Named(arguments.sandbox));
        self.run(arguments.needs.apply(run), context).await
    }

    #[tool(
        description = "Read a file of a sandbox's. A picture comes back as an image, and long text in parts.",
        annotations(read_only_hint = true)
    )]
    async fn read_file(
        &self,
        Parameters(ReadFile { at, offset }): Parameters<ReadFile>,
    ) -> CallToolResult {
        self.with_files(&at.sandbox, async |files| {
            render::file(&files, &at.path, offset).await
        })
        .await
    }

    #[tool(
        description = "Write a text file in a sandbox, making missing folders. The sandbox is \
        created on first use."
    )]
    async fn write_file(
        &self,
        Parameters(WriteFile { at, content }): Parameters<WriteFile>,
    ) -> CallToolResult {
        if let Err(error) = self.create_if_missing(&at.sandbox).await {
            return render::result(Err(error));
        }
        let write = async |files: Files| {
            files.write(&at.path, &content).await?;
            Ok(render::text(format!("Wrote {} bytes.", content.len())))
        };
        self.with_files(&at.sandbox, write).await
    }

    #[tool(
        description = "List a folder of a sandbox's, or find files by a glob.",
        annotations(read_only_hint = true)
    )]
    async fn list_files(
        &self,
        Parameters(ListFiles { at, glob }): Parameters<ListFiles>,
    ) -> CallToolResult {
        let list = async |files: Files| match &glob {
            Some(glob) => Ok(render::listing(
                &files.glob(&at.path, glob).await?,
                "Nothing matches.",
            )),
            None => Ok(render::listing(
                &files.list(&at.path).await?,
                "The folder is empty.",
            )),
        };
        self.with_files(&at.sandbox, list).await
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        let instructions = "Sandboxes for running code. They stop by themselves when idle, and come back \
            with their files when next used.";
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("napbox", env!("CARGO_PKG_VERSION")))
            .with_instructions(instructions)
    }
}

fn session_failed(cause: impl Display) -> Error {
    Error::invalid(format!("the MCP session failed: {cause}")).fix("have an MCP client start this")
}

/// Serves one client until it closes standard input.
pub async fn serve(fleet: &Fleet) -> Result<()> {
    let service = Guarded {
        inner: Local(fleet.confined_tenant(TENANT)?),
        policy: Some(Policy(fleet.settings().clone().into())),
        quota: Quota::new(fleet.settings()),
    };
    let session = Tools { service }
        .serve(rmcp::transport::stdio())
        .await
        .map_err(session_failed)?;
    session.waiting().await.map(drop).map_err(session_failed)
}
