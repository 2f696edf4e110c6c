//! Inline code that has to behave as a script does, and what a session does once its run is over.

use napbox::Command;

use crate::world::World;

#[test]
fn inline_code_can_be_loaded_again_by_its_children() {
    let mut world = World::new();
    world.set(
        "POOL",
        "import concurrent.futures, multiprocessing, helper
def square(n): return n * n + helper.ONE
if __name__ == '__main__':
    print(*concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn')).map(square, [2, 3]))",
    );
    world.write("helper.py", "ONE = 1");
    for place in [
        "--in helper.py",
        "--name job --in helper.py:src/helper.py --cwd src",
    ] {
        assert_eq!(
            world.ok(&format!(r#"napbox run {place} -e "$POOL""#)),
            "5 10"
        );
    }
    assert_eq!(
        world.ok("napbox exec job 'ls -A src | grep -v pycache'"),
        "helper.py"
    );
    assert_eq!(
        world.ok("napbox run --runtime node -e 'if (require.main === module) console.log(1)'"),
        "1"
    );
}

#[tokio::test]
async fn a_shell_line_may_be_longer_than_an_argument() {
    let world = World::with_job("");
    let text = "é'\"$1 \\".repeat(90_000);
    let script = format!("echo $# $0; cat <<'END'\n{text}\nEND\nexit 3");
    let output = world
        .fleet()
        .sandbox("job")
        .await
        .unwrap()
        .exec(Command::shell(script))
        .await
        .unwrap();
    assert!(
        output.exit.exit_code == 3 && output.stdout_text() == format!("0 sh\n{text}\n"),
        "{}",
        output.stderr_text()
    );
}

#[test]
fn a_session_says_which_variable_it_cannot_keep_and_keeps_the_rest() {
    let world = World::new();
    for (runtime, code, check) in [
        (
            "bash",
            r#"export SMALL=1 BIG=$(printf "%200000s")"#,
            "echo $SMALL",
        ),
        (
            "python",
            r#"import os; os.environ.update(SMALL="1", BIG="x" * 200000)"#,
            r#"import os; print(os.environ["SMALL"])"#,
        ),
    ] {
        let run = format!("napbox run --persistent --runtime {runtime} -e");
        world.fails(&format!("{run} '{code}'"), 0, &["BIG is over 128 KiB"]);
        assert_eq!(world.ok(&format!("{run} '{check}'")), "1");
    }
}

#[test]
fn the_end_of_a_session_run_undoes_no_stop_and_no_removal() {
    let world = World::new();
    let start = || {
        let mut run = world.spawn("exec napbox run --name s --runtime bash --out made -e 'export A=1; echo 1 >made; echo up; sleep 20'");
        assert_eq!(run.line(), "up");
        run
    };
    let mut run = start();
    world.ok("napbox stop s");
    assert_eq!(
        (run.code(), &world.info("s")["state"], world.ok("cat made")),
        (Some(143), &"stopped".into(), "1".into())
    );
    let mut run = start();
    world.ok("napbox rm s");
    assert_eq!(
        (run.code(), world.containers(), world.leftovers()),
        (Some(143), vec![], String::new())
    );
}
