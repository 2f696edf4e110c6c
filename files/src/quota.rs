//! The disk limit, as whoever writes a file sees it.

use std::{io, sync::Arc};

/// The least that a file or folder takes.
pub const BLOCK: u64 = 4096;

/// Keeps count of what one writer adds.
pub trait Quota: Send + Sync {
    /// Makes sure of room for `bytes` that are yet to be spent.
    fn reserve(&self, bytes: u64) -> io::Result<()>;
    /// Takes room for `bytes` that no folder shows yet.
    fn spend(&self, bytes: u64) -> io::Result<()>;
    /// Says that spent `bytes` now show in a folder, or never will.
    fn settle(&self, bytes: u64);
}

/// Room for one file. Drop it once the file shows in a folder, or never will.
pub struct Room {
    quota: Option<Arc<dyn Quota>>,
    bytes: u64,
}

impl Room {
    /// With no quota, there is room for anything.
    pub fn take(quota: Option<&Arc<dyn Quota>>, bytes: u64) -> io::Result<Self> {
        let mut room = Self {
            quota: quota.cloned(),
            bytes: 0,
        };
        room.grow_to(bytes)?;
        Ok(room)
    }

    /// Makes it room for a file of `bytes` in all.
    pub fn grow_to(&mut self, bytes: u64) -> io::Result<()> {
        let bytes = bytes
            .checked_next_multiple_of(BLOCK)
            .unwrap_or(u64::MAX)
            .max(BLOCK);
        if let Some(quota) = &self.quota
            && bytes > self.bytes
        {
            quota.spend(bytes - self.bytes)?;
            self.bytes = bytes;
        }
        Ok(())
    }

    /// The error for a write that the sandbox's own limit has no room for.
    pub fn past_the_limit() -> io::Error {
        Self::refusal("the sandbox past its disk limit")
    }

    /// The error for one that would leave the host too little.
    pub fn host_is_short() -> io::Error {
        Self::refusal("the free space that the host keeps, which is min_free_disk")
    }

    fn refusal(what: &str) -> io::Error {
        let message = format!("it would take {what}; delete some files, or raise the limit");
        io::Error::new(io::ErrorKind::FileTooLarge, message)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if let Some(quota) = &self.quota {
            quota.settle(self.bytes);
        }
    }
}
