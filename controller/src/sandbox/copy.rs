//! Copying trees between folder handles. No symlink is followed on either side, so no race leads outside them.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::{MetadataExt as _, PermissionsExt as _, fchown},
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::{self, ScopedJoinHandle},
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata, MetadataExt, OpenOptions, Permissions, PermissionsExt},
};
use napbox_watchdog::{
    bundle::check_replaceable,
    tree::{self, MAX_DEPTH},
};
use rustix::fs::{AtFlags, Gid, SeekFrom, Uid, chownat, seek};

use crate::error::{Doing, Result};

pub(crate) fn open_folder(path: &Path) -> Result<Dir> {
    Dir::open_ambient_dir(path, ambient_authority()).doing("open", path)
}

/// Removes a file or a tree that a workload may have made. That it is not there is no error.
pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    match Dir::open_ambient_dir(parent, ambient_authority())
        .and_then(|parent| tree::remove(&parent, name.as_ref()))
    {
        Err(_) if path.symlink_metadata().is_err() => Ok(()),
        result => result.doing("remove", path),
    }
}

/// How to copy. Modes, times and symlinks are kept; setuid and setgid bits are not.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copier<'a> {
    /// Who is to own the copies, if not the caller.
    pub owner: Option<(u32, u32)>,
    /// Whether files are hard-linked, for copies that nobody can write to.
    pub link: bool,
    /// Called now and then during a long copy.
    pub heartbeat: Option<&'a (dyn Fn() + Sync)>,
}

/// How much of a file is copied between heartbeats.
const STRIDE: u64 = 64 << 20;

/// The right to copy a folder on a thread of its own. Small files cost mostly system calls, which overlap well.
struct Helper;

static FREE_HELPERS: AtomicUsize = AtomicUsize::new(3);

impl Helper {
    fn hire() -> Option<Self> {
        FREE_HELPERS.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1)).ok().map(|_| Self)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        FREE_HELPERS.fetch_add(1, Relaxed);
    }
}

fn join(helper: ScopedJoinHandle<'_, io::Result<()>>) -> io::Result<()> {
    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Copier<'_> {
    /// Copies `name` in `from` to `target` in `to`, merging folders and replacing all else.
    /// Sockets, FIFOs and devices are left out.
    pub fn copy(&self, from: &Dir, name: &Path, to: &Dir, target: &Path) -> io::Result<()> {
        self.copy_at(from, name, to, target, 0)
    }

    fn copy_at(&self, from: &Dir, name: &Path, to: &Dir, target: &Path, depth: usize) -> io::Result<()> {
        let metadata = from.symlink_metadata(name)?;
        if metadata.is_dir() {
            self.copy_folder(&from.open_dir_nofollow(name)?, &metadata, to, target, depth)
        } else if metadata.is_symlink() {
            self.symlink(&from.read_link_contents(name)?, to, target)
        } else if metadata.is_file() && self.link {
            from.hard_link(name, to, target)
        } else if metadata.is_file() {
            self.copy_file(from, name, to, target)
        } else {
            Ok(())
        }
    }

    fn copy_folder(
        &self,
        from: &Dir,
        metadata: &Metadata,
        to: &Dir,
        target: &Path,
        depth: usize,
    ) -> io::Result<()> {
        if depth == MAX_DEPTH {
            return Err(io::Error::other(format!("folders nest more than {MAX_DEPTH} deep")));
        }
        let is_new = !to.symlink_metadata(target).is_ok_and(|existing| existing.is_dir());
        if is_new {
            to.create_dir(target)?;
            self.give(to, target)?;
        }
        let into = to.open_dir_nofollow(target)?;
        let copy_entry = |name: &Path| {
            self.copy_at(from, name, &into, name, depth + 1).map_err(|error| match depth {
                0 => io::Error::new(error.kind(), format!("in {}: {error}", name.display())),
                _ => error,
            })
        };
        thread::scope(|scope| {
            let mut helpers = Vec::new();
            for entry in from.entries()? {
                let (name, is_folder) =
                    entry.and_then(|it| Ok((PathBuf::from(it.file_name()), it.file_type()?.is_dir())))?;
                match is_folder.then(Helper::hire).flatten() {
                    Some(helper) => helpers.push(scope.spawn(move || (copy_entry(&name), helper).0)),
                    None => copy_entry(&name)?,
                }
                helpers.extract_if(.., |helper| helper.is_finished()).try_for_each(join)?;
            }
            helpers.into_iter().try_for_each(join)
        })?;
        // Last, as the mode may forbid writing.
        if is_new {
            to.set_permissions(target, Permissions::from_mode(metadata.mode() & 0o777))
        } else {
            Ok(())
        }
    }

    fn copy_file(&self, from: &Dir, name: &Path, to: &Dir, target: &Path) -> io::Result<()> {
        let source = from
            .open_with(name, OpenOptions::new().read(true).nonblock(true).follow(FollowSymlinks::No))?
            .into_std();
        let metadata = source.metadata()?;
        if !metadata.is_file() {
            return Ok(());
        }
        // A file that is replaced stays whole until its successor is.
        let draft = to
            .symlink_metadata(target)
            .ok()
            .map(|existing| check_replaceable(&existing).map(|()| draft_name()))
            .transpose()?;
        let written = draft.as_deref().unwrap_or(target);
        let mut copy = to.open_with(written, OpenOptions::new().write(true).create_new(true))?.into_std();
        let mut finish = || {
            self.owner.map_or(Ok(()), |(uid, gid)| fchown(&copy, Some(uid), Some(gid)))?;
            copy.set_permissions(std::fs::Permissions::from_mode(metadata.mode() & 0o777))?;
            self.fill(&source, &metadata, &mut copy)?;
            copy.set_modified(metadata.modified()?)?;
            draft.as_ref().map_or(Ok(()), |draft| to.rename(draft, to, target))
        };
        finish().inspect_err(|_| drop(to.remove_file(written)))
    }

    /// The kernel does the copying, and so shares blocks where the filesystem can. Holes stay holes: a
    /// workload can make a terabyte of them at no cost.
    fn fill(&self, mut source: &File, metadata: &std::fs::Metadata, copy: &mut File) -> io::Result<()> {
        let (is_sparse, mut offset) = (metadata.blocks() * 512 + 4096 < metadata.len(), 0);
        while offset < metadata.len() {
            self.heartbeat.into_iter().for_each(|heartbeat| heartbeat());
            let mut end = metadata.len();
            if is_sparse {
                let Ok(data) = seek(source, SeekFrom::Data(offset)) else { break };
                (offset, end) = (data, seek(source, SeekFrom::Hole(data))?);
                source.seek(io::SeekFrom::Start(offset)).and(copy.seek(io::SeekFrom::Start(offset)))?;
            }
            match io::copy(&mut source.take((end - offset).min(STRIDE)), copy)? {
                0 => return Ok(()),
                copied => offset += copied,
            }
        }
        if is_sparse { copy.set_len(metadata.len()) } else { Ok(()) }
    }

    pub fn symlink(&self, target: &Path, folder: &Dir, name: &Path) -> io::Result<()> {
        if let Ok(existing) = folder.symlink_metadata(name) {
            check_replaceable(&existing).and_then(|()| folder.remove_file(name))?;
        }
        folder.symlink_contents(target, name)?;
        self.give(folder, name)
    }

    /// Hands `name`, which is directly in `folder`, to the owner.
    pub fn give(&self, folder: &Dir, name: &Path) -> io::Result<()> {
        let Some((uid, gid)) = self.owner else { return Ok(()) };
        Ok(chownat(
            folder,
            name,
            Some(Uid::from_raw(uid)),
            Some(Gid::from_raw(gid)),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Hands a whole tree to the owner, its top last, so that an interrupted change is taken up again.
    pub fn give_tree(&self, parent: &Dir, name: &Path, depth: usize) -> io::Result<()> {
        if let Some(folder) = parent.open_dir_nofollow(name).ok().filter(|_| depth < MAX_DEPTH) {
            folder
                .entries()?
                .try_for_each(|entry| self.give_tree(&folder, entry?.file_name().as_ref(), depth + 1))?;
        }
        self.give(parent, name)
    }
}

/// Opens a destination that the user named, if it is a device, a FIFO or a symlink: as with `cp`, a file is
/// written through those.
pub(crate) fn open_through(destination: &Path) -> Result<Option<File>> {
    let is_indirect = destination.symlink_metadata().is_ok_and(|it| !it.is_file()) && !destination.is_dir();
    is_indirect.then(|| File::create(destination).doing("write", destination)).transpose()
}

/// A name for a file that is not whole yet.
pub(crate) fn draft_name() -> PathBuf {
    format!(".napbox-{:016x}.part", fastrand::u64(..)).into()
}
