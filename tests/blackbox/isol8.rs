//! isol8's wire protocol.

use serde_json::{Value, json};

use crate::{
    mock::name_server,
    world::{World, eventually},
};

fn bash(code: &str, more: Value) -> Value {
    let mut envelope = json!({ "request": { "runtime": "bash", "code": code } });
    for (key, value) in more.as_object().unwrap() {
        *if ["options", "sessionId"].contains(&key.as_str()) {
            &mut envelope[key]
        } else {
            &mut envelope["request"][key]
        } = value.clone();
    }
    envelope
}

#[test]
fn the_quickstart_works_as_typed() {
    let mut world = World::new();
    let _server = world.serve("");
    let result = world.json(r#"curl -s -X POST $URL/execute -H "Authorization: Bearer KEY" -H "Content-Type: application/json" -d '{"request": {"code": "print(\"hi\")", "runtime": "python"}}'"#);
    assert_eq!(
        json!([
            result["stdout"],
            result["stderr"],
            result["exitCode"],
            result["truncated"],
            result["runtime"]
        ]),
        json!(["hi", "", 0, false, "python"])
    );
    assert!(
        result["durationMs"].is_u64()
            && result["executionId"].as_str().unwrap().len() == 36
            && result["timestamp"].as_str().unwrap().ends_with('Z')
    );
    world.write("body.json", bash("echo Step 1", json!({})).to_string());
    let stream = "data: {\"type\":\"stdout\",\"data\":\"Step 1\\n\"}\n\ndata: {\"type\":\"exit\",\"data\":\"0\"}";
    assert_eq!(world.ok("api POST /execute/stream -d @body.json"), stream);
    let lodash = json!({ "request": { "runtime": "node", "code": "console.log(require('lodash').sum([1, 2]))", "installPackages": ["lodash"] }, "options": { "network": "host", "mode": "ephemeral", "remoteCode": {} } });
    assert_eq!(world.call("POST", "/execute", &lodash).1["stdout"], "3");
    assert_eq!(world.ok("api GET /execute/ws -H 'Upgrade: websocket' -H 'Connection: upgrade' -o /dev/null -w '%{http_code}'"), "404");
}

#[test]
fn requests_and_results_keep_their_meanings() {
    let mut world = World::new();
    let _server = world.serve("");
    let execute = |code: &str, more| world.call("POST", "/execute", &bash(code, more)).1;
    let files =
        json!({ "a/text": "t", "/sandbox/a/bytes": { "type": "Buffer", "data": [104, 105] } });
    let more = json!({ "files": files, "workdir": "a", "stdin": "in", "env": { "B": "env" }, "setupScript": "echo noise; echo s >a/setup",
        "outputPaths": ["/sandbox/a/bytes", "absent"], "options": { "secrets": { "A": "hush", "B": "hidden" }, "memoryLimit": "0.25GB" } });
    let result = execute("cat - text bytes setup; echo \" $A $B $PWD\n\n\"", more);
    assert_eq!(
        (&result["stdout"], &result["files"]),
        (
            &json!("inthis\n *** env /sandbox/a"),
            &json!({ "/sandbox/a/bytes": "aGk=" })
        )
    );
    let result = execute(
        "echo 0123456789; sleep 900",
        json!({ "timeoutMs": 500, "options": { "timeoutMs": 900000, "maxOutputSize": 4 } }),
    );
    let expected = json!([
        "0123\n\n--- OUTPUT TRUNCATED (11 bytes, limit: 4) ---",
        "\n--- EXECUTION TIMED OUT ---",
        137,
        true
    ]);
    assert_eq!(
        json!([
            result["stdout"],
            result["stderr"],
            result["exitCode"],
            result["truncated"]
        ]),
        expected
    );
    assert_eq!(
        execute(
            " ",
            json!({ "cmd": "python3 -c 'print(1)'", "runtime": "python" })
        )["stdout"],
        "1"
    );

    assert_eq!(
        execute(
            "print(__file__)",
            json!({ "runtime": "python", "stdin": "" })
        )["stdout"],
        "/workspace/exec.py"
    );
    execute(
        "true",
        json!({ "sessionId": "s", "options": { "timeoutMs": 500 } }),
    );
    assert_eq!(
        execute(
            "sleep 900",
            json!({ "sessionId": "s", "options": { "timeoutMs": 900000 } })
        )["exitCode"],
        137
    );

    let errors = [
        (json!({ "code": "" }), 400, "exactly one of"),
        (json!({ "cmd": "x" }), 400, "mutually exclusive"),
        (
            json!({ "runtime": "agent" }),
            400,
            "Unknown runtime: \"agent\"",
        ),
        (
            json!({ "code": null, "codeUrl": "https://a.test" }),
            400,
            "Remote code fetching is disabled",
        ),
        (
            json!({ "workdir": "/etc" }),
            400,
            "Working directory must be inside /sandbox",
        ),
        (
            json!({ "options": { "memoryLimit": "lots" } }),
            400,
            "Invalid memory limit format",
        ),
        (
            json!({ "options": { "memoryLimit": "64g" } }),
            403,
            "policy",
        ),
        (
            json!({ "setupScript": "echo no >&2; exit 3" }),
            422,
            "Setup script failed (exit code 3): no",
        ),
        (
            json!({ "runtime": "python", "installPackages": ["six==0.0.0.1"] }),
            422,
            "Package install failed (exit code 1): ",
        ),
    ];
    for (more, status, words) in errors {
        let (seen, body) = world.call("POST", "/execute", &bash("true", more));
        assert!(
            seen == status && body["error"].as_str().unwrap().contains(words),
            "{seen} {body}"
        );
    }
}

#[test]
fn streams_tell_phases_and_timeouts() {
    let mut world = World::new();
    let _server = world.serve("");
    let stream = |code: &str, more| {
        let words = |event: &Value| {
            event
                .as_object()
                .unwrap()
                .values()
                .map(|word| word.as_str().unwrap().trim().to_owned())
                .collect::<Vec<_>>()
                .join(" ")
        };
        world
            .stream("/execute/stream", &bash(code, more))
            .iter()
            .map(words)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        stream(
            "sleep 900",
            json!({ "setupScript": "echo a", "timeoutMs": 1000 })
        ),
        [
            "stdout a setup",
            "exit 0 setup",
            "error EXECUTION TIMED OUT code",
            "exit 137 code"
        ]
    );
    assert_eq!(
        stream("echo never", json!({ "setupScript": "exit 2" })),
        [
            "error Setup script failed (exit code 2) setup",
            "exit 2 setup"
        ]
    );
    assert_eq!(
        stream(r"printf '\342'; sleep 0.1; printf '\202\254'", json!({})),
        ["stdout €", "exit 0"]
    );
}

#[test]
fn sessions_keep_files_and_expire_and_named_sandboxes_do_not() {
    let mut world = World::new();
    world.set("NAPBOX_SESSION_EXPIRY", "4s");
    let server = world.serve("");
    world.call(
        "PUT",
        "/v1/sandboxes/job",
        &json!({ "runtime": "bash", "labels": { "isol8.session": "x" } }),
    );
    let session = json!({ "sessionId": "a/b c" });
    assert_eq!(
        world
            .call(
                "POST",
                "/file",
                &json!({ "sessionId": "a/b c", "path": "f", "content": "aGk=" })
            )
            .1["error"],
        "Session not found"
    );
    world.call(
        "POST",
        "/execute",
        &bash("echo 1 >f; export LEFT=1", session.clone()),
    );
    drop(server);
    let _server = world.serve("");
    assert_eq!(
        world
            .call(
                "POST",
                "/file",
                &json!({ "sessionId": "a/b c", "path": "/sandbox/g", "content": "aGk=" })
            )
            .1,
        json!({ "ok": true })
    );
    assert_eq!(
        world
            .call("POST", "/execute", &bash("cat f g; echo $LEFT", session))
            .1["stdout"],
        "1\nhi"
    );
    assert_eq!(
        world.json("api GET '/file?sessionId=a%2Fb+c&path=f'"),
        json!({ "content": "MQo=" })
    );
    let switched = world
        .call(
            "POST",
            "/execute",
            &bash("1", json!({ "sessionId": "a/b c", "runtime": "python" })),
        )
        .1;
    assert_eq!(
        switched["error"],
        "Cannot switch runtime from \"bash\" to \"python\""
    );
    assert_eq!(
        world.json("api GET /sessions")["sessions"][0]["id"],
        "a/b c"
    );
    eventually("it expires", || {
        world.json("api GET /sessions")["sessions"] == json!([])
    });

    world.call(
        "POST",
        "/execute",
        &bash("true", json!({ "sessionId": "second" })),
    );
    assert_eq!(
        [
            world.json("api DELETE /session/second"),
            world.json("api DELETE /session/unknown")
        ],
        [json!({ "ok": true }), json!({ "ok": true })]
    );
    assert_eq!(world.ok("ls $NAPBOX_HOME/tenants/*/sandboxes"), "job");
}

#[test]
fn filters_are_regular_expressions_and_an_empty_whitelist_allows_the_rest() {
    let mut world = World::new();
    let (dns, lookups) = name_server([127, 0, 0, 5].into());
    world.set("NAPBOX_DNS", dns);
    let _server = world.serve("");
    // A name that passes the filter is looked up, and is then refused for its private address.
    let ask = r#"for h in a.ok.test bad.ok.test other.test; do exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; printf "CONNECT $h:1 HTTP/1.1\r\n\r\n" >&3; head -c 13 <&3; done"#;
    for (whitelist, looked_up) in [
        (json!([r"\.ok\.test$"]), &["a.ok.test"][..]),
        (json!([]), &["a.ok.test", "other.test"]),
    ] {
        let options = json!({ "options": { "network": "filtered", "networkFilter": { "whitelist": whitelist, "blacklist": ["^bad"] } } });
        assert_eq!(
            world.call("POST", "/execute", &bash(ask, options)).1["stdout"]
                .as_str()
                .unwrap()
                .matches("403")
                .count(),
            3
        );
        assert_eq!(std::mem::take(&mut *lookups.lock().unwrap()), looked_up);
    }
}
