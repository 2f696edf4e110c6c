//! One round of `poll`, with a token for each descriptor.

use std::{os::fd::AsFd, time::Duration};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The descriptors to wait on. Build one afresh for each round.
pub struct Poller<'fd, T> {
    fds: Vec<PollFd<'fd>>,
    tokens: Vec<T>,
}

impl<T> Default for Poller<'_, T> {
    fn default() -> Self {
        Self { fds: Vec::new(), tokens: Vec::new() }
    }
}

impl<'fd, T> Poller<'fd, T> {
    /// Wakes when `fd` can be read or written, as asked, and always when it hangs up.
    pub fn watch(&mut self, fd: &'fd impl AsFd, read: bool, write: bool, token: T) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, read);
        flags.set(PollFlags::OUT, write);
        self.fds.push(PollFd::new(fd, flags));
        self.tokens.push(token);
    }

    /// Wakes when `fd`, if there is one, can be read.
    pub fn readable(&mut self, fd: Option<&'fd impl AsFd>, token: T) {
        if let Some(fd) = fd {
            self.watch(fd, true, false, token);
        }
    }

    /// The tokens that are ready, in the order they were added, each with whether its peer has hung up.
    pub fn wait(mut self, timeout: Option<Duration>) -> Vec<(T, bool)> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted or failed round reports nothing, and the caller's loop starts the next.
        let _ = poll(&mut self.fds, timeout.as_ref());
        let events = self.tokens.into_iter().zip(self.fds.iter().map(PollFd::revents));
        events
            .filter(|(_, flags)| !flags.is_empty())
            .map(|(token, flags)| (token, flags.intersects(PollFlags::HUP | PollFlags::ERR)))
            .collect()
    }
}
