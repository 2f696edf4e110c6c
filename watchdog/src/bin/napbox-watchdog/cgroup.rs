//! What the container's cgroup reports, under cgroup v2 and v1.

use std::{fs::File, os::unix::fs::FileExt, time::Duration};

use napbox_protocol::messages::CgroupLimits;

fn open(v2: &str, v1: &str) -> Option<File> {
    let open = |name| File::open(format!("/sys/fs/cgroup/{name}"));
    open(v2).or_else(|_| open(v1)).ok()
}

/// The number after `key` at the start of a line.
fn field(file: &File, key: &str) -> Option<u64> {
    let mut text = [0; 4096];
    let read = file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..read])
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(key)?.parse().ok())
}

/// Counts the kernel's OOM kills. PID 1 opens it once, and keepers inherit it.
pub struct OomCounter(Option<File>);

impl OomCounter {
    pub fn open() -> Self {
        Self(open("memory.events", "memory/memory.oom_control"))
    }

    pub fn read(&self) -> u64 {
        self.0
            .as_ref()
            .and_then(|file| field(file, "oom_kill "))
            .unwrap_or(0)
    }
}

/// Bytes in use, less the page cache that the kernel would drop first, as `docker stats` counts.
pub fn memory_used() -> Option<u64> {
    let used = field(&open("memory.current", "memory/memory.usage_in_bytes")?, "")?;
    let cache =
        open("memory.stat", "memory/memory.stat").and_then(|file| field(&file, "inactive_file "));
    Some(used.saturating_sub(cache.unwrap_or(0)))
}

pub fn memory_peak() -> Option<u64> {
    field(
        &open("memory.peak", "memory/memory.max_usage_in_bytes")?,
        "",
    )
}

pub fn cpu_time() -> Option<Duration> {
    let file = open("cpu.stat", "cpuacct/cpuacct.usage")?;
    let in_v2 = field(&file, "usage_usec ").map(Duration::from_micros);
    in_v2.or_else(|| field(&file, "").map(Duration::from_nanos))
}

/// What the kernel enforces, whatever the engine was asked for and accepted.
pub fn limits() -> CgroupLimits {
    // With no cgroup namespace, cgroup v2 shows the host's whole tree.
    let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::"))
        .unwrap_or_default();
    let number = |v2: &str, word: usize, v1: &str| -> Option<u64> {
        let text = std::io::read_to_string(open(&format!("{own}/{v2}"), v1)?).ok()?;
        let words: Vec<&str> = text.split_whitespace().collect();
        words.get(word).or(words.first())?.parse().ok()
    };
    let quota = number("cpu.max", 0, "cpu/cpu.cfs_quota_us");
    let period = number("cpu.max", 1, "cpu/cpu.cfs_period_us");
    CgroupLimits {
        memory: number("memory.max", 0, "memory/memory.limit_in_bytes"),
        millicpus: quota
            .zip(period)
            .and_then(|(quota, period)| (quota * 1000).checked_div(period)),
        pids: number("pids.max", 0, "pids/pids.max"),
    }
}
