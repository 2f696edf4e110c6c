//! Joining this process's input, output and signals to a command's.

use std::{
    io::{self, Read},
    os::fd::AsFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::FutureExt;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    console::{Console, OWN_FAILURE, PIPE_CLOSED, warn},
    terminal::{self, RawMode},
};
use crate::{
    CancellationToken, Error, Event, Output, Ran, Result, Size,
    service::{Execution, Feed},
};

/// How long a cancelled command gets to report its end before this process leaves without it.
const LAST_WORDS: Duration = Duration::from_secs(3);
/// Ctrl-\, which leaves an attached terminal.
const DETACH_KEY: u8 = 0x1c;

/// Ctrl-C and its like, as a cancellation.
pub struct Interrupt {
    token: CancellationToken,
    /// The status to exit with, once one has come.
    status: Arc<OnceLock<i32>>,
}

impl Interrupt {
    pub fn watch() -> Result<Self> {
        let interrupt = Self {
            token: CancellationToken::new(),
            status: Arc::default(),
        };
        for kind in [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::hangup(),
            SignalKind::quit(),
        ] {
            let mut signals = signal(kind).map_err(|error| Error::io("trap signals", &error))?;
            let token = interrupt.token();
            let status = interrupt.status.clone();
            tokio::spawn(async move {
                signals.recv().await;
                let status = *status.get_or_init(|| 128 + kind.as_raw_value());
                token.cancel();
                // The main thread may be stuck writing to a reader that has stalled.
                tokio::time::sleep(LAST_WORDS).await;
                leave(status)
            });
        }
        Ok(interrupt)
    }

    pub fn token(&self) -> CancellationToken {
        self.token.clone()
    }

    /// Does `work`, or drops it and exits if a signal comes first.
    pub async fn or<T>(&self, work: impl Future<Output = T>) -> T {
        self.token
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| leave(self.status.get().copied().unwrap_or(130)))
    }
}

fn leave(status: i32) -> ! {
    terminal::restore();
    std::process::exit(status)
}

pub struct Session<'a> {
    pub console: Console,
    /// There is none for a command that is only being watched.
    pub interrupt: Option<&'a Interrupt>,
    pub cap: Option<Size>,
    /// Whether standard input goes to the command.
    pub interactive: bool,
}

impl Session<'_> {
    /// Carries the command to its end, and returns the status to exit with.
    pub async fn carry(&self, mut events: Box<dyn Execution>) -> Result<i32> {
        let is_terminal = events.has_terminal() && self.interactive;
        // An attached terminal needs restoring on a signal too.
        let attached = (is_terminal && self.interrupt.is_none())
            .then(Interrupt::watch)
            .transpose()?
            .map(|it| it.token());
        let raw_mode = is_terminal.then(RawMode::enter);
        let feed = self.interactive.then(|| events.take_input()).flatten();
        let _feeder = feed.map(|feed| {
            AbortOnDropHandle::new(tokio::spawn(pass_input(feed, is_terminal, attached)))
        });
        let mut output = Output::default();
        let cap = self.cap.unwrap_or(Size::mib(1)).as_usize();
        let mut closed = false;
        while let Some(event) = events.next().await? {
            if self.console.json || matches!(event, Event::Exit(_)) {
                output.record(event, cap);
            } else if !closed && !self.show(&event)? {
                let Some(interrupt) = self.interrupt else {
                    return Ok(PIPE_CLOSED);
                };
                closed = true;
                interrupt.status.get_or_init(|| PIPE_CLOSED);
                interrupt.token.cancel();
            }
        }
        drop(raw_mode);
        let exit = output.exit.clone();
        let interrupted = self.interrupt.and_then(|it| it.status.get().copied());
        if let Some(explanation) = exit.explanation().filter(|_| interrupted.is_none()) {
            warn(explanation);
        }
        if exit.output_open && !self.console.json {
            warn(
                "a process that the command left running still holds its output; \
                 what it writes from now on is not shown",
            );
        }
        let fetched = events.finish().await?;
        for (path, reason) in &fetched.missing {
            warn(&format!("no output {path}: {reason}"));
        }
        let status = if exit.status() == 0 && fetched.has_lost_any() {
            OWN_FAILURE
        } else {
            exit.status()
        };
        self.console.result(&Ran { output, fetched }, String::new);
        Ok(interrupted.unwrap_or(status))
    }

    /// Returns whether anyone still reads.
    pub fn show(&self, event: &Event) -> Result<bool> {
        let written = match event {
            Event::Stdout(bytes) => write_all(io::stdout(), bytes),
            Event::Stderr(bytes) => write_all(io::stderr(), bytes),
            Event::Gap(missed) => {
                warn(&format!("{missed} bytes of output are no longer kept"));
                Ok(())
            }
            Event::Exit(_) => Ok(()),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written
                .map(|()| true)
                .map_err(|error| Error::io("write the output", &error)),
        }
    }
}

/// Unbuffered, and patient with a descriptor that another program has made non-blocking.
fn write_all(sink: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&sink, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// Standard input can only be read by blocking, so a thread of its own does that.
fn read_input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(2);
    if terminal::input_is_readable() {
        std::thread::spawn(move || {
            let mut buffer = vec![0; 128 << 10];
            loop {
                match io::stdin().read(&mut buffer) {
                    Ok(read @ 1..) if sender.blocking_send(buffer[..read].to_vec()).is_ok() => {}
                    Err(error)
                        if matches!(
                            error.kind(),
                            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                        ) =>
                    {
                        let _ = poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None);
                    }
                    _ => return,
                }
            }
        });
    }
    receiver
}

/// `attached` is there when the command is another's, and is to be left running.
async fn pass_input(
    mut feed: Box<dyn Feed>,
    is_terminal: bool,
    attached: Option<CancellationToken>,
) {
    let mut input = read_input();
    let mut resizes = is_terminal
        .then(|| signal(SignalKind::window_change()).ok())
        .flatten();
    let mut listens = attached.is_none() || feed.resize(terminal::size()).await.is_ok();
    let mut at_line_start = true;
    while listens {
        listens = tokio::select! {
            bytes = input.recv() => match bytes {
                Some(bytes) if attached.is_some() && bytes.contains(&DETACH_KEY) => leave(0),
                Some(bytes) => {
                    at_line_start = bytes.ends_with(b"\n");
                    feed.write(&bytes).await.is_ok()
                }
                None => break,
            },
            Some(()) = async { attached.as_ref()?.cancelled().map(Some).await } => leave(130),
            Some(()) = async { resizes.as_mut()?.recv().await } => feed.resize(terminal::size()).await.is_ok(),
        };
    }
    // On a terminal, the end of input is Ctrl-D at the start of a line.
    if is_terminal && attached.is_none() {
        let _ = feed
            .write(if at_line_start { b"\x04" } else { b"\x04\x04" })
            .await;
    }
    let _ = feed.close().await;
}
