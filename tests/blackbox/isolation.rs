use crate::{
    mock::{Meddle, meddling_engine, web_server},
    world::{World, eventually},
};

fn emulating() -> World {
    let mut world = World::new();
    world.set("NAPBOX_EMULATE_MICROVM", 1);
    world
}

#[test]
fn hardware_isolation_is_never_claimed_or_faked() {
    let world = emulating();
    let levels = world.json("napbox capabilities --json");
    assert!(
        levels
            .as_array()
            .unwrap()
            .iter()
            .all(|level| level["available"] == true && level["hardware_isolated"] == false),
        "{levels}"
    );
    let cases = [
        ("", "container", "emulated"),
        ("--isolation gvisor", "gvisor", "a process on the host"),
        ("--isolation microvm", "microvm", "emulated"),
    ];
    for (option, level, why) in cases {
        let seen = meddling_engine(&world.path(level), |_| Meddle::Pass);
        let create =
            format!("napbox create job --require-isolation --engine $PWD/{level} {option}");
        world.fails(
            &create,
            1,
            &[
                &format!("active level is {level}"),
                why,
                "working KVM",
                "drop --require-isolation",
            ],
        );
        assert_eq!(
            world.json(&format!("{create} --json"))["code"],
            "isolation_required"
        );
        assert_eq!(
            (world.leftovers(), seen.lock().unwrap().len()),
            (String::new(), 0)
        );
    }
    world.ok("napbox create job --runtime bash");
    for verb in ["exec job true", "run -e 1", "run --name job true"] {
        world.fails(
            &format!("NAPBOX_REQUIRE_ISOLATION=1 napbox {verb}"),
            125,
            &["hardware isolation is required"],
        );
    }
}

#[test]
fn without_emulation_a_microvm_is_available_exactly_when_it_is_hardware() {
    let world = World::new();
    let microvm = world.json("napbox capabilities --json")[2].clone();
    assert_eq!(
        (&microvm["available"], microvm["reason"].is_null()),
        (&microvm["hardware_isolated"], microvm["available"] == true)
    );
    let created = world.json("napbox create job --runtime bash --isolation microvm --json");
    assert_eq!(
        created["code"] == "isolation_unavailable",
        microvm["available"] == false,
        "{created}"
    );
}

#[test]
fn a_level_or_runtime_that_is_missing_is_an_error() {
    let world = World::new();
    meddling_engine(&world.path("engine"), |line| {
        if line.contains("/info") {
            Meddle::Response("\"runsc\"", "\"other\"")
        } else {
            Meddle::Pass
        }
    });
    world.fails(
        "napbox run --isolation gvisor --engine $PWD/engine -e 1",
        125,
        &["gvisor is not available", "setup --isolation gvisor"],
    );
    world.fails(
        "napbox create job --oci-runtime kata",
        1,
        &["no runtime named kata"],
    );
    assert_eq!(
        world.json("napbox create job --runtime bash --oci-runtime runc --json")["spec"]["isolation"],
        "container"
    );
}

#[test]
fn a_stronger_level_reuses_no_sandbox_spare_or_install_of_a_weaker_one() {
    let world = World::with_job("");
    let kernel = |place: &str| {
        world.ok(&format!(
            "napbox run {place} --install six -e 'import six, os; print(os.uname().release)'"
        ))
    };
    assert_ne!(kernel(""), kernel("--isolation gvisor"));
    assert_eq!(world.ok("ls $NAPBOX_HOME/packages | wc -l"), "2");
    assert_eq!(
        world.outcome("create job --runtime bash --isolation gvisor"),
        "rebuilt"
    );
    assert_eq!(world.outcome("update job --memory 1g"), "rebuilt");
    assert!(world.ok("napbox exec job dmesg").contains("gVisor"));
}

#[test]
fn a_microvm_has_its_own_kernel_and_an_open_network_and_leaves_nothing() {
    let world = emulating();
    world.ok("napbox create job --runtime bash --isolation microvm --network open");
    assert_ne!(world.ok("napbox exec job uname -r"), world.ok("uname -r"));
    let gateway = world.gateway();
    let (port, _) = web_server(&gateway);
    assert!(world.ok(&format!(r#"napbox exec job bash -c 'exec 3<>/dev/tcp/{gateway}/{port}; printf "GET / HTTP/1.0\r\n\r\n" >&3; cat <&3'"#)).ends_with("hello"));
    let container = world.container("job");
    let qemu = world.ok(&format!(
        "docker top {container} -o pid,uid,comm | awk '/qemu/ && $2 != 0 {{ print $1 }}'"
    ));
    world.ok(&format!(
        "test -d /proc/{qemu}/task; docker stop {container}; test ! -d /proc/{qemu}"
    ));
    assert_eq!(world.stop_reason("job"), "requested");
}

#[test]
fn the_lifetime_holds_when_the_guest_no_longer_keeps_it() {
    let world = emulating();
    world.ok("napbox create job --runtime bash --isolation microvm --grace 0s; napbox exec job -d sleep 900; napbox update job --idle 1s --lifetime 4s");
    let container = world.container("job");
    world.ok(&format!(
        "kill -STOP $(docker top {container} -o pid,comm | awk '/qemu/ {{ print $1 }}')"
    ));
    eventually("the container exits", || {
        world.ok(&format!(
            "docker inspect -f '{{{{.State.Running}}}}' {container}"
        )) == "false"
    });
    assert!(
        world
            .ok(&format!("docker logs {container} 2>&1"))
            .contains("stopping: lifetime")
    );
}
