//! PID 1 for containers that stop themselves.
//!
//! The [`supervisor`] is the one loop that holds deadlines, signals and reaping. All work that
//! could block or grow happens in a child that it forks: a [`keeper`] for each command, a
//! [`transfer`] for each file call, the [`tunnel`], the [`disk::meter`], the [`history`], and the
//! [`reset`] of a spare. The same binary has a few [`tools`] too.

mod arguments;
mod cgroup;
mod channel;
mod deadlines;
mod disk;
mod history;
mod identity;
mod keeper;
mod lookout;
mod processes;
mod reset;
mod seccomp;
mod supervisor;
mod sys;
mod tools;
mod transfer;
mod tunnel;

use std::io::{self, Write};

use arguments::Mode;
use supervisor::Supervisor;

/// The status of the watchdog's own failures, as in `docker run`.
const OWN_FAILURE: i32 = 125;

fn main() {
    let mode = arguments::parse(std::env::args_os().skip(1)).unwrap_or_else(|problem| {
        log(&format!("{problem}; see --help"));
        sys::exit(2)
    });
    let result = match mode {
        Mode::Print(text) => writeln!(io::stdout(), "{text}").map(|()| 0),
        Mode::Alone { settings, command } => {
            Supervisor::alone(*settings, &command).map(Supervisor::run)
        }
        Mode::Sandbox(settings) => Supervisor::sandbox(*settings).map(Supervisor::run),
        Mode::Relay => tools::relay().map(|()| 0),
        Mode::Install(path) => tools::install(&path).map(|()| 0),
    };
    sys::exit(result.unwrap_or_else(|error| {
        log(&error.to_string());
        OWN_FAILURE
    }))
}

/// Writes a line to the container's log. A closed log is no reason to stop.
fn log(line: &str) {
    let _ = io::stderr().write_all(format!("napbox-watchdog: {line}\n").as_bytes());
}

/// Prefixes an error with what was being done.
fn context<E: Into<io::Error>>(doing: &'static str) -> impl FnOnce(E) -> io::Error {
    move |error| io::Error::other(format!("cannot {doing}: {}", error.into()))
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
