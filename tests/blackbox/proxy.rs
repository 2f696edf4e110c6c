//! What the proxy lets through on a connection that it has accepted, and what happens when it dies.

use crate::{
    mock::{patient_server, web_server},
    world::{World, eventually},
};

/// Sends each argument after the answer to the one before, on one connection, and prints the status
/// lines.
const TALK: &str = r#"
import socket, sys
proxy = socket.create_connection(("127.0.0.1", 31280), timeout=2)
for request in sys.argv[1:]:
    try:
        proxy.sendall(request.replace("|", "\r\n").encode())
        print(proxy.recv(9999)[9:12].decode())
    except OSError:
        print("closed")
"#;

fn behind_upstream(answer: &'static str) -> (World, crate::mock::Seen) {
    let (port, seen) = patient_server(answer);
    let mut world = World::new();
    world.set("TALK", TALK);
    let proxy = format!("http://ada:hush-4711@127.0.0.1:{port}");
    world.ok(&format!(
        "https_proxy={proxy} no_proxy= NO_PROXY= napbox create job --runtime python --allow 127.0.0.9"
    ));
    (world, seen)
}

#[test]
fn each_request_of_a_connection_is_checked() {
    let second = "GET http://127.0.0.10/ HTTP/1.1|Host: 127.0.0.10||";
    for (first, answer, statuses) in [
        (
            "GET http://127.0.0.9/ HTTP/1.1|Connection: upgrade|Upgrade: x||",
            "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
            "200\n403",
        ),
        (
            "CONNECT 127.0.0.9:443 HTTP/1.1||",
            "HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n",
            "502\n403",
        ),
    ] {
        let (world, seen) = behind_upstream(answer);
        assert_eq!(
            world.ok(&format!(
                r#"napbox exec job python3 -c "$TALK" '{first}' '{second}'"#
            )),
            statuses
        );
        let seen = seen.lock().unwrap().concat();
        assert!(
            seen.contains("127.0.0.9") && !seen.contains("127.0.0.10"),
            "{seen}"
        );
        assert_eq!(
            world
                .sh("grep -rl -e hush-4711 -e YWRhOmh1c2gtNDcxMQ $NAPBOX_HOME")
                .stdout,
            ""
        );
    }
}

#[test]
fn bytes_pass_after_a_switch_of_protocols() {
    let (world, seen) =
        behind_upstream("HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n");
    let talk = r#"napbox exec job python3 -c "$TALK" 'GET http://127.0.0.9/ HTTP/1.1|Connection: upgrade|Upgrade: x||' 'raw bytes||'"#;
    assert_eq!(world.ok(talk), "101\n101");
    assert!(seen.lock().unwrap().concat().contains("raw bytes"));
}

#[test]
fn a_tls_hello_for_another_host_goes_nowhere() {
    let (port, seen) = patient_server("");
    let (dns, _) = crate::mock::name_server([127, 0, 0, 1].into());
    let mut world = World::new();
    world.set("NAPBOX_DNS", dns);
    world.ok("napbox create job --allow ok.test,127.0.0.1");
    let ask = |name: &str| {
        world.sh(&format!(
            "napbox exec job curl -m 2 --connect-to {name}:443:ok.test:{port} https://{name}/"
        ))
    };
    assert!(
        ask("other.test")
            .stderr
            .contains("its TLS hello names other.test")
    );
    ask("OK.test");
    eventually("the right hello arrives", || {
        seen.lock().unwrap().concat().contains("ok.test")
    });
    assert!(!seen.lock().unwrap().concat().contains("other.test"));
}

#[test]
fn a_refusal_reaches_a_client_that_is_still_sending() {
    let world = World::with_job("--runtime python --allow ok.test");
    let code = r#"
import contextlib, os, socket
for _ in range(200):
    proxy = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].split(":")[2])))
    with contextlib.suppress(OSError):
        proxy.sendall(b"POST http://other.test/ HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n" + bytes(9000000))
    print(proxy.recv(12).decode())"#;
    assert_eq!(
        world.ok(&format!("napbox exec job python3 -c '{code}' | uniq")),
        "HTTP/1.1 403"
    );
}

#[test]
fn a_dead_proxy_is_started_again() {
    let (port, _) = web_server("127.0.0.4");
    let world = World::with_job("--runtime node-python --allow 127.0.0.4");
    let get = format!("curl -sf 127.0.0.4:{port}");
    let container = world.container("job");
    let kill_proxies = || {
        let filter = format!(
            "--filter label=napbox.role=proxy --filter id={}",
            world.containers().join(" --filter id=")
        );
        world.ok(&format!("docker rm -f $(docker ps -q {filter})"));
    };
    for mending in [
        "napbox create job --allow 127.0.0.4",
        "napbox exec job true",
        "napbox sweep",
    ] {
        kill_proxies();
        assert!(
            world.sh(mending).stderr.contains("started again"),
            "{mending}"
        );
        assert_eq!(world.ok(&format!("napbox exec job {get}")), "hello");
    }
    assert_eq!(world.container("job"), container);
    world.ok("napbox stop job");
    eventually("the new proxy ends with the sandbox", || {
        world.containers().len() == 1
    });

    let run = format!("napbox run --allow 127.0.0.4 {get}");
    world.ok(&run);
    kill_proxies();
    assert_eq!(world.ok(&run), "hello");
}
