//! Creating and reusing sandboxes, their files, and listing many.

use std::{fs, io::Write};

use napbox::{Command, Size};

use crate::{
    engine::Engine,
    rig::{NAPBOX, Rig, Target::*, at_most, bash, compare, median, middle, once, run_true},
};

pub async fn reuse(rig: &Rig) {
    let engine = Engine::connect().await;
    let (sandbox, container) = rig.sandbox("job", &bash()).await;
    let create = async |name: &str, options| {
        run_true(&rig.fleet.create(name, &options).await.unwrap().sandbox).await
    };
    let ordinary = ("create, start and exec", engine.cold_start(21).await);
    let mut times = Vec::new();
    for _ in 0..21 {
        times.push(once(create("cold", bash())).await);
        rig.fleet.remove("cold").await.unwrap();
    }
    let cold = middle(times);
    compare("A cold create and a command", cold, ordinary, Faster(2.3));

    let inspect_and_exec = async |_| {
        engine.0.inspect_container(&container, None).await.unwrap();
        engine.exec(&container).await;
    };
    let theirs = ("inspect and exec", median(30, inspect_and_exec).await);
    compare(
        "A create that reuses, and a command",
        median(300, async |_| create("job", bash()).await).await,
        theirs,
        Faster(10.0),
    );
    let raised = median(30, async |round| {
        create("job", bash().memory(Size::mib(600 + u64::from(round)))).await
    })
    .await;
    let update_and_exec = async |round| {
        engine
            .set_memory(&container, Size::mib(700 + u64::from(round)))
            .await;
        engine.exec(&container).await;
    };
    let theirs = ("update and exec", median(30, update_and_exec).await);
    compare("Raising memory, and a command", raised, theirs, Faster(2.0));
    sandbox
        .exec(Command::shell(
            "seq 30000 | xargs touch; head -c 500M /dev/zero >big; sync",
        ))
        .await
        .unwrap();
    let rebuilt = median(11, async |round| {
        create("job", bash().shm(Size::mib(100 + u64::from(round)))).await
    })
    .await;
    compare(
        "A rebuild with 30,000 files, and a command",
        rebuilt,
        ("a cold create", cold),
        Within(2.0),
    );

    at_most(
        "`napbox doctor`",
        median(5, async |_| rig.process(&[NAPBOX, "doctor"])).await,
        "ms",
        500.0,
    );
    at_most(
        "`napbox setup` with nothing to do",
        median(5, async |_| rig.process(&[NAPBOX, "setup", "--yes"])).await,
        "ms",
        1000.0,
    );
}

pub async fn files(rig: &Rig) {
    let files = rig.sandbox("job", &bash()).await.0.workspace().unwrap();
    let plain = rig.folder.path().join("plain");
    fs::create_dir(&plain).unwrap();
    let small = [7; 2000];
    let block = vec![7; 1_000_000];
    // The two take turns, so that both meet the disk in the same state.
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for round in 0..31 {
        let names = || (0..200).map(|file| format!("{round}-{file}"));
        ours.push(
            once(async {
                names().for_each(|name| {
                    assert_eq!(
                        files
                            .write(&name, small)
                            .and_then(|()| files.read(&name))
                            .unwrap(),
                        small
                    )
                })
            })
            .await,
        );
        theirs.push(
            once(async {
                names().map(|name| plain.join(name)).for_each(|path| {
                    assert_eq!(
                        fs::write(&path, small)
                            .and_then(|()| fs::read(&path))
                            .unwrap(),
                        small
                    )
                })
            })
            .await,
        );
    }
    compare(
        "Writing and reading 200 small files",
        middle(ours),
        ("plain I/O", middle(theirs)),
        Within(1.5),
    );

    let fill = |sink: &mut dyn Write| (0..1000).try_for_each(|_| sink.write_all(&block)).unwrap();
    let drain = |file: fs::File| {
        assert_eq!(
            std::io::copy(
                &mut std::io::BufReader::with_capacity(1 << 20, file),
                &mut std::io::sink()
            )
            .unwrap(),
            1_000_000_000
        )
    };
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..3 {
        let through_napbox = async {
            let mut upload = files.upload("big").unwrap();
            fill(&mut upload);
            upload
                .finish()
                .and_then(|()| files.open("big").map(drain))
                .and_then(|()| files.remove("big"))
                .unwrap();
        };
        ours.push(once(through_napbox).await);
        let directly = async {
            fill(&mut fs::File::create(plain.join("big")).unwrap());
            fs::File::open(plain.join("big"))
                .map(drain)
                .and_then(|()| fs::remove_file(plain.join("big")))
                .unwrap();
        };
        theirs.push(once(directly).await);
    }
    compare(
        "Writing and reading 1 GB",
        middle(ours),
        ("plain I/O", middle(theirs)),
        Within(1.5),
    );
}

/// Grows the fleet to `few` sandboxes and then to ten times as many, timing `ls` and `sweep` at
/// both.
pub async fn grow(rig: &Rig, few: u32) {
    let mut times = Vec::new();
    for numbers in [0..few, few..10 * few] {
        for number in numbers {
            rig.fleet
                .create(&format!("s{number}"), &bash().idle(napbox::Timeout::Off))
                .await
                .unwrap();
        }
        std::thread::sleep(std::time::Duration::from_secs(1));
        let time = async |argv: &[&str]| median(9, async |_| rig.process(argv)).await;
        times.push([
            time(&[NAPBOX, "ls"]).await,
            time(&[NAPBOX, "sweep"]).await,
            time(&["docker", "ps", "-a"]).await,
        ]);
    }
    let many = 10 * few;
    let baseline = format!("with {few}");
    compare(
        &format!("`ls` with {many} sandboxes"),
        times[1][0],
        ("`docker ps -a`", times[1][2]),
        Within(1.0),
    );
    compare(
        "… how it grows",
        times[1][0],
        (&baseline, times[0][0]),
        Within(10.0),
    );
    compare(
        &format!("`sweep` with {many}"),
        times[1][1],
        (&baseline, times[0][1]),
        Within(10.0),
    );
}

pub async fn listing(rig: &Rig) {
    grow(rig, 20).await;
}
