//! What `ls` and `inspect` show. Looking changes nothing, and restarts no idle clock.

use std::{
    collections::HashMap,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{StreamExt, stream};
use napbox_protocol::{
    control::{ControlFile, DiskUse, Phase, wall_clock},
    messages::{Request, Status, StopReason},
};
use serde::{Deserialize, Serialize};

use super::{
    Fleet,
    cell::Cell,
    home::SANDBOXES,
    record::{Record, Stored},
    stored::unknown_spec,
};
use crate::{
    engine::RunState,
    error::{Error, Result},
    spec::{Pair, Spec, keywords},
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
        labels.iter().all(|Pair(key, value)| self.spec.labels.get(key) == Some(value))
    }
}

pub(super) fn what_runs(status: &Status) -> Vec<String> {
    status.commands.iter().map(|it| it.info.label.clone()).chain(status.strangers.iter().cloned()).collect()
}

pub(super) fn timestamp(since_epoch: Duration) -> String {
    // humantime cannot print past the year 9999, and a broken watchdog could name any time.
    let latest = Duration::from_secs(200_000_000_000);
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch.min(latest)).to_string()
}

impl Fleet {
    /// Every named sandbox, retired ones too, by name.
    pub async fn list(&self) -> Result<Vec<Info>> {
        let described =
            stream::iter(self.home().names(SANDBOXES)).map(|name| self.describe(name)).buffered(AT_ONCE);
        let described: Vec<_> = described.collect().await;
        // A watchdog that answers says all; the engine is needed for the rest, and to tell "none" from "no engine".
        let all_answered =
            !described.is_empty() && described.iter().flatten().all(|(_, unsure)| unsure.is_none());
        let containers =
            if all_answered { Vec::new() } else { self.engine().list(vec![self.scope_filter()]).await? };
        let running: HashMap<_, _> =
            containers.into_iter().map(|listed| (listed.id, listed.running)).collect();
        let mut all = Vec::new();
        for (mut info, unsure) in described.into_iter().flatten() {
            if let Some(cell) = unsure {
                // A clean stop needs no more than the list; all else is rare enough to ask about.
                let state = match (running.get(&cell.container.id), info.stop_reason) {
                    (Some(false), Some(_)) => RunState::Stopped { oom_killed: false },
                    _ => self.engine().state(&cell.container.id).await?,
                };
                self.conclude(&mut info, &cell, state).await;
            }
            all.push(info);
        }
        Ok(all)
    }

    /// One sandbox.
    pub async fn inspect(&self, name: &str) -> Result<Info> {
        self.read_record(name).await?;
        let (mut info, unsure) =
            self.describe(name.into()).await.ok_or_else(|| super::record::unknown(name))?;
        if let Some(cell) = unsure {
            let state = self.engine().state(&cell.container.id).await?;
            self.conclude(&mut info, &cell, state).await;
        }
        Ok(info)
    }

    /// As [`conclude`], unless the container is only missing because it is on another engine.
    async fn conclude(&self, info: &mut Info, cell: &Cell, state: RunState) {
        let elsewhere = if state == RunState::Gone { self.check_engine(cell).await.err() } else { None };
        conclude(info, if elsewhere.is_some() { RunState::Stopped { oom_killed: false } } else { state });
        info.problem = elsewhere.map(|error| error.to_string()).or(info.problem.take());
    }

    /// All that files and the watchdog tell. If that does not answer, the cell comes too, to ask the engine about.
    async fn describe(&self, name: String) -> Option<(Info, Option<Cell>)> {
        let folder = self.home().sandbox(&name).ok()?;
        let record = match self.load_record(&name).await {
            Ok(Stored::Absent) => return None,
            Ok(Stored::Whole(record)) => Ok(*record),
            Ok(Stored::Unfinished) => {
                let _nobody_is_making_it = self.home().try_lock(SANDBOXES, &name).ok()??;
                let unfinished =
                    Error::invalid("its creation was cut short").fix("create it again, or remove it");
                self.existing_record(&name).await.map_err(|_| unfinished)
            }
            Ok(Stored::Damaged(error)) | Err(error) => Err(error),
        };
        let problem = record.as_ref().err().map(ToString::to_string);
        let record = record.unwrap_or_else(|_| Record::new(unknown_spec(), None));
        let (cell, control) = (self.cell(&name, &record), folder.join("control"));
        let container = record.container.as_ref();
        let mut info = Info {
            name,
            state: State::Retired,
            container_id: container.map(|container| container.id.clone()),
            workspace: record.spec.workspace.clone().unwrap_or_else(|| folder.join("workspace")),
            stop_reason: None,
            limits_enforced: container.is_some_and(|container| container.limited),
            created_at: container.map(|container| timestamp(container.created)),
            idle_deadline: None,
            lifetime_deadline: container.and_then(|container| container.expires).map(timestamp),
            hard_deadline: None,
            running: Vec::new(),
            memory_used: None,
            disk_used: DiskUse::load(&control).ok().map(|disk| disk.used),
            problem,
            spec: record.spec,
        };
        let answer = match &cell {
            Some(cell) => self.link(cell).status_after(&Request::Status).await,
            None if info.problem.is_some() && self.connector_to(control.clone(), "", 2).listens() => {
                self.connector_to(control.clone(), "", 2).into_link().status_after(&Request::Status).await
            }
            None => Ok(None),
        };
        let status = answer.unwrap_or_else(|error| {
            info.problem = Some(error.to_string());
            None
        });
        let Some(status) = status else {
            if let Ok(Phase::Stopped(reason)) = Phase::load(&control) {
                info.stop_reason = Some(reason);
            }
            return Some((info, cell));
        };
        let at = |left: Option<Duration>| left.map(|left| timestamp(wall_clock().saturating_add(left)));
        (info.state, info.running, info.memory_used) =
            (State::Running, what_runs(&status), status.memory_used);
        (info.idle_deadline, info.hard_deadline) = (at(status.idle_left), at(status.hard_left));
        Some((info, None))
    }
}

/// Completes the picture of a sandbox whose watchdog did not answer.
fn conclude(info: &mut Info, state: RunState) {
    let reason = info.stop_reason.unwrap_or(match state {
        RunState::Stopped { oom_killed: true } => StopReason::Oom,
        _ => StopReason::Crashed,
    });
    match state {
        // It is starting, or paused.
        RunState::Running | RunState::Paused if info.stop_reason.is_none() => info.state = State::Running,
        RunState::Gone => {
            (info.container_id, info.created_at, info.lifetime_deadline) = (None, None, None);
            (info.stop_reason, info.limits_enforced) = (Some(reason), false);
        }
        _ => (info.state, info.stop_reason) = (State::Stopped, Some(reason)),
    }
}
