//! Dropping cached packages and images that have gone unused.

use std::time::Duration;

use super::{EngineImages, custom_reference, installs::SUPERSEDED, layers::IMAGE_STAMP};
use crate::{
    backend::engine::{
        is_mounted_root,
        state::{PACKAGES, age_of},
    },
    error::Result,
    spec::Span,
    sweep::SweepLog,
};

/// How long they are kept after their last use.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// The same for an install that a newer one has replaced, and that a sandbox may still be copying
/// from.
const SUPERSEDED_RETENTION: Duration = Duration::from_secs(600);

impl EngineImages {
    pub async fn sweep(&self, log: &mut SweepLog) -> Result<()> {
        let state = &self.backend.state;
        for name in state.names(PACKAGES) {
            let Some(_lock) = state.try_lock(PACKAGES, &name)? else {
                continue;
            };
            let path = state.path(PACKAGES, &name);
            let mut retention = log
                .options
                .packages_older_than
                .map_or(RETENTION, |Span(chosen)| chosen);
            if name.starts_with(SUPERSEDED) {
                retention = retention.min(SUPERSEDED_RETENTION);
            }
            if age_of(&path).is_none_or(|unused| unused < retention) || is_mounted_root(&path) {
                continue;
            }
            // An image that a container still uses stays, and is tried again by a later sweep.
            if let Some(key) = name.strip_prefix(IMAGE_STAMP)
                && !log.options.dry_run
                && self
                    .backend
                    .engine
                    .remove_image(&custom_reference(key))
                    .await
                    .is_err()
            {
                continue;
            }
            state
                .clear(&path, &name, "cached packages that have not been used", log)
                .await?;
        }
        Ok(())
    }
}
