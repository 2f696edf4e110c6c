//! isol8's request, and what it means in napbox's terms. Unknown keys are ignored.

use std::{collections::BTreeMap, path::Path, time::Duration};

use serde::{Deserialize, Deserializer, de};

use super::sessions::{self, Fixed};
use crate::{
    Code, Command, Cpus, Error, HostRule, Language, Network, Options, Place, Result, Run, Size,
    api::Reservation, code::stage::CODE_TIMEOUT, sandbox::relative, server::tenants::Tenant,
    spec::WORKSPACE_ALIAS,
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
        options.image = self.image.clone().filter(|image| !image.starts_with("isol8:"));
        if let Some(text) = &self.memory_limit {
            let size = text.parse::<Size>().or_else(|_| format!("{text}b").parse());
            options.memory = Some(size.map_err(|_| {
                Error::invalid(format!("Invalid memory limit format: {text:?}")).fix("write it like 512m")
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
                let Filter { whitelist, blacklist } = self
                    .network_filter
                    .as_ref()
                    .unwrap_or(const { &Filter { whitelist: Vec::new(), blacklist: Vec::new() } });
                (options.allow, options.deny) =
                    (if whitelist.is_empty() { anything() } else { rules(whitelist)? }, rules(blacklist)?);
            }
            (other, _) => {
                return Err(Error::invalid(format!("Unknown network mode: {other:?}"))
                    .fix("use none, host or filtered"));
            }
        }
        Ok(options)
    }
}

impl Envelope {
    pub async fn into_execution(
        self,
        tenant: &Tenant,
        with_outputs: bool,
    ) -> Result<(Execution, Option<Reservation>)> {
        let (request, mut settings, session) =
            (self.request, self.options.unwrap_or_default(), self.session_id.filter(|id| !id.is_empty()));
        let runtime: Language = request.runtime.parse().map_err(|_| {
            Error::invalid(format!("Unknown runtime: {:?}", request.runtime))
                .fix("this server has python, node, bun, deno and bash")
        })?;
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let mut run = match (given(request.code), given(request.cmd), given(request.code_url)) {
            (Some(source), None, None) => {
                // isol8 passes code inline only in the plainest case, and programs can tell.
                let extras = [
                    request.stdin.is_some(),
                    request.files.is_some(),
                    request.output_paths.is_some(),
                    request.install_packages.is_some(),
                ];
                let is_plain =
                    with_outputs && session.is_none() && runtime != Language::Deno && !extras.contains(&true);
                let usual = [".py", ".mjs", ".ts", ".mts", ".sh"][runtime as usize];
                let name = request
                    .file_extension
                    .or((!is_plain).then(|| usual.into()))
                    .map(|extension| format!("exec{extension}"));
                Run::code(name.into_iter().fold(Code::new(source), Code::named).language(runtime))
            }
            (None, Some(line), None) => Run::code(Code::new(line).language(Language::Bash)),
            (None, None, Some(_)) => {
                return Err(Error::invalid("Remote code fetching is disabled").fix("send the source as code"));
            }
            (None, None, None) => {
                return Err(Error::invalid("The request must include exactly one of code, cmd and codeUrl"));
            }
            _ => return Err(Error::invalid("code, cmd and codeUrl are mutually exclusive")),
        };
        let mut options = settings.options(tenant.widest_network())?;
        options.runtime = Some(runtime.runtime()).filter(|_| options.image.is_none());
        if let Some(id) = &session {
            let name = sessions::name_of(id)?;
            // A session's first execution fixes its runtime and options.
            match sessions::fixed(tenant, &name).await {
                Some(Fixed { runtime: fixed, .. }) if fixed != runtime => {
                    return Err(Error::invalid(format!(
                        "Cannot switch runtime from \"{fixed}\" to \"{runtime}\""
                    )));
                }
                Some(fixed) => {
                    (options, settings.timeout_ms, settings.max_output_size) =
                        (Options::new(), fixed.timeout_ms, fixed.max_output)
                }
                None => {
                    options.labels = sessions::labels(
                        id,
                        Fixed {
                            runtime,
                            timeout_ms: settings.timeout_ms,
                            max_output: settings.max_output_size,
                        },
                    )
                }
            }
            settings.secrets = sessions::remember_secrets(tenant, &name, settings.secrets)?;
            (run.place, run.forgets_variables) = (Place::Named(name), true);
        }
        for package in request.install_packages.unwrap_or_default() {
            options.install.push(package.parse::<crate::Package>()?.or_from(runtime.manager()));
        }
        for (path, Contents(bytes)) in request.files.unwrap_or_default() {
            run = run.file(path, bytes);
        }
        let readable = request
            .output_paths
            .into_iter()
            .flatten()
            .filter(|path| with_outputs && relative(path.as_ref()).is_ok());
        run = readable.fold(run, Run::fetch).options(options);

        let millis = request
            .timeout_ms
            .or(settings.timeout_ms)
            .map(|millis| Duration::try_from_secs_f64(millis / 1000.0));
        let mut command = Command {
            timeout: millis
                .transpose()
                .map_err(|_| Error::invalid("timeoutMs is out of range"))?
                .map(Into::into),
            ..Command::default()
        };
        command = settings
            .secrets
            .into_iter()
            .flatten()
            .fold(command, |command, (name, value)| command.secret(name, value));
        command = request
            .env
            .into_iter()
            .flatten()
            .fold(command, |command, (name, value)| command.env(name, value));
        let workdir = relative(request.workdir.as_deref().unwrap_or(".").as_ref())
            .map_err(|_| Error::invalid("Working directory must be inside /sandbox"))?;
        let workdir: std::path::PathBuf = Path::new(WORKSPACE_ALIAS).join(workdir).components().collect();
        run.command = command
            .clone()
            .env("PWD", workdir.display().to_string())
            .cwd(relative(&workdir)?.display().to_string());
        run.command = request.stdin.into_iter().fold(run.command, Command::stdin);
        let (run, reservation) = tenant.policy().run(run).await?;
        let setup = given(request.setup_script).map(|script| Command {
            timeout: run.command.timeout.or(Some(CODE_TIMEOUT.into())),
            ..command.script("bash", script.into())
        });
        Ok((
            Execution {
                run,
                setup,
                session,
                runtime,
                max_output: settings.max_output_size.unwrap_or(1 << 20).min(MAX_OUTPUT),
            },
            reservation,
        ))
    }
}
