//! A sandbox's files, from the host. Every path is resolved beneath a handle to the workspace.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt as _, PermissionsExt, fchown},
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use cap_fs_ext::OpenOptionsSyncExt;
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions};
use napbox_watchdog::{bundle::Bundle, protocol::Request, tree};

use super::{
    Allowance, Copier, Draft, Entry, EntryKind, Link, Purpose, Room, Upload,
    allowance::BLOCK,
    check_destination, open_folder, open_through,
    paths::{below_workspace, copied_name, is_escape, names_a_folder, outside, relative, split},
};
use crate::error::{Doing, Error, Result};

/// File calls closer together than this restart the idle clock only once.
const TOUCH_EVERY: Duration = Duration::from_millis(20);
/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// The files under `/workspace`, whether the sandbox is running or not. Calls block, like those of [`std::fs`].
///
/// A path is relative, or starts with `/workspace` or `/sandbox`. One with `..` is refused, and so is a
/// symlink that leads outside.
#[derive(Clone)]
pub struct Workspace(Arc<Shared>);

struct Shared {
    root: Dir,
    path: PathBuf,
    /// Who is to own what is written. Only root can, and needs to, give files away.
    owner: Option<(u32, u32)>,
    link: Option<Link>,
    allowance: Option<Arc<Allowance>>,
    runtime: Option<tokio::runtime::Handle>,
    touched: Mutex<Option<Instant>>,
}

impl Workspace {
    /// A folder that no named sandbox has.
    pub(crate) fn at(path: PathBuf) -> Result<Self> {
        Self::of_sandbox(path, None, None)
    }

    pub(crate) fn of_sandbox(
        path: PathBuf,
        link: Option<Link>,
        allowance: Option<Allowance>,
    ) -> Result<Self> {
        let root = open_folder(&path)?;
        let metadata = root.dir_metadata().doing("open", &path)?;
        let owner = rustix::process::geteuid().is_root().then(|| (metadata.uid(), metadata.gid()));
        let runtime = tokio::runtime::Handle::try_current().ok();
        let allowance = allowance.map(Arc::new);
        Ok(Self(Arc::new(Shared { root, path, owner, link, allowance, runtime, touched: Mutex::default() })))
    }

    /// Where it is on the host.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// A file's contents.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.beneath("read", path.as_ref(), |path| {
            let (file, metadata) = self.open_regular(path, OpenOptions::new().read(true))?;
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(usize::try_from(metadata.len()).unwrap_or(usize::MAX))?;
            file.take(u64::MAX).read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    /// Opens a file for reading, to stream it.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.beneath("read", path.as_ref(), |path| {
            Ok(self.open_regular(path, OpenOptions::new().read(true))?.0)
        })
    }

    /// Writes a file in place, making missing folders.
    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.beneath("write", path.as_ref(), |path| {
            let _room = self.room(bytes.as_ref().len() as u64)?;
            let mut file = match self.create(path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => self.truncate(path),
                created => created,
            }?;
            file.write_all(bytes.as_ref())
        })
    }

    /// Writes a file that must not exist yet.
    pub(crate) fn write_new(&self, name: &Path, bytes: &[u8]) -> io::Result<()> {
        self.create(name)?.write_all(bytes)
    }

    /// Starts to stream a file in. It takes the place of any old one only at [`Upload::finish`].
    pub fn upload(&self, path: impl AsRef<Path>) -> Result<Upload> {
        self.beneath("write", path.as_ref(), |path| {
            let target = self.follow_links(path)?;
            let existing = self.0.root.metadata(&target).ok();
            if existing.as_ref().is_some_and(Metadata::is_dir) {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            let (parent, name) = split(&target);
            let draft = Draft::new(&self.make_folders(parent)?)?;
            // A file that is replaced keeps its mode and its owner.
            let replaced = existing.as_ref().map(|old| (old.uid(), old.gid()));
            if let Some((uid, gid)) = self.0.owner.map(|usual| replaced.unwrap_or(usual)) {
                fchown(&draft.file, Some(uid), Some(gid))?;
            }
            if let Some(old) = existing {
                draft.file.set_permissions(PermissionsExt::from_mode(old.mode() & 0o777))?;
            }
            Ok(Upload::new(self.clone(), draft, name.into(), self.room(0)?))
        })
    }

    /// Refuses at once `bytes` that the disk limit has no room for, and otherwise keeps that room for this handle.
    #[cfg(feature = "cli")]
    pub(crate) fn reserve(&self, path: &Path, bytes: u64) -> Result<()> {
        self.0.allowance.iter().try_for_each(|allowance| allowance.reserve(bytes)).doing("write", path)
    }

    /// How many names a folder holds.
    #[cfg(feature = "cli")]
    pub(crate) fn count(&self, path: &Path) -> Result<usize> {
        self.beneath("list", path, |path| Ok(self.0.root.read_dir(path)?.count()))
    }

    /// What is at and below `path`, as the watchdog would pack it.
    pub(crate) fn bundle(&self, path: &Path, limit: u64) -> Result<Bundle> {
        self.beneath("read", path, |path| {
            let mut bundle = Bundle::default();
            let real = self.follow_links(path)?;
            if self.0.root.exists(&real) {
                let (parent, name) = split(&real);
                bundle.add(&self.0.root.open_dir(parent)?, name, path.into(), limit)?;
            }
            Ok(bundle)
        })
    }

    /// What a folder holds, by name.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Entry>> {
        self.beneath("list", path.as_ref(), |path| {
            let entries = self.0.root.read_dir(path)?.flatten();
            let mut entries: Vec<_> = entries
                .filter_map(|it| {
                    let entry = Entry::new(&it.file_name(), &it.metadata().ok()?);
                    let target = (entry.kind == EntryKind::Symlink)
                        .then(|| self.0.root.read_link_contents(path.join(it.file_name())).ok());
                    Some(Entry {
                        target: target.flatten().map(|target| target.display().to_string()),
                        ..entry
                    })
                })
                .collect();
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(entries)
        })
    }

    /// What a path is, following symlinks.
    pub fn stat(&self, path: impl AsRef<Path>) -> Result<Entry> {
        let name = split(path.as_ref()).1.as_os_str();
        self.beneath("find", path.as_ref(), |path| Ok(Entry::new(name, &self.0.root.metadata(path)?)))
    }

    /// Makes a folder, and any missing above it.
    pub fn mkdir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.beneath("make", path.as_ref(), |path| self.make_folders(path).map(drop))
    }

    /// Makes a symlink, in place of any file or symlink there.
    pub fn symlink(&self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        let relative = relative(path.as_ref())?;
        let (parent, name) = split(&relative);
        self.beneath_as("link", path.as_ref(), parent, |parent| {
            let _room = self.room(BLOCK)?;
            let copier = Copier { owner: self.0.owner, ..Copier::default() };
            copier.symlink(target.as_ref(), &self.make_folders(parent)?, name)
        })
    }

    /// Sets the permission bits, without setuid and setgid.
    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let mode = cap_std::fs::Permissions::from_std(PermissionsExt::from_mode(mode & 0o777));
        self.beneath("change", path.as_ref(), |path| self.0.root.set_permissions(path, mode.clone()))
    }

    /// Removes a file, a symlink or a whole folder.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        let relative = relative(path.as_ref())?;
        if relative == Path::new(".") {
            return Err(
                Error::invalid("the workspace itself cannot be removed").fix("use `napbox rm` for that")
            );
        }
        let (parent, name) = split(&relative);
        self.beneath_as("remove", path.as_ref(), parent, |parent| {
            tree::remove(&self.0.root.open_dir(parent)?, name)
        })
    }

    /// Copies a file or tree of the host's in. As with `cp -a`, a `target` that is a folder receives it by name.
    pub fn copy_in(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let (source, target) = (source.as_ref(), target.as_ref());
        if source.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) {
            let (mut stream, mut upload) = (File::open(source).doing("read", source)?, self.upload(target)?);
            return io::copy(&mut stream, &mut upload).doing("copy", source).and_then(|_| upload.finish());
        }
        let real = source.canonicalize().doing("read", source)?;
        if self.path().starts_with(&real) {
            return Err(Error::invalid(format!(
                "{} holds the workspace, and cannot be copied into it",
                source.display()
            )));
        }
        let (from, name) = (open_folder(split(&real).0)?, split(&real).1);
        self.beneath("copy to", target, |path| {
            let into_folder = names_a_folder(target) || self.0.root.is_dir(path);
            let path = if into_folder { path.join(copied_name(source)) } else { self.follow_links(path)? };
            let (parent, target) = split(&path);
            let copier = Copier {
                owner: self.0.owner,
                purpose: Purpose::Inbound,
                allowance: self.0.allowance.as_ref(),
                progress: Some(&|| self.touch()),
            };
            copier.copy(&from, name, &self.make_folders(parent)?, target).map(drop)
        })
    }

    /// Copies a file or tree out to the host, by the same rules.
    pub fn copy_out(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let (source, target) = (source.as_ref(), target.as_ref());
        let real = self.beneath("read", source, |path| {
            let real = self.follow_links(path)?;
            let metadata = self.0.root.metadata(&real)?;
            if metadata.is_file() || metadata.is_dir() { Ok(real) } else { Err(not_regular()) }
        })?;
        check_destination(target)?;
        if self.0.root.is_file(&real)
            && let Some(mut sink) = open_through(target)?
        {
            return io::copy(&mut self.open(&real)?, &mut sink).map(drop).doing("write", target);
        }
        let target = if names_a_folder(target) || target.is_dir() {
            target.join(copied_name(source))
        } else {
            target.to_owned()
        };
        let (parent, name) =
            if copied_name(&target) == Path::new(".") { (&*target, Path::new(".")) } else { split(&target) };
        std::fs::create_dir_all(parent).doing("make", parent)?;
        if parent.canonicalize().is_ok_and(|parent| parent.starts_with(self.path().join(&real))) {
            return Err(Error::invalid(format!("{} cannot be copied into itself", source.display())));
        }
        let to = open_folder(parent)?;
        let from = self.0.root.open_dir(split(&real).0).doing("copy", source)?;
        let copier =
            Copier { purpose: Purpose::Outbound, progress: Some(&|| self.touch()), ..Copier::default() };
        copier.copy(&from, split(&real).1, &to, name).map(drop).doing("copy", source)
    }

    fn room(&self, bytes: u64) -> io::Result<Room> {
        Room::take(self.0.allowance.as_ref(), bytes)
    }

    fn beneath<T>(&self, verb: &str, path: &Path, work: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
        self.beneath_as(verb, path, &relative(path)?, work)
    }

    /// cap-std refuses every absolute symlink; one to `/workspace` stays inside, so it gets a second try.
    fn beneath_as<T>(
        &self,
        verb: &str,
        shown: &Path,
        path: &Path,
        work: impl Fn(&Path) -> io::Result<T>,
    ) -> Result<T> {
        self.touch();
        match work(path)
            .or_else(|error| if is_escape(&error) { work(&self.follow_links(path)?) } else { Err(error) })
        {
            Err(error) if is_escape(&error) => Err(outside(shown)),
            result => result.doing(verb, shown),
        }
    }

    /// Spells out the symlinks in `path` as the sandbox would read them. Safety does not rest on this:
    /// the result is still resolved beneath the handle.
    fn follow_links(&self, path: &Path) -> io::Result<PathBuf> {
        let escape = || io::Error::from(io::ErrorKind::PermissionDenied);
        let mut ahead: Vec<_> = path.components().rev().map(|part| part.as_os_str().to_owned()).collect();
        let (mut real, mut followed) = (PathBuf::new(), 0);
        while let Some(part) = ahead.pop() {
            if part == ".." {
                real.pop().then_some(()).ok_or_else(escape)?;
            } else if part != "." {
                real.push(part);
                let Ok(target) = self.0.root.read_link_contents(&real) else {
                    continue;
                };
                followed += 1;
                if followed > MAX_SYMLINKS {
                    return Err(rustix::io::Errno::LOOP.into());
                }
                real.pop();
                let rest = if target.is_absolute() {
                    real.clear();
                    below_workspace(&target).ok_or_else(escape)?
                } else {
                    &target
                };
                ahead.extend(rest.components().rev().map(|part| part.as_os_str().to_owned()));
            }
        }
        Ok(if real == Path::new("") { ".".into() } else { real })
    }

    /// Opening without blocking, and looking afterwards, means that a FIFO hangs nothing.
    fn open_regular(&self, path: &Path, options: &mut OpenOptions) -> io::Result<(File, std::fs::Metadata)> {
        let file = self.0.root.open_with(path, options.nonblock(true))?.into_std();
        match file.metadata()? {
            metadata if metadata.is_file() => Ok((file, metadata)),
            metadata if metadata.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            _ => Err(not_regular()),
        }
    }

    /// Makes a file that must not exist yet, and any missing folders above it.
    fn create(&self, path: &Path) -> io::Result<File> {
        let create = || self.0.root.open_with(path, OpenOptions::new().write(true).create_new(true));
        let file = match create() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.make_folders(split(path).0).and_then(|_| create())
            }
            result => result,
        }?;
        if let Some((uid, gid)) = self.0.owner {
            fchown(&file, Some(uid), Some(gid))?;
        }
        Ok(file.into_std())
    }

    /// Empties a file, which keeps its owner. Where `path` is a symlink to nothing, that is made.
    fn truncate(&self, path: &Path) -> io::Result<File> {
        let (file, metadata) = match self.open_regular(path, OpenOptions::new().write(true).truncate(true)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return self.create(&self.follow_links(path)?);
            }
            opened => opened?,
        };
        if metadata.mode() & 0o6000 != 0 {
            file.set_permissions(PermissionsExt::from_mode(metadata.mode() & 0o777))?;
        }
        Ok(file)
    }

    fn make_folders(&self, path: &Path) -> io::Result<Dir> {
        let (mut folder, mut so_far) = (self.0.root.try_clone()?, PathBuf::new());
        for name in path.components().filter(|part| *part != Component::CurDir) {
            so_far.push(name);
            let is_new = folder.symlink_metadata(name).is_err();
            let _room = is_new.then(|| self.room(BLOCK)).transpose()?;
            match folder.create_dir(name) {
                Ok(()) => Copier { owner: self.0.owner, ..Copier::default() }.give(&folder, name.as_ref())?,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
            folder = self.0.root.open_dir(&so_far)?;
        }
        Ok(folder)
    }

    /// Restarts the idle clock of a running sandbox.
    pub(super) fn touch(&self) {
        let Some(link) = &self.0.link else { return };
        let mut touched = self.0.touched.lock().unwrap_or_else(PoisonError::into_inner);
        if touched.is_none_or(|last| last.elapsed() >= TOUCH_EVERY) {
            *touched = Some(Instant::now());
            if let (false, Some(runtime), link) = (link.tell(&Request::Touch), &self.0.runtime, link.clone())
            {
                runtime.spawn(async move { link.ask(&Request::Touch).await.map(drop) });
            }
        }
    }
}

fn not_regular() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "it is a FIFO, socket or device, not a file")
}
