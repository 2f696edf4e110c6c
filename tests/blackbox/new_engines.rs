//! What only the newer engines show. `scripts/test` runs `docker_*` as root, and `podman_*` as
//! Podman 5's user.

use crate::world::World;

#[test]
fn docker_on_another_context_is_not_taken_for_the_sandboxs_own() {
    let mut world = World::with_job("");
    world.set(
        "OTHER",
        std::env::var("NAPBOX_TEST_OTHER_ENGINE").expect("scripts/test sets this"),
    );
    world.ok("napbox exec job 'echo kept >file'; napbox exec job -d sleep 900");
    assert_eq!(world.ok("DOCKER_HOST=$OTHER napbox sweep"), "nothing to do");
    for verb in [
        "stop job",
        "rm job",
        "create job --runtime bash",
        "update job --force",
        "checkpoint create job saved",
    ] {
        world.fails(
            &format!("DOCKER_HOST=$OTHER napbox {verb}"),
            1,
            &["is on the engine at", "--engine unix://"],
        );
    }
    assert_eq!(world.processes(), "sleep 900");

    // The same engine by another path is no other engine.
    world.ok("ln -s /var/run/docker.sock alias; napbox --engine $PWD/alias stop job");
    world.fails(
        "DOCKER_HOST=$OTHER napbox exec job true",
        125,
        &["napbox update job --force"],
    );
    assert_eq!(
        world.json("DOCKER_HOST=$OTHER napbox ls --json")[0]["state"],
        "stopped"
    );
    let moved = world.ok(
        "export DOCKER_HOST=$OTHER; napbox update job --force >&2; napbox exec job cat file; napbox rm job",
    );
    assert_eq!(moved, "kept\njob");
}

#[test]
fn docker_pull_takes_a_runtimes_updates() {
    let mut world = World::new();
    world.set(
        "DOCKER_HOST",
        std::env::var("NAPBOX_TEST_OTHER_ENGINE").expect("scripts/test sets this"),
    );
    // The image is made to say that it has an old version of one package.
    world.ok(r#"napbox pull bash; tag=$(docker images napbox/bash --format '{{.Tag}}' | grep -v '\.')
        id=$(docker run -d --network none napbox/bash:$tag sed -i '/^Package: hostname$/,/^$/s/^Version: .*/Version: 0.1/' /var/lib/dpkg/status)
        docker wait $id; docker commit $id napbox/bash:$tag; docker rm $id"#);
    let version = "napbox run --runtime bash dpkg-query -W -f '${Version}' hostname";
    assert_eq!(world.ok(version), "0.1");
    assert_eq!(
        world.ok("napbox pull bash; napbox pull bash"),
        "bash: built\nbash: up to date"
    );
    assert_ne!(world.ok(version), "0.1");
}

#[test]
fn podman_that_ignores_limits_is_found_out() {
    let world = World::new();
    world.fails(
        "napbox create job --runtime bash --memory 64m --pids 20",
        1,
        &["cannot enforce limits", "NAPBOX_NO_LIMITS"],
    );
    assert_eq!(
        world.json("NAPBOX_NO_LIMITS=1 napbox create job --runtime bash --json")["limits_enforced"],
        false
    );
}

#[test]
fn podman_mounts_a_path_with_a_comma_and_commits_no_hostname() {
    let mut world = World::new();
    world.set("NAPBOX_NO_LIMITS", 1);
    world.ok("mkdir a,b; echo in >a,b/f; napbox create job --runtime bash --mount a,b:/c,d");
    assert_eq!(
        world.ok("napbox exec job cat /c,d/f; napbox fork job copy >&2; napbox exec copy 'echo $HOSTNAME'"),
        "in\ncopy"
    );
    let image = concat!("napbox/python:", env!("CARGO_PKG_VERSION"));
    assert!(
        !world
            .ok(&format!("docker inspect -f '{{{{.Config.Env}}}}' {image}"))
            .contains("HOSTNAME")
    );
}
