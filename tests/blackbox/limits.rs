use futures_util::future::join_all;
use napbox::Command;

use crate::world::{World, eventually};

#[test]
fn running_out_of_memory_is_named_and_survived() {
    let world = World::with_job("--runtime python --memory 64m --idle 3s");
    let hog = |megabytes| {
        format!("python3 -c \"import time; x = b'x' * ({megabytes} << 20); time.sleep(2)\"")
    };
    for script in [
        hog(200),
        format!("for n in $(seq 12); do {} & done; wait", hog(12)),
    ] {
        let result = world.json(&format!(
            "napbox exec job --json \"$(cat <<'E'\n{script}\nE\n)\""
        ));
        assert_eq!(result["oom_killed"], true, "{result}");
        assert_eq!(
            world.json("napbox exec job --json 'kill -9 $$'")["oom_killed"],
            false
        );
    }
    assert_eq!(world.stop_reason("job"), "idle");
}

#[test]
fn a_watchdog_killed_for_memory_says_so() {
    let world = World::with_job("--memory 32m");
    let pid = world.ok(&format!(
        "docker inspect -f '{{{{.State.Pid}}}}' {}",
        world.container("job")
    ));
    let fill = "echo 0 >/proc/$$/oom_score_adj; echo up; until [ -e go ]; do sleep 0.1; done; cat /dev/zero >/dev/shm/fill";
    let mut filler = world.spawn(&format!("exec napbox exec job '{fill}'"));
    assert_eq!(filler.line(), "up");
    // This makes the watchdog the kernel's first choice, as it is once only tmpfs holds the memory.
    world.ok(&format!(
        "echo 1000 >/proc/{pid}/oom_score_adj; touch go; napbox cp go job:"
    ));
    assert_eq!(filler.code(), Some(125));
    assert_eq!(world.stop_reason("job"), "oom");
}

#[test]
fn at_the_pids_limit_status_kill_and_stop_still_work() {
    let world = World::with_job("--runtime python --pids 24 --grace 100ms");
    let fill = "import os, time\nwhile True:\n  try:\n    if os.fork() == 0: os.setsid()\n  except OSError: time.sleep(0.01)";
    let fill_up = || {
        let id = world.ok(&format!("napbox exec job -d python3 -c '{fill}'"));
        eventually("nothing can fork", || {
            world.sh("napbox exec job true x").code == 125
        });
        id
    };
    let id = fill_up();
    eventually("the error is clear", || {
        world
            .sh("napbox exec job true x")
            .stderr
            .contains("pids limit")
    });
    assert_eq!(world.info("job")["state"], "running");
    world.ok(&format!(
        "napbox kill job {id}; napbox wait job {id} || true"
    ));
    assert_eq!(world.processes(), "");
    fill_up();
    world.ok("napbox stop job");
    assert_eq!(world.stop_reason("job"), "requested");
    fill_up();
    world.ok("napbox update job --idle 1s --lifetime 1s");
    assert_eq!(world.stop_reason("job"), "lifetime");
}

#[tokio::test]
async fn hundreds_of_commands_among_orphans_each_get_their_own_status() {
    let world = World::with_job("--pids 4096 --cpus 2 --memory 1g");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let run = |code| {
        sandbox.exec(Command::shell(format!(
            "(sleep 1.{code}; exit 9) & (true &); sleep 1; exit {code}"
        )))
    };
    let outputs = join_all((0..500).map(|number| run(number % 256))).await;
    let codes: Vec<_> = outputs
        .into_iter()
        .map(|output| output.unwrap().exit.exit_code)
        .collect();
    assert_eq!(
        codes,
        (0..500).map(|number| number % 256).collect::<Vec<_>>()
    );
    let top = format!(
        "docker top {} -o pid,stat,comm | tail -n +2 | wc -l",
        world.container("job")
    );
    eventually("only the watchdog is left", || world.ok(&top) == "1");
}

#[test]
fn limits_are_in_force_and_pools_are_sized_from_them() {
    let world = World::with_job("--runtime python --memory 100m --cpus 0.5 --pids 99 --shm 8m");
    let read = "cd /sys/fs/cgroup; { cat memory.max cpu.max pids.max || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us pids/pids.max; } 2>/dev/null | cut -d' ' -f1";
    let read = || world.ok(&format!("napbox exec job \"{read}\""));
    assert_eq!(read(), "104857600\n50000\n99");
    assert_eq!(world.ok("napbox exec job 'echo $OMP_NUM_THREADS; df -k --output=size /dev/shm | tail -1; grep NoNewPrivs /proc/self/status'").split_whitespace().collect::<Vec<_>>(), ["1", "8192", "NoNewPrivs:", "1"]);
    let id = world.ok("napbox exec job -d sleep 900");
    assert_eq!(
        world.outcome("create job --runtime python --memory 200m --cpus 2 --pids 100 --shm 8m"),
        "adjusted"
    );
    assert_eq!(
        (read(), world.ok("napbox exec job 'echo $GOMAXPROCS'")),
        ("209715200\n200000\n100".into(), "2".into())
    );
    assert_eq!(world.outcome("update job --memory 64m"), "adjusted");
    assert_eq!(read(), "67108864\n200000\n100");
    assert!(
        world
            .ok("napbox ps job")
            .contains(&format!("{id}  running"))
    );
}

#[test]
fn commands_start_with_default_signals_and_a_raised_oom_score() {
    let world = World::with_job("");
    let status = world.ok(
        "napbox exec job grep -h -E '^(Sig(Blk|Ign)|[0-9]+$)' /proc/self/status /proc/self/oom_score_adj",
    );
    assert_eq!(
        status,
        "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n1000"
    );
}

#[test]
fn root_leaves_no_setuid_file_on_the_host() {
    let world = World::new();
    world.ok("mkdir mine");
    world.fails(
        "napbox create job --runtime python --workspace mine",
        1,
        &["belongs to root", "--user root"],
    );
    world.ok("napbox create job --runtime python --workspace mine --user root");
    let tries = "touch a b; chmod 4755 a; chmod 2755 b; install -m 4755 /bin/true c; python3 -c \"import os; os.open(\\\"d\\\", os.O_CREAT, 0o4755)\"; chmod 750 a; id -u";
    assert_eq!(world.sh(&format!("napbox exec job '{tries}'")).stdout, "0");
    assert_eq!(
        world.ok("find mine -perm /6000; stat -c %a mine/a; napbox rm job; ls mine/b"),
        "750\njob\nmine/b"
    );
}
