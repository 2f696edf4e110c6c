use crate::world::{World, eventually, pause};

#[test]
fn it_stops_itself_and_comes_back_with_its_files() {
    let world = World::with_job("--idle 2s");
    world.ok("napbox exec job 'echo 42 >answer; echo home >~/note'");
    let container = world.container("job");
    eventually("the engine sees it exit", || {
        world.ok(&format!(
            "docker inspect -f '{{{{.State.Running}}}}' {container}"
        )) == "false"
    });
    let listed = world.ok("napbox ls");
    assert!(
        listed.contains("stopped") && listed.contains("reason: idle"),
        "{listed}"
    );
    assert_eq!(
        world.ok("napbox exec job 'cat answer ~/note /sandbox/answer'"),
        "42\nhome\n42"
    );
    assert_eq!(world.container("job"), container);
}

#[test]
fn polling_its_status_does_not_keep_it_awake() {
    let world = World::with_job("--idle 2s");
    assert_eq!(world.stop_reason("job"), "idle");
}

#[test]
fn a_background_process_keeps_it_awake_until_the_hard_deadline() {
    let world = World::with_job("--idle 2s --lifetime 8s --grace 1s");
    world.ok("napbox exec job 'setsid sleep 900 >/dev/null 2>&1 &'");
    pause(3000);
    assert_eq!(world.info("job")["state"], "running");
    let ran = world.sh("napbox exec job --json --timeout 1h sleep 900");
    assert!(
        ran.stderr.contains("runs past the hard deadline")
            && ran.stdout.contains(r#""cut_off":"lifetime""#),
        "{ran:?}"
    );
    assert_eq!(world.stop_reason("job"), "lifetime");
}

#[test]
fn a_stop_gives_a_daemon_the_time_that_it_needs() {
    let world = World::with_job("--grace 1h");
    let daemon = "trap \"sleep 1; echo flushed >state; exit\" TERM; touch ready; while :; do sleep 0.1; done";
    world.write("daemon", daemon);
    world.ok("napbox cp daemon job:; napbox exec job 'setsid sh daemon >/dev/null 2>&1 & until [ -e ready ]; do sleep 0.05; done'");
    world.ok("napbox stop job");
    assert_eq!(world.stop_reason("job"), "requested");
    assert_eq!(world.ok("napbox exec job cat state"), "flushed");
}

#[test]
fn create_reuses_restarts_adjusts_and_rebuilds() {
    let world = World::new();
    let create = |options: &str| world.outcome(&format!("create job --runtime bash {options}"));
    assert_eq!(
        [create("--memory 256m"), create("--memory 128m")],
        ["created", "reused"]
    );
    world.ok("napbox exec job 'echo kept >file; echo dropped >/tmp/file'; napbox stop job");
    assert_eq!(
        [
            create("--memory 256m"),
            create("--memory 256m --env A=1 --idle 1h")
        ],
        ["restarted", "adjusted"]
    );
    assert_eq!(
        world.ok("napbox exec job 'echo $A; cat /tmp/file'"),
        "1\ndropped"
    );
    assert_eq!(
        [create("--memory 64m --shm 128m"), create("--memory 64m")],
        ["rebuilt", "reused"]
    );
    assert_eq!(
        world.ok("napbox exec job 'cat file; ls /tmp; echo $A'"),
        "kept\n1"
    );
    assert_eq!(
        (
            &world.info("job")["spec"]["memory"],
            world.containers().len()
        ),
        (&"256MiB".into(), 1)
    );
}

#[test]
fn a_busy_sandbox_is_rebuilt_only_by_force() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo kept >file'; napbox exec job -d sleep 900");
    world.fails(
        "napbox create job --runtime bash --read-only",
        1,
        &["busy", "sleep 900", "--force"],
    );
    assert_eq!(world.processes().trim(), "sleep 900");
    assert_eq!(
        world.outcome("create job --runtime bash --read-only --force"),
        "rebuilt"
    );
    assert_eq!(
        world.ok("napbox exec job 'cat file; touch /tmp/ok; grep -c \" / [^ ]* ro\" /proc/mounts'"),
        "kept\n1"
    );
}

#[test]
fn retirement_and_a_lost_container_cost_only_the_container() {
    let world = World::with_job("--lifetime 4s --env A=1");
    world.ok("napbox exec job 'echo kept >file'");
    assert_eq!(world.stop_reason("job"), "lifetime");
    eventually("a sweep retires it", || {
        world.ok("napbox sweep").contains("retired job")
    });
    assert_eq!(
        (&world.info("job")["state"], world.containers().len()),
        (&"retired".into(), 0)
    );
    let ran = world.sh("napbox exec job 'cat file; echo $A'");
    assert!(
        ran.stdout == "kept\n1" && ran.stderr.contains("only /workspace and $HOME were kept"),
        "{ran:?}"
    );

    world.ok("napbox update job --lifetime 1h");
    assert_eq!(world.sh("napbox exec job true").stderr, "");
    world.ok(&format!("docker rm -f {}", world.container("job")));
    assert_eq!(world.ok("napbox exec job cat file"), "kept");
    world.ok("napbox rm job");
    assert_eq!(
        (world.containers(), world.leftovers()),
        (vec![], String::new())
    );
}

#[test]
fn the_workload_cannot_reach_the_watchdog() {
    let world = World::with_job("");
    let status = world.ok("napbox exec job 'grep ^Cap /proc/self/status; ls /proc/self/fd'");
    assert_eq!(
        status.matches("\t0000000000000000").count(),
        status.matches("Cap").count(),
        "{status}"
    );
    assert!(
        status.contains("CapBnd") && status.ends_with("\n0\n1\n2\n3"),
        "{status}"
    );
    for reach in [
        "ls /.napbox/gate",
        "ls /.napbox/gate/control",
        "kill -0 1",
        "kill -0 $PPID",
        "echo x >/proc/1/fd/2",
        "touch /.napbox/x",
    ] {
        assert_eq!(
            world.ok(&format!(
                "napbox exec job '({reach}) >/dev/null 2>&1 || echo refused'"
            )),
            "refused",
            "{reach}"
        );
    }
    assert_eq!(world.ok("napbox exec job 'getent hosts localhost >/dev/null && whoami && tail -n +3 /proc/net/dev | grep -vc lo: || true'"), "sandbox\n0");
}

#[test]
fn a_port_is_forwarded_with_no_network() {
    use std::io::{Read, Write};
    let world = World::with_job("--runtime python");
    let server = "import socket,threading\ns=socket.create_server((\"127.0.0.1\",7000),backlog=512);open(\"up\",\"w\")\n\
        def serve(c):\n  c.sendall(b\"hi \");c.sendall(c.makefile(\"rb\").read().upper());c.close()\n\
        while 1: threading.Thread(target=serve,args=s.accept()[:1]).start()";
    world.ok(&format!(
        "napbox exec job -d python3 -c '{server}'; napbox exec job 'until [ -e up ]; do sleep 0.1; done'"
    ));
    let mut forward = world.spawn("exec napbox forward job 0:7000");
    let address = forward.line().split(' ').next().unwrap().to_owned();
    assert!(address.starts_with("127.0.0.1:"));
    let connections: Vec<_> = (0..300)
        .map(|_| std::net::TcpStream::connect(&address).unwrap())
        .collect();
    // The server speaks first and answers only after a half-close, as no plain request and reply
    // would show.
    for mut connection in &connections {
        connection.read_exact(&mut [0; 3]).unwrap();
    }
    for (index, mut connection) in connections.into_iter().enumerate() {
        let text = format!("n{index}").repeat(if index == 0 { 2_000_000 } else { 1 });
        connection.write_all(text.as_bytes()).unwrap();
        connection.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(std::io::read_to_string(connection).unwrap() == text.to_uppercase());
    }
}

#[test]
fn a_command_that_is_cut_off_never_succeeds() {
    let world = World::with_job("");
    let mut caller = world
        .spawn("exec napbox exec job 'trap \"exit 0\" TERM; echo up; while :; do sleep 0.1; done'");
    assert_eq!(caller.line(), "up");
    world.ok("napbox stop job");
    assert_eq!(caller.code(), Some(143));
}

#[test]
fn a_fast_writer_is_stopped_near_the_disk_limit() {
    let world = World::with_job("--disk 20m");
    world.fails(
        "napbox exec job 'head -c 2G /dev/zero >big'",
        137,
        &["disk limit"],
    );
    let size: u64 = world.ok("napbox exec job stat -c %s big").parse().unwrap();
    assert!((20 << 20..276 << 20).contains(&size), "{size}");
    world.ok("napbox exec job rm big; napbox exec job 'head -c 8M /dev/zero >small'");
}
