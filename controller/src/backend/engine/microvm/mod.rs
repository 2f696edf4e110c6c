//! The `microvm` level: the sandbox that a blueprint describes, laid out inside a guest instead.
//!
//! QEMU runs as the workload of an ordinary container, whose own watchdog holds the lifetime
//! whatever becomes of the guest's kernel. The guest's watchdog has the sandbox's `control` folder;
//! the container's has `vm/control`.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
    time::Duration,
};

use napbox_protocol::{
    control::{CONTROL, GATE, PROXY},
    journal, settings as control,
};

use super::{
    EngineBackend,
    api::{Bind, Blueprint, Limits},
    container::{Container, VM_CONTROL, VM_LINK},
    kit::KIT,
    state::{PACKAGES, make_folder, mark_used, write_public},
};
use crate::{
    error::{Doing, Error, Result},
    files::remove_tree,
    ids::digest,
    spec::{Owner, Recipe, Size, Spec},
    streams::blocking,
};

/// In the package cache: an image's files. Kits hard-link its [`IN_USE`] file, which keeps a sweep
/// away.
const ROOTFS_PREFIX: &str = "rootfs-";
const IN_USE: &str = "in-use";
const GUEST_KERNEL: Size = Size::mib(128);
/// QEMU, its translated code and the two virtiofsd.
const VMM: Size = Size::mib(256);
/// How much later than the guest's watchdog the container's acts.
const MARGIN: Duration = Duration::from_secs(5);
pub(super) const KVM: &str = "/dev/kvm";

impl Limits {
    /// Those of the container around a guest that has these.
    pub fn with_vmm(self) -> Self {
        Self {
            memory: self.memory + GUEST_KERNEL.as_bytes() + VMM.as_bytes(),
            pids: 256,
            ..self
        }
    }
}

impl Container {
    /// virtiofsd has the workload's uid, and writes the guest watchdog's files for it.
    pub fn make_vm_folders(&self) -> Result<()> {
        make_folder(&self.folder.join(VM_LINK), 0o700)?;
        make_folder(&self.folder.join(VM_CONTROL), 0o2770)?;
        let _ = fs::create_dir(self.control().join(PROXY));
        let Some(control::Ids { uid, gid }) = self.instance.owner.on_host() else {
            return Ok(());
        };
        let folders = [
            self.folder.join(VM_LINK),
            self.control(),
            self.control().join(journal::FOLDER),
        ];
        folders
            .iter()
            .try_for_each(|it| lchown(it, Some(uid), Some(gid)).doing("hand over", it))
    }

    /// For the container's watchdog, which runs QEMU and nothing else.
    pub fn vmm_settings(&self) -> control::Settings {
        let spec = &self.spec;
        let guest = self.watchdog_settings();
        let Owner { uid, gid, .. } = self.instance.owner;
        let memory = (spec.memory.as_bytes() + GUEST_KERNEL.as_bytes()) >> 20;
        let accelerator = if spec.emulated { "tcg" } else { "kvm" };
        let cpus = spec.cpus.millis().div_ceil(1000);
        let main = format!(
            "sh {KIT}/vm/launch.sh {accelerator} {memory} {cpus} {}",
            spec.network
        );
        let group = fs::metadata(KVM)
            .ok()
            .filter(|_| !spec.emulated)
            .map(|device| device.gid());
        control::Settings {
            idle: Some(guest.idle.unwrap_or_default() + guest.grace + MARGIN),
            grace: guest.grace + MARGIN,
            user: control::User {
                uid,
                gid,
                group,
                capable: false,
            },
            main: main.split(' ').map(String::from).collect(),
            env: Vec::new(),
            scratch: vec!["/tmp".into()],
            disk: None,
            spare: None,
            ..guest
        }
    }
}

/// Where a guest finds the source of its bind of this index.
fn share(index: usize) -> String {
    format!("/shared/{index}")
}

/// A line for each mount that `guest.sh` makes, parents before what is mounted inside them.
fn mount_table(guest: &Blueprint) -> Result<String> {
    let mut mounts = BTreeMap::<&Path, String>::new();
    for (index, bind) in guest.binds.iter().enumerate() {
        mounts.insert(
            &bind.target,
            format!(
                "{} {}",
                share(index),
                if bind.writable { "rw" } else { "ro" }
            ),
        );
    }
    for (target, options) in &guest.tmpfs {
        mounts.insert(target.as_ref(), format!("tmpfs {options}"));
    }
    let mut table = String::new();
    for (target, how) in mounts {
        let Some(target) = target
            .to_str()
            .filter(|text| !text.contains('\n') && text.trim() == *text)
        else {
            return Err(Error::invalid(
                "a microvm cannot mount at a path with a newline, or a space at its end",
            ));
        };
        table += &format!("{how} {target}\n");
    }
    Ok(table)
}

fn write_scripts(container: &Container, guest: &Blueprint) -> Result<()> {
    let Spec {
        memory,
        pids,
        shm,
        network,
        ..
    } = &container.spec;
    let variables = format!(
        "generation={} role={} hostname={} network={network} memory={} pids={pids} shm={}\n",
        container.instance.generation,
        container.role,
        container.hostname(),
        memory.as_bytes(),
        shm.as_bytes(),
    );
    let folder = container.kit().join("vm");
    make_folder(&folder, 0o755)?;
    write_public(&folder.join("launch.sh"), include_str!("launch.sh"), 0o644)?;
    write_public(&folder.join("guest.sh"), include_str!("guest.sh"), 0o644)?;
    write_public(&folder.join("variables"), variables, 0o644)?;
    write_public(&folder.join("mounts"), mount_table(guest)?, 0o644)
}

impl EngineBackend {
    /// Turns the blueprint of a sandbox into that of the container that runs it as a guest.
    pub(super) async fn virtualize(
        &self,
        container: &Container,
        guest: Blueprint,
    ) -> Result<Blueprint> {
        let toolkit = self.pulled(&Recipe::TOOLKIT.reference()).await?;
        let rootfs = self.rootfs(&guest.image).await?;
        fs::hard_link(rootfs.join(IN_USE), container.kit().join(IN_USE)).doing("link", &rootfs)?;
        write_scripts(container, &guest)?;

        let mut binds = vec![
            Bind::read_only(container.kit(), KIT),
            Bind::writable(container.outer_control(), CONTROL),
            Bind::writable(container.folder.join(VM_LINK), "/link"),
            Bind::read_only(rootfs.join("files"), "/guest/root"),
        ];
        for (index, bind) in guest.binds.iter().enumerate() {
            binds.push(Bind {
                target: format!("/guest{}", share(index)).into(),
                ..bind.clone()
            });
        }
        Ok(Blueprint {
            image: toolkit.id,
            binds,
            tmpfs: HashMap::from([
                (GATE.into(), "rw,mode=700,size=64k".into()),
                ("/tmp".into(), "rw,mode=1777,size=1m".into()),
            ]),
            limits: guest.limits.map(Limits::with_vmm),
            devices: if container.spec.emulated {
                Vec::new()
            } else {
                vec![KVM.into()]
            },
            capabilities: super::blueprint::WATCHDOG_CAPABILITIES.into(),
            read_only: true,
            shm: None,
            grace: guest.grace + MARGIN,
            ..guest
        })
    }

    /// The cache entry that holds an image's files.
    pub(super) async fn rootfs(&self, image: &str) -> Result<PathBuf> {
        let key = format!("{ROOTFS_PREFIX}{}", digest([image]));
        let _lock = self.state.lock(PACKAGES, &key).await?;
        let entry = self.state.prepare(PACKAGES, &key)?;
        if !entry.join(IN_USE).exists() {
            let _task = self
                .notices
                .begin("unpacking the image for a microvm".into());
            self.state
                .discard(&entry)
                .await
                .and_then(|()| make_folder(&entry.join("files"), 0o755))?;
            let archive = entry.join("rootfs.tar");
            let files = entry.join("files");
            self.flatten(image, &archive).await?;
            blocking(move || {
                fs::File::open(&archive)
                    .and_then(|file| {
                        tar::Archive::new(std::io::BufReader::new(file)).unpack(&files)
                    })
                    .doing("unpack", &archive)?;
                remove_tree(&archive)
            })
            .await?;
            write_public(&entry.join(IN_USE), "", 0o644)?;
        }
        mark_used(&entry)?;
        Ok(entry)
    }
}

/// Whether a cache entry is an image's files that some container mounts.
pub(crate) fn is_mounted_root(entry: &Path) -> bool {
    entry
        .join(IN_USE)
        .metadata()
        .is_ok_and(|metadata| metadata.nlink() > 1)
}
