//! The filtered network, against a name server and listeners of the tests' own.

use std::net::Ipv4Addr;

use crate::{
    mock::{Seen, name_server, web_server},
    world::{World, eventually},
};

fn filtered(rules: &str) -> (World, u16, Seen, Seen) {
    let mut world = World::new();
    let (port, requests) = web_server("127.0.0.4");
    let (dns, lookups) = name_server(Ipv4Addr::new(127, 0, 0, 4));
    world.set("NAPBOX_DNS", dns);
    world.ok(&format!("napbox create job --network filtered {rules}"));
    (world, port, requests, lookups)
}

#[test]
fn only_allowed_names_are_looked_up_and_reached() {
    let (world, port, requests, lookups) =
        filtered("--allow ok.test,*.cdn.test,127.0.0.4 --deny bad.cdn.test");
    let ask = |target: &str| {
        let request = format!("CONNECT {target}:{port} HTTP/1.1\\r\\n\\r\\n");
        world.ok(&format!(r#"napbox exec job bash -c 'exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf "{request}" >&3; head -c 12 <&3'"#))
    };
    for refused in [
        "notok.test",
        "ok.test.bad.test",
        "bad.cdn.test",
        "ok.test\\0.bad.test",
        "ok.test\\rx",
        "ok.test\\nx",
        "ok.test@bad.test",
        "bad.test@ok.test",
    ] {
        assert!(ask(refused).starts_with("HTTP/1.1 40"), "{refused}");
    }
    assert_eq!(
        (
            lookups.lock().unwrap().len(),
            requests.lock().unwrap().len()
        ),
        (0, 0)
    );
    assert_eq!(
        world.ok(&format!(
            "napbox exec job 'curl -s OK.test:{port}; curl -s --proxytunnel a.cdn.test:{port}'"
        )),
        "hellohello"
    );
    assert_eq!(*lookups.lock().unwrap(), ["ok.test", "a.cdn.test"]);
    world.fails(
        "napbox exec job curl -s https://other.test",
        56,
        &["add --allow other.test"],
    );
}

#[test]
fn an_empty_list_allows_nothing_and_a_private_address_must_be_listed() {
    for (rules, hint, looked_up) in [
        ("", "--allow ok.test", 0),
        ("--allow ok.test", "--allow 127.0.0.4", 1),
    ] {
        let (world, port, requests, lookups) = filtered(rules);
        world.fails(
            &format!("napbox exec job curl -sf ok.test:{port}"),
            22,
            &[hint],
        );
        assert_eq!(
            (
                lookups.lock().unwrap().len(),
                requests.lock().unwrap().len()
            ),
            (looked_up, 0)
        );
    }
}

#[test]
fn there_is_no_route_but_the_proxy_and_loopback_bypasses_it() {
    let (world, port, requests, _) = filtered("--allow 127.0.0.4");
    world.fails(
        &format!("napbox exec job curl -s --noproxy '*' 127.0.0.4:{port}"),
        7,
        &[],
    );
    assert_eq!(
        (
            world.ok("napbox exec job 'tail -n +2 /proc/net/route'"),
            requests.lock().unwrap().len()
        ),
        (String::new(), 0)
    );
    world.ok(
        "napbox exec job 'echo local >index.html'; napbox exec job -d python3 -m http.server 8000",
    );
    eventually("it answers", || {
        world.sh("napbox exec job curl -s localhost:8000").stdout == "local"
    });
}

#[test]
fn pip_npm_and_git_go_through_it_unconfigured() {
    let (world, port, requests, _) = filtered("--allow ok.test,127.0.0.4");
    let url = format!("http://ok.test:{port}");
    world.sh(&format!("napbox exec job 'pip download -i {url} --trusted-host ok.test a; npm view --registry {url} b; git ls-remote {url}/c'"));
    let heads = requests.lock().unwrap().concat();
    assert!(
        ["GET /a/", "GET /b ", "GET /c/info/refs"]
            .iter()
            .all(|line| heads.contains(line)),
        "{heads}"
    );
}

#[test]
fn a_deploy_breaks_no_live_work() {
    let world = World::new();
    let (port, requests) = web_server("127.0.0.4");
    let work = format!("echo up; until [ -e go ]; do sleep 0.1; done; curl -s 127.0.0.4:{port}");
    // The caller has a cgroup of its own, as under systemd, and all in it is killed.
    let cgroup = format!(
        "$(ls -d /sys/fs/cgroup/pids 2>/dev/null || echo /sys/fs/cgroup)/napbox-test-{}",
        std::process::id()
    );
    let mut caller = world.spawn(&format!(
        "cp $(which napbox) old; mkdir {cgroup}; echo $$ >{cgroup}/cgroup.procs; ./old create job --allow 127.0.0.4 >&2; exec ./old exec job '{work}'"
    ));
    assert_eq!(caller.line(), "up");
    world.ok(&format!("kill -9 $(cat {cgroup}/cgroup.procs)"));
    caller.code();
    world.ok(&format!("rmdir {cgroup}; rm old $NAPBOX_HOME/bin/*"));
    let id = world.json("napbox ps job --json")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(
        world.ok(&format!("napbox exec job touch go; napbox attach job {id}")),
        "up\nhello"
    );
    assert_eq!(requests.lock().unwrap().len(), 1);
}
