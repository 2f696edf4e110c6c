//! Stopping a sandbox's container.

use std::time::Duration;

use napbox_protocol::messages::{Reply, Request, Status, When};
use tokio::time::{sleep, timeout};

use super::{EngineBackend, container::Container};
use crate::{
    backend::RunState,
    error::Result,
    link::{Answer, unexpected},
};

/// How long after its grace a watchdog may take to exit.
const MARGIN: Duration = Duration::from_secs(5);

impl EngineBackend {
    /// The engine may take a moment longer to notice the exit.
    pub(super) async fn ask_to_stop(
        &self,
        container: &Container,
        when: When,
    ) -> Result<Option<Status>> {
        self.check_engine(container).await?;
        match self.link(container).ask(&Request::Stop(when)).await {
            Ok(Some(Answer {
                reply: Reply::Status(status),
                ..
            })) => return Ok(Some(status)),
            Ok(Some(Answer {
                reply: Reply::Stopping,
                mut connection,
            })) => {
                let has_hung_up =
                    timeout(container.spec.grace.0 + MARGIN, connection.frames.next())
                        .await
                        .is_ok();
                // A relay, or a guest, ends before its container does.
                let is_direct = !self.connector(container).is_relayed() && !container.is_microvm();
                if has_hung_up && is_direct {
                    return Ok(None);
                }
            }
            Ok(Some(other)) => return Err(unexpected(&other.reply)),
            Err(error) if when != When::Now => return Err(error),
            // Paused, or out of pids for a relay: the engine can still stop it.
            Ok(None) | Err(_) => {}
        }
        self.engine.stop(container.id()).await?;
        Ok(None)
    }

    /// The container's state once any start or stop that is under way is over.
    pub(super) async fn settle_down(&self, container: &Container) -> Result<RunState> {
        let connector = self.connector(container);
        match self.engine.state(container.id()).await? {
            RunState::Paused => return Err(connector.paused()),
            RunState::Running => {}
            state => return Ok(state),
        }
        // With no phase, a start is under way that its controller did not live to see.
        let has_phase = async {
            while connector.phase().is_none() {
                sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = timeout(Duration::from_secs(1), has_phase).await;
        if self.link(container).status().await?.is_some() {
            return Ok(RunState::Running);
        }
        self.engine.stop(container.id()).await?;
        self.engine.state(container.id()).await
    }
}
