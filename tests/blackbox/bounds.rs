//! Stated limits and a broken watchdog, each met under a cap on memory and time.

use std::{
    io::{Read, Write},
    os::unix::net::UnixListener,
    thread,
    time::Duration,
};

use napbox_protocol::{
    frame::{self, MAX_PAYLOAD, Tag},
    messages::{CommandInfo, LiveCommand, Reply, Status},
};

use crate::world::World;

const CAPPED: &str = "timeout 50 prlimit --data=500000000 napbox";

#[test]
fn input_past_a_limit_is_refused_whatever_its_size() {
    let world = World::with_job("");
    world.ok("truncate -s 2T huge; mkdir -p deep$(printf '/d%.0s' $(seq 300))");
    let cases = [
        ("run - </dev/zero", 125, "over 32MiB"),
        ("run --in huge -e 1", 125, "over 1 TiB"),
        ("run --in /dev/zero -e 1", 125, "--memory"),
        ("run --in deep -e 1", 125, "256 deep"),
        (
            "run $(printf -- '--out %s ' $(seq 1001)) -e 1",
            125,
            "over 1000 outputs",
        ),
        ("cp deep job:", 1, "256 deep"),
        ("checkpoint import /dev/zero", 1, "not a whole"),
        ("checkpoint import /dev/urandom", 1, "not a whole"),
        ("create job --memory 99999999999999999999t", 2, "1024 TiB"),
        ("create job --idle 99999h", 2, "ten years"),
        (
            "create job --allow '/((a{99}){99}){99}/'",
            2,
            "not a regular expression",
        ),
    ];
    for (arguments, code, words) in cases {
        world.fails(&format!("{CAPPED} {arguments}"), code, &[words]);
    }
    assert_eq!(
        world.json(&format!(
            "{CAPPED} exec job --json --timeout 2s cat /dev/zero"
        ))["truncated"],
        true
    );
}

#[test]
fn a_broken_watchdog_gets_an_error_and_no_crash() {
    let world = World::with_job("");
    let ages = Some(Duration::MAX);
    let started = [
        frame::message(&Reply::Accepted(ages)),
        frame::message(&Reply::Started { terminal: false }),
    ]
    .concat();
    let info = CommandInfo {
        id: 1,
        label: "x".into(),
        started: Duration::MAX,
    };
    let status = Status {
        commands: vec![LiveCommand {
            info,
            first_exited: false,
        }],
        idle_left: ages,
        hard_left: ages,
        memory_used: Some(u64::MAX),
        ..Status::default()
    };
    let cases = [
        (
            "exec job true",
            125,
            frame::header(Tag::Message, MAX_PAYLOAD + 1).to_vec(),
        ),
        ("exec job true", 125, vec![0xff; 100]),
        (
            "exec job true",
            125,
            [
                &frame::header(Tag::Message, 10)[..],
                &[4, 255, 255, 255, 255, 255, 255, 255, 255, 1],
            ]
            .concat(),
        ),
        (
            "exec job true",
            125,
            [&started[..], &frame::message(&Reply::Taken)].concat(),
        ),
        (
            "exec job true",
            125,
            [
                &started[..],
                &frame::message(&Reply::Gap(u64::MAX)),
                &frame::header(Tag::Stdout, 1),
                b"x",
            ]
            .concat(),
        ),
        ("ls", 0, frame::message(&Reply::Status(status.clone()))),
        ("ps job", 0, frame::message(&Reply::Status(status))),
    ];
    let socket = world.home.join("sandboxes/job/control/socket");
    for (arguments, code, answer) in cases {
        std::fs::remove_file(&socket).unwrap();
        let listener = UnixListener::bind(&socket).unwrap();
        let watchdog = thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            client
                .read_exact(&mut [0; frame::HEADER_LEN])
                .and_then(|()| client.write_all(&answer))
                .unwrap();
        });
        assert!(
            !world
                .fails(&format!("{CAPPED} {arguments}"), code, &[])
                .stderr
                .contains("panicked")
        );
        watchdog.join().unwrap();
    }
}
