//! The sandbox of one run, from claiming it to giving it up.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use napbox_watchdog::{bundle::Bundle, protocol::REPORT_FD};

use super::{
    Code, Fetched, Place, Run, Running, session,
    source::{Placement, ScriptFile},
    transfer,
};
use crate::{
    budget::Account,
    error::{Error, ErrorKind, Result, blocking},
    fleet::{Fleet, HOOKS, Lease, Mode, Sandbox},
    sandbox::{Command, Process},
    spec::{Language, Options, Pair, Runtime, Source, WORKSPACE},
};

pub(crate) const CODE_TIMEOUT: Duration = Duration::from_secs(30);
/// Room in memory for a run's options and its sandbox's record.
const SMALL_PARTS: usize = 8 << 20;

/// A run whose sandbox is ready and holds its input files. Other commands may run there before it starts.
pub struct Stage {
    fleet: Fleet,
    venue: Venue,
    run: Run,
    /// Where the code, if there is any, runs from.
    placement: Placement,
}

enum Venue {
    OneOff(Box<Lease>),
    Session(Sandbox),
}

/// The language that was given, else the file's, else the runtime's first.
fn language_of(run: &Run, existing: Option<&Source>) -> Option<Language> {
    let (code, asked) = (run.code.as_ref()?, run.options.runtime);
    let is_javascript = |language| matches!(language, Language::Node | Language::Bun | Language::Deno);
    let runtime = asked.or(existing.and_then(Source::runtime));
    let by_runtime = runtime.map(|runtime| runtime.languages()[0]);
    // A file's extension yields only to another engine for the same language.
    let by_name = code
        .language_by_name()
        .map(|named| by_runtime.filter(|it| is_javascript(*it) && is_javascript(named)).unwrap_or(named));
    Some(code.language.or(by_name).or(by_runtime).unwrap_or(Language::Python))
}

impl Run {
    /// The runtime of a new sandbox for it: the one asked for, else the smallest that has its language.
    pub(crate) fn usual_runtime(&self) -> Runtime {
        self.options.runtime.or(language_of(self, None).map(Language::runtime)).unwrap_or(Runtime::NodePython)
    }
}

fn lacks(holder: &str, runtime: Runtime, wanted: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{holder} has the runtime {runtime}, which cannot run {wanted}"))
}

impl Fleet {
    /// Readies a run's sandbox and input files, and does not start it yet.
    pub async fn stage(&self, mut run: Run) -> Result<Stage> {
        let named = match &run.place {
            Place::Named(name) => self.existing(name).await?,
            _ => None,
        };
        let language = language_of(&run, named.as_ref());
        if let (Some(code), Some(language)) = (&mut run.code, language) {
            code.clean(language)?;
            run.options.install =
                run.options.install.drain(..).map(|it| it.or_from(language.manager())).collect();
        }
        if named.is_none() && run.options.image.is_none() {
            let runtime = run.usual_runtime();
            run.options.runtime = Some(runtime);
            if let Some(language) = language.filter(|language| !runtime.languages().contains(language)) {
                return Err(
                    lacks("this run", runtime, language).fix(format!("use --runtime {}", language.runtime()))
                );
            }
        }
        transfer::check_outputs(&run.outputs)?;
        let inputs = std::mem::take(&mut run.inputs);
        let bundle =
            if inputs.is_empty() { None } else { Some(blocking(move || transfer::gather(inputs)).await?) };
        let venue = match run.place.clone() {
            Place::Pooled => Venue::OneOff(self.lease(&run.options, false).await?.into()),
            Place::Fresh => Venue::OneOff(self.lease(&run.options, true).await?.into()),
            Place::Named(name) => Venue::Session(self.session(&name, &run, language).await?),
            Place::Persistent => {
                let Some(Source::Runtime(runtime)) = run.options.source() else {
                    return Err(Error::invalid("--persistent is for runtimes")
                        .fix("with --image, give the session a --name"));
                };
                Venue::Session(self.session(&format!("session-{runtime}"), &run, language).await?)
            }
        };
        let place = |(code, language): (&Code, _)| {
            code.placement(language, bundle.as_ref().unwrap_or(&Bundle::default()), &run.command.launch.cwd)
        };
        let placement = run.code.as_ref().zip(language).map_or(Placement::Staged(Vec::new()), place);
        let stage = Stage { fleet: self.clone(), venue, run, placement };
        if let Some(bundle) = bundle {
            transfer::deliver(&stage, &bundle).await?;
        }
        // Of a request's body, only the code and the command are left.
        let kept = stage.run.code.as_ref().map_or(0, |code| code.source.len()) + stage.run.command.size();
        self.account.keep_only(4 * kept + SMALL_PARTS);
        Ok(stage)
    }

    async fn existing(&self, name: &str) -> Result<Option<Source>> {
        match self.sandbox(name).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            sandbox => Ok(Some(sandbox?.spec().source)),
        }
    }

    /// A session keeps its image: a run may only ask for what that has.
    async fn session(&self, name: &str, run: &Run, language: Option<Language>) -> Result<Sandbox> {
        let mut options = run.options.clone();
        let existing = self.existing(name).await?;
        let mode = if existing.is_some() { Mode::Extend } else { Mode::Amend };
        if let Some(source) = existing {
            let way_out = |error: Error| {
                error.fix(format!("use another session, or change it with `napbox update {name}`"))
            };
            let asked = options.source().filter(|asked| *asked != source);
            let sole = asked.as_ref().and_then(Source::runtime).and_then(Runtime::sole_language);
            if let (Some(asked), None) = (&asked, sole) {
                return Err(way_out(Error::invalid(format!(
                    "the session {name} is made from {source}, not {asked}"
                ))));
            }
            for wanted in sole.into_iter().chain(language) {
                if let Some(runtime) =
                    source.runtime().filter(|runtime| !runtime.languages().contains(&wanted))
                {
                    return Err(way_out(lacks(&format!("the session {name}"), runtime, wanted)));
                }
            }
            (options.runtime, options.image) = (None, None);
        }
        Ok(self.converge(name, &options, mode, false).await?.sandbox)
    }
}

impl Stage {
    /// Starts another command in the run's sandbox.
    pub async fn spawn(&self, mut command: Command) -> Result<Process> {
        match &self.venue {
            Venue::Session(sandbox) => sandbox.spawn(command).await,
            Venue::OneOff(lease) => {
                command
                    .launch
                    .env
                    .splice(..0, self.run.options.env.iter().cloned().map(|Pair(name, value)| (name, value)));
                lease.spawn(&command).await
            }
        }
    }

    /// What is at and below `path` in the workspace. A session that has stopped stays so.
    pub(super) async fn pack(&self, path: &Path, limit: u64) -> Result<Bundle> {
        let command = transfer::packer(path, limit);
        let sandbox = match &self.venue {
            Venue::OneOff(lease) => return transfer::read_bundle(lease.spawn(&command).await?).await,
            Venue::Session(sandbox) => sandbox,
        };
        if let Some(process) = sandbox.spawn_if_running(&command).await? {
            return transfer::read_bundle(process).await;
        }
        self.fleet.account.charge(usize::try_from(limit).unwrap_or(usize::MAX)).await?;
        let workspace = sandbox.workspace()?;
        let path = path.to_owned();
        blocking(move || workspace.bundle(&path, limit)).await
    }

    pub(super) fn account(&self) -> &Account {
        &self.fleet.account
    }

    /// The result of the run stands, whatever becomes of its variables.
    async fn keep_variables(&self, sandbox: &Sandbox, report: &[u8]) {
        let mut changes = session::changes(report, &self.run.command.launch.secrets);
        if changes.options != Options::new()
            && let Err(error) = self.fleet.keep_variables(sandbox, &changes.options).await
        {
            changes.losses.push(error.to_string());
        }
        for loss in changes.losses {
            self.fleet.notices.warn(format!(
                "{} does not keep all the variables that the code set: {loss}",
                sandbox.name()
            ));
        }
    }

    /// Starts the run itself.
    pub async fn start(self) -> Result<Running> {
        let (mut command, mut script) = (self.run.command.clone(), None);
        if let Some((code, language)) = self.run.code.as_ref().and_then(|code| Some((code, code.language?))) {
            let (names, input) = match &self.placement {
                Placement::Staged(names) => (&names[..], None),
                Placement::Input(path) => (&[][..], Some(path)),
            };
            let workspace = match &self.venue {
                _ if names.is_empty() => None,
                Venue::Session(sandbox) => Some(sandbox.workspace()?),
                Venue::OneOff(lease) => lease.host_workspace()?,
            };
            script =
                workspace.map(|workspace| ScriptFile::write(workspace, names, &code.source)).transpose()?;
            let name = script.as_ref().map(|script| &script.name).or(names.first());
            if let (None, Some(name)) = (&script, name) {
                transfer::deliver(&self, &transfer::single(name, &code.source)?).await?;
            }
            if let (Venue::Session(sandbox), false) = (&self.venue, self.run.forgets_variables) {
                command.launch.report = true;
                command = command.env("NAPBOX_REPORT", format!("/dev/fd/{REPORT_FD}"));
                command = match language {
                    Language::Python => {
                        let own = command.launch.env.iter().rfind(|(name, _)| name == "PYTHONPATH");
                        let paths =
                            own.map_or_else(|| sandbox.variable("PYTHONPATH"), |(_, paths)| paths.clone());
                        // An empty entry would stand for the working folder.
                        command.env("PYTHONPATH", format!("{paths}:{HOOKS}").trim_start_matches(':'))
                    }
                    Language::Bash => command.env("BASH_ENV", format!("{HOOKS}/report-env.sh")),
                    _ => command,
                };
            }
            let file =
                name.or(input).map(|name| Path::new(WORKSPACE).join(name).components().collect::<PathBuf>());
            let argv = code.argv(language, file.as_deref(), command.launch.report);
            command = Command { label: code.label(language), ..command.argv(argv) };
            command.timeout.get_or_insert(CODE_TIMEOUT.into());
        }
        Ok(Running { process: self.spawn(command).await?, _script: script, stage: self })
    }

    pub(super) async fn finish(self, report: &[u8]) -> Result<Fetched> {
        // A one-off run's copy of the script is no output of it.
        let is_script = |path: &Path, bytes: &[u8]| match (&self.placement, &self.run.code) {
            (Placement::Staged(names), Some(code)) => {
                matches!(self.venue, Venue::OneOff(_))
                    && names.first().is_some_and(|name| name == path)
                    && bytes == code.source
            }
            _ => false,
        };
        let fetched = transfer::fetch(&self, &self.run.outputs, is_script).await;
        if let Venue::Session(sandbox) = &self.venue {
            self.keep_variables(sandbox, report).await;
        }
        if let Venue::OneOff(lease) = self.venue {
            self.fleet.note_leftover(lease.release().await);
        }
        fetched
    }
}
