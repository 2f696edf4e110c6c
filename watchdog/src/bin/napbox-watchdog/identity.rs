//! Who the watchdog is, and who its children become.
//!
//! A process may renice, limit and signal others of its uid, so the watchdog never shares one with
//! the workload.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use napbox_protocol::{
    control::{CONTROL, GATE, WATCHDOG_ID},
    settings::{Ids, Settings, User},
};
use rustix::{
    fs::Mode,
    process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior, umask},
    thread::{self, CapabilitySet, CapabilitySets},
};

use crate::{context, sys};

/// Moves from root to the reserved uid.
pub fn enter_sandbox() -> io::Result<()> {
    // runc gives a tmpfs the mode of the folder that it covers, whatever was asked for.
    fs::set_permissions(GATE, fs::Permissions::from_mode(0o700))
        .map_err(context("close the gate"))?;
    std::os::unix::fs::chown(GATE, Some(WATCHDOG_ID), Some(WATCHDOG_ID))
        .map_err(context("take the gate"))?;
    become_watchdog(Path::new(CONTROL))?;
    Ok(thread::set_no_new_privs(true)?)
}

/// Readies the mounts for the workload, and gives up all that was needed only for that.
pub fn settle_in(settings: &Settings) -> io::Result<()> {
    for mount in &settings.pinned {
        if fs::metadata(&mount.target)
            .ok()
            .map(|metadata| metadata.ino())
            != Some(mount.inode)
        {
            let target = mount.target.display();
            return Err(io::Error::other(format!(
                "the source of the mount at {target} was replaced after it was checked"
            )));
        }
    }
    for folder in &settings.scratch {
        std::os::unix::fs::chown(folder, Some(settings.user.uid), Some(settings.user.gid))
            .map_err(context("hand a temporary folder to the workload"))?;
    }
    if !settings.user.capable {
        // The bounding set limits only what exec can grant, so emptying it here costs PID 1
        // nothing.
        for capability in CapabilitySet::all()
            .iter()
            .filter(|it| it.bits().is_power_of_two())
        {
            let _ = thread::remove_capability_from_bounding_set(capability);
        }
        let effective = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::KILL;
        let dormant = thread::capabilities(None)?.permitted & CapabilitySet::DAC_OVERRIDE;
        let inheritable = CapabilitySet::empty();
        thread::set_capabilities(
            None,
            CapabilitySets {
                effective,
                permitted: effective | dormant,
                inheritable,
            },
        )?;
    }
    Ok(())
}

/// Not every engine's exec can choose a user. As root, a relay would count as a visitor.
pub fn become_relay() -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        set_ids(WATCHDOG_ID, WATCHDOG_ID).map_err(context("leave root"))?;
        own_proc_entries();
    }
    Ok(())
}

/// The user that a command or a file call has asked for, or else the sandbox's own.
pub fn choose_user(settings: &Settings, asked: Option<Ids>) -> io::Result<User> {
    let Some(ids) = asked else {
        return Ok(settings.user);
    };
    // The seccomp filter restrains root only in a sandbox whose own user is root.
    let is_allowed_root = ids.uid != 0 || settings.user.uid == 0;
    // The watchdog's group shares the control folder.
    let is_ours = ids.uid == WATCHDOG_ID || ids.gid == WATCHDOG_ID;
    // The kernel reads this number as "no change".
    let is_unset = ids.uid == u32::MAX || ids.gid == u32::MAX;
    if !is_allowed_root || is_ours || is_unset {
        return Err(rustix::io::Errno::PERM.into());
    }
    Ok(ids.into())
}

/// Takes the reserved uid, and joins the group of `folder`, through which it shares files with the
/// host.
fn become_watchdog(folder: &Path) -> io::Result<()> {
    let held = thread::capabilities(None)?.permitted;
    thread::set_keep_capabilities(true)?;
    set_ids(WATCHDOG_ID, WATCHDOG_ID).map_err(context("leave root"))?;
    keep_only(held)?;
    let group = fs::metadata(folder)
        .map_err(context("find the control folder"))?
        .gid();
    // As its own group and not a further one, which an unprivileged virtiofsd could not act for.
    set_ids(WATCHDOG_ID, group)?;
    thread::set_thread_groups(&[])?;
    umask(Mode::from_raw_mode(0o007));
    own_proc_entries();
    Ok(())
}

/// Turns a forked child into the workload's user for good.
pub fn become_workload(user: User) -> io::Result<()> {
    umask(Mode::from_raw_mode(0o022));
    thread::set_thread_groups(user.group.map(Gid::from_raw).as_slice())?;
    set_ids(user.uid, user.gid)?;
    if user.capable {
        Ok(())
    } else {
        keep_only(CapabilitySet::empty())
    }
}

/// Runs `work` with the workload's view of files, while staying out of its reach.
pub fn as_owner<T>(user: User, work: impl FnOnce() -> T) -> T {
    let result = if sys::set_filesystem_ids(user.uid, user.gid) {
        let result = work();
        sys::set_filesystem_ids(WATCHDOG_ID, rustix::process::getegid().as_raw());
        result
    } else {
        // gVisor has no setfsuid. Signals go by the real and saved uids, which stay ours.
        let held = thread::capabilities(None);
        let _ = thread::set_thread_res_uid(None, Uid::from_raw(user.uid), None);
        let result = work();
        let _ = thread::set_thread_res_uid(None, Uid::from_raw(WATCHDOG_ID), None);
        let _ = held.map(|held| thread::set_capabilities(None, held));
        result
    };
    own_proc_entries();
    result
}

/// As [`as_owner`], and past any mode with which the workload has shut itself out.
pub fn seeing_all<T>(user: User, work: impl FnOnce() -> T) -> T {
    as_owner(user, || fully_capable(work))
}

/// Runs `work` with the dormant capability too.
pub fn fully_capable<T>(work: impl FnOnce() -> T) -> T {
    let Ok(held) = thread::capabilities(None) else {
        return work();
    };
    let _ = thread::set_capabilities(
        None,
        CapabilitySets {
            effective: held.permitted,
            ..held
        },
    );
    let result = work();
    let _ = thread::set_capabilities(None, held);
    result
}

fn keep_only(set: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets {
        effective: set,
        permitted: set,
        inheritable: CapabilitySet::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}

fn set_ids(uid: u32, gid: u32) -> io::Result<()> {
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Any change of ids hands `/proc/self` to root, and a workload that is root could then set our OOM
/// score.
fn own_proc_entries() {
    let _ = set_dumpable_behavior(DumpableBehavior::Dumpable);
}
