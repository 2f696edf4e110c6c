use crate::world::{World, eventually};

#[test]
fn a_checkpoint_is_consistent_and_the_workload_carries_on() {
    let world = World::with_job("--memory 300m --env A=1");
    // Each number goes to the root filesystem, then the workspace, then home.
    let count = "i=0; while :; do i=$((i+1)); echo $i >>/tmp/n; echo $i >>n; echo $i >>~/n; done";
    world.ok(&format!(
        "napbox exec job -d '{count}'; napbox exec job 'until [ -s ~/n ]; do sleep 0.1; done'"
    ));
    world.ok("napbox checkpoint create job saved");
    let lines = |name: &str| -> Vec<u64> {
        world
            .ok(&format!(
                "napbox exec {name} 'for f in /tmp/n n ~/n; do wc -l <$f; done'"
            ))
            .lines()
            .map(|n| n.parse().unwrap())
            .collect()
    };
    assert_eq!(
        [
            world.outcome("create copy --from saved"),
            world.outcome("create copy --from saved")
        ],
        ["created", "reused"]
    );
    let [root, workspace, home] = lines("copy")[..] else {
        panic!()
    };
    assert!(
        home > 0 && root >= workspace && workspace >= home && root <= home + 1,
        "{root} {workspace} {home}"
    );
    eventually("the original counts on", || lines("job")[2] > home + 1);
    assert_eq!(
        (
            &world.info("copy")["spec"]["memory"],
            world.ok("napbox exec copy 'echo $A'")
        ),
        (&"300MiB".into(), "1".into())
    );
}

#[test]
fn holes_hard_links_and_shut_files_come_through_a_copy_and_an_archive() {
    // gVisor reports a file's holes as in use.
    let is_gvisor = std::env::var("NAPBOX_ISOLATION").is_ok_and(|level| level == "gvisor");
    let world = World::with_job(if is_gvisor { "" } else { "--disk 100m" });
    let make = "for folder in . ~ /tmp; do
            truncate -s 1G $folder/holes; echo end >>$folder/holes
            head -c 3M /dev/urandom >$folder/a; for n in 1 2 3; do ln $folder/a $folder/a$n; done
        done
        mkdir shut; echo secret >shut/file; chmod 0 shut/file shut; mkdir -m 1777 /tmp/sticky";
    let look = "for folder in . ~ /tmp; do
            tail -c 4 $folder/holes; stat -c %h $folder/a3
        done
        stat -c %a shut; chmod 700 shut; stat -c %a shut/file; chmod 400 shut/file; cat shut/file; stat -c %a /tmp/sticky";
    world.ok(&format!(
        "napbox exec job '{make}'; napbox checkpoint create job saved; napbox create copy --from saved"
    ));
    world.ok("napbox checkpoint export saved a.tar; napbox checkpoint import a.tar --tag back; napbox create moved --from back");
    for name in ["job", "copy", "moved"] {
        assert_eq!(
            world.ok(&format!("napbox exec {name} '{look}'")),
            "end\n4\n".repeat(3) + "0\n0\nsecret\n1777",
            "{name}"
        );
        let on_host = world.ok(&format!(
            "du -sm $NAPBOX_HOME/sandboxes/{name} 2>/dev/null | cut -f 1"
        ));
        assert!(
            (9..30).contains(&on_host.parse().unwrap()),
            "{name}: {on_host}"
        );
    }
}
