//! The verbs on sandboxes.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{
    arguments::{CreateArguments, SandboxVerb, Selection, Target},
    checkpoints,
    console::{Console, confirm, plain},
    execute, table,
};
use crate::{
    Error, Pair, Result,
    service::{Creation, Intent, Service, wire::Converged},
};

/// How many sandboxes `stop` and `rm` work on at once, so that their graces overlap.
const AT_ONCE: usize = 16;

pub async fn dispatch(verb: SandboxVerb, service: &dyn Service, console: Console) -> Result<i32> {
    match verb {
        SandboxVerb::Exec(arguments) => return execute::exec(*arguments, service, console).await,
        SandboxVerb::Run(arguments) => {
            return Box::pin(execute::run(*arguments, service, console)).await;
        }
        SandboxVerb::Logs {
            target,
            follow,
            offset,
        } => execute::logs(&target, offset, follow, service, console).await?,
        SandboxVerb::Attach(target) => return execute::attach(&target, service, console).await,
        SandboxVerb::Wait(target) => return execute::wait(&target, service, console).await,
        SandboxVerb::Create(arguments) => {
            let CreateArguments {
                name,
                from,
                replace,
                force,
                options,
            } = *arguments;
            let creation = Creation {
                options,
                force,
                replace,
                from,
                temporary: false,
            };
            converge(service, &name, Intent::Create(creation), console).await?;
        }
        SandboxVerb::Update(arguments) => {
            let intent = Intent::Update {
                options: arguments.options,
                force: arguments.force,
            };
            converge(service, &arguments.name, intent, console).await?;
        }
        SandboxVerb::Fork { name, new } => {
            converge(service, &new, Intent::Fork { of: name }, console).await?
        }
        SandboxVerb::Checkpoint(verb) => {
            Box::pin(checkpoints::dispatch(verb, service, console)).await?
        }
        SandboxVerb::Capabilities => {
            let levels = service.capabilities().await?;
            console.result(&levels, || table::capabilities(&levels));
        }
        SandboxVerb::Ls { watch, label } => list(service, &label, watch, console).await?,
        SandboxVerb::Inspect { name } => {
            let info = service.inspect(&name).await?;
            console.result(&info, || table::fields(&json!(info), ""));
        }
        SandboxVerb::Touch { name } => {
            service.touch(&name).await?;
            console.result(&service.inspect(&name).await?, String::new);
        }
        SandboxVerb::Stop(selection) => {
            return each(
                select(service, &selection).await?,
                async |name| service.stop(name).await,
                console,
            )
            .await;
        }
        SandboxVerb::Rm { selection, yes } => {
            return remove(service, &selection, yes, console).await;
        }
        SandboxVerb::Cp {
            source,
            destination,
        } => Box::pin(copy(service, &source, &destination)).await?,
        SandboxVerb::Ps { name } => {
            let commands = service.commands(&name).await?;
            console.result(&commands, || table::commands(&commands));
        }
        SandboxVerb::Kill {
            target: Target { name, id },
            signal,
        } => service.kill(&name, id, signal).await?,
    }
    Ok(0)
}

async fn converge(
    service: &dyn Service,
    name: &str,
    intent: Intent,
    console: Console,
) -> Result<()> {
    let converged = &service.converge(name, intent).await?;
    let Converged {
        info,
        outcome,
        reasons,
        ..
    } = converged;
    let because = if reasons.is_empty() {
        String::new()
    } else {
        format!(": {}", reasons.join("; "))
    };
    console.result(converged, || {
        plain(&format!("{outcome} {}{because}", info.name))
    });
    Ok(())
}

async fn list(service: &dyn Service, labels: &[Pair], watch: bool, console: Console) -> Result<()> {
    let clear = if watch && io::stdout().is_terminal() && !console.json {
        "\x1b[H\x1b[2J"
    } else {
        ""
    };
    loop {
        let listed = service.list().await;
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

async fn remove(
    service: &dyn Service,
    selection: &Selection,
    yes: bool,
    console: Console,
) -> Result<i32> {
    let asks = selection.names.is_empty() && !yes;
    if asks && !io::stdin().is_terminal() {
        let error = Error::invalid(
            "--all and --label delete workspaces, and there is no terminal to ask on",
        );
        return Err(error.fix("add --yes"));
    }
    let names = select(service, selection).await?;
    if asks
        && !names.is_empty()
        && !confirm(&format!(
            "Remove {}, with their workspaces?",
            names.join(", ")
        ))
    {
        return Err(Error::invalid("nothing was removed"));
    }
    if selection.all && selection.label.is_empty() {
        service.remove_spares().await?;
    }
    each(names, async |name| service.remove(name).await, console).await
}

async fn select(service: &dyn Service, selection: &Selection) -> Result<Vec<String>> {
    if !selection.names.is_empty() {
        return Ok(selection.names.clone());
    }
    Ok(service
        .list()
        .await?
        .into_iter()
        .filter(|info| info.has_labels(&selection.label))
        .map(|info| info.name)
        .collect())
}

/// Acts on every name, whichever fail, and prints those that were done.
async fn each(
    names: Vec<String>,
    act: impl AsyncFn(&str) -> Result<()>,
    console: Console,
) -> Result<i32> {
    let results: Vec<_> = stream::iter(&names)
        .map(|name| act(name))
        .buffered(AT_ONCE)
        .collect()
        .await;
    let done: Vec<_> = names
        .iter()
        .zip(&results)
        .filter(|(_, result)| result.is_ok())
        .map(|(name, _)| name.as_str())
        .collect();
    let mut errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    let last = errors.pop();
    for error in &errors {
        Console { json: false }.error(error);
    }
    // JSON is one document: the names, or else an error.
    if last.is_none() || !console.json {
        console.result(&done, || done.join("\n"));
    }
    last.map_or(Ok(0), Err)
}

async fn copy(service: &dyn Service, source: &str, destination: &str) -> Result<()> {
    match (in_sandbox(source), in_sandbox(destination)) {
        (None, Some((name, path))) => {
            service
                .files(name)
                .await?
                .copy_in(local(source, "/dev/stdin"), path)
                .await
        }
        (Some((name, path)), None) => {
            service
                .files(name)
                .await?
                .copy_out(path, local(destination, "/dev/stdout"))
                .await
        }
        _ => Err(Error::invalid("exactly one side must be NAME:PATH")
            .fix("write ./ before a local name with a colon")),
    }
}

fn local<'a>(side: &'a str, dash: &'a str) -> &'a Path {
    Path::new(if side == "-" { dash } else { side })
}

fn in_sandbox(side: &str) -> Option<(&str, &Path)> {
    side.split_once(':')
        .filter(|(name, _)| !name.contains('/') && !name.starts_with('.'))
        .map(|(name, path)| (name, Path::new(path)))
}
