//! What an ops team uses: listings, events, settings and quotas.

use crate::world::{World, eventually, pause};

#[test]
fn ls_shows_what_runs_and_labels_select() {
    let world = World::with_job("--label team=a");
    world.ok("napbox create other --runtime bash --label team=b; napbox exec job -d 'head -c 3M /dev/zero >f; sleep 900'");
    eventually("the disk is measured", || {
        world.ok("napbox ls").contains("3MiB")
    });
    let listed = world.ok("napbox ls --label team=a");
    assert!(
        listed.contains("running  bash")
            && listed.contains("sleep 900")
            && listed.contains("59m")
            && !listed.contains("other"),
        "{listed}"
    );
    assert_eq!(
        world.ok(
            "napbox stop --label team=b; napbox rm --label team=a --yes; napbox ls | tail -n +2 | cut -c1-14"
        ),
        "other\njob\nother  stopped"
    );
}

#[test]
fn events_tell_of_every_change_and_of_self_stops() {
    let world = World::new();
    let mut events = world.spawn("exec napbox events");
    eventually("it listens", || world.home.join("events.jsonl").exists());
    pause(500);
    let mut expect = |script: &str, lines: &[&str]| {
        world.ok(script);
        let mut seen: Vec<_> = lines
            .iter()
            .map(|_| events.line().split_once(' ').unwrap().1.to_owned())
            .collect();
        seen.sort();
        assert_eq!(seen, lines);
    };
    expect("napbox create job --runtime bash", &["created job"]);
    expect("napbox create job --runtime bash", &["reused job"]);
    expect(
        "napbox update job --read-only",
        &[
            "rebuilt job: read-only changes from off to on",
            "stopped job: requested",
        ],
    );
    expect(
        "napbox update job --idle 1s",
        &[
            "adjusted job: idle changes from 5m to 1s",
            "stopped job: idle",
        ],
    );
    let log = world.ok(&format!("docker logs {} 2>&1", world.container("job")));
    assert_eq!(
        log,
        "napbox-watchdog: started\nnapbox-watchdog: stopping: idle"
    );
    expect("napbox rm job", &["removed job"]);
}

#[test]
fn quotas_keep_a_host_from_filling_up() {
    let mut world = World::new();
    world.set("NAPBOX_MAX_SANDBOXES", 2);
    let outcomes = world.sh(
        "for name in a b c d; do napbox create $name --runtime bash --lifetime 5s & done; wait",
    );
    assert_eq!(
        (
            outcomes.stdout.lines().count(),
            outcomes.stderr.matches("max_sandboxes").count()
        ),
        (2, 2)
    );
    world.fails(
        "NAPBOX_MIN_FREE_DISK=1000t napbox run -e 1",
        125,
        &["min_free_disk"],
    );
    eventually("retention removes them", || {
        world.ok("NAPBOX_WORKSPACE_RETENTION=1s napbox sweep >&2; napbox ls --json") == "[]"
    });
}

#[test]
fn settings_come_from_flags_then_variables_then_the_file() {
    let mut world = World::new();
    world.set("NAPBOX_CONFIG", "my.toml");
    world.write(
        "my.toml",
        "\u{feff}# mine\r\n\r\nIdle = \"2M\"\r\nlifetime = '3h'\r\nengine = 'a'\r\nmax-spares = 3\r\n",
    );
    let shown = world.ok("NAPBOX_LIFETIME=4h NAPBOX_ENGINE=b napbox config --engine c | tr -s ' '");
    for line in [
        "idle 2m my.toml",
        "lifetime 4h NAPBOX_LIFETIME",
        "engine c flag",
        "max_spares 3 my.toml",
        "no_limits false default",
    ] {
        assert!(shown.contains(line), "{shown}");
    }
    for (text, words) in [
        ("lifetim = '1h'", "did you mean lifetime?"),
        ("idle = 5", "5s"),
        ("\nidle = 5m", "line 2"),
        ("idle = '1m'\nIDLE = '2m'", "twice"),
    ] {
        world.write("my.toml", text);
        world.fails("napbox config", 1, &["my.toml", words]);
    }
}

#[test]
fn help_completions_and_colour_behave() {
    let world = World::with_job("");
    let help = world.ok("napbox create --help | tr -s ' \n' ' '");
    assert!(
        help.contains("Examples:") && help.contains("An open shell"),
        "{help}"
    );
    assert!(
        world
            .ok("source <(napbox completions bash); complete -p napbox")
            .contains("_napbox")
    );
    assert!(world.ok("napbox manual").contains(".TH napbox"));
    let is_coloured = |env: &str| {
        world
            .ok(&format!(
                "TERM=xterm {env} script -qec 'napbox ls' /dev/null"
            ))
            .contains('\x1b')
    };
    assert_eq!(
        (is_coloured("NO_COLOR="), is_coloured("NO_COLOR=1")),
        (true, false)
    );
}
