use std::time::Duration;

use napbox::{CancellationToken, Command, ErrorKind, Event, Size};
use rustix::process::Signal;

use crate::world::{World, eventually, pause};

#[test]
fn streams_input_environment_and_status_all_arrive() {
    let world = World::with_job("--env KEPT=sandbox --env BOTH=sandbox");
    let script = "cat; echo $KEPT $BOTH $PWD >/dev/stdout; echo oops >/dev/stderr; exit 7";
    let ran = world.sh(&format!(
        "echo in | napbox exec job --env BOTH=command --cwd /tmp '{script}'"
    ));
    assert_eq!(
        (ran.code, &*ran.stdout, &*ran.stderr),
        (7, "in\nsandbox command /tmp", "oops")
    );
    assert_eq!(
        world.ok("napbox exec job printf '%s|' 'a b' '$HOME' ''"),
        "a b|$HOME||"
    );
    assert_eq!(world.sh("napbox exec job 'kill -USR1 $$'").code, 138);
    world.ok("head -c 3000000 /dev/urandom >noise; napbox exec job cat <noise | cmp - noise");
}

#[test]
fn never_started_differs_from_exited() {
    let world = World::with_job("");
    world.fails(
        "napbox exec job no-such-program x",
        127,
        &["no-such-program", "not found"],
    );
    world.fails(
        "napbox exec job /etc/passwd x",
        126,
        &["cannot be executed"],
    );
    world.fails(
        "napbox exec job --cwd missing true",
        125,
        &["/workspace/missing"],
    );
    assert_eq!(
        world.json("napbox exec job --json no-such-program x")["code"],
        "command_not_found"
    );
    assert_eq!(
        world.json("napbox exec job --json 'exit 127'")["exit_code"],
        127
    );
}

#[test]
fn a_timeout_kills_the_whole_tree_and_no_sibling() {
    let world = World::with_job("");
    world.ok("napbox exec job -d sleep 900");
    let script = r#"trap "" TERM; sleep 101 & nohup sleep 102 & setsid sleep 103 & (setsid sleep 104 &)
        sleep 0.5; cat /proc/[0-9]*/comm | grep -c sleep; while :; do sleep 0.1; done"#;
    let result = world.json(&format!("napbox exec job --json --timeout 4s '{script}'"));
    assert_eq!(
        (
            &result["timed_out"],
            &result["cancelled"],
            &result["exit_code"]
        ),
        (&true.into(), &false.into(), &124.into())
    );
    assert_eq!(result["stdout"], "5\n");
    assert_eq!(world.processes().trim(), "sleep 900");
}

#[test]
fn a_background_server_holds_nobody_up_and_lives_on() {
    let world = World::with_job("");
    let server =
        "until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero && touch survived";
    assert_eq!(
        world.ok(&format!("napbox exec job '({server}) & echo ok'")),
        "ok"
    );
    world
        .ok("napbox exec job --timeout 30s 'touch go; until [ -e survived ]; do sleep 0.05; done'");
}

#[test]
fn input_that_is_silent_or_unread_delays_nothing() {
    let world = World::with_job("");
    let mut silent = world.spawn("exec napbox exec job 'echo hi'");
    let _open = silent.child.stdin.take();
    assert_eq!((silent.line(), silent.code()), ("hi".into(), Some(0)));
    world.fails(
        "napbox exec job --timeout 500ms sleep 900 </dev/zero",
        124,
        &["timed out"],
    );
}

#[test]
fn ctrl_c_and_a_closed_pipe_cancel_the_tree() {
    let world = World::with_job("");
    let mut caller = world.spawn("exec napbox exec job 'setsid sleep 901 & echo up; sleep 902'");
    assert_eq!(caller.line(), "up");
    eventually("both run", || {
        world.processes().matches("sleep 90").count() >= 3
    });
    caller.signal(Signal::INT);
    assert_eq!(
        (caller.code(), world.processes()),
        (Some(130), String::new())
    );

    let ran = world.sh("napbox exec job 'sleep 903 & yes' | head -1");
    assert_eq!(
        (ran.code, &*ran.stdout, world.processes()),
        (141, "y", String::new())
    );
}

#[test]
fn a_command_outlives_its_controller_under_its_own_timeout() {
    let world = World::with_job("");
    let mut caller =
        world.spawn("exec napbox exec job --timeout 8s 'echo up; sleep 1; echo later; sleep 900'");
    assert_eq!(caller.line(), "up");
    drop(caller);
    let id = world.json("napbox ps job --json")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    world.fails(&format!("napbox wait job {id}"), 124, &["timed out"]);
    assert_eq!(world.ok(&format!("napbox logs job {id}")), "up\nlater");
}

#[tokio::test]
async fn a_token_or_a_dropped_handle_cancels() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let token = CancellationToken::new();
    let mut process = sandbox
        .spawn(Command::shell("echo up; sleep 900").cancel_on(token.clone()))
        .await
        .unwrap();
    assert_eq!(
        process.next().await.unwrap(),
        Some(Event::Stdout("up\n".into()))
    );
    token.cancel();
    let exit = process.wait().await.unwrap();
    assert!(exit.cancelled && !exit.timed_out);

    let process = sandbox
        .spawn(Command::shell("setsid sleep 900 & sleep 901"))
        .await
        .unwrap();
    assert_eq!(sandbox.inspect().await.unwrap().running.len(), 1);
    drop(process);
    while !sandbox.inspect().await.unwrap().running.is_empty() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(world.processes(), "");
}

#[tokio::test]
async fn every_byte_arrives_before_the_one_exit() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    for round in 0..1000 {
        let mut process = sandbox
            .spawn(Command::shell(format!("printf {round}; printf e >&2")))
            .await
            .unwrap();
        let mut events = Vec::new();
        while let Some(event) = process.next().await.unwrap() {
            events.push(event);
        }
        assert!(matches!(events.pop(), Some(Event::Exit(exit)) if exit.success()));
        events.sort_by_key(|event| matches!(event, Event::Stderr(_)));
        assert_eq!(
            events,
            [
                Event::Stdout(round.to_string().into()),
                Event::Stderr("e".into())
            ]
        );
    }
}

#[tokio::test]
async fn only_collected_output_is_capped_and_never_inside_a_character() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let slowly = r"for byte in 342 202 254 342 202 254; do printf \\$byte; sleep 0.02; done";
    let output = sandbox
        .exec(Command::shell(slowly).max_output(Size::bytes(5)))
        .await
        .unwrap();
    assert_eq!((&*output.stdout_text(), output.truncated), ("€", true));
    assert_eq!(
        world.json(&format!("napbox exec job --json '{slowly}'"))["stdout"],
        "€€"
    );

    let output = sandbox
        .exec(Command::shell("head -c 3000000 /dev/zero"))
        .await
        .unwrap();
    assert!(
        output.truncated
            && output.exit.success()
            && ((1 << 20) - 64..=1 << 20).contains(&output.stdout.len())
    );
    assert_eq!(
        world.ok("napbox exec job 'head -c 30000000 /dev/zero' | wc -c"),
        "30000000"
    );
}

#[tokio::test]
async fn a_container_removed_under_a_command_is_an_error_and_no_status() {
    let world = World::with_job("");
    let mut process = world
        .fleet()
        .sandbox("job")
        .await
        .unwrap()
        .spawn(Command::new(["sleep", "900"]))
        .await
        .unwrap();
    world.ok(&format!(
        "docker kill {0}; docker rm -f {0}",
        world.container("job")
    ));
    assert_eq!(process.wait().await.unwrap_err().kind, ErrorKind::Lost);
}

#[test]
fn a_secret_is_masked_across_chunks_and_stored_nowhere() {
    let mut world = World::with_job("");
    world.set("TOKEN", "hush-4711");
    let split =
        r#"printf "${TOKEN%-*}"; sleep 0.2; echo "-${TOKEN#*-}"; echo $TOKEN >&2; echo ${#TOKEN}"#;
    let ran = world.sh(&format!("napbox exec job --secret TOKEN '{split}'"));
    assert_eq!((&*ran.stdout, &*ran.stderr), ("***\n9", "***"));
    let id = world.ok("napbox exec job -d --secret TOKEN 'echo $TOKEN; sleep 900'");
    eventually("it has written", || {
        world.ok(&format!("napbox logs job {id}")) == "***"
    });
    let container = world.container("job");
    let visible = world.processes()
        + &world.ok(&format!(
            "napbox exec job env; docker inspect {container}; docker logs {container} 2>&1; napbox ps job"
        ));
    assert!(visible.contains("sleep 900") && !visible.contains("hush"));
    world.ok("napbox stop job");
    pause(100);
    assert_eq!(world.sh("grep -rl hush-4711 $NAPBOX_HOME").stdout, "");
}

#[test]
fn output_that_is_still_with_a_filter_arrives() {
    let world = World::with_job("");
    let result =
        world.json("napbox exec job --json bash -c 'exec > >(tee run.log) 2>&1; seq 1002'");
    assert_eq!(
        (
            result["stdout"].as_str().unwrap().lines().count(),
            &result["output_open"]
        ),
        (1002, &false.into())
    );
    assert_eq!(
        world.json("napbox exec job --json 'sleep 600 & echo ok'")["output_open"],
        true
    );
}
