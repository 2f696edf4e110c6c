//! How long an engine may keep a caller waiting, and what the caller hears meanwhile.

use std::time::Duration;

use bollard::Docker;
use tokio::time::{Instant, sleep, timeout};

use super::Engine;
use crate::error::{Error, ErrorKind, Result};

/// How often an engine that has not answered a call is pinged, and how long a ping may take
/// unremarked.
const PULSE: Duration = Duration::from_secs(2);
/// An engine that answers no ping for this long hangs.
const SILENT_FOR: Duration = Duration::from_secs(20);
/// For a call that has little to do: when it is remarked on, and when it is given up.
const LATE_AFTER: Duration = Duration::from_secs(8);
const QUICK_LIMIT: Duration = Duration::from_secs(60);

impl Engine {
    /// Waits for the first ping.
    pub(super) async fn greeting<T>(&self, ping: impl Future<Output = T>) -> Result<T> {
        let hang = async {
            sleep(PULSE).await;
            self.remark_on_wait();
            sleep(SILENT_FOR - PULSE).await;
            self.hung(SILENT_FOR)
        };
        first_of(ping, hang).await
    }

    /// Waits for a call that takes a healthy engine a moment.
    pub(super) fn quick<T>(
        &self,
        call: impl Future<Output = T>,
    ) -> impl Future<Output = Result<T>> {
        self.watched(call, Some(QUICK_LIMIT))
    }

    /// Waits for a call that may take any time, for as long as the engine answers pings.
    pub(super) fn slow<T>(&self, call: impl Future<Output = T>) -> impl Future<Output = Result<T>> {
        self.watched(call, None)
    }

    /// On the heap, as bollard's futures are large, and every caller's would otherwise hold a copy.
    fn watched<T>(
        &self,
        call: impl Future<Output = T>,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<T>> {
        Box::pin(async move { first_of(call, self.watch(self.docker().await?, limit)).await })
    }

    async fn watch(&self, docker: &Docker, limit: Option<Duration>) -> Error {
        let began = Instant::now();
        let mut heard = began;
        let mut has_remarked = false;
        loop {
            sleep(PULSE).await;
            let answers = Box::pin(timeout(PULSE, docker.ping())).await.is_ok();
            if answers {
                heard = Instant::now();
            }
            let is_late = limit.is_some() && began.elapsed() >= LATE_AFTER;
            if (is_late || !answers) && !has_remarked {
                has_remarked = true;
                self.remark_on_wait();
            }
            if heard.elapsed() >= SILENT_FOR || limit.is_some_and(|limit| began.elapsed() >= limit)
            {
                return self.hung(began.elapsed());
            }
        }
    }

    fn remark_on_wait(&self) {
        self.notices.warn(format!(
            "still waiting for the container engine at {}",
            self.address()
        ));
    }

    fn hung(&self, waited: Duration) -> Error {
        let message = format!(
            "the container engine at {} has not answered in {} s",
            self.address(),
            waited.as_secs()
        );
        Error::new(ErrorKind::EngineUnavailable, message).fix("see its log, and restart it")
    }
}

async fn first_of<T>(
    call: impl Future<Output = T>,
    hang: impl Future<Output = Error>,
) -> Result<T> {
    tokio::select! {
        biased;
        answer = Box::pin(call) => Ok(answer),
        error = hang => Err(error),
    }
}
