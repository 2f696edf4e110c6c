//! Engines and hosts that this machine lacks, played by a mock in front of the real one.

use crate::{
    mock::{Meddle, meddling_engine},
    world::World,
};

fn behind(decide: impl Fn(&str) -> Meddle + Send + Sync + 'static) -> (World, crate::mock::Seen) {
    let mut world = World::new();
    let seen = meddling_engine(&world.path("engine"), decide);
    world.set("NAPBOX_ENGINE", world.path("engine").display());
    (world, seen)
}

fn on(path: &'static str, from: &'static str, to: &'static str) -> impl Fn(&str) -> Meddle {
    move |line| {
        if line.contains(path) {
            Meddle::Response(from, to)
        } else {
            Meddle::Pass
        }
    }
}

fn pong(version: &str) -> Meddle {
    Meddle::Answer(format!(
        "HTTP/1.1 200 OK\r\nApi-Version: {version}\r\nContent-Length: 2\r\n\r\nOK"
    ))
}

#[test]
fn the_api_version_is_the_newest_that_both_speak() {
    let empty = || Meddle::Answer(crate::mock::response(200, "[]"));
    for (offered, used) in [("1.41", "/v1.41/"), ("1.44", "/v1.44/"), ("1.999", "/v1.5")] {
        let (world, seen) = behind(move |line| {
            if line.contains("_ping") {
                pong(offered)
            } else {
                empty()
            }
        });
        world.ok("napbox ls");
        let seen = seen.lock().unwrap();
        assert!(
            seen[0].starts_with("GET /_ping") || seen[0].starts_with("HEAD /_ping"),
            "{seen:?}"
        );
        assert!(seen[1].contains(used), "{seen:?}");
    }
    behind(|_| pong("1.40"))
        .0
        .fails("napbox ls", 1, &["API 1.40", "upgrade"]);
}

#[test]
fn podmans_own_states_are_understood() {
    let (world, _) = behind(on("/json", r#":"exited""#, r#":"stopped""#));
    world.ok("napbox create job --runtime bash; napbox stop job; napbox sweep");
    assert_eq!(world.json("napbox ls --json")[0]["state"], "stopped");
    let (world, _) = behind(on("/json", r#":"running""#, r#":"stopping""#));
    assert_eq!(
        world.ok("napbox create job --runtime bash >/dev/null; napbox sweep"),
        "nothing to do"
    );
}

#[test]
fn a_command_in_a_running_sandbox_and_a_warm_run_ask_nothing_of_the_engine() {
    let (world, seen) = behind(|_| Meddle::Pass);
    world.ok("napbox create job --runtime bash --env PRIVATE=value; napbox run -e 1");
    assert!(
        !std::mem::take(&mut *seen.lock().unwrap())
            .concat()
            .contains("PRIVATE")
    );
    world.ok("napbox exec job true; napbox run -e 1");
    assert_eq!(*seen.lock().unwrap(), [""; 0]);
}

#[test]
fn limits_that_would_be_ignored_are_refused_unless_waived() {
    let (world, _) = behind(on(
        "/info",
        r#""MemoryLimit":true"#,
        r#""MemoryLimit":false"#,
    ));
    world.fails(
        "napbox create job --runtime bash",
        1,
        &["cannot enforce limits on memory", "NAPBOX_NO_LIMITS"],
    );
    assert_eq!(world.leftovers(), "");
    assert_eq!(
        world.json("NAPBOX_NO_LIMITS=1 napbox create job --runtime bash --json")["limits_enforced"],
        false
    );
}

#[test]
fn under_selinux_our_mounts_are_relabelled_and_the_users_are_not() {
    let (world, seen) = behind(on(
        "/info",
        r#""SecurityOptions":["#,
        r#""SecurityOptions":["name=selinux","#,
    ));
    world.ok(
        "mkdir data; napbox create job --runtime bash --mount data:/data; napbox exec job true",
    );
    let create = seen
        .lock()
        .unwrap()
        .iter()
        .find(|request| request.contains("/containers/create"))
        .unwrap()
        .clone();
    assert!(
        create.contains(":/workspace:rw,z")
            && create.contains(":/.napbox:ro,z")
            && create.contains(r#""Target":"/data""#),
        "{create}"
    );
}

#[test]
fn an_engine_that_sees_other_files_is_an_error_and_no_empty_workspace() {
    // Over there a path may be missing, or hold something else.
    for (here, there) in [
        ("/sandboxes/job/", "/sandboxes/nowhere/"),
        ("/job/control", "/job/home"),
    ] {
        let (world, _) = behind(move |_| Meddle::Request(here, there));
        world.fails(
            "napbox create job --runtime bash",
            1,
            &["does not see this machine's files"],
        );
        assert_eq!(
            (world.containers(), world.leftovers()),
            (vec![], String::new())
        );
    }
}

#[test]
fn the_relay_takes_over_where_the_socket_does_not_cross() {
    let world = World::with_job("");
    let ran = world.sh("rm $NAPBOX_HOME/sandboxes/job/control/socket; napbox -v exec job echo hi");
    assert!(
        ran.stdout == "hi" && ran.stderr.contains("opening a relay"),
        "{ran:?}"
    );
}

#[test]
fn a_pull_carries_the_users_credentials() {
    use base64::Engine;
    let refuse = || Meddle::Answer(crate::mock::response(404, r#"{"message":"no such image"}"#));
    let (mut world, seen) = behind(move |line| {
        if line.contains("/images/create") {
            refuse()
        } else {
            Meddle::Pass
        }
    });
    world.write(
        "config.json",
        r#"{"auths":{"registry.test":{"auth":"YWRhOmh1c2g="}}}"#,
    );
    world.set("DOCKER_CONFIG", world.path("").display());
    world.fails(
        "napbox create job --image registry.test/app",
        1,
        &["cannot pull"],
    );
    let requests = seen.lock().unwrap().concat();
    let header = requests
        .lines()
        .find_map(|line| line.strip_prefix("x-registry-auth: "))
        .unwrap();
    let login =
        String::from_utf8(base64::prelude::BASE64_URL_SAFE.decode(header).unwrap()).unwrap();
    assert!(
        requests.contains("tag=latest") && login.contains(r#""username":"ada","password":"hush""#),
        "{login}"
    );
}

#[test]
fn an_engine_restart_costs_only_the_container() {
    let mut world = World::new();
    let root = world.path("d").display().to_string();
    // In a network namespace of its own, or it would delete the main engine's bridge.
    let start = format!(
        "exec unshare --net dockerd --data-root {root}/data --exec-root {root}/run --pidfile {root}.pid -H unix://{root}.sock \
         --bridge none --iptables=false --containerd-namespace napbox-test --containerd-plugins-namespace napbox-test-plugins 2>>{root}.log"
    );
    let tags = world.ok("docker images napbox/bash --format '{{.Repository}}:{{.Tag}}' | xargs");
    world.ok(&format!("docker save {tags} >image.tar"));
    world.set("DOCKER_HOST", format!("unix://{root}.sock"));
    let boot = |world: &World| {
        let engine = world.spawn(&start);
        crate::world::eventually("the engine answers", || {
            world.sh("docker version").code == 0
        });
        engine
    };
    let halt = |mut engine: crate::world::Background| {
        world.ok(&format!("kill {}", engine.child.id()));
        engine.code();
    };
    let engine = boot(&world);
    world.ok("docker load <image.tar; napbox create job --runtime bash; napbox exec job 'echo kept >file'");
    halt(engine);
    world.fails(
        "napbox exec job true",
        125,
        &["no container engine answers"],
    );
    let engine = boot(&world);
    let result = (
        world.stop_reason("job"),
        world.sh("napbox exec job cat file; napbox rm job").stdout,
    );
    halt(engine);
    assert_eq!(result, ("requested".into(), "kept\njob".into()));
}

#[test]
fn limits_are_read_back_whatever_the_engine_says() {
    let (world, _) = behind(|_| Meddle::Request(r#""PidsLimit":77"#, r#""PidsLimit":-1"#));
    for verb in [
        "create job --runtime bash --pids 77",
        "run --runtime bash --pids 77 true",
    ] {
        assert!(
            world
                .sh(&format!("napbox {verb}"))
                .stderr
                .contains("cannot enforce limits on pids")
        );
    }
    assert_eq!(world.containers(), [""; 0]);
    assert_eq!(
        world.json("NAPBOX_NO_LIMITS=1 napbox create job --runtime bash --pids 77 --json")["limits_enforced"],
        false
    );
    assert_eq!(
        world.json("napbox update job --pids 78 --json")["limits_enforced"],
        true
    );
    world.fails("napbox create other --memory 999t", 1, &["lower --memory"]);
}

#[test]
fn a_hung_engine_is_named_at_once_and_given_up_on() {
    let hang = || std::thread::sleep(std::time::Duration::from_secs(900));
    let is_hung = std::sync::atomic::AtomicBool::new(false);
    let (from_the_start, _) = behind(move |_| (hang(), Meddle::Pass).1);
    let (midway, _) = behind(move |line| {
        if is_hung.fetch_or(
            line.contains("/containers/json"),
            std::sync::atomic::Ordering::SeqCst,
        ) || line.contains("/containers/json")
        {
            hang();
        }
        Meddle::Pass
    });
    let callers = [
        from_the_start.spawn("exec napbox doctor 2>&1"),
        midway.spawn("exec napbox ls 2>&1"),
    ];
    for mut caller in callers {
        assert!(
            caller
                .line()
                .contains("still waiting for the container engine at unix://")
        );
        let rest = std::io::read_to_string(&mut caller.stdout).unwrap();
        assert!(
            rest.contains("/engine has not answered in") && caller.code() == Some(1),
            "{rest}"
        );
    }
}

#[test]
fn under_userns_remap_nothing_is_committed() {
    let (world, _) = behind(on(
        "/info",
        r#""SecurityOptions":["#,
        r#""SecurityOptions":["name=userns","#,
    ));
    world.ok("napbox create job --runtime bash");
    world.fails("napbox checkpoint create job saved", 1, &["userns-remap"]);
    world.fails("napbox update job --install hello", 1, &["userns-remap"]);
    assert_eq!(world.json("napbox doctor --json")["ready"], false);
}

#[test]
fn a_commit_that_loses_files_is_an_error() {
    let (world, _) = behind(|line| {
        let Some(tag) = line
            .split(['&', ' '])
            .find_map(|part| part.strip_prefix("tag="))
            .filter(|_| line.contains("/commit"))
        else {
            return Meddle::Pass;
        };
        let unchanged = concat!("napbox/bash:", env!("CARGO_PKG_VERSION"));
        std::process::Command::new("docker")
            .args(["tag", unchanged, &format!("napbox/custom:{tag}")])
            .status()
            .unwrap();
        Meddle::Answer(crate::mock::response(201, r#"{"Id":"a"}"#))
    });
    world.ok("napbox create job --runtime bash; napbox exec job 'echo new >/run/lock/new'");
    world.fails(
        "napbox update job --install hello",
        1,
        &["out of the image"],
    );
    world.ok("napbox update job --user root; napbox exec job 'echo new >/new'");
    world.fails(
        "napbox checkpoint create job saved",
        1,
        &["left /new out of the image"],
    );
}

#[test]
fn a_container_that_removes_itself_still_says_why_it_did_not_start() {
    let (world, _) = behind(|_| Meddle::Request(r#""Cmd":["sandbox""#, r#""Cmd":["nonsense""#));
    world.fails(
        "napbox run --runtime bash true",
        125,
        &["did not start", "unknown argument \"nonsense\""],
    );
}

#[test]
fn a_registrys_refusal_is_not_taken_for_there_being_none() {
    let (world, seen) = behind(|line| match line {
        _ if line.contains("/images/create") => Meddle::Answer(crate::mock::response(
            500,
            r#"{"message":"toomanyrequests"}"#,
        )),
        _ if line.contains("/images/") => {
            Meddle::Answer(crate::mock::response(404, r#"{"message":"no such image"}"#))
        }
        _ => Meddle::Pass,
    });
    // Podman's key for the same registry.
    world.write(
        "config.json",
        r#"{"auths":{"docker.io":{"auth":"YWRhOmh1c2g="}}}"#,
    );
    world.fails(
        "DOCKER_CONFIG=$PWD napbox setup --yes --runtime bash",
        1,
        &["toomanyrequests", "try again"],
    );
    let requests = seen.lock().unwrap().concat();
    let header = requests
        .lines()
        .find_map(|line| line.strip_prefix("x-registry-auth: "))
        .unwrap();
    let login = base64::Engine::decode(&base64::prelude::BASE64_URL_SAFE, header).unwrap();
    assert!(String::from_utf8(login).unwrap().contains("hush") && !requests.contains("fromSrc=-"));
}

#[test]
fn an_image_that_is_here_only_for_another_platform_is_pulled() {
    let (world, seen) = behind(
        |line| match line.contains("/images/") && line.contains("/json") {
            true => Meddle::Answer(crate::mock::response(
                200,
                r#"{"Id":"sha256:a","Os":"","Architecture":"","RootFS":{}}"#,
            )),
            false if line.contains("/images/create") => {
                Meddle::Answer(crate::mock::response(200, "{}\n"))
            }
            false => Meddle::Pass,
        },
    );
    world.fails(
        "napbox create job --image registry.test/app",
        1,
        &["for this platform"],
    );
    assert!(
        seen.lock()
            .unwrap()
            .concat()
            .contains("/images/create?fromImage=registry.test")
    );
}

#[test]
fn napbox_sets_no_new_privileges_itself_as_the_engines_option_breaks_apparmor() {
    let world = World::with_job("--allow example.test");
    let containers = world.containers();
    assert_eq!(containers.len(), 2);
    for container in containers {
        assert!(
            !world
                .ok(&format!("docker inspect {container}"))
                .contains("no-new-privileges")
        );
        let status = format!("/proc/$(docker inspect -f '{{{{.State.Pid}}}}' {container})/status");
        assert_eq!(
            world.ok(&format!("grep NoNewPrivs {status}")),
            "NoNewPrivs:\t1"
        );
    }
    assert_eq!(
        world.ok("napbox exec job grep NoNewPrivs /proc/self/status"),
        "NoNewPrivs:\t1"
    );
}
