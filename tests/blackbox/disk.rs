use crate::world::{World, eventually};

#[test]
fn passing_the_limit_stops_commands_and_then_only_growth_does() {
    let world = World::with_job("--disk 20m");
    let write = |path: &str| format!("head -c 8M /dev/zero >{path}");
    world.ok(&format!(
        "napbox exec job '{}; {}; sleep 1.5'",
        write("a"),
        write("~/b")
    ));
    let result = world.json(&format!(
        "napbox exec job --json '{}; sleep 900'",
        write("/tmp/c")
    ));
    assert_eq!(result["cut_off"], "disk");
    assert!(world.info("job")["disk_used"].as_u64().unwrap() > 20 << 20);
    assert_eq!(
        world.ok("napbox exec job 'sleep 2.5; ls a ~/b /tmp/c | wc -l'"),
        "3"
    );
    world.fails(
        &format!("napbox exec job '{}; sleep 900'", write("d")),
        137,
        &["disk limit"],
    );
    world.ok(&format!(
        "napbox exec job 'rm a d ~/b; sleep 1.5; {}; sleep 1.5'",
        write("e")
    ));
}

#[test]
fn it_needs_no_controller_and_counts_a_borrowed_folder_only_for_its_growth() {
    let world = World::new();
    world.ok("install -d -o 4321 mine; head -c 40M /dev/zero >mine/old; napbox create job --runtime bash --disk 20m --workspace mine");
    world.ok("napbox exec job 'sleep 1.5'");
    let id =
        world.ok("napbox exec job -d 'while :; do head -c 1M /dev/zero >>new; sleep 0.05; done'");
    eventually("it is stopped", || {
        world.info("job")["running"] == serde_json::json!([])
    });
    assert_eq!(
        world.json(&format!("napbox wait job {id} --json"))["cut_off"],
        "disk"
    );
    assert!(world.path("mine/new").metadata().unwrap().len() >= 20 << 20);
}

#[test]
fn a_writer_that_is_over_in_a_moment_is_the_one_that_fails() {
    let world = World::with_job("--disk 5m");
    for file in ["a", "b"] {
        world.fails(
            &format!("napbox exec job 'head -c 6M /dev/zero >{file}'"),
            137,
            &["disk limit"],
        );
    }
    world.ok("napbox exec job 'sleep 0.5; rm a b'");
}

/// How many MiB the files at these paths in `job` take.
fn mebibytes(world: &World, paths: &str) -> u64 {
    world
        .ok(&format!(
            "napbox exec job 'du -scm {paths} | tail -n 1 | cut -f 1'"
        ))
        .parse()
        .unwrap()
}

#[test]
fn every_place_that_can_be_written_counts() {
    for (options, prepare, path) in [
        ("", "true", "/var/lock/big"),
        (
            "",
            "mkdir shut; exec >shut/big; chmod 0 shut",
            "/dev/stdout",
        ),
        ("--user root", "true", "/usr/big"),
    ] {
        let world = World::with_job(&format!("--disk 20m {options}"));
        world.fails(
            &format!("napbox exec job '{prepare}; head -c 2G /dev/zero >{path}'"),
            137,
            &["disk limit"],
        );
        let used = world.info("job")["disk_used"].as_u64().unwrap() >> 20;
        assert!((20..276).contains(&used), "{path}: {used}");
    }
}

#[test]
fn a_file_with_no_name_counts() {
    let world = World::with_job("--runtime python --disk 20m");
    let code = "import tempfile\nfile = tempfile.TemporaryFile()\nfor n in range(1000): file.write(bytes(1 << 20)); print(n)";
    let ran = world.fails(
        &format!("napbox exec job python3 -c '{code}'"),
        137,
        &["disk limit"],
    );
    assert!((20..276).contains(&ran.stdout.lines().count()));
}

#[test]
fn a_sandbox_that_is_over_can_delete_and_hardly_add() {
    let world = World::with_job("--disk 20m");
    let statuses = world.ok("for n in $(seq 30); do napbox exec job \"head -c 5M /dev/zero >$n\" && echo ok || echo no; done | uniq | xargs");
    assert_eq!(statuses, "ok no");
    // Five whole files, the 4 MiB that are tolerated, the file that passes those, and 128 KiB for
    // each of the rest.
    assert!(mebibytes(&world, ".") <= 25 + 4 + 5 + 4);
    world.ok("napbox exec job 'rm *'; napbox exec job 'head -c 15M /dev/zero >new'");
}

#[test]
fn one_command_can_clean_up_and_write_again() {
    let world = World::with_job("--disk 20m");
    for _ in 0..5 {
        world.fails(
            "napbox exec job 'seq 200000 >log; head -c 24M /dev/zero >big'",
            137,
            &["disk limit"],
        );
        let lines = world.ok(
            "napbox exec job 'echo 0 >>log && rm big && cat log log | tee copy | tail -n 1; wc -l <copy'",
        );
        assert_eq!(lines, "0\n400002");
    }
}

#[test]
fn a_command_that_is_held_to_small_files_is_told_and_does_not_pass_for_a_success() {
    let world = World::with_job("--disk 20m");
    let notice = "can write no file of over 128 KiB";
    eventually("the sandbox is throttled", || {
        world
            .sh("napbox exec job 'head -c 5M /dev/zero >>big; head -c 5M /dev/zero >big$$'")
            .stderr
            .contains(notice)
    });
    world.fails(
        "napbox exec job 'rm big*; seq 200000 | tee log | tail -n 1'",
        137,
        &[notice],
    );
    assert_eq!(
        world.ok("napbox exec job 'seq 200000 | tee log | tail -n 1' 2>&1"),
        "200000"
    );
}

#[test]
fn a_limit_that_is_raised_holds_for_a_command_that_runs() {
    let world = World::with_job("--disk 5m");
    let id = world
        .ok("napbox exec job -d 'until [ -e go ]; do sleep 0.05; done; head -c 8M /dev/zero >big'");
    world.ok(&format!(
        "napbox update job --disk 1g; napbox exec job touch go; napbox wait job {id}"
    ));
}

#[test]
fn a_copy_that_is_refused_midway_gets_no_command_blamed() {
    for fill in [
        "seq 1500 | split -l 1 -a 4 - tree/",
        "cd tree; seq -f %0200g 1500 | xargs mkdir",
        "cd tree; seq -f %0200g 30000 | xargs touch",
    ] {
        let world = World::with_job("--disk 4m");
        let id = world.ok("napbox exec job -d 'until [ -e ~/go ]; do sleep 0.05; done; sleep 1.5'");
        world.ok(&format!("mkdir tree; {fill}"));
        world.fails("napbox cp tree job:", 1, &["past its disk limit"]);
        world.ok(&format!(
            "napbox exec job 'touch ~/go'; napbox wait job {id}"
        ));
        assert!(mebibytes(&world, ".") <= 4);
    }
}

#[test]
fn an_allocation_is_refused_if_it_does_not_fit() {
    let world = World::with_job("--disk 20m");
    world.fails(
        "napbox exec job fallocate -l 500M big",
        1,
        &["No space left"],
    );
    world.ok("napbox exec job 'fallocate -l 15M a && fallocate -l 15M a && rm a && fallocate -l 15M b && fallocate -l 30M /dev/shm/c'");
    world.fails(
        "napbox exec job 'for n in $(seq 99); do fallocate -l 2M $n || exit; done'",
        1,
        &["No space left"],
    );
    assert!(mebibytes(&world, ".") <= 20);
}

#[test]
fn small_allocations_in_a_loop_add_up() {
    let world = World::with_job("--runtime python --disk 20m");
    let code = "import os\nfile = os.open(\"big\", os.O_CREAT | os.O_WRONLY)\nfor n in range(9000): os.posix_fallocate(file, n << 18, 1 << 18)";
    world.fails(
        &format!("napbox exec job python3 -c '{code}'"),
        1,
        &["No space left"],
    );
    assert_eq!(mebibytes(&world, "big"), 20);
}

#[test]
fn many_files_buy_a_writer_no_time_and_a_bystander_lives() {
    let world = World::with_job("--disk 200m");
    world.ok("napbox exec job 'seq 300000 | xargs touch'");
    let bystander = world.ok("napbox exec job -d sleep 900");
    world.fails(
        "napbox exec job 'head -c 3G /dev/zero >big'",
        137,
        &["disk limit"],
    );
    assert!((150..456).contains(&mebibytes(&world, "big")));
    assert_eq!(world.json("napbox ps job --json")[0]["id"], bystander);
    assert_eq!(world.processes(), "sleep 900");
}

#[test]
fn a_mount_inside_the_workspace_does_not_count() {
    let world = World::new();
    world.ok(
        "install -d -m 777 data; napbox create job --runtime bash --disk 5m --mount data:/workspace/data:rw",
    );
    world.ok(
        "napbox exec job 'head -c 40M /dev/zero >data/big; sleep 0.5; head -c 1M /dev/zero >own'",
    );
}

#[test]
fn uploads_count_while_it_is_stopped() {
    let mut world = World::new();
    let _server = world.serve("");
    world.ok("head -c 6M /dev/zero >part");
    for napbox in ["napbox", "napbox --host $URL --key KEY"] {
        world.ok(&format!(
            "{napbox} create job --runtime bash --disk 20m; {napbox} stop job"
        ));
        let upload = format!("{napbox} cp part job:$n 2>>errors && echo ok || true");
        assert_eq!(
            world.ok(&format!("for n in $(seq 9); do {upload}; done | wc -l")),
            "3"
        );
        world.ok(&format!(
            "grep -c 'past its disk limit' errors; {napbox} exec job rm 1; {napbox} cp part job:again"
        ));
    }
}

#[test]
fn one_large_file_is_refused_whole() {
    let mut world = World::new();
    let _server = world.serve("");
    world.ok("head -c 300M /dev/zero >big");
    for napbox in ["napbox", "napbox --host $URL --key KEY"] {
        world.ok(&format!("{napbox} create job --runtime bash --disk 200m"));
        world.fails(
            &format!("{napbox} cp big job:"),
            1,
            &["past its disk limit"],
        );
        assert_eq!(world.ok(&format!("{napbox} exec job ls -A")), "");
    }
}

#[test]
fn copies_side_by_side_share_the_limit_and_a_killed_one_gives_its_part_back() {
    let world = World::with_job("--disk 20m");
    world.ok("napbox stop job; head -c 9M /dev/zero >part");
    // Once it has said so, its 12 MiB are in a file that no folder shows.
    let mut stalled = world
        .spawn("exec 3>&1; (head -c 12M /dev/zero; echo written >&3; cat) | napbox cp - job:a");
    assert_eq!(stalled.line(), "written");
    world.fails("napbox cp part job:b", 1, &["past its disk limit"]);
    stalled.signal(rustix::process::Signal::KILL);
    eventually("the room is free again", || {
        world.sh("napbox cp part job:b").code == 0
    });
}

#[test]
fn folders_that_are_made_from_outside_count() {
    let world = World::with_job("--disk 1m");
    let fleet = world.fleet();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let files =
        runtime.block_on(async { fleet.sandbox("job").await.unwrap().workspace().unwrap() });
    let made = (0..1000)
        .take_while(|number| files.mkdir(format!("{number}/a/b/c")).is_ok())
        .count();
    assert!((1..=64).contains(&made), "{made}");
    files.mkdir("0/a").unwrap();
}

#[test]
fn a_late_write_brings_no_removed_sandbox_back() {
    let world = World::new();
    world.ok("install -d -o 4321 mine; napbox create job --runtime bash --workspace mine");
    let fleet = world.fleet();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let files =
        runtime.block_on(async { fleet.sandbox("job").await.unwrap().workspace().unwrap() });
    world.ok("napbox rm job");
    assert!(files.write("late", "x").is_err());
    assert!(fleet.sandbox_names().is_empty());
}

#[test]
fn the_hosts_last_gibibyte_stays_free() {
    let world = World::on_a_disk_of("1700M");
    let free = || {
        world
            .ok("df -m --output=avail disk | tail -n 1")
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    world.ok("napbox create job --runtime bash");
    world.fails(
        "napbox exec job 'cat /dev/zero >big'",
        137,
        &["short of space"],
    );
    assert!((1024..1300).contains(&free()), "{}", free());
    world.fails(
        "head -c 9M /dev/zero >part; napbox cp part job:",
        1,
        &["min_free_disk"],
    );
    world.fails(
        "fallocate -l 400M disk/other; napbox create new --runtime bash",
        1,
        &["min_free_disk"],
    );
    world.ok("napbox update job --read-only; napbox exec job rm big");
}

#[test]
fn a_full_disk_changes_no_reason_and_can_be_freed() {
    let world = World::on_a_disk_of("64M");
    world.ok("napbox create job --runtime bash");
    let id = world.ok(
        "napbox exec job -d 'head -c 100M /dev/zero >big; cat /dev/zero >>rest; seq 99999; exit 7'",
    );
    assert_eq!(world.sh(&format!("napbox wait job {id}")).code, 7);
    world.ok("cat /dev/zero >disk/rest || true");
    assert_eq!(
        world.ok(&format!(
            "napbox logs job {id} | tail -n 1; napbox stop job"
        )),
        "99999\njob"
    );
    assert_eq!(world.stop_reason("job"), "requested");
    assert_eq!(world.sh(&format!("napbox wait job {id}")).code, 7);
    world.ok("cat /dev/zero >>disk/rest || true; napbox exec job rm big");
}
