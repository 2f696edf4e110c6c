//! Each call of the life cycle, from each state, with each of its steps failing in each way.

use std::{sync::Arc, time::Duration};

use super::{Force, Mode, Sandboxes};
use crate::{
    Options, Result, Settings, Size, Sweep,
    backend::{
        RunState,
        fake::{Fake, Fault, FaultKind},
    },
    budget::Account,
    notice::Notices,
    spec::Record,
    sweep::{Action, SweepLog},
};

const NAME: &str = "job";
const WORK: &str = "the user's work";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Start {
    Absent,
    Running,
    Busy,
    Stopped,
    Expired,
    Removed,
    Retired,
    OldProtocol,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Call {
    Reuse,
    Adjust,
    Rebuild,
    ForceRebuild,
    Replace,
    Stop,
    Remove,
    Sweep,
}

const STARTS: [Start; 8] = {
    use Start::*;
    [
        Absent,
        Running,
        Busy,
        Stopped,
        Expired,
        Removed,
        Retired,
        OldProtocol,
    ]
};
const CALLS: [Call; 8] = {
    use Call::*;
    [
        Reuse,
        Adjust,
        Rebuild,
        ForceRebuild,
        Replace,
        Stop,
        Remove,
        Sweep,
    ]
};

struct Case {
    fake: Fake,
    sandboxes: Sandboxes,
    start: Start,
    call: Call,
}

impl Case {
    async fn new(start: Start, call: Call) -> Self {
        let fake = Fake::default();
        let mut settings = Settings::default();
        settings.max_sandboxes = Some(1);
        let sandboxes = Sandboxes {
            backend: Arc::new(fake.clone()),
            store: Arc::new(fake.clone()),
            images: Arc::new(fake.clone()),
            settings: Arc::new(settings),
            notices: Notices::default(),
            account: Account::default(),
        };
        let case = Self {
            fake,
            sandboxes,
            start,
            call,
        };
        if start != Start::Absent {
            case.make(Call::Reuse).await.unwrap();
            case.put_in_start_state();
        }
        case.set_fault(None);
        case
    }

    fn put_in_start_state(&self) {
        let world = &mut *self.fake.world();
        world.files.insert(NAME.into(), WORK.into());
        let record = &mut world.records.get_mut(NAME).unwrap().record;
        let instance = record.instance.as_mut().unwrap();
        let id = instance.id.clone();
        match self.start {
            Start::Absent | Start::Running => {}
            Start::Busy => world.instances.get_mut(&id).unwrap().is_busy = true,
            Start::Stopped => world.stop(&id),
            Start::Expired => {
                instance.expires = Some(Duration::ZERO);
                world.stop(&id);
            }
            Start::Removed => world.instances.clear(),
            Start::Retired => {
                record.instance = None;
                world.instances.clear();
            }
            Start::OldProtocol => instance.protocol = 1,
        }
    }

    fn set_fault(&self, fault: Option<Fault>) {
        let mut world = self.fake.world();
        world.steps.clear();
        world.fault = fault;
    }

    async fn make(&self, call: Call) -> Result<()> {
        let sandboxes = &self.sandboxes;
        let create = async |options, force| {
            sandboxes
                .reconcile(NAME, &options, Mode::Declare, force)
                .await
                .map(drop)
        };
        let larger = Options::new()
            .memory(Size::gib(1))
            .env("A", "1")
            .install("pip:six".parse().unwrap());
        match call {
            Call::Reuse => create(Options::new(), Force::No).await,
            Call::Adjust => create(larger, Force::No).await,
            Call::Rebuild => create(larger.shm(Size::mib(128)), Force::No).await,
            Call::ForceRebuild => create(larger.shm(Size::mib(128)), Force::Yes).await,
            Call::Replace => sandboxes.replace(NAME, &larger, Force::No).await.map(drop),
            Call::Stop => sandboxes.stop(NAME).await,
            Call::Remove => sandboxes.remove(NAME).await,
            Call::Sweep => {
                let mut log = SweepLog::new(Sweep::default());
                sandboxes.sweep(&mut log).await?;
                match log.done.iter().find(|swept| swept.action == Action::Failed) {
                    Some(failed) => Err(crate::Error::invalid(&failed.reason)),
                    None => Ok(()),
                }
            }
        }
    }

    fn record(&self) -> Option<Record> {
        self.fake
            .world()
            .records
            .get(NAME)
            .map(|kept| kept.record.clone())
    }

    /// What holds at every moment.
    fn check_nothing_is_lost(&self, context: &str) {
        let world = self.fake.world();
        assert!(world.locks.is_empty(), "a lock is still held: {context}");
        if self.start != Start::Absent && !matches!(self.call, Call::Replace | Call::Remove) {
            assert_eq!(
                world.files.get(NAME).map(String::as_str),
                Some(WORK),
                "{context}"
            );
        }
        if self.start == Start::Busy
            && !matches!(self.call, Call::ForceRebuild | Call::Stop | Call::Remove)
        {
            assert!(
                world.instances.values().any(|instance| instance.is_busy),
                "work was cut off: {context}"
            );
        }
        let recorded = world
            .records
            .get(NAME)
            .and_then(|kept| kept.record.instance.as_ref());
        for (id, instance) in &world.instances {
            let is_recorded = recorded.is_some_and(|recorded| recorded.id == *id);
            assert!(
                is_recorded || instance.state != RunState::Running,
                "no record names what runs: {context}"
            );
        }
    }

    /// What holds once a `create` has succeeded.
    fn check_it_is_as_recorded(&self, context: &str) {
        let record = self.record().unwrap();
        let world = self.fake.world();
        let instance = &world.instances[&record.instance.unwrap().id];
        assert!(!record.unsettled, "{context}");
        assert_eq!(instance.settings.as_ref(), Some(&record.spec), "{context}");
        assert_eq!(instance.memory_limit, record.spec.memory, "{context}");
        assert_eq!(
            instance.installs,
            Fake::installs_of(&record.spec),
            "{context}"
        );
    }

    async fn fail_and_mend(&self, fault: Fault, next: Call) {
        self.set_fault(Some(fault));
        let result = self.make(self.call).await;
        let steps = self.fake.world().steps.clone();
        let context = format!(
            "{:?} from {:?}, {fault:?} in {steps:?}, then {next:?}",
            self.call, self.start
        );
        self.check_nothing_is_lost(&context);
        if result.is_ok() && !matches!(self.call, Call::Stop | Call::Remove | Call::Sweep) {
            self.check_it_is_as_recorded(&context);
        }

        self.set_fault(None);
        self.make(next).await.expect(&context);
        self.check_nothing_is_lost(&context);
        if next != Call::Sweep {
            self.check_it_is_as_recorded(&context);
            self.make(Call::Sweep).await.expect(&context);
        }
        let recorded = Vec::from_iter(
            self.record()
                .and_then(|record| record.instance)
                .map(|instance| instance.id),
        );
        let world = self.fake.world();
        assert_eq!(
            world.instances.keys().cloned().collect::<Vec<_>>(),
            recorded,
            "debris is left: {context}"
        );
        assert_eq!(
            world.files.len(),
            world.records.len(),
            "files are left: {context}"
        );
    }
}

#[tokio::test]
async fn whichever_step_fails_nothing_is_lost_and_the_next_call_mends_it() {
    let mut cases = 0;
    for (start, call) in STARTS
        .into_iter()
        .flat_map(|start| CALLS.map(|call| (start, call)))
    {
        let undisturbed = Case::new(start, call).await;
        let is_refused = match start {
            Start::Absent => matches!(call, Call::Stop | Call::Remove),
            Start::Busy => matches!(call, Call::Rebuild | Call::Replace),
            _ => false,
        };
        assert_eq!(
            undisturbed.make(call).await.is_err(),
            is_refused,
            "{call:?} from {start:?}"
        );
        let steps = undisturbed.fake.world().steps.len();
        for step in 0..=steps {
            for kind in [FaultKind::Refused, FaultKind::AnswerLost, FaultKind::Killed] {
                for next in [Call::Reuse, Call::Adjust, Call::Sweep] {
                    Case::new(start, call)
                        .await
                        .fail_and_mend(Fault { step, kind }, next)
                        .await;
                    cases += 1;
                }
            }
        }
    }
    assert!(cases > 5000, "only {cases} cases were tried");
}
