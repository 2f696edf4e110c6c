//! A command to run, before it runs.

use std::{
    ffi::OsString, fmt, os::unix::ffi::OsStringExt, path::Path, str::FromStr, time::Duration,
};

use bytes::Bytes;
use napbox_protocol::{
    control::wall_clock,
    frame,
    messages::{CommandInfo, Input, Launch, TerminalSize},
};
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Error, ErrorKind, Result},
    spec::{Size, Timeout, WORKSPACE, as_text, check_variable, schema},
};

const LABEL_CHARS: usize = 60;
/// Linux's limit on one argument.
const MAX_ARGUMENT: usize = (128 << 10) - 1;

/// Names a command within its sandbox. As text: eight hexadecimal digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CommandId(pub(crate) u32);

impl fmt::Display for CommandId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl FromStr for CommandId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        u32::from_str_radix(text.trim(), 16).map(Self).map_err(|_| {
            Error::invalid(format!("{text:?} is not a command's id"))
                .fix("`napbox ps NAME` lists them")
        })
    }
}

as_text!(CommandId);
schema!(CommandId => |it| it.pattern(Some("^[0-9a-f]{8}$")));

/// What to run, and how. By default it has no timeout and empty input, and starts in the workspace.
#[derive(Clone, Default)]
#[must_use]
pub struct Command {
    pub(crate) launch: Launch,
    pub(crate) label: String,
    pub(crate) timeout: Option<Timeout>,
    pub(crate) input: Option<Bytes>,
    pub(crate) max_output: Option<Size>,
    pub(crate) cancel: Option<CancellationToken>,
}

impl Command {
    /// A program and its arguments, run as they are.
    pub fn new(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::default().argv(argv)
    }

    /// A line for `sh -c`.
    pub fn shell(script: impl Into<OsString>) -> Self {
        Self::default().script("sh", script.into())
    }

    /// Has `shell` run a script. One that is too long for one argument is passed in several.
    pub(crate) fn script(self, shell: &str, script: OsString) -> Self {
        let label = String::from_utf8_lossy(
            &script.as_encoded_bytes()[..script.len().min(frame::MAX_PAYLOAD)],
        )
        .into_owned();
        let mut argv = vec![shell.into(), "-c".into()];
        if script.len() <= MAX_ARGUMENT {
            argv.extend(
                script
                    .as_encoded_bytes()
                    .starts_with(b"-")
                    .then(|| "--".into()),
            );
            argv.push(script);
        } else {
            let parts = script.as_encoded_bytes().chunks(MAX_ARGUMENT);
            let joined: String = (1..=parts.len())
                .map(|number| format!("${{{number}}}"))
                .collect();
            argv.extend([format!(r#"eval "set --; {joined}""#).into(), shell.into()]);
            argv.extend(parts.map(|part| OsString::from_vec(part.into())));
        }
        Self {
            label,
            ..self.argv(argv)
        }
    }

    pub(crate) fn argv(mut self, argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let argv: Vec<Vec<u8>> = argv
            .into_iter()
            .map(|argument| argument.into().into_vec())
            .collect();
        self.label = String::from_utf8_lossy(&argv.join(&b' ')).into_owned();
        self.launch.argv = argv;
        self
    }

    /// Sets a variable for this command alone.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.launch.env.push((name.into(), value.into()));
        self
    }

    /// Sets a variable whose value shows as `***` in the output and is stored nowhere. The command
    /// can read it.
    pub fn secret(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let value = value.into();
        self.launch.secrets.push(value.clone());
        self.env(name, value)
    }

    /// Sets the working folder. A relative one is below the workspace.
    pub fn cwd(mut self, folder: impl Into<String>) -> Self {
        self.launch.cwd = folder.into();
        self
    }

    /// Kills the command's whole tree after this long.
    pub fn timeout(self, timeout: impl Into<Timeout>) -> Self {
        Self {
            timeout: Some(timeout.into()),
            ..self
        }
    }

    /// Gives it these bytes as standard input.
    pub fn stdin(self, bytes: impl Into<Bytes>) -> Self {
        Self {
            input: Some(bytes.into()),
            ..self.piped_stdin()
        }
    }

    /// Keeps its standard input open, to be written through [`crate::Process::input`].
    pub fn piped_stdin(mut self) -> Self {
        self.launch.stdin = true;
        self
    }

    /// Runs it on a terminal, whose output all arrives as standard output.
    pub fn terminal(mut self, size: TerminalSize) -> Self {
        self.launch.terminal = Some(size);
        self.piped_stdin()
    }

    /// Sets how much of each stream is collected (default 1 MiB). Streamed output has no cap.
    pub fn max_output(self, size: Size) -> Self {
        Self {
            max_output: Some(size),
            ..self
        }
    }

    /// Kills its whole tree when `token` is cancelled.
    pub fn cancel_on(self, token: CancellationToken) -> Self {
        Self {
            cancel: Some(token),
            ..self
        }
    }

    pub(crate) fn program_name(&self) -> String {
        String::from_utf8_lossy(self.launch.argv.first().map_or(&[], Vec::as_slice)).into_owned()
    }

    pub(crate) fn working_folder(&self) -> String {
        Path::new(WORKSPACE)
            .join(&self.launch.cwd)
            .display()
            .to_string()
    }

    fn launch_size(&self) -> usize {
        let variables = self
            .launch
            .env
            .iter()
            .map(|(name, value)| name.len() + value.len());
        self.launch
            .argv
            .iter()
            .map(Vec::len)
            .chain(variables)
            .sum::<usize>()
            + self.launch.cwd.len()
    }

    /// The bytes of its arguments, variables and input.
    pub(crate) fn size(&self) -> usize {
        self.launch_size() + self.input.as_ref().map_or(0, Bytes::len)
    }

    /// What PID 1 is told, and the frame that launches the command.
    pub(super) fn encode(&self) -> Result<(CommandInfo, Vec<u8>)> {
        self.launch
            .env
            .iter()
            .try_for_each(|(name, value)| check_variable(name, value))?;
        let argv = &self.launch.argv;
        if argv.is_empty() || argv.iter().any(|argument| argument.contains(&0)) {
            return Err(Error::invalid("the command is empty or holds a NUL byte"));
        }
        let timeout = self.timeout.and_then(Timeout::duration);
        if timeout == Some(Duration::ZERO) {
            return Err(
                Error::invalid("a timeout of zero would kill the command at once")
                    .fix("use off for no timeout"),
            );
        }
        let too_large = || {
            Error::new(
                ErrorKind::TooLarge,
                "the command and its variables are over 8 MiB",
            )
            .fix("pass the data in a file or on standard input")
        };
        // Checked before any copy is made, and again with the framing.
        if self.launch_size() > frame::MAX_PAYLOAD {
            return Err(too_large());
        }
        let launch = frame::message(&Input::Launch(Launch {
            cwd: self.working_folder(),
            timeout,
            ..self.launch.clone()
        }));
        if launch.len() > frame::MAX_PAYLOAD {
            return Err(too_large());
        }
        let mut label = self.label.clone();
        for secret in self
            .launch
            .secrets
            .iter()
            .filter(|secret| !secret.is_empty())
        {
            label = label.replace(secret, "***");
        }
        let label = label.chars().take(LABEL_CHARS).collect();
        Ok((
            CommandInfo {
                id: fastrand::u32(..),
                label,
                started: wall_clock(),
            },
            launch,
        ))
    }
}

/// Leaves out the environment, which may hold secrets.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Command")
            .field("program", &self.program_name())
            .finish_non_exhaustive()
    }
}
