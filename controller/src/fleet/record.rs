//! What is stored of a named sandbox, and how it is recovered when that is damaged.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};

use super::{
    Fleet, NAME_LABEL, ROLE_LABEL, SPEC_LABEL,
    cell::{Cell, Container, Role},
    home::{SANDBOXES, names_in, save_json},
};
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    spec::Spec,
};

const FORMAT: u32 = 1;
const FILE: &str = "record.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub format: u32,
    pub spec: Spec,
    /// There is none once the sandbox is retired.
    pub container: Option<Container>,
    /// Set while a live change is under way: the container may not match the spec yet.
    pub unsettled: bool,
}

pub(crate) enum Stored {
    Absent,
    Damaged,
    Whole(Box<Record>),
}

impl Record {
    pub fn new(spec: Spec, container: Option<Container>) -> Self {
        Self { format: FORMAT, spec, container, unsettled: false }
    }

    /// A record of a later format is an error, so that nothing here overwrites it.
    pub fn load(folder: &Path) -> Result<Stored> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = folder.join(FILE);
        let json = match fs::read(&path) {
            // A `create` that was killed early leaves a folder with nothing of the user's in it.
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                let holds_files =
                    ["workspace", "home"].iter().any(|part| !names_in(&folder.join(part)).is_empty());
                return Ok(if holds_files { Stored::Damaged } else { Stored::Absent });
            }
            json => json.doing("read", &path)?,
        };
        match serde_json::from_slice::<Self>(&json) {
            Ok(record) if record.format == FORMAT => Ok(Stored::Whole(record.into())),
            _ if serde_json::from_slice(&json).is_ok_and(|Header { format }| format > FORMAT) => {
                Err(Error::invalid(format!("{} was written by a later napbox", path.display()))
                    .fix("upgrade this one"))
            }
            _ => Ok(Stored::Damaged),
        }
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        save_json(&folder.join(FILE), self)
    }

    /// When it was last written.
    pub fn age(folder: &Path) -> Option<std::time::Duration> {
        folder.join(FILE).metadata().and_then(|metadata| metadata.modified()).ok()?.elapsed().ok()
    }
}

impl Fleet {
    pub(super) fn cell(&self, name: &str, record: &Record) -> Option<Cell> {
        let (folder, container) = (self.home().path(SANDBOXES, name), record.container.clone()?);
        Some(Cell { role: Role::Named, name: name.into(), folder, spec: record.spec.clone(), container })
    }

    /// The record, for a caller that holds the sandbox's lock. A damaged one is rebuilt from its container's
    /// label if there is a container, and from the defaults if not; either way the workspace stays.
    pub(super) async fn record(&self, name: &str) -> Result<Option<Record>> {
        let folder = self.home().sandbox(name)?;
        match Record::load(&folder)? {
            Stored::Absent => return Ok(None),
            Stored::Whole(record) => return Ok(Some(*record)),
            Stored::Damaged => {}
        }
        let labels = vec![
            self.scope_filter(),
            format!("{NAME_LABEL}={name}"),
            format!("{ROLE_LABEL}={}", Role::Named),
        ];
        let labelled = self.engine().list(labels).await?.into_iter().filter_map(|listed| {
            let mut record: Record = serde_json::from_str(listed.labels.get(SPEC_LABEL)?).ok()?;
            let container = record.container.as_mut()?;
            container.id = listed.id;
            Some(((listed.running, container.created), record))
        });
        let newest =
            labelled.max_by_key(|(rank, _)| *rank).map(|(_, record)| Record { unsettled: true, ..record });
        let source =
            if newest.is_some() { "its spec at creation, without variables" } else { "the default spec" };
        self.notices.warn(format!("the record of {name} was damaged; it has its files, and {source}"));
        let record = newest.unwrap_or_else(|| Record::new(self.default_spec(), None));
        record.save(&folder).map(|()| Some(record))
    }

    pub(super) async fn existing_record(&self, name: &str) -> Result<Record> {
        self.record(name).await?.ok_or_else(|| unknown(name))
    }

    /// The record, for a caller that does not hold the lock.
    pub(super) async fn read_record(&self, name: &str) -> Result<Record> {
        if let Stored::Whole(record) = Record::load(&self.home().sandbox(name)?)? {
            return Ok(*record);
        }
        let _lock = self.home().lock(SANDBOXES, name).await?;
        self.existing_record(name).await
    }
}

pub(super) fn unknown(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no sandbox is named {name}"))
        .fix(format!("`napbox ls` lists them, and `napbox create {name}` makes it"))
}
