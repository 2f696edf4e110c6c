//! One-off runs, packages and the filtered network.

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use futures_util::future::join_all;
use napbox::{Code, Command, Language, Network, Options, Run, Runtime};

use crate::rig::{NAPBOX, Rig, Target::*, at_least, compare, image, median, middle, once, span};

pub async fn run_code(rig: &Rig, language: Language, source: &str, options: Options) {
    let ran = rig
        .fleet
        .run(Run::code(Code::new(source).language(language)).options(options))
        .await
        .unwrap();
    assert!(ran.output.exit.success(), "{ran:?}");
}

pub async fn runs(rig: &Rig) {
    let cases = [
        (Language::Bash, "bash -c", "echo 1"),
        (Language::Python, "python3 -c", "print(1)"),
        (Language::Node, "node -e", "console.log(1)"),
        (Language::Bun, "bun -e", "console.log(1)"),
        (Language::Deno, "deno eval", "console.log(1)"),
    ];
    for (language, interpreter, source) in cases {
        // The interpreter is timed inside a sandbox of the same image and limits, by the shell that
        // starts it.
        let (sandbox, _) = rig
            .sandbox(
                language.as_str(),
                &Options::new().runtime(language.runtime()),
            )
            .await;
        let script = format!(
            "for n in {{1..21}}; do a=$EPOCHREALTIME; {interpreter} '{source}' >/dev/null; echo $a $EPOCHREALTIME; done"
        );
        let mut ours = Vec::new();
        let mut bare = Vec::new();
        for _ in 0..5 {
            bare.push(middle(
                sandbox
                    .exec(Command::new(["bash", "-c", &script]))
                    .await
                    .unwrap()
                    .stdout_text()
                    .lines()
                    .map(span)
                    .collect(),
            ));
            ours.push(
                median(21, async |_| {
                    run_code(rig, language, source, Options::new()).await
                })
                .await,
            );
        }
        compare(
            &format!("A warm {language} run with its reset, library"),
            middle(ours),
            ("the bare interpreter", middle(bare)),
            Plus(3.0),
        );
    }
    let docker = median(11, async |_| {
        rig.process(&[
            "docker",
            "run",
            "--rm",
            "--network=none",
            &image(Runtime::Python),
            "python3",
            "-c",
            "print(1)",
        ])
    })
    .await;
    let ours = median(100, async |_| {
        rig.process(&[NAPBOX, "run", "-e", "print(1)"])
    })
    .await;
    compare(
        "`napbox run -e`, warm Python",
        ours,
        ("`docker run --rm`", docker),
        Faster(10.0),
    );
    // As warm as the spare, though it leaves what one run wrote to the next.
    let (_, container) = rig
        .sandbox("warm", &Options::new().runtime(Runtime::Python))
        .await;
    let exec = median(30, async |_| {
        rig.process(&["docker", "exec", &container, "python3", "-c", "print(1)"])
    })
    .await;
    compare(
        "… against a container that is running",
        ours,
        ("`docker exec`", exec),
        Faster(2.0),
    );

    let burst = async |rounds| {
        once(join_all((0..4).map(|_| {
            median(rounds, async |_| {
                run_code(rig, Language::Bash, "echo 1", Options::new()).await
            })
        })))
        .await
    };
    burst(20).await;
    at_least(
        "Sustained bash runs",
        4000.0 / burst(999).await * 1000.0,
        "a second",
        300.0,
    );

    let import = async |options: Options| {
        median(21, async |_| {
            run_code(rig, Language::Python, "import numpy", options.clone()).await
        })
        .await
    };
    let installed = import(Options::new().install("numpy".parse().unwrap())).await;
    rig.fleet
        .bake(Runtime::Python, &["numpy".parse().unwrap()])
        .await
        .unwrap();
    compare(
        "A run with `--install numpy` again",
        installed,
        ("baked in", import(Options::new()).await),
        Plus(10.0),
    );
}

pub async fn network(rig: &Rig) {
    // Docker 20.10 names no gateway for its bridge until its second start.
    let address = "ip -4 -brief address show docker0 | awk '{ sub(\"/.*\", \"\", $3); print $3 }'";
    let gateway = rig.process(&["sh", "-c", address]);
    let listener = TcpListener::bind((&*gateway, 0)).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let block = vec![0; 1_000_000];
        for mut client in listener.incoming().flatten() {
            let head = client.read(&mut [0; 4096]).and_then(|_| {
                client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
            });
            head.and_then(|()| (0..1000).try_for_each(|_| client.write_all(&block)))
                .unwrap();
        }
    });
    let download = async |name, options: Options| {
        let (sandbox, _) = rig.sandbox(name, &options).await;
        median(5, async |_| {
            assert!(
                sandbox
                    .exec(Command::new(["curl", "-sfo", "/dev/null", &url]))
                    .await
                    .unwrap()
                    .exit
                    .success()
            )
        })
        .await
    };
    let mut filtered = Options::new();
    filtered.allow.push(gateway.parse().unwrap());
    let open = download("open", Options::new().network(Network::Open)).await;
    compare(
        "A 1 GB download from this host through the filter",
        download("filtered", filtered).await,
        ("an open network", open),
        Within(2.0),
    );
}
