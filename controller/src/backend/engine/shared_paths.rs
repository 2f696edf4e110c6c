//! The user's own folders that a sandbox is given: `--workspace` and `--mount`.

use std::path::{Path, PathBuf};

use cap_fs_ext::DirExt;
use cap_std::fs::MetadataExt;
use napbox_protocol::settings::PinnedMount;

use super::EngineBackend;
use crate::{
    error::{Doing, Error, ErrorKind, Result},
    files::open_folder,
    spec::{Isolation, Options, Spec, WORKSPACE, WORKSPACE_ALIAS},
};

impl EngineBackend {
    /// The options with their host paths made absolute and free of symlinks.
    pub(super) fn anchored(&self, options: &Options) -> Result<Options> {
        let mut options = options.clone();
        for path in options
            .workspace
            .iter_mut()
            .chain(options.mounts.iter_mut().map(|mount| &mut mount.source))
        {
            *path = self.real_path(path)?;
        }
        match &options.workspace {
            Some(path) if !path.is_dir() => Err(Error::invalid(format!(
                "the workspace {} is not a folder",
                path.display()
            ))),
            _ => Ok(options),
        }
    }

    fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let real = path
            .canonicalize()
            .doing("use", path)
            .map_err(|error| error.fix("make it first"))?;
        if self.is_confined && !self.settings.policy_allows(&real) {
            let message = format!(
                "this server's policy does not allow the host path {}",
                path.display()
            );
            return Err(Error::new(ErrorKind::Forbidden, message)
                .fix("have the operator change policy_paths"));
        }
        let state = self.state.outermost();
        if state.starts_with(&real) || real.starts_with(state) {
            let message = format!(
                "{} overlaps the state folder, through which a command could control every sandbox",
                real.display()
            );
            return Err(Error::invalid(message).fix("share a narrower folder, or move NAPBOX_HOME"));
        }
        Ok(real)
    }

    /// A client with a writable mount could swap a folder for a symlink just as the engine follows
    /// its path. So the watchdog is told which inode each mount has to show. Only on the host's
    /// kernel does it see the host's numbers.
    pub(super) fn pinned_mounts(&self, spec: &Spec) -> Result<Vec<PinnedMount>> {
        let sees_inodes = cfg!(target_os = "linux") && spec.isolation == Isolation::Container;
        if !self.is_confined || !sees_inodes {
            return Ok(Vec::new());
        }
        let targets = [WORKSPACE, WORKSPACE_ALIAS].map(Path::new);
        let workspace = spec
            .workspace
            .iter()
            .flat_map(|source| targets.map(|target| (source, target)));
        let mounts = spec
            .mounts
            .iter()
            .map(|mount| (&mount.source, &*mount.target));
        let pin = |(source, target): (&PathBuf, &Path)| {
            Ok(PinnedMount {
                target: target.into(),
                inode: inode_of(source)?,
            })
        };
        workspace.chain(mounts).map(pin).collect()
    }

    pub(super) fn check_paths(&self, spec: &Spec) -> Result<()> {
        for path in spec
            .workspace
            .iter()
            .chain(spec.mounts.iter().map(|mount| &mount.source))
        {
            if self.real_path(path)? != *path {
                return Err(Error::invalid(format!(
                    "{} now leads elsewhere, through a symlink",
                    path.display()
                ))
                .fix("put it back, or name the new place with `napbox create`"));
            }
        }
        Ok(())
    }
}

/// Follows no symlink on the way.
fn inode_of(path: &Path) -> Result<u64> {
    let parent = napbox_files::paths::parent(path);
    let name = napbox_files::paths::name(path);
    let mut folder = open_folder(Path::new("/"))?;
    for part in parent.iter().skip(1) {
        folder = folder.open_dir_nofollow(part).doing("use", path)?;
    }
    Ok(folder.symlink_metadata(name).doing("use", path)?.ino())
}
