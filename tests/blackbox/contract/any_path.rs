//! File calls outside the workspace, which only the watchdog can serve.

use napbox::{Command, ErrorKind};

use crate::world::World;

#[test]
fn cp_reaches_what_commands_see() {
    let world = World::new();
    world.ok("mkdir -m 777 data; echo mounted >data/f; echo new >new
        napbox create job --runtime bash --mount data:/workspace/data:rw --mount data:/ro");
    for (path, seen) in [
        ("/tmp/x", "/tmp/x"),
        ("~/x", "$HOME/x"),
        ("data/x", "/ro/x"),
        ("data/../y", "/workspace/y"),
        ("../tmp/deep/z", "/tmp/deep/z"),
    ] {
        let look = format!(
            "napbox cp new 'job:{path}'; napbox exec job 'cat {seen}'; napbox cp 'job:{path}' -"
        );
        assert_eq!(world.ok(&look), "new\nnew", "{path}");
    }
    assert_eq!(
        world.ok("cat data/x; napbox cp job:data/f -"),
        "new\nmounted"
    );
    assert_eq!(
        world.ok("napbox cp job:/etc/os-release -"),
        world.ok("napbox exec job cat /etc/os-release")
    );
    world.fails("napbox cp new job:/ro/y", 1, &["/ro/y", "Read-only"]);
    world.fails("napbox cp job:/etc/shadow .", 1, &["denied"]);
    world.fails("napbox cp job:/.napbox/gate/control .", 1, &["denied"]);
    world.fails("napbox cp job:/nowhere .", 1, &["/nowhere", "No such"]);
}

#[test]
fn a_stopped_sandbox_is_woken_only_for_what_the_host_cannot_see() {
    let world = World::with_job("");
    world.ok("echo x >x; napbox stop job; napbox cp x job:x; napbox cp x 'job:~/x'");
    assert_eq!(world.info("job")["state"], "stopped");
    world.ok("napbox cp job:/etc/os-release .");
    assert_eq!(world.info("job")["state"], "running");
}

#[tokio::test]
async fn the_library_renames_lists_and_names_each_failure() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let files = sandbox.files();
    for top in ["tree", "~/tree", "/tmp/tree", "/dev/shm/tree"] {
        for name in ["a.py", "sub/b.py", "sub/c.txt", ".hidden/d.py"] {
            files.write(format!("{top}/{name}"), name).await.unwrap();
        }
        files
            .rename(format!("{top}/sub"), format!("{top}/moved/sub"))
            .await
            .unwrap();
        assert!(!files.exists(format!("{top}/sub")).await.unwrap());
        let found = files.glob(top, "**/*.py").await.unwrap();
        assert_eq!(
            found.iter().map(|entry| &*entry.path).collect::<Vec<_>>(),
            ["a.py", "moved/sub/b.py"]
        );
        assert_eq!(
            files.read(top).await.unwrap_err().kind,
            ErrorKind::IsAFolder,
            "{top}"
        );
        assert_eq!(
            files.read(format!("{top}/none")).await.unwrap_err().kind,
            ErrorKind::NotFound,
            "{top}"
        );
        sandbox
            .exec(Command::shell(format!("chmod 0 {top}/a.py")))
            .await
            .unwrap();
        assert_eq!(
            files.read(format!("{top}/a.py")).await.unwrap_err().kind,
            ErrorKind::PermissionDenied,
            "{top}"
        );
    }
    files.rename("/dev/shm/tree/moved", "across").await.unwrap();
    assert_eq!(files.read("across/sub/c.txt").await.unwrap(), b"sub/c.txt");
    assert!(!files.exists("/dev/shm/tree/moved").await.unwrap());
}

const TREE: &str = "mkdir -p tree/sub/empty; head -c 3000000 /dev/urandom >tree/sub/blob; touch tree/$'\\xff'
    ln tree/sub/blob tree/hard; ln -s sub/blob tree/link; chmod 750 tree/sub; touch -d 2001-02-03 tree/sub/blob tree/sub";
const LOOK: &str =
    r"find . -mindepth 1 ! -type l -printf '%P %m %n %TF\n' -o -printf '%P %l\n' | sort | cat -v";

#[test]
fn one_tar_keeps_modes_times_and_links_here_and_through_a_server() {
    let mut world = World::new();
    world.ok(TREE);
    let _server = world.serve("");
    let original = world.ok(&format!("cd tree; {LOOK}"));
    for prelude in ["", "export NAPBOX_HOST=$URL NAPBOX_KEY=KEY"] {
        world.ok(&format!(
            "{prelude}
            rm -rf copied ran; napbox create job --runtime bash
            napbox cp tree job:/dev/shm/; napbox cp job:/dev/shm/tree copied
            napbox run --runtime bash --in tree:/tmp/tree --out /tmp/tree:ran true"
        ));
        for copy in ["copied", "ran"] {
            assert_eq!(
                world.ok(&format!("diff -r tree {copy}; cd {copy}; {LOOK}")),
                original,
                "{prelude}"
            );
        }
    }
}

#[test]
fn outputs_are_picked_by_globs() {
    let world = World::new();
    let ran = world.sh(
        "napbox run --runtime bash --out '**/*.xml:reports' --out '*.log' --out '*.none' \
        'mkdir -p a/b; touch top.xml a/b/deep.xml a/other one.log two.log'",
    );
    assert!(
        ran.code == 0 && ran.stderr.contains("no output *.none"),
        "{ran:?}"
    );
    assert_eq!(
        world.ok("find . -type f | sort | xargs"),
        "./one.log ./reports/a/b/deep.xml ./reports/top.xml ./two.log"
    );
}

#[test]
fn standard_output_is_added_to_and_generated_files_come_whole() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo middle >/tmp/f'; echo first >log
        { napbox cp job:/tmp/f -; echo last; } >>log");
    assert_eq!(world.ok("cat log"), "first\nmiddle\nlast");
    world.ok("napbox cp job:/proc/meminfo out; grep MemTotal out
        napbox cp /proc/meminfo job:in; napbox exec job grep MemTotal in");
    world.fails("napbox run --out '*/' true", 125, &["slash"]);
}

#[tokio::test]
async fn a_rename_that_fails_changes_nothing() {
    let world = World::with_job("");
    let files = world.fleet().sandbox("job").await.unwrap().files();
    files.write("keep", "precious").await.unwrap();
    world.ok("napbox exec job 'mkdir /dev/shm/tree; touch /dev/shm/tree/a'");
    for (from, to) in [
        ("/etc/passwd", "keep"),
        ("/etc/passwd", "new"),
        ("/dev/shm/tree", "keep"),
        ("keep", "new/"),
    ] {
        files.rename(from, to).await.unwrap_err();
        assert_eq!(
            world.ok("napbox exec job 'ls -A; cat keep'"),
            "keep\nprecious",
            "{from} {to}"
        );
    }
}
