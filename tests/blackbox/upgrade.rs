//! All that the last release stored, and left running, under this napbox. `$OLD` is that release's
//! binary.

use serde_json::{Value, json};

use crate::world::{World, eventually};

const FILL: &str = "mkdir -p d; echo work >d/f; chmod 640 d/f; ln -s d/f link; echo home >~/note";
const LOOK: &str = "cat link ~/note; stat -c %a d/f; echo $A";
const SEEN: &str = "work\nhome\n640\n1";

fn released() -> World {
    let mut world = World::new();
    world.set(
        "OLD",
        std::env::var("NAPBOX_TEST_RELEASED").expect("scripts/test sets this"),
    );
    world
}

fn specs(listing: &Value) -> Vec<[&Value; 3]> {
    listing
        .as_array()
        .unwrap()
        .iter()
        .map(|info| [&info["name"], &info["state"], &info["spec"]])
        .collect()
}

#[test]
fn sandboxes_in_every_state_open_whole() {
    let world = released();
    world.ok("install -d -o 4321 mine; mkdir data; echo mounted >data/f");
    let names = ["running", "busy", "stopped", "retired", "borrowed"];
    for name in names {
        let own = if name == "borrowed" {
            "--workspace mine --read-only"
        } else {
            ""
        };
        world.ok(&format!(
            "$OLD create {name} --runtime bash --env A=1 --label k=v --memory 200m --lifetime 8h --mount data:/data {own}
            $OLD exec {name} '{FILL}; echo temporary >/tmp/t'
            id=$($OLD exec {name} -d 'echo out; echo err >&2; exit 3'); $OLD wait {name} $id || echo $id >{name}.id"
        ));
    }
    let busy = world.ok("$OLD exec busy -d 'until [ -e go ]; do sleep 0.1; done; echo done'");
    world.ok(&format!(
        "$OLD stop stopped retired; docker rm {}; $OLD sweep",
        world.json("$OLD inspect retired --json")["container_id"]
    ));
    let before = world.json("$OLD ls --json");

    assert_eq!(world.ok("napbox sweep"), "nothing to do");
    assert_eq!(specs(&world.json("napbox ls --json")), specs(&before));
    world.fails("napbox exec busy true", 125, &["another version", "busy"]);
    assert_eq!(
        world.ok(&format!(
            "touch go; napbox cp go busy:; napbox attach busy {busy}"
        )),
        "done"
    );
    for name in names {
        let rebuilt = world.sh(&format!("napbox exec {name} true"));
        assert!(
            rebuilt.code == 0 && rebuilt.stderr.contains("new container"),
            "{rebuilt:?}"
        );
        let logs = world.sh(&format!(
            "napbox logs {name} $(cat {name}.id); napbox wait {name} $(cat {name}.id)"
        ));
        assert_eq!(
            (logs.code, &*logs.stdout, &*logs.stderr),
            (3, "out", "err"),
            "{name}"
        );
        assert_eq!(
            world.ok(&format!("napbox exec {name} '{LOOK}; cat /data/f'")),
            format!("{SEEN}\nmounted"),
            "{name}"
        );
    }
    for name in ["running", "busy", "stopped"] {
        assert_eq!(
            world.outcome(&format!(
                "create {name} --runtime bash --memory 600m --mount data:/data"
            )),
            "adjusted"
        );
        assert_eq!(
            world.ok(&format!("napbox exec {name} cat /tmp/t")),
            "temporary"
        );
    }

    world.ok("napbox checkpoint create running saved; napbox update running --shm 128m; napbox rm --all --yes; test -e mine/link");
    assert_eq!(world.containers(), [""; 0]);
}

#[test]
fn packages_and_a_filtered_network_carry_on() {
    let (port, _) = crate::mock::web_server("127.0.0.4");
    let world = released();
    world.ok("$OLD create job --install pip:six==1.16.0 --install npm:is-odd --install system:hello --allow 127.0.0.4
        $OLD run --persistent -e 'import os; os.environ[\"KEPT\"] = \"1\"'");
    let check = format!(
        r#"napbox exec job 'python3 -c "import six" && node -e "require(\"is-odd\")" && hello && curl -s 127.0.0.4:{port}'"#
    );
    for step in [
        "true",
        "napbox create job --allow 127.0.0.4",
        "napbox stop job",
        "napbox update job --shm 128m",
    ] {
        assert_eq!(
            world.ok(&format!("{step} >&2; {check}")),
            "Hello, world!\nhello",
            "{step}"
        );
    }
    assert_eq!(
        world.ok("napbox run --persistent -e 'import os; print(os.environ[\"KEPT\"])'"),
        "1"
    );
}

#[test]
fn checkpoints_and_archives_restore() {
    let world = released();
    world.ok(&format!(
        "$OLD create job --runtime python --install six --env A=1; $OLD exec job '{FILL}; echo root >/tmp/t'
        $OLD checkpoint create job saved; $OLD checkpoint export saved saved.tar; $OLD create child --from saved; $OLD rm job"
    ));
    assert_eq!(
        world.json("napbox checkpoint ls --json"),
        world.json("$OLD checkpoint ls --json")
    );
    world.ok(
        "napbox sweep; napbox checkpoint import saved.tar --tag imported; napbox fork child forked",
    );
    world.ok("napbox create restored --from saved; napbox create moved --from imported");
    for name in ["child", "forked", "restored", "moved"] {
        let look = format!("napbox exec {name} '{LOOK}; cat /tmp/t; python -c \"import six\"'");
        assert_eq!(world.ok(&look), format!("{SEEN}\nroot"), "{name}");
    }
}

#[test]
fn a_tenants_sandboxes_and_sessions_are_still_its_own() {
    let mut world = released();
    world.write("keys", "ci 3f9c1e0b7a5d4c2e8b6a\n");
    let session = json!({ "sessionId": "s", "request": { "runtime": "bash", "code": "echo x >>log; wc -l <log" } });
    let old = world.serve_after(
        "mkdir old; ln -s $OLD old/napbox; PATH=$PWD/old:$PATH",
        "--key-file keys",
    );
    for key in ["KEY", "3f9c1e0b7a5d4c2e8b6a"] {
        world.ok(&format!("export NAPBOX_HOST=$URL NAPBOX_KEY={key}; $OLD create job --runtime bash; $OLD exec job 'echo {key} >own'"));
    }
    assert_eq!(world.call("POST", "/execute", &session).1["stdout"], "1");
    drop(old);

    let _server = world.serve("--key-file keys");
    for key in ["KEY", "3f9c1e0b7a5d4c2e8b6a"] {
        assert_eq!(
            world.ok(&format!("napbox --host $URL --key {key} exec job cat own")),
            key
        );
    }
    assert_eq!(world.call("POST", "/execute", &session).1["stdout"], "2");
}

#[test]
fn a_watchdog_of_the_release_still_stops_itself_and_its_spares_are_cleared() {
    let world = released();
    world.ok("$OLD create job --runtime bash --idle 2s; $OLD run --runtime bash --idle 2s true");
    assert_eq!(world.stop_reason("job"), "idle");
    eventually("the spare has gone", || world.containers().len() == 1);
    world.ok("napbox rm job; napbox sweep");
    assert_eq!(world.leftovers(), "");
}

#[test]
fn a_new_watchdog_costs_no_file_of_the_root_or_of_tmp() {
    let world = released();
    for options in ["--user root", "--user root --isolation gvisor"] {
        world.ok(&format!(
            "$OLD create job --runtime bash {options}; $OLD exec job 'echo a >/opt/f; echo b >/tmp/f'"
        ));
        assert_eq!(
            world.ok("napbox exec job cat /opt/f /tmp/f"),
            "a\nb",
            "{options}"
        );
        world.ok("napbox rm job; napbox sweep --packages-older-than 0s");
        assert_eq!(world.leftovers(), "");
    }
}
