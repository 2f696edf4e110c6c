//! What the disk limit costs a build.

use napbox::{Command, Runtime, Sandbox, Size};

use crate::rig::{Rig, Target::Within, bash, compare, image, middle, span};

/// One build varies by a tenth, and the target is a twentieth.
const ROUNDS: usize = 41;
/// Writes 20,000 files of 4 KB, reads them all, and prints the seconds at its start and end.
const BUILD: &str = "a=$EPOCHREALTIME
for d in $(seq 100); do mkdir -p src/$d; head -c 400000 /dev/urandom | split -b 4000 - src/$d/; done
cp -r src out; tar -c out | md5sum >/dev/null; echo $a $EPOCHREALTIME; rm -r src out; sync";

pub async fn limit(rig: &Rig) {
    let roomy = rig.sandbox("roomy", &bash()).await.0;
    let tight = rig.sandbox("tight", &bash().disk(Size::mib(100))).await.0;
    let plain = rig.folder.path().join("plain");
    let volume = format!("--volume={}:/workspace", plain.display());
    // A sandbox sets LANG, and loading a locale costs each of the many short programs.
    let limits = [
        "--cpus=1",
        "--memory=512m",
        "--memory-swap=512m",
        "--user=0",
        "--env=LANG=C.UTF-8",
        "--workdir=/workspace",
        &volume,
    ];
    let image = image(Runtime::Bash);
    let container = rig.process(
        &[
            &["docker", "run", "--detach", "--rm"],
            &limits[..],
            &[&image, "sleep", "900"],
        ]
        .concat(),
    );
    let build = async |sandbox: &Sandbox| {
        let built = sandbox
            .exec(Command::new(["bash", "-c", BUILD]))
            .await
            .unwrap();
        assert!(built.exit.success(), "{built:?}");
        span(&built.stdout_text())
    };
    let [mut unlimited, mut in_roomy, mut in_tight] = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        unlimited.push(span(
            &rig.process(&["docker", "exec", &container, "bash", "-c", BUILD]),
        ));
        in_roomy.push(build(&roomy).await);
        in_tight.push(build(&tight).await);
    }
    rig.process(&["docker", "kill", &container]);
    let baseline = ("a container with no limit", middle(unlimited));
    compare(
        "A build that writes 20,000 files, under the default `--disk`",
        middle(in_roomy),
        baseline,
        Within(1.05),
    );
    compare(
        "… where it fills four fifths of the limit",
        middle(in_tight),
        baseline,
        Within(1.05),
    );
}
