use crate::{
    mock::web_server,
    world::{World, eventually},
};

const LITTER: &str = r#"
import ctypes, os, socket, subprocess, time
libc = ctypes.CDLL(None)
home = os.environ["HOME"]
for folder in ["/workspace", home, "/tmp", "/dev/shm"]:
    os.makedirs(folder + "/locked/deep")
    os.chmod(folder + "/locked", 0)
libc.mq_open(b"/queue", os.O_CREAT | os.O_RDWR, 0o600, None)
assert min(libc.shmget(1, 4096, 0o1600), libc.msgget(2, 0o1600), libc.semget(3, 1, 0o1600)) >= 0
try:
    os.setxattr("/workspace", "user.note", b"x")
except OSError:
    pass  # Before Linux 6.6, tmpfs has none.
server = socket.create_server(("127.0.0.1", 7000))
client = socket.create_connection(("127.0.0.1", 7000))
server.accept()[0].close()
subprocess.Popen(["setsid", "sleep", "900"])
os.utime("/workspace", (1, 1))
os.chmod(home, 0o700)
os.chmod("/workspace", 0)
"#;

const LOOK: &str = r#"
import glob, os, socket
home = os.environ["HOME"]
for folder in ["/workspace", home, "/tmp", "/dev/shm", *glob.glob("/dev/mqueue")]:
    print(oct(os.stat(folder).st_mode), os.listdir(folder), os.stat(folder).st_mtime > 9)
print(os.listxattr("/workspace"), "LEFT" in os.environ)
print([len(open(table).readlines()) for table in glob.glob("/proc/sysvipc/*")])
print([comm for comm in map(lambda path: open(path).read(), glob.glob("/proc/[0-9]*/comm")) if "sleep" in comm])
socket.socket().bind(("127.0.0.1", 7000))
"#;

#[test]
fn nothing_passes_from_one_run_to_the_next() {
    let mut world = World::new();
    world.set("LITTER", LITTER);
    world.set("LOOK", LOOK);
    let pristine = world.ok(r#"napbox run -e "$LOOK""#);
    let spare = world.containers();
    world.ok(r#"napbox run --env LEFT=1 -e "$LITTER""#);
    assert_eq!(world.ok(r#"napbox run -e "$LOOK""#), pristine);
    // Under gVisor each run has a container of its own. Elsewhere one has to have served all three.
    let is_gvisor = std::env::var("NAPBOX_ISOLATION").is_ok_and(|level| level == "gvisor");
    assert_eq!(
        (spare.len(), world.containers()),
        (usize::from(!is_gvisor), spare.clone())
    );
    assert!(
        pristine.contains("[] True") && pristine.ends_with("[]"),
        "{pristine}"
    );
    assert_eq!(world.json("napbox ls --json"), serde_json::json!([]));
}

#[test]
fn a_run_dies_with_its_caller_and_an_unused_spare_leaves_nothing() {
    let world = World::new();
    let mut caller = world.spawn("exec napbox run --runtime bash --idle 2s 'echo up; sleep 900'");
    assert_eq!((caller.line(), world.containers().len()), ("up".into(), 1));
    drop(caller);
    eventually("the container is gone", || world.containers().is_empty());
    world.ok("napbox sweep");
    assert_eq!(world.leftovers(), "");
}

#[test]
fn files_go_in_and_come_out_however_the_run_ends() {
    let world = World::new();
    world.ok("mkdir -p data/sub; head -c 3000000 /dev/urandom >data/sub/blob; echo 'cp -r data copy; cp named got' >tool; chmod +x tool");
    let options = "--runtime bash --in data --in tool --in data/sub/blob:named --out copy --out got:deep/got --out absent";
    world.fails(
        &format!("napbox run {options} --timeout 3s './tool; sleep 900'"),
        124,
        &["no output absent"],
    );
    world.ok("diff -r data copy; cmp data/sub/blob deep/got");
}

#[test]
fn a_session_keeps_files_and_variables() {
    let world = World::new();
    world.ok("napbox run --persistent --runtime bash --env GIVEN=1 -e 'echo data >/sandbox/state.txt; export SET=2'");
    assert_eq!(
        world.ok(
            "napbox run --persistent --runtime bash -e 'cat /sandbox/state.txt; echo $GIVEN $SET'"
        ),
        "data\n1 2"
    );
}

#[test]
fn a_filtered_network_reaches_what_is_allowed_and_nothing_else() {
    let world = World::new();
    let (allowed, _) = web_server("127.0.0.2");
    let (other, seen) = web_server("127.0.0.2");
    let get = |port| {
        format!(
            "print(__import__('urllib.request').request.urlopen('http://127.0.0.2:{port}').read())"
        )
    };
    world.ok(&format!(
        "napbox create job --runtime python --allow 127.0.0.2:{allowed}"
    ));
    assert_eq!(
        world.ok(&format!("napbox exec job python3 -c \"{}\"", get(allowed))),
        "b'hello'"
    );
    world.fails(
        &format!("napbox exec job python3 -c \"{}\"", get(other)),
        1,
        &["403", "--allow 127.0.0.2"],
    );
    assert_eq!(
        (seen.lock().unwrap().len(), world.containers().len()),
        (0, 2)
    );
    world.ok("napbox stop job");
    eventually("the proxy has gone too", || world.containers().len() == 1);
}

#[test]
fn packages_of_both_kinds_are_installed() {
    let world = World::new();
    let code = "import six, subprocess; print(six.__version__, subprocess.getoutput('hello'))";
    assert_eq!(
        world.ok(&format!(
            "napbox run --install six==1.16.0 --install system:hello -e \"{code}\""
        )),
        "1.16.0 Hello, world!"
    );
}
