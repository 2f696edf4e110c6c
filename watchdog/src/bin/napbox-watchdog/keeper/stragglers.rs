//! How long to wait for output after a command's first process has exited.
//!
//! In `exec > >(tee log)`, the last lines are still with `tee`. In `server &`, the pipe stays open
//! for good. So the others get a little time, counted such that a busy host does not eat it: while
//! one of them waits for a CPU or a disk, only the CPU time that they get counts.

use std::{
    fs::{self, File},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    time::Duration,
};

use napbox_protocol::{
    poller::{Interest, Poller},
    settings::User,
};

use crate::{deadlines::now, identity, processes::Process};

const PATIENCE: Duration = Duration::from_millis(120);
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// The end of all waiting for a process that is never given a CPU.
const LONGEST_STARVED: Duration = Duration::from_secs(10);
/// More output than this is no remainder.
const MOST_BYTES: u64 = 16 << 20;

pub struct Stragglers {
    patience: Duration,
    progressed: Duration,
    looked: Duration,
    last: Option<Look>,
    /// The offset of the output at the first process's exit.
    offset: u64,
}

#[derive(Clone, Copy)]
struct Look {
    cpu: Duration,
    backlog: u64,
}

impl Stragglers {
    pub fn new(offset: u64) -> Self {
        Self {
            patience: PATIENCE,
            progressed: now(),
            looked: now(),
            last: None,
            offset,
        }
    }

    pub fn next_look(&self) -> Duration {
        self.looked + LOOK_AGAIN
    }

    /// Time in which the reader held the output back is not theirs.
    pub fn excuse(&mut self) {
        self.looked = now();
        self.progressed = now();
    }

    /// Whether they have had their time, now that the output has reached `offset`.
    pub fn are_overdue(
        &mut self,
        offset: u64,
        user: User,
        members: impl FnOnce() -> Vec<Process>,
    ) -> bool {
        if now() >= self.next_look() {
            self.look(&members(), user);
        }
        self.patience.is_zero()
            || offset - self.offset > MOST_BYTES
            || now() - self.progressed > LONGEST_STARVED
    }

    fn look(&mut self, members: &[Process], user: User) {
        let look = Look {
            cpu: members.iter().map(|member| member.cpu).sum(),
            backlog: identity::as_owner(user, || {
                members
                    .iter()
                    .filter_map(|member| backlog(member.pid))
                    .sum()
            }),
        };
        let last = self.last.replace(look).unwrap_or(look);
        let is_working = members
            .iter()
            .any(|member| matches!(member.state, 'R' | 'D'));
        let spent = if is_working {
            look.cpu.saturating_sub(last.cpu)
        } else {
            now() - self.looked
        };
        self.patience = self.patience.saturating_sub(spent);
        // A filter that is working through the last of its input will end, however slow it is.
        if look.backlog < last.backlog {
            self.patience = PATIENCE;
            self.progressed = now();
        }
        self.looked = now();
    }
}

/// The bytes that wait on a process's standard input, if that is a pipe that nobody writes to any
/// more.
fn backlog(pid: i32) -> Option<u64> {
    let path = format!("/proc/{pid}/fd/0");
    fs::metadata(&path)
        .ok()
        .filter(|input| input.file_type().is_fifo())?;
    let pipe = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .ok()?;
    let mut poller = Poller::default();
    poller.watch(&pipe, Interest::HANG_UP, ());
    let has_ended = !poller.wait(Some(Duration::ZERO)).is_empty();
    rustix::io::ioctl_fionread(&pipe).ok().filter(|_| has_ended)
}
