//! Commands and runs as JSON, and back.

use std::{collections::BTreeMap, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Encoding;
use crate::{
    Code, Command, Error, Language, Options, Place, Result, Run, Size, TerminalSize, Timeout,
    run::{Contents, RunInput},
};

/// The most of one stream that a server collects for one request.
const MAX_OUTPUT: Size = Size::mib(16);

/// A line for `sh -c`, or a program and its arguments.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a command is a string, or a list of strings")]
pub enum CommandLine {
    Shell(String),
    Argv(Vec<String>),
}

/// A command, and how to run it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExecRequest {
    /// Required, except in a run that has code.
    pub command: Option<CommandLine>,
    /// Variables for this command alone.
    pub env: BTreeMap<String, String>,
    /// Variables whose values show as `***` and are stored nowhere.
    pub secrets: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub timeout: Option<Timeout>,
    /// Standard input as text.
    pub stdin: Option<String>,
    /// Standard input as base64.
    pub stdin_base64: Option<String>,
    /// For a stream: keep standard input open, to be written through `/v1/inputs`.
    pub open_stdin: bool,
    /// Rows and columns, to run it on a terminal.
    #[schema(value_type = Option<Vec<u16>>, min_items = 2, max_items = 2)]
    pub terminal: Option<(u16, u16)>,
    /// How much of each stream to collect: 1 MiB by default, 16 MiB at most.
    pub max_output: Option<Size>,
    /// For a stream: how output is carried.
    pub encoding: Option<Encoding>,
}

/// A file, a symlink, or with neither contents nor target a folder.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct InputFile {
    pub path: String,
    pub text: Option<String>,
    pub base64: Option<String>,
    pub mode: Option<u32>,
    pub symlink: Option<String>,
}

/// One run: `code`, or else `exec.command`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunRequest {
    pub code: Option<String>,
    pub language: Option<Language>,
    /// The name under which the code runs, which errors show.
    pub filename: Option<String>,
    /// The folder that it runs from, if not the top of the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    pub args: Vec<String>,
    pub exec: ExecRequest,
    pub options: Options,
    /// Run in this named sandbox, creating it if need be.
    pub sandbox: Option<String>,
    /// Run in the session of the runtime.
    pub persistent: bool,
    /// Take a new container, never a warm one.
    pub fresh: bool,
    /// Written to the workspace first.
    pub files: Vec<InputFile>,
    /// Files, folders or globs to read afterwards.
    pub outputs: Vec<String>,
    /// For a stream: pause before the start and after the end, for file calls of any size.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pauses: bool,
}

pub fn decode_base64(text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD
        .decode(text)
        .map_err(|error| Error::invalid(format!("not base64: {error}")))
}

fn bytes_of(text: Option<String>, base64: Option<String>) -> Result<Option<Vec<u8>>> {
    match (text, base64) {
        (Some(_), Some(_)) => Err(Error::invalid("both text and base64 are given").fix("keep one")),
        (text, base64) => Ok(base64
            .as_deref()
            .map(decode_base64)
            .transpose()?
            .or(text.map(String::into_bytes))),
    }
}

fn text_of(bytes: impl Into<Vec<u8>>) -> Result<String> {
    String::from_utf8(bytes.into())
        .map_err(|_| Error::invalid("a server takes code and arguments in UTF-8 only"))
}

impl ExecRequest {
    pub fn into_command(self) -> Result<Command> {
        if self.command.is_none() {
            return Err(
                Error::invalid("no command is given").fix("set \"command\" to a string or a list")
            );
        }
        self.into_any_command()
    }

    fn into_any_command(self) -> Result<Command> {
        let mut command = match self.command {
            Some(CommandLine::Shell(line)) => Command::shell(line),
            Some(CommandLine::Argv(argv)) => Command::new(argv),
            None => Command::default(),
        };
        if self.max_output.is_some_and(|size| size > MAX_OUTPUT) {
            return Err(Error::invalid(format!("max_output is over {MAX_OUTPUT}"))
                .fix("stream the output instead"));
        }
        command.timeout = self.timeout;
        command.max_output = self.max_output;
        command.launch.stdin = self.open_stdin;
        command.launch.env.extend(self.env);
        for (name, value) in self.secrets {
            command = command.secret(name, value);
        }
        if let Some(bytes) = bytes_of(self.stdin, self.stdin_base64)? {
            command = command.stdin(bytes);
        }
        if let Some((rows, columns)) = self.terminal {
            command = command.terminal(TerminalSize { rows, columns });
        }
        Ok(command.cwd(self.cwd.unwrap_or_default()))
    }

    /// For a stream that carries the output byte for byte.
    pub fn of(command: &Command) -> Result<Self> {
        let launch = &command.launch;
        let (secrets, env) = launch
            .env
            .iter()
            .cloned()
            .partition(|(_, value)| launch.secrets.contains(value));
        let argv: Vec<String> = launch
            .argv
            .iter()
            .map(|word| text_of(&word[..]))
            .collect::<Result<_>>()?;
        Ok(Self {
            command: (!argv.is_empty()).then_some(CommandLine::Argv(argv)),
            env,
            secrets,
            cwd: Some(launch.cwd.clone()),
            timeout: command.timeout,
            open_stdin: launch.stdin,
            terminal: launch.terminal.map(|size| (size.rows, size.columns)),
            encoding: Some(Encoding::Base64),
            ..Self::default()
        })
    }
}

impl RunRequest {
    pub fn into_run(self) -> Result<Run> {
        let mut run = match (self.code, self.exec.command.is_some()) {
            (Some(source), false) => {
                let mut code = Code::new(source).args(self.args);
                if let Some(name) = self.filename {
                    code = code.named(name);
                }
                code.language = self.language;
                code.folder = self.folder.map(PathBuf::from);
                Run::code(code)
            }
            (None, true) => Run::default(),
            _ => {
                return Err(Error::invalid(
                    "a run needs exactly one of \"code\" and \"exec.command\"",
                ));
            }
        };
        run.command = self.exec.into_any_command()?;
        run.place = match (self.sandbox, self.persistent, self.fresh) {
            (None, false, false) => Place::Pooled,
            (None, false, true) => Place::Fresh,
            (None, true, false) => Place::Persistent,
            (Some(name), false, false) => Place::Named(name),
            _ => {
                return Err(Error::invalid(
                    "\"sandbox\", \"persistent\" and \"fresh\" exclude one another",
                ));
            }
        };
        for file in self.files {
            let contents = match (bytes_of(file.text, file.base64)?, file.symlink) {
                (Some(bytes), _) => Contents::File {
                    mode: file.mode.unwrap_or(0o644),
                    bytes: bytes.into(),
                },
                (None, Some(target)) => Contents::Symlink(target.into()),
                (None, None) => Contents::Folder,
            };
            run.inputs.push(RunInput {
                path: file.path.into(),
                contents,
            });
        }
        for path in self.outputs {
            run = run.fetch(path);
        }
        Ok(run.options(self.options))
    }

    /// Its files are left to the caller, for whom it pauses.
    pub fn of(run: &Run) -> Result<Self> {
        let show = |path: &PathBuf| path.display().to_string();
        let code = run.code.as_ref();
        let arguments = run.code.iter().flat_map(|code| &code.arguments);
        Ok(Self {
            code: code.map(|code| text_of(&code.source[..])).transpose()?,
            language: code.and_then(|code| code.language),
            filename: code.and_then(|code| code.name.as_ref()).map(show),
            args: arguments
                .map(|word| text_of(word.as_encoded_bytes()))
                .collect::<Result<_>>()?,
            exec: ExecRequest::of(&run.command)?,
            options: run.options.clone(),
            sandbox: if let Place::Named(name) = &run.place {
                Some(name.clone())
            } else {
                None
            },
            persistent: run.place == Place::Persistent,
            fresh: run.place == Place::Fresh,
            folder: code.and_then(|code| code.folder.as_ref()).map(show),
            pauses: !run.inputs.is_empty() || !run.outputs.is_empty(),
            ..Self::default()
        })
    }
}
