//! What happens to the fleet, from whichever process does it.
//!
//! Controllers append to one log. No controller need be alive for a stop, so those come from the engine.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Seek, SeekFrom, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    pin::pin,
    time::{Duration, SystemTime},
};

use futures_util::{Stream, StreamExt, stream};
use napbox_protocol::{
    control::{ControlFile, Phase},
    messages::StopReason,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, NAME_LABEL, ROLE_LABEL, cell::Role, home::SANDBOXES};
use crate::error::Result;

/// The log starts afresh at this size. Readers follow it live, so nothing older is needed.
const MAX_LOG: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(50);
const RECONNECT: Duration = Duration::from_secs(1);

/// One thing that happened to a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FleetEvent {
    /// When, in RFC 3339.
    pub time: String,
    /// The sandbox.
    pub name: String,
    /// An [`crate::Outcome`], `stopped`, `retired` or `removed`.
    pub event: String,
    /// Why.
    pub reasons: Vec<String>,
}

impl FleetEvent {
    fn now(name: &str, event: &str, reasons: &[String]) -> Self {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Self { time, name: name.into(), event: event.into(), reasons: reasons.into() }
    }
}

impl Fleet {
    fn event_log(&self) -> PathBuf {
        self.home().root().join("events.jsonl")
    }

    /// A log that cannot be written is no reason to fail what it tells of.
    pub(super) fn log_event(&self, name: &str, event: &str, reasons: &[String]) {
        let line = format!("{}\n", serde_json::json!(FleetEvent::now(name, event, reasons)));
        if let Ok(mut log) = File::options().create(true).append(true).open(self.event_log())
            && log.write_all(line.as_bytes()).is_ok()
            && log.stream_position().is_ok_and(|length| length > MAX_LOG)
        {
            let _ = fs::remove_file(self.event_log());
        }
    }

    /// Events from now on. The stream rides out an engine outage, but misses the stops during one.
    pub async fn events(&self) -> Result<impl Stream<Item = FleetEvent> + Send + use<>> {
        self.engine().traits().await?;
        let (sender, receiver) = mpsc::channel(64);
        let open = |path: &PathBuf| File::options().create(true).append(true).read(true).open(path).ok();
        let (path, fleet, from_log) = (self.event_log(), self.clone(), sender.clone());
        let mut log = open(&path).map(BufReader::new);
        let _ = log.as_mut().map(|log| log.seek(SeekFrom::End(0)));
        let follow_log = async move {
            let mut line = String::new();
            loop {
                let inode =
                    log.as_ref().and_then(|log| log.get_ref().metadata().ok()).map(|metadata| metadata.ino());
                let replaced = path.metadata().ok().map(|metadata| metadata.ino()) != inode;
                while log.as_mut().is_some_and(|log| log.read_line(&mut line).is_ok()) && line.ends_with('\n')
                {
                    if let Ok(event) = serde_json::from_str(&std::mem::take(&mut line)) {
                        let _ = from_log.send(event).await;
                    }
                }
                if replaced {
                    log = open(&path).map(BufReader::new);
                }
                tokio::time::sleep(POLL).await;
            }
        };
        let follow_engine = async move {
            loop {
                if let Ok(exits) = fleet.engine().exits(fleet.scope_filter()).await {
                    let mut exits = pin!(exits);
                    while let Some(labels) = exits.next().await {
                        if let Some(event) = fleet.stop_event(&labels).await {
                            let _ = sender.send(event).await;
                        }
                    }
                }
                tokio::time::sleep(RECONNECT).await;
            }
        };
        let tasks = [tokio::spawn(follow_log), tokio::spawn(follow_engine)].map(AbortOnDropHandle::new);
        Ok(stream::unfold((receiver, tasks), async |(mut receiver, tasks)| {
            Some((receiver.recv().await?, (receiver, tasks)))
        }))
    }

    async fn stop_event(&self, labels: &std::collections::HashMap<String, String>) -> Option<FleetEvent> {
        let name = labels
            .get(NAME_LABEL)
            .filter(|_| labels.get(ROLE_LABEL).is_some_and(|it| it == Role::Named.as_str()))?;
        let was_clean = ["exitCode", "containerExitCode"]
            .iter()
            .any(|key| labels.get(*key).is_some_and(|code| code == "0"));
        let reason = match Phase::load(&self.home().path(SANDBOXES, name).join("control")) {
            Ok(Phase::Stopped(reason)) => reason,
            // A rebuild or a removal has moved on already.
            _ if was_clean => StopReason::Requested,
            _ => {
                self.inspect(name).await.ok().and_then(|info| info.stop_reason).unwrap_or(StopReason::Crashed)
            }
        };
        Some(FleetEvent::now(name, "stopped", &[reason.to_string()]))
    }
}
