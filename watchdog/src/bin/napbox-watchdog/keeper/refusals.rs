//! What a filtered network's proxy refuses while a command runs. Most programs show only "403".

use std::{
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use napbox_protocol::{control, settings::Settings};

const SHOWN: usize = 5;
const MAX_LOG: u64 = 128 << 10;

pub struct Refusals<'a> {
    log: &'a Path,
    /// The log's length when the command began.
    before: u64,
}

impl<'a> Refusals<'a> {
    pub fn begin(settings: &'a Settings) -> Option<Self> {
        let log = &settings.filter.as_ref()?.refusals;
        Some(Self {
            log,
            before: log.metadata().map_or(0, |metadata| metadata.len()),
        })
    }

    /// The first few that differ.
    pub fn since(&self) -> Vec<String> {
        let mut text = String::new();
        if let Ok(mut file) = control::open(self.log)
            && file.seek(SeekFrom::Start(self.before)).is_ok()
        {
            let _ = file.take(MAX_LOG).read_to_string(&mut text);
        }
        let mut shown: Vec<String> = Vec::new();
        for line in text.lines() {
            if shown.len() < SHOWN && !shown.iter().any(|earlier| earlier == line) {
                shown.push(line.into());
            }
        }
        shown
    }
}
