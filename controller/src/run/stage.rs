//! The sandbox of one run, from claiming it to giving it up.

use std::{fmt, time::Duration};

use napbox_protocol::messages::REPORT_FD;

use super::{Code, Fetched, Run, Runner, Running, outputs, script::Script, session};
use crate::{
    backend::engine::{Lease, kit::HOOKS},
    error::Result,
    files::Files,
    link::{Command, Process},
    sandboxes::Sandbox,
    spec::{Language, Options, Pair},
};

pub(crate) const CODE_TIMEOUT: Duration = Duration::from_secs(30);

/// A run whose sandbox is ready and holds its input files. Other commands may run there before it
/// starts.
pub struct Stage {
    pub(super) runner: Runner,
    pub(super) sandbox: RunSandbox,
    pub(super) run: Run,
    pub(super) script: Option<Script>,
}

pub(super) enum RunSandbox {
    OneOff(Box<Lease>),
    Session(Sandbox),
}

impl Stage {
    /// Starts another command in the run's sandbox.
    pub async fn spawn(&self, mut command: Command) -> Result<Process> {
        match &self.sandbox {
            RunSandbox::Session(sandbox) => sandbox.spawn(command).await,
            RunSandbox::OneOff(lease) => {
                let variables = self
                    .run
                    .options
                    .env
                    .iter()
                    .cloned()
                    .map(|Pair(name, value)| (name, value));
                command.launch.env.splice(..0, variables);
                lease.spawn(&command).await
            }
        }
    }

    /// The files of the run's sandbox.
    pub fn files(&self) -> Files {
        match &self.sandbox {
            RunSandbox::Session(sandbox) => sandbox.files(),
            RunSandbox::OneOff(lease) => lease.files(),
        }
    }

    /// Starts the run itself.
    pub async fn start(mut self) -> Result<Running> {
        let mut command = self.run.command.clone();
        if let Some(code) = &self.run.code
            && let Some(language) = code.language
        {
            let paths = code.file_paths(language, &command.launch.cwd);
            if !paths.is_empty() {
                self.script = Some(Script::place(self.files(), paths, &code.source).await?);
            }
            command = self.command_for(code, language, command);
        }
        Ok(Running {
            process: self.spawn(command).await?,
            stage: Some(self),
        })
    }

    fn command_for(&self, code: &Code, language: Language, mut command: Command) -> Command {
        if let RunSandbox::Session(sandbox) = &self.sandbox
            && !self.run.forgets_variables
        {
            command = reporting_variables(command, language, sandbox);
        }
        let file = self.script.as_ref().map(Script::absolute_path);
        let argv = code.argv(language, file.as_deref(), command.launch.report);
        command.timeout.get_or_insert(CODE_TIMEOUT.into());
        Command {
            label: code.label(language),
            ..command.argv(argv)
        }
    }

    pub(super) async fn finish(mut self, report: &[u8]) -> Result<Fetched> {
        let files = self.files();
        let is_wiped =
            matches!(self.sandbox, RunSandbox::OneOff(_)) && self.run.options.workspace.is_none();
        let is_read = !self.run.outputs.is_empty() || self.run.courier.is_some();
        match self.script.take() {
            Some(script) if is_wiped && !is_read => script.abandon(),
            Some(script) => script.remove().await,
            None => {}
        }
        if let RunSandbox::Session(sandbox) = &self.sandbox {
            self.keep_variables(sandbox, report).await;
        }
        if let Some(courier) = &self.run.courier {
            courier.visit(&files).await?;
        }
        let fetched = outputs::fetch(&files, &self.run.outputs, self.runner.account()).await;
        if let RunSandbox::OneOff(lease) = self.sandbox {
            self.runner.notices().note_leftover(lease.release().await);
        }
        Ok(fetched)
    }

    /// The result of the run stands, whatever becomes of its variables.
    async fn keep_variables(&self, sandbox: &Sandbox, report: &[u8]) {
        let mut changes = session::changes(report, &self.run.command.launch.secrets);
        if changes.options != Options::new()
            && let Err(error) = sandbox.keep_variables(&changes.options).await
        {
            changes.losses.push(error.to_string());
        }
        for loss in changes.losses {
            let name = sandbox.name();
            self.runner.notices().warn(format!(
                "{name} does not keep all the variables that the code set: {loss}"
            ));
        }
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage")
            .field("place", &self.run.place)
            .finish_non_exhaustive()
    }
}

/// Has the interpreter load the hook that reports its variables.
fn reporting_variables(mut command: Command, language: Language, sandbox: &Sandbox) -> Command {
    command.launch.report = true;
    command = command.env("NAPBOX_REPORT", format!("/dev/fd/{REPORT_FD}"));
    match language {
        Language::Python => {
            let own = command
                .launch
                .env
                .iter()
                .rfind(|(name, _)| name == "PYTHONPATH");
            let paths = own.map_or_else(
                || sandbox.variable("PYTHONPATH"),
                |(_, paths)| paths.clone(),
            );
            // An empty entry would stand for the working folder.
            command.env(
                "PYTHONPATH",
                format!("{paths}:{HOOKS}").trim_start_matches(':'),
            )
        }
        Language::Bash => command.env("BASH_ENV", format!("{HOOKS}/report-env.sh")),
        Language::Node | Language::Bun | Language::Deno => command,
    }
}
