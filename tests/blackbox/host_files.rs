//! What a sandbox or a client can make napbox do to the host's own files.

use serde_json::json;

use crate::world::{World, eventually};

#[test]
fn nothing_is_written_through_a_symlink_that_a_sandbox_made() {
    let world = World::with_job("");
    world.ok("mkdir victims; echo alive >victims/canary");
    let plant = "mkdir -p out; echo new >file; ln -sf file out/near; ln -sf $1/canary out/far; ln -sfn $1 out/folder";
    world.fails(
        &format!("napbox run --runtime bash --out out:ran -e '{plant}' $PWD/victims"),
        0,
        &["out/far", "left out"],
    );
    assert_eq!(world.ok("ls ran"), "near");
    world.ok(&format!(
        "napbox exec job sh -c '{plant}' sh $PWD/victims; napbox cp job:out copied; test -L copied/far"
    ));
    for target in [
        "copied/far",
        "copied/folder",
        "copied/folder/",
        "copied/folder/canary",
    ] {
        world.fails(
            &format!("napbox cp job:file {target}"),
            1,
            &["came out of a sandbox"],
        );
        world.fails(
            &format!("napbox run --name job --out file:{target} true"),
            125,
            &["came out of a sandbox"],
        );
    }
    world.fails(
        "napbox run --name job --out folder:copied/ 'mkdir folder; touch folder/x'",
        125,
        &["came out of a sandbox"],
    );
    assert_eq!(world.ok("ls victims; cat victims/canary"), "canary\nalive");
}

#[test]
fn a_symlink_in_a_control_folder_leads_nowhere() {
    let world = World::with_job("");
    let id = world.ok("napbox create other --runtime bash >&2; napbox exec other touch theirs; napbox exec other -d echo private");
    world.ok(&format!(
        "napbox wait other {id}; napbox stop job; cd $NAPBOX_HOME/sandboxes/job/control
        rm -r socket commands-1; ln -s ../../other/control/{{socket,commands-1}} ."
    ));
    world.fails(&format!("napbox logs job {id}"), 1, &["no command"]);
    assert_eq!(world.ok("napbox exec job ls"), "");
}

#[tokio::test]
async fn a_write_changes_no_owner_in_a_borrowed_folder() {
    let world = World::new();
    world.ok(
        "install -d -o 4321 mine; touch new mine/{a,b,c}; napbox create job --runtime bash --workspace mine",
    );
    let files = world
        .fleet()
        .sandbox("job")
        .await
        .unwrap()
        .workspace()
        .unwrap();
    files.write("a", "1").unwrap();
    files.upload("b").unwrap().finish().unwrap();
    files.write("d", "1").unwrap();
    world.fails("napbox cp new job:c", 1, &["denied"]);
    assert_eq!(
        world.ok("chmod 666 mine/c; napbox cp new job:c; stat -c %u mine/* | xargs"),
        "0 0 0 4321"
    );
}

#[test]
fn an_interrupted_copy_leaves_nothing() {
    let world = World::with_job("");
    world.ok("head -c 600M /dev/zero >big; napbox cp big job:whole; mkdir out");
    let workspace = world.home.join("sandboxes/job/workspace");
    for (copy, folder, expected) in [
        ("big job:", workspace.clone(), "whole"),
        ("- job:piped", workspace, "whole"),
        ("job:whole out", world.path("out"), ""),
    ] {
        // The copy is stopped at its first write past 100 MB.
        let ran = world.sh(&format!(
            "ulimit -c 0 -f 100000; cat big | napbox cp {copy}"
        ));
        assert_eq!(
            (ran.code, world.ok(&format!("ls -A {}", folder.display()))),
            (153, expected.into()),
            "{copy}"
        );
    }
}

#[test]
fn a_path_is_held_to_the_policy_when_it_is_used() {
    let mut world = World::new();
    world.ok("mkdir -p allowed/data forbidden; touch forbidden/canary; printf 'a: KEY\\nb: OTHER\\n' >keys");
    world.set("NAPBOX_MAX_RUNS", 1);
    let mut server = world
        .spawn("exec napbox serve --port 0 --json --key-file keys --policy paths=$PWD/allowed,$NAPBOX_HOME");
    let ready: serde_json::Value = serde_json::from_str(&server.line()).unwrap();
    world.set("NAPBOX_HOST", ready["address"].as_str().unwrap());
    world.set("NAPBOX_KEY", "KEY");

    let mut first = world.spawn("exec napbox run --runtime bash 'echo up; cat'");
    assert_eq!(first.line(), "up");
    let mut waiting = world.spawn(
        "exec napbox run --json --runtime bash --mount $PWD/allowed/data:/data ls /data </dev/null",
    );
    let held =
        "curl -s -H 'Authorization: KEY' $NAPBOX_HOST/metrics | grep '^napbox_requests_held'";
    eventually("the second waits", || world.ok(held).ends_with(" 2"));
    world.ok("rmdir allowed/data; ln -s $PWD/forbidden allowed/data");
    drop(first);
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&waiting.line()).unwrap()["code"],
        json!("forbidden")
    );

    world.ok("napbox --key OTHER create theirs --runtime bash");
    world.fails(
        "napbox create job --runtime bash --mount $NAPBOX_HOME/tenants/b/sandboxes/theirs/workspace:/data",
        1,
        &["overlaps the state folder"],
    );
}

#[test]
fn a_folder_that_is_swapped_just_as_the_engine_mounts_it_starts_no_sandbox() {
    let mut world = World::new();
    world.ok("mkdir -p allowed/data forbidden");
    let [data, forbidden] = ["allowed/data", "forbidden"].map(|name| world.path(name));
    let mount = format!("{}:/data", data.display());
    crate::mock::meddling_engine(&world.path("engine"), move |line| {
        if line.contains("/start") {
            std::fs::remove_dir(&data).unwrap();
            std::os::unix::fs::symlink(&forbidden, &data).unwrap();
        }
        crate::mock::Meddle::Pass
    });
    let _server = world.serve("--engine $PWD/engine --policy paths=$PWD/allowed");
    let (_, answer) = world.call(
        "PUT",
        "/v1/sandboxes/job",
        &json!({ "runtime": "bash", "mounts": [mount] }),
    );
    assert!(
        answer["message"]
            .as_str()
            .unwrap()
            .contains("was replaced after it was checked"),
        "{answer}"
    );
}
