use crate::{
    mock::{Meddle, meddling_engine, response},
    world::{World, eventually},
};

#[test]
fn installed_dependencies_survive_every_kind_of_rebuild() {
    let world = World::with_job("--runtime node-python --network open");
    world.ok(
        "napbox exec job 'npm install is-number && npm install -g is-odd && pip install -q six'",
    );
    let imports = r#"napbox exec job 'node -p "require(\"is-number\")(1) && require(\"is-odd\")(1)" && python3 -c "import six"'"#;
    for options in [
        "--network open --shm 128m",
        "",
        "--runtime media",
        "--runtime browser",
        "",
    ] {
        assert_eq!(
            world.outcome(&format!("create job {options}")),
            "rebuilt",
            "{options}"
        );
        assert_eq!(world.ok(imports), "true");
    }
    world.ok("napbox update job --lifetime 1s");
    eventually("it is retired", || {
        world.ok("napbox sweep").contains("retired job")
    });
    assert_eq!(world.ok(imports), "true");
}

#[test]
fn less_access_is_never_served_by_more_and_a_default_that_rebuilds_is_pointed_out() {
    let world = World::with_job("--network open");
    let interfaces = "napbox exec job 'tail -n +3 /proc/net/dev | grep -c eth0 || true'";
    assert_eq!(world.ok(interfaces), "1");
    let ran = world.sh("napbox create job --runtime bash");
    assert_eq!(ran.stdout, "rebuilt job: network changes from open to none");
    assert!(ran.stderr.contains("--network was left out"));
    assert_eq!(world.ok(interfaces), "0");
}

#[test]
fn a_tag_that_has_moved_is_another_image() {
    let world = World::new();
    let tag = format!("napbox-test/moving:{}", std::process::id());
    let point_at = |runtime| {
        world.ok(&format!(
            "docker tag napbox/{runtime}:{} {tag}",
            env!("CARGO_PKG_VERSION")
        ))
    };
    point_at("bash");
    let create = format!("create job --image {tag}");
    assert_eq!(
        [world.outcome(&create), world.outcome(&create)],
        ["created", "reused"]
    );
    point_at("python");
    assert_eq!(world.outcome("update job --memory 1g"), "adjusted");
    assert!(
        world
            .ok(&format!("napbox {create}"))
            .contains("is now another image")
    );
    world.ok(&format!("napbox exec job python3 -V; docker rmi {tag}"));
}

#[test]
fn a_rebuild_that_fails_leaves_the_old_sandbox_usable() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo kept >/tmp/file'");
    world.fails(
        "napbox create job --image localhost:1/nothing",
        1,
        &["cannot pull"],
    );
    world.fails(
        "napbox create job --image localhost:1/nothing --replace",
        1,
        &["cannot pull"],
    );
    for step in ["create", "start"] {
        let fails =
            move |line: &str| line.starts_with("POST") && line.contains(&format!("/{step}"));
        let broken = || Meddle::Answer(response(500, r#"{"message":"out of luck"}"#));
        meddling_engine(&world.path(step), move |line| {
            if fails(line) { broken() } else { Meddle::Pass }
        });
        world.fails(
            &format!("napbox create job --runtime bash --shm 1g --engine $PWD/{step}"),
            1,
            &["out of luck"],
        );
        assert_eq!(
            (
                world.ok("napbox exec job cat /tmp/file"),
                world.containers().len()
            ),
            ("kept".into(), 1)
        );
    }
    assert_eq!(world.ok("napbox sweep"), "nothing to do");
}

#[test]
fn a_dying_sandbox_is_renewed_and_replace_starts_afresh() {
    let world = World::with_job("--lifetime 8s");
    world.ok("napbox exec job touch file; sleep 6.1");
    assert_eq!(
        world.outcome("create job --runtime bash --lifetime 8s"),
        "rebuilt"
    );
    assert_eq!(world.ok("napbox exec job ls"), "file");
    assert_eq!(
        world.outcome("create job --runtime bash --replace"),
        "created"
    );
    assert_eq!(world.ok("napbox exec job ls"), "");
}

#[test]
fn a_folder_of_the_users_sticks_and_is_never_chowned_or_deleted() {
    let world = World::new();
    world.ok(
        "install -d -o 4321 -g 4322 mine other; napbox create job --runtime bash --workspace mine",
    );
    assert_eq!(
        world.outcome("create job --runtime bash --shm 128m"),
        "rebuilt"
    );
    world.fails(
        "napbox create job --runtime bash --workspace other",
        1,
        &["another workspace"],
    );
    assert_eq!(
        world.ok("napbox exec job touch made; napbox rm job; stat -c %u:%g mine mine/made"),
        "job\n4321:4322\n4321:4322"
    );
}

#[test]
fn a_change_of_user_keeps_the_files_usable() {
    let world = World::with_job("");
    world.ok("napbox exec job 'mkdir -m 700 d; echo 1 >d/f'; napbox update job --user root; napbox exec job 'echo 2 >>d/f'");
    assert_eq!(
        world.ok(
            "napbox update job --user sandbox >/dev/null; napbox exec job 'echo 3 >>d/f; cat d/f'"
        ),
        "1\n2\n3"
    );
}

#[test]
fn a_sandbox_with_another_versions_watchdog_is_rebuilt_once_it_is_not_busy() {
    let world = World::with_job("");
    let id = world.ok("napbox exec job -d 'touch file; sleep 900'");
    world.ok(r#"sed -i 's/"protocol": 2/"protocol": 1/' $NAPBOX_HOME/sandboxes/job/record.json"#);
    world.fails(
        "napbox create job --runtime bash",
        1,
        &["another version", "busy"],
    );
    world.ok(&format!(
        "napbox kill job {id}; napbox wait job {id} || true"
    ));
    assert_eq!(
        (
            world.outcome("create job --runtime bash"),
            world.ok("napbox exec job ls")
        ),
        ("rebuilt".into(), "file".into())
    );
}
