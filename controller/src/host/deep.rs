//! Proof by a real sandbox: its limits read back from inside, and its stopping by itself.

use std::time::Duration;

use napbox_protocol::messages::StopReason;

use super::doctor::{Check, Verdict};
use crate::{
    error::Result,
    fleet::Fleet,
    link::Command,
    sandboxes::State,
    spec::{Options, Runtime, Size, Timeout},
};

const IDLE: Duration = Duration::from_secs(1);
/// Each limit's name, its files under cgroup v2 and v1, and the value that the options below give
/// it.
const LIMITS: [(&str, &str, &str, &str); 3] = [
    (
        "memory limit",
        "memory.max",
        "memory/memory.limit_in_bytes",
        "100663296",
    ),
    ("cpu limit", "cpu.max", "cpu/cpu.cfs_quota_us", "50000"),
    ("pids limit", "pids.max", "pids/pids.max", "77"),
];

pub(super) async fn prove(fleet: &Fleet) -> Vec<Check> {
    let mut settings = fleet.settings().clone();
    // The point is to see what happens, also where a real create would refuse.
    settings.no_limits = true;
    settings.max_sandboxes = None;
    settings.housekeeping = Timeout::Off;
    let name = format!("doctor-{:08x}", fastrand::u32(..));
    let proof = async {
        let mut prover = Fleet::open(settings)?;
        prover.backend = prover.backend.with_notices(fleet.backend.notices.clone());
        observe(&prover, &name).await
    };
    let checks = proof
        .await
        .unwrap_or_else(|error| vec![Check::failed("sandbox", &error)]);
    let _ = fleet.remove(&name).await;
    checks
}

async fn observe(fleet: &Fleet, name: &str) -> Result<Vec<Check>> {
    let options = Options {
        cpus: Some("0.5".parse()?),
        ..Options::new()
            .runtime(Runtime::Bash)
            .memory(Size::mib(96))
            .pids(77)
    };
    let sandbox = fleet.create(name, &options.idle(IDLE)).await?.sandbox;
    let mut checks = Vec::new();
    for (limit, v2, v1, expected) in LIMITS {
        let output = sandbox
            .exec(Command::shell(format!(
                "cd /sys/fs/cgroup && cat {v2} 2>/dev/null || cat {v1}"
            )))
            .await?;
        let seen = output
            .stdout_text()
            .split_whitespace()
            .next()
            .unwrap_or("nothing")
            .to_owned();
        let check = Check::ok(limit, "in force");
        let detail =
            format!("accepted and ignored: {expected} was asked for, and the sandbox reads {seen}");
        let fix = "mend the cgroups check above, or use a rootful engine";
        checks.push(if seen == expected {
            check
        } else {
            check.bad(Verdict::Failure, detail, fix)
        });
    }
    sandbox.touch().await?;
    let mut info = sandbox.inspect().await?;
    for _ in 0..100 {
        if info.state == State::Running {
            tokio::time::sleep(IDLE / 10).await;
            info = sandbox.inspect().await?;
        }
    }
    let check = Check::ok("self-stop", "the sandbox stopped itself when idle");
    let detail = format!(
        "ten seconds after a one-second idle timeout it is {}",
        info.state
    );
    checks.push(match info.stop_reason {
        Some(StopReason::Idle) => check,
        _ => check.bad(
            Verdict::Failure,
            detail,
            "look for an agent that runs programs inside containers",
        ),
    });
    Ok(checks)
}
