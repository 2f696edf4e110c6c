//! A file that takes its name only once it is whole.

use std::{
    fs::File,
    io::{self, Seek},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, OpenOptions};
use rustix::fs::{AtFlags, CWD, linkat};

/// Where the filesystem allows, it has no name at all meanwhile, so not even a kill leaves anything
/// behind.
pub struct Draft {
    /// Where its contents go.
    pub file: File,
    folder: Dir,
    name: Option<PathBuf>,
}

fn temporary_name() -> PathBuf {
    format!(".napbox-{:016x}.part", fastrand::u64(..)).into()
}

#[cfg(target_os = "linux")]
fn create_nameless(folder: &Dir) -> Option<File> {
    use rustix::fs::{Mode, OFlags, openat};

    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    openat(folder, ".", flags, Mode::from_raw_mode(0o666))
        .ok()
        .map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn create_nameless(_folder: &Dir) -> Option<File> {
    None
}

impl Draft {
    /// Starts one in `folder`.
    pub fn new(folder: &Dir) -> io::Result<Self> {
        let folder = folder.try_clone()?;
        if let Some(file) = create_nameless(&folder) {
            return Ok(Self {
                file,
                folder,
                name: None,
            });
        }
        let name = temporary_name();
        let file = folder
            .open_with(
                &name,
                OpenOptions::new().read(true).write(true).create_new(true),
            )?
            .into_std();
        Ok(Self {
            file,
            folder,
            name: Some(name),
        })
    }

    /// Gives it a name directly in its folder, in place of any file or symlink that has that.
    pub fn publish(mut self, target: &Path) -> io::Result<()> {
        if self.name.is_none() {
            match self.link_as(target) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                linked => return linked,
            }
            let name = temporary_name();
            self.link_as(&name)?;
            self.name = Some(name);
        }
        let Some(name) = &self.name else {
            return Ok(());
        };
        match self.folder.rename(name, &self.folder, target) {
            Ok(()) => self.name = None,
            // A file that is a mount of its own can only be written over.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                self.file.rewind()?;
                io::copy(&mut self.file, &mut self.folder.create(target)?)?;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn link_as(&self, name: &Path) -> io::Result<()> {
        // Unlike cap-std's calls, this one would go wherever a longer path leads.
        if name.file_name() != Some(name.as_os_str()) {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        Ok(linkat(
            CWD,
            own,
            &self.folder,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = self.folder.remove_file(name);
        }
    }
}
