//! Checkpoints: a sandbox's root filesystem, workspace and home at one moment, with its spec.

mod archive;
mod capture;
mod exchange;
mod manifest;
mod parts;
mod restore;
mod tags;

pub use self::manifest::Checkpoint;
pub(crate) use self::restore::Overwrite;
use crate::{backend::engine::EngineBackend, sandboxes::Sandboxes};

pub(crate) struct Checkpoints {
    pub backend: EngineBackend,
    pub sandboxes: Sandboxes,
}
