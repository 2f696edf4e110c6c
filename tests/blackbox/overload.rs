//! One key's worst, against a server that the kernel holds to 512 MB. Another key has to be served
//! throughout.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use serde_json::json;

use crate::world::{Background, World, eventually, pause, process_status};

const MEMORY: u64 = 512_000_000;

struct Capped {
    server: Option<Background>,
    cgroup: String,
    address: String,
    world: World,
}

impl Capped {
    fn start() -> Self {
        let mut world = World::new();
        let v1 = std::path::Path::new("/sys/fs/cgroup/memory").exists();
        let (tree, file) = if v1 {
            ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
        } else {
            ("/sys/fs/cgroup", "memory.max")
        };
        let cgroup = format!("{tree}/napbox-test-{:x}", fastrand::u64(..));
        let prelude = format!(
            "mkdir {cgroup}; echo {MEMORY} >{cgroup}/{file}; echo $$ >{cgroup}/cgroup.procs"
        );
        let server = Some(world.serve_after(&prelude, "--key SECOND --key QUIET"));
        for key in ["KEY", "SECOND", "QUIET"] {
            world.ok(&format!(
                "napbox --host $URL --key {key} create job --runtime bash --pids 2000 --memory 1g --grace 0s"
            ));
        }
        let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
        rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit {
                current: most,
                maximum: most,
            },
        )
        .unwrap();
        Self {
            server,
            cgroup,
            address: world.ok("echo ${URL#http://}"),
            world,
        }
    }

    /// Sends a head that announces `length` bytes, and then `body`.
    fn send(&self, key: &str, route: &str, length: usize, body: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let head = format!(
            "{route} HTTP/1.1\r\nHost: a\r\nAuthorization: {key}\r\nContent-Length: {length}\r\n\r\n"
        );
        // A refusal may come before all has been sent.
        let _ = stream
            .write_all(head.as_bytes())
            .and_then(|()| stream.write_all(body));
        stream
    }

    fn exec(&self, route: &str, body: &[u8]) -> TcpStream {
        self.send(
            "KEY",
            &format!("POST /v1/sandboxes/job/{route}"),
            body.len(),
            body,
        )
    }

    #[track_caller]
    fn serves_the_quiet_key(&self) {
        let script = "napbox() { timeout 40 napbox --host $URL --key QUIET \"$@\"; }
            head -c 2M /dev/zero | napbox cp - job:f; napbox exec job 'cat f' | wc -c; napbox cp job:f - | wc -c";
        assert_eq!(self.world.ok(script), "2097152\n2097152");
        let peak = process_status(self.server.as_ref().unwrap().child.id(), "VmHWM") * 1024;
        println!("the server's peak is {} MB", peak / 1_000_000);
        assert!(peak < MEMORY);
    }
}

impl Drop for Capped {
    fn drop(&mut self) {
        self.server = None;
        self.world.sh(&format!("rmdir {}", self.cgroup));
    }
}

fn status(mut stream: TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).map_or("none".into(), |()| {
        String::from_utf8_lossy(&line[9..]).into()
    })
}

#[test]
fn large_bodies_take_turns() {
    let capped = Capped::start();
    for element in [r#""a","#, "1,", "[],"] {
        let list = format!(
            r#"{{"command": [{}"a"]}}"#,
            element.repeat((60 << 20) / element.len())
        );
        assert_eq!(status(capped.exec("exec", list.as_bytes())), "413");
    }
    let body = format!(
        r#"{{"command": "true", "stdin": "{}"}}"#,
        "a".repeat(60 << 20)
    );
    let statuses: Vec<String> = thread::scope(|scope| {
        let senders: Vec<_> = (0..24)
            .map(|_| scope.spawn(|| status(capped.exec("exec", body.as_bytes()))))
            .collect();
        capped.serves_the_quiet_key();
        senders
            .into_iter()
            .map(|sender| sender.join().unwrap())
            .collect()
    });
    // Those that have waited for half a minute are turned away.
    assert!(
        statuses.contains(&"200".into())
            && statuses
                .iter()
                .all(|it| ["200", "429", "none"].contains(&&**it)),
        "{statuses:?}"
    );
    capped.serves_the_quiet_key();
}

#[test]
fn output_that_nobody_reads_waits_in_the_sandbox() {
    let capped = Capped::start();
    let request =
        |route: &str, body: serde_json::Value| capped.exec(route, body.to_string().as_bytes());
    let streams = (0..200).map(|n| {
        request(
            "exec/stream",
            json!({ "command": if n % 2 == 0 { "yes" } else { "cat /dev/zero" } }),
        )
    });
    let collected = (0..40).map(|_| {
        request(
            "exec",
            json!({ "command": "head -c 20M /dev/zero | tee /dev/stderr", "max_output": "16m" }),
        )
    });
    let _unread: Vec<_> = streams.chain(collected).collect();
    let running = "napbox --host $URL --key KEY ps job | grep -c running";
    eventually("they all run", || {
        capped
            .world
            .sh(running)
            .stdout
            .parse()
            .is_ok_and(|count: u32| count >= 200)
    });
    pause(5000);
    capped.serves_the_quiet_key();
}

#[test]
fn stalled_uploads_and_half_heads_hold_up_nobody() {
    let capped = Capped::start();
    let upload = |n: usize| {
        capped.send(
            ["KEY", "SECOND"][n % 2],
            &format!("PUT /v1/sandboxes/job/files?path={n}"),
            1 << 20,
            &[7; 9000],
        )
    };
    let _stalled: Vec<_> = (0..540).map(upload).collect();
    let half_head = |_| {
        let mut stream = TcpStream::connect(&capped.address).unwrap();
        stream.write_all(b"GET /health HTTP/1.1\r\nHo").unwrap();
        stream
    };
    let strangers: Vec<_> = (0..600).map(half_head).collect();
    capped.serves_the_quiet_key();
    for mut stranger in strangers {
        stranger
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        let end = stranger.read_to_end(&mut Vec::new());
        assert!(!end.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
}
