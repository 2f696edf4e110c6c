//! Copying trees between folder handles. No symlink is followed on either side, so no race leads outside them.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::{MetadataExt as _, PermissionsExt as _, fchown},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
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
use rustix::{
    fs::{AtFlags, Gid, SeekFrom, Uid, chownat, seek},
    io::Errno,
};

use super::{Allowance, Draft, Opened, Room, allowance::BLOCK, destination::stamp_symlink};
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

/// Whom a copy is for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A folder that nobody sees until the copy has ended.
    #[default]
    Staging,
    /// The same, where nobody can write to the files either, so that they are hard-linked.
    Sharing,
    /// A workspace. Each file appears only once it is whole.
    Inbound,
    /// A folder of the user's. Files appear likewise, and symlinks are marked as a sandbox's.
    Outbound,
}

/// How to copy. Modes, times, symlinks, holes and hard links are kept; setuid and setgid bits are not.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copier<'a> {
    /// Who is to own the copies, if not the caller.
    pub owner: Option<(u32, u32)>,
    pub purpose: Purpose,
    /// The disk limit that the copies count against.
    pub allowance: Option<&'a Arc<Allowance>>,
    /// Is called for each file and folder, and now and then during a long file.
    pub progress: Option<&'a (dyn Fn() + Sync)>,
}

/// What a copy met.
pub(crate) struct Copied {
    /// Whether some mode shuts the caller out, so that reading the copy takes [`Opened`] too.
    pub has_shut_files: bool,
}

/// One copy under way.
struct Walk<'a> {
    copier: Copier<'a>,
    top: &'a Dir,
    /// Below `top`, the first copy of each file that has several names, by device and inode.
    firsts: Mutex<HashMap<(u64, u64), PathBuf>>,
    has_shut_files: AtomicBool,
}

/// A name in a folder.
#[derive(Clone, Copy)]
struct At<'a> {
    folder: &'a Dir,
    name: &'a Path,
}

/// How much of a file is copied between reports of progress.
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

impl Walk<'_> {
    /// `above` is the path of the target's folder below the top.
    fn copy(&self, source: At<'_>, target: At<'_>, above: &Path) -> io::Result<()> {
        let metadata = source.folder.symlink_metadata(source.name)?;
        if metadata.is_symlink() {
            let contents = source.folder.read_link_contents(source.name)?;
            let _room = Room::take(self.copier.allowance, BLOCK)?;
            return self.copier.symlink(&contents, target.folder, target.name);
        }
        if metadata.is_file() && self.copier.purpose == Purpose::Sharing {
            return source.folder.hard_link(source.name, target.folder, target.name);
        }
        if !metadata.is_file() && !metadata.is_dir() {
            return Ok(());
        }
        // Held from here on, so that no other thread meets this file with its mode changed or its copy half made.
        let is_linked = metadata.is_file() && metadata.nlink() > 1;
        let mut firsts = is_linked.then(|| self.firsts.lock().unwrap_or_else(PoisonError::into_inner));
        let identity = (metadata.dev(), metadata.ino());
        if let Some(first) = firsts.as_ref().and_then(|firsts| firsts.get(&identity))
            && self.top.hard_link(first, target.folder, target.name).is_ok()
        {
            return Ok(());
        }
        let opened = Opened::if_shut(source.folder, source.name, &metadata)?;
        self.has_shut_files.fetch_or(opened.is_some(), Relaxed);
        if metadata.is_dir() {
            let from = source.folder.open_dir_nofollow(source.name)?;
            return self.copy_folder(&from, &metadata, target, &above.join(target.name));
        }
        self.copier.copy_file(source, metadata.mode(), target)?;
        if let Some(firsts) = &mut firsts {
            firsts.insert(identity, above.join(target.name));
        }
        Ok(())
    }

    fn copy_folder(&self, from: &Dir, metadata: &Metadata, target: At<'_>, path: &Path) -> io::Result<()> {
        let depth = path.components().count();
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!("folders nest more than {MAX_DEPTH} deep")));
        }
        let is_new = !target.folder.symlink_metadata(target.name).is_ok_and(|existing| existing.is_dir());
        if is_new {
            self.copier.report_progress();
            let _room = Room::take(self.copier.allowance, BLOCK)?;
            target.folder.create_dir(target.name)?;
            self.copier.give(target.folder, target.name)?;
        }
        let into = target.folder.open_dir_nofollow(target.name)?;
        let copy_entry = |name: &Path| {
            self.copy(At { folder: from, name }, At { folder: &into, name }, path).map_err(
                |error| match depth {
                    1 => io::Error::new(error.kind(), format!("in {}: {error}", name.display())),
                    _ => error,
                },
            )
        };
        thread::scope(|scope| {
            let mut helpers = Vec::new();
            for entry in from.entries()? {
                let entry = entry?;
                let name = PathBuf::from(entry.file_name());
                match entry.file_type()?.is_dir().then(Helper::hire).flatten() {
                    Some(helper) => helpers.push(scope.spawn(move || (copy_entry(&name), helper).0)),
                    None => copy_entry(&name)?,
                }
                helpers.extract_if(.., |helper| helper.is_finished()).try_for_each(join)?;
            }
            helpers.into_iter().try_for_each(join)
        })?;
        // Last, as the mode may forbid writing.
        if is_new {
            target.folder.set_permissions(target.name, Permissions::from_mode(metadata.mode() & 0o1777))?;
        }
        Ok(())
    }
}

fn is_sparse(metadata: &std::fs::Metadata) -> bool {
    metadata.blocks() * 512 + BLOCK < metadata.len()
}

/// The next stretch of data at or after `offset`. There is none if only a hole is left.
fn next_data(file: &File, offset: u64, length: u64) -> io::Result<Option<std::ops::Range<u64>>> {
    match seek(file, SeekFrom::Data(offset)) {
        Ok(start) => Ok(Some(start..seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        // This filesystem does not tell of holes.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(Some(offset..length)),
        Err(errno) => Err(errno.into()),
    }
}

impl Copier<'_> {
    /// Copies `name` in `from` to `target` in `to`, merging folders and replacing all else.
    /// Sockets, FIFOs and devices are left out.
    pub fn copy(&self, from: &Dir, name: &Path, to: &Dir, target: &Path) -> io::Result<Copied> {
        let walk =
            Walk { copier: *self, top: to, firsts: Mutex::default(), has_shut_files: AtomicBool::new(false) };
        walk.copy(At { folder: from, name }, At { folder: to, name: target }, Path::new(""))?;
        Ok(Copied { has_shut_files: walk.has_shut_files.into_inner() })
    }

    fn report_progress(&self) {
        if let Some(progress) = self.progress {
            progress();
        }
    }

    fn copy_file(&self, source: At<'_>, mode: u32, target: At<'_>) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.read(true).nonblock(true).follow(FollowSymlinks::No);
        let source = source.folder.open_with(source.name, &options)?.into_std();
        let metadata = source.metadata()?;
        if !metadata.is_file() {
            return Ok(());
        }
        let size = if is_sparse(&metadata) { metadata.blocks() * 512 } else { metadata.len() };
        let _room = Room::take(self.allowance, size)?;
        self.report_progress();
        let write = |copy: &mut File, owner: Option<(u32, u32)>| {
            owner.map_or(Ok(()), |(uid, gid)| fchown(&*copy, Some(uid), Some(gid)))?;
            copy.set_permissions(std::fs::Permissions::from_mode(mode & 0o777))?;
            self.fill(&source, &metadata, copy)?;
            copy.set_modified(metadata.modified()?)
        };
        if self.purpose == Purpose::Staging {
            let copy =
                target.folder.open_with(target.name, OpenOptions::new().write(true).create_new(true))?;
            return write(&mut copy.into_std(), self.owner);
        }
        let existing = target.folder.symlink_metadata(target.name).ok();
        existing.iter().try_for_each(check_replaceable)?;
        // A file that is replaced keeps its owner, who in a borrowed folder may be someone else.
        let replaced = existing.filter(Metadata::is_file).map(|old| (old.uid(), old.gid()));
        let mut draft = Draft::new(target.folder)?;
        write(&mut draft.file, self.owner.map(|usual| replaced.unwrap_or(usual)))?;
        draft.publish(target.name)
    }

    /// The kernel does the copying, and so shares blocks where the filesystem can. Holes stay holes: a
    /// workload can make a terabyte of them at no cost.
    fn fill(&self, mut source: &File, metadata: &std::fs::Metadata, copy: &mut File) -> io::Result<()> {
        let is_sparse = is_sparse(metadata);
        let mut offset = 0;
        while offset < metadata.len() {
            let mut end = metadata.len();
            if is_sparse {
                let Some(data) = next_data(source, offset, end)? else { break };
                offset = data.start;
                end = data.end;
                source.seek(io::SeekFrom::Start(offset))?;
                copy.seek(io::SeekFrom::Start(offset))?;
            }
            let stride = (end - offset).min(STRIDE);
            if offset > 0 {
                self.report_progress();
            }
            match io::copy(&mut source.take(stride), copy)? {
                0 => return Ok(()),
                copied => offset += copied,
            }
        }
        if is_sparse { copy.set_len(metadata.len()) } else { Ok(()) }
    }

    /// Makes the symlink `name`, which is directly in `folder`.
    pub fn symlink(&self, target: &Path, folder: &Dir, name: &Path) -> io::Result<()> {
        if let Ok(existing) = folder.symlink_metadata(name) {
            check_replaceable(&existing).and_then(|()| folder.remove_file(name))?;
        }
        folder.symlink_contents(target, name)?;
        if self.purpose == Purpose::Outbound {
            stamp_symlink(folder, name)?;
        }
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
