//! Docker and Podman, through their shared API. Only this module sees bollard's types.

mod blueprint;
mod containers;
mod images;
mod logs;
mod patience;
mod profile;
mod startup;

use std::{
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use bollard::{API_DEFAULT_VERSION, ClientVersion, Docker, errors::Error as ApiError};
use tokio::sync::OnceCell;

pub(crate) use self::{
    blueprint::{Bind, Blueprint, Limits, NetworkMode},
    images::{Commit, is_unreachable},
    profile::Profile,
    startup::{Startup, failed_start},
};
use crate::{
    error::{Error, ErrorKind, Result},
    notice::Notices,
    settings::variable,
    spec::BackendId,
};

/// Docker 20.10 and Podman 4.
pub(crate) const OLDEST_API: ClientVersion = ClientVersion {
    major_version: 1,
    minor_version: 41,
};
/// Committing a large image is one silent call. [`patience`] notices far sooner that an engine
/// hangs.
const TIMEOUT_SECONDS: u64 = 3600;

/// A connection that is made when it is first needed: a command in a running sandbox never needs
/// it.
#[derive(Clone)]
pub(crate) struct Engine {
    shared: Arc<Shared>,
    notices: Notices,
}

struct Shared {
    chosen: Option<String>,
    configured: OnceLock<Option<String>>,
    /// Where [`Profile`] are kept between processes, as asking for them costs more than starting a
    /// container.
    cache: PathBuf,
    docker: OnceCell<Docker>,
    profile: OnceCell<Profile>,
}

impl Engine {
    pub fn new(chosen: Option<String>, cache: PathBuf) -> Self {
        let shared = Shared {
            chosen,
            configured: OnceLock::new(),
            cache,
            docker: OnceCell::new(),
            profile: OnceCell::new(),
        };
        Self {
            shared: Arc::new(shared),
            notices: Notices::default(),
        }
    }

    /// The same connection, for a caller who is to hear that it is slow.
    pub fn with_notices(self, notices: Notices) -> Self {
        Self { notices, ..self }
    }

    /// The address that was chosen, else that of `DOCKER_HOST` or the Docker context. Nothing is
    /// contacted.
    pub fn configured_address(&self) -> Option<&str> {
        let look_up = || {
            self.shared
                .chosen
                .clone()
                .or_else(|| bollard::context::resolve_host("").ok())
        };
        self.shared
            .configured
            .get_or_init(look_up)
            .as_deref()
            .filter(|address| !address.is_empty())
    }

    pub async fn identity(&self) -> Result<BackendId> {
        Ok(BackendId {
            id: self.profile().await?.id.clone(),
            address: self.address(),
        })
    }

    /// The configured one, else the first usual socket that answers.
    pub fn address(&self) -> String {
        let address = self
            .configured_address()
            .map(String::from)
            .unwrap_or_else(|| {
                let user = variable("XDG_RUNTIME_DIR")
                    .unwrap_or(format!("/run/user/{}", rustix::process::getuid().as_raw()));
                let usual = [
                    "/var/run/docker.sock".to_owned(),
                    format!("{user}/docker.sock"),
                    format!("{user}/podman/podman.sock"),
                    "/run/podman/podman.sock".to_owned(),
                ];
                usual
                    .iter()
                    .find(|socket| UnixStream::connect(socket).is_ok())
                    .unwrap_or(&usual[0])
                    .clone()
            });
        if address.contains("://") {
            address
        } else {
            format!("unix://{address}")
        }
    }

    pub fn socket(&self) -> Option<PathBuf> {
        self.address().strip_prefix("unix://").map(PathBuf::from)
    }

    async fn docker(&self) -> Result<&Docker> {
        self.shared.docker.get_or_try_init(|| self.connect()).await
    }

    /// Agrees on the API version by a ping: `/version` makes Docker run several programs.
    async fn connect(&self) -> Result<Docker> {
        if let (None, Err(error)) = (&self.shared.chosen, bollard::context::resolve_host("")) {
            return Err(Error::new(ErrorKind::EngineUnavailable, error.to_string())
                .fix("see `docker context ls`"));
        }
        let address = self.address();
        if !["unix://", "tcp://", "http://"]
            .iter()
            .any(|scheme| address.starts_with(scheme))
        {
            return Err(elsewhere(&format!(
                "napbox cannot use the engine at {address}"
            )));
        }
        let probe =
            Docker::connect_with_host(&address).map_err(|error| self.unreachable(&error))?;
        let offered = self
            .greeting(probe.ping_info())
            .await?
            .map_err(|error| self.unreachable(&error))?
            .api_version;
        let version = offered.as_deref().and_then(|text| {
            let (major, minor) = text.split_once('.')?;
            Some(ClientVersion {
                major_version: major.parse().ok()?,
                minor_version: minor.parse().ok()?,
            })
        });
        let Some(version) = version.filter(|version| *version >= OLDEST_API) else {
            let message = format!(
                "the engine at {address} speaks API {}",
                offered.as_deref().unwrap_or("unknown")
            );
            return Err(Error::new(ErrorKind::EngineUnavailable, message)
                .fix("upgrade to Docker 20.10 or Podman 4")
                .caused_by(TooOld));
        };
        let version = if version > *API_DEFAULT_VERSION {
            API_DEFAULT_VERSION
        } else {
            &version
        };
        tracing::debug!("engine at {address}, API {version}");
        let connect = if address.starts_with("unix://") {
            Docker::connect_with_unix
        } else {
            Docker::connect_with_http
        };
        connect(&address, TIMEOUT_SECONDS, version).map_err(|error| self.unreachable(&error))
    }

    fn unreachable(&self, error: &ApiError) -> Error {
        let address = self.address();
        let cause = self
            .socket()
            .and_then(|socket| UnixStream::connect(socket).err());
        let (message, fix) = match cause {
            Some(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => (
                format!("no permission to use the container engine at {address}"),
                "join its group (sudo usermod -aG docker $USER) and log in again, \
                 or use a rootless engine",
            ),
            cause => (
                format!(
                    "no container engine answers at {address}: {}",
                    cause.map_or(error.to_string(), |it| it.to_string())
                ),
                "start Docker or Podman, run `napbox setup`, or name another with --engine",
            ),
        };
        Error::new(ErrorKind::EngineUnavailable, message).fix(fix)
    }

    fn failed(&self, doing: &str, error: ApiError) -> Error {
        match error {
            ApiError::DockerResponseServerError { message, .. }
            | ApiError::DockerStreamError { error: message } => Error::new(
                ErrorKind::Engine,
                format!("cannot {doing}: {}", message.trim().replace('\n', " ")),
            ),
            ApiError::HyperLegacyError { .. }
            | ApiError::HyperResponseError { .. }
            | ApiError::IOError { .. } => self.unreachable(&error),
            other => Error::new(ErrorKind::Engine, format!("cannot {doing}: {other}")),
        }
    }

    /// `None` where the engine answers "no such thing".
    fn optional<T>(&self, doing: &str, result: Result<T, ApiError>) -> Result<Option<T>> {
        match result {
            Err(error) if status(&error) == Some(404) => Ok(None),
            result => result.map(Some).map_err(|error| self.failed(doing, error)),
        }
    }
}

#[derive(Debug)]
struct TooOld;

impl std::fmt::Display for TooOld {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "napbox needs API {OLDEST_API}")
    }
}

impl std::error::Error for TooOld {}

/// Whether the engine answers, in an API that is older than any that napbox speaks.
pub(crate) fn is_too_old(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|cause| cause.is::<TooOld>())
}

fn status(error: &ApiError) -> Option<u16> {
    if let ApiError::DockerResponseServerError { status_code, .. } = error {
        Some(*status_code)
    } else {
        None
    }
}

/// The error for an engine that does not share this process's files.
pub(crate) fn elsewhere(symptom: &str) -> Error {
    Error::new(
        ErrorKind::Engine,
        format!("{symptom}: the engine does not see this machine's files"),
    )
    .fix(
        "run napbox on the engine's own host; in a container, \
         mount NAPBOX_HOME at the path that it has on the host",
    )
}
