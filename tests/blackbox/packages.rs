use crate::{
    mock::web_server,
    world::{World, eventually},
};

#[test]
fn each_runtime_gets_its_packages_and_no_network() {
    let world = World::new();
    let lodash = "import _ from 'lodash'; console.log(_.VERSION)";
    let cases = [
        (r#"-e "import numpy as np; print(np.array([1,2,3]))" --install numpy --env PYTHONPATH=src"#.to_owned(), "[1 2 3]"),
        (r#"-e "const _ = require('lodash'); console.log(_.chunk([1,2,3,4], 2))" --runtime node --install lodash"#.into(), "[ [ 1, 2 ], [ 3, 4 ] ]"),
        (format!("-e \"{lodash}\" --runtime node --install lodash@4.17.20"), "4.17.20"),
        (format!("-e \"{lodash}\" --runtime bun --install lodash@4.17.20"), "4.17.20"),
        (format!("-e \"{lodash}\" --runtime deno --install lodash@4.17.20"), "4.17.20"),
        (format!("-e \"{}\" --runtime deno --install lodash@4.17.20", lodash.replace("'lo", "'npm:lo")), "4.17.20"),
        ("-e 'hello; echo $http_proxy; ls /sys/class/net | grep eth || true' --runtime bash --install hello".into(), "Hello, world!"),
    ];
    for (arguments, expected) in cases {
        assert_eq!(
            world.ok(&format!("napbox run {arguments}")),
            expected,
            "{arguments}"
        );
    }
    world.fails(
        "napbox run --install six true",
        125,
        &["pip:six, npm:six or system:six"],
    );
}

#[test]
fn installs_are_shared_never_kept_half_done_and_reclaimable() {
    let world = World::new();
    let run = "napbox run --install six -e 'import six; print(1)'";
    let mut doomed = world.spawn(&format!("exec {run} 2>&1"));
    assert!(doomed.line().contains("installing six"));
    eventually("the installer runs", || !world.containers().is_empty());
    drop(doomed);
    let ran = world.sh(&format!("for n in 1 2 3 4; do {run} & done; wait"));
    assert_eq!(
        (
            &*ran.stdout,
            ran.stderr
                .lines()
                .filter(|line| line.ends_with("with pip"))
                .count()
        ),
        ("1\n1\n1\n1", 1),
        "{ran:?}"
    );
    world.fails(
        "napbox run --install six==0.0.0.1 -e 1",
        125,
        &["No matching distribution found for six==0.0.0.1"],
    );
    assert_eq!(world.ok("ls $NAPBOX_HOME/packages | wc -l"), "1");
    assert!(
        world
            .ok("napbox sweep --packages-older-than 0s")
            .contains("cached packages")
    );
    assert_eq!(world.ok(&format!("ls $NAPBOX_HOME/packages; {run}")), "1");
}

#[test]
fn language_packages_arrive_live_and_system_packages_by_a_rebuild() {
    let world = World::with_job("--runtime node-python");
    let id = world.ok("napbox exec job -d sleep 900");
    assert_eq!(
        [
            world.outcome("create job --install pip:six"),
            world.outcome("create job --install npm:is-odd")
        ],
        ["adjusted"; 2]
    );
    let imports = r#"napbox exec job 'python3 -c "import six" && node --input-type=module -e "import \"is-odd\""'"#;
    world.ok(&format!(
        "{imports}; napbox kill job {id}; napbox wait job {id} || true"
    ));
    assert_eq!(
        [
            world.outcome("create job --install system:hello"),
            world.outcome("create job")
        ],
        ["rebuilt", "reused"]
    );
    assert_eq!(
        world.ok(&format!("{imports}; napbox exec job hello")),
        "Hello, world!"
    );
}

#[test]
fn an_install_uses_the_hosts_index_and_proxy_and_shows_no_login() {
    let (index, asked) = web_server("127.0.0.3");
    let (proxy, relayed) = web_server("127.0.0.1");
    let mut world = World::new();
    world.write(
        "pip.conf",
        format!("[global]\r\nindex-url = http://ada:hush-4711@127.0.0.3:{index}/simple\r\n"),
    );
    world.set("PIP_CONFIG_FILE", world.path("pip.conf").display());
    let ran = world.fails(
        "napbox run --install six -e 1",
        125,
        &["No matching distribution"],
    );
    assert!(
        asked.lock().unwrap()[0].starts_with("GET /simple/six/")
            && !ran.stderr.contains("hush-4711"),
        "{ran:?}"
    );

    world.fails(
        &format!("HTTPS_PROXY=http://ada:pw@127.0.0.1:{proxy} napbox run --install six -e 1"),
        125,
        &[],
    );
    let head = relayed.lock().unwrap()[0].clone();
    assert!(
        head.starts_with("GET http://127.0.0.3")
            && head.contains("Proxy-Authorization: Basic YWRhOnB3"),
        "{head}"
    );
}

#[test]
fn setup_bakes_packages_into_later_runs() {
    let world = World::new();
    world.ok("napbox setup --yes --python 'six>=1,<2,idna' --node is-odd,is-number --bash hello");
    assert_eq!(
        world.ok("napbox setup --yes --python idna"),
        "Nothing to do: this host is ready."
    );
    let ran = world.sh(r#"napbox run -e 'import six, idna'; napbox run --runtime node -e 'import "is-odd"; require("is-number")'; napbox run --runtime bash hello"#);
    assert_eq!(
        (ran.code, &*ran.stdout, &*ran.stderr),
        (0, "Hello, world!", "")
    );
    for name in ["'a;touch b'", "=--help", "$'a\\nRUN b'"] {
        world.fails(
            &format!(
                "napbox setup --yes --python{}{name}",
                if name.starts_with('=') { "" } else { " " }
            ),
            1,
            &["is not a package"],
        );
    }
}

#[test]
fn what_the_user_installs_later_wins_and_a_venv_sees_nothing_of_ours() {
    let image = format!("{}/tools:1", std::env::var("NAPBOX_TEST_REGISTRY").unwrap());
    let world = World::new();
    // An image of another's, with a Python that knows nothing of napbox.
    world.ok(&format!(
        "id=$(docker run -d --network none napbox/python:{} sh -c 'rm /usr/local/lib/python3*/dist-packages/napbox.pth')
        docker wait $id; docker commit $id {image}-python; docker rm $id",
        env!("CARGO_PKG_VERSION")
    ));
    for source in [
        "--runtime python".to_owned(),
        format!("--image {image}-python"),
    ] {
        world.ok(&format!(
            "napbox create job --replace {source} --install pip:six==1.16.0 --network open"
        ));
        let version = |python: &str| {
            world.sh(&format!(
                "napbox exec job {python} -c 'import six; print(six.__version__)'"
            ))
        };
        assert_eq!(version("python3").stdout, "1.16.0");
        world.ok("napbox exec job python3 -m venv venv");
        assert!(
            version("venv/bin/python")
                .stderr
                .contains("No module named 'six'")
        );
        world.ok("napbox exec job 'venv/bin/pip install six==1.15.0 && pip install six==1.17.0'");
        assert_eq!(
            [version("venv/bin/python").stdout, version("python3").stdout],
            ["1.15.0", "1.17.0"]
        );
    }
}

#[test]
fn a_later_npm_install_wins_too_and_a_login_shell_finds_the_tools() {
    let world = World::with_job(
        "--runtime node-python --install npm:semver@7.5.0 --install pip:tabulate --network open",
    );
    let versions = || {
        world.ok(r#"napbox exec job 'node -p "require(\"semver/package.json\").version"
            node --input-type=module -e "import it from \"semver/package.json\" with { type: \"json\" }; console.log(it.version)"'"#)
    };
    assert_eq!(versions(), "7.5.0\n7.5.0");
    world.ok("napbox exec job bash -lc 'tabulate --help && semver 1.0.0'; napbox exec job npm install -g semver@7.6.0");
    assert_eq!(versions(), "7.6.0\n7.6.0");
    world.ok("napbox exec job npm install semver@7.6.3");
    assert_eq!(versions(), "7.6.3\n7.6.3");
}
