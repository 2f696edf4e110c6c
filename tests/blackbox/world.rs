//! One test's own state folder, and a shell with `napbox` on its path.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use napbox::{Fleet, Settings};
use serde_json::Value;
use tempfile::TempDir;

pub struct World {
    root: TempDir,
    pub home: PathBuf,
    pub env: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn binary() -> PathBuf {
    env::var_os("NAPBOX_TEST_BINARY").map_or(env!("CARGO_BIN_EXE_napbox").into(), PathBuf::from)
}

impl World {
    pub fn new() -> Self {
        let root = tempfile::Builder::new()
            .prefix("napbox-test-")
            .tempdir()
            .unwrap();
        fs::create_dir(root.path().join("work")).unwrap();
        fs::write(root.path().join("config.toml"), "").unwrap();
        Self {
            home: root.path().join("state"),
            root,
            env: Vec::new(),
        }
    }

    /// A world with the running sandbox `job`.
    pub fn with_job(options: &str) -> Self {
        let world = Self::new();
        let runtime = if options.contains("--runtime") || options.contains("--image") {
            ""
        } else {
            "--runtime bash"
        };
        world.ok(&format!("napbox create job {runtime} {options}"));
        world
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.push((name.into(), value.to_string()));
    }

    /// A path in the folder that scripts run in.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .args(["-c", &format!("set -eo pipefail; {script}")])
            .current_dir(self.path(""))
            .stdin(Stdio::null());
        command.env(
            "PATH",
            format!(
                "{}:{}",
                binary().parent().unwrap().display(),
                env::var("PATH").unwrap()
            ),
        );
        command
            .env("NAPBOX_HOME", &self.home)
            .env("NAPBOX_CONFIG", self.root.path().join("config.toml"));
        command.envs(self.env.clone());
        command
    }

    pub fn sh(&self, script: &str) -> Ran {
        let output = self.command(script).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Ran {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// The output of a script that has to succeed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let ran = self.sh(script);
        assert_eq!(ran.code, 0, "{script}\n{ran:#?}");
        ran.stdout
    }

    /// Checks that a script exits with `code`, and says all of `words` on standard error.
    #[track_caller]
    pub fn fails(&self, script: &str, code: i32, words: &[&str]) -> Ran {
        let ran = self.sh(script);
        assert!(
            ran.code == code && words.iter().all(|word| ran.stderr.contains(word)),
            "{script}\n{ran:#?}"
        );
        ran
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        let ran = self.sh(script);
        serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{script}\n{ran:#?}"))
    }

    pub fn info(&self, name: &str) -> Value {
        self.json(&format!("napbox inspect {name} --json"))
    }

    pub fn container(&self, name: &str) -> String {
        self.info(name)["container_id"].as_str().unwrap().into()
    }

    /// The outcome of `napbox ARGUMENTS`, a create or an update.
    #[track_caller]
    pub fn outcome(&self, arguments: &str) -> String {
        let result = self.json(&format!("napbox --json {arguments}"));
        result["outcome"]
            .as_str()
            .unwrap_or_else(|| panic!("{arguments}: {result}"))
            .into()
    }

    /// Waits for the sandbox to stop, and returns the reason.
    #[track_caller]
    pub fn stop_reason(&self, name: &str) -> String {
        eventually("the sandbox stops", || {
            self.info(name)["state"] != "running"
        });
        self.info(name)["stop_reason"].as_str().unwrap().into()
    }

    /// The command lines of the processes in `job`, but for the watchdog's and the one that looks.
    /// It has to be running already, as a sandbox that has crashed and is started again has none
    /// either.
    #[track_caller]
    pub fn processes(&self) -> String {
        assert_eq!(self.info("job")["state"], "running");
        let all = self.ok(
            r#"napbox exec job 'for p in /proc/[0-9]*; do tr "\0" " " <$p/cmdline; echo; done 2>/dev/null'"#,
        );
        let is_workload =
            |line: &&str| !line.is_empty() && !line.contains("napbox") && !line.contains("cmdline");
        all.lines()
            .filter(is_workload)
            .collect::<Vec<_>>()
            .join("\n")
            .trim_end()
            .into()
    }

    /// This host's address on Docker's bridge. A new engine does not report it until its second
    /// start.
    pub fn gateway(&self) -> String {
        self.ok("ip -4 -brief address show docker0 | awk '{ sub(\"/.*\", \"\", $3); print $3 }'")
    }

    /// Puts the state folder on a filesystem of its own.
    pub fn on_a_disk_of(size: &str) -> Self {
        let mut world = Self::new();
        world.ok(&format!(
            "mkdir disk; truncate -s {size} disk.img; mkfs.ext4 -q -m 0 disk.img; mount -o loop disk.img disk"
        ));
        world.home = world.path("disk/state");
        world
    }

    /// The ids of this scope's containers, as the engine lists them.
    pub fn containers(&self) -> Vec<String> {
        self.try_containers().expect("docker lists the containers")
    }

    fn try_containers(&self) -> Option<Vec<String>> {
        use sha2::Digest;
        let tenants = fs::read_dir(self.home.join("tenants"))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        let list = |home: PathBuf| {
            let hash = sha2::Sha256::digest(format!(
                "{}\0",
                home.canonicalize().unwrap_or_default().display()
            ));
            let scope: String = hash[..8].iter().map(|byte| format!("{byte:02x}")).collect();
            let listed = self.sh(&format!(
                "docker ps -aq --no-trunc --filter label=napbox.scope={scope}"
            ));
            (listed.code == 0).then_some(listed.stdout)
        };
        let lists: Vec<String> = tenants
            .chain([self.home.clone()])
            .map(list)
            .collect::<Option<_>>()?;
        Some(
            lists
                .iter()
                .flat_map(|ids| ids.lines().map(String::from))
                .collect(),
        )
    }

    /// What the state folder holds besides caches and empty areas.
    pub fn leftovers(&self) -> String {
        self.ok("mkdir -p $NAPBOX_HOME; find $NAPBOX_HOME -mindepth 2 -maxdepth 2 -not -path '*/bin/*' -not -path '*/packages/*'")
    }

    pub fn spawn(&self, script: &str) -> Background {
        let mut child = self
            .command(script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        Background {
            stdout: BufReader::new(child.stdout.take().unwrap()),
            child,
        }
    }

    /// Starts `napbox serve` with the key KEY, and points `$URL` and the shell function `api` at
    /// it.
    pub fn serve(&mut self, arguments: &str) -> Background {
        self.serve_after("", arguments)
    }

    /// The same, in a shell that has run `prelude`.
    pub fn serve_after(&mut self, prelude: &str, arguments: &str) -> Background {
        let mut server = self.spawn(&format!(
            "{prelude}\nexec napbox serve --port 0 --key KEY --json {arguments}"
        ));
        let ready: Value = serde_json::from_str(&server.line()).unwrap();
        self.set("URL", ready["address"].as_str().unwrap());
        self.set(
            "BASH_FUNC_api%%",
            r#"() { curl -sSN -X "$1" -H "Authorization: Bearer ${AS:-KEY}" "$URL$2" "${@:3}"; }"#,
        );
        server
    }

    /// The status and the JSON body of one request.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        self.write("body.json", body.to_string());
        let answer = self.ok(&format!(
            "api {method} '{path}' --data-binary @body.json -w '\n%{{http_code}}'"
        ));
        let (body, status) = answer.rsplit_once('\n').unwrap();
        (
            status.parse().unwrap(),
            serde_json::from_str(body).unwrap_or_default(),
        )
    }

    /// The events of a stream.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        self.write("body.json", body.to_string());
        let text = self.ok(&format!("api POST '{path}' --data-binary @body.json"));
        text.split("\n\n")
            .map(|event| serde_json::from_str(event.strip_prefix("data: ").expect(&text)).unwrap())
            .collect()
    }

    pub fn settings(&self) -> Settings {
        let mut settings = Settings::load().unwrap();
        settings.home = self.home.clone();
        settings
    }

    pub fn fleet(&self) -> Fleet {
        Fleet::open(self.settings()).unwrap()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.env.retain(|(name, _)| {
            !["NAPBOX_ENGINE", "NAPBOX_HOST", "NAPBOX_CONFIG"].contains(&name.as_str())
        });
        // A test may have ended its own engine.
        let containers = self.try_containers().unwrap_or_default();
        if !containers.is_empty() {
            self.sh(&format!("docker rm -f {}", containers.join(" ")));
        }
        // A sweep removes the images that this test made.
        self.sh(r#"set +e; for NAPBOX_HOME in $NAPBOX_HOME $NAPBOX_HOME/tenants/*; do
            rm -rf $NAPBOX_HOME/tags
            [ -d $NAPBOX_HOME/packages -o -d $NAPBOX_HOME/checkpoints ] && napbox sweep --packages-older-than 0s
        done; [ ! -e disk.img ] || umount --lazy disk; chmod -R u+rwX .."#);
    }
}

/// A script that runs beside the test, and is killed with it.
pub struct Background {
    pub child: Child,
    pub stdout: BufReader<ChildStdout>,
}

impl Background {
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        let _ = rustix::process::kill_process_group(
            rustix::process::Pid::from_child(&self.child),
            signal,
        );
    }

    pub fn code(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(rustix::process::Signal::KILL);
            self.code();
        }
    }
}

/// Waits for something that has to happen. The limit is no measure of speed, only the end of
/// waiting.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(60),
            "timed out waiting until {what}"
        );
        pause(100);
    }
}

pub fn pause(millis: u64) {
    thread::sleep(Duration::from_millis(millis));
}

/// A field of `/proc/PID/status`, as a number.
pub fn process_status(pid: impl std::fmt::Display, field: &str) -> u64 {
    let status =
        fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("status")).unwrap();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix(field)?
                .split_whitespace()
                .nth(1)?
                .parse()
                .ok()
        })
        .unwrap()
}
