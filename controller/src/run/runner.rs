//! Choosing a run's language and sandbox.

use std::fmt::Display;

use super::{Place, Run, Stage, inputs, stage::RunSandbox};
use crate::{
    budget::Account,
    error::{Error, ErrorKind, Result},
    notice::Notices,
    pool::{Pool, Warmth},
    sandboxes::{Force, Mode, Sandbox, Sandboxes},
    spec::{Language, Runtime, Source},
};

/// Room in memory for a run's options and its sandbox's record.
const SMALL_PARTS: usize = 8 << 20;

#[derive(Clone)]
pub(crate) struct Runner {
    pub sandboxes: Sandboxes,
    pub pool: Pool,
}

impl Run {
    /// The language that was given, else the file's, else the first of the runtime.
    fn language(&self, existing: Option<&Source>) -> Option<Language> {
        let code = self.code.as_ref()?;
        let is_javascript =
            |language| matches!(language, Language::Node | Language::Bun | Language::Deno);
        let runtime = self.options.runtime.or(existing.and_then(Source::runtime));
        let by_runtime = runtime.map(|runtime| runtime.languages()[0]);
        // A file's extension yields only to another engine for the same language.
        let by_name = match (code.language_by_name(), by_runtime) {
            (Some(named), Some(engine)) if is_javascript(named) && is_javascript(engine) => {
                Some(engine)
            }
            (named, _) => named,
        };
        Some(
            code.language
                .or(by_name)
                .or(by_runtime)
                .unwrap_or(Language::Python),
        )
    }

    /// The runtime of a new sandbox for it: the one asked for, else the smallest that has its
    /// language.
    fn usual_runtime(&self) -> Runtime {
        let smallest = self.language(None).map(Language::runtime);
        self.options
            .runtime
            .or(smallest)
            .unwrap_or(Runtime::NodePython)
    }

    /// The sandbox that it runs in, unless that is a throwaway one.
    pub(crate) fn session_name(&self) -> Option<String> {
        match &self.place {
            Place::Named(name) => Some(name.clone()),
            Place::Persistent => Some(format!("session-{}", self.usual_runtime())),
            Place::Pooled | Place::Fresh => None,
        }
    }

    /// Settles the language and the runtime. `existing` is what a named sandbox is made from.
    fn settle(&mut self, existing: Option<&Source>) -> Result<()> {
        let language = self.language(existing);
        if let (Some(code), Some(language)) = (&mut self.code, language) {
            code.clean(language)?;

            let packages = self.options.install.drain(..);
            self.options.install = packages
                .map(|package| package.or_from(language.manager()))
                .collect();
        }
        if self.options.image.is_some() && self.place == Place::Persistent {
            return Err(Error::invalid("--persistent is for runtimes")
                .fix("with --image, give the session a --name"));
        }
        if existing.is_some() || self.options.image.is_some() {
            return Ok(());
        }
        let runtime = self.usual_runtime();
        self.options.runtime = Some(runtime);
        match language {
            Some(language) if !runtime.languages().contains(&language) => {
                Err(lacks("this run", runtime, language)
                    .fix(format!("use --runtime {}", language.runtime())))
            }
            _ => Ok(()),
        }
    }
}

fn lacks(holder: &str, runtime: Runtime, wanted: impl Display) -> Error {
    Error::invalid(format!(
        "{holder} has the runtime {runtime}, which cannot run {wanted}"
    ))
}

impl Runner {
    pub fn account(&self) -> &Account {
        &self.sandboxes.account
    }

    pub fn notices(&self) -> &Notices {
        &self.sandboxes.notices
    }

    pub async fn stage(&self, mut run: Run) -> Result<Stage> {
        let existing = match &run.place {
            Place::Named(name) => self.source_of(name).await?,
            _ => None,
        };
        run.check_files()?;
        run.settle(existing.as_ref())?;
        let sandbox = match run.session_name() {
            Some(name) => RunSandbox::Session(self.session(&name, &run).await?),
            None => {
                let warmth = if run.place == Place::Fresh {
                    Warmth::Fresh
                } else {
                    Warmth::Warm
                };
                RunSandbox::OneOff(self.pool.lease(&run.options, warmth).await?.into())
            }
        };
        let inputs = std::mem::take(&mut run.inputs);
        let stage = Stage {
            runner: self.clone(),
            sandbox,
            run,
            script: None,
        };
        if !inputs.is_empty() {
            Box::pin(inputs::deliver(&stage.files(), inputs)).await?;
        }
        // Of a request's body, only the code and the command are left.
        let kept =
            stage.run.code.as_ref().map_or(0, |code| code.source.len()) + stage.run.command.size();
        self.account().keep_only(4 * kept + SMALL_PARTS);
        if let Some(courier) = &stage.run.courier {
            courier.visit(&stage.files()).await?;
        }
        Ok(stage)
    }

    async fn source_of(&self, name: &str) -> Result<Option<Source>> {
        match self.sandboxes.record(name).await {
            Ok(record) => Ok(Some(record.spec.source)),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn session(&self, name: &str, run: &Run) -> Result<Sandbox> {
        let mut options = run.options.clone();
        let mut mode = Mode::Amend;
        if let Some(source) = self.source_of(name).await? {
            let way_out = format!("use another session, or change it with `napbox update {name}`");
            check_session(name, &source, run).map_err(|error| error.fix(way_out))?;
            options.runtime = None;
            options.image = None;
            mode = Mode::Extend;
        }
        Ok(self
            .sandboxes
            .converge(name, &options, mode, Force::No)
            .await?
            .sandbox)
    }
}

/// A session keeps its image, so a run may only ask for what that has.
fn check_session(name: &str, source: &Source, run: &Run) -> Result<()> {
    let mut wanted = Vec::from_iter(run.code.as_ref().and_then(|code| code.language));
    if let Some(asked) = run.options.source().filter(|asked| asked != source) {
        let Some(language) = asked.runtime().and_then(Runtime::sole_language) else {
            return Err(Error::invalid(format!(
                "the session {name} is made from {source}, not {asked}"
            )));
        };
        wanted.insert(0, language);
    }
    let Some(runtime) = source.runtime() else {
        return Ok(());
    };
    match wanted
        .into_iter()
        .find(|language| !runtime.languages().contains(language))
    {
        Some(language) => Err(lacks(&format!("the session {name}"), runtime, language)),
        None => Ok(()),
    }
}
