//! The command line.

use std::{ffi::OsString, time::Duration};

use napbox_watchdog::control::{Settings, wall_clock};

const HELP: &str = "\
PID 1 for a container that stops itself.

Usage: napbox-watchdog [--idle D] [--lifetime D] [--grace D] [-- COMMAND...]

  --idle D      stop when no process has run for this long (default 5m, or off)
  --lifetime D  stop this long after the start, once nothing runs, and one idle
                timeout later whatever runs (default 1h, or off)
  --grace D     time between TERM and KILL (default 10s)

With a COMMAND, it passes signals on and exits with that command's status.";

pub enum Mode {
    Print(&'static str),
    /// The entrypoint of anyone's container.
    Alone(Box<Settings>, Vec<OsString>),
    /// PID 1 of the napbox sandbox of this generation.
    Sandbox(String),
    Relay,
}

pub fn parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Mode, String> {
    let (mut idle, mut lifetime) = (Some(Duration::from_secs(300)), Some(Duration::from_secs(3600)));
    let mut grace = Duration::from_secs(10);
    while let Some(argument) = arguments.next() {
        let argument = argument.to_string_lossy();
        let (flag, attached) =
            argument.split_once('=').map_or((&*argument, None), |(f, v)| (f, Some(v.into())));
        let mut value = || {
            let value = attached.clone().or_else(|| arguments.next());
            value.map(|value| value.to_string_lossy().into_owned()).ok_or(format!("{flag} needs a value"))
        };
        match flag {
            "--" => break,
            "--idle" => idle = duration(&value()?)?,
            "--lifetime" => lifetime = duration(&value()?)?,
            "--grace" => grace = duration(&value()?)?.unwrap_or_default(),
            "-h" | "--help" => return Ok(Mode::Print(HELP)),
            "-V" | "--version" => {
                return Ok(Mode::Print(concat!("napbox-watchdog ", env!("CARGO_PKG_VERSION"))));
            }
            "sandbox" => return Ok(Mode::Sandbox(value()?)),
            "relay" => return Ok(Mode::Relay),

            _ => return Err(format!("unknown argument {argument:?} (a command goes after --)")),
        }
    }
    let expires = lifetime.map(|lifetime| wall_clock().saturating_add(lifetime));
    Ok(Mode::Alone(
        Settings { idle, expires, grace, self_stop: true, ..Settings::default() }.into(),
        arguments.collect(),
    ))
}

fn duration(text: &str) -> Result<Option<Duration>, String> {
    if text.eq_ignore_ascii_case("off") { Ok(None) } else { napbox_watchdog::duration::parse(text).map(Some) }
}
