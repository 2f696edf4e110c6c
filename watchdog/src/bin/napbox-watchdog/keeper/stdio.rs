//! The keeper's ends of a command's pipes or terminal.

use std::{fs::File, io, os::fd::OwnedFd, time::Duration};

use napbox_protocol::{
    frame::CHUNK,
    journal::Stream,
    messages::{Launch, TerminalSize},
    outbox::Outbox,
    poller::{Interest, Poller},
};
use rustix::{
    buffer::spare_capacity,
    io::{Errno, ioctl_fionbio, ioctl_fionread},
    pipe::{PipeFlags, fcntl_setpipe_size, pipe_with},
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};

use super::mask::Masker;

/// The size that the kernel gives a new pipe.
const SMALL_PIPE: usize = 64 << 10;

pub struct Stdio {
    input: Option<OwnedFd>,
    backlog: Outbox,
    /// Whether the input closes once the backlog is written.
    input_ended: bool,
    outputs: [Option<OwnedFd>; 2],
    maskers: [Masker; 2],
    terminal: bool,
}

impl Stdio {
    /// Also returns the command's ends: standard input, output and error.
    pub fn open(launch: &Launch) -> io::Result<(Self, [OwnedFd; 3])> {
        let (input, outputs, ends) = if let Some(size) = launch.terminal {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = pty::openpt(flags)?;
            pty::unlockpt(&master)?;
            resize(&master, size);
            let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
            (
                Some(master.try_clone()?),
                [Some(master), None],
                [slave.try_clone()?, slave.try_clone()?, slave],
            )
        } else {
            let pipe = || pipe_with(PipeFlags::CLOEXEC);
            let (stdout, to_stdout) = pipe()?;
            let (stderr, to_stderr) = pipe()?;
            let (stdin, to_stdin) = match launch.stdin {
                true => pipe().map(|(read, write)| (read, Some(write)))?,
                false => (File::open("/dev/null")?.into(), None),
            };
            (
                to_stdin,
                [Some(stdout), Some(stderr)],
                [stdin, to_stdout, to_stderr],
            )
        };
        outputs
            .iter()
            .chain([&input])
            .flatten()
            .try_for_each(|fd| ioctl_fionbio(fd, true))?;
        let terminal = launch.terminal.is_some();
        let maskers = [(); 2].map(|()| Masker::new(&launch.secrets));
        Ok((
            Self {
                input,
                backlog: Outbox::default(),
                input_ended: false,
                outputs,
                maskers,
                terminal,
            },
            ends,
        ))
    }

    pub fn is_terminal(&self) -> bool {
        self.terminal
    }

    pub fn output(&self, stream: Stream) -> Option<&OwnedFd> {
        self.outputs[stream as usize].as_ref()
    }

    /// Whether some process can still write to either output.
    pub fn has_writers(&self) -> bool {
        let mut poller = Poller::default();
        for output in self.outputs.iter().flatten() {
            poller.watch(output, Interest::HANG_UP, ());
        }
        poller.wait(Some(Duration::ZERO)).len() < self.outputs.iter().flatten().count()
    }

    /// Reads once, and passes the masked bytes to `keep`. Returns how many were read.
    pub fn read(
        &mut self,
        stream: Stream,
        buffer: &mut Vec<u8>,
        keep: impl FnOnce(&[u8]),
    ) -> usize {
        let Some(output) = self.output(stream) else {
            return 0;
        };
        buffer.clear();
        match rustix::io::read(output, spare_capacity(buffer)) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            // A terminal reports its last close as EIO.
            Ok(0) | Err(_) => self.outputs[stream as usize] = None,
            Ok(read) => {
                // Large pipes come out of a per-user quota, so only a command that fills its own
                // gets one.
                if read == SMALL_PIPE {
                    let _ = fcntl_setpipe_size(output, CHUNK);
                }
                keep(&self.maskers[stream as usize].push(buffer));
            }
        }
        buffer.len()
    }

    /// Reads what has been written so far, but does not chase a background process that keeps
    /// writing.
    pub fn drain(&mut self, stream: Stream, buffer: &mut Vec<u8>, mut keep: impl FnMut(&[u8])) {
        // A terminal does not count what is still on its way through the line discipline.
        let waiting = self
            .output(stream)
            .and_then(|output| usize::try_from(ioctl_fionread(output).ok()?).ok());
        let mut left = if self.terminal {
            CHUNK
        } else {
            waiting.unwrap_or(0)
        };
        while left > 0 {
            match self.read(stream, buffer, &mut keep) {
                0 => break,
                read => left = left.saturating_sub(read),
            }
        }
        keep(&self.maskers[stream as usize].finish());
    }

    /// The input, while it has not taken all that was sent.
    pub fn blocked_input(&self) -> Option<&OwnedFd> {
        self.input.as_ref().filter(|_| !self.backlog.is_empty())
    }

    /// Input that nobody reads any more is dropped.
    pub fn write_input(&mut self, bytes: &[u8]) {
        self.input
            .take_if(|input| self.backlog.send(&*input, &[], bytes).is_err());
    }

    pub fn flush_input(&mut self, hung_up: bool) {
        self.input.take_if(|input| {
            hung_up
                || self.backlog.flush(&*input).is_err()
                || (self.input_ended && self.backlog.is_empty())
        });
    }

    /// A terminal has no end of input, and stays open for whoever attaches next.
    pub fn close_input(&mut self) {
        self.input_ended = !self.terminal;
        self.flush_input(false);
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Some(master) = self.input.as_ref().filter(|_| self.terminal) {
            resize(master, size);
        }
    }
}

fn resize(master: &OwnedFd, size: TerminalSize) {
    let _ = tcsetwinsize(
        master,
        Winsize {
            ws_row: size.rows,
            ws_col: size.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    );
}
