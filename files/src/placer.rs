//! Making files, folders and links directly in a folder. No symlink is followed or written through.

use std::{
    fs::{File, Permissions},
    io::{self, Seek, Write},
    os::unix::fs::{MetadataExt as _, PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions};
use napbox_protocol::settings::Ids;
use rustix::{
    fs::{AtFlags, Gid, Timespec, Timestamps, Uid, chownat, utimensat},
    process::geteuid,
};

use crate::{BLOCK, Draft, MAX_DEPTH, Quota, Room};

/// The time of a symlink that came out of a sandbox, in seconds since the Unix epoch. Reproducible
/// builds have taken 0 and 1.
const MARK: i64 = 2;

/// Whether a symlink on the host came out of a sandbox, and so could lead anywhere.
pub fn is_marked(metadata: &std::fs::Metadata) -> bool {
    metadata.is_symlink() && metadata.mtime() == MARK
}

/// Whose folder is written to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Purpose {
    /// One that nobody sees until all is written. A name that is taken is an error.
    #[default]
    Staging,
    /// A sandbox's. Each file appears only once it is whole.
    Inbound,
    /// The user's. Files appear likewise, and symlinks are marked as a sandbox's.
    Outbound,
}

/// How to write.
#[derive(Clone, Default)]
pub struct Placer {
    /// Whose folder it is.
    pub purpose: Purpose,
    /// Who is to own what is made, if not this process's user. That takes root.
    pub owner: Option<Ids>,
    /// The disk limit that it counts against.
    pub quota: Option<Arc<dyn Quota>>,
}

/// A name directly in a folder.
#[derive(Clone, Copy)]
pub struct At<'a> {
    /// The folder.
    pub folder: &'a Dir,
    /// The name.
    pub name: &'a Path,
}

/// What a file or folder has besides its contents. Setuid and setgid bits are never kept.
#[derive(Debug, Clone, Copy, Default)]
pub struct Attributes {
    /// Its permission bits.
    pub mode: Option<u32>,
    /// When it last changed.
    pub modified: Option<SystemTime>,
}

impl Attributes {
    fn apply(self, file: &File) -> io::Result<()> {
        if let Some(mode) = self.mode {
            file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        }
        match self.modified {
            Some(time) => file.set_modified(time),
            None => Ok(()),
        }
    }

    /// For a folder whose contents are all there, as its mode may forbid writing.
    pub(crate) fn apply_to_folder(self, folder: &Dir) -> io::Result<()> {
        // A handle may be good for paths alone.
        let folder = folder.open(".")?.into_std();
        if let Some(time) = self.modified {
            folder.set_modified(time)?;
        }
        match self.mode {
            Some(mode) => folder.set_permissions(Permissions::from_mode(mode & 0o1777)),
            None => Ok(()),
        }
    }
}

/// A folder that has been made, or was there.
pub(crate) struct MadeFolder {
    pub folder: Dir,
    pub is_new: bool,
}

/// A file that is being written. Dropped unfinished, it leaves nothing, unless it is written in
/// place.
pub struct NewFile {
    target: Target,
    attributes: Attributes,
    room: Room,
    written: u64,
}

enum Target {
    Draft { draft: Draft, name: PathBuf },
    InPlace(File),
}

impl NewFile {
    pub(crate) fn file(&mut self) -> &mut File {
        match &mut self.target {
            Target::Draft { draft, .. } => &mut draft.file,
            Target::InPlace(file) => file,
        }
    }

    /// Takes room for bytes that do not come through [`Write`].
    pub(crate) fn expect(&mut self, bytes: u64) -> io::Result<()> {
        self.room.grow_to(bytes)
    }

    /// Leaves a hole.
    pub(crate) fn skip(&mut self, bytes: usize) -> io::Result<()> {
        self.file()
            .seek_relative(i64::try_from(bytes).map_err(io::Error::other)?)
    }

    /// Puts the file in its place.
    pub fn finish(mut self) -> io::Result<()> {
        self.attributes.apply(self.file())?;
        match self.target {
            Target::Draft { draft, name } => draft.publish(&name),
            Target::InPlace(_) => Ok(()),
        }
    }
}

impl Write for NewFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room.grow_to(self.written + bytes.len() as u64)?;
        self.file().write_all(bytes)?;
        self.written += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Placer {
    fn room(&self, bytes: u64) -> io::Result<Room> {
        Room::take(self.quota.as_ref(), bytes)
    }

    /// Writes a file whose name is free. Failing, it leaves nothing.
    pub fn create_file(&self, at: At<'_>, bytes: &[u8], attributes: Attributes) -> io::Result<()> {
        let _room = self.room(bytes.len() as u64)?;
        let mut file = create_new(at)?;
        let written = give_file(&file, self.owner)
            .and_then(|()| file.write_all(bytes))
            .and_then(|()| attributes.apply(&file));
        if written.is_err() {
            let _ = at.folder.remove_file(at.name);
        }
        written
    }

    /// Writes a file that is all in memory, in place of any old one.
    pub(crate) fn put_file(
        &self,
        at: At<'_>,
        bytes: &[u8],
        attributes: Attributes,
    ) -> io::Result<()> {
        // One write leaves no time to see half a file, so a new one needs no draft.
        match self.create_file(at, bytes, attributes) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let mut file = self.begin_file(at, attributes)?;
        file.write_all(bytes)?;
        file.finish()
    }

    /// Writes over a file, which keeps its inode, or makes it.
    pub fn overwrite_file(&self, at: At<'_>, bytes: &[u8]) -> io::Result<()> {
        match self.create_file(at, bytes, Attributes::default()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let _room = self.room(bytes.len() as u64)?;
        open_in_place(at)?.write_all(bytes)
    }

    /// Starts a file that takes the place of any file or symlink of that name. A file that is
    /// replaced keeps its owner, and its mode unless another is given.
    pub fn begin_file(&self, at: At<'_>, mut attributes: Attributes) -> io::Result<NewFile> {
        let room = self.room(0)?;
        if self.purpose == Purpose::Staging {
            let file = create_new(at)?;
            give_file(&file, self.owner)?;
            return Ok(NewFile {
                target: Target::InPlace(file),
                attributes,
                room,
                written: 0,
            });
        }
        let old = replaceable(at)?.filter(Metadata::is_file);
        let draft = Draft::new(at.folder);
        if let Some(old) = &old {
            let would_change_owner = self.purpose == Purpose::Inbound
                && self.owner.is_none()
                && old.uid() != geteuid().as_raw();
            // A file may be open to a user who cannot replace it.
            if would_change_owner || draft.is_err() {
                let target = Target::InPlace(open_in_place(at)?);
                return Ok(NewFile {
                    target,
                    attributes: if would_change_owner {
                        Attributes::default()
                    } else {
                        attributes
                    },
                    room,
                    written: 0,
                });
            }
            attributes.mode.get_or_insert(old.mode());
        }
        let draft = draft?;
        let old_owner = old.map(|old| Ids {
            uid: old.uid(),
            gid: old.gid(),
        });
        give_file(
            &draft.file,
            self.owner.map(|usual| old_owner.unwrap_or(usual)),
        )?;
        Ok(NewFile {
            target: Target::Draft {
                draft,
                name: at.name.into(),
            },
            attributes,
            room,
            written: 0,
        })
    }

    /// Opens a folder, and makes it first if need be.
    pub(crate) fn folder(&self, at: At<'_>) -> io::Result<MadeFolder> {
        let existing = at.folder.symlink_metadata(at.name).ok();
        if let Some(obstacle) = existing.as_ref().filter(|existing| !existing.is_dir()) {
            return Err(not_a_folder(obstacle));
        }
        let mut is_new = existing.is_none();
        if is_new {
            let _room = self.room(BLOCK)?;
            match at.folder.create_dir(at.name) {
                Ok(()) => self.give(at)?,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => is_new = false,
                Err(error) => return Err(error),
            }
        }
        Ok(MadeFolder {
            folder: at.folder.open_dir_nofollow(at.name)?,
            is_new,
        })
    }

    /// Opens the folder at `path` beneath `root`, and makes all that are missing.
    pub fn folders(&self, root: &Dir, path: &Path) -> io::Result<Dir> {
        if let Ok(folder) = root.open_dir(path) {
            return Ok(folder);
        }
        let mut folder = root.try_clone()?;
        for name in path.iter().map(Path::new) {
            folder = self
                .folder(At {
                    folder: &folder,
                    name,
                })?
                .folder;
        }
        Ok(folder)
    }

    /// Makes a symlink, in place of any file or symlink.
    pub fn symlink(&self, at: At<'_>, target: &Path) -> io::Result<()> {
        let _room = self.room(BLOCK)?;
        self.clear(at)?;
        at.folder.symlink_contents(target, at.name)?;
        if self.purpose == Purpose::Outbound {
            let time = Timespec {
                tv_sec: MARK,
                tv_nsec: 0,
            };
            let times = Timestamps {
                last_access: time,
                last_modification: time,
            };
            utimensat(at.folder, at.name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        self.give(at)
    }

    /// Gives the file at `first` beneath `root` another name, in place of any file or symlink.
    pub(crate) fn hard_link(&self, at: At<'_>, root: &Dir, first: &Path) -> io::Result<()> {
        let original = root.symlink_metadata(first)?;
        if !original.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "it is a hard link to no file",
            ));
        }
        let is_linked = |existing: Metadata| {
            existing.dev() == original.dev() && existing.ino() == original.ino()
        };
        if at.folder.symlink_metadata(at.name).is_ok_and(is_linked) {
            return Ok(());
        }
        self.clear(at)?;
        root.hard_link(first, at.folder, at.name)
    }

    fn clear(&self, at: At<'_>) -> io::Result<()> {
        if self.purpose != Purpose::Staging && replaceable(at)?.is_some() {
            at.folder.remove_file(at.name)?;
        }
        Ok(())
    }

    fn give(&self, at: At<'_>) -> io::Result<()> {
        let Some(Ids { uid, gid }) = self.owner else {
            return Ok(());
        };
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        Ok(chownat(
            at.folder,
            at.name,
            Some(Uid::from_raw(uid)),
            Some(Gid::from_raw(gid)),
            flags,
        )?)
    }

    /// Whether it is the owner's already.
    pub fn is_given(&self, at: At<'_>) -> bool {
        let Ok(metadata) = at.folder.symlink_metadata(at.name) else {
            return true;
        };
        self.owner.is_none_or(|owner| {
            owner
                == Ids {
                    uid: metadata.uid(),
                    gid: metadata.gid(),
                }
        })
    }

    /// Hands a whole tree to the owner, its top last, so that an interrupted change is taken up
    /// again.
    pub fn give_tree(&self, at: At<'_>) -> io::Result<()> {
        self.give_below(at, 0)
    }

    fn give_below(&self, at: At<'_>, depth: usize) -> io::Result<()> {
        if depth < MAX_DEPTH
            && let Ok(folder) = at.folder.open_dir_nofollow(at.name)
        {
            for entry in folder.entries()? {
                let name = entry?.file_name();
                self.give_below(
                    At {
                        folder: &folder,
                        name: name.as_ref(),
                    },
                    depth + 1,
                )?;
            }
        }
        self.give(at)
    }
}

fn not_a_folder(obstacle: &Metadata) -> io::Error {
    let problem = match obstacle.is_symlink() {
        true if obstacle.mtime() == MARK => {
            "it is a symlink that came out of a sandbox, and nothing is written through it"
        }
        true => "a symlink has that name, and no folder is merged through one",
        false => "a file has that name, and cannot be replaced by a folder",
    };
    io::Error::new(io::ErrorKind::NotADirectory, problem)
}

fn create_new(at: At<'_>) -> io::Result<File> {
    let file = at
        .folder
        .open_with(at.name, OpenOptions::new().write(true).create_new(true))?;
    Ok(file.into_std())
}

/// Empties a file, and takes any setuid or setgid bit off it.
fn open_in_place(at: At<'_>) -> io::Result<File> {
    let (file, metadata) = open_regular(at, OpenOptions::new().write(true).truncate(true))?;
    if metadata.mode() & 0o6000 != 0 {
        file.set_permissions(Permissions::from_mode(metadata.mode() & 0o777))?;
    }
    Ok(file)
}

/// Opening without blocking, and looking afterwards, means that a FIFO hangs nothing.
pub(crate) fn open_regular(
    at: At<'_>,
    options: &mut OpenOptions,
) -> io::Result<(File, std::fs::Metadata)> {
    options.nonblock(true).follow(FollowSymlinks::No);
    let file = at.folder.open_with(at.name, options)?.into_std();
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    if !metadata.is_file() {
        return Err(not_regular());
    }
    Ok((file, metadata))
}

pub(crate) fn not_regular() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        "it is a FIFO, socket or device, not a file",
    )
}

fn give_file(file: &File, owner: Option<Ids>) -> io::Result<()> {
    match owner {
        Some(Ids { uid, gid }) => fchown(file, Some(uid), Some(gid)),
        None => Ok(()),
    }
}

/// The file or symlink that has the name now. A device, FIFO or socket is somebody's way to reach
/// something, and is never replaced.
fn replaceable(at: At<'_>) -> io::Result<Option<Metadata>> {
    match at.folder.symlink_metadata(at.name) {
        Err(_) => Ok(None),
        Ok(existing) if existing.is_file() || existing.is_symlink() => Ok(Some(existing)),
        Ok(existing) if existing.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(_) => Err(io::Error::new(
            io::ErrorKind::AlreadyExists,
            "a device, FIFO or socket has that name",
        )),
    }
}
