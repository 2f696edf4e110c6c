//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use napbox_protocol::{control::wall_clock, settings::Settings};

const HELP: &str = "\
PID 1 for a container that stops itself.

Usage: napbox-watchdog [--idle D] [--lifetime D] [--grace D] [-- COMMAND...]
       napbox-watchdog install FILE

  --idle D      stop when no process has run for this long (default 5m, or off)
  --lifetime D  stop this long after the start, once nothing runs, and one idle
                timeout later whatever runs (default 1h, or off)
  --grace D     time between TERM and KILL (default 10s)

With a COMMAND, it passes signals on and exits with that command's status.
`install` copies this program to FILE.";
const VERSION: &str = concat!("napbox-watchdog ", env!("CARGO_PKG_VERSION"));

pub enum Mode {
    Print(&'static str),
    /// The entrypoint of anyone's container.
    Alone {
        settings: Box<Settings>,
        command: Vec<OsString>,
    },
    /// PID 1 of a napbox sandbox. The settings hold until a controller sends others.
    Sandbox(Box<Settings>),
    Relay,
    Install(PathBuf),
}

pub fn parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Mode, String> {
    let mut idle = Some(Duration::from_secs(300));
    let mut lifetime = Some(Duration::from_secs(3600));
    let mut grace = Duration::from_secs(10);
    let mut generation = None;
    while let Some(argument) = arguments.next() {
        let argument = argument.to_string_lossy();
        let (flag, attached) = match argument.split_once('=') {
            Some((flag, value)) => (flag, Some(OsString::from(value))),
            None => (&*argument, None),
        };
        let mut value = || {
            let value = attached.clone().or_else(|| arguments.next());
            let value = value.ok_or_else(|| format!("{flag} needs a value"))?;
            Ok::<_, String>(value.to_string_lossy().into_owned())
        };
        match flag {
            "--" => break,
            "--idle" => idle = duration(&value()?)?,
            "--lifetime" => lifetime = duration(&value()?)?,
            "--grace" => grace = duration(&value()?)?.unwrap_or_default(),
            "-h" | "--help" => return Ok(Mode::Print(HELP)),
            "-V" | "--version" => return Ok(Mode::Print(VERSION)),
            "sandbox" => generation = Some(value()?),
            "relay" => return Ok(Mode::Relay),
            "install" => return Ok(Mode::Install(value()?.into())),

            _ => {
                return Err(format!(
                    "unknown argument {argument:?} (a command goes after --)"
                ));
            }
        }
    }
    let expires = lifetime.map(|lifetime| wall_clock().saturating_add(lifetime));
    let settings = Settings {
        idle,
        expires,
        grace,
        self_stop: true,
        ..Settings::default()
    };
    Ok(match generation {
        Some(generation) => Mode::Sandbox(
            Settings {
                generation,
                ..settings
            }
            .into(),
        ),
        None => Mode::Alone {
            settings: settings.into(),
            command: arguments.collect(),
        },
    })
}

fn duration(text: &str) -> Result<Option<Duration>, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    napbox_protocol::duration::parse(text).map(Some)
}
