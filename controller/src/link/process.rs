//! A command that is running, or has run.

use std::{collections::VecDeque, fmt, io, time::Duration};

use bytes::Bytes;
use napbox_protocol::{
    frame::Tag,
    journal::{Entry, Query, Stream},
    messages::{LaunchError, Reply, Request, Step, Watch},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Answer, Command, CommandId, Connection, Event, Exit, Input, Link, Output, connection::Frames,
    unexpected,
};
use crate::{
    budget::{Account, UNCOUNTED},
    error::{Error, ErrorKind, Result},
    notice::Notices,
    spec::Size,
};

const DEFAULT_MAX_OUTPUT: Size = Size::mib(1);
/// What the buffers on the way of a busy stream take.
const STREAM_BUFFERS: usize = 1 << 20;

/// A command's events as they happen. Dropping the one that started the command cancels it.
pub struct Process {
    canceller: Canceller,
    source: Source,
    /// Events that come before any more of the source's.
    ready: VecDeque<Event>,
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
    /// Who hears what a filtered network's proxy refused while it ran.
    pub(crate) notices: Option<Notices>,
    helpers: Vec<AbortOnDropHandle<()>>,
}

/// Where further events come from.
enum Source {
    Keeper(Frames),
    /// The connection has ended before the command's end was heard.
    Journal,
    Nowhere,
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
        self.link
            .ask(&Request::Kill(self.id.0, None))
            .await
            .map(drop)
    }
}

impl Process {
    /// Has what it collects charged to `account`, and the proxy's refusals told to `notices`.
    pub(crate) fn on_behalf_of(mut self, account: &Account, notices: &Notices) -> Self {
        self.account = account.clone();
        self.notices = Some(notices.clone());
        self
    }

    fn new(link: &Link, id: CommandId) -> Self {
        Self {
            canceller: Canceller {
                link: link.clone(),
                id,
            },
            source: Source::Nowhere,
            ready: VecDeque::new(),
            input: None,
            offset: 0,
            follow: true,
            terminal: false,
            cancel_on_drop: false,
            max_output: DEFAULT_MAX_OUTPUT,
            report: Vec::new(),
            uncharged: STREAM_BUFFERS,
            account: Account::default(),
            notices: None,
            helpers: Vec::new(),
        }
    }

    /// `None` means that the watchdog cannot take the command, which has certainly not run.
    pub(crate) async fn start(link: &Link, command: &Command) -> Result<Option<Started>> {
        let (info, launch) = command.encode()?;
        let mut process = Self::new(link, CommandId(info.id));
        let Some(Answer { reply, connection }) = link.ask_for_work(&Request::Exec(info)).await?
        else {
            return Ok(None);
        };
        let Reply::Accepted(hard_left) = reply else {
            return Err(unexpected(&reply));
        };
        let Connection { mut frames, writer } = connection;
        let mut input = Input::new(writer);
        process.cancel_on_drop = true;
        // A watchdog that cannot fork has already hung up, and its reply says so.
        let _ = input.send(&launch).await;
        match frames.message().await? {
            Some(Reply::Started { terminal }) => process.terminal = terminal,
            Some(Reply::NotStarted(error)) => return Err(not_started(error, command)),
            Some(other) => return Err(unexpected(&other)),
            None => return Err(lost()),
        }
        process.source = Source::Keeper(frames);
        process.cancel_on_drop = !command.launch.detached;
        process.max_output = command.max_output.unwrap_or(DEFAULT_MAX_OUTPUT);
        match command.input.clone() {
            Some(bytes) => process.spawn_helper(async move {
                if input.write(&bytes).await.is_ok() {
                    let _ = input.close().await;
                }
            }),
            None => process.input = Some(input),
        }
        if let Some(token) = command.cancel.clone() {
            let canceller = process.canceller();
            process.spawn_helper(async move {
                token.cancelled().await;
                let _ = canceller.cancel().await;
            });
        }
        Ok(Some(Started { process, hard_left }))
    }

    fn spawn_helper(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        self.helpers
            .push(AbortOnDropHandle::new(tokio::spawn(work)));
    }

    /// Reads a command that anyone started: from its keeper while that lives, else from the
    /// journal.
    pub(crate) async fn watch(link: &Link, watch: Watch) -> Result<Self> {
        let mut process = Self::new(link, CommandId(watch.id));
        process.offset = watch.offset;
        process.follow = watch.follow;
        if !process.reconnect().await? {
            let message = format!("no command {} is known", process.id());
            return Err(Error::new(ErrorKind::NotFound, message).fix(
                "`napbox ps NAME` lists those that run, and the latest 64 that nobody saw end",
            ));
        }
        Ok(process)
    }

    /// Goes on from the offset. Returns whether the keeper or the journal knows of the command.
    async fn reconnect(&mut self) -> Result<bool> {
        let Canceller {
            link,
            id: CommandId(id),
        } = self.canceller.clone();
        let watch = Watch {
            id,
            offset: self.offset,
            follow: self.follow,
        };
        match link.ask(&Request::Watch(watch)).await? {
            Some(Answer {
                reply: Reply::Started { terminal },
                connection,
            }) => {
                self.terminal = terminal;
                self.source = Source::Keeper(connection.frames);
                self.input = Some(Input::new(connection.writer));
                return Ok(true);
            }
            Some(Answer {
                reply: Reply::UnknownCommand,
                ..
            })
            | None => {}
            Some(other) => return Err(unexpected(&other.reply)),
        }
        let Some(entry) = link.history(Query::One(id)).await?.pop() else {
            return Ok(false);
        };
        self.replay(entry)?;
        Ok(true)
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
        let mut input = self.input.take()?;
        // One who only watches must not end the input of another's command by leaving.
        input.closes_on_drop = self.cancel_on_drop;
        Some(input)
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
        while self.ready.is_empty() {
            match &mut self.source {
                Source::Keeper(frames) => match frames.next().await? {
                    Some(frame) if frame.tag == Tag::Stdout => {
                        self.ready.push_back(Event::Stdout(frame.payload))
                    }
                    Some(frame) if frame.tag == Tag::Stderr => {
                        self.ready.push_back(Event::Stderr(frame.payload))
                    }
                    Some(frame) => self.take_reply(frame.decode()?)?,
                    None => self.source = Source::Journal,
                },
                Source::Journal => match Box::pin(self.reconnect()).await {
                    Ok(true) => {}
                    Ok(false) => return Err(lost()),
                    Err(error) => return Err(lost().caused_by(error)),
                },
                Source::Nowhere => return Ok(None),
            }
        }
        let event = self.ready.pop_front();
        match &event {
            Some(Event::Stdout(bytes) | Event::Stderr(bytes)) => {
                self.offset = self.offset.saturating_add(bytes.len() as u64);
            }
            Some(Event::Gap(missed)) => self.offset = self.offset.saturating_add(*missed),
            Some(Event::Exit(_)) => self.cancel_on_drop = false,
            None => {}
        }
        Ok(event)
    }

    fn take_reply(&mut self, reply: Reply) -> Result<()> {
        match reply {
            Reply::Gap(resume) => self
                .ready
                .push_back(Event::Gap(resume.saturating_sub(self.offset))),
            Reply::Refused(refusals) => {
                if let Some(notices) = self.notices.take() {
                    refusals.iter().for_each(|refusal| notices.warn(refusal));
                }
            }
            Reply::Exited { exit, output_open } => {
                self.ready
                    .push_back(Event::Exit(Exit::reported(&exit, output_open)));
                self.source = Source::Nowhere;
                // A trap may have written it although the code was cut short.
                if exit.cause.is_none() {
                    self.report = exit.report;
                }
            }
            Reply::Done => self.source = Source::Nowhere,
            other => return Err(unexpected(&other)),
        }
        Ok(())
    }

    /// Queues what the journal has beyond the offset.
    fn replay(&mut self, entry: Entry) -> Result<()> {
        if entry.exit.is_none() && self.follow {
            return Err(lost());
        }
        self.source = Source::Nowhere;
        if entry.offset > self.offset {
            self.ready.push_back(Event::Gap(entry.offset - self.offset));
        }
        let mut seen =
            usize::try_from(self.offset.saturating_sub(entry.offset)).unwrap_or(usize::MAX);
        for (stream, bytes) in entry.output {
            let bytes = Bytes::from(bytes.into_vec());
            let fresh = bytes.slice(seen.min(bytes.len())..);
            seen = seen.saturating_sub(bytes.len());
            match stream {
                _ if fresh.is_empty() => {}
                Stream::Stdout => self.ready.push_back(Event::Stdout(fresh)),
                Stream::Stderr => self.ready.push_back(Event::Stderr(fresh)),
            }
        }
        if let Some(exit) = &entry.exit {
            self.ready
                .push_back(Event::Exit(Exit::reported(exit, entry.output_open)));
        }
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

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process")
            .field("id", &self.id())
            .field("offset", &self.offset)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

fn lost() -> Error {
    let message =
        "the command was lost: its sandbox went away before it ended, and it may have run in part";
    Error::new(ErrorKind::Lost, message).fix(
        "`napbox ls` says why a named sandbox stopped; under gVisor, \
         running out of --memory or --pids does this",
    )
}

/// The numbers are Linux's, whatever the host is.
fn not_started(error: LaunchError, command: &Command) -> Error {
    const ENOENT: i32 = 2;
    const E2BIG: i32 = 7;
    const EAGAIN: i32 = 11;
    let program = command.program_name();
    let cause = io::Error::from_raw_os_error(error.errno);
    match (error.step, error.errno) {
        (Step::Exec, ENOENT) => Error::new(
            ErrorKind::CommandNotFound,
            format!("{program}: command not found in the sandbox"),
        ),
        (Step::Exec, E2BIG) => Error::new(
            ErrorKind::CommandNotRunnable,
            format!("{program}: the arguments are too long"),
        )
        .fix("keep each under 128 KiB and a shell line under 1 MiB, and pass more in a file"),
        (Step::Exec, _) => Error::new(
            ErrorKind::CommandNotRunnable,
            format!("{program}: cannot be executed: {cause}"),
        ),
        (Step::Chdir, _) => Error::new(
            ErrorKind::NotStarted,
            format!("cannot enter {}: {cause}", command.working_folder()),
        )
        .fix("give --cwd a folder that exists in the sandbox"),
        (Step::Fork, EAGAIN) => Error::new(
            ErrorKind::NotStarted,
            "cannot start the command: the sandbox is at its pids limit",
        )
        .fix("end some with `napbox kill`, or raise it with `napbox update NAME --pids N`"),
        _ => Error::new(
            ErrorKind::NotStarted,
            format!("cannot start the command: {cause}"),
        ),
    }
}
