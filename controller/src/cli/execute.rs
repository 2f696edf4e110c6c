//! The verbs that run a command or follow one.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::ffi::OsStringExt,
    path::Path,
};

use serde_json::json;

use super::{
    arguments::{CommandArguments, ExecArguments, RunArguments, Target},
    console::Console,
    stream::{Interrupt, Session},
    terminal,
};
use crate::{
    Code, Command, Error, Language, Pair, Place, Result, Run, Size,
    service::{Reading, Service, wire::Encoder},
};

const SHELL: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";

impl CommandArguments {
    fn apply(&self, mut command: Command, interrupt: &Interrupt) -> Result<Command> {
        for secret in &self.secret {
            let inherited = || Some((secret.as_str(), std::env::var(secret).ok()?));
            let given = secret
                .split_once('=')
                .map(|(name, value)| (name, value.to_owned()));
            let (name, value) = given.or_else(inherited).ok_or_else(|| {
                Error::invalid("a --secret names a variable that is not set")
                    .fix("export it, or write --secret NAME=VALUE")
            })?;
            command = command.secret(name, value);
        }
        command.timeout = self.timeout;
        command.max_output = self.max_output;
        Ok(command
            .cwd(self.cwd.clone().unwrap_or_default())
            .cancel_on(interrupt.token())
            .piped_stdin())
    }
}

fn command_of(mut words: Vec<OsString>) -> Command {
    if words.len() == 1 {
        Command::shell(words.remove(0))
    } else {
        Command::new(words)
    }
}

pub async fn exec(
    arguments: ExecArguments,
    service: &dyn Service,
    console: Console,
) -> Result<i32> {
    let ExecArguments {
        name,
        env,
        tty,
        detach,
        common,
        command: words,
    } = arguments;
    let opens_shell = words.is_empty();
    if opens_shell && !tty && !io::stdin().is_terminal() {
        return Err(Error::invalid(
            "no command was given, and there is no terminal to open a shell on",
        )
        .fix(format!("write `napbox exec {name} COMMAND`")));
    }
    let mut command = if opens_shell {
        Command {
            label: "shell".into(),
            ..Command::shell(SHELL)
        }
    } else {
        command_of(words)
    };
    if tty || opens_shell {
        command = command
            .terminal(terminal::size())
            .env("TERM", terminal::kind());
    }
    let interrupt = Interrupt::watch()?;
    for Pair(name, value) in env {
        command = command.env(name, value);
    }
    let command = common.apply(command, &interrupt)?;
    if detach {
        let id = interrupt.or(service.detach(&name, command)).await?;
        console.result(&json!({ "id": id }), || id);
        return Ok(0);
    }
    let process = interrupt.or(service.spawn(&name, command)).await?;
    Session {
        console,
        interrupt: Some(&interrupt),
        cap: common.max_output,
        interactive: true,
    }
    .carry(process)
    .await
}

pub async fn run(arguments: RunArguments, service: &dyn Service, console: Console) -> Result<i32> {
    let RunArguments {
        eval,
        language,
        inputs,
        outputs,
        fresh,
        persistent,
        name,
        common,
        words,
        options,
    } = arguments;
    let mut run = match code_of(eval, &words, language.is_some())? {
        Some(code) => Run::code(Code { language, ..code }),
        None => Run::command(command_of(words)),
    };
    for input in &inputs {
        let (source, path) = input
            .rsplit_once(':')
            .filter(|_| !Path::new(input).exists())
            .unwrap_or((input, "./"));
        run = run.copy_in(source, path);
    }
    for output in &outputs {
        let (path, destination) = output.split_once(':').unwrap_or((output, "./"));
        run = run.copy_out(path, destination);
    }
    let unnamed = if persistent {
        Place::Persistent
    } else if fresh {
        Place::Fresh
    } else {
        Place::Pooled
    };
    let interrupt = Interrupt::watch()?;
    let mut run = run
        .options(options)
        .place(name.map_or(unnamed, Place::Named));
    run.command = common.apply(run.command, &interrupt)?;
    let running = interrupt.or(service.start(run)).await?;
    Session {
        console,
        interrupt: Some(&interrupt),
        cap: common.max_output,
        interactive: true,
    }
    .carry(running)
    .await
}

/// `NAME=VALUE` is valid code in every language here, and does nothing.
fn is_only_an_assignment(code: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    code.split_once('=')
        .is_some_and(|(name, value)| is_name(name) && !value.contains(['(', ';', '\n', '`', ' ']))
}

/// The code that the arguments name, unless they are a command.
fn code_of(eval: Option<OsString>, words: &[OsString], has_language: bool) -> Result<Option<Code>> {
    let from_stdin = || Code::read(io::stdin()).map_err(|error| Error::io("read the code", &error));
    let after_dashes = std::env::args_os()
        .rev()
        .nth(words.len())
        .is_some_and(|word| word == "--");
    // `napbox run "python3 x.py"` ends like a script's name too.
    let is_script = |path: &Path| {
        has_language
            || Language::of_file(path).is_some()
                && (path.exists() || !path.to_string_lossy().contains(' '))
    };
    Ok(Some(match (eval, words) {
        (Some(code), [_, ..]) if is_only_an_assignment(&code.to_string_lossy()) => {
            return Err(
                Error::invalid("-e takes code to run, and this would only set a variable").fix(
                    "for what `docker run -e` does, write `napbox run --env NAME=VALUE \
                 --image IMAGE -- COMMAND`",
                ),
            );
        }
        (Some(code), _) if code == "-" => from_stdin()?.args(words),
        (Some(code), _) => Code::new(code.into_vec()).args(words),
        (None, [first, rest @ ..]) if first == "-" => from_stdin()?.args(rest),
        (None, [first, rest @ ..]) if !after_dashes && is_script(first.as_ref()) => {
            Code::from_file(first)?.args(rest)
        }
        _ => return Ok(None),
    }))
}

pub async fn logs(
    target: &Target,
    offset: u64,
    follow: bool,
    service: &dyn Service,
    console: Console,
) -> Result<()> {
    let mut process = service
        .logs(
            &target.name,
            Reading {
                id: target.id,
                offset,
                follow,
            },
        )
        .await?;
    let mut encoder = Encoder::new(None, offset);
    let session = Session {
        console,
        interrupt: None,
        cap: None,
        interactive: false,
    };
    while let Some(event) = process.next().await? {
        if console.json {
            for event in encoder.encode(event) {
                console.result(&event, String::new);
            }
        } else if !session.show(&event)? {
            break;
        }
    }
    Ok(())
}

pub async fn attach(target: &Target, service: &dyn Service, console: Console) -> Result<i32> {
    let process = service
        .logs(
            &target.name,
            Reading {
                id: target.id,
                offset: 0,
                follow: true,
            },
        )
        .await?;
    Session {
        console,
        interrupt: None,
        cap: Some(Size::mib(1)),
        interactive: process.has_terminal(),
    }
    .carry(process)
    .await
}

pub async fn wait(target: &Target, service: &dyn Service, console: Console) -> Result<i32> {
    let exit = service.wait(&target.name, target.id).await?;
    console.result(&exit, String::new);
    if let Some(explanation) = exit.explanation() {
        super::console::warn(explanation);
    }
    Ok(exit.status())
}
