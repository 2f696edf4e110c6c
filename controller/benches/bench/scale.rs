//! Many sandboxes, and many commands. These take minutes, so they run only when named.

use std::{cell::Cell, fs, time::Duration};

use futures_util::future::join_all;
use napbox::{Options, StopReason};

use crate::{
    fleet::grow,
    rig::{Rig, Target::Within, at_most, bash, compare, median, run_true, status_field},
    server::Server,
};

pub async fn sandboxes(rig: &Rig) {
    let (sandbox, _) = rig.sandbox("s0", &bash().idle(napbox::Timeout::Off)).await;
    let alone = median(3000, async |_| run_true(&sandbox).await).await;
    grow(rig, 50).await;
    compare(
        "`true` with 500 sandboxes",
        median(3000, async |_| run_true(&sandbox).await).await,
        ("with one", alone),
        Within(1.2),
    );

    let mut deadlines = Vec::new();
    for name in rig.fleet.sandbox_names() {
        let sandbox = rig
            .fleet
            .update(&name, &Options::new().idle(Duration::from_secs(10)), false)
            .await
            .unwrap()
            .sandbox;
        deadlines.push((
            humantime::parse_rfc3339(&sandbox.inspect().await.unwrap().idle_deadline.unwrap())
                .unwrap(),
            name,
        ));
    }
    // Nothing of napbox's runs on the host meanwhile: this process's only thread sleeps.
    std::thread::sleep(Duration::from_secs(40));
    assert!(
        rig.fleet
            .list()
            .await
            .unwrap()
            .iter()
            .all(|info| info.stop_reason == Some(StopReason::Idle))
    );
    let stopped_at = |name: &str| {
        fs::metadata(
            rig.fleet
                .settings()
                .home
                .join(format!("sandboxes/{name}/control/phase")),
        )
        .unwrap()
        .modified()
        .unwrap()
    };
    let late = deadlines.iter().map(|(deadline, name)| {
        stopped_at(name)
            .duration_since(*deadline)
            .unwrap_or_default()
    });
    at_most(
        "… all 500 begin to stop within, of their deadline",
        late.max().unwrap().as_secs_f64() * 1000.0,
        "ms",
        1000.0,
    );
}

/// A process's private KiB and open descriptors, and the KiB of the state folder.
fn usage(rig: &Rig, pid: &str) -> [f64; 3] {
    std::thread::sleep(Duration::from_secs(1));
    let count = |script: String| rig.process(&["sh", "-c", &script]).parse().unwrap();
    [
        status_field(pid, "RssAnon"),
        count(format!("ls /proc/{pid}/fd | wc -l")),
        count("du -sk $NAPBOX_HOME | cut -f1".into()),
    ]
}

fn report_growth(what: &str, before: [f64; 3], after: [f64; 3], memory: f64) {
    at_most(
        &format!("{what}: growth in memory"),
        after[0] - before[0],
        "KiB",
        memory,
    );
    at_most("… in descriptors", after[1] - before[1], "", 0.0);
    at_most("… on disk", after[2] - before[2], "KiB", 0.0);
}

/// Does `work` so many times, eight at once.
async fn repeat(total: u32, work: impl AsyncFn()) {
    let left = Cell::new(total);
    let worker = async |_| {
        while left.replace(left.get().saturating_sub(1)) > 0 {
            work().await;
        }
    };
    join_all((0..8).map(worker)).await;
}

pub async fn endurance(rig: &Rig) {
    let (sandbox, container) = rig
        .sandbox("job", &bash().cpus(napbox::Cpus::whole(2)))
        .await;
    let pid = rig.process(&["docker", "inspect", "-f", "{{.State.Pid}}", &container]);
    let mut seen = Vec::new();
    for total in [2000, 100_000] {
        repeat(total, async || run_true(&sandbox).await).await;
        seen.push(usage(rig, &pid));
    }
    report_growth("The watchdog over 100,000 commands", seen[0], seen[1], 16.0);

    let server = Server::start(rig);
    for total in [5000, 100_000] {
        repeat(total, async || server.execute().await).await;
        seen.push(usage(rig, &server.child.id().to_string()));
    }
    report_growth(
        "The server over 100,000 one-off runs",
        seen[2],
        seen[3],
        1024.0,
    );
    server.stop(rig);
}
