//! The files that a run is given.

use std::{
    io,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use napbox_files::paths;
use napbox_protocol::{control::wall_clock, files::Action};
#[cfg(feature = "cli")]
use tar::EntryType;
use tar::Header;

use crate::{
    error::{Doing, Error, Result},
    files::{Files, operation},
    streams,
};

#[derive(Debug, Clone)]
pub(crate) struct RunInput {
    /// Where it goes in the sandbox.
    pub path: PathBuf,
    pub contents: Contents,
}

#[derive(Debug, Clone)]
pub(crate) enum Contents {
    File {
        mode: u32,
        bytes: Bytes,
    },
    #[cfg(feature = "cli")]
    Folder,
    #[cfg(feature = "cli")]
    Symlink(PathBuf),
    /// A file or tree of the host's.
    Host(PathBuf),
}

impl RunInput {
    pub fn is_on_host(&self) -> bool {
        matches!(self.contents, Contents::Host(_))
    }

    /// Where the host's file `real` ends up, if this input brings it along.
    pub fn place_of(&self, real: &Path) -> Option<PathBuf> {
        let Contents::Host(source) = &self.contents else {
            return None;
        };
        let below = real.strip_prefix(source.canonicalize().ok()?).ok()?;
        let is_file = below == Path::new("");
        let by_name =
            paths::names_a_folder(&self.path) || (is_file && self.path.file_name().is_none());
        let top = if by_name {
            self.path.join(paths::copied_name(source))
        } else {
            self.path.clone()
        };
        Some(if is_file { top } else { top.join(below) })
    }

    /// Whether it can share one archive with others, which saves a call for each.
    fn is_plain(&self) -> bool {
        let is_below_workspace = paths::plain(&self.path).is_some_and(|path| path != Path::new(""));
        !self.is_on_host() && is_below_workspace && !self.path.starts_with("~")
    }

    fn append_to(&self, archive: &mut tar::Builder<impl io::Write>, name: &Path) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mtime(wall_clock().as_secs());
        header.set_mode(0o755);
        header.set_size(0);
        match &self.contents {
            Contents::File { mode, bytes } => {
                header.set_mode(*mode);
                header.set_size(bytes.len() as u64);
                archive.append_data(&mut header, name, &bytes[..])
            }
            #[cfg(feature = "cli")]
            Contents::Folder => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, name, io::empty())
            }
            #[cfg(feature = "cli")]
            Contents::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, name, target)
            }
            Contents::Host(_) => Err(io::ErrorKind::InvalidInput.into()),
        }
    }
}

/// Refuses a missing source before any sandbox is made.
pub(crate) fn check(inputs: &[RunInput]) -> Result<()> {
    for input in inputs {
        if let Contents::Host(source) = &input.contents {
            source.metadata().doing("read", source)?;
        }
    }
    Ok(())
}

/// Puts the inputs in the sandbox, in their order.
pub(crate) async fn deliver(files: &Files, inputs: Vec<RunInput>) -> Result<()> {
    let mut inputs = inputs.into_iter().peekable();
    while let Some(input) = inputs.next() {
        if let Contents::Host(source) = &input.contents {
            // A folder becomes the path itself, also where that exists already.
            let is_renamed = source.is_dir() && !paths::names_a_folder(&input.path);
            files
                .copy_in(
                    if is_renamed {
                        source.join(".")
                    } else {
                        source.clone()
                    },
                    &input.path,
                )
                .await?;
        } else if input.is_plain() {
            let mut batch = vec![input];
            batch.extend(std::iter::from_fn(|| inputs.next_if(RunInput::is_plain)));
            unpack(files, Path::new("."), batch).await?;
        } else {
            let folder = paths::parent(&input.path).to_owned();
            unpack(
                files,
                &folder,
                vec![RunInput {
                    path: paths::name(&input.path).into(),
                    ..input
                }],
            )
            .await?;
        }
    }
    Ok(())
}

async fn unpack(files: &Files, folder: &Path, inputs: Vec<RunInput>) -> Result<()> {
    let archive = streams::from_writer(move |sink| {
        let mut archive = tar::Builder::new(sink);
        for input in inputs {
            input
                .append_to(&mut archive, &input.path)
                .doing("pass in", &input.path)?;
        }
        archive
            .finish()
            .map_err(|error| Error::io("pass the files in", &error))
    });
    files
        .call(
            operation(folder, Action::Unpack { top: None }),
            Some(archive),
        )
        .await
        .map(drop)
}
