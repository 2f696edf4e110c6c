//! One round of `poll`, with a token for each descriptor.

use std::{os::fd::AsFd, time::Duration};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// What a descriptor is waited for.
#[derive(Debug, Clone, Copy)]
pub struct Interest {
    /// That it can be read.
    pub read: bool,
    /// That it can be written.
    pub write: bool,
}

impl Interest {
    /// Only that it hangs up.
    pub const HANG_UP: Self = Self {
        read: false,
        write: false,
    };
    /// That it can be written.
    pub const WRITE: Self = Self {
        read: false,
        write: true,
    };
}

/// A descriptor that is ready.
#[derive(Debug)]
pub struct Event<T> {
    /// The token that it was added with.
    pub token: T,
    /// Whether its peer has hung up.
    pub hung_up: bool,
}

/// The descriptors to wait on. Build one afresh for each round.
pub struct Poller<'fd, T> {
    fds: Vec<PollFd<'fd>>,
    tokens: Vec<T>,
}

impl<T> Default for Poller<'_, T> {
    fn default() -> Self {
        Self {
            fds: Vec::new(),
            tokens: Vec::new(),
        }
    }
}

impl<'fd, T> Poller<'fd, T> {
    /// Wakes when `fd` can be used as asked, and always when it hangs up.
    pub fn watch(&mut self, fd: &'fd impl AsFd, interest: Interest, token: T) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, interest.read);
        flags.set(PollFlags::OUT, interest.write);
        self.fds.push(PollFd::new(fd, flags));
        self.tokens.push(token);
    }

    /// Wakes when `fd`, if there is one, can be read.
    pub fn readable(&mut self, fd: Option<&'fd impl AsFd>, token: T) {
        if let Some(fd) = fd {
            self.watch(
                fd,
                Interest {
                    read: true,
                    write: false,
                },
                token,
            );
        }
    }

    /// The descriptors that are ready, in the order they were added.
    pub fn wait(mut self, timeout: Option<Duration>) -> Vec<Event<T>> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted or failed round reports nothing, and the caller's loop starts the next.
        let _ = poll(&mut self.fds, timeout.as_ref());
        let events = self
            .tokens
            .into_iter()
            .zip(self.fds.iter().map(PollFd::revents));
        events
            .filter(|(_, flags)| !flags.is_empty())
            .map(|(token, flags)| Event {
                token,
                hung_up: flags.intersects(PollFlags::HUP | PollFlags::ERR),
            })
            .collect()
    }
}
