//! Placing a tar archive that may be hostile. Nothing is written through a symlink, or anywhere but
//! at the destination.

use std::{
    cell::Cell,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use cap_std::fs::Dir;
use napbox_protocol::frame::CHUNK;
use tar::{Archive, EntryType};

use crate::{
    At, Attributes, Glob, Placer, about, check_depth, paths, permission::shuts_owner_out,
    placer::NewFile,
};

/// The most that the headers before an entry may take. The tar reader holds them in memory.
const MAX_HEADERS: u64 = 1 << 20;
/// The most that the sparse files of one archive may measure. Their holes take time to pass over.
const MAX_SPARSE: u64 = 1 << 40;
/// How many of the symlinks that are left out are named.
const MAX_LEFT_OUT: usize = 100;

/// One entry of an archive that is being read.
pub type TarEntry<'a, 'source> = tar::Entry<'a, &'source mut dyn Read>;

/// A reader that fails once it has given more than it was allowed.
struct Rationed<'a, R> {
    source: R,
    ration: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer)?;
        let left = self.ration.get().checked_sub(read as u64);
        self.ration
            .set(left.ok_or_else(|| malformed("a header is over 1 MiB"))?);
        Ok(read)
    }
}

fn malformed(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// Calls `visit` for each entry of an archive, in flat memory. The source should be buffered.
pub fn read_entries(
    source: impl Read,
    mut visit: impl FnMut(&mut TarEntry<'_, '_>) -> io::Result<()>,
) -> io::Result<()> {
    let ration = Cell::new(MAX_HEADERS);
    let mut source = Rationed {
        source,
        ration: &ration,
    };
    for entry in Archive::new(&mut source as &mut dyn Read).entries()? {
        // The tar reader gives its own complaints no kind, and quotes raw bytes in them.
        let mut entry = entry.map_err(|error| match error.kind() {
            io::ErrorKind::Other => malformed("it is no whole, uncompressed tar archive"),
            _ => error,
        })?;
        ration.set(entry.size().saturating_add(MAX_HEADERS));
        visit(&mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        ration.set(MAX_HEADERS);
    }
    Ok(())
}

/// What an archive may hold.
#[derive(Debug, Clone)]
pub enum Top {
    /// Anything.
    Any,
    /// One file or folder.
    One {
        /// Its path in the archive.
        packed: PathBuf,
        /// The name that it is to have.
        placed: PathBuf,
    },
    /// What matches a glob.
    Matches(Glob),
}

/// What an unpacking met.
#[derive(Debug, Default)]
pub struct Unpacked {
    /// The first symlinks that were left out, by their paths in the archive.
    pub left_out: Vec<PathBuf>,
    /// Whether some mode shuts its owner out.
    pub has_shut_files: bool,
}

/// Unpacks with modes, times, links and holes, merging folders and replacing all else.
pub struct Unpacker<'a> {
    placer: &'a Placer,
    destination: &'a Dir,
    top: Top,
    /// Whether a symlink that could lead out of what was packed is left out.
    confines_symlinks: bool,
    /// The folders from the destination down to the last entry.
    open: Vec<OpenFolder>,
    /// Folders whose mode would keep later entries out, innermost first.
    deferred: Vec<(PathBuf, Attributes)>,
    buffer: Vec<u8>,
    sparse_left: u64,
    unpacked: Unpacked,
}

struct OpenFolder {
    path: PathBuf,
    folder: Dir,
    /// Set when it is left. A folder that was there before keeps its own.
    attributes: Option<Attributes>,
}

impl<'a> Unpacker<'a> {
    /// Starts to unpack into `destination`.
    pub fn new(placer: &'a Placer, destination: &'a Dir, top: Top) -> Self {
        Self {
            placer,
            destination,
            top,
            confines_symlinks: false,
            open: Vec::new(),
            deferred: Vec::new(),
            buffer: Vec::new(),
            sparse_left: MAX_SPARSE,
            unpacked: Unpacked::default(),
        }
    }

    /// Sets whether symlinks that could lead out of what was packed are left out.
    pub fn confine_symlinks(self, confines_symlinks: bool) -> Self {
        Self {
            confines_symlinks,
            ..self
        }
    }

    /// Unpacks a whole archive. It reads the source to its end, so that a late error is not missed.
    pub fn unpack(mut self, mut source: impl Read) -> io::Result<Unpacked> {
        read_entries(&mut source, |entry| self.place(entry))?;
        io::copy(&mut source, &mut io::sink())?;
        self.finish()
    }

    /// Places one entry.
    pub fn place(&mut self, entry: &mut TarEntry<'_, '_>) -> io::Result<()> {
        if entry.header().entry_type().is_pax_global_extensions() {
            return Ok(());
        }
        let packed = entry.path()?.into_owned();
        self.place_as(entry, &packed)
            .map_err(|error| about(&packed, error))
    }

    /// Gives the folders their modes and times.
    pub fn finish(mut self) -> io::Result<Unpacked> {
        self.enter(Path::new(""))?;
        for (path, attributes) in &self.deferred {
            attributes.apply_to_folder(&self.destination.open_dir(path)?)?;
        }
        Ok(self.unpacked)
    }

    /// Where a path of the archive's belongs, below the destination.
    fn placed(&self, packed: &Path) -> io::Result<PathBuf> {
        let outside = || malformed("it lies outside what was to be copied");
        let path = paths::plain(packed).ok_or_else(outside)?;
        let placed = match &self.top {
            Top::Any => path,
            Top::Matches(glob) if glob.covers(&path) => path,
            Top::Matches(_) => return Err(outside()),
            Top::One { packed, placed } => {
                let packed = paths::plain(packed).ok_or_else(outside)?;
                let below = path.strip_prefix(packed).map_err(|_| outside())?;
                paths::plain(&placed.join(below)).ok_or_else(outside)?
            }
        };
        check_depth(paths::parent(&placed))?;
        Ok(placed)
    }

    fn place_as(&mut self, entry: &mut TarEntry<'_, '_>, packed: &Path) -> io::Result<()> {
        let path = self.placed(packed)?;
        let kind = entry.header().entry_type();
        let mode = entry.header().mode()?;
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
        let attributes = Attributes {
            mode: Some(mode),
            modified,
        };
        self.unpacked.has_shut_files |= shuts_owner_out(mode, kind.is_dir());
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return if kind.is_dir() {
                Ok(())
            } else {
                Err(io::ErrorKind::IsADirectory.into())
            };
        };
        self.enter(parent)?;
        let folder = self
            .open
            .last()
            .map_or(self.destination, |open| &open.folder);
        let at = At {
            folder,
            name: name.as_ref(),
        };
        match kind {
            EntryType::Directory => {
                let made = self.placer.folder(at)?;
                let attributes = made.is_new.then_some(attributes);
                self.open.push(OpenFolder {
                    path,
                    folder: made.folder,
                    attributes,
                });
                Ok(())
            }
            EntryType::Symlink => {
                let target = entry.link_name()?.unwrap_or_default();
                if !self.confines_symlinks || self.stays_inside(&path, &target) {
                    return self.placer.symlink(at, &target);
                }
                if self.unpacked.left_out.len() < MAX_LEFT_OUT {
                    self.unpacked.left_out.push(packed.to_owned());
                }
                Ok(())
            }
            EntryType::Link => {
                let first = self.placed(&entry.link_name()?.unwrap_or_default())?;
                self.check_no_symlink_above(&first)?;
                self.placer.hard_link(at, self.destination, &first)
            }
            EntryType::Regular | EntryType::GNUSparse => {
                let length = entry.size();
                if length <= CHUNK as u64 && kind == EntryType::Regular {
                    let bytes = read_part(entry, &mut self.buffer, length)?;
                    return self.placer.put_file(at, bytes, attributes);
                }
                let mut file = self.placer.begin_file(at, attributes)?;
                if kind == EntryType::Regular {
                    file.expect(length)?;
                } else {
                    let left = self.sparse_left.checked_sub(length);
                    self.sparse_left =
                        left.ok_or_else(|| malformed("the sparse files measure over 1 TiB"))?;
                }
                fill(&mut file, entry, &mut self.buffer)?;
                file.finish()
            }
            _ => Err(malformed("it is no file, folder or link")),
        }
    }

    fn stays_inside(&self, path: &Path, target: &Path) -> bool {
        let below_top = match &self.top {
            Top::One { placed, .. } => path.strip_prefix(placed).unwrap_or(path),
            Top::Any | Top::Matches(_) => path,
        };
        paths::stays_inside(below_top, target)
    }

    /// Through a symlink of its own making, an archive could link to a neighbour of its
    /// destination.
    fn check_no_symlink_above(&self, path: &Path) -> io::Result<()> {
        let is_symlink = |above: &Path| {
            self.destination
                .symlink_metadata(above)
                .is_ok_and(|it| it.is_symlink())
        };
        if path.ancestors().any(is_symlink) {
            Err(malformed("it links to a file behind a symlink"))
        } else {
            Ok(())
        }
    }

    /// Makes `path` the innermost open folder.
    fn enter(&mut self, path: &Path) -> io::Result<()> {
        while let Some(left) = self.open.pop_if(|open| !path.starts_with(&open.path)) {
            match left.attributes {
                Some(attributes) if attributes.mode.is_some_and(|mode| mode & 0o700 != 0o700) => {
                    self.deferred.push((left.path, attributes));
                }
                Some(attributes) => attributes.apply_to_folder(&left.folder)?,
                None => {}
            }
        }
        for name in path.iter().skip(self.open.len()).map(Path::new) {
            let above = self.open.last();
            let folder = above.map_or(self.destination, |open| &open.folder);
            let path = above.map_or(name.to_owned(), |open| open.path.join(name));
            let folder = self.placer.folder(At { folder, name })?.folder;
            self.open.push(OpenFolder {
                path,
                folder,
                attributes: None,
            });
        }
        Ok(())
    }
}

/// Reads a chunk, or the `left` bytes if that is less.
fn read_part<'a>(
    entry: &mut impl Read,
    buffer: &'a mut Vec<u8>,
    left: u64,
) -> io::Result<&'a [u8]> {
    let length = usize::try_from(left).map_or(CHUNK, |left| left.min(CHUNK));
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    entry
        .read_exact(&mut buffer[..length])
        .map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => malformed("the archive is cut short"),
            _ => error,
        })?;
    Ok(&buffer[..length])
}

fn fill(file: &mut NewFile, entry: &mut TarEntry<'_, '_>, buffer: &mut Vec<u8>) -> io::Result<()> {
    static ZEROS: [u8; 4096] = [0; _];
    let is_sparse = entry.header().entry_type().is_gnu_sparse();
    let length = entry.size();
    let mut left = length;
    while left > 0 {
        let part = read_part(entry, buffer, left)?;
        left -= part.len() as u64;
        // The tar reader gives a hole as zeros.
        let is_hole = |block: &[u8]| block == &ZEROS[..block.len()];
        if !is_sparse || !part.chunks(ZEROS.len()).any(is_hole) {
            file.write_all(part)?;
        } else if part.chunks(ZEROS.len()).all(is_hole) {
            file.skip(part.len())?;
        } else {
            for block in part.chunks(ZEROS.len()) {
                if is_hole(block) {
                    file.skip(block.len())?
                } else {
                    file.write_all(block)?
                }
            }
        }
    }
    if is_sparse {
        file.file().set_len(length)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::Purpose;

    /// A header that no check has seen.
    fn entry(kind: u8, path: &str, target: &str) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::new(kind));
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_mode(0o700);
        header.set_mtime(1);
        header.set_size(0);
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_archive_reaches_a_neighbour_of_its_destination(
            entries in vec((prop_oneof![Just(b'0'), Just(b'1'), Just(b'2'), Just(b'5')], r"(out|canary)(/(a|a|\.\.|canary)){0,2}", r"\.\.|\.|canary|out/a/canary|out/canary|\.\./canary"), 1..6),
        ) {
            let scratch = tempfile::tempdir().unwrap();
            let folder = Dir::open_ambient_dir(scratch.path(), cap_std::ambient_authority()).unwrap();
            folder.write("canary", "alive").unwrap();
            let placer = Placer { purpose: Purpose::Outbound, ..Placer::default() };
            // Each by itself, so that one refusal does not hide the next.
            for (kind, path, target) in &entries {
                let top = Top::One { packed: "out".into(), placed: "out".into() };
                let _ = Unpacker::new(&placer, &folder, top).unpack(&entry(*kind, path, target)[..]);
            }
            let canary = std::fs::symlink_metadata(scratch.path().join("canary")).unwrap();
            prop_assert_eq!((canary.len(), std::os::unix::fs::MetadataExt::nlink(&canary)), (5, 1));
            prop_assert!(folder.entries().unwrap().all(|it| ["out", "canary"].map(Into::into).contains(&it.unwrap().file_name())));
        }
    }
}
