use napbox::{Command, CommandState, Event};

use crate::world::{World, eventually};

#[test]
fn a_detached_command_is_followed_signalled_and_awaited_by_later_processes() {
    let world = World::with_job("");
    let id = world
        .ok(r#"napbox exec job -d 'trap "echo bye >&2; exit 3" USR1; echo up; while :; do sleep 0.1; done'"#);
    let mut follower = world.spawn(&format!("exec napbox logs -f job {id} 2>&1"));
    assert_eq!(follower.line(), "up");
    let listed = world.ok("napbox ps job");
    assert!(
        listed.contains(&id) && listed.contains("running"),
        "{listed}"
    );
    world.ok(&format!("napbox kill job {id} --signal usr1"));
    assert_eq!(
        (
            world.sh(&format!("napbox wait job {id}")).code,
            follower.code()
        ),
        (3, Some(0))
    );
    let attached = world.sh(&format!("napbox attach job {id}"));
    assert!(
        attached.code == 3 && attached.stdout == "up" && attached.stderr.ends_with("bye"),
        "{attached:?}"
    );

    let id = world.ok("napbox exec job -d sleep 900");
    world.ok(&format!("napbox kill job {id}"));
    assert_eq!(
        world.json(&format!("napbox wait job {id} --json"))["cancelled"],
        true
    );
    world.fails("napbox logs job 0badc0de", 1, &["no command 0badc0de"]);
}

#[tokio::test]
async fn a_reader_resumes_with_nothing_repeated_and_learns_of_gaps() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let script = "printf first; until [ -e go ]; do sleep 0.05; done; head -c 20000000 /dev/zero; printf last";
    let id = sandbox.detach(Command::shell(script)).await.unwrap();
    let mut stalled = sandbox.logs(id, 0, true).await.unwrap();
    assert_eq!(
        stalled.next().await.unwrap(),
        Some(Event::Stdout("first".into()))
    );
    assert_eq!(
        sandbox
            .logs(id, 2, false)
            .await
            .unwrap()
            .collect()
            .await
            .unwrap()
            .stdout,
        b"rst"
    );

    sandbox.workspace().unwrap().write("go", "").unwrap();
    assert!(sandbox.wait(id).await.unwrap().success());
    for mut reader in [
        sandbox.logs(id, stalled.offset(), true).await.unwrap(),
        stalled,
    ] {
        let mut missed = 0;
        let mut bytes = Vec::new();
        while let Some(event) = reader.next().await.unwrap() {
            match event {
                Event::Gap(count) => missed += count,
                Event::Stdout(chunk) => bytes.extend(chunk),
                _ => {}
            }
        }
        assert!(missed > 0 && bytes.ends_with(b"\0last"));
        assert_eq!(missed + bytes.len() as u64, 20_000_004);
    }
}

#[tokio::test]
async fn the_latest_64_outlast_the_sandbox_and_one_cut_off_is_lost() {
    let world = World::with_job("");
    let sandbox = world.fleet().sandbox("job").await.unwrap();
    let mut ids = Vec::new();
    for number in 0..70 {
        ids.push(
            sandbox
                .detach(Command::shell(format!(
                    "sleep 0.02; echo {number}; exit {number}"
                )))
                .await
                .unwrap(),
        );
        sandbox.wait(ids[number]).await.unwrap();
    }
    world.ok("napbox update job --idle 1s");
    assert_eq!(world.stop_reason("job"), "idle");
    assert_eq!(
        sandbox
            .commands()
            .await
            .unwrap()
            .iter()
            .map(|it| it.id)
            .collect::<Vec<_>>(),
        ids[6..]
    );
    let ran = world.sh(&format!("napbox attach job {}", ids[6]));
    assert_eq!(
        (ran.code, &*ran.stdout, &world.info("job")["state"]),
        (6, "6", &"stopped".into())
    );

    world.ok("napbox update job --idle 1h");
    let id = world.ok("napbox exec job -d sleep 900");
    world.ok(&format!("docker kill {}", world.container("job")));
    eventually("it has crashed", || {
        world.info("job")["stop_reason"] == "crashed"
    });
    world.fails(&format!("napbox wait job {id}"), 125, &["lost"]);
    assert_eq!(
        sandbox.commands().await.unwrap().last().unwrap().state,
        CommandState::Lost
    );
}
