//! The verbs on sandboxes.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{
    arguments::{SandboxVerb, Selection, Target},
    backend::{Backend, Intent},
    checkpoints,
    console::{Console, confirm, plain},
    execute, table,
};
use crate::{Error, Options, Pair, Result, api::Converged};

/// How many sandboxes `stop` and `rm` work on at once, so that their graces overlap.
const AT_ONCE: usize = 16;

pub async fn dispatch(verb: SandboxVerb, backend: &impl Backend, console: Console) -> Result<i32> {
    match verb {
        SandboxVerb::Exec(arguments) => return execute::exec(*arguments, backend, console).await,
        SandboxVerb::Run(arguments) => return Box::pin(execute::run(*arguments, backend, console)).await,
        SandboxVerb::Logs { target, follow, offset } => {
            execute::logs(&target, offset, follow, backend, console).await?
        }
        SandboxVerb::Attach(target) => return execute::attach(&target, backend, console).await,
        SandboxVerb::Wait(target) => return execute::wait(&target, backend, console).await,
        SandboxVerb::Create(it) => {
            let intent = Intent::Create { force: it.force, replace: it.replace, from: it.from.as_deref() };
            converge(backend, &it.name, &it.options, intent, console).await?;
        }
        SandboxVerb::Update(it) => {
            converge(backend, &it.name, &it.options, Intent::Update { force: it.force }, console).await?
        }
        SandboxVerb::Fork { name, new } => {
            converge(backend, &new, &Options::new(), Intent::Fork { of: &name }, console).await?
        }
        SandboxVerb::Checkpoint(verb) => Box::pin(checkpoints::dispatch(verb, backend, console)).await?,
        SandboxVerb::Capabilities => {
            let levels = Box::pin(backend.capabilities()).await?;
            console.result(&levels, || table::capabilities(&levels));
        }
        SandboxVerb::Ls { watch, label } => list(backend, &label, watch, console).await?,
        SandboxVerb::Inspect { name } => {
            let info = backend.inspect(&name).await?;
            console.result(&info, || table::fields(&json!(info), ""));
        }
        SandboxVerb::Touch { name } => {
            backend.touch(&name).await?;
            console.result(&backend.inspect(&name).await?, String::new);
        }
        SandboxVerb::Stop(selection) => {
            return each(select(backend, &selection).await?, async |name| backend.stop(name).await, console)
                .await;
        }
        SandboxVerb::Rm { selection, yes } => {
            let asks = selection.names.is_empty() && !yes;
            if asks && !io::stdin().is_terminal() {
                return Err(Error::invalid(
                    "--all and --label delete workspaces, and there is no terminal to ask on",
                )
                .fix("add --yes"));
            }
            let names = select(backend, &selection).await?;
            if asks
                && !names.is_empty()
                && !confirm(&format!("Remove {}, with their workspaces?", names.join(", ")))
            {
                return Err(Error::invalid("nothing was removed"));
            }
            if selection.all && selection.label.is_empty() {
                backend.remove_spares().await?;
            }
            return each(names, async |name| backend.remove(name).await, console).await;
        }
        SandboxVerb::Cp { source, destination } => match (in_sandbox(&source), in_sandbox(&destination)) {
            (None, Some((name, path))) => backend.copy_in(name, local(&source, "/dev/stdin"), path).await?,
            (Some((name, path)), None) => {
                backend.copy_out(name, path, local(&destination, "/dev/stdout")).await?
            }
            _ => {
                return Err(Error::invalid("exactly one side must be NAME:PATH")
                    .fix("write ./ before a local name with a colon"));
            }
        },
        SandboxVerb::Ps { name } => {
            let commands = backend.commands(&name).await?;
            console.result(&commands, || table::commands(&commands));
        }
        SandboxVerb::Kill { target: Target { name, id }, signal } => backend.kill(&name, id, signal).await?,
    }
    Ok(0)
}

async fn converge(
    backend: &impl Backend,
    name: &str,
    options: &Options,
    intent: Intent<'_>,
    console: Console,
) -> Result<()> {
    let converged = &Box::pin(backend.converge(name, options, intent)).await?;
    let Converged { info, outcome, reasons, .. } = converged;
    let because = if reasons.is_empty() { String::new() } else { format!(": {}", reasons.join("; ")) };
    console.result(converged, || plain(&format!("{outcome} {}{because}", info.name)));
    Ok(())
}

async fn list(backend: &impl Backend, labels: &[Pair], watch: bool, console: Console) -> Result<()> {
    let clear = if watch && io::stdout().is_terminal() && !console.json { "\x1b[H\x1b[2J" } else { "" };
    loop {
        let listed = backend.list().await;
        // Past the colour filter, which would strip it under NO_COLOR.
        let _ = rustix::io::write(io::stdout(), clear.as_bytes());
        match listed {
            Ok(mut all) => {
                all.retain(|info| info.has_labels(labels));
                console.result(&all, || table::sandboxes(&all));
            }
            Err(error) if watch => console.error(&error),
            Err(error) => return Err(error),
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn select(backend: &impl Backend, selection: &Selection) -> Result<Vec<String>> {
    if !selection.names.is_empty() {
        return Ok(selection.names.clone());
    }
    Ok(backend
        .list()
        .await?
        .into_iter()
        .filter(|info| info.has_labels(&selection.label))
        .map(|info| info.name)
        .collect())
}

/// Acts on every name, whichever fail, and prints those that were done.
async fn each(names: Vec<String>, act: impl AsyncFn(&str) -> Result<()>, console: Console) -> Result<i32> {
    let results: Vec<_> = stream::iter(&names).map(|name| act(name)).buffered(AT_ONCE).collect().await;
    let done: Vec<_> = names
        .iter()
        .zip(&results)
        .filter(|(_, result)| result.is_ok())
        .map(|(name, _)| name.as_str())
        .collect();
    let mut errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    let last = errors.pop();
    errors.iter().for_each(|error| Console { json: false }.error(error));
    // JSON is one document: the names, or else an error.
    if last.is_none() || !console.json {
        console.result(&done, || done.join("\n"));
    }
    last.map_or(Ok(0), Err)
}

fn local<'a>(side: &'a str, dash: &'a str) -> &'a Path {
    Path::new(if side == "-" { dash } else { side })
}

fn in_sandbox(side: &str) -> Option<(&str, &Path)> {
    side.split_once(':')
        .filter(|(name, _)| !name.contains('/') && !name.starts_with('.'))
        .map(|(name, path)| (name, Path::new(path)))
}
