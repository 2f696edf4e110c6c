//! What happens to the sandboxes, from whichever process does it.
//!
//! Controllers append to one log. No controller need be alive for a stop, so those come from the
//! engine.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{BufRead, BufReader, Seek, SeekFrom, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    pin::pin,
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{
    EngineBackend,
    container::Role,
    labels::{NAME_LABEL, has_role},
    state::StateFolder,
};
use crate::backend::{Exited, FleetEvent};

/// The log starts afresh at this size. Readers follow it live, so nothing older is needed.
const MAX_LOG: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(50);
const RECONNECT: Duration = Duration::from_secs(1);

pub(super) struct EventLog {
    path: PathBuf,
}

impl EventLog {
    pub fn of(state: &StateFolder) -> Self {
        Self {
            path: state.root().join("events.jsonl"),
        }
    }

    fn open(&self) -> Option<File> {
        File::options()
            .create(true)
            .append(true)
            .read(true)
            .open(&self.path)
            .ok()
    }

    pub fn append(&self, event: &FleetEvent) {
        let line = format!("{}\n", serde_json::json!(event));
        if let Some(mut log) = self.open()
            && log.write_all(line.as_bytes()).is_ok()
            && log.stream_position().is_ok_and(|length| length > MAX_LOG)
        {
            let _ = fs::remove_file(&self.path);
        }
    }

    pub fn follow(self) -> BoxStream<'static, FleetEvent> {
        let mut log = self.open().map(BufReader::new);
        if let Some(log) = &mut log {
            let _ = log.seek(SeekFrom::End(0));
        }
        from_task(|events| async move {
            let mut line = String::new();
            loop {
                // Asked first, so that the old file is read to its very end.
                let is_current = log
                    .as_ref()
                    .is_some_and(|log| self.is_at_its_path(log.get_ref()));
                while log
                    .as_mut()
                    .is_some_and(|log| log.read_line(&mut line).is_ok())
                    && line.ends_with('\n')
                {
                    if let Ok(event) = serde_json::from_str(&line) {
                        let _ = events.send(event).await;
                    }
                    line.clear();
                }
                if !is_current {
                    log = self.open().map(BufReader::new);
                }
                sleep(POLL).await;
            }
        })
    }

    fn is_at_its_path(&self, log: &File) -> bool {
        let Ok(current) = self.path.metadata() else {
            return false;
        };
        log.metadata()
            .is_ok_and(|opened| opened.ino() == current.ino())
    }
}

impl EngineBackend {
    pub(super) fn follow_exits(&self) -> BoxStream<'static, Exited> {
        let engine = self.engine.clone();
        let filter = self.scope_filter();
        from_task(|sender| async move {
            loop {
                if let Ok(exits) = engine.exits(filter.clone()).await {
                    let mut exits = pin!(exits);
                    while let Some(attributes) = exits.next().await {
                        if let Some(exited) = sandbox_exit(&attributes) {
                            let _ = sender.send(exited).await;
                        }
                    }
                }
                sleep(RECONNECT).await;
            }
        })
    }
}

fn sandbox_exit(attributes: &HashMap<String, String>) -> Option<Exited> {
    if !has_role(attributes, Role::Named) {
        return None;
    }
    // Docker's name for it, and Podman's.
    let mut codes = ["exitCode", "containerExitCode"]
        .into_iter()
        .filter_map(|key| attributes.get(key));
    Some(Exited {
        name: attributes.get(NAME_LABEL)?.clone(),
        was_clean: codes.any(|code| code == "0"),
    })
}

/// What a task sends. It starts at once, so that nothing is missed before the stream is first read.
fn from_task<T, F>(task: impl FnOnce(mpsc::Sender<T>) -> F) -> BoxStream<'static, T>
where
    T: Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(64);
    let running = AbortOnDropHandle::new(tokio::spawn(task(sender)));
    let next = move |context: &mut std::task::Context<'_>| {
        let _ends_with_the_stream = &running;
        receiver.poll_recv(context)
    };
    stream::poll_fn(next).boxed()
}
