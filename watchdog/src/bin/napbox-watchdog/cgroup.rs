//! What the container's memory cgroup reports, under cgroup v2 and v1.

use std::{fs::File, os::unix::fs::FileExt};

fn open(v2: &str, v1: &str) -> Option<File> {
    let open = |name| File::open(format!("/sys/fs/cgroup/{name}"));
    open(v2).or_else(|_| open(v1)).ok()
}

/// The number after `key` at the start of a line.
fn field(file: &File, key: &str) -> Option<u64> {
    let mut text = [0; 4096];
    let read = file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..read]).ok()?.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

/// Counts the kernel's OOM kills. PID 1 opens it once, and keepers inherit it.
pub struct OomCounter(Option<File>);

impl OomCounter {
    pub fn open() -> Self {
        Self(open("memory.events", "memory/memory.oom_control"))
    }

    pub fn read(&self) -> u64 {
        self.0.as_ref().and_then(|file| field(file, "oom_kill ")).unwrap_or(0)
    }
}

/// Bytes in use, less the page cache that the kernel would drop first, as `docker stats` counts.
pub fn memory_used() -> Option<u64> {
    let used = field(&open("memory.current", "memory/memory.usage_in_bytes")?, "")?;
    let cache = open("memory.stat", "memory/memory.stat").and_then(|file| field(&file, "inactive_file "));
    Some(used.saturating_sub(cache.unwrap_or(0)))
}
