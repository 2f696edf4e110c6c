//! Printing. Standard output carries only the result; all else goes to standard error.

use std::{
    collections::HashMap,
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{LazyLock, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anstyle::{AnsiColor, Style};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::{Error, Notice};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
/// The status of a process that SIGPIPE killed.
pub const PIPE_CLOSED: i32 = 141;
/// napbox's own failure, where the status could otherwise be a command's.
pub const OWN_FAILURE: i32 = 125;
/// Off a terminal, a task's progress gets one line in this time.
const PLAIN_PROGRESS: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct Console {
    pub json: bool,
}

impl Console {
    /// Prints `value` as JSON, or else what `text` gives.
    pub fn result<T: Display>(self, value: &impl Serialize, text: impl FnOnce() -> T) {
        if self.json {
            print(serde_json::to_string(value).unwrap_or_default());
        } else {
            print(text());
        }
    }

    pub fn error(self, error: &Error) {
        if self.json {
            self.result(error, String::new);
        }
        // A package manager's message keeps its lines.
        let lines: Vec<_> = error.to_string().lines().map(plain).collect();
        remark(BAD, lines.join("\n"));
    }
}

fn print(text: impl Display) {
    let text = text.to_string();
    match if text.is_empty() {
        Ok(())
    } else {
        anstream::stdout().write_all(format!("{text}\n").as_bytes())
    } {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(PIPE_CLOSED),
        Err(error) => {
            remark(BAD, Error::io("write the output", &error));
            std::process::exit(OWN_FAILURE)
        }
    }
}

fn remark(style: Style, text: impl Display) {
    let _ = anstream::stderr().write_all(format!("{style}napbox:{style:#} {text}\n").as_bytes());
}

pub fn warn(text: &str) {
    remark(DOUBTFUL, plain(text));
}

/// Text of a user's or a workload's, with nothing left in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| {
            if is_unsafe(c) {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// Asks on the terminal. Anything but yes is no.
pub fn confirm(question: &str) -> bool {
    let _ = write!(io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// Shows warnings, and progress: bars on a terminal, plain lines elsewhere.
pub fn notices() -> impl Fn(Notice<'_>) + Send + Sync {
    let bars: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
    let tasks = Mutex::new(HashMap::<String, (Option<ProgressBar>, Instant)>::new());
    let style = |template| {
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
    };
    move |notice| {
        let mut tasks = tasks.lock().unwrap_or_else(PoisonError::into_inner);
        match notice {
            Notice::Warning(text) if tasks.is_empty() => warn(text),
            Notice::Warning(text) => bars.suspend(|| warn(text)),
            Notice::Began(task) if io::stderr().is_terminal() => {
                let bar = bars
                    .add(ProgressBar::new_spinner())
                    .with_prefix(plain(task));
                bar.set_style(style("{spinner} {prefix} [{elapsed}] {wide_msg}"));
                bar.enable_steady_tick(Duration::from_millis(100));
                tasks.insert(task.into(), (Some(bar), Instant::now()));
            }
            Notice::Began(task) => {
                remark(GOOD, plain(task));
                tasks.insert(task.into(), (None, Instant::now()));
            }
            Notice::Progress { task, line, bytes } => match (tasks.get_mut(task), bytes) {
                (Some((Some(bar), _)), Some((done, total))) => {
                    bar.set_style(style(
                        "{spinner} {prefix} [{elapsed}] {wide_bar} {bytes}/{total_bytes}",
                    ));
                    bar.set_length(total);
                    bar.set_position(done);
                }
                (Some((Some(bar), _)), None) => bar.set_message(plain(line)),
                (Some((None, printed)), _) if printed.elapsed() >= PLAIN_PROGRESS => {
                    *printed = Instant::now();
                    let share = bytes.map_or(String::new(), |(done, total)| {
                        format!(" {}%", done * 100 / total.max(1))
                    });
                    remark(GOOD, plain(&format!("{task}: {line}{share}")));
                }
                _ => {}
            },
            Notice::Ended(task) => tasks
                .remove(task)
                .and_then(|(bar, _)| bar)
                .iter()
                .for_each(ProgressBar::finish_and_clear),
        }
    }
}
