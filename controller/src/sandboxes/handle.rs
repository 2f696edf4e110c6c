//! A handle to a named sandbox.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use napbox_protocol::{files::Operation, messages::Request};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{Change, Force, Info, Mode, Outcome, Sandboxes};
use crate::{
    backend::{Deployed, Reach},
    error::{Error, ErrorKind, Result},
    files::{FileService, Files, HostFiles, Workspace},
    link::{self, Command, CommandId, Link, Output, Process},
    spec::{Network, Options, Record, Span, Spec, Timeout},
    streams::Chunks,
};

/// How often a call brings back a sandbox that keeps stopping under it.
const REVIVALS: usize = 5;
const FORWARD_BUFFER: usize = 128 << 10;

/// A running sandbox, and how it came to be.
#[derive(Debug)]
#[non_exhaustive]
pub struct Created {
    /// The sandbox.
    pub sandbox: Sandbox,
    /// What it took.
    pub outcome: Outcome,
    /// Why, in plain words.
    pub reasons: Vec<String>,
}

/// A named sandbox. It holds nothing open: dropping it, or exiting, leaves the sandbox to its
/// deadlines.
///
/// Calls that need it running bring it back if it has stopped or been retired.
#[derive(Clone)]
pub struct Sandbox {
    pub(super) sandboxes: Sandboxes,
    name: Arc<str>,
    known: Arc<Mutex<Arc<Known>>>,
}

/// A sandbox as it was last seen. Another process may change it at any time, which shows as a link
/// that does not answer.
struct Known {
    record: Record,
    link: Option<Link>,
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl Sandboxes {
    pub(crate) async fn open(&self, name: &str) -> Result<Sandbox> {
        Ok(self.handle(name, self.record(name).await?))
    }

    pub(crate) async fn converge(
        &self,
        name: &str,
        options: &Options,
        mode: Mode,
        force: Force,
    ) -> Result<Created> {
        Ok(self.hand_out(self.reconcile(name, options, mode, force).await?))
    }

    pub(crate) fn hand_out(&self, change: Change) -> Created {
        let sandbox = self.handle(&change.sandbox.name, change.sandbox.record());
        Created {
            sandbox,
            outcome: change.outcome,
            reasons: change.reasons,
        }
    }

    fn handle(&self, name: &str, record: Record) -> Sandbox {
        Sandbox {
            sandboxes: self.clone(),
            name: name.into(),
            known: Arc::new(Mutex::new(self.know(name, record))),
        }
    }

    fn know(&self, name: &str, record: Record) -> Arc<Known> {
        let link = record
            .instance
            .as_ref()
            .map(|instance| self.backend.connect(name, Some(instance)));
        Arc::new(Known { record, link })
    }
}

impl Sandbox {
    fn known(&self) -> Arc<Known> {
        self.known
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    fn deployed(&self) -> Option<Deployed> {
        Deployed::of(&self.name, &self.known().record)
    }

    /// The link as the record has it now, for calls that must not start the sandbox.
    pub(super) async fn current_link(&self) -> Result<Link> {
        let record = self.sandboxes.record(&self.name).await?;
        Ok(self
            .sandboxes
            .backend
            .connect(&self.name, record.instance.as_ref()))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its spec, as this handle last saw it.
    pub fn spec(&self) -> Spec {
        self.known().record.spec.clone()
    }

    /// The value that commands see for one of the variables that napbox sets.
    pub(crate) fn variable(&self, name: &str) -> String {
        let Some(sandbox) = self.deployed() else {
            return String::new();
        };
        self.sandboxes
            .backend
            .environment(&sandbox)
            .remove(name)
            .unwrap_or_default()
    }

    /// How many bytes its disk limit leaves, by the last measurement.
    pub fn disk_left(&self) -> u64 {
        let used = self.sandboxes.backend.volume(&self.name).used.unwrap_or(0);
        self.known()
            .record
            .spec
            .disk
            .as_bytes()
            .saturating_sub(used)
    }

    /// Its state now. This does not restart the idle clock.
    pub async fn inspect(&self) -> Result<Info> {
        self.sandboxes.inspect(&self.name).await
    }

    /// Stops it: TERM to every process, and KILL after the grace. Its container and files stay.
    pub async fn stop(&self) -> Result<()> {
        self.sandboxes.stop(&self.name).await
    }

    /// Removes it, with its workspace unless that is a folder of the user's.
    pub async fn remove(self) -> Result<()> {
        self.sandboxes.remove(&self.name).await
    }

    /// Its files, on any path.
    pub fn files(&self) -> Files {
        Files::new(self.clone())
    }

    /// Its workspace on this host, with blocking calls that do not start it.
    pub fn workspace(&self) -> Result<Workspace> {
        self.host_files(Reach::Workspace).map(Workspace::new)
    }

    pub(crate) async fn keep_variables(&self, changes: &Options) -> Result<()> {
        let known = self.known();
        let instance = known.record.instance.as_ref().map(|instance| &*instance.id);
        self.sandboxes
            .keep_variables(&self.name, instance, changes)
            .await
    }

    fn host_files(&self, reach: Reach) -> Result<HostFiles> {
        let record = &self.known().record;
        self.sandboxes
            .backend
            .host_files(&self.name, &record.spec, record.instance.as_ref(), reach)
    }

    /// Runs a command to its end, and collects its output. Dropping the future cancels it.
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.spawn(command).await?.collect().await
    }

    /// Starts a command. If this process dies, the command runs on under its own timeout.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let spec = &self.known().record.spec;
        // The setting must not let a command into a sandbox that was made without it either.
        if self.sandboxes.settings.require_isolation {
            spec.check_hardware_isolated()?;
        }
        if spec.network == Network::Filtered {
            Box::pin(self.revive_proxy()).await?;
        }
        let command = &command;
        let started = self
            .reach(|link| async move { Process::start(&link, command).await })
            .await?;
        if let Some(Timeout::After(timeout)) = command.timeout
            && let Some(left) = started.hard_left
            && timeout > left
        {
            self.sandboxes.notices.warn(format!(
                "the timeout of {} runs past the hard deadline of {}, which is in {}",
                Span(timeout),
                self.name,
                Span(Duration::from_secs(left.as_secs())),
            ));
        }
        Ok(started
            .process
            .on_behalf_of(&self.sandboxes.account, &self.sandboxes.notices))
    }

    async fn revive_proxy(&self) -> Result<()> {
        let backend = &self.sandboxes.backend;
        let Some(known) = self.deployed() else {
            return Ok(());
        };
        if !backend.has_lost_proxy(&known).await? {
            return Ok(());
        }
        let mut locked = self.sandboxes.lock(&self.name).await?;
        match Deployed::of(&self.name, &locked.read_existing().await?) {
            Some(current) => backend.revive_proxy(&current).await,
            None => Ok(()),
        }
    }

    /// Starts a command that nobody has to read. [`Self::logs`] and [`Self::kill`] reach it from
    /// any process.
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
        self.reach(|link| async move { link.touch().await }).await?;
        Ok(())
    }

    /// Connects to a port on the sandbox's loopback, whatever its network is.
    pub async fn connect(
        &self,
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        let connection = self
            .reach(|link| async move { link.open(&Request::Connect(port)).await })
            .await?;
        Ok(connection.into_stream())
    }

    /// Carries each connection that `listener` accepts to a port of the sandbox's, until the future
    /// is dropped.
    pub async fn forward(&self, listener: TcpListener, port: u16) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((outside, _)) => drop(connections.spawn(self.clone().carry(outside, port))),
                // Out of descriptors, until some connection ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn carry(self, mut outside: TcpStream, port: u16) {
        let _ = outside.set_nodelay(true);
        match self.connect(port).await {
            Ok(mut inside) => {
                let _ = copy_bidirectional_with_sizes(
                    &mut outside,
                    &mut inside,
                    FORWARD_BUFFER,
                    FORWARD_BUFFER,
                )
                .await;
            }
            Err(error) => self.sandboxes.notices.warn(error.to_string()),
        }
    }

    /// Tries `call` until it finds the sandbox running. It must return `None` only if it has had no
    /// effect.
    async fn reach<T, F: Future<Output = Result<Option<T>>>>(
        &self,
        call: impl Fn(Link) -> F,
    ) -> Result<T> {
        for _ in 0..REVIVALS {
            if let Some(link) = self.known().link.clone()
                && let Some(result) = call(link).await?
            {
                return Ok(result);
            }
            Box::pin(self.revive()).await?;
        }
        let message = format!(
            "{} stops as soon as it is started, so nothing was run",
            self.name
        );
        Err(Error::new(ErrorKind::NotStarted, message).fix("give it a longer --idle"))
    }

    /// Brings it back with the spec that it had.
    async fn revive(&self) -> Result<()> {
        let change = self
            .sandboxes
            .reconcile(&self.name, &Options::new(), Mode::Update, Force::No)
            .await?;
        let known = self.sandboxes.know(&self.name, change.sandbox.record());
        *self.known.lock().unwrap_or_else(PoisonError::into_inner) = known;
        Ok(())
    }
}

#[async_trait]
impl FileService for Sandbox {
    async fn call(
        &self,
        operation: Operation,
        input: Option<Chunks>,
    ) -> Result<link::files::Outcome> {
        let account = &self.sandboxes.account;
        if let Some(host) = self.on_host(&operation) {
            return host.call(operation, input, account).await;
        }
        let connection = self
            .reach(|link| async move { link.open(&Request::Files(None)).await })
            .await?;
        link::files::call(connection, operation, input, account).await
    }

    fn on_host(&self, operation: &Operation) -> Option<HostFiles> {
        let host = self.host_files(Reach::WorkspaceAndHome).ok()?;
        host.view.can_serve(operation).then_some(host)
    }
}
