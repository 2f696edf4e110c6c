//! The file calls on a [`View`]. [`Action`](napbox_protocol::files::Action) says what each does.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use cap_std::fs::{Dir, Metadata, OpenOptions, Permissions, PermissionsExt};
use napbox_protocol::{
    control::{WORKSPACE, WORKSPACE_ALIAS, wall_clock},
    files::FileEntry,
};
use rustix::fs::{Access, AtFlags};

use crate::{
    At, Attributes, Copier, Glob, Location, NewFile, Packer, Top, Unpacker, View,
    list::{self, Selection},
    paths,
    placer::{not_regular, open_regular},
    remove,
    view::LastName,
};

fn ends_in_a_slash() -> io::Error {
    io::Error::new(
        io::ErrorKind::IsADirectory,
        "a path that ends in a slash names a folder",
    )
}

impl View {
    /// Opens a file for reading.
    pub fn open(&self, path: &Path) -> io::Result<(File, FileEntry)> {
        let location = self.locate(path)?;
        let at = At {
            folder: location.root,
            name: &location.path,
        };
        let (file, metadata) = open_regular(at, OpenOptions::new().read(true))?;
        let entry = list::describe(
            at,
            &Metadata::from_just_metadata(metadata),
            paths::name(path),
        );
        Ok((file, entry))
    }

    /// What a path leads to.
    pub fn stat(&self, path: &Path) -> io::Result<FileEntry> {
        let location = self.locate(path)?;
        let at = At {
            folder: location.root,
            name: &location.path,
        };
        Ok(list::describe(
            at,
            &at.folder.metadata(at.name)?,
            paths::name(path),
        ))
    }

    /// Passes on the entries of a folder, in no order.
    pub fn list(
        &self,
        path: &Path,
        glob: Option<&Glob>,
        recursive: bool,
        mut found: impl FnMut(FileEntry) -> io::Result<()>,
    ) -> io::Result<()> {
        let selection = match glob {
            Some(glob) => Selection::Matches(glob),
            None if recursive => Selection::Everything,
            None => Selection::Children,
        };
        let location = self.locate(path)?;
        list::walk(
            &location.root.open_dir(&location.path)?,
            selection,
            &mut |at, path| {
                // It may have gone since the folder was read.
                let Ok(metadata) = at.folder.symlink_metadata(at.name) else {
                    return Ok(());
                };
                found(list::describe(at, &metadata, path))
            },
        )
    }

    /// Calls `write` with the place of a file, whose folder is made if need be.
    pub fn with_place<T>(
        &self,
        path: &Path,
        write: impl FnOnce(At<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        if paths::names_a_folder(path) {
            return Err(ends_in_a_slash());
        }
        let location = self.locate(path)?;
        write(At {
            folder: &self.make_parent(&location)?,
            name: location.name(),
        })
    }

    /// Starts a file that replaces any old one, if the old one may be written.
    pub fn begin_file(&self, path: &Path, mode: Option<u32>) -> io::Result<NewFile> {
        self.with_place(path, |at| {
            if at.folder.is_file(at.name) {
                open_regular(at, OpenOptions::new().write(true))?;
            }
            self.placer.begin_file(
                at,
                Attributes {
                    mode,
                    modified: None,
                },
            )
        })
    }

    /// Makes a folder, and any missing above it.
    pub fn make_folder(&self, path: &Path, mode: Option<u32>) -> io::Result<()> {
        let location = self.locate(path)?;
        self.placer.folders(location.root, &location.path)?;
        match mode {
            Some(mode) => self.set_mode(path, mode),
            None => Ok(()),
        }
    }

    /// Sets the permission bits, without setuid and setgid.
    pub fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let location = self.locate(path)?;
        location
            .root
            .set_permissions(&location.path, Permissions::from_mode(mode & 0o777))
    }

    /// Makes a symlink, in place of any file or symlink.
    pub fn symlink(&self, path: &Path, target: &Path) -> io::Result<()> {
        let location = self.walk(path, LastName::Itself)?;
        let folder = self.make_parent(&location)?;
        self.placer.symlink(
            At {
                folder: &folder,
                name: location.name(),
            },
            target,
        )
    }

    /// Removes a file, a symlink or a whole folder.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let location = self.movable(path)?;
        remove::remove(&location.parent()?, location.name())
    }

    /// Moves a name. To another filesystem it is copied, and then removed.
    pub fn rename(&self, path: &Path, to: &Path) -> io::Result<()> {
        let source = self.movable(path)?;
        let target = self.movable(to)?;
        let from = At {
            folder: &source.parent()?,
            name: source.name(),
        };
        if !from.folder.symlink_metadata(from.name)?.is_dir() && paths::names_a_folder(to) {
            return Err(ends_in_a_slash());
        }
        let into = At {
            folder: &self.make_parent(&target)?,
            name: target.name(),
        };
        match from.folder.rename(from.name, into.folder, into.name) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            renamed => return renamed,
        }
        if target.absolute().starts_with(source.absolute()) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "a folder cannot move into itself",
            ));
        }
        self.move_by_copy(from, into)
    }

    /// The target is replaced only by a whole copy, and only if the source's folder lets it go.
    fn move_by_copy(&self, from: At<'_>, into: At<'_>) -> io::Result<()> {
        rustix::fs::accessat(from.folder, ".", Access::WRITE_OK, AtFlags::empty())?;
        let name = format!(".napbox-moving-{}", wall_clock().as_nanos());
        let staged = At {
            folder: into.folder,
            name: name.as_ref(),
        };
        let copier = Copier {
            placer: self.placer.clone(),
            shares_files: false,
        };
        let copied = copier.copy(from, staged);
        if let Err(error) =
            copied.and_then(|_| staged.folder.rename(staged.name, into.folder, into.name))
        {
            let _ = remove::remove(staged.folder, staged.name);
            return Err(error);
        }
        remove::remove(from.folder, from.name).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("it was copied, but cannot be removed: {error}"),
            )
        })
    }

    /// Adds a file or a tree to an archive, under the name that a copy of it would take.
    pub fn pack(
        &self,
        path: &Path,
        glob: Option<&Glob>,
        packer: &mut Packer<impl Write>,
    ) -> io::Result<()> {
        let location = self.locate_source(path)?;
        match glob {
            Some(glob) => packer.add_matches(&location.root.open_dir(&location.path)?, glob),
            None => packer.add(
                At {
                    folder: &location.parent()?,
                    name: location.name(),
                },
                paths::copied_name(path),
            ),
        }
    }

    /// Finds a file or folder to copy.
    pub fn locate_source(&self, path: &Path) -> io::Result<Location<'_>> {
        let location = self.locate(path)?;
        let metadata = location.root.metadata(&location.path)?;
        if metadata.is_file() || metadata.is_dir() {
            Ok(location)
        } else {
            Err(not_regular())
        }
    }

    /// Unpacks an archive into a folder, or with a `top` name as [`Self::with_destination`] says.
    pub fn unpack(&self, path: &Path, top: Option<&Path>, archive: impl Read) -> io::Result<()> {
        let Some(packed) = top else {
            let location = self.locate(path)?;
            let folder = self.placer.folders(location.root, &location.path)?;
            return Unpacker::new(&self.placer, &folder, Top::Any)
                .unpack(archive)
                .map(drop);
        };
        self.with_destination(path, packed, |at| {
            let top = Top::One {
                packed: packed.into(),
                placed: at.name.into(),
            };
            Unpacker::new(&self.placer, at.folder, top)
                .unpack(archive)
                .map(drop)
        })
    }

    /// Calls `place` with where `cp -a` would put a copy of `name`: in `path` if that is a folder
    /// or ends in a slash, and otherwise at `path`.
    pub fn with_destination<T>(
        &self,
        path: &Path,
        name: &Path,
        place: impl FnOnce(At<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let location = self.locate(path)?;
        if paths::names_a_folder(path) || location.root.is_dir(&location.path) {
            let folder = self.placer.folders(location.root, &location.path)?;
            return place(At {
                folder: &folder,
                name,
            });
        }
        place(At {
            folder: &self.make_parent(&location)?,
            name: location.name(),
        })
    }

    fn make_parent(&self, location: &Location<'_>) -> io::Result<Dir> {
        self.placer
            .folders(location.root, paths::parent(&location.path))
    }

    /// The folders that a sandbox is built on could be emptied, but never taken away.
    fn movable(&self, path: &Path) -> io::Result<Location<'_>> {
        let location = self.walk(path, LastName::Itself)?;
        let fixed = [
            Path::new("/"),
            Path::new(WORKSPACE),
            Path::new(WORKSPACE_ALIAS),
            &self.home,
        ];
        if fixed.contains(&&*location.absolute()) {
            let problem =
                "it is a part of the sandbox itself; name what it holds, or use `napbox rm`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        Ok(location)
    }
}
