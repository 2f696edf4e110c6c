use std::time::{Duration, Instant};

use napbox::Command;

use crate::world::{World, eventually, pause, process_status};

fn host_pid(world: &World) -> String {
    world.ok(&format!(
        "docker inspect -f '{{{{.State.Pid}}}}' {}",
        world.container("job")
    ))
}

#[tokio::test]
async fn short_commands_file_calls_and_touches_each_keep_it_awake() {
    let world = World::with_job("--idle 1500ms");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    sandbox.touch().await.unwrap();
    let files = sandbox.workspace().unwrap();
    let pid = host_pid(&world);
    for round in 0..30 {
        match round / 10 {
            0 => drop(sandbox.exec(Command::new(["true"])).await.unwrap()),
            1 => files.write("file", "x").unwrap(),
            _ => sandbox.touch().await.unwrap(),
        }
        pause(200);
    }
    assert_eq!(host_pid(&world), pid);
}

#[test]
fn it_never_stops_early_and_counts_the_engines_exec_as_work() {
    let world = World::with_job("--idle 2s");
    let began = Instant::now();
    world.ok(&format!("docker exec {} sleep 3", world.container("job")));
    assert_eq!(world.stop_reason("job"), "idle");
    assert!(began.elapsed() >= Duration::from_secs(5));
}

#[test]
fn an_idle_watchdog_is_small_and_does_not_wake() {
    let world = World::with_job("");
    world.ok("for round in 1 2 3; do napbox exec job 'head -c 9000000 /dev/zero' >/dev/null; done");
    let pid = host_pid(&world);
    pause(1500);
    let wakes = || process_status(&pid, "voluntary_ctxt_switches");
    let before = wakes();
    pause(3000);
    assert_eq!(wakes(), before);
    assert!(process_status(&pid, "RssAnon") <= 256);
    assert!(
        napbox::WATCHDOG.len() <= 800_000,
        "is Rust's musl target installed?"
    );
    assert!(
        !std::fs::read_to_string(format!("/proc/{pid}/maps"))
            .unwrap()
            .contains(".so")
    );
}

#[test]
fn each_stop_signal_stops_it_without_waiting_for_the_grace() {
    let world = World::with_job("--grace 1h");
    for signal in ["TERM", "INT", "HUP"] {
        world.ok(&format!(
            "napbox exec job -d sleep 900; docker kill -s {signal} {}",
            world.container("job")
        ));
        assert_eq!(world.stop_reason("job"), "requested");
        assert_eq!(
            world.ok(&format!(
                "timeout 50 docker wait {}",
                world.container("job")
            )),
            "0"
        );
    }
}

#[test]
fn what_ignores_term_is_killed_after_the_grace() {
    let world = World::with_job("--grace 1s");
    let mut stubborn = world.spawn("exec napbox exec job 'trap \"\" TERM; echo up; sleep 900'");
    assert_eq!(stubborn.line(), "up");
    let began = Instant::now();
    world.ok("napbox stop job");
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(stubborn.code(), Some(137));
}

#[test]
fn a_container_thawed_past_its_deadline_stops() {
    let world = World::with_job("--idle 3s");
    let container = world.container("job");
    world.ok(&format!("docker pause {container}"));
    pause(3500);
    assert!(
        world.info("job")["problem"]
            .as_str()
            .unwrap()
            .contains("paused")
    );
    world.ok(&format!("docker unpause {container}"));
    assert_eq!(world.stop_reason("job"), "idle");
}

#[test]
fn the_lifetime_counts_across_stops_and_an_expired_container_is_replaced() {
    let world = World::with_job("--lifetime 6s");
    let container = world.container("job");
    let deadline = world.info("job")["lifetime_deadline"].clone();
    world.ok("napbox stop job; napbox exec job true");
    assert_eq!(world.info("job")["lifetime_deadline"], deadline);
    assert_eq!(world.stop_reason("job"), "lifetime");
    world.ok("napbox exec job true");
    assert_ne!(world.container("job"), container);
}

#[test]
fn a_changed_deadline_holds_live_and_after_a_restart() {
    let mut world = World::new();
    world.set("NAPBOX_IDLE", "2h");
    assert_eq!(
        world.json("napbox create job --runtime bash --json")["spec"]["idle"],
        "2h"
    );
    assert_eq!(world.outcome("update job --idle 1s"), "adjusted");
    for _ in 0..2 {
        assert_eq!(world.stop_reason("job"), "idle");
        world.ok("napbox exec job true");
    }
}

#[test]
fn a_stalled_reader_costs_no_memory_and_holds_up_no_deadline() {
    let world = World::with_job("--idle 2s");
    let mut reader =
        world.spawn("exec napbox exec job --timeout 4s 'echo up; head -c 1G /dev/zero'");
    assert_eq!(reader.line(), "up");
    pause(2000);
    assert!(process_status(reader.child.id(), "RssAnon") < 16 << 10);
    assert!(world.info("job")["memory_used"].as_u64().unwrap() < 16 << 20);
    assert_eq!(world.stop_reason("job"), "idle");
    // What had been written still arrives, with the true status.
    assert!(std::io::copy(&mut reader.stdout, &mut std::io::sink()).unwrap() > 0);
    assert_eq!(reader.code(), Some(124));
}

#[test]
fn a_workload_that_meddles_with_every_process_moves_no_deadline() {
    let meddle = r#"trap "" TERM; while :; do for p in /proc/[0-9]*; do p=${p#/proc/}; [ $p = $$ ] && continue
        renice -n 19 -p $p; prlimit -p $p --nofile=0 --cpu=1; echo 1000 >/proc/$p/oom_score_adj; kill -STOP $p; kill -KILL $p
        done; touch tried; done >/dev/null 2>&1"#;
    for user in ["sandbox", "root"] {
        let world = World::with_job(&format!(
            "--user {user} --idle 2s --lifetime 5s --grace 100ms"
        ));
        let pid = host_pid(&world);
        let traits = || {
            world.ok(&format!(
                "cat /proc/{pid}/limits /proc/{pid}/oom_score_adj; ps -o ni= -p {pid}"
            ))
        };
        let before = traits();
        world.fails(
            &format!("napbox exec job --timeout 1s '{meddle}'"),
            124,
            &[],
        );
        world.ok(&format!(
            "napbox exec job rm tried; napbox exec job -d '{meddle}'"
        ));
        assert_eq!(traits(), before);
        assert_eq!(world.stop_reason("job"), "lifetime");
        eventually("it has exited", || {
            !std::path::Path::new(&format!("/proc/{pid}")).exists()
        });
    }
}
