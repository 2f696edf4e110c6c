//! Bad input gets one clear line with the way out, and leaves nothing behind.

use crate::world::World;

#[test]
fn each_mistake_gets_one_line_and_leaves_nothing() {
    let world = World::new();
    let cases: [(&str, i32, &[&str]); 17] = [
        (
            "create job --engine /no/such.sock",
            1,
            &["no container engine answers", "napbox setup"],
        ),
        (
            "exec nobody true",
            125,
            &["no sandbox is named nobody", "napbox create"],
        ),
        ("rm nobody", 1, &["no sandbox is named nobody"]),
        (
            "create job --image localhost:1/nothing",
            1,
            &["cannot pull localhost:1/nothing", "check the name"],
        ),
        ("create job --image 'a b'", 1, &["not an image reference"]),
        ("create job --memory 512", 2, &["no unit", "512m"]),
        ("create job --idle 5", 2, &["no unit", "5s"]),
        ("create job --memory 1k", 1, &["at least 16m"]),
        ("create job --cpus 4096", 1, &["lower --cpus"]),
        (
            "create job --runtime ruby",
            2,
            &[
                "unknown runtime",
                "python, node, bun, deno, bash, node-python, media, browser",
            ],
        ),
        ("create a/b", 1, &["not a valid name", "letters"]),
        ("create a..b", 1, &["not a valid name"]),
        ("create -- -dash", 1, &["not a valid name"]),
        (
            "create job --mount missing:/data",
            1,
            &["missing", "make it first"],
        ),
        (
            "create job --mount ..:/data",
            1,
            &["overlaps the state folder"],
        ),
        ("run --install='--index-url=x' -e 1", 2, &["not a package"]),
        ("run missing.py", 125, &["cannot read missing.py"]),
    ];
    for (arguments, code, words) in cases {
        let ran = world.fails(&format!("napbox {arguments}"), code, words);
        assert_eq!(
            (
                ran.stderr
                    .lines()
                    .filter(|line| !line.contains("pulling"))
                    .count(),
                &*ran.stdout
            ),
            (1, ""),
            "{ran:?}"
        );
        assert!(world.json(&format!("napbox --json {arguments}"))["code"].is_string());
    }
    assert_eq!(
        (world.containers(), world.leftovers()),
        (vec![], String::new())
    );
}

#[test]
fn a_socket_that_may_not_be_used_is_named_as_such() {
    let world = World::new();
    let as_nobody = "install -d -o nobody mine; cp $(which napbox) .; chmod a+rx . ..; \
        NAPBOX_HOME=mine setpriv --reuid nobody --regid nogroup --clear-groups ./napbox";
    world.fails(
        &format!("{as_nobody} create job"),
        1,
        &["no permission", "usermod -aG docker"],
    );
    assert!(
        world
            .sh(&format!("{as_nobody} doctor"))
            .stdout
            .contains("sudo usermod -aG docker nobody")
    );
}

#[test]
fn the_longest_name_works_under_a_long_state_folder() {
    let mut world = World::new();
    world.home = world
        .path(&"h".repeat(200))
        .with_file_name("..")
        .join("h".repeat(200));
    let name = "n".repeat(64);
    let ran = world.sh(&format!(
        "napbox create {name} --runtime bash --allow ok.test; napbox -v exec {name} echo hi"
    ));
    assert!(
        ran.stdout.ends_with("hi") && !ran.stderr.contains("relay"),
        "{ran:?}"
    );
    world.fails(&format!("napbox create {name}n"), 1, &["up to 64"]);
}

#[test]
fn a_workloads_text_cannot_drive_the_terminal_through_a_table() {
    let world = World::with_job("--label $'k=\\e[2J'");
    let shown = world.ok(
        "napbox exec job -d $'sleep 900 #\\e[2J\\nx'; napbox ls; napbox ps job; napbox inspect job",
    );
    assert!(
        shown.contains(r"#\u{1b}[2J\nx") && !shown.contains('\x1b'),
        "{shown}"
    );
}

#[test]
fn a_folder_of_the_users_is_not_taken_for_a_state_folder() {
    let world = World::new();
    world.fails(
        "mkdir bin; touch bin/tool; NAPBOX_HOME=$PWD napbox sweep",
        1,
        &["no state folder", "a bin of its own"],
    );
    assert_eq!(world.ok("find . -type f"), "./bin/tool");
}
