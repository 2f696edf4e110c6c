//! Where this host gets packages, and how it logs in there. Only the host's own tools and settings
//! are asked: an image could name any private address as a mirror.

mod npm;
mod pip;
mod system;

use std::{env, fs, path::PathBuf, process::Output, time::Duration};

use napbox_proxy::config::{Credential, Origin, Secret};
use url::Url;

pub(crate) use self::system::apt_repositories;
use crate::{
    backend::{
        Backend, Provisions,
        engine::{
            EngineBackend, Launch, Role,
            host_network::{Indexes, endpoint_of, login_of},
        },
    },
    error::{Error, ErrorKind, Result},
    ids::digest,
    link::Command,
    spec::{Image, Isolation, Manager, Runtime, Source, Spec},
};

const ANSWER_WITHIN: Duration = Duration::from_secs(60);

/// What the host's settings come to.
struct Found {
    indexes: Indexes,
    /// Whether the manager's built-in index is in use, and there was no manager here to say which
    /// that is.
    lacks_default: bool,
}

impl Indexes {
    /// Notes a mirror, and any login in its URL. Returns the URL without that.
    fn add_mirror(&mut self, text: &str) -> Option<Url> {
        let mut url = Url::parse(text.trim())
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))?;
        self.mirrors.push(endpoint_of(&url)?);
        if let Some(login) = login_of(&url) {
            self.add_login(&url, url.path(), login);
        }
        url.set_username("")
            .and_then(|()| url.set_password(None))
            .ok()?;
        Some(url)
    }

    /// Packages' build scripts use the proxy too, and must not be able to publish through it.
    fn add_login(&mut self, mirror: &Url, path: &str, authorization: Secret) {
        let Some(endpoint) = endpoint_of(mirror) else {
            return;
        };
        let origin = Origin {
            tls: mirror.scheme() == "https",
            endpoint,
        };
        self.credentials.push(Credential {
            origin,
            path: path.into(),
            authorization,
            read_only: true,
        });
    }
}

fn usual_files(manager: Manager) -> Vec<PathBuf> {
    match manager {
        Manager::Pip => pip::usual_files(),
        Manager::Npm => npm::usual_files(),
        Manager::System => Vec::new(),
    }
}

/// The variables that start with `prefix` in any letter case, without it.
fn variables(prefix: &str) -> Vec<(String, String)> {
    let text = env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let prefixed = text.filter(|(name, _)| {
        name.get(..prefix.len())
            .is_some_and(|it| it.eq_ignore_ascii_case(prefix))
    });
    let mut all: Vec<_> = prefixed
        .map(|(name, value)| (name[prefix.len()..].to_owned(), value))
        .collect();
    all.sort();
    all
}

/// Changes when the host's choice of index may have. Unlike asking the manager, it is quick enough
/// for every run.
pub(crate) fn fingerprint(manager: Manager) -> String {
    let (prefix, word) = match manager {
        Manager::Pip => ("PIP_", "index"),
        Manager::Npm => ("npm_config_", "registry"),
        Manager::System => return String::new(),
    };
    let set = variables(prefix)
        .into_iter()
        .filter(|(name, _)| name.to_lowercase().contains(word));
    let files = usual_files(manager)
        .into_iter()
        .filter_map(|file| fs::read_to_string(file).ok());
    let parts: Vec<String> = set
        .map(|(name, value)| format!("{name}={value}"))
        .chain(files)
        .collect();
    digest(parts.iter().map(String::as_str))
}

/// Runs one of the host's programs. There is no output if it is not installed.
async fn ask(program: &str, arguments: &[&str]) -> Result<Option<Output>> {
    let mut command = tokio::process::Command::new(program);
    // The current folder may be anybody's checkout, whose settings and modules must not be taken
    // for the host's.
    command
        .args(arguments)
        .current_dir("/")
        .stdin(std::process::Stdio::null())
        .kill_on_drop(true);
    match tokio::time::timeout(ANSWER_WITHIN, command.output()).await {
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Ok(output) => output
            .map(Some)
            .map_err(|error| Error::io(format_args!("run {program}"), &error)),
        Err(_) => Err(Error::new(
            ErrorKind::InstallFailed,
            format!("this host's {program} did not answer"),
        )),
    }
}

/// The manager's own message is left out, as it may quote a line that holds a login.
fn unreadable(manager: Manager) -> Error {
    Error::new(
        ErrorKind::InstallFailed,
        format!("this host's {manager} cannot read its own settings"),
    )
    .fix(format!("`{manager} config list` says why"))
}

/// With no manager to read them, settings that name an index would be passed over, and a private
/// name be fetched from the public one.
fn check_unread(manager: Manager, word: &str, variable: &str) -> Result<()> {
    let names_an_index = |file: &PathBuf| {
        fs::read_to_string(file).is_ok_and(|text| text.to_lowercase().contains(word))
    };
    let Some(file) = usual_files(manager).into_iter().find(names_an_index) else {
        return Ok(());
    };
    let message = format!(
        "{} names an index, and this host has no {manager} to read it",
        file.display()
    );
    Err(Error::new(ErrorKind::InstallFailed, message)
        .fix(format!("install {manager}, or set {variable}")))
}

pub(super) async fn of_host(backend: &EngineBackend, manager: Manager) -> Result<Indexes> {
    let Found {
        mut indexes,
        lacks_default,
    } = match manager {
        Manager::System => {
            return Ok(system::indexes(backend.settings.debian_mirror.as_deref()).await);
        }
        Manager::Pip => pip::indexes().await?,
        Manager::Npm => npm::indexes().await?,
    };
    if lacks_default && let Some(default) = built_in_index(backend, manager).await? {
        indexes.add_mirror(&default);
    }
    Ok(indexes)
}

/// One of napbox's own images can be believed, as nothing but its recipe has run in it.
async fn built_in_index(backend: &EngineBackend, manager: Manager) -> Result<Option<String>> {
    let smallest = if manager == Manager::Pip {
        Runtime::Python
    } else {
        Runtime::Node
    };
    let question = if manager == Manager::Pip {
        pip::DEFAULT_INDEX
    } else {
        npm::DEFAULT_REGISTRY
    };
    for runtime in [smallest, Runtime::NodePython] {
        if let Some(image) = backend.find_image(runtime.reference()).await? {
            return ask_runtime(backend, runtime, image, question)
                .await
                .map(Some);
        }
    }
    Ok(None)
}

async fn ask_runtime(
    backend: &EngineBackend,
    runtime: Runtime,
    image: Image,
    question: &str,
) -> Result<String> {
    let spec = Spec {
        source: Source::Runtime(runtime),
        isolation: Isolation::Container,
        ..backend.settings.default_spec()
    };
    backend.admit(&spec).await?;
    let launch = Launch {
        owner: backend.owner_of(&spec).await?,
        reservation: backend.reserve(Role::SingleUse, "query")?,
        spec,
        provisions: Provisions::new(image, Vec::new()),
        indexes: None,
    };
    let lease = backend.launch(launch).await?.lease;
    let answer = lease
        .spawn(&Command::shell(question))
        .await?
        .collect()
        .await?;
    lease.release().await?;
    Ok(answer.stdout_text().into_owned())
}
