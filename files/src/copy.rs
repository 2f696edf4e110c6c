//! Copying trees between folder handles. No symlink is followed on either side.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek, Write},
    ops::Range,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cap_std::fs::{Dir, Metadata, MetadataExt};
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::{At, Attributes, BLOCK, Placer, about, check_depth, permission};

/// Copies with modes, times, symlinks, holes and hard links. Sockets, FIFOs and devices are left
/// out.
#[derive(Clone, Default)]
pub struct Copier {
    /// Writes the copies.
    pub placer: Placer,
    /// Whether files are hard-linked instead, as those can be that nobody writes to.
    pub shares_files: bool,
}

/// What a copy met.
pub struct Copied {
    /// Whether some mode shuts its owner out, so that a reader has to change it for a moment.
    pub has_shut_files: bool,
}

/// One copy under way.
struct Walk<'a> {
    copier: &'a Copier,
    top: &'a Dir,
    /// Below `top`, the first copy of each file that has several names, by device and inode.
    firsts: Mutex<HashMap<(u64, u64), PathBuf>>,
    has_shut_files: AtomicBool,
}

impl Copier {
    /// Copies `source` to `target`, merging folders and replacing all else.
    pub fn copy(&self, source: At<'_>, target: At<'_>) -> io::Result<Copied> {
        let walk = Walk {
            copier: self,
            top: target.folder,
            firsts: Mutex::default(),
            has_shut_files: AtomicBool::new(false),
        };
        walk.copy(source, target, target.name)?;
        Ok(Copied {
            has_shut_files: walk.has_shut_files.into_inner(),
        })
    }
}

impl Walk<'_> {
    /// `path` is that of the target, below the top.
    fn copy(&self, source: At<'_>, target: At<'_>, path: &Path) -> io::Result<()> {
        let in_file = |error| about(path, error);
        let metadata = source
            .folder
            .symlink_metadata(source.name)
            .map_err(in_file)?;
        if permission::shuts_owner_out(metadata.mode(), metadata.is_dir()) {
            self.has_shut_files.store(true, Relaxed);
        }
        if metadata.is_dir() {
            return self.copy_folder(source, &metadata, target, path);
        }
        self.copy_leaf(source, &metadata, target, path)
            .map_err(in_file)
    }

    fn copy_folder(
        &self,
        source: At<'_>,
        metadata: &Metadata,
        target: At<'_>,
        path: &Path,
    ) -> io::Result<()> {
        check_depth(path)?;
        let in_folder = |error| about(path, error);
        let (from, _unlocked) = permission::open_folder(source, metadata).map_err(in_folder)?;
        let made = self.copier.placer.folder(target).map_err(in_folder)?;
        let copy_entry = |name: &PathBuf| {
            self.copy(
                At {
                    folder: &from,
                    name,
                },
                At {
                    folder: &made.folder,
                    name,
                },
                &path.join(name),
            )
        };
        let mut folders = Vec::new();
        for entry in from.entries().map_err(in_folder)? {
            let entry = entry?;
            let name = PathBuf::from(entry.file_name());
            if entry.file_type()?.is_dir() {
                folders.push(name);
            } else {
                copy_entry(&name)?;
            }
        }
        for_each(&folders, copy_entry)?;
        if made.is_new {
            attributes(metadata).apply_to_folder(&made.folder)?;
        }
        Ok(())
    }

    fn copy_leaf(
        &self,
        source: At<'_>,
        metadata: &Metadata,
        target: At<'_>,
        path: &Path,
    ) -> io::Result<()> {
        let placer = &self.copier.placer;
        if metadata.is_symlink() {
            return placer.symlink(target, &source.folder.read_link_contents(source.name)?);
        }
        if !metadata.is_file() {
            return Ok(());
        }
        if self.copier.shares_files {
            return source
                .folder
                .hard_link(source.name, target.folder, target.name);
        }
        if metadata.nlink() == 1 {
            return copy_file(placer, source, metadata, target);
        }
        // Held throughout, so that no other thread meets this file with its copy half made.
        let mut firsts = self.firsts.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = (metadata.dev(), metadata.ino());
        if let Some(first) = firsts.get(&identity)
            && placer.hard_link(target, self.top, first).is_ok()
        {
            return Ok(());
        }
        copy_file(placer, source, metadata, target)?;
        firsts.insert(identity, path.to_owned());
        Ok(())
    }
}

/// Small files cost mostly system calls, which overlap well from one folder to the next.
#[cfg(feature = "parallel")]
fn for_each(
    folders: &[PathBuf],
    copy: impl Fn(&PathBuf) -> io::Result<()> + Send + Sync,
) -> io::Result<()> {
    use rayon::prelude::*;

    folders.par_iter().try_for_each(copy)
}

#[cfg(not(feature = "parallel"))]
fn for_each(folders: &[PathBuf], copy: impl Fn(&PathBuf) -> io::Result<()>) -> io::Result<()> {
    folders.iter().try_for_each(copy)
}

fn attributes(metadata: &Metadata) -> Attributes {
    Attributes {
        mode: Some(metadata.mode()),
        modified: metadata.modified().ok().map(|time| time.into_std()),
    }
}

/// The kernel does the copying, and so shares blocks where the filesystem can.
fn copy_file(placer: &Placer, source: At<'_>, listed: &Metadata, target: At<'_>) -> io::Result<()> {
    let (mut source, metadata) = permission::open_file(source, listed)?;
    let length = metadata.len();
    let mut copy = placer.begin_file(target, attributes(listed))?;
    if let Some(contents) = read_if_generated(&mut source, &metadata)? {
        copy.write_all(&contents)?;
        return copy.finish();
    }
    if !is_sparse(&metadata) {
        copy.expect(length)?;
        io::copy(&mut source.take(length), copy.file())?;
        return copy.finish();
    }
    // Holes stay holes: a workload can make a terabyte of them at no cost.
    copy.expect(metadata.blocks() * 512)?;
    let mut offset = 0;
    while let Some(data) = next_data(&source, offset..length)? {
        source.seek(io::SeekFrom::Start(data.start))?;
        copy.file().seek(io::SeekFrom::Start(data.start))?;
        io::copy(&mut (&source).take(data.end - data.start), copy.file())?;
        offset = data.end;
    }
    copy.file().set_len(length)?;
    copy.finish()
}

/// Files in /proc and /sys take no space, and claim to be empty or one page long whatever they
/// hold.
pub(crate) fn read_if_generated(
    file: &mut File,
    metadata: &std::fs::Metadata,
) -> io::Result<Option<Vec<u8>>> {
    const MOST: usize = 16 << 20;
    if metadata.blocks() > 0 || metadata.len() > BLOCK {
        return Ok(None);
    }
    let mut contents = Vec::new();
    if file.take(MOST as u64).read_to_end(&mut contents)? == MOST {
        return Err(io::Error::other("it has no size, and holds over 16 MiB"));
    }
    Ok(Some(contents))
}

pub(crate) fn is_sparse(metadata: &std::fs::Metadata) -> bool {
    metadata.blocks() * 512 + BLOCK < metadata.len()
}

/// The first stretch of data in `rest`. There is none if only a hole is left.
fn next_data(file: &File, rest: Range<u64>) -> io::Result<Option<Range<u64>>> {
    if rest.is_empty() {
        return Ok(None);
    }
    match seek(file, SeekFrom::Data(rest.start)) {
        Ok(start) => Ok(Some(
            start..seek(file, SeekFrom::Hole(start))?.max(start + 1),
        )),
        Err(Errno::NXIO) => Ok(None),
        // This filesystem does not tell of holes.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(Some(rest)),
        Err(errno) => Err(errno.into()),
    }
}
