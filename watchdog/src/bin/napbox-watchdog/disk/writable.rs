//! The folders of the root filesystem that the workload can write, besides those that napbox gives
//! it.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use napbox_protocol::{
    control::{CONTROL, ControlFile},
    settings::{Settings, User},
};
use serde::{Deserialize, Serialize};

use super::meter::Reach;
use crate::identity;

/// The result of a search, which holds for as long as the container does.
#[derive(Serialize, Deserialize)]
struct Found {
    generation: String,
    folders: Vec<PathBuf>,
}

impl ControlFile for Found {
    const NAME: &str = "writable";
}

pub fn folders(settings: &Settings, reach: Reach) -> Vec<PathBuf> {
    let found = Found::load(Path::new(CONTROL))
        .ok()
        .filter(|found| found.generation == settings.generation);
    if let Some(found) = found {
        return found.folders;
    }
    if reach == Reach::KnownFolders {
        return Vec::new();
    }
    let found = Found {
        generation: settings.generation.clone(),
        folders: search(settings.user),
    };
    let _ = found.save(Path::new(CONTROL));
    found.folders
}

fn search(user: User) -> Vec<PathBuf> {
    let Ok(device) = fs::metadata("/").map(|root| root.dev()) else {
        return Vec::new();
    };
    identity::as_owner(user, || {
        let mut found = Vec::new();
        let mut ahead = vec![PathBuf::from("/")];
        while let Some(folder) = ahead.pop() {
            let Some(metadata) = fs::symlink_metadata(&folder)
                .ok()
                .filter(|it| it.dev() == device)
            else {
                continue;
            };
            let is_groups = metadata.gid() == user.gid && metadata.mode() & 0o020 != 0;
            if metadata.uid() == user.uid || is_groups || metadata.mode() & 0o002 != 0 {
                found.push(folder);
                continue;
            }
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            let is_folder =
                |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
            ahead.extend(entries.filter(is_folder).map(|entry| entry.path()));
        }
        found.retain(|folder| folder.to_str().is_some());
        found
    })
}
