//! A workspace that is a folder of this host's, with blocking calls.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::{Component, Path},
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use napbox_files::{View, is_elsewhere, paths};

use super::{
    Entry, HostFiles, Upload,
    destination::{Destination, open_through},
    entry,
    host::HostSource,
};
use crate::error::{Doing, Error, ErrorKind, Result};

/// The files under `/workspace`, straight on this host, whether the sandbox is running or not.
/// Calls block, like those of [`std::fs`]. [`crate::Files`] reaches every path, on every engine.
///
/// A path is relative, or starts with `/workspace` or `/sandbox`. One with `..` is refused, and so
/// is one that leads outside or into a mount.
#[derive(Clone)]
pub struct Workspace {
    host: HostFiles,
    touched: Arc<Mutex<Option<Instant>>>,
}

impl Workspace {
    pub(crate) fn new(host: HostFiles) -> Self {
        Self {
            host,
            touched: Arc::default(),
        }
    }

    /// Where it is on the host.
    pub fn path(&self) -> &Path {
        self.host.workspace()
    }

    /// A file's contents.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.beneath("read", path.as_ref(), |view, path| {
            let (file, entry) = view.open(path)?;
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(usize::try_from(entry.size).unwrap_or(usize::MAX))?;
            // Through `take`, the file is not asked for its size again.
            file.take(u64::MAX).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    /// Opens a file for reading, to stream it.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.beneath("read", path.as_ref(), |view, path| Ok(view.open(path)?.0))
    }

    /// Writes a file in place, making missing folders.
    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.beneath("write", path.as_ref(), |view, path| {
            view.with_place(path, |at| view.placer.overwrite_file(at, bytes.as_ref()))
        })
    }

    /// Starts to stream a file in. It takes the place of any old one only at [`Upload::finish`].
    pub fn upload(&self, path: impl AsRef<Path>) -> Result<Upload> {
        let path = path.as_ref();
        let file = self.beneath("write", path, |view, path| view.begin_file(path, None))?;
        Ok(Upload::new(file, path.into(), self.host.stay_awake()))
    }

    /// What a folder holds, by name.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Entry>> {
        self.beneath("list", path.as_ref(), |view, path| {
            let mut entries = Vec::new();
            view.list(path, None, false, |entry| {
                entries.push(entry);
                Ok(())
            })?;
            Ok(entry::sorted(entries))
        })
    }

    /// What a path is, following symlinks.
    pub fn stat(&self, path: impl AsRef<Path>) -> Result<Entry> {
        self.beneath("find", path.as_ref(), |view, path| {
            Ok(view.stat(path)?.into())
        })
    }

    /// Makes a folder, and any missing above it.
    pub fn mkdir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.beneath("make", path.as_ref(), |view, path| {
            view.make_folder(path, None)
        })
    }

    /// Makes a symlink, in place of any file or symlink there.
    pub fn symlink(&self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.beneath("link", path.as_ref(), |view, path| {
            view.symlink(path, target.as_ref())
        })
    }

    /// Sets the permission bits, without setuid and setgid.
    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.beneath("change", path.as_ref(), |view, path| {
            view.set_mode(path, mode)
        })
    }

    /// Removes a file, a symlink or a whole folder.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.beneath("remove", path.as_ref(), |view, path| view.remove(path))
    }

    /// Copies a file or tree of the host's in. As with `cp -a`, a `target` that is a folder
    /// receives it by name.
    pub fn copy_in(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let source = source.as_ref();
        let Some(tree) = HostSource::open(source)? else {
            let mut stream = File::open(source).doing("read", source)?;
            let mut upload = self.upload(target)?;
            io::copy(&mut stream, &mut upload).doing("copy", source)?;
            return upload.finish();
        };
        self.host.check_not_in(&tree, source)?;
        let _awake = self.host.stay_awake();
        self.beneath("copy to", target.as_ref(), |_, path| {
            self.host.copy_in(&tree, paths::copied_name(source), path)
        })
    }

    /// Copies a file or tree out to the host, by the same rules.
    pub fn copy_out(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let source = source.as_ref();
        let target = target.as_ref();
        let _awake = self.host.stay_awake();
        if Destination::is_indirect(target)? {
            let mut file = self.open(source)?;
            return io::copy(&mut file, &mut open_through(target)?)
                .map(drop)
                .doing("write", target);
        }
        let location = self.beneath("read", source, |view, path| view.locate_source(path))?;
        self.host
            .copy_out(&location, paths::copied_name(source), target)
    }

    fn beneath<'a, T>(
        &'a self,
        verb: &str,
        path: &Path,
        work: impl FnOnce(&'a View, &Path) -> io::Result<T>,
    ) -> Result<T> {
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(outside(path));
        }
        self.touch();
        match work(&self.host.view, path) {
            Err(error) if is_escape(&error) => Err(outside(path)),
            result => result.doing(verb, path),
        }
    }

    fn touch(&self) {
        let mut touched = self.touched.lock().unwrap_or_else(PoisonError::into_inner);
        if touched.is_none_or(|last| last.elapsed() >= HostFiles::TOUCH_EVERY) {
            *touched = Some(Instant::now());
            self.host.touch();
        }
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workspace").field(&self.path()).finish()
    }
}

/// cap-std reports a symlink that was swapped in as a refusal with no error number.
fn is_escape(error: &io::Error) -> bool {
    is_elsewhere(error)
        || (error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none())
}

fn outside(path: &Path) -> Error {
    Error::new(
        ErrorKind::OutsideWorkspace,
        format!("{} leads outside the workspace", path.display()),
    )
    .fix("`Sandbox::files` reaches every path")
}
