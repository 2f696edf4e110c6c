//! Instances in a map, each with a watchdog that answers for its status.

use std::{collections::BTreeMap, io::Write, os::unix::net::UnixStream, path::PathBuf};

use async_trait::async_trait;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use napbox_protocol::{
    control::wall_clock,
    frame,
    journal::{Entry, Query},
    messages::{Reply, Request, Status, StopReason, VERSION, When},
};

use super::{Fake, FakeInstance, World};
use crate::{
    backend::{Backend, Capability, Deployed, Exited, Listed, Provisions, Reach, RunState, Volume},
    error::{Error, Result},
    files::HostFiles,
    link::{Connector, Link},
    spec::{BackendId, Instance, Options, Owner, Spec},
    sweep::SweepLog,
};

impl World {
    fn status(&self, id: &str) -> Option<Status> {
        let instance = self
            .instances
            .get(id)
            .filter(|instance| instance.state == RunState::Running)?;
        Some(Status {
            busy: instance.is_busy,
            ..Status::default()
        })
    }

    fn instance(&mut self, sandbox: &Deployed) -> &mut FakeInstance {
        self.instances
            .get_mut(&sandbox.instance.id)
            .expect("an instance that is gone is used")
    }
}

#[async_trait]
impl Backend for Fake {
    async fn capabilities(&self) -> Result<Vec<Capability>> {
        self.step("capabilities", |_| Vec::new())
    }

    async fn resolve(&self, options: &Options, base: Spec) -> Result<Spec> {
        self.step("resolve options", |_| options.over(base))?
    }

    async fn admit(&self, _: &Spec) -> Result<()> {
        self.step("admit", |_| ())
    }

    fn check_room(&self) -> Result<()> {
        self.step("check room", |_| ())
    }

    async fn prepare(&self, name: &str, spec: Spec, provisions: Provisions) -> Result<Deployed> {
        self.step("prepare", |world| {
            let id = world.next_number().to_string();
            let made = FakeInstance {
                name: name.into(),
                state: RunState::Stopped { oom_killed: false },
                is_busy: false,
                settings: None,
                memory_limit: spec.memory,
                installs: provisions.installs,
            };
            world.instances.insert(id.clone(), made);
            world.files.entry(name.into()).or_default();
            let instance = Instance {
                generation: id.clone(),
                id,
                protocol: VERSION,
                image: provisions.image,
                owner: Owner::ROOT,
                limited: true,
                created: wall_clock(),
                expires: spec
                    .lifetime
                    .duration()
                    .map(|lifetime| wall_clock() + lifetime),
                backend: Some(BackendId {
                    id: "fake".into(),
                    address: "memory".into(),
                }),
            };
            Deployed {
                name: name.into(),
                spec,
                instance,
            }
        })
    }

    async fn start(&self, sandbox: &mut Deployed) -> Result<()> {
        self.step("start", |world| {
            for (id, other) in &world.instances {
                let is_rival = other.name == sandbox.name && *id != sandbox.instance.id;
                assert!(
                    !is_rival || other.state != RunState::Running,
                    "two instances run on the same files"
                );
            }
            let instance = world.instance(sandbox);
            instance.state = RunState::Running;
            instance.settings = Some(sandbox.spec.clone());
        })
    }

    async fn configure(&self, sandbox: &mut Deployed) -> Result<bool> {
        self.step("configure", |world| {
            let instance = world.instance(sandbox);
            let is_running = instance.state == RunState::Running;
            instance.settings = is_running.then(|| sandbox.spec.clone());
            is_running
        })
    }

    async fn resize(&self, sandbox: &Deployed) -> Result<bool> {
        self.step("resize", |world| {
            world.instance(sandbox).memory_limit = sandbox.spec.memory
        })?;
        Ok(true)
    }

    async fn stock(&self, sandbox: &Deployed, installs: Vec<PathBuf>) -> Result<()> {
        self.step("stock", |world| world.instance(sandbox).installs = installs)
    }

    fn refresh(&self, _: &Deployed) -> Result<bool> {
        self.step("refresh", |_| false)
    }

    async fn revive_proxy(&self, _: &Deployed) -> Result<()> {
        self.step("revive proxy", |_| ())
    }

    async fn has_lost_proxy(&self, _: &Deployed) -> Result<bool> {
        self.step("ask about the proxy", |_| false)
    }

    async fn state(&self, id: &str) -> Result<RunState> {
        self.step("state", |world| world.state(id))
    }

    async fn settled_state(&self, sandbox: &Deployed) -> Result<RunState> {
        self.state(&sandbox.instance.id).await
    }

    async fn check_is_here(&self, _: &Deployed) -> Result<()> {
        self.step("check that it is here", |_| ())
    }

    fn connect(&self, _: &str, instance: Option<&Instance>) -> Link {
        let id = instance
            .map(|instance| instance.id.clone())
            .unwrap_or_default();
        Link::new(
            FakeWatchdog {
                fake: self.clone(),
                id,
            },
            instance.map_or(VERSION, |instance| instance.protocol),
        )
    }

    fn is_listening(&self, sandbox: &Deployed) -> bool {
        self.world().state(&sandbox.instance.id) == RunState::Running
    }

    async fn halt(&self, sandbox: &Deployed, when: When) -> Result<Option<Status>> {
        self.step("halt", |world| {
            let refusal = world
                .status(&sandbox.instance.id)
                .filter(|status| status.busy && when != When::Now);
            if refusal.is_none() {
                world.stop(&sandbox.instance.id);
            }
            refusal
        })
    }

    async fn stop(&self, id: &str) -> Result<()> {
        self.step("stop", |world| world.stop(id))
    }

    async fn destroy(&self, sandbox: &Deployed) -> Result<()> {
        self.remove(&sandbox.instance.id).await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.step("remove", |world| drop(world.instances.remove(id)))
    }

    async fn list(&self, name: Option<&str>) -> Result<Vec<Listed>> {
        self.step("list", |world| {
            let wanted = world
                .instances
                .iter()
                .filter(|(_, it)| name.is_none_or(|name| it.name == name));
            let listed = wanted.map(|(id, instance)| Listed {
                id: id.clone(),
                name: instance.name.clone(),
                is_running: instance.state == RunState::Running,
                is_proxy: false,
            });
            listed.collect()
        })
    }

    async fn exits(&self) -> Result<BoxStream<'static, Exited>> {
        self.step("exits", |_| stream::empty().boxed())
    }

    fn stop_reason(&self, _: &str) -> Option<StopReason> {
        None
    }

    fn volume(&self, name: &str) -> Volume {
        Volume {
            workspace: name.into(),
            used: None,
        }
    }

    fn host_files(&self, _: &str, _: &Spec, _: Option<&Instance>, _: Reach) -> Result<HostFiles> {
        Err(Error::invalid("this host does not see its files"))
    }

    fn environment(&self, sandbox: &Deployed) -> BTreeMap<String, String> {
        sandbox.spec.env.clone()
    }

    async fn sweep(&self, _: &str, _: Option<&Deployed>, _: &mut SweepLog) -> Result<()> {
        self.step("sweep", |_| ())
    }
}

struct FakeWatchdog {
    fake: Fake,
    id: String,
}

#[async_trait]
impl Connector for FakeWatchdog {
    async fn dial(&self) -> Result<Option<UnixStream>> {
        let Some(status) = self.fake.step("dial", |world| world.status(&self.id))? else {
            return Ok(None);
        };
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            let mut payload = Vec::new();
            frame::read(&theirs, &mut payload).unwrap();
            let reply = match frame::decode::<(u16, Request)>(&payload).unwrap() {
                (_, Request::Status | Request::Touch) => Reply::Status(status),
                _ => Reply::Failed("the fake runs nothing".into()),
            };
            theirs.write_all(&frame::message(&reply)).unwrap();
        });
        Ok(Some(ours))
    }

    fn dial_now(&self) -> Option<UnixStream> {
        None
    }

    async fn obstacle(&self) -> Option<Error> {
        None
    }

    async fn history(&self, _: Query) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }
}
