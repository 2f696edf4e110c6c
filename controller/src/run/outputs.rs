//! The files that come back from a run.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Path, PathBuf},
};

use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt, stream};
use napbox_files::{Glob, paths, read_entries};
use napbox_protocol::files::Action;
use serde::Serialize;
use tar::EntryType;

use crate::{
    budget::{Account, UNCOUNTED},
    error::{Doing, Error, ErrorKind, Result},
    files::{Download, EntryKind, Files, check_destination, operation},
    spec::Size,
    streams::{self, Chunks},
};

/// For all outputs that are read into memory together. Those that go to the host's disk have no
/// limit.
const MAX_IN_MEMORY: Size = Size::mib(100);
/// Most outputs are small. Charging for this much first spares a server the memory for the largest.
const USUAL_SIZE: usize = 4 << 20;
/// The headers and padding of an archive with one file.
const TAR_OVERHEAD: usize = 8 << 10;
const MAX_OUTPUTS: usize = 1000;
const NEVER_MADE: &str = "the run left no such file";
const LEADS_OUTSIDE: &str = "it is a symlink that leads out of its folder, and was left out";

#[derive(Debug, Clone)]
pub(crate) struct RunOutput {
    /// A path in the sandbox. If nothing has that path, it is read as a glob.
    pub path: PathBuf,
    /// With none, it is read into memory.
    pub destination: Option<PathBuf>,
}

/// What came back from a run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Fetched {
    /// The contents of the fetched files, by path. In JSON they are base64.
    #[serde(serialize_with = "in_base64")]
    #[cfg_attr(feature = "cli", schema(value_type = BTreeMap<String, String>))]
    pub files: BTreeMap<String, Vec<u8>>,
    /// The outputs that could not be had, each with the reason.
    pub missing: BTreeMap<String, String>,
}

impl Fetched {
    /// Whether an output that the run did make could not be delivered.
    pub fn has_lost_any(&self) -> bool {
        self.missing
            .values()
            .any(|reason| ![NEVER_MADE, LEADS_OUTSIDE].contains(&reason.as_str()))
    }

    fn size(&self) -> usize {
        self.files.values().map(Vec::len).sum()
    }
}

pub(crate) fn in_base64<S: serde::Serializer>(
    files: &BTreeMap<String, Vec<u8>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    /// Is written as it is encoded, with no copy.
    struct Encoded<'a>(&'a [u8]);

    impl Serialize for Encoded<'_> {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_str(&Base64Display::new(self.0, &BASE64_STANDARD))
        }
    }

    serializer.collect_map(files.iter().map(|(path, bytes)| (path, Encoded(bytes))))
}

/// Refuses bad outputs before anything runs.
pub(crate) fn check(outputs: &[RunOutput]) -> Result<()> {
    if outputs.len() > MAX_OUTPUTS {
        let error = Error::new(
            ErrorKind::TooLarge,
            format!("over {MAX_OUTPUTS} outputs are named"),
        );
        return Err(error.fix("name their folder, or give a glob"));
    }
    outputs
        .iter()
        .filter_map(|output| output.destination.as_deref())
        .try_for_each(check_destination)
}

/// One output that fails costs no other.
pub(crate) async fn fetch(files: &Files, outputs: &[RunOutput], account: &Account) -> Fetched {
    let mut fetcher = Fetcher {
        files,
        account,
        fetched: Fetched::default(),
    };
    for output in outputs {
        let Err(error) = fetcher.fetch(output).await else {
            continue;
        };
        let reason = if error.kind == ErrorKind::NotFound {
            NEVER_MADE.into()
        } else {
            error.to_string()
        };
        fetcher
            .fetched
            .missing
            .insert(output.path.display().to_string(), reason);
    }
    fetcher.fetched
}

struct Fetcher<'a> {
    files: &'a Files,
    account: &'a Account,
    fetched: Fetched,
}

/// A path, or what matches a glob below it.
struct Selection {
    path: PathBuf,
    glob: Option<String>,
}

impl Selection {
    /// What the user calls the file that has the path `packed` in the archive.
    fn name_of(&self, packed: &Path) -> String {
        let top = if self.glob.is_some() {
            Path::new(".")
        } else {
            paths::copied_name(&self.path)
        };
        let below = packed.strip_prefix(top).unwrap_or(packed);
        let path = if below == Path::new("") {
            self.path.clone()
        } else {
            self.path.join(below)
        };
        path.display().to_string()
    }
}

impl Fetcher<'_> {
    async fn fetch(&mut self, RunOutput { path, destination }: &RunOutput) -> Result<()> {
        let mut selection = Selection {
            path: path.clone(),
            glob: None,
        };
        if let Some((folder, glob)) = Glob::split(path)
            && !self.files.exists(path).await?
        {
            selection = Selection {
                path: folder,
                glob: Some(glob),
            };
        }
        match destination {
            Some(destination) => self.save(selection, destination).await,
            None => self.read(selection).await,
        }
    }

    async fn save(&mut self, mut selection: Selection, target: &Path) -> Result<()> {
        // A folder becomes the destination itself, also where that exists already.
        let may_be_renamed = selection.glob.is_none() && !paths::names_a_folder(target);
        if may_be_renamed && self.files.stat(&selection.path).await?.kind == EntryKind::Folder {
            selection.path.push(".");
        }
        let download = Download {
            source: &selection.path,
            glob: selection.glob.as_deref(),
            target,
            confines_symlinks: true,
        };
        for symlink in self.files.download(download).await? {
            self.fetched.missing.insert(
                selection.name_of(&symlink).replace("/./", "/"),
                LEADS_OUTSIDE.into(),
            );
        }
        Ok(())
    }

    async fn read(&mut self, selection: Selection) -> Result<()> {
        let pack = operation(
            &selection.path,
            Action::Pack {
                glob: selection.glob.clone(),
                sparse: false,
            },
        );
        let archive = self.files.call(pack, None).await?.into_output()?;
        let held = self.account.held();
        let before = self.fetched.size();
        let room = MAX_IN_MEMORY.as_usize().saturating_sub(before);
        let read = async {
            let archive = self.gather(archive, room).await?;
            streams::into_reader(archive, move |archive| {
                files_of(archive, &selection, room).doing("read", &selection.path)
            })
            .await
        };
        let result = read.await.map(|files| self.fetched.files.extend(files));
        self.account
            .keep_only(held + self.fetched.size().saturating_sub(before));
        result.map_err(|error| match error.kind {
            ErrorKind::TooLarge => Error::invalid(format!(
                "outputs in a result may total {MAX_IN_MEMORY}; for more, \
                 copy them out or use a named sandbox"
            )),
            _ => error,
        })
    }

    /// Takes the whole archive into memory, and has the account charged as it grows.
    async fn gather(&self, mut archive: Chunks, room: usize) -> Result<Chunks> {
        let held = self.account.held();
        let mut chunks = Vec::new();
        let mut size = 0;
        let mut charged = UNCOUNTED;
        while let Some(chunk) = archive.try_next().await? {
            size += chunk.len();
            if size > room + TAR_OVERHEAD {
                return Err(Error::new(ErrorKind::TooLarge, "the outputs are too large"));
            }
            if size > charged {
                charged = if size <= USUAL_SIZE {
                    USUAL_SIZE
                } else {
                    room + TAR_OVERHEAD
                };
                // Waiting while holding a part could leave every such request waiting for the
                // others.
                self.account.keep_only(held);
                self.account.charge(2 * charged).await?;
            }
            chunks.push(Ok(chunk));
        }
        Ok(stream::iter(chunks).boxed())
    }
}

fn files_of(
    archive: impl Read,
    selection: &Selection,
    mut room: usize,
) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let mut files = BTreeMap::<String, Vec<u8>>::new();
    read_entries(archive, |entry| {
        let mut bytes = Vec::new();
        match entry.header().entry_type() {
            EntryType::Regular => {
                bytes.reserve_exact(usize::try_from(entry.size()).unwrap_or(room).min(room));
                entry.read_to_end(&mut bytes)?;
            }
            EntryType::Link => {
                let first = files.get(&selection.name_of(&entry.link_name()?.unwrap_or_default()));
                bytes.clone_from(first.ok_or(io::ErrorKind::InvalidData)?);
            }
            _ => return Ok(()),
        }
        room = room
            .checked_sub(bytes.len())
            .ok_or(io::ErrorKind::FileTooLarge)?;
        files.insert(selection.name_of(&entry.path()?), bytes);
        Ok(())
    })?;
    Ok(files)
}
