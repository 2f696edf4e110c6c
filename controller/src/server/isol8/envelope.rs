//! isol8's request, and what it means in napbox's terms. Unknown keys are ignored.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use napbox_files::paths;
use serde::{Deserialize, Deserializer, de};

use super::sessions::{self, Fixed};
use crate::{
    Code, Command, Cpus, Error, ErrorKind, HostRule, Language, Network, Options, Package, Place,
    Result, Run, Size,
    run::CODE_TIMEOUT,
    server::{caller::Caller, tenants::Tenant},
    service::Ticket,
    spec::{WORKSPACE, WORKSPACE_ALIAS},
};

const MAX_OUTPUT: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Envelope {
    request: Request,
    options: Option<Settings>,
    session_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    runtime: String,
    code: Option<String>,
    cmd: Option<String>,
    code_url: Option<String>,
    install_packages: Option<Vec<String>>,
    stdin: Option<String>,
    file_extension: Option<String>,
    timeout_ms: Option<f64>,
    env: Option<BTreeMap<String, String>>,
    files: Option<BTreeMap<String, Contents>>,
    output_paths: Option<Vec<String>>,
    setup_script: Option<String>,
    workdir: Option<String>,
}

/// Text, or a Node.js `Buffer` as `JSON.stringify` writes it.
struct Contents(Vec<u8>);

/// An untagged enum would first copy the buffer's numbers, at 32 bytes each.
impl<'de> Deserialize<'de> for Contents {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Buffer {
            data: Vec<u8>,
        }
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Contents;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("text or a Buffer")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Contents, E> {
                Ok(Contents(text.into()))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Contents, A::Error> {
                Buffer::deserialize(de::value::MapAccessDeserializer::new(map))
                    .map(|buffer| Contents(buffer.data))
            }
        }

        deserializer.deserialize_any(Either)
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    network: Option<String>,
    network_filter: Option<Filter>,
    timeout_ms: Option<f64>,
    memory_limit: Option<String>,
    cpu_limit: Option<Cpus>,
    pids_limit: Option<u32>,
    readonly_root_fs: Option<bool>,
    max_output_size: Option<usize>,
    secrets: Option<BTreeMap<String, String>>,
    image: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Filter {
    whitelist: Vec<String>,
    blacklist: Vec<String>,
}

pub struct Execution {
    pub run: Run,
    pub setup: Option<Command>,
    pub session: Option<String>,
    pub runtime: Language,
    pub max_output: usize,
    pub ticket: Ticket,
}

/// Only a whole answer has a place for files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answering {
    AtOnce,
    AsStream,
}

/// One of isol8's paths, all of which are in the workspace, as a relative one that starts with `.`.
pub(super) fn in_workspace(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    let below = path
        .strip_prefix(WORKSPACE_ALIAS)
        .or_else(|_| path.strip_prefix(WORKSPACE))
        .unwrap_or(path);
    let Some(plain) = paths::plain(below) else {
        let error = Error::new(
            ErrorKind::OutsideWorkspace,
            format!("{text} leads outside the workspace"),
        );
        return Err(error.fix("give a path below /sandbox, with no '..'"));
    };
    Ok(Path::new(".").join(plain))
}

impl Settings {
    fn options(&self, widest: Network) -> Result<Options> {
        let mut options = Options {
            cpus: self.cpu_limit,
            pids: self.pids_limit,
            read_only: self.readonly_root_fs,
            ..Options::new()
        };
        // isol8's own images are its runtimes.
        options.image = self
            .image
            .clone()
            .filter(|image| !image.starts_with("isol8:"));
        if let Some(text) = &self.memory_limit {
            let size = text.parse::<Size>().or_else(|_| format!("{text}b").parse());
            options.memory = Some(size.map_err(|_| {
                Error::invalid(format!("Invalid memory limit format: {text:?}"))
                    .fix("write it like 512m")
            })?);
        }
        let rules = |patterns: &[String]| {
            patterns
                .iter()
                .map(|it| format!("/{it}/").parse().map_err(Error::invalid))
                .collect::<Result<Vec<HostRule>>>()
        };
        let anything = || "*".parse().into_iter().collect();
        match (self.network.as_deref().unwrap_or("none"), widest) {
            ("none", _) | ("host", Network::None) => {}
            ("host", Network::Open) => options.network = Some(Network::Open),
            ("host", Network::Filtered) => options.allow = anything(),
            ("filtered", _) => {
                let unfiltered = Filter::default();
                let Filter {
                    whitelist,
                    blacklist,
                } = self.network_filter.as_ref().unwrap_or(&unfiltered);
                options.allow = if whitelist.is_empty() {
                    anything()
                } else {
                    rules(whitelist)?
                };
                options.deny = rules(blacklist)?;
            }
            (other, _) => {
                return Err(Error::invalid(format!("Unknown network mode: {other:?}"))
                    .fix("use none, host or filtered"));
            }
        }
        Ok(options)
    }
}

impl Settings {
    /// A session's first execution fixes its runtime and options. Returns the options that are
    /// left.
    async fn join_session(
        &mut self,
        tenant: &Tenant,
        id: &str,
        runtime: Language,
        mut options: Options,
    ) -> Result<Options> {
        let name = sessions::name_of(id)?;
        match sessions::fixed(tenant, &name).await {
            Some(Fixed { runtime: fixed, .. }) if fixed != runtime => {
                return Err(Error::invalid(format!(
                    "Cannot switch runtime from \"{fixed}\" to \"{runtime}\""
                )));
            }
            Some(fixed) => {
                options = Options::new();
                self.timeout_ms = fixed.timeout_ms;
                self.max_output_size = fixed.max_output;
            }
            None => {
                let fixed = Fixed {
                    runtime,
                    timeout_ms: self.timeout_ms,
                    max_output: self.max_output_size,
                };
                options.labels = sessions::labels(id, fixed);
            }
        }
        self.secrets = sessions::remember_secrets(tenant, &name, self.secrets.take())?;
        Ok(options)
    }
}

fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.trim().is_empty())
}

impl Request {
    /// isol8 passes code inline only in the plainest case, and programs can tell.
    fn take_code(&mut self, runtime: Language, may_be_inline: bool) -> Result<Code> {
        let source = match (
            given(self.code.take()),
            given(self.cmd.take()),
            given(self.code_url.take()),
        ) {
            (Some(source), None, None) => source,
            (None, Some(line), None) => return Ok(Code::new(line).language(Language::Bash)),
            (None, None, Some(_)) => {
                return Err(Error::invalid("Remote code fetching is disabled")
                    .fix("send the source as code"));
            }
            (None, None, None) => {
                return Err(Error::invalid(
                    "The request must include exactly one of code, cmd and codeUrl",
                ));
            }
            _ => {
                return Err(Error::invalid(
                    "code, cmd and codeUrl are mutually exclusive",
                ));
            }
        };
        let code = Code::new(source).language(runtime);
        let has_extras = self.stdin.is_some()
            || self.files.is_some()
            || self.output_paths.is_some()
            || self.install_packages.is_some();
        let is_plain = may_be_inline && runtime != Language::Deno && !has_extras;
        let extension = match (&self.file_extension, runtime) {
            (Some(extension), _) => extension,
            (None, _) if is_plain => return Ok(code),
            (None, Language::Python) => ".py",
            (None, Language::Node) => ".mjs",
            (None, Language::Bun) => ".ts",
            (None, Language::Deno) => ".mts",
            (None, Language::Bash) => ".sh",
        };
        Ok(code.named(format!("exec{extension}")))
    }

    /// What the code and the setup script share.
    fn command(&self, settings: &Settings) -> Result<Command> {
        let mut command = Command::default();
        if let Some(millis) = self.timeout_ms.or(settings.timeout_ms) {
            let timeout = Duration::try_from_secs_f64(millis / 1000.0);
            command =
                command.timeout(timeout.map_err(|_| Error::invalid("timeoutMs is out of range"))?);
        }
        for (name, value) in settings.secrets.iter().flatten() {
            command = command.secret(name, value);
        }
        for (name, value) in self.env.iter().flatten() {
            command = command.env(name, value);
        }
        Ok(command)
    }

    fn in_working_folder(&self, command: Command) -> Result<Command> {
        let below = in_workspace(self.workdir.as_deref().unwrap_or("."));
        let below =
            below.map_err(|_| Error::invalid("Working directory must be inside /sandbox"))?;
        let shown: PathBuf = Path::new(WORKSPACE_ALIAS)
            .join(&below)
            .components()
            .collect();
        Ok(command
            .env("PWD", shown.display().to_string())
            .cwd(below.display().to_string()))
    }
}

impl Envelope {
    /// Also waits for its turn.
    pub async fn into_execution(self, caller: &Caller, answering: Answering) -> Result<Execution> {
        let mut request = self.request;
        let mut settings = self.options.unwrap_or_default();
        let session = self.session_id.filter(|id| !id.is_empty());
        let runtime: Language = request.runtime.parse().map_err(|_| {
            Error::invalid(format!("Unknown runtime: {:?}", request.runtime))
                .fix("this server has python, node, bun, deno and bash")
        })?;
        let mut run = Run::code(
            request.take_code(runtime, answering == Answering::AtOnce && session.is_none())?,
        );

        run.options = settings.options(caller.tenant.widest_network())?;
        if run.options.image.is_none() {
            run.options.runtime = Some(runtime.runtime());
        }
        if let Some(id) = &session {
            run.options = settings
                .join_session(&caller.tenant, id, runtime, run.options)
                .await?;
            run.place = Place::Named(sessions::name_of(id)?);
            run.forgets_variables = true;
        }
        for package in request.install_packages.iter().flatten() {
            run.options
                .install
                .push(package.parse::<Package>()?.or_from(runtime.manager()));
        }
        for (path, Contents(bytes)) in request.files.take().unwrap_or_default() {
            run = run.file(in_workspace(&path)?, bytes);
        }
        for path in request.output_paths.iter().flatten() {
            if answering == Answering::AtOnce && in_workspace(path).is_ok() {
                run = run.fetch(path);
            }
        }

        let command = request.command(&settings)?;
        run.command = request.in_working_folder(command.clone())?;
        if let Some(text) = request.stdin {
            run.command = run.command.stdin(text);
        }
        let (run, ticket) = caller.service.admit_run(run).await?;
        let timeout = run.command.timeout.unwrap_or(CODE_TIMEOUT.into());
        let setup = given(request.setup_script)
            .map(|script| command.script("bash", script.into()).timeout(timeout));
        let max_output = settings.max_output_size.unwrap_or(1 << 20).min(MAX_OUTPUT);
        Ok(Execution {
            run,
            setup,
            session,
            runtime,
            max_output,
            ticket,
        })
    }
}
