//! The state folder: where things are, and the locks between processes.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{FallocateFlags, Mode, OFlags};
use serde::Serialize;

use super::{
    checkpoints::{CHECKPOINTS, TAGS},
    digest,
    kit::BINARIES,
    random_id,
};
use crate::{
    error::{Doing, Error, Result},
    files::remove_tree,
    spec::{Size, check_name},
    streams::blocking,
};

pub(crate) const SANDBOXES: &str = "sandboxes";
pub(crate) const SPARES: &str = "spares";
pub(crate) const PACKAGES: &str = "packages";
pub(crate) const LOCKS: &str = "locks";
pub(crate) const TRASH: &str = "trash";

pub(super) const TENANTS: &str = "tenants";
const AREAS: [&str; 8] = [SANDBOXES, SPARES, PACKAGES, LOCKS, TRASH, BINARIES, CHECKPOINTS, TAGS];
const MARKER: &str = "napbox-state";
/// Space that is held back, and given up on a full disk so that a sandbox can be started to free more.
const BALLAST: &str = "ballast";
const BALLAST_SIZE: Size = Size::mib(8);

pub(crate) struct Home {
    root: PathBuf,
    scope: String,
}

impl Home {
    pub fn open(path: &Path) -> Result<Self> {
        let way_out = |error: Error| error.fix("set NAPBOX_HOME to a folder of your own");
        let make = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| path.canonicalize())
        };
        let root =
            path.canonicalize().or_else(|_| make()).doing("make the state folder", path).map_err(way_out)?;
        let metadata = root.metadata().doing("use", &root)?;
        let (is_ours, is_shared) =
            (metadata.uid() == rustix::process::geteuid().as_raw(), metadata.mode() & 0o1000 != 0);
        let Some(text) = root.to_str().filter(|_| metadata.is_dir() && is_ours && !is_shared) else {
            return Err(way_out(Error::invalid(format!(
                "the state folder {} is not a folder of this user's alone",
                root.display()
            ))));
        };
        // A sweep deletes what it does not know in these, so they must never be somebody's own.
        if !root.join(MARKER).exists() {
            if let Some(taken) =
                AREAS.iter().find(|area| root.join(area).exists()).filter(|_| !root.join(MARKER).exists())
            {
                return Err(Error::invalid(format!(
                    "{text} is no state folder, and has a {taken} of its own"
                ))
                .fix("set NAPBOX_HOME to a new folder"));
            }
            File::create(root.join(MARKER)).doing("write to", &root).map_err(way_out)?;
        }
        // Whoever can enter it can drive every sandbox.
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&root, fs::Permissions::from_mode(0o700)).doing("make private", &root)?;
        }
        Ok(Self { scope: digest([text]), root })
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

    /// The path for a name of the user's. On a filesystem that ignores case, that must not be another name's.
    pub fn named(&self, area: &str, name: &str) -> Result<PathBuf> {
        check_name(name)?;
        let is_lower = !name.contains(char::is_uppercase);
        let other_case = if is_lower { name.to_uppercase() } else { name.to_lowercase() };
        if other_case != name
            && self.path(area, &other_case).symlink_metadata().is_ok()
            && self.path(area, name).symlink_metadata().is_ok()
            && let names = self.names(area)
            && !names.iter().any(|it| it == name)
            && let Some(taken) = names.iter().find(|it| it.eq_ignore_ascii_case(name))
        {
            let message = format!("{name} and {taken} are one name to the state folder's filesystem");
            return Err(Error::invalid(message).fix(format!("write {taken}, or choose another name")));
        }
        Ok(self.path(area, name))
    }

    /// The state folder that this one is a tenant of, or else this one.
    pub fn outermost(&self) -> &Path {
        let mut root = &*self.root;
        while let Some(operators) = root.parent().filter(|it| it.ends_with(TENANTS)).and_then(Path::parent)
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
            let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, BALLAST_SIZE.as_bytes());
        }
    }

    /// The names in an area, in order.
    pub fn names(&self, area: &str) -> Vec<String> {
        names_in(&self.root.join(area))
    }

    pub fn free_space(&self) -> Result<Size> {
        free_space(&self.root)
    }

    /// The lock on one name of an area, unless another holds it.
    pub fn try_lock(&self, area: &str, name: &str) -> Result<Option<Lock>> {
        self.try_lock_as(area, name, Sharing::Exclusive)
    }

    pub async fn lock(&self, area: &str, name: &str) -> Result<Lock> {
        self.lock_as(area, name, Sharing::Exclusive).await
    }

    /// A lock that any number of readers may hold at once.
    pub async fn lock_shared(&self, area: &str, name: &str) -> Result<Lock> {
        self.lock_as(area, name, Sharing::Shared).await
    }

    fn try_lock_as(&self, area: &str, name: &str, sharing: Sharing) -> Result<Option<Lock>> {
        let file_name = format!("{area}+{name}");
        let path = self.path(LOCKS, &file_name);
        loop {
            let file = match File::create(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    File::create(self.prepare(LOCKS, &file_name)?)
                }
                file => file,
            };
            let file = file.doing("make", &path)?;
            let taken = match sharing {
                Sharing::Exclusive => file.try_lock(),
                Sharing::Shared => file.try_lock_shared(),
            };
            match taken {
                Err(TryLockError::WouldBlock) => return Ok(None),
                taken => taken.doing("lock", &path)?,
            }
            if is_at(&file, &path) {
                return Ok(Some(Lock { path, file, sharing }));
            }
        }
    }

    /// Polls, because a blocked thread could be neither cancelled nor had in any number.
    async fn lock_as(&self, area: &str, name: &str, sharing: Sharing) -> Result<Lock> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(lock) = self.try_lock_as(area, name, sharing)? {
                return Ok(lock);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }

    /// Makes `path` vanish in one step, and then deletes it. A sweep finishes what is cut short.
    pub async fn discard(&self, path: &Path) -> Result<()> {
        let name = random_id();
        let _lock = self.try_lock(TRASH, &name);
        // On a full disk not even the move may work, and deleting is how to get room.
        let moved = self.prepare(TRASH, &name).ok().filter(|trash| fs::rename(path, trash).is_ok());
        let doomed = moved.unwrap_or_else(|| path.to_owned());
        blocking(move || remove_tree(&doomed)).await
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    Exclusive,
    Shared,
}

/// Held until dropped, or until the process dies.
pub(crate) struct Lock {
    path: PathBuf,
    file: File,
    sharing: Sharing,
}

/// The last holder removes the file, and a lock on one that has been removed means nothing.
fn is_at(file: &File, path: &Path) -> bool {
    let Ok(current) = path.metadata() else { return false };
    file.metadata().is_ok_and(|own| own.ino() == current.ino())
}

impl Drop for Lock {
    fn drop(&mut self) {
        let is_last = self.sharing == Sharing::Exclusive
            || (self.file.try_lock().is_ok() && is_at(&self.file, &self.path));
        if is_last {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub(crate) fn free_space(path: &Path) -> Result<Size> {
    let usage = rustix::fs::statvfs(path).doing("measure", path)?;
    Ok(Size::bytes(usage.f_bavail.saturating_mul(usage.f_frsize)))
}

/// Replaces a file in one step, so that even a power cut leaves the old one or the new. The caller holds the lock that covers it.
pub(crate) fn save_json(path: &Path, value: &impl Serialize) -> Result<()> {
    fs::rename(draft_json(path, value)?, path).doing("write", path)
}

/// The slow part of [`save_json`], which may be done ahead. Returns the draft's path.
pub(super) fn draft_json(path: &Path, value: &impl Serialize) -> Result<PathBuf> {
    let draft = path.with_extension("new");
    let write = || {
        let json = serde_json::to_vec_pretty(value)?;
        if fs::read(&draft).ok().as_ref() != Some(&json) {
            fs::write(&draft, json)?;
        }
        File::open(&draft)?.sync_data()
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).doing("write", path)?;
    Ok(draft)
}

/// Makes a folder with exactly this mode, whatever the umask. A symlink in its place is an error.
pub(crate) fn make_folder(path: &Path, mode: u32) -> Result<()> {
    fs::create_dir_all(path).doing("make", path)?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty()).doing("make", path)?);
    folder.set_permissions(fs::Permissions::from_mode(mode)).doing("make", path)
}

/// Returns once all that has been written below `folder` is on the disk.
pub(super) fn sync_tree(folder: &Path) -> Result<()> {
    // One call for the whole filesystem costs far less than one for each file.
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(File::open(folder).doing("open", folder)?).doing("sync", folder)?;
    #[cfg(not(target_os = "linux"))]
    let _ = (folder, rustix::fs::sync());
    Ok(())
}

/// Writes a file that any user in a container can read, whatever the umask.
pub(crate) fn write_public(path: &Path, bytes: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    fs::write(path, bytes)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
        .doing("write", path)
}
