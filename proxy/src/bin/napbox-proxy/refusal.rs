//! Why a request went nowhere, as the client and the sandbox's user are told.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use http_body_util::{Either, Full};
use hyper::{Response, StatusCode, ext::ReasonPhrase};
use napbox_proxy::config::{REFUSED, SHARED};
use rustix::fs::{Mode, OFlags};

use crate::forward::Body;

const MAX_LOG: u64 = 64 << 10;

pub enum Refusal {
    Malformed(&'static str),
    /// Holds what was refused, and the way out.
    Forbidden(String),
    Unreachable(io::Error),
    /// The server closed a connection that had been idle. Clients know what to do when theirs is
    /// closed likewise.
    HungUp,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

impl From<hyper::Error> for Refusal {
    fn from(error: hyper::Error) -> Self {
        Self::Unreachable(io::Error::other(error))
    }
}

impl Refusal {
    /// An error ends the client's connection with no answer.
    pub fn into_response(self) -> io::Result<Response<Body>> {
        let (status, reason) = match self {
            Self::Malformed(problem) => (StatusCode::BAD_REQUEST, problem.to_owned()),
            Self::Unreachable(error) => (
                StatusCode::BAD_GATEWAY,
                format!("cannot reach the host: {error}"),
            ),
            Self::Forbidden(reason) => {
                log(&reason);
                (StatusCode::FORBIDDEN, reason)
            }
            Self::HungUp => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        let mut response = Response::new(Either::Right(Full::from(format!("napbox: {reason}\n"))));
        *response.status_mut() = status;
        // Clients show at most the status line of a failed CONNECT, so the reason goes there too.
        if let Ok(phrase) = ReasonPhrase::try_from(format!("napbox: {reason}")) {
            response.extensions_mut().insert(phrase);
        }
        Ok(response)
    }
}

/// The controller shows these lines after a command. A log that cannot be written changes no
/// verdict.
pub fn log(reason: &str) {
    let append = || {
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let mut log = File::from(rustix::fs::open(
            Path::new(SHARED).join(REFUSED),
            flags,
            Mode::from_raw_mode(0o660),
        )?);
        if log.metadata()?.len() > MAX_LOG {
            log.set_len(0)?;
        }
        log.write_all(format!("{reason}\n").as_bytes())
    };
    let _ = append();
}
