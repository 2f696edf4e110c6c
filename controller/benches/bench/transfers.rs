//! Files through the watchdog: on a path that the host does not serve, and so with no fast path.

use std::fs;

use napbox::{Command, Sandbox, Size};

use crate::rig::{NAPBOX, Rig, Target::*, bash, compare, median, middle, once, run_true};

const ROUNDS: usize = 3;

pub async fn transfers(rig: &Rig) {
    let (sandbox, container) = rig.sandbox("job", &bash().memory(Size::gib(4))).await;
    small_files(&sandbox).await;

    rig.process(&["sh", "-c", "head -c 1000000000 /dev/urandom >big"]);
    for file in 0..30_000 {
        let folder = rig.folder.path().join(format!("tree/{}", file / 100));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(file.to_string()), vec![7; 200 + file % 4000]).unwrap();
    }
    for (name, what) in [("big", "1 GB"), ("tree", "30,000 files")] {
        let mut ours = Times::default();
        let mut theirs = Times::default();
        // The two take turns, so that both meet the disk in the same state.
        for round in 0..ROUNDS {
            ours.add_round_trip(
                rig,
                NAPBOX,
                name,
                &format!("job:/var/tmp/ours-{name}-{round}"),
            )
            .await;
            theirs
                .add_round_trip(
                    rig,
                    "docker",
                    name,
                    &format!("{container}:/var/tmp/theirs-{name}-{round}"),
                )
                .await;
            // Deleting many files slows the making of the next on ext4, so only the large ones go.
            sandbox
                .exec(Command::shell("rm -f /var/tmp/*-big-*"))
                .await
                .unwrap();
            rig.process(&["sh", "-c", "rm -f back-*-big-*"]);
        }
        let baseline = |times| ("`docker cp`", middle(times));
        compare(
            &format!("{what} in through the watchdog, `napbox cp`"),
            middle(ours.inward),
            baseline(theirs.inward),
            Faster(2.0),
        );
        compare(
            "… and out",
            middle(ours.outward),
            baseline(theirs.outward),
            Faster(2.0),
        );
    }
}

async fn small_files(sandbox: &Sandbox) {
    let files = sandbox.files();
    let command = (
        "a command",
        median(1000, async |_| run_true(sandbox).await).await,
    );
    let write = median(1000, async |round| {
        files
            .write(format!("/tmp/{round}"), vec![7; 2000])
            .await
            .unwrap()
    })
    .await;
    compare(
        "Writing a small file through the watchdog, library",
        write,
        command,
        Within(1.0),
    );
    let read = median(1000, async |round| {
        files.read(format!("/tmp/{round}")).await.unwrap()
    })
    .await;
    compare("… reading one", read, command, Within(1.0));
}

/// A VM may give its free memory back to its host, and the first write to such a page then costs
/// several times the copy. So each copy finds pages that have just been in use, and a quiet disk.
fn settle(rig: &Rig) {
    rig.process(&["sh", "-c", "sync; head -c 2G /dev/zero >pages; rm pages"]);
}

#[derive(Default)]
struct Times {
    inward: Vec<f64>,
    outward: Vec<f64>,
}

impl Times {
    async fn add_round_trip(&mut self, rig: &Rig, program: &str, source: &str, inside: &str) {
        let back = format!("back-{}", inside.rsplit('/').next().unwrap());
        settle(rig);
        self.inward
            .push(once(async { rig.process(&[program, "cp", source, inside]) }).await);
        settle(rig);
        self.outward
            .push(once(async { rig.process(&[program, "cp", inside, &back]) }).await);
    }
}
