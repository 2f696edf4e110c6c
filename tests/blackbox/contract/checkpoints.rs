use crate::world::{World, eventually};

#[test]
fn a_checkpoint_is_consistent_and_the_workload_carries_on() {
    let world = World::with_job("--memory 300m --env A=1");
    // Each number goes to the root filesystem, then the workspace, then home.
    let count = "i=0; while :; do i=$((i+1)); echo $i >>/tmp/n; echo $i >>n; echo $i >>~/n; done";
    world
        .ok(&format!("napbox exec job -d '{count}'; napbox exec job 'until [ -s ~/n ]; do sleep 0.1; done'"));
    world.ok("napbox checkpoint create job saved");
    let lines = |name: &str| -> Vec<u64> {
        world
            .ok(&format!("napbox exec {name} 'for f in /tmp/n n ~/n; do wc -l <$f; done'"))
            .lines()
            .map(|n| n.parse().unwrap())
            .collect()
    };
    assert_eq!(
        [world.outcome("create copy --from saved"), world.outcome("create copy --from saved")],
        ["created", "reused"]
    );
    let [root, workspace, home] = lines("copy")[..] else { panic!() };
    assert!(
        home > 0 && root >= workspace && workspace >= home && root <= home + 1,
        "{root} {workspace} {home}"
    );
    eventually("the original counts on", || lines("job")[2] > home + 1);
    assert_eq!(
        (&world.info("copy")["spec"]["memory"], world.ok("napbox exec copy 'echo $A'")),
        (&"300MiB".into(), "1".into())
    );
}
