//! The user's terminal.

use std::{
    io::{self, IsTerminal},
    sync::OnceLock,
};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};

use crate::TerminalSize;

/// The settings to go back to. They are global so that a signal's exit can restore them too.
static COOKED: OnceLock<Termios> = OnceLock::new();

/// While it lives, every key goes to the command, Ctrl-C and Ctrl-Z included.
pub struct RawMode;

impl RawMode {
    pub fn enter() -> Self {
        if let Ok(mut mode) = tcgetattr(io::stdin()) {
            COOKED.get_or_init(|| mode.clone());
            mode.make_raw();
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &mode);
        }
        Self
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

pub fn restore() {
    let _ = COOKED
        .get()
        .map(|mode| tcsetattr(io::stdin(), OptionalActions::Now, mode));
}

pub fn size() -> TerminalSize {
    let size = tcgetwinsize(io::stdin())
        .or_else(|_| tcgetwinsize(io::stdout()))
        .ok()
        .filter(|size| size.ws_row > 0);
    size.map_or(
        TerminalSize {
            rows: 24,
            columns: 80,
        },
        |size| TerminalSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
    )
}

/// A `TERM` that images know: few have the entries of newer terminals.
pub fn kind() -> String {
    let known = [
        "xterm",
        "screen",
        "screen-256color",
        "tmux",
        "tmux-256color",
        "linux",
        "vt100",
        "dumb",
    ];
    std::env::var("TERM")
        .ok()
        .filter(|kind| known.contains(&kind.as_str()))
        .unwrap_or("xterm-256color".into())
}

/// Reading the terminal from a background job would stop this process.
pub fn input_is_readable() -> bool {
    !io::stdin().is_terminal()
        || tcgetpgrp(io::stdin()).map_or(true, |group| group == rustix::process::getpgrp())
}
