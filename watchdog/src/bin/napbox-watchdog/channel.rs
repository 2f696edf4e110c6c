//! Small messages between PID 1 and a child, each with an optional client connection. Neither side
//! ever waits.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use napbox_protocol::frame;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Serialize, de::DeserializeOwned};

pub struct Channel(OwnedFd);

pub struct Received<T> {
    pub message: T,
    pub client: Option<UnixStream>,
}

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        Ok((Self(near), Self(far)))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn send(&self, message: &impl Serialize, client: Option<&UnixStream>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let fds = client.map(AsFd::as_fd);
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fds.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fds.as_slice()));
        }
        net::sendmsg(
            &self.0,
            &[IoSlice::new(&frame::encode(message))],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Option<Received<T>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [0; 64];
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let read = net::recvmsg(&self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
            .ok()?
            .bytes;
        let client = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next().map(UnixStream::from),
            _ => None,
        });
        Some(Received {
            message: frame::decode(&bytes[..read]).ok()?,
            client,
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sends a client one reply. It fits the empty buffer of a fresh connection, and a client that has
/// left needs none.
pub fn reply(client: &UnixStream, reply: &impl Serialize) {
    let _ = net::send(client, &frame::message(reply), SendFlags::NOSIGNAL);
}

/// For a non-blocking connection whose peer sends nothing, so that anything readable is the end.
pub fn has_hung_up(mut peer: &UnixStream) -> bool {
    !peer
        .read(&mut [0])
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}
