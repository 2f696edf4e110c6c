use rustix::process::Signal;
use serde_json::json;

use crate::world::{World, eventually, process_status};

#[test]
fn it_needs_a_key_and_each_key_has_its_own_fleet() {
    let mut world = World::with_job("");
    world.fails("napbox serve", 1, &["needs a key"]);
    world.write("keys", "\u{feff}# ours\r\n\r\nother  SECOND\r\n");
    let _server = world.serve("--key-file keys");
    let status = |arguments: &str| {
        world.ok(&format!(
            "curl -s -o /dev/null -w '%{{http_code}}' {arguments}"
        ))
    };
    assert_eq!(
        [
            status("$URL/health"),
            status("$URL/v1/sandboxes"),
            status("$URL/nowhere"),
            status("$URL/metrics -H 'Authorization: KEYS'")
        ],
        ["200", "401", "401", "403"]
    );
    assert!(world.ok("echo $URL").starts_with("http://127.0.0.1:"));
    assert_eq!(
        world
            .call("PUT", "/v1/sandboxes/mine", &json!({ "runtime": "bash" }))
            .1["outcome"],
        "created"
    );
    assert_eq!(
        world
            .json("api GET /v1/sandboxes")
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(
        (
            world.json("AS=SECOND api GET /v1/sandboxes"),
            &world.json("AS=SECOND api POST /v1/sandboxes/mine/stop")["code"]
        ),
        (json!([]), &json!("not_found"))
    );
    assert!(
        world.ok("api GET /metrics").contains(
            r#"napbox_request_seconds_count{route="/v1/sandboxes/{name}",status="200"} 1"#
        )
    );
}

#[test]
fn the_policy_bounds_every_way_of_asking() {
    let mut world = World::new();
    let _server = world.serve("--policy memory=256m --policy sandboxes=1");
    let forbidden = [
        json!({ "memory": "1g" }),
        json!({ "cpus": 3 }),
        json!({ "lifetime": "off" }),
        json!({ "network": "open" }),
        json!({ "allow": ["127.0.0.1"] }),
        json!({ "image": "debian" }),
        json!({ "mounts": ["/etc:/host"] }),
        json!({ "workspace": "/tmp" }),
        json!({ "user": "root" }),
        json!({ "no_self_stop": true }),
        json!({ "oci_runtime": "runc" }),
    ];
    assert_eq!(
        world
            .call("PUT", "/v1/sandboxes/job", &json!({ "runtime": "bash" }))
            .1["spec"]["memory"],
        "256MiB"
    );
    for options in forbidden {
        let calls = [
            ("PUT", "/v1/sandboxes/job", options.clone()),
            ("PATCH", "/v1/sandboxes/job", options.clone()),
            (
                "POST",
                "/v1/run",
                json!({ "code": "1", "options": options }),
            ),
            (
                "POST",
                "/v1/run",
                json!({ "code": "1", "sandbox": "job", "options": options }),
            ),
        ];
        for (method, path, body) in calls {
            let (status, error) = world.call(method, path, &body);
            assert_eq!(
                (status, &error["code"]),
                (403, &json!("forbidden")),
                "{method} {body}"
            );
        }
    }
    assert_eq!(world.call("PUT", "/v1/sandboxes/second", &json!({})).0, 403);
    let racing = world
        .ok(r#"for tag in a b c d; do api PUT /v1/checkpoints/$tag -d '{"sandbox": "job"}' & done; wait"#);
    assert_eq!(racing.matches(r#""code":"forbidden""#).count(), 3);
    assert_eq!(
        world
            .call(
                "POST",
                "/v1/sandboxes/job/fork",
                &json!({ "sandbox": "second" })
            )
            .0,
        403
    );
    assert_eq!(
        world
            .call(
                "POST",
                "/v1/run",
                &json!({ "code": "1", "exec": { "timeout": "off" } })
            )
            .0,
        403
    );

    world.set("NAPBOX_ISOLATION", "gvisor");
    let _stricter = world.serve("");
    let exec = || {
        world
            .call(
                "POST",
                "/v1/sandboxes/job/exec",
                &json!({ "command": "true" }),
            )
            .0
    };
    assert_eq!(
        (
            exec(),
            world
                .call("PUT", "/v1/sandboxes/job", &json!({ "runtime": "bash" }))
                .0,
            exec()
        ),
        (403, 200, 200)
    );
}

#[test]
fn bodies_and_the_queue_have_limits_and_a_disconnect_cancels() {
    let mut world = World::new();
    world.set("NAPBOX_MAX_RUNS", 1);
    world.set("NAPBOX_MAX_QUEUE", 1);
    let _server = world.serve("");
    assert_eq!(
        world.json("head -c 65M /dev/zero | api POST /v1/run -T -")["code"],
        "too_large"
    );
    assert_eq!(
        world.json("api POST /v1/run -d '{\"code\":'")["code"],
        "invalid_input"
    );
    let sleeps = |path| {
        world.spawn(&format!(
            r#"api POST {path} -d '{{"code": "sleep 900", "language": "bash"}}'"#
        ))
    };
    let held = |count| {
        eventually("they are held", || {
            world
                .ok("api GET /metrics")
                .lines()
                .any(|it| it.starts_with("napbox_requests_held") && it.ends_with(count))
        })
    };
    let is_sleeping = || {
        world.containers().iter().any(|id| {
            world
                .sh(&format!("docker top {id}"))
                .stdout
                .contains("sleep 900")
        })
    };
    for path in ["/v1/run", "/v1/run/stream"] {
        let running = sleeps(path);
        eventually("it runs", is_sleeping);
        let waiting = sleeps(path);
        held(" 2");
        assert_eq!(
            world.call("POST", "/v1/run", &json!({ "code": "1" })).0,
            429
        );
        drop((waiting, running));
        held(" 0");
        eventually("it is cancelled", || !is_sleeping());
    }
}

#[test]
fn sigterm_drains_and_sigkill_loses_no_session() {
    let mut world = World::new();
    let mut server = world.serve("");
    let mut request = world.spawn(r#"api POST /v1/run/stream -d '{"code": "sleep 1; echo kept >f", "language": "bash", "persistent": true}'"#);
    assert!(request.line().contains("start"));
    server.signal(Signal::TERM);
    assert!(
        std::io::read_to_string(&mut request.stdout)
            .unwrap()
            .contains(r#""exit_code":0"#)
    );
    assert_eq!(server.code(), Some(0));
    drop(world.serve(""));
    let _server = world.serve("");
    assert_eq!(
        world
            .call(
                "POST",
                "/v1/run",
                &json!({ "code": "cat f", "language": "bash", "persistent": true })
            )
            .1["stdout"],
        "kept\n"
    );
}

#[test]
fn large_files_stream_in_flat_memory_and_half_an_upload_replaces_nothing() {
    let mut world = World::new();
    let server = world.serve("");
    world.call(
        "PUT",
        "/v1/sandboxes/job",
        &json!({ "runtime": "bash", "disk": "400m" }),
    );
    let file = "'/v1/sandboxes/job/files?path=a%20b/big'";
    world.ok(&format!(
        "head -c 300M /dev/urandom >big; api PUT {file} -f -T big; api GET {file} | cmp - big"
    ));
    assert!(process_status(server.child.id(), "VmHWM") < 100 << 10);
    assert_eq!(
        world.json(&format!("truncate -s 500M huge; api PUT {file} -T huge"))["code"],
        "too_large"
    );
    world.sh(&format!(
        "truncate -s 50M half; api PUT {file} -T half --limit-rate 1M --max-time 1"
    ));
    eventually("the draft is gone", || {
        world
            .json("api GET '/v1/sandboxes/job/folders?path=a%20b'")
            .as_array()
            .unwrap()
            .len()
            == 1
    });
    world.ok(&format!("api GET {file} | cmp - big"));
}

#[test]
fn the_command_line_works_against_a_server() {
    let mut world = World::new();
    let _server = world.serve("");
    let url = world.ok("echo $URL");
    world.set("NAPBOX_HOST", url);
    world.fails("napbox ls --key wrong", 1, &["Invalid API key"]);
    world.set("NAPBOX_KEY", "KEY");
    assert_eq!(
        [
            world.outcome("create job --runtime bash"),
            world.outcome("update job --memory 1g")
        ],
        ["created", "adjusted"]
    );
    world.ok("mkdir -p tree/sub; head -c 1000000 /dev/urandom >tree/sub/blob; ln -s sub/blob tree/link; chmod 700 tree/sub tree/sub/blob
        napbox exec job cat <tree/link | cmp - tree/link; napbox cp tree job:; napbox cp job:tree back; diff -r --no-dereference tree back
        napbox run --runtime bash --in tree --out copy --out one 'cp -rL tree copy; cp tree/link one'; diff -r tree copy; cmp one tree/link");
    assert_eq!(world.ok("stat -c %a back/sub back/sub/blob; echo 7 | napbox run --secret S=42 -e 'print(6 * int(input()))'"), "700\n700\n***");
    world.fails("napbox exec job no-such-program x", 127, &["not found"]);
    let id = world.ok("napbox exec job -d 'echo up; sleep 900'");
    world.fails(
        &format!(
            "napbox ps job | grep -q {id}; napbox kill job {id} -s TERM; napbox wait job {id}"
        ),
        143,
        &[],
    );
    assert_eq!(world.ok(&format!("napbox logs job {id}")), "up");

    let mut caller = world.spawn("exec napbox exec job 'echo up; sleep 900'");
    assert_eq!(caller.line(), "up");
    caller.signal(Signal::INT);
    assert_eq!(caller.code(), Some(130));
    eventually("it is cancelled", || {
        world.info("job")["running"] == json!([])
    });

    world.ok("napbox checkpoint create job a; napbox checkpoint export a a.tar; napbox checkpoint import a.tar --tag b; napbox checkpoint rm a");
    assert_eq!(world.ok("napbox create copy --from b >&2; napbox fork copy twin >&2; napbox exec twin ls; napbox stop job; napbox rm --all --yes"), "tree\njob\ncopy\njob\ntwin");
}

#[test]
fn a_comment_is_never_a_key_and_no_error_shows_one() {
    const SECRET: &str = "3f9c1e0b7a5d4c2e8b6a";
    let mut world = World::new();
    for line in [
        format!("{SECRET} laptop"),
        format!("ci #{SECRET}"),
        format!("{SECRET} a b"),
        format!("{SECRET}/x: k"),
        format!("{SECRET}: bob"),
        format!("ci:{SECRET}"),
        format!("production\n{SECRET}"),
        format!("[team-1]\nci: {SECRET}"),
    ] {
        world.write("keys", format!("# keys\n{line}\n"));
        let ran = world.fails(
            "napbox serve --port 0 --key-file keys",
            1,
            &["keys, line 2"],
        );
        assert!(!ran.stderr.contains(SECRET), "{ran:?}");
    }
    world.write(
        "keys",
        format!("{SECRET} #ci\r\nproduction: k1 # short\r\n"),
    );
    let _server = world.serve("--key-file keys");
    let status = |key: &str| {
        world.ok(&format!(
            "AS='{key}' api GET /v1/checkpoints -o /dev/null -w '%{{http_code}}'"
        ))
    };
    assert_eq!(
        [SECRET, "k1", "#ci", "short"].map(status),
        ["200", "200", "403", "403"]
    );
    assert!(!world.ok("ls $NAPBOX_HOME/tenants").contains(SECRET));
}

#[test]
fn max_sandboxes_counts_for_the_whole_host() {
    let mut world = World::with_job("");
    world.set("NAPBOX_MAX_SANDBOXES", 2);
    let _server = world.serve("--key OTHER");
    let create = |key: &str| {
        world.ok(&format!(
            r#"AS={key} api PUT /v1/sandboxes/a -d '{{"runtime": "bash"}}' -o /dev/null -w '%{{http_code}}'"#
        ))
    };
    assert_eq!(["KEY", "OTHER"].map(create), ["200", "503"]);
}
