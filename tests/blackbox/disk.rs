use crate::world::{World, eventually};

#[test]
fn passing_the_limit_stops_commands_and_then_only_growth_does() {
    let world = World::with_job("--disk 20m");
    let write = |path: &str| format!("head -c 8M /dev/zero >{path}");
    world.ok(&format!("napbox exec job '{}; {}; sleep 1.5'", write("a"), write("~/b")));
    let result = world.json(&format!("napbox exec job --json '{}; sleep 900'", write("/tmp/c")));
    assert_eq!(result["cut_off"], "disk");
    assert!(world.info("job")["disk_used"].as_u64().unwrap() >= 24 << 20);
    assert_eq!(world.ok("napbox exec job 'sleep 2.5; ls a ~/b /tmp/c | wc -l'"), "3");
    world.fails(&format!("napbox exec job '{}; sleep 900'", write("d")), 137, &["disk limit"]);
    world.ok(&format!("napbox exec job 'rm a d ~/b; sleep 1.5; {}; sleep 1.5'", write("e")));
}

#[test]
fn it_needs_no_controller_and_counts_a_borrowed_folder_only_for_its_growth() {
    let world = World::new();
    world.ok("install -d -o 4321 mine; head -c 40M /dev/zero >mine/old; napbox create job --runtime bash --disk 20m --workspace mine");
    world.ok("napbox exec job 'sleep 1.5'");
    let id = world.ok("napbox exec job -d 'while :; do head -c 1M /dev/zero >>new; sleep 0.05; done'");
    eventually("it is stopped", || world.info("job")["running"] == serde_json::json!([]));
    assert_eq!(world.json(&format!("napbox wait job {id} --json"))["cut_off"], "disk");
    assert!(world.path("mine/new").metadata().unwrap().len() >= 20 << 20);
}

#[test]
fn a_writer_that_is_over_in_a_moment_is_the_one_that_fails() {
    let world = World::with_job("--disk 5m");
    for file in ["a", "b"] {
        world.fails(&format!("napbox exec job 'head -c 6M /dev/zero >{file}'"), 137, &["disk limit"]);
    }
    world.ok("napbox exec job 'sleep 0.5; rm a b'");
}
