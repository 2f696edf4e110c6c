//! The `microvm` level: the sandbox that a blueprint describes, laid out inside a guest instead.
//!
//! QEMU runs as the workload of an ordinary container, whose own watchdog holds the lifetime whatever becomes
//! of the guest's kernel. The guest's watchdog has the sandbox's `control` folder; the container's has `vm/control`.

use std::{
    collections::HashMap,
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

/// In the package cache: an image's files. Kits hard-link its [`IN_USE`] file, which keeps a sweep away.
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
        Self { memory: self.memory + GUEST_KERNEL.as_bytes() + VMM.as_bytes(), pids: 256, ..self }
    }
}

impl Container {
    /// virtiofsd has the workload's uid, and writes the guest watchdog's files for it.
    pub fn make_vm_folders(&self) -> Result<()> {
        make_folder(&self.folder.join(VM_LINK), 0o700)?;
        make_folder(&self.folder.join(VM_CONTROL), 0o2770)?;
        let _ = fs::create_dir(self.control().join(PROXY));
        let Some(control::Ids { uid, gid }) = self.instance.owner.on_host() else { return Ok(()) };
        let folders = [self.folder.join(VM_LINK), self.control(), self.control().join(journal::FOLDER)];
        folders.iter().try_for_each(|it| lchown(it, Some(uid), Some(gid)).doing("hand over", it))
    }

    /// For the container's watchdog, which runs QEMU and nothing else.
    pub fn vmm_settings(&self) -> control::Settings {
        let (spec, guest, Owner { uid, gid, .. }) =
            (&self.spec, self.watchdog_settings(), self.instance.owner);
        let memory = (spec.memory.as_bytes() + GUEST_KERNEL.as_bytes()) >> 20;
        let (accelerator, cpus) =
            (if spec.emulated { "tcg" } else { "kvm" }, spec.cpus.millis().div_ceil(1000));
        let main = format!("sh {KIT}/vm/launch.sh {accelerator} {memory} {cpus} {}", spec.network);
        let group = fs::metadata(KVM).ok().filter(|_| !spec.emulated).map(|device| device.gid());
        control::Settings {
            idle: Some(guest.idle.unwrap_or_default() + guest.grace + MARGIN),
            grace: guest.grace + MARGIN,
            user: control::User { uid, gid, group, capable: false },
            main: main.split(' ').map(String::from).collect(),
            env: Vec::new(),
            scratch: vec!["/tmp".into()],
            disk: None,
            spare: None,
            ..guest
        }
    }
}

impl EngineBackend {
    /// Turns the blueprint of a sandbox into that of the container that runs it as a guest.
    pub(super) async fn virtualize(&self, container: &Container, guest: Blueprint) -> Result<Blueprint> {
        let toolkit = self.pulled(&Recipe::TOOLKIT.reference()).await?;
        let rootfs = self.rootfs(&guest.image).await?;
        let kit = container.kit();
        fs::hard_link(rootfs.join(IN_USE), kit.join(IN_USE)).doing("link", &rootfs)?;
        let share = |index| PathBuf::from(format!("/shared/{index}"));
        let binds = guest.binds.iter().enumerate().map(|(index, bind)| {
            (
                bind.target.clone(),
                format!("{} {}", share(index).display(), if bind.writable { "rw" } else { "ro" }),
            )
        });
        let mut mounts: Vec<_> = binds
            .chain(guest.tmpfs.iter().map(|(path, options)| (path.into(), format!("tmpfs {options}"))))
            .collect();
        // Parents before what is mounted inside them.
        mounts.sort();
        if mounts
            .iter()
            .any(|(target, _)| target.to_str().is_none_or(|text| text.contains('\n') || text.trim() != text))
        {
            return Err(Error::invalid(
                "a microvm cannot mount at a path with a newline, or a space at its end",
            ));
        }
        let Spec { memory, pids, shm, network, .. } = &container.spec;
        let variables = format!(
            "generation={} role={} hostname={} network={network} memory={} pids={pids} shm={}\n",
            container.instance.generation,
            container.role,
            container.hostname(),
            memory.as_bytes(),
            shm.as_bytes(),
        );
        let mounts: String =
            mounts.iter().map(|(target, how)| format!("{how} {}\n", target.display())).collect();
        make_folder(&kit.join("vm"), 0o755)?;
        let files = [
            ("launch.sh", include_str!("launch.sh")),
            ("guest.sh", include_str!("guest.sh")),
            ("variables", &variables),
            ("mounts", &mounts),
        ];
        files.iter().try_for_each(|(name, text)| write_public(&kit.join("vm").join(name), text, 0o644))?;

        let shared = guest
            .binds
            .iter()
            .enumerate()
            .map(|(index, bind)| Bind { target: format!("/guest/shared/{index}").into(), ..bind.clone() });
        let binds = [
            Bind::read_only(kit, KIT),
            Bind::writable(container.outer_control(), CONTROL),
            Bind::writable(container.folder.join(VM_LINK), "/link"),
            Bind::read_only(rootfs.join("files"), "/guest/root"),
        ];
        let tmpfs = [(GATE, "rw,mode=700,size=64k"), ("/tmp", "rw,mode=1777,size=1m")]
            .map(|(path, options)| (path.into(), options.into()));
        Ok(Blueprint {
            image: toolkit.id,
            binds: binds.into_iter().chain(shared).collect(),
            tmpfs: HashMap::from(tmpfs),
            limits: guest.limits.map(Limits::with_vmm),
            devices: (!container.spec.emulated).then(|| KVM.into()).into_iter().collect(),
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
        let (_lock, entry) = (self.state.lock(PACKAGES, &key).await?, self.state.prepare(PACKAGES, &key)?);
        if !entry.join(IN_USE).exists() {
            let _task = self.notices.begin("unpacking the image for a microvm".into());
            self.state.discard(&entry).await.and_then(|()| make_folder(&entry.join("files"), 0o755))?;
            let (archive, files) = (entry.join("rootfs.tar"), entry.join("files"));
            self.flatten(image, &archive).await?;
            blocking(move || {
                fs::File::open(&archive)
                    .and_then(|file| tar::Archive::new(std::io::BufReader::new(file)).unpack(&files))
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
    entry.join(IN_USE).metadata().is_ok_and(|metadata| metadata.nlink() > 1)
}
