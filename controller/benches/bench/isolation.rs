//! gVisor, microVMs and checkpoints.

use napbox::{Command, Isolation};

use crate::{
    engine::Engine,
    rig::{Rig, Target::*, bash, compare, median, middle, once, run_true},
};

/// The same kernel and machine, booted to an init that powers off at once.
const BARE_BOOT: &str = r#"a=$(date +%s%N)
qemu-system-x86_64 -M microvm,rtc=on -accel tcg -cpu max -m 640 -nodefaults -display none -no-reboot -serial null \
    -kernel /opt/napbox/vm/kernel -initrd /opt/napbox/vm/initramfs -append "console=ttyS0 quiet reboot=t no_timer_check tsc=reliable \
    tsc_early_khz=$(awk '/^cpu MHz/ { printf "%d", $4 * 1000; exit }' /proc/cpuinfo) rdinit=/bin/reboot -- -f"
echo $((($(date +%s%N) - a) / 1000000))"#;

pub async fn levels(rig: &Rig) {
    let engine = Engine::connect().await;
    let (sandbox, container) = rig
        .sandbox("job", &bash().isolation(Isolation::Gvisor))
        .await;
    let api = (
        "exec API there",
        median(30, async |_| engine.exec(&container).await).await,
    );
    compare(
        "`true` under gVisor, library",
        median(200, async |_| run_true(&sandbox).await).await,
        api,
        Faster(3.0),
    );

    let bare =
        once(sandbox.exec(Command::shell("for n in $(seq 100); do /bin/true; done"))).await / 100.0;
    compare(
        "… the floor: a shell there starting `true`",
        bare,
        api,
        Faster(3.0),
    );

    let fleet = rig.fleet_with("emulate_microvm", "true");
    let toolkit = format!("napbox/microvm:{}", env!("CARGO_PKG_VERSION"));
    let mut ours = Vec::new();
    let mut bare = Vec::new();
    for _ in 0..5 {
        ours.push(
            once(async {
                fleet
                    .create("guest", &bash().isolation(Isolation::Microvm))
                    .await
                    .unwrap()
            })
            .await,
        );
        fleet.remove("guest").await.unwrap();
        bare.push(
            rig.process(&[
                "docker",
                "run",
                "--rm",
                "--network=none",
                &toolkit,
                "timeout",
                "60",
                "sh",
                "-c",
                BARE_BOOT,
            ])
            .parse()
            .unwrap(),
        );
    }
    compare(
        "An emulated microVM ready",
        middle(ours),
        ("QEMU's bare boot", middle(bare)),
        Within(1.5),
    );
}

pub async fn checkpoints(rig: &Rig) {
    let (sandbox, container) = rig.sandbox("job", &bash()).await;
    let fill = "for d in $(seq 300); do mkdir $d; head -c 400000 /dev/urandom | split -b 4000 - $d/; done; sync";
    sandbox.exec(Command::shell(fill)).await.unwrap();
    let workspace = sandbox.workspace().unwrap();
    let mut times = [const { Vec::new() }; 3];
    for round in 0..3 {
        let by_hand = format!(
            "docker commit {container} >image{round} && cp -a {} copy{round}",
            workspace.path().display()
        );
        times[0].push(once(async { rig.process(&["sh", "-c", &by_hand]) }).await);
        rig.process(&["sync"]);
        times[1].push(
            once(async {
                rig.fleet
                    .checkpoint("job", &format!("c{round}"))
                    .await
                    .unwrap()
            })
            .await,
        );
        rig.process(&["sync"]);
        times[2]
            .push(once(async { rig.fleet.fork("job", &format!("f{round}")).await.unwrap() }).await);
        rig.process(&["sync"]);
    }
    let [by_hand, checkpoint, fork] = times.map(middle);
    compare(
        "A checkpoint of 30,000 files",
        checkpoint,
        ("`docker commit` and `cp -a`", by_hand),
        Within(1.0),
    );
    compare("A fork of them", fork, ("the same", by_hand), Within(1.0));
    rig.process(&[
        "sh",
        "-c",
        "docker rmi $(cat image*); rm -r $NAPBOX_HOME/tags",
    ]);
}
