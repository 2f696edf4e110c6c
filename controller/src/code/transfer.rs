//! A run's input and output files. A one-off workspace is in memory, so they travel through the watchdog.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use cap_std::fs::Dir;
use napbox_watchdog::{
    bundle::{Bundle, Item, check_replaceable},
    frame,
    protocol::Program,
};
use serde::Serialize;

use super::Stage;
use crate::{
    error::{Doing, Error, ErrorKind, Result, blocking},
    sandbox::{
        Command, Copier, Draft, Process, Purpose, check_destination, copied_name, names_a_folder,
        open_folder, open_through, relative, split, stays_inside,
    },
    spec::Size,
};

/// For all inputs together, and again for all outputs. It fits the workspace of a run with the default memory.
const MAX_TRANSFER: Size = Size::mib(100);
const NEVER_MADE: &str = "the run left no such file";
const LEADS_OUTSIDE: &str = "it is a symlink that leads out of its folder, and was left out";
/// Most outputs are small. Trying this limit first spares a server the memory for the largest.
const USUAL_TRANSFER: Size = Size::mib(4);
const MAX_OUTPUTS: usize = 1000;

#[derive(Debug, Clone)]
pub(crate) enum Inbound {
    Item(Item),
    Host(PathBuf),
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
        self.missing.values().any(|reason| ![NEVER_MADE, LEADS_OUTSIDE].contains(&reason.as_str()))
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

pub(crate) fn gather(inputs: Vec<(PathBuf, Inbound)>) -> Result<Bundle> {
    let (mut bundle, limit) = (Bundle::default(), MAX_TRANSFER.as_bytes());
    for (path, inbound) in inputs {
        let added = match inbound {
            Inbound::Item(item) => bundle.push(relative(&path)?, item, limit).doing("pass in", &path),
            Inbound::Host(source) => {
                let kind = source.metadata().doing("read", &source)?;
                let into_folder =
                    names_a_folder(&path) || (!kind.is_dir() && relative(&path)? == Path::new("."));
                let path = relative(&if into_folder { path.join(copied_name(&source)) } else { path })?;
                if kind.is_file() || kind.is_dir() {
                    let real = source.canonicalize().doing("read", &source)?;
                    bundle
                        .add(&open_folder(split(&real).0)?, split(&real).1, path, limit)
                        .doing("read", &source)
                } else {
                    let mut bytes = Vec::new();
                    let read =
                        fs::File::open(&source).and_then(|pipe| pipe.take(limit).read_to_end(&mut bytes));
                    read.and_then(|_| bundle.push(path, Item::File(0o644, bytes.into()), limit))
                        .doing("read", &source)
                }
            }
        };
        added.map_err(|error| match error.kind {
            ErrorKind::TooLarge => {
                error.fix(format!("inputs may total {MAX_TRANSFER}; for more, use --mount or `napbox cp`"))
            }
            _ => error,
        })?;
    }
    Ok(bundle)
}

pub(super) fn single(name: &Path, contents: &[u8]) -> Result<Bundle> {
    gather(vec![(name.into(), Inbound::Item(Item::File(0o644, contents.to_vec().into())))])
}

fn builtin(program: Program, label: &str) -> Command {
    let mut command = Command { label: label.into(), ..Command::default() };
    command.launch.program = program;
    // The run's own processes could stop it.
    command.timeout(std::time::Duration::from_secs(120))
}

pub(super) async fn deliver(stage: &Stage, bundle: &Bundle) -> Result<()> {
    let output = stage
        .spawn(builtin(Program::Unpack, "copying files in").stdin(frame::encode(bundle)))
        .await?
        .collect()
        .await?;
    if output.exit.success() {
        return Ok(());
    }
    let cause = output.exit.explanation().map_or(output.stderr_text(), Into::into);
    let error = Error::invalid(format!("cannot put the files in the workspace: {cause}"));
    let is_full = cause.contains("No space") || output.exit.oom_killed;
    Err(if is_full {
        error.fix("a one-off workspace holds a quarter of --memory; raise that")
    } else {
        error
    })
}

/// Refuses bad paths before anything runs.
pub(super) fn check_outputs(outputs: &[(PathBuf, Option<PathBuf>)]) -> Result<()> {
    if outputs.len() > MAX_OUTPUTS {
        return Err(Error::new(ErrorKind::TooLarge, format!("over {MAX_OUTPUTS} outputs are named"))
            .fix("name their folder"));
    }
    for (path, destination) in outputs {
        relative(path)?;
        destination.iter().try_for_each(|destination| check_destination(destination))?;
    }
    Ok(())
}

/// One output that fails costs no other.
pub(super) async fn fetch(
    stage: &Stage,
    outputs: &[(PathBuf, Option<PathBuf>)],
    is_ours: impl Fn(&Path, &[u8]) -> bool,
) -> Result<Fetched> {
    let mut fetched = Fetched::default();
    let mut room = MAX_TRANSFER.as_bytes();
    for (asked, destination) in outputs {
        let (asked, destination, path) = (asked.clone(), destination.clone(), relative(asked)?);
        let name = asked.display().to_string();
        let got = async {
            let mut items = pack(stage, &path, &mut room).await?;
            items.retain(|(below, item)| !matches!(item, Item::File(_, bytes) if relative(&path.join(below)).is_ok_and(|it| is_ours(&it, bytes))));
            blocking(move || receive(&asked, items, destination)).await
        };
        match got.await {
            Ok(received) => {
                fetched.files.extend(received.files);
                fetched.missing.extend(received.missing);
            }
            Err(error) => drop(fetched.missing.insert(name, error.to_string())),
        }
    }
    Ok(fetched)
}

/// The items at and below `path`, relative to it.
async fn pack(stage: &Stage, path: &Path, room: &mut u64) -> Result<Vec<(PathBuf, Item)>> {
    let held = stage.account().held();
    let mut packed = stage.pack(path, USUAL_TRANSFER.as_bytes().min(*room)).await;
    if packed.as_ref().is_err_and(|error| error.kind == ErrorKind::TooLarge) {
        stage.account().keep_only(held);
        packed = stage.pack(path, *room).await;
    }
    let size = packed.as_ref().map_or(0, Bundle::size);
    stage.account().keep_only(held + usize::try_from(size).unwrap_or(0));
    *room = room.saturating_sub(size);
    let bundle = packed.map_err(|error| match error.kind {
        ErrorKind::TooLarge => {
            Error::invalid(format!("outputs may total {MAX_TRANSFER}; for more, use --name and `napbox cp`"))
        }
        _ => error,
    })?;
    Ok(bundle
        .items
        .into_iter()
        .filter_map(|(name, item)| Some((name.strip_prefix(path).ok()?.to_owned(), item)))
        .collect())
}

pub(super) fn packer(path: &Path, limit: u64) -> Command {
    // The limit leaves the names out.
    let with_names = Size::bytes(limit + limit / 32 + 4096);
    builtin(Program::Pack(vec![path.display().to_string()], limit), "copying files out")
        .max_output(with_names)
}

pub(super) async fn read_bundle(mut packer: Process) -> Result<Bundle> {
    let output = packer.collect().await?;
    let cause = output.exit.explanation().map_or(output.stderr_text(), Into::into);
    if output.truncated || cause.contains("too large") {
        return Err(Error::new(ErrorKind::TooLarge, "the outputs are too large"));
    }
    frame::decode(&output.stdout).ok().filter(|_| output.exit.success()).ok_or_else(|| Error::invalid(cause))
}

/// Writes the items to `destination`, or with none returns the files among them. Their names come from the
/// sandbox, so they are placed beneath a handle.
pub(crate) fn receive(
    asked: &Path,
    items: Vec<(PathBuf, Item)>,
    destination: Option<PathBuf>,
) -> Result<Fetched> {
    let Some((_, first)) = items.first() else {
        return Err(Error::new(ErrorKind::NotFound, NEVER_MADE));
    };
    let Some(mut destination) = destination else {
        let name = |below: PathBuf| if below == Path::new("") { asked.to_owned() } else { asked.join(below) };
        let files = items.into_iter().filter_map(|(below, item)| match item {
            Item::File(_, bytes) => Some((name(below).display().to_string(), bytes.into_vec())),
            _ => None,
        });
        return Ok(Fetched { files: files.collect(), ..Fetched::default() });
    };
    if let Item::File(_, bytes) = first
        && let Some(mut sink) = open_through(&destination)?
    {
        return sink.write_all(bytes).doing("write", &destination).map(|()| Fetched::default());
    }
    let is_folder = matches!(first, Item::Folder);
    if names_a_folder(&destination) || (!is_folder && destination.is_dir()) {
        destination.push(copied_name(&relative(asked)?));
    }
    let root = if is_folder { &destination } else { split(&destination).0 };
    check_destination(root)?;
    fs::create_dir_all(root).doing("make", root)?;
    let root = open_folder(root)?;
    let mut received = Fetched::default();
    for (below, item) in items.iter().skip(usize::from(is_folder)) {
        let path = if is_folder { below } else { split(&destination).1 };
        if matches!(item, Item::Link(target) if !stays_inside(path, target)) {
            received.missing.insert(asked.join(below).display().to_string(), LEADS_OUTSIDE.into());
        } else {
            place(item, &root, path).doing("write", &destination)?;
        }
    }
    Ok(received)
}

fn place(item: &Item, root: &Dir, path: &Path) -> io::Result<()> {
    let (parent, name) = split(path);
    root.create_dir_all(parent)?;
    let folder = root.open_dir(parent)?;
    match item {
        Item::Folder => item.place(&folder, name),
        Item::Link(target) => {
            Copier { purpose: Purpose::Outbound, ..Copier::default() }.symlink(target, &folder, name)
        }
        Item::File(mode, bytes) => {
            folder.symlink_metadata(name).iter().try_for_each(check_replaceable)?;
            let mut draft = Draft::new(&folder)?;
            draft.file.write_all(bytes)?;
            draft.file.set_permissions(fs::Permissions::from_mode(mode & 0o777))?;
            draft.publish(name)
        }
    }
}
