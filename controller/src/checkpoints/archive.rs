//! A checkpoint as one tar archive: `manifest.json`, `rootfs.tar`, `files/…`, and `end`.
//!
//! An archive that is read is untrusted. Its files are placed beneath a handle, and its size is
//! bounded.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use cap_std::{ambient_authority, fs::Dir};
use napbox_files::{At, BLOCK, Packer, Placer, TarEntry, Top, Unpacker, read_entries};
use sha2::{Digest, Sha256};
use tar::Header;

use super::{
    manifest::{MANIFEST, Manifest},
    parts::{HAS_SHUT_FILES, PARTS},
};
use crate::{
    error::{Error, ErrorKind, Result},
    files::open_folder,
    spec::Size,
};

pub(super) const ROOTFS: &str = "rootfs.tar";
const FILES: &str = "files";
/// The last entry. It holds the SHA-256, in hexadecimal, of every byte before its contents.
const END: &str = "end";
const DIGEST_LENGTH: u64 = 64;
const MAX_MANIFEST: u64 = 1 << 20;
const BUFFER: usize = 1 << 20;

/// A reader or a writer that keeps the digest of what has passed.
struct Digesting<'a, T> {
    stream: T,
    digest: &'a RefCell<Sha256>,
}

impl<R: Read> Read for Digesting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.stream.read(buffer)?;
        self.digest.borrow_mut().update(&buffer[..read]);
        Ok(read)
    }
}

impl<W: Write> Write for Digesting<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.stream.write(bytes)?;
        self.digest.borrow_mut().update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

fn in_hexadecimal(digest: &RefCell<Sha256>) -> String {
    digest
        .borrow()
        .clone()
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn header(name: &str, size: u64) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_path(name)?;
    header.set_cksum();
    Ok(header)
}

pub(super) fn pack(
    sink: impl Write,
    manifest: &Manifest,
    rootfs: File,
    folder: &Path,
) -> io::Result<()> {
    let digest = RefCell::default();
    let mut packer = Packer::new(Digesting {
        stream: sink,
        digest: &digest,
    })
    .sparse(true);
    let json = serde_json::to_vec_pretty(manifest)?;
    packer
        .archive()
        .append(&header(MANIFEST, json.len() as u64)?, &json[..])?;
    packer.archive().append(
        &header(ROOTFS, rootfs.metadata()?.len())?,
        BufReader::with_capacity(BUFFER, rootfs),
    )?;
    let folder = Dir::open_ambient_dir(folder, ambient_authority())?;
    for part in PARTS.iter().filter(|part| folder.exists(part)) {
        packer.add(
            At {
                folder: &folder,
                name: part.as_ref(),
            },
            &Path::new(FILES).join(part),
        )?;
        packer.forget_links();
    }
    let sink = packer.archive().get_mut();
    sink.write_all(header(END, DIGEST_LENGTH)?.as_bytes())?;
    sink.write_all(format!("{:\0<512}", in_hexadecimal(&digest)).as_bytes())?;
    packer.finish()
}

/// Places an archive in the folder `top`, its root filesystem as the file [`ROOTFS`].
pub(super) fn unpack(source: impl BufRead, top: &Path, limit: Size) -> Result<Manifest> {
    read(source, &open_folder(top)?, limit.as_bytes()).map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => Error::new(
            ErrorKind::TooLarge,
            format!("the archive unpacks to over {limit}"),
        )
        .fix("raise max_import"),
        io::ErrorKind::StorageFull => Error::io("unpack the archive", &error),
        _ => {
            Error::invalid(format!("not a whole napbox checkpoint: {error}")).fix("export it again")
        }
    })
}

fn read(mut source: impl BufRead, folder: &Dir, limit: u64) -> io::Result<Manifest> {
    check_plain(&mut source)?;
    let placer = Placer::default();
    let folders: Vec<Dir> = PARTS
        .iter()
        .map(|part| placer.folders(folder, part.as_ref()))
        .collect::<io::Result<_>>()?;
    let part = |(name, folder): (&&'static str, _)| {
        let packed = Path::new(FILES).join(name);
        let top = Top::One {
            packed: packed.clone(),
            placed: ".".into(),
        };
        Part {
            name,
            packed,
            unpacker: Unpacker::new(&placer, folder, top),
            is_present: false,
        }
    };
    let digest = RefCell::default();
    let mut reader = Reader {
        folder,
        parts: PARTS.iter().zip(&folders).map(part).collect(),
        digest: &digest,
        room: limit,
        manifest: None,
        has_ended: false,
    };
    read_entries(
        Digesting {
            stream: source,
            digest: &digest,
        },
        |entry| reader.take(entry),
    )?;
    let manifest = reader.finish()?;

    let rootfs = folder
        .open(ROOTFS)
        .map_err(|_| io::Error::other("it has no rootfs.tar"))?;
    let mut rootfs = BufReader::with_capacity(BUFFER, rootfs);
    check_plain(&mut rootfs)?;
    // The engine would fill the holes of these files.
    let mut room = limit;
    read_entries(rootfs, |entry| charge(&mut room, entry.size()))?;
    Ok(manifest)
}

/// The engine would inflate a compressed root filesystem, past any limit.
fn check_plain(source: &mut impl BufRead) -> io::Result<()> {
    let is_compressed = |magic: &[u8; 4]| !magic.is_ascii() || magic.starts_with(b"BZh");
    if source.fill_buf()?.first_chunk().is_some_and(is_compressed) {
        return Err(io::Error::other(
            "it or its root filesystem is compressed, and has to be plain tar",
        ));
    }
    Ok(())
}

/// Each entry costs a block besides its contents.
fn charge(room: &mut u64, size: u64) -> io::Result<()> {
    *room = room
        .checked_sub(size.saturating_add(BLOCK))
        .ok_or(io::ErrorKind::FileTooLarge)?;
    Ok(())
}

struct Part<'a> {
    name: &'static str,
    packed: PathBuf,
    unpacker: Unpacker<'a>,
    is_present: bool,
}

struct Reader<'a> {
    folder: &'a Dir,
    parts: Vec<Part<'a>>,
    digest: &'a RefCell<Sha256>,
    room: u64,
    manifest: Option<Manifest>,
    has_ended: bool,
}

impl Reader<'_> {
    fn take(&mut self, entry: &mut TarEntry<'_, '_>) -> io::Result<()> {
        let path = entry.path()?.into_owned();
        // Holes cost nothing here, but a filesystem that has none would fill them.
        if entry.size() > self.room {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let keeps_holes = entry.header().entry_type().is_gnu_sparse() && path.starts_with(FILES);
        charge(
            &mut self.room,
            if keeps_holes {
                entry.header().entry_size()?
            } else {
                entry.size()
            },
        )?;

        if self.has_ended {
            return Err(io::Error::other("it goes on after its end"));
        }
        match path.to_str() {
            Some(MANIFEST) if self.manifest.is_none() && entry.size() <= MAX_MANIFEST => {
                self.manifest = Some(Manifest::parse(io::read_to_string(entry)?.as_bytes())?);
            }
            _ if self.manifest.is_none() => {
                return Err(io::Error::other("it does not start with a manifest"));
            }
            Some(ROOTFS) => drop(io::copy(
                &mut BufReader::with_capacity(BUFFER, entry),
                &mut self.folder.create(ROOTFS)?,
            )?),
            Some(END) => {
                let expected = in_hexadecimal(self.digest);
                if io::read_to_string(entry.take(DIGEST_LENGTH))? != expected {
                    return Err(io::Error::other("it is damaged: its digest does not match"));
                }
                self.has_ended = true;
            }
            _ if path == Path::new(FILES) && entry.size() == 0 => {}
            _ => {
                let part = self
                    .parts
                    .iter_mut()
                    .find(|part| path.starts_with(&part.packed));
                let part = part.ok_or_else(|| {
                    io::Error::other(format!("the entry {path:?} lies outside its folders"))
                })?;
                part.is_present = true;
                part.unpacker.place(entry)?;
            }
        }
        Ok(())
    }

    fn finish(self) -> io::Result<Manifest> {
        let Some(manifest) = self.manifest.filter(|_| self.has_ended) else {
            return Err(io::Error::other("it is cut short"));
        };
        for part in self.parts {
            if part.unpacker.finish()?.has_shut_files {
                self.folder.create(HAS_SHUT_FILES)?;
            }
            if !part.is_present {
                self.folder.remove_dir(part.name)?;
            }
        }
        Ok(manifest)
    }
}
