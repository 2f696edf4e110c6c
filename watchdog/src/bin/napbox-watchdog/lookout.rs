//! Noticing processes that the watchdog did not start, such as those of `docker exec`, without
//! polling.
//!
//! They are not its children, so no SIGCHLD tells of them. Engines read `/etc/passwd` as they enter
//! a container, which rings a bell here; a pidfd then tells when the visitor ends. A visit that
//! rings no bell still moves the kernel's pid counter, and that is checked before an idle stop.

use std::{fs::File, os::fd::OwnedFd, os::unix::fs::FileExt};

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::{processes::Process, sys};

pub struct Lookout {
    etc: Option<File>,
    /// `/proc/loadavg`, whose last field is the newest pid.
    counter: Option<File>,
    last_pid: Option<u32>,
    /// Whether a stranger was alive at the last look.
    pub occupied: bool,
    /// Readable when that stranger ends. Kernels before 5.3 have none, and the supervisor then
    /// polls.
    pub stranger: Option<OwnedFd>,
}

impl Lookout {
    pub fn new(etc: &str) -> Self {
        let etc = File::open(etc).ok();
        let counter = File::open("/proc/loadavg").ok();
        Self {
            etc,
            counter,
            last_pid: None,
            occupied: false,
            stranger: None,
        }
    }

    /// Starts a quiet spell: all pids so far are accounted for.
    pub fn arm(&mut self) {
        if let Some(etc) = &self.etc {
            sys::notify_on_read(etc);
        }
        self.last_pid = self.newest_pid();
    }

    /// Watches one stranger, if there is any. That is enough, as its end leads to another look.
    pub fn watch(&mut self, stranger: Option<&Process>) {
        let pid = stranger.and_then(|process| Pid::from_raw(process.pid));
        self.occupied = pid.is_some();
        self.stranger = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    }

    pub fn needs_polling(&self) -> bool {
        self.occupied && self.stranger.is_none()
    }

    /// Whether a process came and went unseen since [`Self::arm`].
    pub fn missed_a_visit(&self) -> bool {
        self.newest_pid() != self.last_pid
    }

    /// The relay enters as any visitor does, so where it is in use the counter proves nothing.
    pub fn expect_relays(&mut self) {
        self.counter = None;
        self.last_pid = None;
    }

    fn newest_pid(&self) -> Option<u32> {
        let mut line = [0; 128];
        let read = self.counter.as_ref()?.read_at(&mut line, 0).ok()?;
        str::from_utf8(&line[..read])
            .ok()?
            .split_ascii_whitespace()
            .last()?
            .parse()
            .ok()
    }
}
