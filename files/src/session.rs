//! The serving end of [`napbox_protocol::files`], on a blocking stream.

use std::io::{self, BufRead, BufReader, BufWriter, IoSlice, Read, Seek, SeekFrom, Write};

use napbox_protocol::{
    files::{Action, FileEntry, FileReply, Operation},
    frame::{self, CHUNK, HEADER_LEN, Tag},
};

use crate::{Attributes, Glob, Packer, View};

/// How many entries go into one message.
const BATCH: usize = 512;
/// The most that an exclusive write may hold, as it is made in one step from memory.
const MAX_EXCLUSIVE: u64 = 64 << 20;

/// One client's calls.
pub struct Session<R, W: Write> {
    source: BufReader<R>,
    output: BufWriter<Output<W>>,
}

impl<R: Read, W: Write> Session<R, W> {
    /// Neither end need be buffered.
    pub fn new(source: R, sink: W) -> Self {
        Self {
            source: BufReader::with_capacity(CHUNK, source),
            output: BufWriter::with_capacity(CHUNK, Output { sink }),
        }
    }

    /// Reads the next call.
    pub fn receive(&mut self) -> io::Result<Operation> {
        let mut payload = Vec::new();
        frame::read(&mut self.source, &mut payload)?;
        frame::decode(&payload)
    }

    /// Does all of a call but to say how it went.
    pub fn perform(&mut self, view: &View, operation: &Operation) -> io::Result<()> {
        let path = &operation.path;
        let mut input = Input {
            source: &mut self.source,
            left: 0,
            has_ended: false,
        };
        match &operation.action {
            Action::Read { offset } => {
                let (mut file, entry) = view.open(path)?;
                let capacity =
                    usize::try_from(entry.size).map_or(CHUNK, |size| size.clamp(4096, CHUNK));
                file.seek(SeekFrom::Start(*offset))?;
                self.send(&FileReply::Entries(vec![entry]))?;
                pour(
                    &mut BufReader::with_capacity(capacity, file),
                    &mut self.output,
                )
            }
            Action::Write {
                mode,
                exclusive: true,
                ..
            } => {
                let mut bytes = Vec::new();
                if input.take(MAX_EXCLUSIVE).read_to_end(&mut bytes)? as u64 == MAX_EXCLUSIVE {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                let attributes = Attributes {
                    mode: *mode,
                    modified: None,
                };
                view.with_place(path, |at| view.placer.create_file(at, &bytes, attributes))
            }
            Action::Write { mode, length, .. } => {
                if let (Some(quota), Some(length)) = (&view.placer.quota, length) {
                    quota.reserve(*length)?;
                }
                let mut file = view.begin_file(path, *mode)?;
                pour(&mut input, &mut file)?;
                file.finish()
            }
            Action::Stat => self.send(&FileReply::Entries(vec![view.stat(path)?])),
            Action::List { glob, recursive } => {
                let glob = glob.as_deref().map(Glob::new).transpose()?;
                let mut batch: Vec<FileEntry> = Vec::new();
                view.list(path, glob.as_ref(), *recursive, |entry| {
                    batch.push(entry);
                    if batch.len() < BATCH {
                        return Ok(());
                    }
                    self.send(&FileReply::Entries(std::mem::take(&mut batch)))
                })?;
                self.send(&FileReply::Entries(batch))
            }
            Action::MakeFolder { mode } => view.make_folder(path, *mode),
            Action::Symlink { target } => view.symlink(path, target),
            Action::Rename { to } => view.rename(path, to),
            Action::Remove => view.remove(path),
            Action::Pack { glob, sparse } => {
                let glob = glob.as_deref().map(Glob::new).transpose()?;
                let mut packer = Packer::new(&mut self.output).sparse(*sparse);
                view.pack(path, glob.as_ref(), &mut packer)?;
                packer.finish()
            }
            Action::Unpack { top } => view.unpack(path, top.as_deref(), input),
        }
    }

    /// Says how a call went. After a failure the rest of its input is unread, so no call can
    /// follow.
    pub fn conclude(&mut self, result: io::Result<()>) -> io::Result<()> {
        let Err(error) = result else {
            return self.send(&FileReply::Done);
        };
        // Past the buffer, so that a call that fails at once has sent nothing else.
        self.output
            .get_mut()
            .sink
            .write_all(&frame::message(&FileReply::Failed(error.into())))?;
        Err(io::ErrorKind::ConnectionAborted.into())
    }

    /// Serves one call.
    pub fn serve(&mut self, view: &View) -> io::Result<()> {
        let operation = self.receive()?;
        let result = self.perform(view, &operation);
        self.conclude(result)
    }

    fn send(&mut self, reply: &FileReply) -> io::Result<()> {
        self.output.flush()?;
        self.output.get_mut().sink.write_all(&frame::message(reply))
    }
}

/// Unlike [`io::copy`], this passes on whole buffers.
fn pour(source: &mut impl BufRead, sink: &mut impl Write) -> io::Result<()> {
    while let bytes @ [_, ..] = source.fill_buf()? {
        sink.write_all(bytes)?;
        let length = bytes.len();
        source.consume(length);
    }
    Ok(())
}

/// The bytes of a call's input frames. A stream that ends before the empty frame is an error.
struct Input<'a, R> {
    source: &'a mut BufReader<R>,
    /// Of the current frame.
    left: usize,
    has_ended: bool,
}

impl<R: Read> BufRead for Input<'_, R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let cut_short = || io::Error::new(io::ErrorKind::InvalidInput, "the upload was cut short");
        if self.left == 0 && !self.has_ended {
            let mut header = [0; HEADER_LEN];
            self.source
                .read_exact(&mut header)
                .map_err(|_| cut_short())?;
            self.left = frame::parse_header(header)?.1;
            self.has_ended = self.left == 0;
        }
        if self.has_ended {
            return Ok(&[]);
        }
        match self.source.fill_buf()? {
            [] => Err(cut_short()),
            bytes => Ok(&bytes[..bytes.len().min(self.left)]),
        }
    }

    fn consume(&mut self, amount: usize) {
        self.source.consume(amount);
        self.left -= amount;
    }
}

impl<R: Read> Read for Input<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(buffer)?;
        self.consume(read);
        Ok(read)
    }
}

/// Sends what is written as output frames.
struct Output<W> {
    sink: W,
}

impl<W: Write> Write for Output<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let payload = &bytes[..bytes.len().min(CHUNK)];
        let header = frame::header(Tag::Stdout, payload.len());
        let mut parts = &mut [IoSlice::new(&header), IoSlice::new(payload)][..];
        while !parts.is_empty() {
            let written = self.sink.write_vectored(parts)?;
            IoSlice::advance_slices(&mut parts, written);
        }
        Ok(payload.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
