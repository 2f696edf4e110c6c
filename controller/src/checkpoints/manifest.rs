//! What is stored of a checkpoint besides its files.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    error::{Doing, Error, Result},
    spec::{
        Image, Spec,
        stored::{self, StoredSpec, Versioned},
    },
};

pub(super) const MANIFEST: &str = "manifest.json";

/// A saved sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its tag.
    pub tag: String,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// When, in RFC 3339.
    pub created_at: String,
    /// The spec that a sandbox made from it starts with.
    pub spec: Spec,
    /// Why it cannot be used; the other fields then say nothing. Left out if it can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format: u32,
    pub tag: String,
    pub sandbox: String,
    pub created_at: String,
    #[serde(with = "StoredSpec")]
    pub spec: Spec,
    pub image: Image,
    /// The processor that its programs are for. Checkpoints of 0.1 do not say.
    #[serde(default)]
    pub architecture: Option<String>,
}

impl Versioned for Manifest {
    const FORMAT: u32 = 1;

    fn format(&self) -> u32 {
        self.format
    }
}

impl From<Manifest> for Checkpoint {
    fn from(manifest: Manifest) -> Self {
        let Manifest {
            tag,
            sandbox,
            created_at,
            spec,
            ..
        } = manifest;
        Self {
            tag,
            sandbox,
            created_at,
            spec,
            problem: None,
        }
    }
}

impl Checkpoint {
    /// What an archive's `manifest.json` says, to look at before importing it.
    pub fn from_manifest(json: &[u8]) -> Result<Self> {
        match Manifest::parse(json) {
            Ok(manifest) => Ok(manifest.into()),
            Err(error) => Err(Error::invalid(format!(
                "not a checkpoint's manifest: {error}"
            ))),
        }
    }
}

impl Manifest {
    /// The text may be anything.
    pub fn parse(json: &[u8]) -> io::Result<Self> {
        stored::read(json).map_err(|problem| io::Error::other(problem.to_string()))
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let json = fs::read(&path).doing("read", &path)?;
        Self::parse(&json).map_err(|problem| {
            Error::invalid(format!("cannot read {}: {problem}", path.display()))
                .fix("mend that file, or remove the checkpoint")
        })
    }
}
