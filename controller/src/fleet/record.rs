//! What is stored of a named sandbox. A record that cannot be read is never guessed at or overwritten.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};

use super::{
    Fleet,
    cell::{Cell, Container, Role},
    home::{SANDBOXES, draft_json, names_in, save_json},
    random_id,
    stored::{self, StoredSpec, Unreadable, Versioned},
};
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    spec::Spec,
};

const FILE: &str = "record.json";
/// An empty file that sets [`Record::unsettled`], at less cost than a record that has to be synced.
const UNSETTLED: &str = "unsettled";
/// How many times its size a record comes to take in memory, in all the copies that a call makes.
const COPIES: usize = 8;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub format: u32,
    #[serde(with = "StoredSpec")]
    pub spec: Spec,
    /// There is none once the sandbox is retired.
    #[serde(deserialize_with = "Option::deserialize")]
    pub container: Option<Container>,
    /// Set while a live change is under way: the container may not match the spec yet.
    pub unsettled: bool,
}

impl Versioned for Record {
    const FORMAT: u32 = 1;

    fn format(&self) -> u32 {
        self.format
    }
}

pub(crate) enum Stored {
    Absent,
    /// A `create` is under way, or was killed. Its folder holds nothing of the user's.
    Unfinished,
    /// Says what is wrong, and the way out.
    Damaged(Error),
    Whole(Box<Record>),
}

impl Record {
    pub fn new(spec: Spec, container: Option<Container>) -> Self {
        Self { format: Self::FORMAT, spec, container, unsettled: false }
    }

    /// A record of a later format is an error, so that nothing here touches its sandbox.
    pub fn load(folder: &Path) -> Result<Stored> {
        let path = folder.join(FILE);
        let json = match fs::read(&path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(without_record(folder));
            }
            json => json.doing("read", &path)?,
        };
        match stored::read::<Self>(&json) {
            Ok(mut record) => {
                record.unsettled |= folder.join(UNSETTLED).exists();
                Ok(Stored::Whole(record.into()))
            }
            Err(Unreadable::Damaged(problem)) => Ok(damaged(folder, &problem)),
            Err(Unreadable::Later(_)) => {
                Err(Error::invalid(format!("{} was written by a later napbox", path.display()))
                    .fix("upgrade this one"))
            }
        }
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        save_json(&folder.join(FILE), self)?;
        let _ = fs::remove_file(folder.join(UNSETTLED));
        Ok(())
    }

    /// Makes a later [`Self::save`] of this very record quick.
    pub fn draft(&self, folder: &Path) -> Result<()> {
        draft_json(&folder.join(FILE), self).map(drop)
    }

    /// Holds until the next save.
    pub fn unsettle(folder: &Path) -> Result<()> {
        fs::write(folder.join(UNSETTLED), "").doing("write to", folder)
    }

    /// When it was last written.
    pub fn age(folder: &Path) -> Option<std::time::Duration> {
        folder.join(FILE).metadata().and_then(|metadata| metadata.modified()).ok()?.elapsed().ok()
    }
}

fn without_record(folder: &Path) -> Stored {
    if ["workspace", "home"].iter().any(|part| !names_in(&folder.join(part)).is_empty()) {
        damaged(folder, "it is missing")
    } else if folder.is_dir() {
        Stored::Unfinished
    } else {
        Stored::Absent
    }
}

fn damaged(folder: &Path, problem: &str) -> Stored {
    let name = folder.file_name().unwrap_or_default().display();
    let error = Error::invalid(format!(
        "the record of {name} is damaged: {}: {problem}",
        folder.join(FILE).display()
    ));
    Stored::Damaged(error.fix(format!(
        "mend that file, or give all its options again, any --workspace too, to `napbox create {name} --force`, which keeps its files"
    )))
}

impl Fleet {
    pub(super) fn cell(&self, name: &str, record: &Record) -> Option<Cell> {
        Some(Cell {
            role: Role::Named,
            name: name.into(),
            folder: self.home().path(SANDBOXES, name),
            spec: record.spec.clone(),
            container: record.container.clone()?,
            indexes: None,
        })
    }

    /// Loads a record, once there is memory for it.
    pub(super) async fn load_record(&self, name: &str) -> Result<Stored> {
        let folder = self.home().sandbox(name)?;
        if self.account.is_bounded() {
            let size = folder.join(FILE).metadata().map_or(0, |metadata| metadata.len());
            self.account.charge(usize::try_from(size).unwrap_or(usize::MAX).saturating_mul(COPIES)).await?;
        }
        Record::load(&folder)
    }

    /// The record, for a caller that holds the sandbox's lock.
    pub(super) async fn record(&self, name: &str) -> Result<Option<Record>> {
        match self.load_record(name).await? {
            Stored::Absent | Stored::Unfinished => Ok(None),
            Stored::Damaged(error) => Err(error),
            Stored::Whole(record) => Ok(Some(*record)),
        }
    }

    pub(super) async fn existing_record(&self, name: &str) -> Result<Record> {
        self.record(name).await?.ok_or_else(|| unknown(name))
    }

    /// The record, for a caller that does not hold the lock.
    pub(super) async fn read_record(&self, name: &str) -> Result<Record> {
        if let Stored::Whole(record) = self.load_record(name).await? {
            return Ok(*record);
        }
        let _lock = self.home().lock(SANDBOXES, name).await?;
        self.existing_record(name).await
    }

    /// Puts a record of `spec` in place of a damaged one, which is kept beside it. The sandbox is then retired.
    pub(super) async fn replace_damaged_record(&self, name: &str, spec: Spec) -> Result<Record> {
        self.stop_containers(name).await?;
        self.remove_containers(name).await?;
        let folder = self.home().sandbox(name)?;
        let kept = folder.join(format!("{FILE}.damaged-{}", &random_id()[..6]));
        if folder.join(FILE).exists() {
            fs::copy(folder.join(FILE), &kept).doing("write", &kept)?;
            self.notices.warn(format!("the damaged record of {name} is kept as {}", kept.display()));
        }
        let record = Record::new(spec, None);
        record.save(&folder)?;
        Ok(record)
    }
}

pub(super) fn unknown(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no sandbox is named {name}"))
        .fix(format!("`napbox ls` lists them, and `napbox create {name}` makes it"))
}
