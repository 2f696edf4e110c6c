//! Work on files that a workload may be changing meanwhile, for the watchdog and its host alike.
//!
//! A [`View`] turns a sandbox's paths into names beneath folder handles, and a [`session`] serves
//! file calls on it. A tree travels as tar, from a [`Packer`] to an [`Unpacker`], or between two
//! folders of one machine by a [`Copier`]. All that is written is written by a [`Placer`].

#![forbid(unsafe_code)]

mod calls;
mod copy;
mod draft;
mod glob;
mod list;
mod pack;
pub mod paths;
mod permission;
mod placer;
mod quota;
pub mod remove;
pub mod session;
mod unpack;
pub mod usage;
mod view;

pub use self::{
    copy::{Copied, Copier},
    draft::Draft,
    glob::Glob,
    pack::Packer,
    placer::{At, Attributes, NewFile, Placer, Purpose, is_marked},
    quota::{BLOCK, Quota, Room},
    unpack::{TarEntry, Top, Unpacked, Unpacker, read_entries},
    view::{Location, View, is_elsewhere},
};

/// How deep a walk goes. Each level holds descriptors, of which a process may have as few as 1,024.
pub const MAX_DEPTH: usize = 256;

fn check_depth(path: &std::path::Path) -> std::io::Result<()> {
    if path.components().count() > MAX_DEPTH {
        let message = format!("folders nest more than {MAX_DEPTH} deep");
        return Err(std::io::Error::new(
            std::io::ErrorKind::InvalidInput,
            message,
        ));
    }
    Ok(())
}

/// Says which file of a tree an error is about.
fn about(path: &std::path::Path, error: std::io::Error) -> std::io::Error {
    if path == std::path::Path::new(".") {
        return error;
    }
    let shown: String = path.to_string_lossy().chars().take(200).collect();
    std::io::Error::new(error.kind(), format!("{shown}: {error}"))
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
