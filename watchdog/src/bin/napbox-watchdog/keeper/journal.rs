//! A command's entry in the journal, written as well as a full disk allows.

use std::{path::Path, time::Duration};

use napbox_protocol::{control::CONTROL, journal::Entry, settings::Settings};

/// How often, and how many times, to try again on a full disk. Meanwhile the keeper answers for it.
const TRY_AGAIN: Duration = Duration::from_secs(1);
const ATTEMPTS: u32 = 3600;

pub struct Journal {
    /// A spare has none.
    is_kept: bool,
    pub has_entry: bool,
    attempts_left: u32,
}

impl Journal {
    pub fn new(settings: &Settings) -> Self {
        Self {
            is_kept: settings.spare.is_none(),
            has_entry: false,
            attempts_left: 0,
        }
    }

    /// The time until the next attempt, while an entry is not whole.
    pub fn next_attempt(&self) -> Option<Duration> {
        (self.attempts_left > 0).then_some(TRY_AGAIN)
    }

    pub fn write(&mut self, entry: impl FnOnce() -> Entry) {
        if !self.is_kept {
            return;
        }
        self.has_entry = true;
        let mut entry = entry();
        if entry.save(Path::new(CONTROL)).is_ok() {
            self.attempts_left = 0;
            return;
        }
        self.attempts_left = self.attempts_left.checked_sub(1).unwrap_or(ATTEMPTS);
        // It has to fit the block that it has, which may be of 4 KiB or of 1.
        for bytes in [2048, 0] {
            entry.shorten(bytes);
            if entry.save(Path::new(CONTROL)).is_ok() {
                return;
            }
        }
    }
}
