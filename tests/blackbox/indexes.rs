//! Private indexes: finding them in the host's settings, and logging in to them from outside the
//! sandbox.

use crate::{
    mock::web_server,
    world::{Background, World},
};

const IMPORT: &str = "-e 'import private; print(private.VERSION, b\"PATH=\" in private.SEEN, b\"ush-4711\" in private.SEEN)'";
const REQUIRE: &str = r#"--runtime node -e 'const seen = fs.readFileSync("/node_modules/private/seen", "latin1")
    console.log(require("private").version, seen.includes("PATH="), seen.includes("ush-4711"))'"#;

/// Returns the index's host and port too. Its authority is `ca.pem`.
fn with_index(scheme: &str) -> (World, Background, String) {
    let world = World::new();
    world.write("index.py", include_str!("fixtures/index.py"));
    world.write("version", "1.0.0");
    world.ok(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1'
        $new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign 2>&1
        $new -subj /CN=index -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2>&1",
    );
    let mut index = world.spawn(&format!("exec python3 index.py {scheme} 2>/dev/null"));
    let host = format!("127.0.0.1:{}", index.line());
    (world, index, host)
}

#[test]
fn pip_logs_in_through_the_proxy_and_no_build_script_sees_or_abuses_that() {
    let (mut world, _index, host) = with_index("https");
    world.ok(&format!("mkdir -p xdg/pip; printf '[install]\\r\\nindex-url: https://ada:hush-4711@{host}/simple\\r\\n' >xdg/pip/pip.conf"));
    world.set("XDG_CONFIG_DIRS", world.path("xdg").display());
    let run = format!("napbox run --install private {IMPORT}");
    // The proxy verifies the real host before it sends the login.
    world.fails(&run, 125, &["No matching distribution"]);
    assert!(!world.path("index.log").exists());

    assert_eq!(
        world.ok(&format!("PIP_CERT=$PWD/ca.pem {run}")),
        "1.0.0 True False"
    );
    assert_eq!(
        world.ok("grep PUT index.log | sort -u"),
        "PUT /publish stranger"
    );
    assert_eq!(
        world
            .sh("grep -rl -e hush-4711 -e YWRhOmh1c2gtNDcxMQ $NAPBOX_HOME")
            .stdout,
        ""
    );
    assert_eq!(
        world.ok(&format!(
            "PIP_TRUSTED_HOST={host} napbox run --install private==1.0.0 {IMPORT}"
        )),
        "1.0.0 True False"
    );
}

#[test]
fn pips_login_may_be_in_netrc() {
    let (world, _index, host) = with_index("http");
    world.write("netrc", "machine 127.0.0.1 login ada password hush-4711\n");
    let run = format!(
        "NETRC=$PWD/netrc PIP_INDEX_URL=http://{host}/simple napbox run --install private {IMPORT}"
    );
    assert_eq!(world.ok(&run), "1.0.0 True False");
}

#[test]
fn npm_logs_in_through_the_proxy_by_a_file_or_a_variable() {
    let (world, _index, host) = with_index("https");
    world.write(
        "npmrc",
        format!(
            "registry=https://{host}/npm/\r\ncafile={}\r\n",
            world.path("ca.pem").display()
        ),
    );
    world.write("login", format!("//{host}/npm/:_authToken=${{TOKEN}}\n"));
    let run = |package: &str| {
        format!(
            "env -u npm_config_cafile -u NPM_CONFIG_CAFILE npm_config_userconfig=$PWD/npmrc napbox run --install {package} {REQUIRE}"
        )
    };
    world.fails(&run("private"), 125, &["401"]);
    let by_variable = format!(
        "env 'npm_config_//{host}/npm/:_authToken=Hush-4711' {}",
        run("private@1")
    );
    assert_eq!(world.ok(&by_variable), "1.0.0 true false");
    assert_eq!(
        world.ok(&format!(
            "cat login >>npmrc; TOKEN=Hush-4711 {}",
            run("private")
        )),
        "1.0.0 true false"
    );
}

#[test]
fn a_name_with_no_version_moves_on_after_a_day_and_any_with_the_index() {
    let (mut world, index, host) = with_index("http");
    world.set(
        "PIP_INDEX_URL",
        format!("http://ada:hush-4711@{host}/simple"),
    );
    let version = |package: &str| {
        world.sh(&format!(
            "napbox run --fresh --install {package} -e 'import private; print(private.VERSION)'"
        ))
    };
    let a_day_passes = || world.ok("touch -d '25 hours ago' $NAPBOX_HOME/packages/*/source");
    assert_eq!(version("private").stdout, "1.0.0");
    world.write("version", "2.0.0");
    assert_eq!(version("private").stdout, "1.0.0");
    a_day_passes();
    assert_eq!(version("private").stdout, "2.0.0");

    let (port, _) = web_server("127.0.0.1");
    world.fails(
        &format!("PIP_INDEX_URL=http://127.0.0.1:{port} napbox run --install private -e 1"),
        125,
        &["No matching"],
    );
    drop(index);
    a_day_passes();
    let offline = version("private");
    assert!(
        offline.stdout == "2.0.0" && offline.stderr.contains("using an earlier install"),
        "{offline:?}"
    );
}

#[test]
fn an_image_cannot_name_a_private_address_as_its_mirror() {
    let (port, seen) = web_server("127.0.0.3");
    let world = World::new();
    let image = format!("napbox-test-mirror:{port}");
    world.ok(&format!(
        "id=$(docker create -e PIP_INDEX_URL=http://127.0.0.3:{port} napbox/python:{}); docker commit $id {image}; docker rm $id",
        env!("CARGO_PKG_VERSION")
    ));
    let ran = world.sh(&format!(
        "napbox create job --image {image} --install pip:six; docker rmi {image}"
    ));
    world.sh(&format!("docker rmi {image}"));
    assert!(
        ran.code == 1 && ran.stderr.contains("No matching distribution"),
        "{ran:?}"
    );
    assert_eq!(*seen.lock().unwrap(), [""; 0]);
}

#[test]
fn a_host_with_no_pip_uses_the_usual_index_and_passes_over_no_setting() {
    let world = World::new();
    let run = "env PATH=/nowhere $(which napbox) run --install six -e 'import six'";
    world.ok(run);
    world.write(
        "pip.conf",
        "[global]\nindex-url = http://127.0.0.3:1/simple\n",
    );
    world.fails(
        &format!("PIP_CONFIG_FILE=$PWD/pip.conf {run}"),
        125,
        &["pip.conf names an index", "PIP_INDEX_URL"],
    );
}
