//! The folders of a sandbox's that this host sees: a fast path, which also serves while it is
//! stopped.

use std::{
    io,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cap_std::{
    ambient_authority,
    fs::{Dir, MetadataExt},
};
use napbox_files::{
    At, Copier, Location, Placer, Purpose, Quota, View, paths, remove, session::Session,
};
use napbox_protocol::{files::Operation, messages::Request, settings::Ids};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::destination::{Destination, outbound};
use crate::{
    budget::Account,
    error::{Doing, Error, Result},
    link::{self, Connection, Link, files::Outcome},
    spec::{HOME, Spec, WORKSPACE},
    streams::{self, Chunks},
};

pub(crate) fn open_folder(path: &Path) -> Result<Dir> {
    Dir::open_ambient_dir(path, ambient_authority()).doing("open", path)
}

/// Removes a file or a tree that a workload may have made. That it is not there is no error.
pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    let parent = Dir::open_ambient_dir(paths::parent(path), ambient_authority());
    match parent.and_then(|parent| remove::remove(&parent, paths::name(path))) {
        Err(_) if path.symlink_metadata().is_err() => Ok(()),
        result => result.doing("remove", path),
    }
}

/// A file or folder of the host's that is to be copied.
pub(crate) struct HostSource {
    real: PathBuf,
    folder: Dir,
}

impl HostSource {
    /// There is none for a pipe or a device, which can only be read as a stream.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let metadata = path.metadata().doing("read", path)?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Ok(None);
        }
        let real = path.canonicalize().doing("read", path)?;
        Ok(Some(Self {
            folder: open_folder(paths::parent(&real))?,
            real,
        }))
    }

    pub fn at(&self) -> At<'_> {
        At {
            folder: &self.folder,
            name: paths::name(&self.real),
        }
    }
}

/// Where a sandbox's folders are on this host.
pub(crate) struct HostFolders {
    pub workspace: PathBuf,
    pub home: Option<PathBuf>,
    pub quota: Option<Arc<dyn Quota>>,
}

#[derive(Clone)]
pub(crate) struct HostFiles {
    pub view: Arc<View>,
    workspace: PathBuf,
    home: Option<PathBuf>,
    activity: Option<Activity>,
}

/// The way to restart a sandbox's idle clock, which sees nothing of what the host does.
#[derive(Clone)]
struct Activity {
    link: Link,
    runtime: Handle,
    idle: Duration,
}

impl Activity {
    fn touch(&self) {
        if !self.link.tell(&Request::Touch) {
            let link = self.link.clone();
            self.runtime.spawn(async move { link.touch().await });
        }
    }
}

/// Keeps a running sandbox from idling out, until dropped.
pub(crate) struct Awake {
    activity: Activity,
    began: std::time::Instant,
    _ticker: AbortOnDropHandle<()>,
}

impl Drop for Awake {
    fn drop(&mut self) {
        if self.began.elapsed() >= HostFiles::TOUCH_EVERY {
            self.activity.touch();
        }
    }
}

impl HostFiles {
    /// Calls that are closer together than this need restart the idle clock only once.
    pub const TOUCH_EVERY: Duration = Duration::from_millis(20);

    pub fn open(folders: HostFolders, spec: &Spec, link: Option<Link>) -> Result<Self> {
        let HostFolders {
            workspace,
            home,
            quota,
        } = folders;
        let root = open_folder(&workspace)?;
        let metadata = root.dir_metadata().doing("open", &workspace)?;
        // Only root can give files away, and only root needs to.
        let owner = rustix::process::geteuid().is_root().then(|| Ids {
            uid: metadata.uid(),
            gid: metadata.gid(),
        });
        let mounts = spec
            .mounts
            .iter()
            .map(|mount| mount.target.clone())
            .collect();
        let mut view = View::partial(
            HOME.into(),
            mounts,
            Placer {
                purpose: Purpose::Inbound,
                owner,
                quota,
            },
        );
        view.add_root(WORKSPACE.into(), root);
        if let Some(home) = &home {
            view.add_root(HOME.into(), open_folder(home)?);
        }
        let idle = spec.idle.duration().unwrap_or(Duration::from_secs(3600));
        let activity = link
            .zip(Handle::try_current().ok())
            .map(|(link, runtime)| Activity {
                link,
                runtime,
                idle,
            });
        Ok(Self {
            view: view.into(),
            workspace,
            home,
            activity,
        })
    }

    pub fn workspace(&self) -> &Path {
        &self.workspace
    }

    pub fn touch(&self) {
        if let Some(activity) = &self.activity {
            activity.touch();
        }
    }

    /// For work that has restarted the idle clock at its start.
    pub fn stay_awake(&self) -> Option<Awake> {
        let activity = self.activity.clone()?;
        let ticking = activity.clone();
        let ticker = activity.runtime.spawn(async move {
            loop {
                tokio::time::sleep(ticking.idle / 4).await;
                ticking.touch();
            }
        });
        Some(Awake {
            activity,
            began: std::time::Instant::now(),
            _ticker: AbortOnDropHandle::new(ticker),
        })
    }

    /// Restarts the idle clock, and keeps doing so.
    pub async fn keep_awake(&self) -> Option<Awake> {
        let link = &self.activity.as_ref()?.link;
        if !link.tell(&Request::Touch) {
            link.touch().await.ok()??;
        }
        self.stay_awake()
    }

    /// Serves a call as the watchdog's child would.
    pub async fn call(
        self,
        operation: Operation,
        input: Option<Chunks>,
        account: &Account,
    ) -> Result<Outcome> {
        let awake = self.keep_awake().await;
        let (ours, theirs) =
            UnixStream::pair().map_err(|error| Error::io("make a socket", &error))?;
        let serve = move || Session::new(&theirs, &theirs).serve(&self.view);
        std::thread::Builder::new()
            .spawn(serve)
            .map_err(|error| Error::io("start a thread", &error))?;
        let mut outcome =
            link::files::call(Connection::new(ours)?, operation, input, account).await?;
        outcome.output = outcome.output.map(|chunks| streams::holding(chunks, awake));
        Ok(outcome)
    }

    /// A copy of a folder into itself would never end.
    pub fn check_not_in(&self, source: &HostSource, shown: &Path) -> Result<()> {
        if self.workspace.starts_with(&source.real) {
            let message = format!(
                "{} holds the workspace, and cannot be copied into it",
                shown.display()
            );
            return Err(Error::invalid(message));
        }
        Ok(())
    }

    pub fn copy_in(&self, source: &HostSource, name: &Path, target: &Path) -> io::Result<()> {
        let copier = Copier {
            placer: self.view.placer.clone(),
            shares_files: false,
        };
        self.view
            .with_destination(target, name, |at| copier.copy(source.at(), at).map(drop))
    }

    pub fn copy_out(&self, source: &Location<'_>, name: &Path, target: &Path) -> Result<()> {
        let destination = Destination::open(target, name)?;
        let root = self
            .home
            .as_ref()
            .filter(|_| source.root_path == Path::new(HOME))
            .unwrap_or(&self.workspace);
        if destination
            .folder_path
            .canonicalize()
            .is_ok_and(|folder| folder.starts_with(root.join(&source.path)))
        {
            return Err(Error::invalid(format!(
                "{} cannot be copied into itself",
                source.absolute().display()
            )));
        }
        let folder = source.parent().doing("copy", &source.absolute())?;
        let copier = Copier {
            placer: outbound(),
            shares_files: false,
        };
        copier
            .copy(
                At {
                    folder: &folder,
                    name: source.name(),
                },
                destination.at(),
            )
            .doing("copy to", target)?;
        Ok(())
    }
}
