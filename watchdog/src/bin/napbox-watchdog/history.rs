//! The child that sends a client the journal.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use napbox_protocol::{
    control::CONTROL,
    frame,
    journal::{self, Query},
    messages::Reply,
};

/// A client that reads nothing for this long has its place under the pids limit taken away.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn send(mut client: &UnixStream, query: Query) -> io::Result<()> {
    client.set_nonblocking(false)?;
    client.set_write_timeout(Some(PATIENCE))?;
    for entry in journal::find(Path::new(CONTROL), query) {
        client.write_all(&frame::message(&Reply::Entry(entry.into())))?;
    }
    client.write_all(&frame::message(&Reply::Done))
}
