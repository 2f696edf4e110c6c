//! A command that is running, or has run.

use std::{collections::VecDeque, io, time::Duration};

use bytes::Bytes;
use napbox_watchdog::{
    frame::{self, CHUNK, Tag},
    journal::{Entry, Stream},
    protocol::{self, LaunchError, Reply, Request, Step, TerminalSize, Watch},
};
use tokio::{io::AsyncWriteExt, net::unix::OwnedWriteHalf};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Command, CommandId, Connection, Event, Exit, Link, Output,
    connection::Frames,
    link::{garbled, unexpected},
};
use crate::{
    budget::{Account, UNCOUNTED},
    error::{Error, ErrorKind, Result},
    spec::Size,
};

const DEFAULT_MAX_OUTPUT: Size = Size::mib(1);
/// What the buffers on the way of a busy stream take.
const STREAM_BUFFERS: usize = 1 << 20;

/// A command's events as they happen. Dropping the one that started the command cancels it.
pub struct Process {
    canceller: Canceller,
    frames: Option<Frames>,
    /// Events from the journal, which takes over where the connection ends.
    replay: VecDeque<Event>,
    input: Option<Input>,
    offset: u64,
    follow: bool,
    terminal: bool,
    cancel_on_drop: bool,
    max_output: Size,
    report: Vec<u8>,
    /// What its output may come to take in memory, until that has been charged to `account`.
    uncharged: usize,
    pub(crate) account: Account,
    helpers: Vec<AbortOnDropHandle<()>>,
    /// Runs once the command has ended.
    pub(crate) epilogue: Option<Box<dyn FnOnce() + Send + Sync>>,
}

pub(crate) struct Started {
    pub process: Process,
    /// Time until the sandbox's hard deadline.
    pub hard_left: Option<Duration>,
}

/// Cancels a command from elsewhere than its reader.
#[derive(Clone)]
pub struct Canceller {
    link: Link,
    id: CommandId,
}

impl Canceller {
    /// Kills the command's whole tree. Its [`Exit`] then says `cancelled`.
    pub async fn cancel(&self) -> Result<()> {
        self.link.ask(&Request::Kill(self.id.0, None)).await.map(drop)
    }
}

/// A command's standard input. Dropping it leaves the input open; [`Input::close`] ends it.
pub struct Input(Option<OwnedWriteHalf>);

impl Input {
    /// Writes all of `bytes`, as fast as the command reads. Fails once the command has ended.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(CHUNK) {
            self.send(&[&frame::header(Tag::Stdin, chunk.len()), chunk].concat()).await?;
        }
        Ok(())
    }

    /// Tells the command's terminal its new size.
    pub async fn resize(&mut self, size: TerminalSize) -> io::Result<()> {
        self.send(&frame::message(&protocol::Input::Resize(size))).await
    }

    /// Ends the input.
    pub async fn close(mut self) -> io::Result<()> {
        self.send(&frame::message(&protocol::Input::CloseStdin)).await
    }

    async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.0.as_mut().ok_or(io::ErrorKind::NotConnected)?.write_all(frame).await
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        // Shutting this half down would tell the watchdog that the whole client has gone.
        if let Some(writer) = self.0.take() {
            writer.forget();
        }
    }
}

impl Process {
    fn new(link: &Link, id: u32, connection: Option<Connection>) -> Self {
        let (frames, input) = connection.map(|it| (it.frames, Input(Some(it.writer)))).unzip();
        Self {
            canceller: Canceller { link: link.clone(), id: CommandId(id) },
            frames,
            replay: VecDeque::new(),
            input,
            offset: 0,
            follow: true,
            terminal: false,
            cancel_on_drop: false,
            max_output: DEFAULT_MAX_OUTPUT,
            report: Vec::new(),
            uncharged: STREAM_BUFFERS,
            account: Account::default(),
            helpers: Vec::new(),
            epilogue: None,
        }
    }

    /// `None` means that the watchdog cannot take the command, which has certainly not run.
    pub(crate) async fn start(link: &Link, command: &Command) -> Result<Option<Started>> {
        let (info, launch) = command.encode()?;
        let id = info.id;
        let (hard_left, connection) = match link.ask(&Request::Exec(info)).await? {
            Some((Reply::Accepted(hard_left), connection)) => (hard_left, connection),
            Some((Reply::Stopping | Reply::Unsupported, _)) | None => return Ok(None),
            Some((other, _)) => return Err(unexpected(&other)),
        };
        let mut process = Self::new(link, id, Some(connection));
        process.cancel_on_drop = true;
        process.max_output = command.max_output.unwrap_or(DEFAULT_MAX_OUTPUT);
        let (Some(input), Some(frames)) = (&mut process.input, &mut process.frames) else { return Ok(None) };
        // A watchdog that cannot fork has already hung up, and its reply says so.
        let _ = input.send(&launch).await;
        match frames.reply().await.map_err(garbled)? {
            Some(Reply::Started { terminal }) => process.terminal = terminal,
            Some(Reply::NotStarted(error)) => return Err(not_started(error, command)),
            Some(other) => return Err(unexpected(&other)),
            None => return Err(lost()),
        }
        process.cancel_on_drop = !command.launch.detached;
        if let Some((bytes, mut input)) =
            command.input.clone().and_then(|bytes| Some((bytes, process.input.take()?)))
        {
            process.helpers.push(AbortOnDropHandle::new(tokio::spawn(async move {
                if input.write(&bytes).await.is_ok() {
                    let _ = input.close().await;
                }
            })));
        }
        if let Some(token) = command.cancel.clone() {
            let canceller = process.canceller();
            process.helpers.push(AbortOnDropHandle::new(tokio::spawn(async move {
                token.cancelled().await;
                let _ = canceller.cancel().await;
            })));
        }
        Ok(Some(Started { process, hard_left }))
    }

    /// Reads a command that anyone started: from its keeper while that lives, else from the journal.
    pub(crate) async fn watch(link: &Link, watch: Watch) -> Result<Self> {
        let (terminal, connection) = match link.ask(&Request::Watch(watch)).await? {
            Some((Reply::Started { terminal }, connection)) => (terminal, Some(connection)),
            Some((Reply::UnknownCommand, _)) | None => (false, None),
            Some((other, _)) => return Err(unexpected(&other)),
        };
        let mut process = Self::new(link, watch.id, connection);
        (process.offset, process.follow, process.terminal) = (watch.offset, watch.follow, terminal);
        if process.frames.is_none() {
            let entry = Entry::load(&link.control, watch.id).map_err(|_| {
                Error::new(ErrorKind::NotFound, format!("no command {} is known", CommandId(watch.id)))
                    .fix("`napbox ps NAME` lists those that run, and the latest 64 that nobody saw end")
            })?;
            process.take_over(entry)?;
        }
        Ok(process)
    }

    /// The command's id.
    pub fn id(&self) -> CommandId {
        self.canceller.id
    }

    /// How many bytes of both streams have been passed: where a later reader would resume.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether the command has a terminal.
    pub fn has_terminal(&self) -> bool {
        self.terminal
    }

    /// Takes the command's standard input.
    pub fn input(&mut self) -> Option<Input> {
        self.input.take()
    }

    /// A way to cancel it while another task reads.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// The next event, or `None` after the last. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        if self.uncharged > 0 && self.offset > UNCOUNTED as u64 {
            self.account.charge(self.uncharged).await?;
            self.uncharged = 0;
        }
        let event = loop {
            let Some(frames) = &mut self.frames else { break self.replay.pop_front() };
            match frames.next().await.map_err(garbled)? {
                Some((Tag::Stdout, bytes)) => break Some(Event::Stdout(bytes)),
                Some((Tag::Stderr, bytes)) => break Some(Event::Stderr(bytes)),
                Some((_, payload)) => match frame::decode(&payload).map_err(garbled)? {
                    Reply::Gap(resume) => break Some(Event::Gap(resume.saturating_sub(self.offset))),
                    Reply::Exited { exit, output_open } => {
                        self.replay.push_back(Event::Exit(Exit::reported(&exit, output_open)));
                        self.frames = None;
                        // A trap may have written it although the code was cut short.
                        if exit.cause.is_none() {
                            self.report = exit.report;
                        }
                    }
                    Reply::Done => self.frames = None,
                    other => return Err(unexpected(&other)),
                },
                None => self
                    .take_over(Entry::load(&self.canceller.link.control, self.id().0).map_err(|_| lost())?)?,
            }
        };
        match &event {
            Some(Event::Stdout(bytes) | Event::Stderr(bytes)) => {
                self.offset = self.offset.saturating_add(bytes.len() as u64)
            }
            Some(Event::Gap(missed)) => self.offset = self.offset.saturating_add(*missed),
            Some(Event::Exit(_)) => {
                self.cancel_on_drop = false;
                self.epilogue.take().into_iter().for_each(|epilogue| epilogue());
            }
            None => {}
        }
        Ok(event)
    }

    fn take_over(&mut self, entry: Entry) -> Result<()> {
        if entry.exit.is_none() && self.follow {
            return Err(lost());
        }
        self.frames = None;
        self.replay.extend((entry.offset > self.offset).then(|| Event::Gap(entry.offset - self.offset)));
        let mut seen = usize::try_from(self.offset.saturating_sub(entry.offset)).unwrap_or(usize::MAX);
        for (stream, bytes) in entry.output {
            let bytes = Bytes::from(bytes.into_vec());
            let fresh = bytes.slice(seen.min(bytes.len())..);
            seen = seen.saturating_sub(bytes.len());
            if !fresh.is_empty() {
                self.replay.push_back(if stream == Stream::Stdout {
                    Event::Stdout(fresh)
                } else {
                    Event::Stderr(fresh)
                });
            }
        }
        self.replay
            .extend(entry.exit.as_ref().map(|exit| Event::Exit(Exit::reported(exit, entry.output_open))));
        Ok(())
    }

    /// Says that the reader keeps up to `cap` bytes of each stream, which it has to copy once.
    pub(crate) fn will_keep(&mut self, cap: usize) {
        self.uncharged = self.uncharged.saturating_add(cap.saturating_mul(5) / 2);
    }

    /// Reads to the end, keeping both ends of each stream up to the command's cap.
    pub async fn collect(&mut self) -> Result<Output> {
        self.will_keep(self.max_output.as_usize());
        let mut output = Output::default();
        while let Some(event) = self.next().await? {
            output.record(event, self.max_output.as_usize());
        }
        output.close();
        Ok(output)
    }

    /// Reads to the end, discarding the output.
    pub async fn wait(&mut self) -> Result<Exit> {
        self.max_output = Size::bytes(0);
        Ok(self.collect().await?.exit)
    }

    /// What the command wrote to its report descriptor.
    pub(crate) fn report(&self) -> &[u8] {
        &self.report
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A closed connection alone looks like a controller that died, whose command runs on.
        if self.cancel_on_drop {
            self.canceller.link.tell(&Request::Kill(self.id().0, None));
        }
    }
}

fn lost() -> Error {
    Error::new(
        ErrorKind::Lost,
        "the command was lost: its sandbox went away before it ended, and it may have run in part",
    )
    .fix("`napbox ls` says why a named sandbox stopped; under gVisor, running out of --memory or --pids does this")
}

/// The numbers are Linux's, whatever the host is.
fn not_started(error: LaunchError, command: &Command) -> Error {
    const ENOENT: i32 = 2;
    const E2BIG: i32 = 7;
    const EAGAIN: i32 = 11;
    let (program, cause) = (command.program_name(), io::Error::from_raw_os_error(error.errno));
    match (error.step, error.errno) {
        (Step::Exec, ENOENT) => {
            Error::new(ErrorKind::CommandNotFound, format!("{program}: command not found in the sandbox"))
        }
        (Step::Exec, E2BIG) => {
            Error::new(ErrorKind::CommandNotRunnable, format!("{program}: the arguments are too long"))
                .fix("keep each under 128 KiB and a shell line under 1 MiB, and pass more in a file")
        }
        (Step::Exec, _) => {
            Error::new(ErrorKind::CommandNotRunnable, format!("{program}: cannot be executed: {cause}"))
        }
        (Step::Chdir, _) => {
            Error::new(ErrorKind::NotStarted, format!("cannot enter {}: {cause}", command.working_folder()))
                .fix("give --cwd a folder that exists in the sandbox")
        }
        (Step::Fork, EAGAIN) => {
            Error::new(ErrorKind::NotStarted, "cannot start the command: the sandbox is at its pids limit")
                .fix("end some with `napbox kill`, or raise it with `napbox update NAME --pids N`")
        }
        _ => Error::new(ErrorKind::NotStarted, format!("cannot start the command: {cause}")),
    }
}
