//! The verbs on this host and its fleet as a whole.

use std::{
    fs,
    io::{self, IsTerminal},
    net::Ipv4Addr,
    os::unix::fs::PermissionsExt,
    pin::pin,
};

use anstyle::Style;
use clap::CommandFactory;
use futures_util::StreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::net::TcpListener;

use super::{
    arguments::{Bounds, Cli, HostVerb, Ports},
    console::{Console, confirm, plain, warn},
    open, table,
};
use crate::{
    Action, Error, Fleet, Pair, Result, Runtime, Settings,
    error::Doing,
    host::{self, Report, Setup, Step},
    mcp, server,
};

pub async fn dispatch(
    verb: HostVerb,
    keys: Vec<String>,
    settings: impl Fn() -> Result<Settings>,
    console: Console,
) -> Result<i32> {
    let fleet = || open(settings()?);
    let bounded = |bounds: Bounds| {
        let mut settings = settings()?;
        bounds
            .policy
            .iter()
            .try_for_each(|Pair(key, value)| {
                settings.set(
                    &format!("policy_{}", key.trim_start_matches("policy_")),
                    value,
                    "--policy",
                )
            })
            .map(|()| settings)
    };
    match verb {
        HostVerb::Serve { options, bounds } => {
            raise_file_limit();
            let ready = |address: &str| {
                console.result(&json!({ "address": address }), || {
                    format!("listening on {address}")
                })
            };
            server::serve(options, keys, bounded(bounds)?, ready).await?;
        }
        HostVerb::Mcp(bounds) => mcp::serve(&Fleet::open(bounded(bounds)?)?).await?,
        HostVerb::Forward {
            name,
            ports: Ports {
                local,
                inside: port,
            },
        } => {
            let sandbox = fleet()?.sandbox(&name).await?;
            let cannot_listen = |error| {
                Error::io(format_args!("listen on port {local}"), &error)
                    .fix("choose another, as LOCAL:PORT")
            };
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local))
                .await
                .map_err(cannot_listen)?;
            let address = listener.local_addr().map_err(cannot_listen)?;
            raise_file_limit();
            console.result(&json!({ "address": address, "port": port }), || {
                format!("{address} leads to port {port} of {name}")
            });
            match sandbox.forward(listener, port).await {}
        }
        HostVerb::Sweep(options) => {
            let done = fleet()?.sweep(&options).await?;
            let prefix = if options.dry_run { "would have " } else { "" };
            let lines: Vec<_> = done
                .iter()
                .map(|it| plain(&format!("{prefix}{} {}: {}", it.action, it.name, it.reason)))
                .collect();
            console.result(&done, || {
                if done.is_empty() {
                    "nothing to do".into()
                } else {
                    lines.join("\n")
                }
            });
            return Ok(done.iter().any(|it| it.action == Action::Failed).into());
        }
        HostVerb::Events => {
            let mut events = pin!(fleet()?.events().await?);
            while let Some(it) = events.next().await {
                let because = if it.reasons.is_empty() {
                    String::new()
                } else {
                    format!(": {}", it.reasons.join("; "))
                };
                console.result(&it, || {
                    plain(&format!("{} {} {}{because}", it.time, it.event, it.name))
                });
            }
        }
        HostVerb::Doctor { deep } => {
            let report = match fleet() {
                Ok(fleet) => host::doctor(&fleet, deep).await,
                Err(error) => Report::unusable(&error),
            };
            console.result(&report, || table::report(&report));
            return Ok((!report.ready).into());
        }
        HostVerb::Setup { wanted, yes } => set_up(&fleet()?, &wanted, yes, console).await?,
        HostVerb::Pull { mut runtimes } => {
            if runtimes.is_empty() {
                runtimes.push(Runtime::NodePython);
            }
            let fleet = fleet()?;
            let mut pulled = Vec::new();
            for runtime in runtimes {
                pulled.push((runtime, fleet.pull(runtime).await?));
            }
            let documents: Vec<_> = pulled
                .iter()
                .map(|(runtime, built)| json!({ "runtime": runtime, "built": built }))
                .collect();
            let line = |(runtime, built): &(_, bool)| {
                format!("{runtime}: {}", if *built { "built" } else { "up to date" })
            };
            console.result(&documents, || {
                pulled.iter().map(line).collect::<Vec<_>>().join("\n")
            });
        }
        HostVerb::Config => {
            let all = settings()?.describe();
            let rows = all.iter().map(|setting| {
                let value = setting.value.clone().unwrap_or("-".into());
                table::Row {
                    style: Style::new(),
                    cells: [setting.key.into(), value, setting.source.clone()],
                }
            });
            console.result(&all, || {
                format!(
                    "{}\n\nThe file is {}",
                    table::table(["SETTING", "VALUE", "FROM"], rows),
                    Settings::file().display()
                )
            });
        }
        HostVerb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "napbox", &mut script);
            Console { json: false }.result(&(), || String::from_utf8_lossy(&script));
        }
        HostVerb::Manual => clap_mangen::Man::new(Cli::command())
            .render(&mut io::stdout())
            .map_err(|it| Error::io("print", &it))?,
        HostVerb::Watchdog { file } => {
            fs::write(&file, crate::WATCHDOG)
                .and_then(|()| fs::set_permissions(&file, fs::Permissions::from_mode(0o755)))
                .doing("write", &file)?;
        }
    }
    Ok(0)
}

async fn set_up(fleet: &Fleet, wanted: &Setup, yes: bool, console: Console) -> Result<()> {
    if !yes && !wanted.print && !io::stdin().is_terminal() {
        return Err(Error::invalid(
            "setup asks before it changes the system, and there is no terminal to ask on",
        )
        .fix("add --yes to go ahead, or --print to see the commands"));
    }
    let approve = |step: &Step| {
        warn(&format!("+ {step}"));
        yes || confirm("Run this?")
    };
    let done = host::setup(fleet, wanted, approve).await?;
    console.result(&json!({ "steps": done }), || {
        match (done.is_empty(), wanted.print) {
            (true, _) => "Nothing to do: this host is ready.".into(),
            (_, true) => done.join("\n"),
            _ => "This host is ready.".into(),
        }
    });
    Ok(())
}

/// Each connection takes two descriptors, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            maximum: most,
        },
    );
}
