//! Requests for room that wait for PID 1's verdict: a file call's, and `fallocate` calls, which the
//! kernel holds meanwhile.

use std::{
    fs,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
};

use napbox_protocol::settings::Settings;
use rustix::process::Pid;

use super::meter::is_metered;
use crate::{identity, sys};

pub struct Allocation {
    pub asker: Asker,
    /// What it would add to the sandbox's use.
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub enum Asker {
    /// A system call, by the kernel's id for it.
    HeldCall(u64),
    Transfer(Pid),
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
            offset
                .saturating_add(length)
                .saturating_sub(held)
                .min(length)
        });
        Some(Self {
            asker: Asker::HeldCall(call.id),
            bytes,
        })
    }
}
