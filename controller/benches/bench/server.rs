//! The server, and the clients on top of it.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Stdio},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use napbox::{Language, Options};
use reqwest::{Client, Method};
use serde_json::{Value, json};

use crate::{
    rig::{
        NAPBOX, Rig, Target::*, at_least, at_most, bash, compare, median, run_true, status_field,
    },
    runs::run_code,
};

pub struct Server {
    pub child: Child,
    url: String,
    client: Client,
}

impl Server {
    pub fn start(rig: &Rig) -> Self {
        let mut child = rig
            .command(&[
                NAPBOX,
                "serve",
                "--port",
                "0",
                "--key-file",
                "/dev/stdin",
                "--json",
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        std::io::Write::write_all(&mut child.stdin.take().unwrap(), b"bench: KEY").unwrap();
        let ready: Value = serde_json::from_str(
            &BufReader::new(child.stdout.take().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap(),
        )
        .unwrap();
        Self {
            child,
            url: ready["address"].as_str().unwrap().into(),
            client: Client::builder().no_proxy().build().unwrap(),
        }
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let response = self
            .client
            .request(method, format!("{}{path}", self.url))
            .bearer_auth("KEY")
            .json(&body)
            .send()
            .await
            .unwrap();
        response.error_for_status().unwrap().json().await.unwrap()
    }

    pub async fn execute(&self) {
        assert_eq!(
            self.call(
                Method::POST,
                "/execute",
                json!({ "request": { "runtime": "bash", "code": "echo 1" } })
            )
            .await["stdout"],
            "1"
        );
    }

    pub fn memory(&self) -> f64 {
        status_field(self.child.id(), "RssAnon") / 1024.0
    }

    pub fn stop(mut self, rig: &Rig) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
        rig.process(&[
            "sh",
            "-c",
            &format!("for NAPBOX_HOME in $NAPBOX_HOME/tenants/*; do {NAPBOX} rm --all --yes; done"),
        ]);
    }
}

pub async fn server(rig: &Rig) {
    let server = Server::start(rig);
    let (sandbox, _) = rig.sandbox("job", &bash()).await;
    server
        .call(
            Method::PUT,
            "/v1/sandboxes/job",
            json!({ "runtime": "bash" }),
        )
        .await;
    let run = (
        "the library",
        median(1000, async |_| {
            run_code(rig, Language::Bash, "echo 1", Options::new()).await
        })
        .await,
    );
    compare(
        "`/execute`, bash",
        median(1000, async |_| server.execute().await).await,
        run,
        Plus(1.0),
    );
    let exec = (
        "the library",
        median(1000, async |_| run_true(&sandbox).await).await,
    );
    let through_v1 = median(1000, async |_| {
        server
            .call(
                Method::POST,
                "/v1/sandboxes/job/exec",
                json!({ "command": ["true"] }),
            )
            .await
    })
    .await;
    compare("`/v1` exec", through_v1, exec, Plus(1.0));

    let clients = rig.process(&[
        concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/bench-clients"),
        NAPBOX,
        &server.url,
        "KEY",
        "job",
    ]);
    for (name, millis) in clients
        .lines()
        .flat_map(|line| serde_json::from_str::<serde_json::Map<_, _>>(line).unwrap())
    {
        let (what, baseline) = if name == "mcp" {
            ("A run through MCP".into(), run)
        } else {
            (format!("exec, {} client", name.replace('_', " ")), exec)
        };
        compare(&what, millis.as_f64().unwrap(), baseline, Plus(2.0));
    }

    rig.process(&["sh", "-c", "head -c 1000000000 /dev/urandom >big; sync"]);
    let url = format!("{}/v1/sandboxes/job/files?path=big", server.url);
    let curl = |more: &[&str]| {
        rig.process(&[&["curl", "-sf", "-H", "Authorization: KEY", &url], more].concat())
    };
    let mut uploads = Vec::new();
    for round in 0..3 {
        if round > 0 {
            curl(&["-X", "DELETE"]);
        }
        uploads.push(crate::rig::once(async { curl(&["-T", "big"]) }).await);
    }
    at_least(
        "1 GB up through `/v1`",
        1e6 / crate::rig::middle(uploads),
        "MB/s",
        500.0,
    );
    at_least(
        "1 GB down",
        1e6 / median(3, async |_| curl(&["-o", "/dev/null"])).await,
        "MB/s",
        500.0,
    );
    at_most(
        "… the server's peak memory",
        status_field(server.child.id(), "VmHWM") / 1024.0,
        "MiB",
        64.0,
    );
    server.stop(rig);
}

pub async fn load(rig: &Rig) {
    let server = Server::start(rig);
    let hammer = async |seconds| {
        let end = Instant::now() + Duration::from_secs(seconds);
        let client = async |_| {
            let mut done = 0;
            while Instant::now() < end {
                server.execute().await;
                done += 1;
            }
            done
        };
        f64::from(join_all((0..64).map(client)).await.into_iter().sum::<u32>())
    };
    hammer(5).await;
    let before = server.memory();
    at_least(
        "64 clients for a minute, no errors",
        hammer(60).await / 60.0,
        "bash runs a second",
        250.0,
    );
    at_most(
        "… the server's growth",
        server.memory() - before,
        "MiB",
        4.0,
    );
    server.stop(rig);
}
