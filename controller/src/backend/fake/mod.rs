//! A back end in memory, on which any one step can be made to fail.

mod images;
mod instances;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
};

use super::{Revision, RunState};
use crate::{
    error::{Error, ErrorKind, Result},
    spec::{Record, Size, Spec},
};

#[derive(Clone, Default)]
pub(crate) struct Fake(Arc<Mutex<World>>);

#[derive(Default)]
pub(crate) struct World {
    /// By id.
    pub instances: BTreeMap<String, FakeInstance>,
    pub records: BTreeMap<String, FakeRecord>,
    /// What each sandbox's workspace holds.
    pub files: BTreeMap<String, String>,
    pub locks: BTreeSet<String>,
    /// The steps that have been tried since the fault was set.
    pub steps: Vec<&'static str>,
    pub fault: Option<Fault>,
    last_number: u64,
}

#[derive(Debug)]
pub(crate) struct FakeInstance {
    pub name: String,
    pub state: RunState,
    pub is_busy: bool,
    /// What its watchdog was last told, since it started.
    pub settings: Option<Spec>,
    pub memory_limit: Size,
    pub installs: Vec<PathBuf>,
}

pub(crate) struct FakeRecord {
    pub record: Record,
    revision: Revision,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Fault {
    pub step: usize,
    pub kind: FaultKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// The step fails, with no effect.
    Refused,
    /// It has its effect, and is reported to have failed.
    AnswerLost,
    /// The controller dies, so that neither this step nor any later one has an effect.
    Killed,
}

impl Fake {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    fn step<T>(&self, name: &'static str, effect: impl FnOnce(&mut World) -> T) -> Result<T> {
        let mut world = self.world();
        let step = world.steps.len();
        world.steps.push(name);
        let failure = Error::new(ErrorKind::EngineUnavailable, format!("{name} failed"));
        match world.fault {
            Some(fault) if fault.kind == FaultKind::Killed && step >= fault.step => Err(failure),
            Some(fault) if step == fault.step => {
                if fault.kind == FaultKind::AnswerLost {
                    effect(&mut world);
                }
                Err(failure)
            }
            _ => Ok(effect(&mut world)),
        }
    }
}

impl World {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn state(&self, id: &str) -> RunState {
        self.instances
            .get(id)
            .map_or(RunState::Gone, |instance| instance.state)
    }

    pub fn stop(&mut self, id: &str) {
        if let Some(instance) = self.instances.get_mut(id) {
            instance.state = RunState::Stopped { oom_killed: false };
            instance.is_busy = false;
            instance.settings = None;
        }
    }
}
