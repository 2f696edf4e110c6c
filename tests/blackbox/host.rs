use crate::{
    mock::{Meddle, meddling_engine},
    world::World,
};

fn verdicts(report: &serde_json::Value, verdict: &str) -> Vec<String> {
    let checks = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["verdict"] == verdict);
    checks
        .map(|check| check["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn doctor_proves_a_ready_host_and_leaves_nothing() {
    let world = World::new();
    let report: serde_json::Value =
        serde_json::from_str(&world.ok("napbox doctor --deep --json")).unwrap();
    let passed = verdicts(&report, "ok");
    for name in [
        "engine",
        "api",
        "cgroups",
        "images",
        "memory limit",
        "cpu limit",
        "pids limit",
        "self-stop",
    ] {
        assert!(passed.contains(&name.into()), "{report}");
    }
    assert_eq!(
        (world.containers(), world.leftovers()),
        (vec![], String::new())
    );
    let ran = world.sh("napbox doctor --engine /no/such.sock");
    assert!(
        ran.code == 1 && ran.stdout.contains("fix: ") && ran.stdout.ends_with("not ready."),
        "{ran:?}"
    );
}

#[test]
fn a_limit_that_is_accepted_and_ignored_fails_the_deep_check() {
    let world = World::new();
    meddling_engine(&world.path("engine"), |_| {
        Meddle::Request(r#""PidsLimit":77"#, r#""PidsLimit":-1"#)
    });
    assert_eq!(
        verdicts(
            &world.json("napbox doctor --deep --json --engine $PWD/engine"),
            "failure"
        ),
        ["pids limit"]
    );
}

#[test]
fn rootless_podman_under_cgroup_v1_is_such_a_host() {
    let world = World::new();
    let podman = std::env::var("NAPBOX_TEST_AS_PODMAN_USER").expect("scripts/test sets this");
    let report = world.json(&format!("{podman} napbox doctor --deep --json"));
    let create = world.sh(&format!("{podman} napbox run --runtime bash --fresh true"));
    assert!(
        verdicts(&report, "ok").contains(&"subuid".into()),
        "{report}"
    );
    // With no systemd to delegate controllers, a cgroup v2 host enforces none either.
    assert!(
        verdicts(&report, "failure").contains(&"memory limit".into()) && report["ready"] == false,
        "{report}"
    );
    assert!(
        create.code == 125 && create.stderr.contains("cannot enforce limits"),
        "{create:?}"
    );
}

#[test]
fn setup_asks_first_and_a_second_run_does_nothing() {
    let world = World::new();
    world.fails("napbox setup", 1, &["no terminal", "--yes", "--print"]);
    assert_eq!(
        world.ok("napbox setup --yes"),
        "Nothing to do: this host is ready."
    );
    assert_eq!(
        world.ok("napbox pull python bash"),
        "python: up to date\nbash: up to date"
    );
    // A socket of the usual name that nothing listens on, so that there is an engine to start.
    let missing = "--engine $PWD/run/docker.sock";
    assert!(
        world
            .ok(&format!("napbox setup --print {missing}"))
            .contains("docker")
    );
    let declined = world.sh(&format!(
        "echo n | script -qec 'napbox setup {missing}' /dev/null"
    ));
    assert!(
        declined.code == 1
            && declined.stdout.contains("Run this? [y/N]")
            && declined.stdout.contains("setup stopped before"),
        "{declined:?}"
    );
}
