use rustix::process::Signal;

use crate::world::{World, eventually};

fn saved() -> World {
    let world = World::with_job("--runtime python --install six");
    world.ok("napbox exec job --secret KEY=hush-4711 'mkdir d; echo w >d/f; chmod 4750 d/f; ln -s /etc/passwd link; truncate -s 5M holes
        echo r >/var/tmp/f; echo h >~/f; chmod 555 d'; napbox checkpoint create job saved");
    world
}

const LOOK: &str = "'cat d/f /var/tmp/f ~/f; stat -c %a d d/f; stat -c %s holes; readlink link; python3 -c \"import six\"; touch d/f'";
/// Ends b.tar as an export would, since whoever edits an archive can also give it a digest.
const SEAL: &str = r#"printf %064d 0 >end; tar rf b.tar end; at=$(($(tar tRf b.tar 2>/dev/null | sed -n 's/^block \(.*\): end$/\1/p') * 512 + 512))
    head -c $at b.tar | sha256sum | head -c 64 | dd of=b.tar bs=1 seek=$at conv=notrunc status=none"#;
const SEEN: &str = "w\nr\nh\n555\n750\n5242880\n/etc/passwd";

#[test]
fn copies_are_whole_and_independent_and_outlive_their_checkpoint() {
    let world = saved();
    let manifest = world.json("cat $NAPBOX_HOME/tags/saved/manifest.json");
    let image = manifest["image"]["id"].as_str().unwrap();
    assert_eq!(
        world.ok(&format!(
            "docker inspect -f '{{{{range .Config.Labels}}}}{{{{.}}}}{{{{end}}}}' {image}"
        )),
        ""
    );
    assert!(
        !world
            .ok(&format!(
                "docker inspect {image}; grep -r hush $NAPBOX_HOME || true"
            ))
            .contains("hush")
    );

    world.ok("napbox fork job forked; napbox stop job; napbox fork job cold; napbox exec job 'echo changed | tee d/f ~/f /var/tmp/f'");
    world.ok("napbox sweep --workspaces-older-than 0s --packages-older-than 0s; napbox create restored --from saved; napbox checkpoint rm saved");
    for name in ["forked", "cold", "restored"] {
        assert_eq!(
            world.ok(&format!(
                "napbox stop {name} >/dev/null; napbox exec {name} {LOOK}"
            )),
            SEEN,
            "{name}"
        );
    }
    assert_eq!(world.outcome("create restored --runtime python"), "reused");
    world.fails("napbox fork job forked", 1, &["exists already"]);
    world.ok("napbox rm --all --yes; napbox sweep");
    assert_eq!(
        (
            world.leftovers(),
            world.sh(&format!("docker inspect {image}")).code
        ),
        (String::new(), 1)
    );
}

#[test]
fn an_archive_restores_elsewhere_and_brings_no_more_access() {
    let here = saved();
    let there = World::new();
    here.ok("mkdir data; napbox checkpoint export saved a.tar; napbox rm job; napbox checkpoint rm saved");
    let widen = r#"s|"network": "none"|"network": "open"|; s|"mounts": \[\]|"mounts": ["/etc:/host:rw"]|; s|"user": "sandbox"|"user": "root"|; s|"lifetime": "1h"|"lifetime": "off"|"#;
    there.ok(&format!("tar xpf {}; sed -i '{widen}' manifest.json; grep -q /etc:/host manifest.json; tar cf b.tar manifest.json rootfs.tar files; {SEAL}", here.path("a.tar").display()));
    let spec = there.json("napbox checkpoint import b.tar --json")["spec"].clone();
    assert_eq!(
        serde_json::json!([
            spec["network"],
            spec["mounts"],
            spec["user"],
            spec["lifetime"]
        ]),
        serde_json::json!(["none", [], "sandbox", "1h"])
    );
    assert_eq!(
        there.ok(&format!(
            "napbox create copy --from saved >/dev/null; napbox exec copy {LOOK}"
        )),
        SEEN
    );
    there.fails(
        "napbox checkpoint import b.tar",
        1,
        &["tagged saved already"],
    );
    assert_eq!(
        there.json("NAPBOX_ISOLATION=gvisor napbox checkpoint import b.tar --tag strict --json")["spec"]
            ["isolation"],
        "gvisor"
    );
}

#[test]
fn a_damaged_or_hostile_archive_is_refused_whole() {
    let world = World::with_job("");
    world.ok("napbox checkpoint create job saved; napbox checkpoint export saved a.tar; tar xf a.tar; mkdir outside; echo x >x");
    let before = world.leftovers();
    let with =
        |extra: &str| format!("tar cf b.tar manifest.json rootfs.tar files; {extra}; {SEAL}");
    let cases = [
        ("head -c 1000000 a.tar >b.tar".to_owned(), "not a whole"),
        ("tar cf b.tar manifest.json rootfs.tar files".into(), "cut short"),
        ("echo hello >b.tar".into(), "not a whole"),
("gzip -1 <a.tar >b.tar".into(), "compressed"),
("cp a.tar b.tar; sed -i s/trixie/trixee/ b.tar; if cmp -s a.tar b.tar; then exit 1; fi".into(), "digest does not match"),
        (with("tar rPf b.tar --transform 's|x|files/workspace/../../../../../work/outside/x|' x"), "lies outside"),
        (with("ln -s $PWD/outside l; tar rf b.tar --transform 's|^l$|files/home/l|;s|^x$|files/home/l/x|' l x"), "not a whole"),
        (with("tar rf b.tar --transform 's|.*|files/home/null|' /dev/null 2>/dev/null"), "no file, folder or link"),
        (with("truncate -s 30G big; tar rSf b.tar --transform 's|big|files/home/big|' big"), "raise max_import"),
        (with("mkdir z; echo x | gzip >z/rootfs.tar; tar rf b.tar -C z rootfs.tar"), "compressed"),
        ("sed -i 's/\"format\": 1/\"format\": 2/' manifest.json; tar cf b.tar manifest.json rootfs.tar end".into(), "format 2"),
    ];
    for (make, words) in cases {
        world.fails(
            &format!("{make}; napbox checkpoint import b.tar --tag saved"),
            1,
            &[words],
        );
        assert_eq!(
            (world.leftovers(), world.ok("ls outside")),
            (before.clone(), String::new()),
            "{make}"
        );
    }
}

#[test]
fn a_controller_that_dies_mid_checkpoint_thaws_the_workload_and_keeps_the_old_tag() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo old >f'; napbox checkpoint create job saved; napbox exec job 'echo new >f'; napbox exec job -d sleep 900");
    // This engine never gets round to the commit.
    crate::mock::meddling_engine(&world.path("engine"), |line| {
        while line.contains("/commit") {
            std::thread::park();
        }
        crate::mock::Meddle::Pass
    });
    let container = world.container("job");
    let state = || {
        world.ok(&format!(
            "docker top {container} -o pid,stat,comm | awk '/sleep/ {{ print substr($2, 1, 1) }}'"
        ))
    };
    let taker = world.spawn("exec napbox checkpoint create job saved --engine $PWD/engine");
    eventually("it is held still", || state() == "T");
    assert_eq!(
        world.ok(&format!(
            "docker inspect -f '{{{{.State.Paused}}}}' {container}"
        )),
        "false"
    );
    taker.signal(Signal::KILL);
    eventually("it runs again", || state() == "S");
    assert_eq!(world.ok("napbox sweep >&2; ls $NAPBOX_HOME/checkpoints | wc -l; napbox create copy --from saved >&2; napbox exec copy cat f"), "1\nold");
}

#[test]
fn a_root_filesystem_that_the_engine_cannot_see_fails_loudly() {
    let world = World::with_job("--isolation gvisor");
    let hidden = || crate::mock::Meddle::Answer(crate::mock::response(404, ""));
    crate::mock::meddling_engine(&world.path("engine"), move |line| {
        if line.contains("/archive") {
            hidden()
        } else {
            crate::mock::Meddle::Pass
        }
    });
    world.fails(
        "napbox checkpoint create job saved --engine $PWD/engine",
        1,
        &["hides the root filesystem", "--overlay2=none"],
    );
    assert_eq!(
        world.json("napbox checkpoint ls --json"),
        serde_json::json!([])
    );
}

#[test]
fn a_chain_of_checkpoints_never_runs_out_of_layers() {
    let world = World::with_job("");
    world.ok("napbox exec job 'echo root >/run/lock/kept; echo 0 >count'");
    let round = "napbox exec job 'echo $(($(cat count) + 1)) >count; date +%N >/run/lock/changed'
        napbox checkpoint create job step; napbox create job --from step --replace";
    world.ok(&format!("for n in $(seq 64); do {round}; done"));
    let layers = format!(
        "docker inspect -f '{{{{len .RootFS.Layers}}}}' $(docker inspect -f '{{{{.Image}}}}' {})",
        world.container("job")
    );
    assert!(world.ok(&layers).parse::<u32>().unwrap() < 10);
    assert_eq!(
        world.ok("napbox exec job 'cat count /run/lock/kept; test -L /sandbox'"),
        "64\nroot"
    );
}

#[test]
fn a_restore_waits_for_no_other_reader_and_replaces_a_busy_sandbox_by_force() {
    let world = World::with_job("");
    world.ok("napbox checkpoint create job saved; napbox exec job -d sleep 900");
    let mut stalled =
        world.spawn("napbox checkpoint export saved - | { head -c 13; echo; sleep 900; }");
    assert_eq!(stalled.line(), "manifest.json");
    world.fails(
        "timeout 50 napbox create job --from saved --replace",
        1,
        &["busy"],
    );
    world.ok(
        "timeout 50 napbox create job --from saved --replace --force; timeout 50 napbox checkpoint rm saved",
    );
    assert_eq!(world.processes(), "");
}

#[test]
fn an_archive_for_another_processor_is_refused() {
    let world = World::with_job("");
    world.ok(r#"napbox checkpoint create job saved
        sed -i 's/"architecture": ".*"/"architecture": "riscv64"/' $NAPBOX_HOME/tags/saved/manifest.json
        napbox checkpoint export saved a.tar"#);
    world.fails(
        "napbox checkpoint import a.tar --tag other",
        1,
        &["riscv64"],
    );
}
