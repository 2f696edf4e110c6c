//! The parts of the watchdog's protocol that no verb uses yet, spoken to a bare container.

use std::{io::Write, os::unix::net::UnixStream, time::Duration};

use napbox_protocol::{
    frame::{self, Tag},
    messages::{CommandInfo, Input, Launch, Reply, Request, Status, VERSION},
    settings::{Ids, Resident, Settings, User},
};

use crate::world::{World, eventually, pause};

struct Bare {
    world: World,
    container: String,
}

impl Bare {
    fn start(idle: &str) -> Self {
        let world = World::new();
        let container = world.ok(&format!(
            "napbox watchdog first; mkdir -m 2777 control; ./first install watchdog
            docker run -d --network none -v $PWD/watchdog:/watchdog:ro --tmpfs /.napbox/gate:mode=700 \
                -v $PWD/control:/.napbox/gate/control --entrypoint /watchdog napbox/bash:{} sandbox first --idle={idle}",
            env!("CARGO_PKG_VERSION")
        ));
        eventually("it listens", || {
            UnixStream::connect(world.path("control/socket")).is_ok()
        });
        Self { world, container }
    }

    fn send(&self, request: &Request) -> UnixStream {
        let mut stream = UnixStream::connect(self.world.path("control/socket")).unwrap();
        stream
            .write_all(&frame::message(&(VERSION, request)))
            .unwrap();
        stream
    }

    fn ask(&self, request: &Request) -> Reply {
        reply(&mut self.send(request))
    }

    fn configure(&self, settings: Settings) {
        let user = User {
            uid: 1000,
            gid: 1000,
            ..User::default()
        };
        let settings = Settings {
            generation: "first".into(),
            self_stop: true,
            user,
            ..settings
        };
        let reply = self.ask(&Request::Configure(settings.into()));
        assert!(matches!(reply, Reply::Configured(_)), "{reply:?}");
    }

    fn status(&self) -> Status {
        match self.ask(&Request::Status) {
            Reply::Status(status) => status,
            other => panic!("{other:?}"),
        }
    }

    fn output(&self, launch: Launch) -> String {
        let mut stream = self.send(&Request::Exec(info(fastrand::u32(100..))));
        assert!(matches!(reply(&mut stream), Reply::Accepted(_)));
        stream
            .write_all(&frame::message(&Input::Launch(launch)))
            .unwrap();
        assert!(matches!(reply(&mut stream), Reply::Started { .. }));
        let mut output = String::new();
        let mut payload = Vec::new();
        while frame::read(&mut stream, &mut payload).unwrap() != Tag::Message {
            output += str::from_utf8(&payload).unwrap();
        }
        output.trim().into()
    }

    fn wait_for_exit(&self) -> String {
        self.world.ok(&format!(
            "timeout 30 docker wait {0} >&2; docker logs {0} 2>&1 | tail -1",
            self.container
        ))
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        self.world.sh(&format!("docker rm -f {}", self.container));
    }
}

fn reply(stream: &mut UnixStream) -> Reply {
    let mut payload = Vec::new();
    assert_eq!(frame::read(stream, &mut payload).unwrap(), Tag::Message);
    frame::decode(&payload).unwrap()
}

fn info(id: u32) -> CommandInfo {
    CommandInfo {
        id,
        label: "test".into(),
        started: Duration::ZERO,
    }
}

fn shell(line: &str) -> Launch {
    Launch {
        argv: ["sh", "-c", line].map(Vec::from).into(),
        cwd: "/".into(),
        ..Launch::default()
    }
}

#[test]
fn a_watchdog_that_gets_no_settings_takes_no_work_and_stops() {
    let bare = Bare::start("10s");
    assert_eq!(bare.ask(&Request::Exec(info(1))), Reply::Unconfigured);
    assert_eq!(bare.ask(&Request::Files(None)), Reply::Unconfigured);
    assert!(bare.wait_for_exit().contains("idle"));
}

#[test]
fn settings_for_another_container_are_refused() {
    let bare = Bare::start("1m");
    let settings = Settings {
        generation: "second".into(),
        ..Settings::default()
    };
    assert!(matches!(
        bare.ask(&Request::Configure(settings.into())),
        Reply::Failed(_)
    ));
}

#[test]
fn a_resident_is_started_again_and_keeps_nothing_awake() {
    let bare = Bare::start("1m");
    let resident = Resident {
        info: info(7),
        launch: shell("echo x >>/tmp/starts; exec sleep 900"),
    };
    let residents = vec![resident];
    bare.configure(Settings {
        residents: residents.clone(),
        ..Settings::default()
    });
    eventually("it runs", || bare.output(shell("cat /tmp/starts")) == "x");
    assert_eq!(bare.ask(&Request::Kill(7, Some(9))), Reply::Done);
    eventually("it runs again", || {
        bare.output(shell("cat /tmp/starts")) == "x\nx"
    });
    eventually("nothing else runs", || !bare.status().busy);
    assert_eq!(bare.status().residents.len(), 1);

    let mut hold = bare.send(&Request::Hold);
    assert_eq!(reply(&mut hold), Reply::Done);
    bare.configure(Settings {
        residents,
        idle: Some(Duration::from_millis(500)),
        ..Settings::default()
    });
    pause(1500);
    assert!(bare.status().busy);
    drop(hold);
    assert!(bare.wait_for_exit().contains("idle"));
}

#[test]
fn a_command_may_name_its_user_but_never_the_watchdogs() {
    let bare = Bare::start("1m");
    bare.configure(Settings::default());
    assert_eq!(bare.output(shell("id -u")), "1000");
    assert_eq!(
        bare.output(Launch {
            user: Some(Ids { uid: 7, gid: 8 }),
            ..shell("echo $(id -u):$(id -g)")
        }),
        "7:8"
    );

    let reserved = Ids {
        uid: napbox_protocol::control::WATCHDOG_ID,
        gid: 8,
    };
    let mut stream = bare.send(&Request::Exec(info(1)));
    assert!(matches!(reply(&mut stream), Reply::Accepted(_)));
    stream
        .write_all(&frame::message(&Input::Launch(Launch {
            user: Some(reserved),
            ..shell("true")
        })))
        .unwrap();
    assert!(matches!(reply(&mut stream), Reply::NotStarted(_)));
}

#[test]
fn a_relay_that_is_started_as_root_takes_its_own_uid() {
    let bare = Bare::start("1m");
    bare.configure(Settings::default());
    let _relay = bare.world.spawn(&format!(
        "sleep 60 | docker exec -i {} /watchdog relay",
        bare.container
    ));
    let reserved = napbox_protocol::control::WATCHDOG_ID.to_string();
    eventually("it has the reserved uid", || {
        let top = bare
            .world
            .ok(&format!("docker top {} -o pid,uid,args", bare.container));
        top.lines()
            .any(|line| line.ends_with("relay") && line.contains(&reserved))
    });
    assert!(!bare.status().busy);
}
