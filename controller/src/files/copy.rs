//! Copying between this host's files and a sandbox's: as one streamed tar, or directly where the
//! host sees both.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use napbox_files::{At, Glob, Packer, Top, Unpacker, paths};
use napbox_protocol::files::Action;

use super::{
    EntryKind, Files,
    destination::{Destination, open_through, outbound},
    host::HostSource,
    operation,
};
use crate::{
    error::{Doing, Error, Result},
    link::files::failure,
    streams,
};

/// One copy out of a sandbox.
pub(crate) struct Download<'a> {
    pub source: &'a Path,
    /// Takes only what matches below the source, into the folder `target`.
    pub glob: Option<&'a str>,
    pub target: &'a Path,
    /// Whether symlinks that lead out of the copy are left out.
    pub confines_symlinks: bool,
}

impl Files {
    /// Copies a file or tree of the host's in, with modes, times and links. As with `cp -a`, a
    /// `target` that is a folder receives it by name, and `dir/.` means what `dir` holds.
    pub async fn copy_in(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let source = source.as_ref().to_owned();
        let target = target.as_ref();
        let Some(tree) = HostSource::open(&source)? else {
            return self.copy_stream_in(source, target).await;
        };
        let name = paths::copied_name(&source).to_owned();
        let unpack = operation(
            target,
            Action::Unpack {
                top: Some(name.as_path().into()),
            },
        );
        if let Some(host) = self.0.on_host(&unpack) {
            host.check_not_in(&tree, &source)?;
            let _awake = host.keep_awake().await;
            return streams::blocking(move || {
                host.copy_in(&tree, &name, &unpack.path)
                    .map_err(|error| failure(&unpack, &error))
            })
            .await;
        }
        let archive = streams::from_writer(move |sink| {
            let mut packer = Packer::new(sink).sparse(true);
            packer.add(tree.at(), &name).doing("read", &source)?;
            packer.finish().doing("read", &source)
        });
        self.call(unpack, Some(archive)).await.map(drop)
    }

    /// For a FIFO or a device, whose bytes become a file.
    async fn copy_stream_in(&self, source: PathBuf, target: &Path) -> Result<()> {
        let is_folder = paths::names_a_folder(target)
            || self
                .stat(target)
                .await
                .is_ok_and(|entry| entry.kind == EntryKind::Folder);
        let target = if is_folder {
            target.join(paths::name(&source))
        } else {
            target.to_owned()
        };
        let doing = format!("read {}", source.display());
        let stream =
            streams::on_own_thread(move || File::open(&source).doing("read", &source)).await?;
        self.write_chunks(&target, streams::from_reader(stream, doing))
            .await
    }

    /// Copies a file or tree out to the host, by the same rules. Nothing is written outside
    /// `target`.
    pub async fn copy_out(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let download = Download {
            source: source.as_ref(),
            glob: None,
            target: target.as_ref(),
            confines_symlinks: false,
        };
        self.download(download).await.map(drop)
    }

    /// Returns the symlinks that were left out.
    pub(crate) async fn download(&self, download: Download<'_>) -> Result<Vec<PathBuf>> {
        let Download {
            source,
            glob,
            target,
            confines_symlinks,
        } = download;
        if glob.is_none() && Destination::is_indirect(target)? {
            let chunks = self
                .ask(source, Action::Read { offset: 0 })
                .await?
                .into_output()?;
            let sink = open_through(target)?;
            streams::into_writer(chunks, sink, format!("write {}", target.display())).await?;
            return Ok(Vec::new());
        }
        let pack = operation(
            source,
            Action::Pack {
                glob: glob.map(String::from),
                sparse: true,
            },
        );
        let name = paths::copied_name(source).to_owned();
        let target = target.to_owned();
        if let Some(host) = self
            .0
            .on_host(&pack)
            .filter(|_| glob.is_none() && !confines_symlinks)
        {
            let _awake = host.keep_awake().await;
            let copy = move || {
                let location = host
                    .view
                    .locate_source(&pack.path)
                    .map_err(|error| failure(&pack, &error))?;
                host.copy_out(&location, &name, &target)
            };
            streams::blocking(copy).await?;
            return Ok(Vec::new());
        }
        let glob = glob
            .map(Glob::new)
            .transpose()
            .map_err(|error| Error::invalid(error.to_string()))?;
        let archive = self.call(pack, None).await?.into_output()?;
        streams::into_reader(archive, move |archive| {
            let (destination, top) = match glob {
                Some(glob) => (
                    Destination::open(&target.join(""), Path::new("."))?,
                    Top::Matches(glob),
                ),
                None => {
                    let destination = Destination::open(&target, &name)?;
                    let top = Top::One {
                        packed: name,
                        placed: destination.name.clone(),
                    };
                    (destination, top)
                }
            };
            let At { folder, .. } = destination.at();
            let placer = outbound();
            let unpacker = Unpacker::new(&placer, folder, top).confine_symlinks(confines_symlinks);
            Ok(unpacker.unpack(archive).doing("write", &target)?.left_out)
        })
        .await
    }
}
