//! Starting a container, and saying why if it dies at once.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Engine, elsewhere};
use crate::{
    backend::RunState,
    error::{Error, ErrorKind, Result},
};

/// How long a started container may take to show that it is ready.
const READY_WITHIN: Duration = Duration::from_secs(60);
/// How often the engine is asked meanwhile whether it has died.
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// What becomes of a container that exits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Startup {
    Stays,
    /// Its log goes with it, and so has to be read from the start.
    RemovesItself,
}

impl Engine {
    pub async fn start_until(
        &self,
        id: &str,
        startup: Startup,
        is_ready: impl Fn() -> bool,
    ) -> Result<()> {
        let Err(error) = self.start_and_watch(id, startup, is_ready).await else {
            return Ok(());
        };
        // The engine and the watchdog give their causes only as text.
        let was_denied = error.message.to_lowercase().contains("permission denied");
        if was_denied && self.profile().await?.selinux {
            return Err(error.fix(
                "SELinux is enforcing: label folders of your own with `chcon -R -t \
                 container_file_t DIR`",
            ));
        }
        Err(error)
    }

    async fn start_and_watch(
        &self,
        id: &str,
        startup: Startup,
        is_ready: impl Fn() -> bool,
    ) -> Result<()> {
        let attached = match startup {
            Startup::RemovesItself => Some(self.attach(id).await?),
            Startup::Stays => None,
        };
        self.start(id).await?;
        let began = Instant::now();
        let mut checked = began;
        while !is_ready() {
            if checked.elapsed() < CHECK_EVERY {
                sleep(Duration::from_millis(1)).await;
                continue;
            }
            checked = Instant::now();
            if self.state(id).await? != RunState::Running && !is_ready() {
                let log = match attached {
                    Some(log) => log,
                    None => self.log(id).await?,
                };
                return Err(failed_start(log.last_words().await));
            }
            if began.elapsed() > READY_WITHIN {
                // Left running, it would only hold its memory until the deadlines.
                self.stop(id).await?;
                let error = Error::new(
                    ErrorKind::Unresponsive,
                    "the sandbox was not ready after a minute",
                );
                return Err(error.fix("try again when the host is less busy"));
            }
        }
        Ok(())
    }
}

pub(crate) fn failed_start(last_words: Option<String>) -> Error {
    let error = |cause: &str| {
        Error::new(
            ErrorKind::Engine,
            format!("the sandbox did not start: {cause}"),
        )
    };
    let Some(words) = last_words else {
        return error("it ended without a word")
            .fix("see the engine's own log, and raise --memory if that is low");
    };
    if words.contains("the control folder") && !words.contains("Permission denied") {
        return elsewhere(&words);
    }
    error(&words)
}
