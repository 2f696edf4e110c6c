//! A sandbox's paths, as names beneath folder handles.

use std::{
    error, fmt, io,
    path::{Path, PathBuf},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata, MetadataExt},
};
use napbox_protocol::{
    control::{WORKSPACE, WORKSPACE_ALIAS},
    files::{Action, Operation},
};

use crate::{Placer, paths};

/// Linux's own limits.
const MAX_SYMLINKS: usize = 40;
const MAX_PATH: usize = 4096;

/// As much of a sandbox's files as can be reached from here: from inside all, and from the host
/// some.
pub struct View {
    roots: Vec<Root>,
    /// Paths below a root at which the sandbox sees something else.
    mounts: Vec<PathBuf>,
    pub(crate) home: PathBuf,
    /// Writes all that is written.
    pub placer: Placer,
}

struct Root {
    /// Where the sandbox sees it.
    path: PathBuf,
    folder: Dir,
}

/// Where a path has led. It holds no symlink, unless one has been made since.
pub struct Location<'a> {
    /// The root that it is beneath.
    pub root: &'a Dir,
    /// Where the sandbox sees that root.
    pub root_path: &'a Path,
    /// Its path from there, which for the root itself is `.`.
    pub path: PathBuf,
}

/// What a symlink means as the last name of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastName {
    Followed,
    Itself,
}

#[derive(Debug)]
struct Elsewhere;

impl fmt::Display for Elsewhere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it leads outside what can be reached from here")
    }
}

impl error::Error for Elsewhere {}

fn elsewhere() -> io::Error {
    io::Error::other(Elsewhere)
}

/// Whether an error says that a path leads out of a view.
pub fn is_elsewhere(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Elsewhere>())
}

impl Location<'_> {
    /// The last name.
    pub fn name(&self) -> &Path {
        paths::name(&self.path)
    }

    /// Opens the folder that it is in.
    pub fn parent(&self) -> io::Result<Dir> {
        self.root.open_dir(paths::parent(&self.path))
    }

    /// Where the sandbox sees it.
    pub fn absolute(&self) -> PathBuf {
        self.root_path.join(&self.path)
    }
}

impl View {
    /// All that this process sees.
    pub fn whole(home: PathBuf, placer: Placer) -> io::Result<Self> {
        let mut view = Self::partial(home, Vec::new(), placer);
        view.add_root("/".into(), Dir::open_ambient_dir("/", ambient_authority())?);
        Ok(view)
    }

    /// Nothing, until roots are added; and never what is at or below one of `mounts`.
    pub fn partial(home: PathBuf, mounts: Vec<PathBuf>, placer: Placer) -> Self {
        let mounts = mounts.iter().map(|mount| without_alias(mount)).collect();
        Self {
            roots: Vec::new(),
            mounts,
            home,
            placer,
        }
    }

    /// Adds a folder that the sandbox sees at `path`.
    pub fn add_root(&mut self, path: PathBuf, folder: Dir) {
        self.roots.push(Root { path, folder });
    }

    /// Whether the call would do here just what it would do inside, as the sandbox's user.
    ///
    /// The host may have more rights than that user, so all on the way has to be the user's own and
    /// open.
    pub fn can_serve(&self, operation: &Operation) -> bool {
        let Operation { path, action } = operation;
        let reaches = |path: &Path, last: LastName| {
            let Ok(location) = self.walk(path, last) else {
                return false;
            };
            let holds_mount = self
                .mounts
                .iter()
                .any(|mount| mount.starts_with(location.absolute()));
            !holds_mount && is_open_to_owner(&location, action)
        };
        match action {
            Action::Rename { to } => {
                reaches(path, LastName::Itself) && reaches(to, LastName::Itself)
            }
            Action::Remove | Action::Symlink { .. } => reaches(path, LastName::Itself),
            _ => reaches(path, LastName::Followed),
        }
    }

    /// Finds a path, following symlinks as the sandbox would.
    pub fn locate(&self, path: &Path) -> io::Result<Location<'_>> {
        self.walk(path, LastName::Followed)
    }

    /// Safety does not rest on this, as the result is still resolved beneath a handle.
    pub(crate) fn walk(&self, path: &Path, last: LastName) -> io::Result<Location<'_>> {
        if path.as_os_str().len() > MAX_PATH {
            return Err(rustix::io::Errno::NAMETOOLONG.into());
        }
        let absolute = match path.strip_prefix("~") {
            Ok(below) => self.home.join(below),
            Err(_) => Path::new(WORKSPACE).join(path),
        };
        let mut ahead = Vec::new();
        let mut location = self.enter(&absolute, &mut ahead)?;
        let mut followed = 0;
        while let Some(name) = ahead.pop() {
            if name == Path::new("..") {
                if !location.path.pop() && location.root_path != Path::new("/") {
                    return Err(elsewhere());
                }
                continue;
            }
            location.path.push(name);
            if self
                .mounts
                .iter()
                .any(|mount| location.absolute().starts_with(mount))
            {
                return Err(elsewhere());
            }
            if ahead.is_empty() && last == LastName::Itself {
                break;
            }
            let Ok(target) = location.root.read_link_contents(&location.path) else {
                continue;
            };
            followed += 1;
            if followed > MAX_SYMLINKS {
                return Err(rustix::io::Errno::LOOP.into());
            }
            if target.is_absolute() {
                location = self.enter(&target, &mut ahead)?;
            } else {
                location.path.pop();
                push_names(&target, &mut ahead);
            }
        }
        if location.path == Path::new("") {
            location.path.push(".");
        }
        Ok(location)
    }

    /// Starts at the root that holds `absolute`, and puts the rest of that before the names
    /// `ahead`.
    fn enter(&self, absolute: &Path, ahead: &mut Vec<PathBuf>) -> io::Result<Location<'_>> {
        for candidate in [absolute.to_owned(), without_alias(absolute)] {
            for root in &self.roots {
                if let Ok(below) = candidate.strip_prefix(&root.path) {
                    push_names(below, ahead);
                    return Ok(Location {
                        root: &root.folder,
                        root_path: &root.path,
                        path: PathBuf::new(),
                    });
                }
            }
        }
        Err(elsewhere())
    }
}

fn push_names(path: &Path, ahead: &mut Vec<PathBuf>) {
    ahead.extend(
        path.iter()
            .rev()
            .filter(|name| *name != ".")
            .map(PathBuf::from),
    );
}

fn without_alias(path: &Path) -> PathBuf {
    match path.strip_prefix(WORKSPACE_ALIAS) {
        Ok(below) => Path::new(WORKSPACE).join(below),
        Err(_) => path.to_owned(),
    }
}

fn is_open_to_owner(location: &Location<'_>, action: &Action) -> bool {
    let Ok(root) = location.root.dir_metadata() else {
        return false;
    };
    let is_open = |metadata: &Metadata| {
        let write = if action.only_reads() { 0 } else { 0o200 };
        let enter = if metadata.is_dir() { 0o100 } else { 0 };
        let needed = 0o400 | write | enter;
        metadata.uid() == root.uid() && metadata.mode() & needed == needed
    };
    let mut existing = location
        .path
        .ancestors()
        .filter_map(|path| location.root.symlink_metadata(path).ok());
    is_open(&root) && existing.all(|metadata| is_open(&metadata))
}
