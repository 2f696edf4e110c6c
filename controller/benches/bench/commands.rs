//! Commands in a running sandbox, the watchdog itself, terminals and ports.

use std::{
    io::{Read, Write},
    process::Stdio,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use napbox::{Command, Options, Runtime};

use crate::{
    engine::Engine,
    rig::{
        NAPBOX, Rig, Target::*, at_least, at_most, bash, bounded, compare, median, middle, once,
        run_true, status_field,
    },
};

pub async fn commands(rig: &Rig) {
    let engine = Engine::connect().await;
    let (sandbox, container) = rig.sandbox("job", &bash()).await;
    let api = (
        "exec API",
        median(40, async |_| engine.exec(&container).await).await,
    );
    compare(
        "`true`, library",
        median(2000, async |_| run_true(&sandbox).await).await,
        api,
        Faster(25.0),
    );
    let relayed = rig
        .fleet_with("transport", "relay")
        .sandbox("job")
        .await
        .unwrap();
    compare(
        "`true` over the relay, library",
        median(500, async |_| run_true(&relayed).await).await,
        api,
        Faster(15.0),
    );
    drop(relayed);
    let docker = (
        "`docker exec`",
        median(30, async |_| {
            rig.process(&["docker", "exec", &container, "true"])
        })
        .await,
    );
    compare(
        "`true`, `napbox exec`",
        median(300, async |_| rig.process(&[NAPBOX, "exec", "job", "true"])).await,
        docker,
        Faster(12.0),
    );

    let leaves_a_writer = async |_| {
        sandbox
            .exec(Command::shell("sleep 5 & echo ok"))
            .await
            .unwrap()
    };
    at_most(
        "A command that leaves a process holding its output",
        median(11, leaves_a_writer).await,
        "ms",
        250.0,
    );
    sandbox.exec(Command::shell("sleep 5")).await.unwrap();

    let ours = once(join_all(
        (0..8).map(|_| median(499, async |_| run_true(&sandbox).await)),
    ))
    .await
        / 4000.0;
    let theirs =
        once(join_all((0..8).map(|_| {
            median(14, async |_| engine.exec(&container).await)
        })))
        .await
            / 120.0;
    compare(
        "Each of many commands, 8 at a time",
        ours,
        ("exec API", theirs),
        Faster(25.0),
    );

    let mut peak: f64 = 0.0;
    let mut drain = |argv: &[&str]| {
        let mut child = rig
            .command(&[argv, &["head", "-c", "1000000000", "/dev/zero"]].concat())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = child.stdout.take().unwrap();
        let mut buffer = vec![0; 1 << 20];
        let mut total = 0;
        while let read @ 1.. = output.read(&mut buffer).unwrap() {
            if argv[0] == NAPBOX && total < 900_000_000 && total + read >= 900_000_000 {
                peak = peak.max(status_field(child.id(), "VmHWM") / 1024.0);
            }
            total += read;
        }
        assert!(child.wait().unwrap().success() && total == 1_000_000_000);
    };
    let docker = (
        "`docker exec`",
        median(3, async |_| drain(&["docker", "exec", &container])).await,
    );
    compare(
        "1 GB of output, `napbox exec`",
        median(3, async |_| drain(&[NAPBOX, "exec", "job"])).await,
        docker,
        Faster(2.0),
    );
    at_most("… its peak memory", peak, "MiB", 32.0);
}

pub async fn watchdog(rig: &Rig) {
    let idle = Duration::from_millis(500);
    let mut late = Vec::new();
    let host_pid =
        |container: &str| rig.process(&["docker", "inspect", "-f", "{{.State.Pid}}", container]);
    for _ in 0..10 {
        let (sandbox, container) = rig.sandbox("job", &bash().idle(idle)).await;
        let stat = format!("/proc/{}/stat", host_pid(&container));
        let touched = Instant::now();
        sandbox.touch().await.unwrap();
        while std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")) {
            std::thread::sleep(Duration::from_micros(200));
        }
        late.push((touched.elapsed().as_secs_f64() - idle.as_secs_f64()) * 1000.0);
    }
    bounded(
        "Self-stop after the deadline, earliest of 10",
        late.iter().copied().fold(f64::MAX, f64::min),
        "ms",
        0.0..=50.0,
    );
    bounded(
        "… latest of 10",
        late.iter().copied().fold(0.0, f64::max),
        "ms",
        0.0..=50.0,
    );

    let (sandbox, container) = rig.sandbox("idle", &bash()).await;
    let pid = host_pid(&container);
    median(100, async |_| run_true(&sandbox).await).await;
    std::thread::sleep(Duration::from_secs(1));
    let before = status_field(&pid, "voluntary_ctxt_switches");
    std::thread::sleep(Duration::from_secs(3));
    at_most(
        "The idle watchdog's wake-ups in 3 s",
        status_field(&pid, "voluntary_ctxt_switches") - before,
        "",
        0.0,
    );
    at_most(
        "… its private memory",
        status_field(&pid, "RssAnon"),
        "KiB",
        256.0,
    );
    let kilobytes = f64::from(u32::try_from(napbox::WATCHDOG.len()).unwrap()) / 1000.0;
    at_most("… its size", kilobytes, "KB", 800.0);
}

/// Answers each byte `p` with one byte, and a `g` with 1 GB.
const SERVER: &str = "
import socket
server, block = socket.create_server(('127.0.0.1', 7000)), bytes(1_000_000)
print('up')
while True:
    client = server.accept()[0]
    while ask := client.recv(1):
        for _ in range(1000 if ask == b'g' else 1):
            client.sendall(block if ask == b'g' else ask)
";

pub async fn interactive(rig: &Rig) {
    let (sandbox, _) = rig
        .sandbox("job", &Options::new().runtime(Runtime::Python))
        .await;
    let piped = |argv: &[&str]| {
        rig.command(argv)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut shell = piped(&[NAPBOX, "exec", "job", "-t", "cat"]);
    let mut keys = shell.stdin.take().unwrap();
    let mut screen = shell.stdout.take().unwrap();
    let echo = median(1000, async |_| {
        keys.write_all(b"x")
            .and_then(|()| screen.read_exact(&mut [0]))
            .unwrap()
    })
    .await;
    at_most("A keystroke's echo, `napbox exec -t`", echo, "ms", 1.0);
    drop(keys);
    shell.wait().unwrap();

    let mut server = sandbox
        .spawn(Command::new(["python3", "-c", SERVER]))
        .await
        .unwrap();
    server.next().await.unwrap();
    let mut forward = piped(&[NAPBOX, "forward", "job", "0:7000"]);
    let address: Vec<u8> = std::io::BufReader::new(forward.stdout.take().unwrap())
        .bytes()
        .map(Result::unwrap)
        .take_while(|byte| *byte != b' ')
        .collect();
    let connect = || std::net::TcpStream::connect(str::from_utf8(&address).unwrap()).unwrap();
    let ping = |mut stream: &std::net::TcpStream| {
        stream
            .write_all(b"p")
            .and_then(|()| stream.read_exact(&mut [0]))
            .unwrap()
    };
    at_most(
        "A request on a new forwarded connection, in all",
        median(300, async |_| ping(&connect())).await,
        "ms",
        1.0,
    );
    let mut stream = connect();
    let mut buffer = vec![0; 1_000_000];
    let mut times = Vec::new();
    for _ in 0..3 {
        times.push(
            once(async {
                stream
                    .write_all(b"g")
                    .and_then(|()| (0..1000).try_for_each(|_| stream.read_exact(&mut buffer)))
                    .unwrap()
            })
            .await,
        );
    }
    at_least(
        "A forwarded port's throughput",
        1e6 / middle(times),
        "MB/s",
        500.0,
    );
    forward.kill().and_then(|()| forward.wait()).unwrap();
}
