//! The watchdog in containers and images that are not napbox's own.

use std::time::{Duration, Instant};

use crate::world::World;

const IMAGE: &str = concat!("napbox/bash:", env!("CARGO_PKG_VERSION"));

fn docker_run(options: &str, arguments: &str) -> String {
    format!(
        "napbox watchdog dog; exec docker run --rm --network none -v $PWD/dog:/dog:ro --entrypoint /dog {options} {IMAGE} {arguments}"
    )
}

#[test]
fn alone_it_exits_with_its_commands_status() {
    let world = World::new();
    assert_eq!(
        world
            .sh(&docker_run(
                "",
                "--idle 5m --lifetime 1H -- sh -c 'sleep 900 & exit 7'"
            ))
            .code,
        7
    );
    world.fails(
        &docker_run("", "-- no-such-program"),
        127,
        &["no-such-program"],
    );
    world.fails(&docker_run("", "--idle 5"), 2, &["5s"]);
    world.fails(
        &docker_run("", "--idle 1s --lifetime 1s -- sleep 900"),
        143,
        &["stopping: lifetime"],
    );
    world.fails("./dog --idle 1s", 125, &["not PID 1"]);
}

#[test]
fn alone_it_passes_signals_on() {
    let world = World::new();
    let script =
        r#"trap "echo reload" HUP; trap "exit 9" TERM; echo up; while :; do sleep 0.1; done"#;
    let mut container = world.spawn(&docker_run(
        "--cidfile id --user 1000",
        &format!("-- sh -c '{script}'"),
    ));
    assert_eq!(container.line(), "up");
    world.ok("docker kill -s HUP $(cat id)");
    assert_eq!(container.line(), "reload");
    world.ok("docker stop -t 50 $(cat id)");
    assert_eq!(container.code(), Some(9));
}

#[test]
fn alone_it_stays_up_for_the_briefest_execs_and_then_stops() {
    let world = World::new();
    let id = world.ok(&docker_run("-d", "--idle 2s"));
    world.ok(&format!(
        "for round in $(seq 12); do sleep 0.3; docker exec {id} true; done"
    ));
    let began = Instant::now();
    assert_eq!(
        world.ok(&format!(
            "docker exec {id} true; timeout 50 docker wait {id}"
        )),
        "0"
    );
    assert!(began.elapsed() >= Duration::from_secs(2));
}

#[test]
fn an_image_needs_no_shell_and_its_entrypoint_and_user_are_set_aside() {
    let world = World::new();
    let image = format!("napbox-test/bare:{}", std::process::id());
    let changes = r#"-c 'ENTRYPOINT ["/missing"]' -c 'CMD ["x"]' -c 'USER 1234' -c 'WORKDIR /app' -c 'ENV OWN=image'"#;
    world.ok(&format!("tar ch /usr/bin/env $(ldd /usr/bin/env | grep -o '/[^ ]*') 2>/dev/null | docker import {changes} - {image}"));
    world.ok(&format!("napbox create job --image {image} --idle 2s"));
    assert!(world.ok("napbox exec job env --").contains("OWN=image"));
    world.fails("napbox exec job 'echo hi'", 127, &["sh: command not found"]);
    assert!(
        world
            .ok(&format!(
                "echo x >in; napbox run --image {image} --in in --out in:out --fresh env --; cmp in out"
            ))
            .contains("OWN=image")
    );
    assert_eq!(world.stop_reason("job"), "idle");
    world.ok(&format!("napbox rm job; docker rmi {image}"));
}
