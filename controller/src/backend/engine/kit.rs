//! The kit: the folder mounted read-only at `/.napbox`, with all that a container needs from us.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use napbox_files::{At, Copier, Placer};

use super::{
    EngineBackend,
    container::{Container, Role},
    state::{BINARIES, make_folder, names_in, write_public},
};
use crate::{
    backend::Provisions,
    error::{Doing, Result},
    files::{open_folder, remove_tree},
    ids::random_id,
    spec::{HOME, Isolation, Language, Network, Owner, Source},
    sweep::SweepLog,
};

pub(super) const KIT: &str = "/.napbox";
/// Small scripts that interpreters load before the user's code.
pub(crate) const HOOKS: &str = "/.napbox/hooks";
/// Where an image keeps the packages that were baked into it.
pub(super) const BAKED: &str = "/opt/napbox";
pub(crate) const WATCHDOG_HASH: &str = env!("NAPBOX_WATCHDOG_HASH");
pub(super) const CA_BUNDLE: &str = "etc/ca-certificates.crt";

/// The static watchdog that every sandbox runs, for use as the entrypoint of other containers.
pub static WATCHDOG: &[u8] = include_bytes!(concat!(env!("NAPBOX_GUEST"), "/napbox-watchdog"));
static BRIDGE: &[u8] = include_bytes!(concat!(env!("NAPBOX_GUEST"), "/napbox-bridge"));
/// A kit has this file if its watchdog and hooks are this napbox's.
const CURRENT: &str = concat!(
    "made-by-",
    env!("CARGO_PKG_VERSION"),
    "-",
    env!("NAPBOX_WATCHDOG_HASH")
);

/// A temporary folder that may be kept in the kit, and not in the root filesystem: an engine's
/// commit fills holes.
#[derive(Clone, Copy)]
pub(crate) struct Temporary {
    /// Its name in a kit and in a checkpoint.
    pub part: &'static str,
    pub path: &'static str,
}

pub(crate) const VAR_TMP: Temporary = Temporary {
    part: "var-tmp",
    path: "/var/tmp",
};
pub(crate) const TEMPORARY: [Temporary; 2] = [
    Temporary {
        part: "tmp",
        path: "/tmp",
    },
    VAR_TMP,
];
const HOOK_FILES: [(&str, &str); 7] = [
    (
        "site/sitecustomize.py",
        include_str!("hooks/sitecustomize.py"),
    ),
    ("prefer-global.cjs", include_str!("hooks/prefer-global.cjs")),
    ("profile.sh", include_str!("hooks/profile.sh")),
    ("usercustomize.py", include_str!("hooks/usercustomize.py")),
    ("report-env.cjs", include_str!("hooks/report-env.cjs")),
    ("report-env.sh", include_str!("hooks/report-env.sh")),
    ("require.cjs", include_str!("hooks/require.cjs")),
];

impl EngineBackend {
    pub(super) fn pack_kit(&self, container: &Container, provisions: &Provisions) -> Result<()> {
        let kit = container.kit();
        // The engine needs a mount point for `control` below the gate's tmpfs too, to look into the
        // container.
        for folder in [
            "",
            "gate",
            "gate/control",
            "etc",
            "packages",
            "packages/python",
            "packages/node_modules",
        ] {
            make_folder(&kit.join(folder), 0o755)?;
        }
        self.refresh_kit(container)?;
        for Temporary { part, path } in TEMPORARY {
            let came_with_checkpoint =
                fs::rename(container.folder.join(part), kit.join(part)).is_ok();
            if came_with_checkpoint || keeps_on_host(container, provisions, path) {
                make_folder(&kit.join(part), 0o1777)?;
            }
        }
        if container.is_microvm() {
            self.place_program(&kit, "bridge", BRIDGE)?;
        }
        write_etc(container)?;
        let has_npm = container
            .spec
            .source
            .runtime()
            .is_none_or(|runtime| runtime.languages().contains(&Language::Node));
        if has_npm && container.spec.mounts_node_modules() {
            make_folder(&kit.join("bin"), 0o755)?;
            write_public(&kit.join("bin/npm"), include_str!("hooks/npm.sh"), 0o755)?;
        }
        if container.spec.network != Network::None
            && let Some(bundle) = container.ca_bundle()
        {
            write_public(&kit.join(CA_BUNDLE), bundle, 0o644)?;
        }
        stock(container, &provisions.installs)
    }

    /// Gives a kit this napbox's watchdog, for its next start, and hooks. Returns whether it had
    /// others.
    pub(super) fn refresh_kit(&self, container: &Container) -> Result<bool> {
        let kit = container.kit();
        if kit.join(CURRENT).exists() || !kit.exists() {
            return Ok(false);
        }
        self.place_program(&kit, "watchdog", WATCHDOG)?;
        let hooks = kit.join("hooks");
        make_folder(&hooks, 0o755)?;
        make_folder(&hooks.join("site"), 0o755)?;
        let image_path = container
            .instance
            .image
            .env
            .get("PATH")
            .map_or("", String::as_str);
        for (name, text) in HOOK_FILES
            .into_iter()
            .chain([("site/image-path", image_path)])
        {
            write_public(&hooks.join(name), text, 0o644)?;
        }
        for stamp in names_in(&kit)
            .iter()
            .filter(|name| name.starts_with("made-by-"))
        {
            let _ = fs::remove_file(kit.join(stamp));
        }
        write_public(&kit.join(CURRENT), "", 0o644)?;
        Ok(true)
    }

    /// Clears the stored programs of other versions that no container links to.
    pub async fn sweep_programs(&self, log: &mut SweepLog) -> Result<()> {
        for name in self.state.names(BINARIES) {
            let path = self.state.path(BINARIES, &name);
            let is_unused = path.metadata().is_ok_and(|metadata| metadata.nlink() == 1);
            if is_unused && !name.starts_with(WATCHDOG_HASH) {
                self.state
                    .clear(&path, &name, "another version's watchdog", log)
                    .await?;
            }
        }
        Ok(())
    }

    /// Each container links to one stored copy, so it keeps its programs through any upgrade.
    pub(super) fn place_program(&self, folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
        let stored = self
            .state
            .prepare(BINARIES, &format!("{WATCHDOG_HASH}-{name}"))?;
        let draft = folder.join(format!("{name}.new"));
        let _ = fs::remove_file(&draft);
        let is_whole = stored
            .metadata()
            .is_ok_and(|metadata| metadata.len() == bytes.len() as u64);
        if !is_whole || fs::hard_link(&stored, &draft).is_err() {
            write_public(&draft, bytes, 0o755)?;
            let _ = fs::remove_file(&stored);
            let _ = fs::hard_link(&draft, &stored);
        }
        fs::rename(&draft, folder.join(name)).doing("write to", folder)
    }
}

fn write_etc(container: &Container) -> Result<()> {
    let Owner { uid, gid, .. } = container.instance.owner;
    let users = match uid {
        0 => format!("root:x:0:0::{HOME}:/bin/sh\n"),
        _ => format!("root:x:0:0::/root:/bin/sh\nsandbox:x:{uid}:{gid}::{HOME}:/bin/sh\n"),
    };
    let own_group = if gid == 0 {
        String::new()
    } else {
        format!("sandbox:x:{gid}:\n")
    };
    let hostname = container.hostname();
    let write = |name: &str, text: String| {
        write_public(&container.kit().join("etc").join(name), text, 0o644)
    };
    write(
        "passwd",
        format!("{users}nobody:x:65534:65534::/:/bin/false\n"),
    )?;
    write(
        "group",
        format!("root:x:0:\ntty:x:5:\n{own_group}nogroup:x:65534:\n"),
    )?;
    write(
        "hosts",
        format!("127.0.0.1 localhost {hostname}\n::1 localhost ip6-localhost\n"),
    )
}

/// Whether a temporary folder is to be the kit's.
fn keeps_on_host(container: &Container, provisions: &Provisions, path: &str) -> bool {
    if container.role != Role::Named || container.spec.read_only {
        return false;
    }
    // gVisor and a guest would otherwise keep theirs in memory.
    if container.spec.isolation != Isolation::Container {
        return path == "/tmp";
    }
    // Only a runtime's are known to be empty, and a Mac's file share holds no sockets.
    let is_runtime = matches!(container.spec.source, Source::Runtime(_));
    is_runtime
        && container.spec.oci_runtime.is_none()
        && !provisions.is_captured
        && cfg!(target_os = "linux")
}

/// Copies the temporary folders of a container's kit to where its sandbox's next kit takes them from.
pub(crate) fn pass_on_temporary(container: &Container) -> Result<()> {
    let kit = open_folder(&container.kit())?;
    let folder = open_folder(&container.folder)?;
    let placer = Placer {
        owner: container.instance.owner.on_host(),
        ..Placer::default()
    };
    let copier = Copier {
        placer,
        shares_files: false,
    };
    for name in TEMPORARY.map(|temporary| Path::new(temporary.part)) {
        if kit.exists(name) {
            // An earlier attempt may have left one.
            remove_tree(&container.folder.join(name))?;
            copier
                .copy(
                    At { folder: &kit, name },
                    At {
                        folder: &folder,
                        name,
                    },
                )
                .doing("copy", &container.kit().join(name))?;
        }
    }
    Ok(())
}

/// Fills the kit's package folders from cached installs, also while the container runs. Files are
/// hard links, so this is quick and outlives the cache.
pub(super) fn stock(container: &Container, installs: &[PathBuf]) -> Result<()> {
    let live = container.kit().join("packages");
    let staging = container.kit().join(random_id());
    if installs.is_empty()
        && container.instance.image.modules.is_empty()
        && !container.kit().join("stocked").exists()
    {
        return Ok(());
    }
    for part in ["python", "node_modules", "old"] {
        make_folder(&staging.join(part), 0o755)?;
    }
    let into = open_folder(&staging)?;
    for install in installs {
        let from = open_folder(install)?;
        for part in ["python", "node_modules"]
            .map(Path::new)
            .into_iter()
            .filter(|part| from.exists(part))
        {
            Copier {
                shares_files: true,
                ..Copier::default()
            }
            .copy(
                At {
                    folder: &from,
                    name: part,
                },
                At {
                    folder: &into,
                    name: part,
                },
            )
            .doing("link", install)?;
        }
    }
    // `import` looks only in folders named node_modules above the script, so the image's own show
    // there too.
    for module in &container.instance.image.modules {
        let link = staging.join("node_modules").join(module);
        let scope = link.parent().filter(|scope| !scope.is_symlink());
        if scope.is_some_and(|scope| make_folder(scope, 0o755).is_ok()) {
            let _ = symlink(Path::new(BAKED).join("node_modules").join(module), link);
        }
    }
    // A mounted folder cannot be replaced, but what it holds can.
    for part in ["python", "node_modules"] {
        let live = live.join(part);
        let fresh = staging.join(part);
        for name in names_in(&live) {
            fs::rename(live.join(&name), staging.join("old").join(random_id()))
                .doing("replace", &live)?;
            let _ = fs::rename(fresh.join(&name), live.join(&name));
        }
        names_in(&fresh)
            .iter()
            .try_for_each(|name| fs::rename(fresh.join(name), live.join(name)))
            .doing("fill", &live)?;
    }
    write_public(&container.kit().join("stocked"), "", 0o644)?;
    remove_tree(&staging)
}
