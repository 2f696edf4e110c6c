//! What a command wrote, and how it ended, as each interface reports them.

use napbox::{Command, ErrorKind, Exit, Size};
use serde_json::json;

use crate::{mock::canned_server, world::World};

#[tokio::test]
async fn a_filters_last_lines_arrive_every_time_under_load() {
    let world = World::with_job("");
    world.ok("napbox exec job -d 'while :; do :; done'");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    for round in 0..1000 {
        let output = sandbox
            .exec(Command::new([
                "bash",
                "-c",
                "exec > >(tee run.log) 2>&1; seq 1002",
            ]))
            .await
            .unwrap();
        assert_eq!(
            (
                output.stdout_text().lines().count(),
                output.exit.output_open
            ),
            (1002, false),
            "round {round}"
        );
    }
}

#[test]
fn a_slow_filter_is_waited_for_and_a_writer_that_stays_is_named() {
    let world = World::with_job("");
    let slow = "exec > >(while read -r line; do sleep 0.02; echo $line; done); seq 40";
    assert_eq!(
        world.ok(&format!("napbox exec job bash -c '{slow}' | wc -l")),
        "40"
    );
    for background in [
        "sleep 600",
        "while :; do :; done",
        "echo x | sleep 600",
        "while :; do echo >&2; sleep 0.01; done",
    ] {
        let ran = world.sh(&format!(
            "timeout 30 napbox exec job '{background} & echo ok'"
        ));
        assert!(
            ran.code == 0 && ran.stdout == "ok" && ran.stderr.contains("still holds its output"),
            "{ran:?}"
        );
        world.ok("napbox stop job");
    }
    assert_eq!(
        world
            .sh("napbox exec job 'sleep 600 >/dev/null 2>&1 & echo ok'")
            .stderr,
        ""
    );
}

#[tokio::test]
async fn long_output_keeps_both_ends() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let output = sandbox
        .exec(Command::shell("seq 1000000; echo 3 failed").max_output(Size::kib(1)))
        .await
        .unwrap();
    let text = output.stdout_text();
    assert!(
        text.starts_with("1\n2\n") && text.ends_with("1000000\n3 failed\n") && text.len() <= 1024,
        "{text}"
    );
    assert!(
        output.truncated && text.contains(" bytes left out ...]"),
        "{text}"
    );
}

#[test]
fn the_hard_deadline_fails_a_command_that_handles_term() {
    let world = World::with_job("--idle 1s --lifetime 3s");
    let ran =
        world.sh("napbox exec job --json 'trap \"exit 0\" TERM; while :; do sleep 0.1; done'");
    assert!(
        ran.code == 143
            && ran.stdout.contains(r#""exit_code":143"#)
            && ran.stdout.contains("lifetime"),
        "{ran:?}"
    );
}

#[tokio::test]
async fn nothing_that_did_not_run_passes_for_a_success() {
    let world = World::with_job("");
    assert!(!Exit::default().success());
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    assert_eq!(
        sandbox.exec(Command::default()).await.unwrap_err().kind,
        ErrorKind::InvalidInput
    );
    world.fails(
        "napbox run -e FOO=1 python:3.12 python -V",
        125,
        &["--env", "--image"],
    );
    assert_eq!(world.ok("napbox run -e 'x=1;print(x)' argument"), "1");

    let port = canned_server(format!(
        "data: {}\n\n",
        json!({ "type": "start", "id": "00000001", "terminal": false })
    ));
    for verb in ["exec job true", "run true", "attach job 00000001"] {
        world.fails(
            &format!("napbox --host 127.0.0.1:{port} --key KEY {verb}"),
            125,
            &["ended before the command did"],
        );
    }
}
