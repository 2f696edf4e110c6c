//! The state folder: where things are.

mod disk;
mod locks;

use std::{
    fs::{self, File},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::FallocateFlags;

pub(crate) use self::{
    disk::{
        age_of, draft_json, free_space, make_folder, mark_used, names_in, save_json, sync_tree,
        write_public,
    },
    locks::FileLock,
};
use crate::{
    error::{Doing, Error, Result},
    files::remove_tree,
    ids::{digest, random_id},
    spec::{Size, check_name},
    streams::blocking,
    sweep::{Action, SweepLog},
};

pub(crate) const BINARIES: &str = "bin";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const TAGS: &str = "tags";
pub(crate) const SANDBOXES: &str = "sandboxes";
pub(crate) const SPARES: &str = "spares";
pub(crate) const PACKAGES: &str = "packages";
pub(crate) const LOCKS: &str = "locks";
pub(crate) const TRASH: &str = "trash";

pub(crate) const TENANTS: &str = "tenants";
const AREAS: [&str; 8] = [
    SANDBOXES,
    SPARES,
    PACKAGES,
    LOCKS,
    TRASH,
    BINARIES,
    CHECKPOINTS,
    TAGS,
];
const MARKER: &str = "napbox-state";
/// Space that is held back, and given up on a full disk so that a sandbox can be started to free
/// more.
const BALLAST: &str = "ballast";
const BALLAST_SIZE: Size = Size::mib(8);

pub(crate) struct StateFolder {
    root: PathBuf,
    scope: String,
}

impl StateFolder {
    pub fn open(path: &Path) -> Result<Self> {
        let way_out = |error: Error| error.fix("set NAPBOX_HOME to a folder of your own");
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700);
        let root = match path.canonicalize() {
            Ok(root) => Ok(root),
            Err(_) => builder.create(path).and_then(|()| path.canonicalize()),
        };
        let root = root.doing("make the state folder", path).map_err(way_out)?;
        let metadata = root.metadata().doing("use", &root)?;
        let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
        let is_sticky = metadata.mode() & 0o1000 != 0;
        let Some(text) = root
            .to_str()
            .filter(|_| metadata.is_dir() && is_ours && !is_sticky)
        else {
            let message = format!(
                "the state folder {} is not a folder of this user's alone",
                root.display()
            );
            return Err(way_out(Error::invalid(message)));
        };
        let marker = root.join(MARKER);
        if !marker.exists() {
            // A sweep deletes what it does not know in these, so they must never be somebody's own.
            // Another napbox may have made the marker and then the area just now.
            if let Some(taken) = AREAS.iter().find(|area| root.join(area).exists())
                && !marker.exists()
            {
                let message = format!("{text} is no state folder, and has a {taken} of its own");
                return Err(Error::invalid(message).fix("set NAPBOX_HOME to a new folder"));
            }
            File::create(marker)
                .doing("write to", &root)
                .map_err(way_out)?;
        }
        // Whoever can enter it can drive every sandbox.
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&root, fs::Permissions::from_mode(0o700))
                .doing("make private", &root)?;
        }
        Ok(Self {
            scope: digest([text]),
            root,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn scope(&self) -> &str {
        &self.scope
    }

    pub fn path(&self, area: &str, name: &str) -> PathBuf {
        self.root.join(area).join(name)
    }

    /// The same, with the area's folder made.
    pub fn prepare(&self, area: &str, name: &str) -> Result<PathBuf> {
        fs::create_dir_all(self.root.join(area)).doing("make", &self.root.join(area))?;
        Ok(self.path(area, name))
    }

    pub fn sandbox(&self, name: &str) -> Result<PathBuf> {
        self.named(SANDBOXES, name)
    }

    /// The path for a name of the user's. On a filesystem that ignores case, that must not be
    /// another name's.
    pub fn named(&self, area: &str, name: &str) -> Result<PathBuf> {
        check_name(name)?;
        let is_lower = !name.contains(char::is_uppercase);
        let other_case = if is_lower {
            name.to_uppercase()
        } else {
            name.to_lowercase()
        };
        if other_case != name
            && self.path(area, &other_case).symlink_metadata().is_ok()
            && self.path(area, name).symlink_metadata().is_ok()
            && let names = self.names(area)
            && !names.iter().any(|it| it == name)
            && let Some(taken) = names.iter().find(|it| it.eq_ignore_ascii_case(name))
        {
            let message =
                format!("{name} and {taken} are one name to the state folder's filesystem");
            return Err(
                Error::invalid(message).fix(format!("write {taken}, or choose another name"))
            );
        }
        Ok(self.path(area, name))
    }

    /// The state folder that this one is a tenant of, or else this one.
    pub fn outermost(&self) -> &Path {
        let mut root = &*self.root;
        while let Some(operators) = root
            .parent()
            .filter(|it| it.ends_with(TENANTS))
            .and_then(Path::parent)
            && operators.join(MARKER).exists()
        {
            root = operators;
        }
        root
    }

    /// Holds the ballast back while there is room for it, and gives it up when there is none left.
    pub fn trim_ballast(&self) {
        let path = self.outermost().join(BALLAST);
        let Ok(free) = self.free_space() else { return };
        if free < Size::mib(1) {
            let _ = fs::remove_file(path);
        } else if free.as_bytes() > 2 * BALLAST_SIZE.as_bytes()
            && let Ok(file) = File::create_new(path)
        {
            let _ =
                rustix::fs::fallocate(file, FallocateFlags::empty(), 0, BALLAST_SIZE.as_bytes());
        }
    }

    /// The names in an area, in order.
    pub fn names(&self, area: &str) -> Vec<String> {
        names_in(&self.root.join(area))
    }

    pub fn free_space(&self) -> Result<Size> {
        free_space(&self.root)
    }

    /// Makes `path` vanish in one step, and then deletes it. A sweep finishes what is cut short.
    pub async fn discard(&self, path: &Path) -> Result<()> {
        let name = random_id();
        let _lock = self.try_lock(TRASH, &name);
        // On a full disk not even the move may work, and deleting is how to get room.
        let moved = self
            .prepare(TRASH, &name)
            .ok()
            .filter(|trash| fs::rename(path, trash).is_ok());
        let doomed = moved.unwrap_or_else(|| path.to_owned());
        blocking(move || remove_tree(&doomed)).await
    }

    /// The same, as a step of a sweep.
    pub async fn clear(
        &self,
        path: &Path,
        name: &str,
        reason: &str,
        log: &mut SweepLog,
    ) -> Result<()> {
        log.act(Action::Cleared, name, reason, self.discard(path))
            .await
    }

    pub async fn sweep(&self, log: &mut SweepLog) -> Result<()> {
        for name in self.names(TRASH) {
            let Some(_lock) = self.try_lock(TRASH, &name)? else {
                continue;
            };
            let path = self.path(TRASH, &name);
            if path.exists() {
                self.clear(&path, &name, "an unfinished removal", log)
                    .await?;
            }
        }
        // Releasing a lock removes its file, which a holder that was killed could not.
        for (area, name) in self
            .names(LOCKS)
            .iter()
            .filter_map(|lock| lock.split_once('+'))
        {
            self.try_lock(area, name)?;
        }
        Ok(())
    }
}
