//! What `ls`, `inspect` and `events` show. Looking changes nothing, and restarts no idle clock.

use std::{
    collections::HashSet,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{Stream, StreamExt, stream};
use napbox_protocol::{
    control::wall_clock,
    messages::{Status, StopReason},
};
use serde::{Deserialize, Serialize};

use super::{Sandboxes, what_runs};
use crate::{
    backend::{Deployed, Exited, FleetEvent, LockedRecord, RunState, Stored, unknown},
    error::{Error, Result},
    spec::{Pair, Record, Spec, check_name, keywords, stored::unknown_spec},
};

/// How many watchdogs are asked at once.
const AT_ONCE: usize = 32;

keywords! {
    /// Where a sandbox is in its life.
    State {
        /// Its container runs.
        Running = "running",
        /// Its container has exited, and can be started again.
        Stopped = "stopped",
        /// It has no container any more. Its workspace is kept.
        Retired = "retired",
    }
}

/// A sandbox at one moment. Times are in RFC 3339.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Info {
    /// Its name.
    pub name: String,
    /// Its state.
    pub state: State,
    /// The engine's id of its container.
    pub container_id: Option<String>,
    /// Its workspace on the host.
    #[cfg_attr(feature = "cli", schema(value_type = String))]
    pub workspace: PathBuf,
    /// Why it is not running: `idle`, `lifetime`, `requested`, `oom` or `crashed`.
    #[cfg_attr(feature = "cli", schema(value_type = Option<String>))]
    pub stop_reason: Option<StopReason>,
    /// Its spec.
    pub spec: Spec,
    /// Whether the spec's memory, CPU and pids limits are in force.
    pub limits_enforced: bool,
    /// When its container was made.
    pub created_at: Option<String>,
    /// When it stops if nothing more runs. There is none while something does.
    pub idle_deadline: Option<String>,
    /// When its lifetime ends.
    pub lifetime_deadline: Option<String>,
    /// When it stops whatever runs.
    pub hard_deadline: Option<String>,
    /// What runs in it.
    pub running: Vec<String>,
    /// Bytes of memory in use.
    pub memory_used: Option<u64>,
    /// Bytes of disk in use, when they were last measured.
    pub disk_used: Option<u64>,
    /// What kept napbox from knowing more.
    pub problem: Option<String>,
}

impl Info {
    /// Whether it has every one of these labels.
    pub fn has_labels(&self, labels: &[Pair]) -> bool {
        labels
            .iter()
            .all(|Pair(key, value)| self.spec.labels.get(key) == Some(value))
    }

    fn note_running(&mut self, status: &Status) {
        let at = |left: Duration| timestamp(wall_clock().saturating_add(left));
        self.state = State::Running;
        self.running = what_runs(status);
        self.memory_used = status.memory_used;
        self.idle_deadline = status.idle_left.map(at);
        self.hard_deadline = status.hard_left.map(at);
    }

    /// For one whose watchdog did not answer.
    fn note_state(&mut self, state: RunState) {
        let is_up = matches!(state, RunState::Running | RunState::Paused);
        if is_up && self.stop_reason.is_none() {
            // It is starting, or paused.
            self.state = State::Running;
            return;
        }
        self.stop_reason.get_or_insert(match state {
            RunState::Stopped { oom_killed: true } => StopReason::Oom,
            _ => StopReason::Crashed,
        });
        if state != RunState::Gone {
            self.state = State::Stopped;
            return;
        }
        self.container_id = None;
        self.created_at = None;
        self.lifetime_deadline = None;
        self.limits_enforced = false;
    }
}

pub(super) fn timestamp(since_epoch: Duration) -> String {
    // humantime cannot print past the year 9999, and a broken watchdog could name any time.
    let latest = Duration::from_secs(200_000_000_000);
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch.min(latest)).to_string()
}

/// All that a sandbox's record and its watchdog tell.
struct Description {
    info: Info,
    /// There is one if its watchdog did not answer, to ask the back end about.
    silent: Option<Deployed>,
}

impl Sandboxes {
    pub(crate) async fn list(&self) -> Result<Vec<Info>> {
        let names = stream::iter(self.store.list().await?);
        let described: Vec<_> = names
            .map(|name| self.describe(name))
            .buffered(AT_ONCE)
            .collect()
            .await;
        let described: Vec<Description> = described.into_iter().flatten().collect();
        // The back end is needed for the silent ones, and to tell "none" from "no engine".
        let needs_backend = described.is_empty() || described.iter().any(|it| it.silent.is_some());
        let instances = if needs_backend {
            self.backend.list(None).await?
        } else {
            Vec::new()
        };
        let stopped: HashSet<&str> = instances
            .iter()
            .filter(|listed| !listed.is_running)
            .map(|listed| &*listed.id)
            .collect();
        let mut all = Vec::new();
        for Description { mut info, silent } in described {
            match silent {
                // A clean stop needs no more than the list; all else is rare enough to ask about.
                Some(sandbox)
                    if info.stop_reason.is_some() && stopped.contains(&*sandbox.instance.id) =>
                {
                    info.note_state(RunState::Stopped { oom_killed: false });
                }
                Some(sandbox) => self.ask_backend(&mut info, &sandbox).await?,
                None => {}
            }
            all.push(info);
        }
        Ok(all)
    }

    pub(crate) async fn inspect(&self, name: &str) -> Result<Info> {
        self.record(name).await?;
        let Description { mut info, silent } = self
            .describe(name.into())
            .await
            .ok_or_else(|| unknown(name))?;
        if let Some(sandbox) = silent {
            self.ask_backend(&mut info, &sandbox).await?;
        }
        Ok(info)
    }

    pub(crate) async fn events(self) -> Result<impl Stream<Item = FleetEvent> + Send + use<>> {
        let exits = self.backend.exits().await?;
        let published = self.store.subscribe();
        let stops = exits.then(move |exited| {
            let sandboxes = self.clone();
            async move { sandboxes.stop_event(exited).await }
        });
        Ok(stream::select(published, stops.boxed()))
    }

    async fn stop_event(&self, Exited { name, was_clean }: Exited) -> FleetEvent {
        let reason = match self.backend.stop_reason(&name) {
            Some(reason) => reason,
            // A rebuild or a removal has moved on already.
            None if was_clean => StopReason::Requested,
            None => {
                let info = self.inspect(&name).await.ok();
                info.and_then(|info| info.stop_reason)
                    .unwrap_or(StopReason::Crashed)
            }
        };
        FleetEvent::now(&name, "stopped", &[reason.to_string()])
    }

    async fn ask_backend(&self, info: &mut Info, sandbox: &Deployed) -> Result<()> {
        let mut state = self.backend.state(&sandbox.instance.id).await?;
        if state == RunState::Gone
            && let Err(elsewhere) = self.backend.check_is_here(sandbox).await
        {
            state = RunState::Stopped { oom_killed: false };
            info.problem = Some(elsewhere.to_string());
        }
        info.note_state(state);
        Ok(())
    }

    /// There is none of a sandbox that does not exist, or that is just being made.
    async fn record_to_show(&self, name: &str) -> Option<Result<Record>> {
        check_name(name).ok()?;
        Some(match self.store.get(name).await.map(|found| found.stored) {
            Ok(Stored::Absent) => return None,
            Ok(Stored::Whole(record)) => Ok(*record),
            Ok(Stored::Damaged(error)) | Err(error) => Err(error),
            Ok(Stored::Unfinished) => {
                let mut locked = LockedRecord::try_take(&self.store, name).await.ok()??;
                let unfinished = Error::invalid("its creation was cut short")
                    .fix("create it again, or remove it");
                locked.read_existing().await.map_err(|_| unfinished)
            }
        })
    }

    async fn describe(&self, name: String) -> Option<Description> {
        let record = self.record_to_show(&name).await?;
        let problem = record.as_ref().err().map(ToString::to_string);
        let record = record.unwrap_or_else(|_| Record::retired(unknown_spec()));
        let sandbox = Deployed::of(&name, &record);
        let instance = record.instance.as_ref();
        let link = self.backend.connect(&name, instance);
        let volume = self.backend.volume(&name);
        let mut info = Info {
            name,
            state: State::Retired,
            container_id: instance.map(|instance| instance.id.clone()),
            workspace: record.spec.workspace.clone().unwrap_or(volume.workspace),
            stop_reason: None,
            limits_enforced: instance.is_some_and(|instance| instance.limited),
            created_at: instance.map(|instance| timestamp(instance.created)),
            idle_deadline: None,
            lifetime_deadline: instance
                .and_then(|instance| instance.expires)
                .map(timestamp),
            hard_deadline: None,
            running: Vec::new(),
            memory_used: None,
            disk_used: volume.used,
            problem,
            spec: record.spec,
        };
        // One whose record is damaged may well be running.
        if sandbox.is_some() || info.problem.is_some() {
            match link.status().await {
                Ok(Some(status)) => {
                    info.note_running(&status);
                    return Some(Description { info, silent: None });
                }
                Ok(None) => {}
                Err(error) => info.problem = Some(error.to_string()),
            }
        }
        info.stop_reason = self.backend.stop_reason(&info.name);
        Some(Description {
            info,
            silent: sandbox,
        })
    }
}
