//! The user's own folders that a sandbox is given: `--workspace` and `--mount`.

use std::path::{Path, PathBuf};

use super::Fleet;
use crate::{
    error::{Doing, Error, Result},
    spec::{Options, Spec},
};

impl Fleet {
    /// The options with their host paths made absolute and free of symlinks.
    pub(super) fn anchored(&self, options: &Options) -> Result<Options> {
        let mut options = options.clone();
        for path in
            options.workspace.iter_mut().chain(options.mounts.iter_mut().map(|mount| &mut mount.source))
        {
            *path = self.real_path(path)?;
        }
        match &options.workspace {
            Some(path) if !path.is_dir() => {
                Err(Error::invalid(format!("the workspace {} is not a folder", path.display())))
            }
            _ => Ok(options),
        }
    }

    fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let real = path.canonicalize().doing("use", path).map_err(|error| error.fix("make it first"))?;
        if self.home().root().starts_with(&real) || real.starts_with(self.home().root()) {
            let message = format!(
                "{} overlaps the state folder, through which a command could control every sandbox",
                real.display()
            );
            return Err(Error::invalid(message).fix("share a narrower folder, or move NAPBOX_HOME"));
        }
        Ok(real)
    }

    pub(super) fn check_paths(&self, spec: &Spec) -> Result<()> {
        for path in spec.workspace.iter().chain(spec.mounts.iter().map(|mount| &mount.source)) {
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
