//! `fallocate` calls, which the kernel holds until PID 1 has answered.

use std::{
    fs,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
};

use napbox_watchdog::control::Settings;

use super::meter::is_metered;
use crate::{identity, sys};

pub struct Allocation {
    id: u64,
    /// What it would add to the sandbox's use.
    pub bytes: u64,
}

impl Allocation {
    pub fn receive(listener: &OwnedFd, settings: &Settings) -> Option<Self> {
        let call = sys::receive_call(listener)?;
        let [fd, _mode, offset, length, ..] = call.data.args;
        let link = format!("/proc/{}/fd/{fd}", call.pid);
        let bytes = identity::as_owner(settings.user, || {
            if fs::read_link(&link).is_ok_and(|path| !is_metered(settings, &path)) {
                return 0;
            }
            let held = fs::metadata(&link).map_or(0, |file| file.blocks() * 512);
            offset.saturating_add(length).saturating_sub(held).min(length)
        });
        Some(Self { id: call.id, bytes })
    }

    pub fn grant(self, listener: &OwnedFd) {
        sys::answer_call(listener, self.id, None);
    }

    pub fn refuse(self, listener: &OwnedFd) {
        sys::answer_call(listener, self.id, Some(libc::ENOSPC));
    }
}
