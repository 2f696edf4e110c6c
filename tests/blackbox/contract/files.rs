use std::{fs, io::Write, os::unix::fs::MetadataExt};

use napbox::{EntryKind, ErrorKind};

use crate::world::World;

#[test]
fn the_caller_owns_what_the_sandbox_makes() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo inside >file; mkdir -p locked/deep; touch locked/deep/x; chmod 000 locked/deep locked'");
    let workspace = world.info("job")["workspace"].as_str().unwrap().to_owned();
    assert_eq!(fs::metadata(&workspace).unwrap().mode() & 0o002, 0);
    world.ok(&format!(
        "echo outside >>{workspace}/file; echo new >new; napbox cp new job:made/here"
    ));
    assert_eq!(
        world.ok("napbox exec job 'echo more >>made/here; touch made/x; cat file made/here'"),
        "inside\noutside\nnew\nmore"
    );
    world.ok("napbox rm job");
    assert_eq!(world.leftovers(), "");
}

#[test]
fn cp_carries_trees_both_ways_with_modes_and_symlinks() {
    let world = World::with_job("");
    world.ok("mkdir -p tree/sub/empty; head -c 2000000 /dev/urandom >tree/sub/blob; echo 'echo ran' >tree/tool
        chmod 4750 tree/tool; chmod 700 tree/sub; ln -s sub/blob tree/link; ln -s /nowhere tree/broken; napbox stop job
        napbox cp tree job:; napbox cp tree/. job:/sandbox/flat");
    assert_eq!(world.info("job")["state"], "stopped");
    assert_eq!(
        world.ok("napbox exec job 'tree/tool; stat -c %a tree/tool flat/sub; readlink flat/link'"),
        "ran\n750\n700\nsub/blob"
    );
    world.ok("napbox cp job:/workspace/tree back; diff -r --no-dereference tree back; mkdir into; napbox cp job:tree/link into; cmp into/link tree/link");
    assert_eq!(world.ok("stat -c %a back/tool back/sub"), "750\n700");
}

#[tokio::test]
async fn paths_stay_beneath_the_workspace() {
    let world = World::with_job("");
    world.write("canary", "secret");
    let canary = world.path("canary");
    let links = format!(
        "ln -s {} out; ln -s ../record.json up; ln -s /workspace/d abs; ln -s d/f rel",
        canary.display()
    );
    world.ok(&format!("napbox exec job 'mkdir d; echo x >d/f; {links}'"));
    let files = world
        .fleet()
        .sandbox("job")
        .await
        .unwrap()
        .workspace()
        .unwrap();

    world.ok(&format!("mkfifo {}/pipe", files.path().display()));

    for inside in [
        "d/f",
        "./d//f",
        "/workspace/d/f",
        "/sandbox/d/f",
        "abs/f",
        "rel",
    ] {
        assert_eq!(files.read(inside).unwrap(), b"x\n", "{inside}");
    }
    for outside in [
        "../record.json",
        "d/../d/f",
        "/etc/passwd",
        "/workspaces/d/f",
        "out",
        "up",
    ] {
        assert_eq!(
            files.read(outside).unwrap_err().kind,
            ErrorKind::OutsideWorkspace,
            "{outside}"
        );
        assert_eq!(
            files.write(outside, "x").unwrap_err().kind,
            ErrorKind::OutsideWorkspace,
            "{outside}"
        );
    }
    assert!(files.read("pipe").is_err() && files.write("pipe", "x").is_err());
    world.fails("napbox cp job:pipe .", 1, &["FIFO"]);

    files.mkdir("abs/new/deeper").unwrap();
    let mut upload = files.upload("abs/new/big").unwrap();
    upload.write_all(b"streamed").unwrap();
    upload.finish().unwrap();
    drop(files.upload("abs/new/big").unwrap());
    let listed: Vec<_> = files
        .list("d/new")
        .unwrap()
        .into_iter()
        .map(|entry| (entry.name, entry.kind))
        .collect();
    assert_eq!(
        listed,
        [
            ("big".into(), EntryKind::File),
            ("deeper".into(), EntryKind::Folder)
        ]
    );
    assert_eq!(files.stat("d/new/big").unwrap().size, 8);
    files.remove("out").unwrap();
    files.remove("d").unwrap();
    assert_eq!(files.stat("d").unwrap_err().kind, ErrorKind::NotFound);
    assert_eq!(fs::read(canary).unwrap(), b"secret");
}

#[test]
fn a_mount_is_read_only_unless_it_says_otherwise() {
    let world = World::new();
    world.ok("mkdir -m 777 ro rw; echo data >ro/file; napbox create job --runtime bash --mount ro:/workspace/a/b --mount rw:/out:rw");
    assert_eq!(world.ok("napbox exec job 'cat a/b/file; touch a/b/x 2>/dev/null || echo refused; echo made >/out/x'; cat rw/x"), "data\nrefused\nmade");
    world.ok("napbox rm job; test -f ro/file");
    assert_eq!(world.leftovers(), "");
}
