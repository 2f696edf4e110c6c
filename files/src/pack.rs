//! Writing trees as a tar archive, in flat memory. No symlink is followed.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, Metadata, MetadataExt};
use napbox_protocol::frame::CHUNK;
use tar::{Builder, EntryType, Header};

use crate::{
    At, Glob, about, check_depth,
    copy::{is_sparse, read_if_generated},
    list, permission,
};

const TAR_BLOCK: u64 = 512;

/// Packs with modes, times, symlinks and hard links. Sockets, FIFOs and devices are left out.
pub struct Packer<W: Write> {
    archive: Builder<W>,
    sparse: bool,
    /// The first name in the archive of each file that has several, by device and inode.
    firsts: BTreeMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<W> {
    /// The sink should be buffered.
    pub fn new(sink: W) -> Self {
        Self {
            archive: Builder::new(sink),
            sparse: false,
            firsts: BTreeMap::new(),
            buffer: Vec::new(),
        }
    }

    /// Sets whether holes are left out, which not every reader understands.
    pub fn sparse(self, sparse: bool) -> Self {
        Self { sparse, ..self }
    }

    /// The archive, to add entries of another kind.
    pub fn archive(&mut self) -> &mut Builder<W> {
        &mut self.archive
    }

    /// Has no later entry link to an earlier one.
    pub fn forget_links(&mut self) {
        self.firsts.clear();
    }

    /// Ends the archive.
    pub fn finish(self) -> io::Result<()> {
        self.archive.into_inner()?.flush()
    }

    /// Adds `source`, and all below it, as `path`.
    pub fn add(&mut self, source: At<'_>, path: &Path) -> io::Result<()> {
        let in_file = |error| about(path, error);
        let metadata = source
            .folder
            .symlink_metadata(source.name)
            .map_err(in_file)?;
        if !metadata.is_dir() {
            return self.add_leaf(source, &metadata, path).map_err(in_file);
        }
        check_depth(path)?;
        self.archive.append_data(
            &mut header(&metadata, EntryType::Directory),
            path,
            io::empty(),
        )?;
        let (folder, _unlocked) = permission::open_folder(source, &metadata).map_err(in_file)?;
        for entry in folder.entries().map_err(in_file)? {
            let name = PathBuf::from(entry?.file_name());
            self.add(
                At {
                    folder: &folder,
                    name: &name,
                },
                &path.join(&name),
            )?;
        }
        Ok(())
    }

    /// Adds what matches `glob` below `folder`, by its path from there. That nothing does is an
    /// error.
    pub fn add_matches(&mut self, folder: &Dir, glob: &Glob) -> io::Result<()> {
        let mut has_matched = false;
        list::walk(
            folder,
            list::Selection::Outermost(glob),
            &mut |source, path| {
                has_matched = true;
                self.add(source, path)
            },
        )?;
        if has_matched {
            Ok(())
        } else {
            Err(io::Error::new(io::ErrorKind::NotFound, "nothing matches"))
        }
    }

    fn add_leaf(&mut self, source: At<'_>, metadata: &Metadata, path: &Path) -> io::Result<()> {
        if metadata.is_symlink() {
            let target = source.folder.read_link_contents(source.name)?;
            return self.add_link(header(metadata, EntryType::Symlink), path, &target);
        }
        if !metadata.is_file() {
            return Ok(());
        }
        if metadata.nlink() > 1 {
            let identity = (metadata.dev(), metadata.ino());
            if let Some(first) = self.firsts.get(&identity).cloned() {
                return self.add_link(header(metadata, EntryType::Link), path, &first);
            }
            self.firsts.insert(identity, path.to_owned());
        }
        let (mut file, opened) = permission::open_file(source, metadata)?;
        if self.sparse && is_sparse(&opened) {
            return self.archive.append_file(path, &mut file);
        }
        let mut header = header(metadata, EntryType::Regular);
        if let Some(contents) = read_if_generated(&mut file, &opened)? {
            header.set_size(contents.len() as u64);
            return self.archive.append_data(&mut header, path, &contents[..]);
        }
        header.set_size(opened.len());
        // The builder would copy the contents a few kilobytes at a time.
        self.archive.append_data(&mut header, path, io::empty())?;
        self.add_contents(file, opened.len())
    }

    /// The builder's own way would tidy a short target, and `./a` would come back as `a`.
    fn add_link(&mut self, mut header: Header, path: &Path, target: &Path) -> io::Result<()> {
        if header
            .set_link_name_literal(target.as_os_str().as_encoded_bytes())
            .is_ok()
        {
            return self.archive.append_data(&mut header, path, io::empty());
        }
        self.archive.append_link(&mut header, path, target)
    }

    fn add_contents(&mut self, mut file: impl Read, length: u64) -> io::Result<()> {
        let sink = self.archive.get_mut();
        let mut left = length;
        while left > 0 {
            let step = usize::try_from(left).map_or(CHUNK, |left| left.min(CHUNK));
            if self.buffer.len() < step {
                self.buffer.resize(step, 0);
            }
            let read = file.read(&mut self.buffer[..step])?;
            if read == 0 {
                return Err(io::Error::other("it became shorter while it was read"));
            }
            sink.write_all(&self.buffer[..read])?;
            left -= read as u64;
        }
        let padding = length.next_multiple_of(TAR_BLOCK) - length;
        io::copy(&mut io::repeat(0).take(padding), sink)?;
        Ok(())
    }
}

fn header(metadata: &Metadata, kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(metadata.mode() & 0o1777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(u64::try_from(metadata.mtime()).unwrap_or(0));
    header
}
