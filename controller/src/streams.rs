//! Streams of bytes, and the threads that do blocking work on them.

use std::io::{self, BufRead, BufWriter, Read, Write};

use async_stream::try_stream;
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream::BoxStream};
use napbox_protocol::frame::CHUNK;
use tokio::sync::{mpsc, oneshot};

use crate::error::{Error, ErrorKind, Result};

/// Bytes on their way. If an error ends them, they are not whole.
pub(crate) type Chunks = BoxStream<'static, Result<Bytes>>;

/// How many chunks may wait between a thread and its stream.
const IN_FLIGHT: usize = 2;

pub(crate) fn once(bytes: impl Into<Bytes>) -> Chunks {
    futures_util::stream::iter([Ok(bytes.into())]).boxed()
}

/// Keeps `guard` for as long as the chunks.
pub(crate) fn holding(chunks: Chunks, guard: impl Send + 'static) -> Chunks {
    chunks
        .inspect(move |_| {
            let _ = &guard;
        })
        .boxed()
}

/// Runs file work that may take long off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let joined = tokio::task::spawn_blocking(work).await;
    joined.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?
}

/// The same for work that waits on a client, and so could use up the threads that all others share.
/// It starts at once, and not when it is awaited.
pub(crate) fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send {
    let (sender, receiver) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
    async move {
        thread.map_err(|error| Error::io("start a thread", &error))?;
        receiver
            .await
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?
    }
}

/// What `write` writes, on a thread of its own. Dropping the chunks makes its next write fail.
pub(crate) fn from_writer(
    write: impl FnOnce(&mut BufWriter<Sink>) -> Result<()> + Send + 'static,
) -> Chunks {
    let (sender, mut receiver) = mpsc::channel(IN_FLIGHT);
    Box::pin(try_stream! {
        let written = on_own_thread(move || {
            let mut sink = BufWriter::with_capacity(CHUNK / 2, Sink(sender));
            let written = write(&mut sink).and_then(|()| sink.flush().map_err(|error| Error::io("send", &error)));
            // After a failure, what is left could pass for the end of an archive.
            drop(sink.into_parts());
            written
        });
        while let Some(bytes) = receiver.recv().await {
            yield bytes;
        }
        written.await?;
    })
}

/// What `source` gives. `doing` names the reading in an error.
pub(crate) fn from_reader(mut source: impl Read + Send + 'static, doing: String) -> Chunks {
    from_writer(move |sink| {
        let mut buffer = vec![0; CHUNK];
        let mut pass_on = || -> io::Result<()> {
            while let read @ 1.. = source.read(&mut buffer)? {
                sink.get_mut().write_all(&buffer[..read])?;
            }
            Ok(())
        };
        pass_on().map_err(|error| Error::io(&doing, &error))
    })
}

pub(crate) struct Sink(mpsc::Sender<Bytes>);

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        self.0
            .blocking_send(Bytes::copy_from_slice(chunk))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Has `read` read the chunks, on a thread of its own. If they fail, theirs is the error.
pub(crate) async fn into_reader<T: Send + 'static>(
    mut chunks: Chunks,
    read: impl FnOnce(Source) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel(IN_FLIGHT);
    let result = on_own_thread(move || {
        read(Source {
            receiver,
            rest: Bytes::new(),
            has_ended: false,
        })
    });
    let feed = async move {
        loop {
            let next = tokio::select! {
                next = chunks.next() => next.transpose()?,
                () = sender.closed() => return Ok(()),
            };
            let is_last = next.is_none();
            if sender.send(next).await.is_err() || is_last {
                return Ok(());
            }
        }
    };
    let (fed, result): (Result<()>, _) = tokio::join!(feed, result);
    fed?;
    result
}

/// Writes all the chunks to `sink`. `doing` names the writing in an error.
pub(crate) async fn into_writer(
    chunks: Chunks,
    mut sink: impl Write + Send + 'static,
    doing: String,
) -> Result<()> {
    into_reader(chunks, move |mut source| {
        let mut pass_on = || -> io::Result<()> {
            while let bytes @ [_, ..] = source.fill_buf()? {
                sink.write_all(bytes)?;
                source.rest.clear();
            }
            sink.flush()
        };
        pass_on().map_err(|error| Error::io(&doing, &error))
    })
    .await
}

/// Chunks as a reader. Only a `None` is their true end; a sender that just goes has failed.
pub(crate) struct Source {
    receiver: mpsc::Receiver<Option<Bytes>>,
    rest: Bytes,
    has_ended: bool,
}

impl BufRead for Source {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.rest.is_empty() && !self.has_ended {
            match self
                .receiver
                .blocking_recv()
                .ok_or(io::ErrorKind::ConnectionAborted)?
            {
                Some(bytes) => self.rest = bytes,
                None => self.has_ended = true,
            }
        }
        Ok(&self.rest)
    }

    fn consume(&mut self, amount: usize) {
        self.rest.advance(amount);
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(buffer)?;
        self.consume(read);
        Ok(read)
    }
}
