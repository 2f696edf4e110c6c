//! What the disk limit costs a build.

use napbox::{Command, Runtime, Size};

use crate::rig::{Rig, Target::Within, bash, compare, image, middle, span};

/// Writes 40,000 files of 4 KB, reads them all, and prints the seconds at its start and end.
const BUILD: &str = "rm -rf src out; sync; a=$EPOCHREALTIME
for d in $(seq 200); do mkdir -p src/$d; head -c 400000 /dev/urandom | split -b 4000 - src/$d/; done
cp -r src out; tar -c out | md5sum >/dev/null; echo $a $EPOCHREALTIME";

pub async fn limit(rig: &Rig) {
    // The build fills most of this, so that the limit is watched at its closest.
    let (sandbox, _) = rig.sandbox("job", &bash().disk(Size::mib(200))).await;
    let plain = rig.folder.path().join("plain");
    let volume = format!("--volume={}:/workspace", plain.display());
    let limits =
        ["--cpus=1", "--memory=512m", "--memory-swap=512m", "--user=0", "--workdir=/workspace", &volume];
    let image = image(Runtime::Bash);
    let container = rig
        .process(&[&["docker", "run", "--detach", "--rm"], &limits[..], &[&image, "sleep", "900"]].concat());
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..11 {
        theirs.push(span(&rig.process(&["docker", "exec", &container, "bash", "-c", BUILD])));
        let built = sandbox.exec(Command::new(["bash", "-c", BUILD])).await.unwrap();
        assert!(built.exit.success(), "{built:?}");
        ours.push(span(&built.stdout_text()));
    }
    rig.process(&["docker", "kill", &container]);
    compare(
        "A build that writes 40,000 files, under `--disk`",
        middle(ours),
        ("a container with no limit", middle(theirs)),
        Within(1.05),
    );
}
