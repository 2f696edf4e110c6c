//! The kit: the folder mounted read-only at `/.napbox`, with all that a container needs from us.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{
    Fleet,
    cell::{Cell, Role},
    home::{make_folder, names_in, write_public},
    host_network, random_id,
};
use crate::{
    error::{Doing, Result},
    sandbox::{Copier, open_folder, remove_tree},
    spec::{HOME, Isolation, Language, Network},
};

pub(super) const KIT: &str = "/.napbox";
/// Small scripts that interpreters load before the user's code.
pub(crate) const HOOKS: &str = "/.napbox/hooks";
/// Where an image keeps the packages that were baked into it.
pub(super) const BAKED: &str = "/opt/napbox";
pub(super) const BINARIES: &str = "bin";
pub(super) const WATCHDOG_HASH: &str = env!("NAPBOX_WATCHDOG_HASH");
pub(super) const CA_BUNDLE: &str = "etc/ca-certificates.crt";

static PROXY_PROGRAM: &[u8] = include_bytes!(concat!(env!("NAPBOX_GUEST"), "/napbox-proxy"));
const HOOK_FILES: [(&str, &str); 4] = [
    ("usercustomize.py", include_str!("hooks/usercustomize.py")),
    ("report-env.cjs", include_str!("hooks/report-env.cjs")),
    ("report-env.sh", include_str!("hooks/report-env.sh")),
    ("require.cjs", include_str!("hooks/require.cjs")),
];

impl Fleet {
    pub(super) fn pack_kit(&self, cell: &Cell, packages: &[PathBuf]) -> Result<()> {
        let kit = cell.kit();
        for folder in ["", "gate", "etc", "hooks", "packages", "packages/python", "packages/node_modules"] {
            make_folder(&kit.join(folder), 0o755)?;
        }
        self.place_program(&kit, "watchdog", crate::WATCHDOG)?;
        // A checkpoint may have brought a /tmp. gVisor and a guest would otherwise keep theirs in memory.
        let needs_tmp =
            cell.role == Role::Named && !cell.spec.read_only && cell.spec.isolation != Isolation::Container;
        if fs::rename(cell.folder.join("tmp"), kit.join("tmp")).is_ok() || needs_tmp {
            make_folder(&kit.join("tmp"), 0o1777)?;
        }
        if cell.spec.network == Network::Filtered || cell.is_microvm() {
            self.place_program(&kit, "proxy", PROXY_PROGRAM)?;
        }
        let (uid, gid) = (cell.container.owner.uid, cell.container.owner.gid);
        let user = if uid == 0 { String::new() } else { format!("sandbox:x:{uid}:{gid}::{HOME}:/bin/sh\n") };
        let group = if gid == 0 { String::new() } else { format!("sandbox:x:{gid}:\n") };
        let root_home = if uid == 0 { HOME } else { "/root" };
        let etc = [
            (
                "passwd",
                format!("root:x:0:0::{root_home}:/bin/sh\n{user}nobody:x:65534:65534::/:/bin/false\n"),
            ),
            ("group", format!("root:x:0:\ntty:x:5:\n{group}nogroup:x:65534:\n")),
            ("hosts", format!("127.0.0.1 localhost {}\n::1 localhost ip6-localhost\n", cell.hostname())),
        ];
        etc.iter().try_for_each(|(name, text)| write_public(&kit.join("etc").join(name), text, 0o644))?;
        HOOK_FILES
            .iter()
            .try_for_each(|(name, text)| write_public(&kit.join("hooks").join(name), text, 0o644))?;
        let has_npm =
            cell.spec.source.runtime().is_none_or(|runtime| runtime.languages().contains(&Language::Node));
        if has_npm && cell.spec.mounts_node_modules() {
            make_folder(&kit.join("bin"), 0o755)?;
            write_public(&kit.join("bin/npm"), include_str!("hooks/npm.sh"), 0o755)?;
        }
        if cell.spec.network != Network::None
            && let Some(bundle) = host_network::ca_bundle()
        {
            write_public(&kit.join(CA_BUNDLE), bundle, 0o644)?;
        }
        stock(cell, packages)
    }

    /// Each kit links to one stored copy, so a container keeps its programs through any upgrade.
    fn place_program(&self, kit: &Path, name: &str, bytes: &[u8]) -> Result<()> {
        let (stored, target) =
            (self.home().prepare(BINARIES, &format!("{WATCHDOG_HASH}-{name}"))?, kit.join(name));
        let is_whole = stored.metadata().is_ok_and(|metadata| metadata.len() == bytes.len() as u64);
        if !is_whole || fs::hard_link(&stored, &target).is_err() {
            write_public(&target, bytes, 0o755)?;
            let _ = fs::remove_file(&stored);
            let _ = fs::hard_link(&target, &stored);
        }
        Ok(())
    }
}

/// Fills the kit's package folders from cached installs, also while the container runs. Files are hard links,
/// so this is quick and outlives the cache.
pub(super) fn stock(cell: &Cell, installs: &[PathBuf]) -> Result<()> {
    let (live, staging) = (cell.kit().join("packages"), cell.kit().join(random_id()));
    if installs.is_empty() && cell.container.image.modules.is_empty() && !cell.kit().join("stocked").exists()
    {
        return Ok(());
    }
    for part in ["python", "node_modules", "old"] {
        make_folder(&staging.join(part), 0o755)?;
    }
    let into = open_folder(&staging)?;
    for install in installs {
        let from = open_folder(install)?;
        for part in ["python", "node_modules"].map(Path::new).into_iter().filter(|part| from.exists(part)) {
            Copier { link: true, ..Copier::default() }
                .copy(&from, part, &into, part)
                .doing("link", install)?;
        }
    }
    // `import` looks only in folders named node_modules above the script, so the image's own show there too.
    for module in &cell.container.image.modules {
        let link = staging.join("node_modules").join(module);
        let scope = link.parent().filter(|scope| !scope.is_symlink());
        if scope.is_some_and(|scope| make_folder(scope, 0o755).is_ok()) {
            let _ = symlink(Path::new(BAKED).join("node_modules").join(module), link);
        }
    }
    // A mounted folder cannot be replaced, but what it holds can.
    for part in ["python", "node_modules"] {
        let (live, fresh) = (live.join(part), staging.join(part));
        for name in names_in(&live) {
            fs::rename(live.join(&name), staging.join("old").join(random_id())).doing("replace", &live)?;
            let _ = fs::rename(fresh.join(&name), live.join(&name));
        }
        names_in(&fresh)
            .iter()
            .try_for_each(|name| fs::rename(fresh.join(name), live.join(name)))
            .doing("fill", &live)?;
    }
    write_public(&cell.kit().join("stocked"), "", 0o644)?;
    remove_tree(&staging)
}
