//! A state folder to measure in, timing, and the table's rows.

use std::{
    fs,
    process::{self, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    time::Instant,
};

use napbox::{Command, Fleet, Options, Runtime, Sandbox, Settings, Sweep, Timeout};
use tempfile::TempDir;

pub const NAPBOX: &str = env!("CARGO_BIN_EXE_napbox");

pub struct Rig {
    pub folder: TempDir,
    pub fleet: Fleet,
}

pub fn image(runtime: Runtime) -> String {
    format!("napbox/{runtime}:{}", env!("CARGO_PKG_VERSION"))
}

pub fn bash() -> Options {
    Options::new().runtime(Runtime::Bash)
}

impl Rig {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut settings = Settings::default();
        settings.home = folder.path().join("state");
        settings.housekeeping = Timeout::Off;
        Self {
            fleet: Fleet::open(settings).unwrap(),
            folder,
        }
    }

    pub fn fleet_with(&self, key: &str, value: &str) -> Fleet {
        let mut settings = self.fleet.settings().clone();
        settings.set(key, value, "bench").unwrap();
        Fleet::open(settings).unwrap()
    }

    /// A running sandbox, and its container's id.
    pub async fn sandbox(&self, name: &str, options: &Options) -> (Sandbox, String) {
        let sandbox = self.fleet.create(name, options).await.unwrap().sandbox;
        let container = sandbox.inspect().await.unwrap().container_id.unwrap();
        (sandbox, container)
    }

    pub fn command(&self, argv: &[&str]) -> process::Command {
        let mut command = process::Command::new(argv[0]);
        command
            .args(&argv[1..])
            .env("NAPBOX_HOME", &self.fleet.settings().home)
            .current_dir(self.folder.path())
            .stdin(Stdio::null());
        command
    }

    /// Runs a whole process, and returns its output.
    pub fn process(&self, argv: &[&str]) -> String {
        let output = self.command(argv).output().unwrap();
        assert!(
            output.status.success(),
            "{argv:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    pub async fn clear(self) {
        self.process(&[NAPBOX, "rm", "--all", "--yes"]);
        let mut everything = Sweep::default();
        everything.packages_older_than = "0s".parse().ok();
        self.fleet.sweep(&everything).await.unwrap();
    }
}

pub async fn run_true(sandbox: &Sandbox) {
    assert!(
        sandbox
            .exec(Command::new(["true"]))
            .await
            .unwrap()
            .exit
            .success()
    );
}

pub fn middle(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

pub async fn once(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64() * 1000.0
}

/// The median in milliseconds, after one round to warm up. `work` gets the round's number.
pub async fn median<T>(rounds: u32, mut work: impl AsyncFnMut(u32) -> T) -> f64 {
    let mut times = Vec::new();
    for round in 0..=rounds {
        times.push(once(work(round)).await);
    }
    middle(times.split_off(1))
}

/// The milliseconds between the two values of bash's `EPOCHREALTIME` on a line.
pub fn span(line: &str) -> f64 {
    let (start, end) = line.trim().split_once(' ').unwrap();
    (end.parse::<f64>().unwrap() - start.parse::<f64>().unwrap()) * 1000.0
}

pub fn status_field(pid: impl std::fmt::Display, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix(field)?
                .split_whitespace()
                .nth(1)?
                .parse()
                .ok()
        })
        .unwrap()
}

pub enum Target {
    /// This many times faster than the baseline.
    Faster(f64),
    /// At most this many times the baseline's time.
    Within(f64),
    /// At most this many milliseconds more than the baseline.
    Plus(f64),
}

pub fn number(value: f64) -> String {
    format!(
        "{value:.*}",
        if value.abs() < 10.0 {
            2
        } else {
            usize::from(value.abs() < 100.0)
        }
    )
}

static MISSED: AtomicU32 = AtomicU32::new(0);

/// How many of the rows so far have missed their target.
pub fn missed() -> u32 {
    MISSED.load(Ordering::Relaxed)
}

fn row(cells: [&str; 5], met: bool) {
    if !met {
        MISSED.fetch_add(1, Ordering::Relaxed);
    }

    println!(
        "| {} | {} |",
        cells.join(" | "),
        if met { "yes" } else { "**no**" }
    );
}

/// Both times are in milliseconds.
pub fn compare(what: &str, ours: f64, (baseline, theirs): (&str, f64), target: Target) {
    let (result, target, met) = match target {
        Target::Faster(times) => (
            format!("{:.1}× faster", theirs / ours),
            format!("{times}×"),
            theirs / ours >= times,
        ),
        Target::Within(times) => (
            format!("{:.2}× the time", ours / theirs),
            format!("≤ {times}×"),
            ours / theirs <= times,
        ),
        Target::Plus(millis) => (
            format!("{:+.2} ms", ours - theirs),
            format!("≤ +{millis} ms"),
            ours - theirs <= millis,
        ),
    };
    row(
        [
            what,
            &format!("{} ms", number(ours)),
            &format!("{baseline}: {} ms", number(theirs)),
            &result,
            &target,
        ],
        met,
    );
}

pub fn bounded(what: &str, value: f64, unit: &str, range: std::ops::RangeInclusive<f64>) {
    let target = match (range.start().is_finite(), range.end().is_finite()) {
        (true, true) => format!("{} to {}", range.start(), range.end()),
        (true, false) => format!("≥ {}", range.start()),
        _ => format!("≤ {}", range.end()),
    };
    row(
        [
            what,
            format!("{} {unit}", number(value)).trim_end(),
            "",
            "",
            &target,
        ],
        range.contains(&value),
    );
}

pub fn at_most(what: &str, value: f64, unit: &str, most: f64) {
    bounded(what, value, unit, f64::NEG_INFINITY..=most);
}

pub fn at_least(what: &str, value: f64, unit: &str, least: f64) {
    bounded(what, value, unit, least..=f64::INFINITY);
}
