//! `napbox run`: code in each language, and sessions.

use crate::world::World;

#[test]
fn inline_code_runs_as_typed() {
    let world = World::new();
    let cases = [
        (r#"napbox run -e "print('hi')""#, "hi"),
        (r#"napbox run -e "console.log('hi')" --runtime node"#, "hi"),
        (
            r#"echo '{"name":"x"}' | napbox run -e "import sys, json; print(json.load(sys.stdin)['name'])""#,
            "x",
        ),
        (
            "napbox run -e '\n    if True:\n        print(1)\n    '",
            "1",
        ),
        (
            "echo 'import sys; print(sys.argv[1:])' | napbox run - a -b",
            "['a', '-b']",
        ),
        (
            r#"napbox run --runtime node -e "import os from 'os'; console.log(require('path').sep, os.EOL.length)""#,
            "/ 1",
        ),
        (
            r#"napbox run --runtime node -e "console.log(process.argv.at(-1))" -- --flag"#,
            "--flag",
        ),
        (
            "napbox run --runtime bun -e 'const n: number = 2; console.log(n)'",
            "2",
        ),
        (
            "napbox run --runtime deno -e 'const n: number = 3; console.log(`${n}`, ...Deno.args)' a",
            "3 a",
        ),
        (
            "napbox run --runtime bash -e 'echo $1; [[ -n $BASH ]]' a",
            "a",
        ),
        (
            "napbox run --runtime node-python --language node -e '-1; console.log(4)'",
            "4",
        ),
        ("napbox run 'node --version' | cut -c1", "v"),
        (
            "{ yes 'x = 1 # padding padding padding' || true; } | head -n 150000 | { cat; echo 'print(x)'; } | napbox run -",
            "1",
        ),
    ];
    for (script, expected) in cases {
        assert_eq!(world.ok(script), expected, "{script}");
    }
}

#[test]
fn scripts_run_by_extension_however_they_were_saved_and_errors_name_them() {
    let world = World::new();
    let javascript = "console.log('ok')\n\nthrow new Error('x')\n";
    let scripts = [
        (
            "Job.PY",
            "print('ok')\n\nraise Exception()\n",
            "Job.py\", line 3",
        ),
        ("a.js", javascript, "a.js:3"),
        (
            "a.MJS",
            "import os from 'os'; require('os'); console.log('ok')\n\nthrow new Error('x')\n",
            "a.mjs:3",
        ),
        ("a.cjs", javascript, "a.cjs:3"),
        ("a.ts", javascript, "a.ts:3"),
        ("a.mts", javascript, "a.mts:3"),
        (
            "-a b.sh",
            "echo ok\nif true; then\nno-such-program\nfi\n",
            "-a b.sh: line 3",
        ),
    ];
    for (name, source, place) in scripts {
        world.write(name, format!("\u{feff}{}", source.replace('\n', "\r\n")));
        let ran = world.sh(&format!(
            "NO_COLOR=1 napbox run --env NO_COLOR=1 './{name}'"
        ));
        assert!(
            ran.code != 0 && ran.stdout == "ok" && ran.stderr.contains(place),
            "{name}: {ran:?}"
        );
    }
    world.write("wide.py", b"\xff\xfe1\0");
    world.fails("napbox run wide.py", 125, &["UTF-16"]);
}

#[test]
fn python_is_unbuffered_and_a_warm_sandbox_is_reused_unless_fresh() {
    let world = World::new();
    let mut slow = world.spawn("exec napbox run -e 'import time; print(1); time.sleep(900)'");
    assert_eq!(slow.line(), "1");
    drop(slow);
    let spare = world.containers();
    world.ok("for n in 1 2 3; do napbox run --env N=$n -e 'import socket; open(\"f\", \"x\")'; done; napbox run --fresh -e 1");
    assert_eq!(world.containers(), spare);
    world.ok("napbox run --memory 100m -e 1");
    assert_eq!(world.containers().len(), 2);
}

#[test]
fn the_pool_is_bounded_and_gives_way_to_new_kinds_of_run() {
    let mut world = World::new();
    world.set("NAPBOX_MAX_SPARES", 2);
    world.ok(
        "for size in 100 110 120 130; do napbox run --runtime bash --memory ${size}m true; done",
    );
    assert_eq!(world.containers().len(), 2);
    world.ok("napbox rm --all --yes");
    assert_eq!(
        (world.containers(), world.leftovers()),
        (vec![], String::new())
    );
}

#[test]
fn full_scratch_folders_leave_memory_to_run_in() {
    let world = World::new();
    let fill = "for f in /workspace ~ /tmp /dev/shm; do cat /dev/zero >$f/fill; done 2>/dev/null; touch /usr/x 2>&1; python3 -c \"print(len(bytes(1) * (60 << 20)))\"";
    let output = world.ok(&format!(
        "napbox run --runtime python 'cp /bin/true /tmp/t; /tmp/t || exit; {fill}'"
    ));
    assert!(
        output.contains("Read-only") && output.ends_with("62914560"),
        "{output}"
    );
}

#[test]
fn a_sandbox_that_cannot_be_shown_clean_is_destroyed() {
    let world = World::new();
    let image = format!("napbox-test/volume:{}", std::process::id());
    let base = concat!("napbox/bash:", env!("CARGO_PKG_VERSION"));
    world.ok(&format!(
        "id=$(docker create {base}); docker commit -c 'VOLUME /var/tmp' $id {image}; docker rm $id"
    ));
    assert_eq!(
        world.ok(&format!(
            "for n in 1 2; do napbox run --image {image} 'ls /var/tmp; touch /var/tmp/left'; done"
        )),
        ""
    );
    crate::world::eventually("they are gone", || world.containers().is_empty());
    world.ok(&format!("docker rmi {image}; install -d -o 4321 mine; napbox run --runtime bash --workspace mine touch kept; ls mine/kept"));
}

#[test]
fn what_does_not_fit_a_run_is_refused() {
    let world = World::new();
    world.fails(
        "head -c 140M /dev/zero >big; napbox run --in big -e 1",
        125,
        &["big", "--memory"],
    );
    world.fails(
        "head -c 33M /dev/zero | napbox run - ; true",
        125,
        &["32MiB"],
    );
    assert_eq!(
        world.ok("napbox run --memory 1g --in big 'stat -c %s big'"),
        "146800640"
    );
}

#[test]
fn variables_that_code_sets_carry_over_in_every_language_but_no_secret() {
    let world = World::new();
    let javascript = (
        "process.env.SET = 'a\\nb'; process.env.COPY = process.env.KEY; delete process.env.OLD",
        "console.log(JSON.stringify([process.env.SET, process.env.COPY, process.env.OLD]))",
    );
    let cases = [
        (
            "python",
            (
                "import os; os.environ.update(SET='a\\nb', COPY=os.environ['KEY']); del os.environ['OLD']",
                "import os, json; print(json.dumps([*map(os.getenv, ['SET', 'COPY', 'OLD'])], separators=',:'))",
            ),
        ),
        ("node", javascript),
        ("bun", javascript),
        ("deno", javascript),
        (
            "bash",
            (
                "export SET=$'a\\nb' COPY=$KEY; unset OLD; cd /tmp",
                r#"printf '["%s",%s,%s]' "${SET/$'\n'/\\n}" ${COPY-null} ${OLD-null}"#,
            ),
        ),
    ];
    for (runtime, (set, show)) in cases {
        let run = |options: &str, code: &str| {
            world.write("code", code);
            world.ok(&format!(
                "napbox run --persistent --runtime {runtime} {options} -e \"$(cat code)\""
            ))
        };
        run("--env OLD=1 --secret KEY=hush-4711", set);
        assert_eq!(run("", show), r#"["a\nb",null,null]"#, "{runtime}");
    }
    assert_eq!(world.sh("grep -rl hush-4711 $NAPBOX_HOME").stdout, "");
    world.sh("napbox run --persistent --runtime bash --timeout 1s -e 'export SET=late; sleep 9'");
    world.ok(&format!(
        "docker rm -f {}; napbox sweep",
        world.container("session-bash")
    ));
    assert_eq!(
        world.ok("napbox run --persistent --runtime bash -e 'echo $SET'"),
        "a b"
    );
}

#[test]
fn a_session_is_locked_to_its_runtime_and_a_script_overwrites_nothing() {
    let world = World::with_job("--runtime python --memory 1g");
    world.fails(
        "napbox run --name job --runtime node -e 1",
        125,
        &["runtime python", "cannot run node"],
    );
    world.write("main.py", "import helper; print(helper.x)");
    world.ok("napbox exec job 'echo x = 5 >helper.py; echo mine >main.py'");
    assert_eq!(world.ok("napbox run --name job main.py; napbox run --name job --runtime bash -e 'cat main.py; ls -A | grep -v pycache'"), "5\nmine\nhelper.py\nmain.py");
    assert_eq!(world.info("job")["spec"]["memory"], "1GiB");
}

#[test]
fn a_script_replaces_no_input_is_no_output_and_finds_the_files_beside_it() {
    let world = World::new();
    world.ok(r"mkdir p p/tools; cd p; echo 'top = 1' >main.py; echo 'x = 5' >tools/helper.py
        printf 'import helper\r\nprint(helper.x)\r\n' >tools/main.py; chmod 755 tools/main.py; echo 'print(6)' >../main.py; cp -a . ../before");
    let run = "napbox run --env PYTHONDONTWRITEBYTECODE=1 --in . --out .";
    assert_eq!(
        world.ok(&format!(
            "cd p; {run} tools/main.py; {run} ../main.py; diff -r . ../before; stat -c %a tools/main.py"
        )),
        "5\n6\n755"
    );
    assert_eq!(world.ok("cp main.py bare; napbox run --language python bare; napbox run --env PATH=/nowhere --in <(echo 7):f 'read n <f; echo $n'"), "6\n7");
}

#[test]
fn a_destination_that_is_a_device_or_a_symlink_is_written_through() {
    let world = World::with_job("");
    world.ok("mknod null c 1 3; ln -s real link; mkdir tree; mknod tree/f c 1 3; napbox exec job 'echo 1 >f; ln -s f l; mkdir tree; cp f tree'");
    world.ok("napbox cp job:f null; napbox cp job:f link; napbox run --runtime bash --out f:null --out g:link 'echo 2 | tee f g'");
    world.fails("napbox cp job:tree .", 1, &["a device, FIFO or socket"]);
    assert_eq!(world.ok("test -c null -a -c tree/f -a -L link; napbox cp real job:l; napbox cp job:f -; echo 3 | napbox cp - job:f; napbox exec job cat l"), "2\n3");
    world.fails("napbox exec job echo hi >/dev/full", 125, &["No space"]);
}
