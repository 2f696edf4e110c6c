//! The one error type: a kind for programs, a message for people, and the way out where one is
//! known.

use std::{fmt::Display, io, sync::Arc};

use serde::{Deserialize, Serialize};

/// The result of any napbox call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of napbox's own. A command that ran and failed is a result, not an error.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
pub struct Error {
    /// What kind of failure it is.
    #[serde(rename = "code")]
    pub kind: ErrorKind,
    /// What went wrong.
    pub message: String,
    /// What to do about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    #[serde(skip)]
    source: Option<Cause>,
}

/// Another library's error. Unlike an `Arc`, it shows as itself to whoever downcasts a source.
#[derive(Debug, Clone)]
struct Cause(Arc<dyn std::error::Error + Send + Sync>);

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source.as_ref()?.0)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.fix {
            Some(fix) => write!(f, "{}; {fix}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

/// Errors that say the same are equal, whatever their sources.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message && self.fix == other.fix
    }
}

impl Eq for Error {}

/// The kinds of [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is malformed, or cannot be honoured.
    InvalidInput,
    /// No sandbox, command or file has that name.
    NotFound,
    /// The change would cut off running work.
    Busy,
    /// No container engine answers.
    EngineUnavailable,
    /// The engine refused or failed.
    Engine,
    /// An image could not be pulled or built.
    ImageUnavailable,
    /// A package manager failed.
    InstallFailed,
    /// This host would accept a limit and not enforce it.
    LimitsUnavailable,
    /// The program does not exist in the sandbox. It never ran.
    CommandNotFound,
    /// The program exists and cannot be executed. It never ran.
    CommandNotRunnable,
    /// The command never ran, for another reason.
    NotStarted,
    /// The sandbox vanished under a command that may have started.
    Lost,
    /// The sandbox's watchdog does not answer, or makes no sense.
    Unresponsive,
    /// A path leads out of a [`crate::Workspace`].
    OutsideWorkspace,
    /// The sandbox's user may not do that to the file.
    PermissionDenied,
    /// A call that takes a file has been given a folder.
    IsAFolder,
    /// An input or output is past its size limit.
    TooLarge,
    /// `max_sandboxes` or `min_free_disk` forbids another sandbox.
    HostFull,
    /// Hardware isolation is required, and cannot be had.
    IsolationRequired,
    /// The isolation level that was asked for is not available here.
    IsolationUnavailable,
    /// A server got no key, or a wrong one.
    Unauthorized,
    /// A server's policy forbids the request.
    Forbidden,
    /// A server's queue is full.
    TooManyRequests,
    /// A file on the host could not be read or written.
    Io,
}

impl Error {
    /// An error with no known way out.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            fix: None,
            source: None,
        }
    }

    /// An error of the kind [`ErrorKind::InvalidInput`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An I/O error, as "cannot `doing`: the cause".
    pub fn io(doing: impl Display, error: &io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::FileTooLarge => ErrorKind::TooLarge,
            io::ErrorKind::IsADirectory
            | io::ErrorKind::NotADirectory
            | io::ErrorKind::InvalidFilename
            | io::ErrorKind::AlreadyExists
            | io::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            _ => ErrorKind::Io,
        };
        // An I/O error cannot be cloned.
        let source = match error.raw_os_error() {
            Some(number) => io::Error::from_raw_os_error(number),
            None => io::Error::new(error.kind(), error.to_string()),
        };
        Self::new(kind, format!("cannot {doing}: {error}")).caused_by(source)
    }

    pub(crate) fn caused_by(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self {
            source: Some(Cause(Arc::new(source))),
            ..self
        }
    }

    /// The kind of the I/O error that it comes from.
    pub(crate) fn io_kind(&self) -> Option<io::ErrorKind> {
        Some(self.source.as_ref()?.0.downcast_ref::<io::Error>()?.kind())
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Adds the way out.
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }
}

pub(crate) trait Doing<T> {
    /// Names what was being done to which file.
    fn doing(self, verb: &str, path: &std::path::Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, verb: &str, path: &std::path::Path) -> Result<T> {
        self.map_err(|error| Error::io(format_args!("{verb} {}", path.display()), &error.into()))
    }
}
