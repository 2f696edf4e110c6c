//! Many processes on one fleet, and processes that die.

use std::{collections::HashSet, fs, time::Duration};

use futures_util::future::join_all;
use napbox::{Command, Options, Run, Runtime, Timeout};

use crate::world::{World, eventually, pause};

#[test]
fn twenty_concurrent_creates_give_one_container() {
    let world = World::new();
    let outcomes = world.ok("for n in $(seq 20); do napbox create job --runtime bash & done; wait");
    assert_eq!(
        (
            outcomes.matches("created").count(),
            outcomes.matches("reused").count(),
            world.containers().len()
        ),
        (1, 19, 1)
    );
}

#[test]
fn a_kill_at_any_step_leaves_what_the_next_call_mends() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo kept >file'");
    let mut random = fastrand::Rng::with_seed(2);
    for round in 0..30 {
        let verbs = [
            format!("create job --runtime bash --force --shm {}m", 65 + round),
            format!("update job --memory {}m", 100 + round),
            "create other --runtime bash --allow ok.test".into(),
            "exec other true".into(),
            "rm other".into(),
            "stop job".into(),
            "run --runtime bash --fresh true".into(),
            "sweep".into(),
        ];
        let doomed: Vec<_> = (0..3)
            .map(|_| {
                world.spawn(&format!(
                    "exec napbox {} 2>&1",
                    random.choice(&verbs).unwrap()
                ))
            })
            .collect();
        pause(random.u64(0..250));
        drop(doomed);
        assert_eq!(
            world.ok("napbox exec job cat file"),
            "kept",
            "round {round}"
        );
    }
    world.ok("napbox rm --all --yes");
    // The engine may still be carrying out a request of a controller that has died.
    pause(2000);
    world.ok("napbox sweep");
    assert_eq!(
        (world.containers(), world.leftovers()),
        (vec![], String::new())
    );
}

#[tokio::test]
async fn a_command_that_races_the_self_stop_runs_exactly_once() {
    let world = World::with_job("--idle 200ms");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    for round in 0..40 {
        assert!(
            sandbox
                .exec(Command::shell(format!("echo {round} >>log")))
                .await
                .unwrap()
                .exit
                .success()
        );
        tokio::time::sleep(Duration::from_micros(196_000 + 200 * round)).await;
    }
    assert_eq!(world.ok("napbox exec job cat log"), world.ok("seq 0 39"));
}

#[test]
fn only_this_scopes_containers_are_touched() {
    let ours = World::with_job("");
    let theirs = World::with_job("");
    let name = ours.ok(&format!(
        "docker inspect -f '{{{{.Name}}}}' {}",
        ours.container("job")
    ));
    let stranger = ours.ok(&format!(
        "docker create --name {name}0 --label napbox.name=job napbox/bash:{}",
        env!("CARGO_PKG_VERSION")
    ));
    theirs.ok("napbox stop job");
    ours.ok("napbox rm --all --yes; napbox sweep --workspaces-older-than 0s");
    assert_eq!((ours.containers().len(), theirs.containers().len()), (0, 1));
    ours.ok(&format!("docker rm {stranger}"));
}

#[tokio::test]
async fn a_folder_swapped_for_a_symlink_never_leads_outside() {
    let world = World::with_job("--runtime python");
    world.ok("mkdir outside; echo canary >outside/file; mkdir tree; echo ours >tree/file");
    let swap = "import ctypes, os, sys\nwhile True:\n  try:\n    os.makedirs(\"d\", exist_ok=True); os.symlink(sys.argv[1], \"link\")\n  except OSError: pass\n  \
        for _ in range(1000): ctypes.CDLL(None).renameat2(-100, b\"d\", -100, b\"link\", 2)";
    world.ok(&format!("napbox exec job -d python3 -c '{swap}' $PWD/outside; napbox exec job 'until [ -e link -o -L link ]; do :; done'"));
    let files = world
        .fleet()
        .sandbox("job")
        .await
        .unwrap()
        .workspace()
        .unwrap();
    let mut outcomes = HashSet::new();
    for round in 0..3000 {
        outcomes.insert(files.write("d/file", "ours\n").is_ok());
        assert!(
            files
                .read("d/file")
                .map_or(true, |bytes| bytes != b"canary\n")
        );
        if round % 10 == 0 {
            let _ = (
                files.copy_in(world.path("tree/."), "d"),
                files.copy_out("d", world.path(&format!("out{round}"))),
            );
            let _ = (files.remove("d/file"), files.mkdir("d/sub"));
        }
    }
    assert_eq!(outcomes.len(), 2, "the race was never lost, or never won");
    world.ok("napbox rm job");
    assert_eq!(
        world.ok("ls outside; grep -rl canary ."),
        "file\n./outside/file"
    );
    assert_eq!(fs::read(world.path("outside/file")).unwrap(), b"canary\n");
}

#[tokio::test]
async fn fifty_claims_each_get_a_live_sandbox_after_spares_were_killed() {
    let world = World::new();
    let fleet = world.fleet();
    let run = |script: String| {
        fleet.run(
            Run::command(Command::shell(script)).options(Options::new().runtime(Runtime::Bash)),
        )
    };
    join_all((0..4).map(|_| run("sleep 0.5".into()))).await;
    let spares = world.containers();
    assert_eq!(spares.len(), 4);
    world.ok(&format!(
        "docker kill {}; docker rm -f {}",
        spares[0], spares[1]
    ));
    let results = join_all((0..50).map(|number| run(format!("touch {number}; sleep 1; ls")))).await;
    for (number, result) in results.into_iter().enumerate() {
        assert_eq!(result.unwrap().output.stdout_text(), format!("{number}\n"));
    }
    assert_eq!(world.containers().len(), fleet.settings().max_spares);
}

#[test]
fn a_sweep_stops_and_retires_only_what_is_not_busy() {
    let world = World::with_job("--no-self-stop --idle 1s");
    world.ok("for name in old busy; do napbox create $name --runtime bash --no-self-stop --idle 1s --lifetime 2s; done");
    world.ok(&format!(
        "docker exec -d {} sleep 900; sleep 3.5",
        world.container("busy")
    ));
    assert!(
        world
            .ok("napbox sweep --dry-run")
            .starts_with("would have stopped job")
    );
    assert_eq!(world.info("job")["state"], "running");
    assert_eq!(
        world.ok("napbox sweep"),
        "stopped job: idle\nstopped old: its lifetime has ended\nretired old: its lifetime has ended"
    );
    assert_eq!(
        (world.stop_reason("job"), &world.info("busy")["state"]),
        ("idle".into(), &"running".into())
    );
    assert_eq!(
        world.ok("napbox sweep --workspaces-older-than 1h"),
        "nothing to do"
    );
    assert!(
        world
            .ok("napbox sweep --workspaces-older-than 0s")
            .starts_with("removed old")
    );
    assert_eq!(world.json("napbox ls --json").as_array().unwrap().len(), 2);
}

#[test]
fn expired_containers_do_not_pile_up_without_a_sweep() {
    let world = World::with_job("--lifetime 1s");
    world.ok(&format!(
        "docker wait {}; napbox create next --runtime bash",
        world.container("job")
    ));
    assert_eq!(
        (&world.info("job")["state"], world.containers().len()),
        (&"retired".into(), 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn housekeeping_rides_out_an_engine_outage() {
    let world = World::with_job("--lifetime 1s");
    let mut settings = world.settings();
    settings.engine = Some(world.path("engine").display().to_string());
    settings.housekeeping = Timeout::After(Duration::from_millis(200));
    let _fleet = napbox::Fleet::open(settings).unwrap();
    pause(2500);
    assert_eq!(world.info("job")["state"], "stopped");
    world.ok("ln -s /var/run/docker.sock engine");
    eventually("it is retired", || world.info("job")["state"] == "retired");
}
