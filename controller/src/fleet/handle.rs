//! A handle to a named sandbox.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use napbox_protocol::{
    control::{ControlFile, DiskUse},
    files::Operation,
    messages::{Request, VERSION},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes},
    net::TcpListener,
    task::JoinSet,
};

use super::{Fleet, Info, cell::Cell, home::SANDBOXES, kit::TEMPORARY};
use crate::{
    error::{Error, ErrorKind, Result},
    files::{Allowance, Counted, FileService, Files, HostFiles, HostFolders, Workspace},
    link::{self, Command, CommandId, Link, Output, Process, Started, files::Outcome},
    spec::{Network, Options, Span, Spec, Timeout},
    streams::Chunks,
};

/// How often a call brings back a sandbox that keeps stopping under it.
const REVIVALS: usize = 5;

/// A named sandbox. It holds nothing open: dropping it, or exiting, leaves the sandbox to its deadlines.
///
/// Calls that need it running bring it back if it has stopped or been retired.
#[derive(Clone)]
pub struct Sandbox {
    pub(super) fleet: Fleet,
    name: Arc<str>,
    /// As last seen. Another process may change it at any time, which shows as a link that does not answer.
    known: Arc<Mutex<Known>>,
}

struct Known {
    spec: Spec,
    running: Option<(Cell, Link)>,
}

impl Fleet {
    /// The sandbox of that name, as it is. This asks nothing of the engine.
    pub async fn sandbox(&self, name: &str) -> Result<Sandbox> {
        let record = self.read_record(name).await?;
        let cell = self.cell(name, &record);
        Ok(Sandbox::new(self, name, record.spec, cell))
    }
}

impl Sandbox {
    pub(super) fn new(fleet: &Fleet, name: &str, spec: Spec, cell: Option<Cell>) -> Self {
        let running = cell.map(|cell| (cell.clone(), fleet.link(&cell)));
        Self { fleet: fleet.clone(), name: name.into(), known: Arc::new(Mutex::new(Known { spec, running })) }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn cell(&self) -> Option<Cell> {
        self.known().running.as_ref().map(|(cell, _)| cell.clone())
    }

    fn link(&self) -> Option<Link> {
        self.known().running.as_ref().map(|(_, link)| link.clone())
    }

    /// The link as the record has it now, for calls that must not start the sandbox.
    pub(super) async fn current_link(&self) -> Result<Link> {
        let record = self.fleet.read_record(&self.name).await?;
        let protocol = record.container.as_ref().map_or(VERSION, |container| container.protocol);
        let container = record.container.map(|container| container.id).unwrap_or_default();
        let control = self.fleet.home().path(SANDBOXES, &self.name).join("control");
        Ok(self.fleet.connector_to(control, &container, protocol).into_link())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its spec, as this handle last saw it.
    pub fn spec(&self) -> Spec {
        self.known().spec.clone()
    }

    /// The value that commands see for one of the variables that napbox sets.
    pub(crate) fn variable(&self, name: &str) -> String {
        self.cell().and_then(|cell| cell.environment().remove(name)).unwrap_or_default()
    }

    /// How many bytes its disk limit leaves, by the last measurement.
    pub fn disk_left(&self) -> u64 {
        let control = self.fleet.home().path(SANDBOXES, &self.name).join("control");
        self.known().spec.disk.as_bytes().saturating_sub(DiskUse::load(&control).map_or(0, |disk| disk.used))
    }

    /// Its state now. This does not restart the idle clock.
    pub async fn inspect(&self) -> Result<Info> {
        self.fleet.inspect(&self.name).await
    }

    /// Stops it: TERM to every process, and KILL after the grace. Its container and files stay.
    pub async fn stop(&self) -> Result<()> {
        self.fleet.stop(&self.name).await
    }

    /// Removes it, with its workspace unless that is a folder of the user's.
    pub async fn remove(self) -> Result<()> {
        self.fleet.remove(&self.name).await
    }

    /// Its files, on any path.
    pub fn files(&self) -> Files {
        Files::new(self.clone())
    }

    /// Its workspace on this host, with blocking calls that do not start it.
    pub fn workspace(&self) -> Result<Workspace> {
        self.host_files(false).map(Workspace::new)
    }

    pub(crate) async fn keep_variables(&self, changes: &Options) -> Result<()> {
        self.fleet.keep_variables(self, changes).await
    }

    fn host_files(&self, with_home: bool) -> Result<HostFiles> {
        let folder = self.fleet.home().path(SANDBOXES, &self.name);
        let known = self.known();
        let borrowed = known.spec.workspace.clone();
        let mut own = vec![folder.join("workspace"), folder.join("home")];
        if let Some((cell, _)) = &known.running {
            own.extend(TEMPORARY.map(|temporary| cell.kit().join(temporary.part)));
        }
        let workspace = borrowed.clone().unwrap_or_else(|| folder.join("workspace"));
        let home = with_home.then(|| folder.join("home"));
        let control = folder.join("control");
        let counted = Counted {
            folder,
            control,
            own,
            borrowed,
            limit: known.spec.disk.as_bytes(),
            keep_free: self.fleet.keep_free(),
        };
        let link = known.running.as_ref().map(|(_, link)| link.clone());
        HostFiles::open(
            HostFolders { workspace, home, quota: Some(Arc::new(Allowance::new(counted))) },
            &known.spec,
            link,
        )
    }

    /// Runs a command to its end, and collects its output. Dropping the future cancels it.
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.spawn(command).await?.collect().await
    }

    /// Starts a command. If this process dies, the command runs on under its own timeout.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        self.fleet.check_required(&self.known().spec)?;
        let is_filtered = self.known().spec.network == Network::Filtered;
        if is_filtered
            && let Some(cell) = self.cell()
            && self.fleet.lacks_proxy(&cell).await?
        {
            Box::pin(self.fleet.restore_proxy(&self.name)).await?;
        }
        let Started { process, hard_left } = self.reach(|link| start(link, &command, &self.fleet)).await?;
        if let (Some(Timeout::After(timeout)), Some(left)) = (command.timeout, hard_left)
            && timeout > left
        {
            let (timeout, left) = (Span(timeout), Span(Duration::from_secs(left.as_secs())));
            let warning = format!(
                "the timeout of {timeout} runs past the hard deadline of {}, which is in {left}",
                self.name
            );
            self.fleet.notices.warn(warning);
        }
        Ok(process)
    }

    /// Starts a command that nobody has to read. [`Self::logs`] and [`Self::kill`] reach it from any process.
    pub async fn detach(&self, mut command: Command) -> Result<CommandId> {
        if command.input.is_some() {
            return Err(Error::invalid("a detached command takes no input")
                .fix("write it to a file in the workspace"));
        }
        command.launch.detached = true;
        command.launch.stdin = false;
        Ok(self.spawn(command).await?.id())
    }

    /// Restarts the idle clock.
    pub async fn touch(&self) -> Result<()> {
        self.reach(|link| async move { link.status_after(&Request::Touch).await }).await.map(drop)
    }

    /// Connects to a port on the sandbox's loopback, whatever its network is.
    pub async fn connect(&self, port: u16) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        Ok(self.reach(|link| async move { link.open(&Request::Connect(port)).await }).await?.into_stream())
    }

    /// Carries each connection that `listener` accepts to a port of the sandbox's, until the future is dropped.
    pub async fn forward(&self, listener: TcpListener, port: u16) -> std::convert::Infallible {
        const BUFFER: usize = 128 << 10;
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            let Ok((mut outside, _)) = listener.accept().await else {
                // Out of descriptors, until some connection ends.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (sandbox, _) = (self.clone(), outside.set_nodelay(true));
            connections.spawn(async move {
                match sandbox.connect(port).await {
                    Ok(mut inside) => {
                        drop(copy_bidirectional_with_sizes(&mut outside, &mut inside, BUFFER, BUFFER).await)
                    }
                    Err(error) => sandbox.fleet.notices.warn(error.to_string()),
                }
            });
        }
    }

    /// Tries `call` until it finds the sandbox running. It must return `None` only if it has had no effect.
    async fn reach<T, F: Future<Output = Result<Option<T>>>>(&self, call: impl Fn(Link) -> F) -> Result<T> {
        for _ in 0..REVIVALS {
            if let Some(link) = self.link()
                && let Some(result) = call(link).await?
            {
                return Ok(result);
            }
            let cell = Box::pin(self.fleet.revive(&self.name)).await?;
            let link = self.fleet.link(&cell);
            *self.known() = Known { spec: cell.spec.clone(), running: Some((cell, link)) };
        }
        Err(Error::new(
            ErrorKind::NotStarted,
            format!("{} stops as soon as it is started, so nothing was run", self.name),
        )
        .fix("give it a longer --idle"))
    }
}

#[async_trait::async_trait]
impl FileService for Sandbox {
    async fn call(&self, operation: Operation, input: Option<Chunks>) -> Result<Outcome> {
        if let Some(host) = self.on_host(&operation) {
            return host.call(operation, input, &self.fleet.account).await;
        }
        let connection = self.reach(|link| async move { link.open(&Request::Files(None)).await }).await?;
        link::files::call(connection, operation, input, &self.fleet.account).await
    }

    fn on_host(&self, operation: &Operation) -> Option<HostFiles> {
        self.host_files(true).ok().filter(|host| host.view.can_serve(operation))
    }
}

pub(super) async fn start(link: Link, command: &Command, fleet: &Fleet) -> Result<Option<Started>> {
    let Some(mut started) = Process::start(&link, command).await? else { return Ok(None) };
    started.process.account = fleet.account.clone();
    started.process.notices = Some(fleet.notices.clone());
    Ok(Some(started))
}
