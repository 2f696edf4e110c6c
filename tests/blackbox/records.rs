//! What is stored of a sandbox: that nothing is guessed, dropped or left behind unseen.

use serde_json::json;

use crate::{
    mock::{Meddle, meddling_engine},
    world::{World, eventually},
};

#[test]
fn a_damaged_record_is_kept_and_refused_until_the_user_says_what_it_held() {
    let world = World::with_job("--read-only --env A=1");
    world.ok("napbox exec job touch kept; napbox create other --runtime bash; cp $NAPBOX_HOME/sandboxes/job/record.json whole");
    let record = "$NAPBOX_HOME/sandboxes/job/record.json";
    for damage in [
        "sed '/read_only/d' whole",
        "sed '/\"workspace\"/d' whole",
        "head -c 99 whole",
        "true",
    ] {
        world.ok(&format!("{damage} >damaged; cp damaged {record}"));
        let listed = world.json("napbox ls --json");
        assert!(
            listed[0]["problem"].as_str().unwrap().contains("damaged")
                && listed[1]["problem"].is_null(),
            "{listed}"
        );
        world.fails(
            "napbox exec job true",
            125,
            &["record.json", "napbox create job --force"],
        );
        world.fails("napbox create job", 1, &["damaged"]);
        world.ok(&format!("napbox sweep || true; cmp damaged {record}"));
    }
    world.ok(&format!(
        "(printf '\\xef\\xbb\\xbf'; sed 's/$/\\r/' whole) >{record}; napbox exec job true"
    ));
    world.ok(&format!(
        "echo broken >{record}; napbox create job --runtime bash --force"
    ));
    assert_eq!(
        world.ok(&format!("napbox exec job ls; cat {record}.damaged-*")),
        "kept\nbroken"
    );
    assert_eq!(world.containers().len(), 2);
    world.ok(&format!(r#"echo '{{"format":99}}' >{record}"#));
    world.fails("napbox create job --force", 1, &["later napbox"]);
}

#[test]
fn a_damaged_checkpoint_is_listed_and_kept() {
    let world = World::with_job("");
    world.ok(
        "napbox checkpoint create job saved; echo '{' >$NAPBOX_HOME/tags/saved/manifest.json; napbox sweep",
    );
    assert!(
        world.json("napbox checkpoint ls --json")[0]["problem"]
            .as_str()
            .unwrap()
            .contains("manifest.json")
    );
    world.fails(
        "napbox create copy --from saved",
        1,
        &["manifest.json", "mend"],
    );
    world.ok("test -d $NAPBOX_HOME/tags/saved/workspace; napbox checkpoint rm saved");
}

#[test]
fn records_and_checkpoints_are_synced_before_they_are_published_and_commands_sync_nothing() {
    let world = World::new();
    let calls = |command: &str| {
        world.ok(&format!(
            "strace -f -qq -y -o calls -e trace=fsync,fdatasync,syncfs,/^rename napbox {command} >&2"
        ));
        world.ok("grep -E -o 'sync[a-z]*\\(|rename.*(record.json|tags/saved)' calls | sed 's/^rename.*/publish/;s/.*($/sync/' | uniq | xargs || true")
    };
    assert_eq!(calls("create job --runtime bash"), "sync publish");
    assert_eq!(calls("checkpoint create job saved"), "sync publish sync");
    assert_eq!(calls("exec job true"), "");
}

#[test]
fn a_bare_create_leaves_the_settings_and_takes_the_access_away() {
    let world = World::with_job("--lifetime 8h --idle 2h --grace 1s --env A=1 --label k=v");
    let before = world.info("job");
    assert_eq!(world.outcome("create job --runtime bash"), "reused");
    assert_eq!(
        (
            &world.info("job")["spec"],
            &world.info("job")["lifetime_deadline"]
        ),
        (&before["spec"], &before["lifetime_deadline"])
    );
    world.ok(
        "napbox update job --network open; napbox create job --runtime bash --clear env --env B=2",
    );
    let spec = &world.info("job")["spec"];
    assert_eq!(
        [&spec["network"], &spec["env"], &spec["labels"]],
        [&json!("none"), &json!({ "B": "2" }), &json!({ "k": "v" })]
    );
}

#[test]
fn a_list_can_be_emptied() {
    let mut world = World::new();
    world.ok("mkdir data");
    let _server = world.serve("--policy paths=$PWD/data");
    let mount = format!("{}:/data:rw", world.path("data").display());
    let full = json!({ "runtime": "python", "mounts": [mount], "allow": ["a.test"], "deny": ["b.test"], "install": ["six"] });
    let mut expected = world.call("PUT", "/v1/sandboxes/job", &full).1["spec"].clone();
    world.ok("napbox --host $URL --key KEY update job --idle 5m");
    for (option, field) in [
        ("mounts", "mounts"),
        ("deny", "deny"),
        ("allow", "allow"),
        ("install", "packages"),
    ] {
        assert_ne!(
            std::mem::replace(&mut expected[field], json!([])),
            json!([])
        );
        assert_eq!(
            world
                .call("PATCH", "/v1/sandboxes/job", &json!({ option: [] }))
                .1["spec"],
            expected
        );
    }
    world.fails(
        "napbox --host $URL --key KEY exec job 'test ! -e /data && python -c \"import six\"'",
        1,
        &["No module"],
    );
    world.ok("napbox create mine --runtime bash --mount data:/data; napbox update mine --clear mount; napbox exec mine test ! -e /data");
}

#[test]
fn clients_hear_of_every_new_container() {
    let mut world = World::new();
    let _server = world.serve("");
    let options = json!({ "runtime": "bash", "lifetime": "2s" });
    world.call("PUT", "/v1/sandboxes/job", &options);
    for (method, route, body) in [
        ("PUT", "", &options),
        ("POST", "/touch", &json!({})),
        ("POST", "/commands", &json!({ "command": "true" })),
    ] {
        eventually("it expires", || {
            world.call("GET", "/v1/sandboxes/job", &json!({})).1["state"] != "running"
        });
        let (_, answer) = world.call(method, &format!("/v1/sandboxes/job{route}"), body);
        assert!(
            answer["warnings"][0]
                .as_str()
                .is_some_and(|it| it.contains("new container")),
            "{route}: {answer}"
        );
    }
}

#[test]
fn with_no_terminal_nothing_is_removed_in_bulk_unasked() {
    let world = World::with_job("--label a=b");
    for command in ["echo n | napbox rm --all", "echo y | napbox rm --label a=b"] {
        world.fails(command, 1, &["--yes"]);
    }
    assert_eq!(world.ok("napbox rm --all --yes"), "job");
}

#[test]
fn what_a_killed_create_or_run_leaves_is_seen_and_removed() {
    let world = World::new();
    let stalls = |path: &'static str| {
        move |line: &str| {
            if line.contains(path) {
                std::thread::sleep(std::time::Duration::from_secs(900));
            }
            Meddle::Pass
        }
    };
    meddling_engine(&world.path("unstarted"), stalls("/start"));
    meddling_engine(&world.path("unmade"), stalls("/containers/create"));
    let create = world.spawn("exec napbox --engine $PWD/unmade create early --runtime bash");
    let run = world.spawn(
        "exec napbox --engine $PWD/unstarted run --fresh --runtime bash --allow a.test true",
    );
    eventually("both have begun", || {
        world.home.join("sandboxes/early/home").exists() && world.containers().len() == 2
    });
    assert_eq!(world.json("napbox ls --json"), json!([]));
    drop((create, run));
    assert!(world.ok("napbox ls").contains("its creation was cut short"));
    assert_eq!(world.ok("napbox rm --all --yes"), "early");
    assert_eq!(
        (world.containers(), world.leftovers()),
        (vec![], String::new())
    );
}

#[test]
fn a_sweep_deletes_a_retired_sandbox_that_was_temporary() {
    let mut world = World::new();
    let _server = world.serve("");
    for target in ["kept", "temp?temporary=true"] {
        world.call(
            "PUT",
            &format!("/v1/sandboxes/{target}"),
            &json!({ "runtime": "bash" }),
        );
    }
    world.ok(&format!("docker rm -f {}", world.containers().join(" ")));
    let listed = world.ok("NAPBOX_HOME=$(echo $NAPBOX_HOME/tenants/*); napbox sweep >&2; napbox sweep >&2; ls $NAPBOX_HOME/sandboxes
        touch -d '25 hours ago' $NAPBOX_HOME/sandboxes/*/record.json; napbox sweep >&2; ls $NAPBOX_HOME/sandboxes");
    assert_eq!(listed, "kept\ntemp\nkept");
}

#[test]
fn names_that_differ_only_in_case_share_no_folder() {
    let world = World::with_job("");
    world.ok("napbox create Job --runtime bash; napbox exec Job touch own");
    assert_eq!(world.ok("napbox exec job ls"), "");
}
