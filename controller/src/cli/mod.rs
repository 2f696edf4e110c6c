//! The command line: it parses, calls the library, and prints.

mod arguments;

mod checkpoints;
mod console;
mod execute;
mod host;

mod sandboxes;
mod stream;
mod table;
mod terminal;

use clap::{Parser, error::ErrorKind as Usage};

use self::{
    arguments::{Cli, HostVerb, SandboxVerb, Verb},
    console::Console,
};
use crate::{
    Error, ErrorKind, Fleet, Result, Settings, Timeout,
    service::{Local, Remote},
};

const BAD_USAGE: i32 = 2;

/// Runs the command line, and exits.
pub fn main() -> ! {
    let cli = Cli::try_parse().unwrap_or_else(|error| refuse(&error));
    if cli.verbose > 0 {
        let level = if cli.verbose == 1 {
            tracing::Level::DEBUG
        } else {
            tracing::Level::TRACE
        };
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(level)
            .init();
    }
    let console = Console { json: cli.json };
    // These exit with a command's status, so napbox's own failures need one that commands rarely
    // have.
    let relays_status = matches!(
        cli.verb,
        Verb::Sandbox(
            SandboxVerb::Exec(_)
                | SandboxVerb::Run(_)
                | SandboxVerb::Attach(_)
                | SandboxVerb::Wait(_)
        )
    );
    // This thread may block on a slow reader of the output; the worker still sees signals and feeds
    // the input.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !matches!(cli.verb, Verb::Host(HostVerb::Serve { .. })) {
        runtime.worker_threads(1);
    }
    let runtime = runtime.enable_all().build();
    let outcome = match &runtime {
        Ok(runtime) => runtime.block_on(dispatch(cli, console)),
        Err(error) => Err(Error::io("start", error)),
    };
    std::process::exit(outcome.unwrap_or_else(|error| {
        console.error(&error);
        match error.kind {
            ErrorKind::CommandNotFound => 127,
            ErrorKind::CommandNotRunnable => 126,
            _ if relays_status => console::OWN_FAILURE,
            _ => 1,
        }
    }))
}

/// A bad value gets one line, as every other error does; clap explains the rest well.
fn refuse(error: &clap::Error) -> ! {
    let json = std::env::args_os()
        .take_while(|word| word != "--")
        .any(|word| word == "--json");
    if error.kind() != Usage::ValueValidation && !(json && error.use_stderr()) {
        error.exit();
    }
    let text = error.render().to_string();
    let first_paragraph = text
        .split("\n\n")
        .next()
        .unwrap_or_default()
        .trim_start_matches("error: ");
    Console { json }.error(&Error::invalid(
        first_paragraph
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" "),
    ));
    std::process::exit(BAD_USAGE)
}

async fn dispatch(cli: Cli, console: Console) -> Result<i32> {
    let settings = || {
        let mut settings = Settings::load()?;
        if let Some(engine) = &cli.engine {
            settings.set("engine", engine, "flag")?;
        }
        Ok(settings)
    };
    match (cli.verb, cli.host.filter(|host| !host.is_empty())) {
        (Verb::Sandbox(verb), None) => {
            sandboxes::dispatch(verb, &Local(open(settings()?)?), console).await
        }
        (Verb::Sandbox(verb), Some(host)) => {
            let remote = Remote::new(&host, cli.key.last().cloned(), console::notices())?;
            sandboxes::dispatch(verb, &remote, console).await
        }
        (
            Verb::Host(
                HostVerb::Forward { .. }
                | HostVerb::Sweep(_)
                | HostVerb::Events
                | HostVerb::Pull { .. }
                | HostVerb::Doctor { .. }
                | HostVerb::Setup { .. },
            ),
            Some(_),
        ) => Err(Error::invalid("this verb does not work against a server")
            .fix("run it on the server's own host, without --host")),
        (Verb::Host(verb), _) => Box::pin(host::dispatch(verb, cli.key, settings, console)).await,
    }
}

/// A fleet for one short-lived verb, which sweeps only when told to.
fn open(mut settings: Settings) -> Result<Fleet> {
    settings.housekeeping = Timeout::Off;
    Ok(Fleet::open(settings)?.with_notices(console::notices()))
}
