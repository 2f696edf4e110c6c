//! Writing to a command.

use std::{fmt, io};

use napbox_protocol::{
    frame::{self, CHUNK},
    messages::{self, TerminalSize},
};
use tokio::{io::AsyncWriteExt, net::unix::OwnedWriteHalf};

use super::connection::send_input;

/// A command's standard input. Dropping it ends the input, as [`Input::close`] does.
pub struct Input {
    writer: Option<OwnedWriteHalf>,
    /// Set once it has been handed out. Until then the command's reader decides when all ends.
    pub(super) closes_on_drop: bool,
}

impl Input {
    pub(super) fn new(writer: OwnedWriteHalf) -> Self {
        Self {
            writer: Some(writer),
            closes_on_drop: false,
        }
    }

    /// Writes all of `bytes`, as fast as the command reads. Fails once the command has ended.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(CHUNK) {
            // Nothing may follow half a frame, which a cancelled write leaves.
            let closes_on_drop = std::mem::take(&mut self.closes_on_drop);
            send_input(self.writer()?, chunk).await?;
            self.closes_on_drop = closes_on_drop;
        }
        Ok(())
    }

    /// Tells the command's terminal its new size.
    pub async fn resize(&mut self, size: TerminalSize) -> io::Result<()> {
        self.send(&frame::message(&messages::Input::Resize(size)))
            .await
    }

    /// Ends the input.
    pub async fn close(mut self) -> io::Result<()> {
        self.closes_on_drop = false;
        self.send(&frame::message(&messages::Input::CloseStdin))
            .await
    }

    pub(super) async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.writer()?.write_all(frame).await
    }

    fn writer(&mut self) -> io::Result<&mut OwnedWriteHalf> {
        self.writer
            .as_mut()
            .ok_or(io::ErrorKind::NotConnected.into())
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        let Some(writer) = self.writer.take() else {
            return;
        };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if self.closes_on_drop => drop(runtime.spawn(Self::new(writer).close())),
            _ => {
                if self.closes_on_drop {
                    let _ = writer.try_write(&frame::message(&messages::Input::CloseStdin));
                }
                // Shutting this half down would tell the watchdog that the whole client has gone.
                writer.forget();
            }
        }
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").finish_non_exhaustive()
    }
}
