//! A checkpoint as one tar archive: `manifest.json`, `rootfs.tar`, `files/…`, and `end`.
//!
//! An archive that is imported is untrusted. Its files are placed beneath a handle, its root filesystem is
//! flat and gets a tag of ours, and its spec loses all that would give it more than a new sandbox has.

use std::{
    cell::{Cell as Counter, RefCell},
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, Read, Write},
    path::{Component, Path, PathBuf},
};

use cap_std::fs::{Dir, MetadataExt, OpenOptions, Permissions, PermissionsExt};
use napbox_watchdog::tree::MAX_DEPTH;
use sha2::{Digest, Sha256};
use tar::{Archive, Builder, EntryType, Header};
use tokio_util::io::ReaderStream;

use super::{
    Checkpoint, Fleet,
    checkpoints::{HAS_SHUT_FILES, MANIFEST, Manifest, PARTS, TAGS},
    images::Image,
    packages::custom_reference,
    stored::{self, Versioned},
};
use crate::{
    engine::ImageDetails,
    error::{Doing, Error, ErrorKind, Result, on_own_thread},
    sandbox::{Opened, open_folder, shuts_owner_out},
    spec::{Network, Size, Source, Spec, User},
};

const ROOTFS: &str = "rootfs.tar";
const FILES: &str = "files";
/// The last entry. It holds the SHA-256, in hexadecimal, of every byte before its contents.
const END: &str = "end";
/// The most that a manifest, or the headers before an entry, may take.
const MAX_METADATA: u64 = 1 << 20;
/// What each entry costs against the limit besides its contents.
const ENTRY_COST: u64 = 4096;

impl Checkpoint {
    /// What an archive's `manifest.json` says, to look at before importing it.
    pub fn from_manifest(json: &[u8]) -> Result<Self> {
        parse_manifest(json)
            .map(Self::from)
            .map_err(|error| Error::invalid(format!("not a checkpoint's manifest: {error}")))
    }
}

impl Fleet {
    /// Writes a checkpoint as one archive, which another host can import without having its image.
    pub async fn export_checkpoint(&self, tag: &str, sink: impl Write + Send + 'static) -> Result<()> {
        let (held, scratch) = (self.hold(tag).await?, self.new_checkpoint().await?);
        let exported = async {
            let (mut manifest, rootfs, folder) =
                (held.manifest()?, scratch.folder.join(ROOTFS), held.folder.clone());
            manifest.tag = tag.into();
            self.flatten(&manifest.image.id, &rootfs).await?;
            let _turn = self.turn_to_read(&held).await?;
            on_own_thread(move || {
                pack(sink, &manifest, &rootfs, &folder).doing("write", "the archive".as_ref())
            })
            .await
        };
        self.tidy(exported.await, scratch).await
    }

    /// Reads an archive in as a checkpoint, under `tag` or else the tag that it was exported with. It comes
    /// with no mounts, no network, this host's deadlines and at least this host's usual isolation.
    pub async fn import_checkpoint(
        &self,
        source: impl Read + Send + 'static,
        tag: Option<&str>,
    ) -> Result<Checkpoint> {
        tag.map(|tag| self.home().named(TAGS, tag)).transpose()?;
        self.check_free_disk()?;
        let (held, limit) = (self.new_checkpoint().await?, self.settings().max_import);
        let imported = async {
            let folder = held.folder.clone();
            let theirs = on_own_thread(move || unpack(source, &folder, limit)).await?;
            let here = &self.engine().traits().await?.architecture;
            if let Some(other) = theirs.architecture.as_ref().filter(|other| *other != here) {
                let message =
                    format!("the archive holds programs for {other:?}, and this engine runs {here}");
                return Err(Error::invalid(message)
                    .fix("import it on a host of its own kind, and move its files with `napbox cp`"));
            }
            // Unless the user names it, an archive does not get to pick which checkpoint it replaces.
            if tag.is_none() && self.tags().contains(&theirs.tag) {
                return Err(Error::invalid(format!("a checkpoint is tagged {} already", theirs.tag))
                    .fix("name a tag with --tag"));
            }
            let tag = tag.map_or(theirs.tag, String::from);
            self.home().named(TAGS, &tag)?;
            let reference = custom_reference(&held.key);
            let spec = self.disarm(theirs.spec, &reference);
            spec.check()?;
            let rootfs = held.folder.join(ROOTFS);
            let file = tokio::fs::File::open(&rootfs).await.doing("read", &rootfs)?;
            self.engine().import(&reference, ReaderStream::with_capacity(file, 1 << 20)).await?;
            fs::remove_file(&rootfs).doing("remove", &rootfs)?;
            let id = self.engine().image(&reference).await?.map(|image| image.id).unwrap_or_default();
            let env = theirs.image.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
            let image = Image::from(ImageDetails { id, env, layers: 1 });
            let manifest = Manifest { format: Manifest::FORMAT, tag, spec, image, ..theirs };
            self.publish(&held, &manifest).await.map(|()| manifest.into())
        };
        self.tidy(imported.await, held).await
    }

    fn disarm(&self, theirs: Spec, reference: &str) -> Spec {
        let Spec {
            memory, cpus, pids, shm, disk, packages, env, labels, read_only, isolation, source, ..
        } = theirs;
        let ours = Spec { network: Network::None, user: User::Sandbox, ..self.default_spec() };
        // Another host's image name would have this one pull whatever the archive chose.
        let source = source.runtime().map_or_else(|| Source::Image(reference.into()), Source::Runtime);
        Spec {
            source,
            memory,
            cpus,
            pids,
            shm,
            disk,
            packages,
            env,
            labels,
            read_only,
            isolation: isolation.max(ours.isolation),
            ..ours
        }
    }
}

fn pack(sink: impl Write, manifest: &Manifest, rootfs: &Path, folder: &Path) -> io::Result<()> {
    let digest = Tally::default();
    let mut archive = Builder::new(Tallied(io::BufWriter::with_capacity(1 << 20, sink), &digest));
    archive.follow_symlinks(false);
    let header = |name: &str, size: usize| {
        let mut header = Header::new_gnu();
        header.set_size(size as u64);
        header.set_mode(0o644);
        header.set_path(name).map(|()| header.set_cksum()).map(|()| header)
    };
    let json = serde_json::to_vec_pretty(manifest)?;
    archive.append(&header(MANIFEST, json.len())?, &json[..])?;
    archive.append_path_with_name(rootfs, ROOTFS)?;
    let top = Dir::open_ambient_dir(folder, cap_std::ambient_authority())?;
    for part in PARTS.iter().filter(|part| top.exists(part)) {
        Packer { archive: &mut archive, folder, firsts: HashMap::new() }.add(&top, part.as_ref())?;
    }
    archive.get_mut().write_all(header(END, 64)?.as_bytes())?;
    let block = format!("{:\0<512}", digest.hex());
    archive.get_mut().write_all(block.as_bytes())?;
    archive.into_inner()?.flush()
}

/// Adds one part of a checkpoint to an archive.
struct Packer<'a, W: Write> {
    archive: &'a mut Builder<W>,
    folder: &'a Path,
    /// The first name in the archive of each file that has several, by inode.
    firsts: HashMap<u64, PathBuf>,
}

impl<W: Write> Packer<'_, W> {
    /// `path` is below the checkpoint's folder, and its last name is in `parent`.
    fn add(&mut self, parent: &Dir, path: &Path) -> io::Result<()> {
        let name = Path::new(path.file_name().unwrap_or_default());
        let entry = Path::new(FILES).join(path);
        let metadata = parent.symlink_metadata(name)?;
        let mut header = Header::new_gnu();
        header.set_metadata(&self.folder.join(path).symlink_metadata()?);
        if metadata.is_file() && metadata.nlink() > 1 {
            if let Some(first) = self.firsts.get(&metadata.ino()) {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.archive.append_link(&mut header, &entry, first);
            }
            self.firsts.insert(metadata.ino(), entry.clone());
        }
        let opened = Opened::if_shut(parent, name, &metadata)?;
        match &opened {
            // This keeps holes, and reads the mode afresh.
            None => self.archive.append_path_with_name(self.folder.join(path), &entry)?,
            Some(_) if metadata.is_dir() => self.archive.append_data(&mut header, &entry, io::empty())?,
            Some(_) => self.archive.append_data(&mut header, &entry, parent.open(name)?)?,
        }
        if metadata.is_dir() {
            let folder = parent.open_dir(name)?;
            for child in folder.entries()? {
                self.add(&folder, &path.join(child?.file_name()))?;
            }
        }
        Ok(())
    }
}

/// The digest of what has passed, and how much more may be read: the tar reader buffers names and attributes whole.
#[derive(Default)]
struct Tally {
    digest: RefCell<Sha256>,
    ration: Counter<u64>,
}

impl Tally {
    fn hex(&self) -> String {
        self.digest.borrow().clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

struct Tallied<'a, T>(T, &'a Tally);

impl<R: Read> Read for Tallied<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (read, Tally { digest, ration }) = (self.0.read(buffer)?, self.1);
        ration.set(ration.get().checked_sub(read as u64).ok_or(io::Error::other("a header is over 1 MiB"))?);
        digest.borrow_mut().update(&buffer[..read]);
        Ok(read)
    }
}

impl<W: Write> Write for Tallied<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|written| self.1.digest.borrow_mut().update(&bytes[..*written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Calls `visit` for each entry, having charged to `room` the size that `size_of` gives it.
fn walk(
    source: impl Read,
    tally: &Tally,
    room: &mut u64,
    size_of: fn(&tar::Entry<'_, &mut dyn Read>) -> io::Result<u64>,
    mut visit: impl FnMut(&mut tar::Entry<'_, &mut dyn Read>) -> io::Result<()>,
) -> io::Result<()> {
    let (mut source, ration) = (io::BufReader::with_capacity(1 << 20, source), &tally.ration);
    // The engine would inflate a compressed root filesystem, past any limit.
    if source
        .fill_buf()?
        .first_chunk::<4>()
        .is_some_and(|magic| !magic.is_ascii() || magic.starts_with(b"BZh"))
    {
        return Err(io::Error::other("it or its root filesystem is compressed, and has to be plain tar"));
    }
    ration.set(MAX_METADATA);
    let mut reader = Tallied(source, tally);
    for entry in Archive::new(&mut reader as &mut dyn Read).entries()? {
        let mut entry = entry?;
        // Holes cost nothing here, but a filesystem that has none would fill them.
        if entry.size() > *room {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        *room = room
            .checked_sub(size_of(&entry)?.saturating_add(ENTRY_COST))
            .ok_or(io::ErrorKind::FileTooLarge)?;
        ration.set(entry.size().saturating_add(MAX_METADATA));
        visit(&mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        ration.set(MAX_METADATA);
    }
    Ok(())
}

/// Reads a manifest, which may be anything.
fn parse_manifest(json: &[u8]) -> io::Result<Manifest> {
    stored::read(json).map_err(|problem| io::Error::other(problem.to_string()))
}

/// Holes take no room in the files that are placed here. The engine would fill those of a root filesystem.
fn size_on_disk(entry: &tar::Entry<'_, &mut dyn Read>) -> io::Result<u64> {
    let keeps_holes = entry.header().entry_type().is_gnu_sparse() && entry.path()?.starts_with(FILES);
    if keeps_holes { entry.header().entry_size() } else { Ok(entry.size()) }
}

fn unpack(source: impl Read, top: &Path, limit: Size) -> Result<Manifest> {
    let folder = &open_folder(top)?;
    let (mut manifest, mut ended, mut modes) = (None, false, Vec::new());
    let read = || {
        let tally = Tally::default();
        walk(source, &tally, &mut limit.as_bytes(), size_on_disk, |entry| {
            let path = entry.path()?.into_owned();
            match (path.to_str(), &manifest) {
                (Some(MANIFEST), None) if entry.size() <= MAX_METADATA => {
                    manifest = Some(parse_manifest(io::read_to_string(entry)?.as_bytes())?)
                }
                (_, None) => return Err(io::Error::other("it does not start with a manifest")),
                (Some(ROOTFS), _) if !ended => drop(io::copy(entry, &mut folder.create(ROOTFS)?)?),
                _ if ended => return Err(io::Error::other("it goes on after its end")),
                (Some(END), _) => {
                    let (expected, mut stated) = (tally.hex(), String::new());
                    entry.take(64).read_to_string(&mut stated)?;
                    ended = (stated == expected)
                        .then_some(true)
                        .ok_or(io::Error::other("it is damaged: its digest does not match"))?;
                }
                _ if path == Path::new(FILES) && entry.size() == 0 => {}
                _ => modes.extend(place(folder, top, &path, entry)?),
            }
            Ok(())
        })?;
        // Last and deepest first, as a mode may forbid writing.
        modes.drain(..).rev().try_for_each(|(part, path, mode)| {
            folder.open_dir(part)?.set_permissions(path, Permissions::from_mode(mode))
        })?;
        ended.then_some(()).ok_or(io::Error::other("it is cut short"))?;
        walk(
            folder.open(ROOTFS).map_err(|_| io::Error::other("it has no rootfs.tar"))?,
            &Tally::default(),
            &mut limit.as_bytes(),
            |entry| Ok(entry.size()),
            |_| Ok(()),
        )?;
        manifest.take().ok_or(io::Error::other("it has no manifest"))
    };
    read().map_err(|error: io::Error| match error.kind() {
        io::ErrorKind::FileTooLarge => {
            Error::new(ErrorKind::TooLarge, format!("the archive unpacks to over {limit}"))
                .fix("raise max_import")
        }
        io::ErrorKind::StorageFull => Error::io("unpack the archive", &error),
        _ => Error::invalid(format!("not a whole napbox checkpoint: {error}")).fix("export it again"),
    })
}

/// Writes one entry of `files/PART/…` beneath that part. Returns a folder's mode, to be set afterwards.
fn place(
    folder: &Dir,
    top: &Path,
    path: &Path,
    entry: &mut tar::Entry<'_, &mut dyn Read>,
) -> io::Result<Option<(&'static str, PathBuf, u32)>> {
    let within = |part: &'static str| Some((part, path.strip_prefix(Path::new(FILES).join(part)).ok()?));
    let is_plain = |below: &Path| {
        below.components().all(|it| matches!(it, Component::Normal(_))) && below.iter().count() < MAX_DEPTH
    };
    let Some((part, below)) = PARTS.into_iter().find_map(within).filter(|(_, below)| is_plain(below)) else {
        return Err(io::Error::other(format!("the entry {path:?} lies outside its folders")));
    };
    folder.create_dir_all(part)?;
    let (root, mode) = (folder.open_dir(part)?, entry.header().mode()? & 0o777);
    if shuts_owner_out(mode, entry.header().entry_type().is_dir()) {
        folder.create(HAS_SHUT_FILES)?;
    }
    match entry.header().entry_type() {
        EntryType::Directory if below == Path::new("") => {}
        EntryType::Directory => {
            let sticky = entry.header().mode()? & 0o1000;
            return root.create_dir_all(below).map(|()| Some((part, below.into(), mode | sticky)));
        }
        EntryType::Symlink => root.symlink_contents(entry.link_name()?.unwrap_or_default(), below)?,
        EntryType::Link => {
            let first = entry.link_name()?.unwrap_or_default();
            let outside = |_| io::Error::other(format!("the link {path:?} leads outside its folder"));
            root.hard_link(first.strip_prefix(Path::new(FILES).join(part)).map_err(outside)?, &root, below)?;
        }
        EntryType::GNUSparse => {
            // Only the reader's own unpacking leaves holes. It goes by a path, so it gets one of our choosing.
            const INCOMING: &str = "incoming";
            entry.unpack(top.join(INCOMING))?;
            folder.rename(INCOMING, &root, below)?;
        }
        EntryType::Regular => {
            let mut file: File =
                root.open_with(below, OpenOptions::new().write(true).create_new(true))?.into_std();
            io::copy(entry, &mut file)?;
            file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
            let modified =
                std::time::UNIX_EPOCH.checked_add(std::time::Duration::from_secs(entry.header().mtime()?));
            modified.map_or(Ok(()), |time| file.set_modified(time))?;
        }
        _ => return Err(io::Error::other(format!("the entry {path:?} is no file, folder or symlink"))),
    }
    Ok(None)
}
