//! Who commands run as, chosen so that the caller owns their files on the host under every kind of engine.

use std::os::unix::fs::MetadataExt;

use napbox_protocol::control::WATCHDOG_ID;
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use crate::{
    engine::Traits,
    error::{Doing, Error, Result},
    spec::{Spec, User},
};

/// Who commands run as when the caller is root. No account of the host's has it.
const UNPRIVILEGED: u32 = WATCHDOG_ID + 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// The ids inside the container.
    pub uid: u32,
    pub gid: u32,
    /// Whether a rootless Podman maps the caller to those ids, and not to root.
    pub keep_id: bool,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0, keep_id: false };

    pub fn of(spec: &Spec, traits: &Traits) -> Result<Self> {
        let borrowed = spec.workspace.as_ref().map(|path| path.metadata().doing("use", path)).transpose()?;
        Self::choose(
            (geteuid().as_raw(), getegid().as_raw()),
            borrowed.map(|it| (it.uid(), it.gid())),
            spec.user,
            traits,
        )
    }

    fn choose(caller: (u32, u32), borrowed: Option<(u32, u32)>, user: User, traits: &Traits) -> Result<Self> {
        let plain = |(uid, gid)| Self { uid, gid, keep_id: false };
        let refuse = |problem: &str, fix: &str| Err(Error::invalid(problem).fix(fix));
        let owner = match (caller.0, borrowed, user) {
            (0, Some((0, _)), User::Sandbox) => {
                return refuse(
                    "the workspace belongs to root",
                    "add --user root, or give the folder to another user",
                );
            }
            (0, Some((1.., _)), User::Root) => {
                return refuse(
                    "commands run as the owner of the workspace, who is not root",
                    "leave out --user root",
                );
            }
            (0, _, User::Root) => Self::ROOT,
            (0, borrowed, User::Sandbox) => plain(borrowed.unwrap_or((UNPRIVILEGED, UNPRIVILEGED))),
            (uid, Some((other, _)), _) if other != uid => {
                return refuse(
                    "the workspace belongs to another user",
                    "use a folder of your own, or run napbox as root",
                );
            }
            (_, _, User::Sandbox) if traits.rootless && traits.podman => {
                Self { keep_id: true, ..plain(caller) }
            }
            _ if traits.rootless => Self::ROOT,
            (_, _, User::Sandbox) => plain(caller),
            (_, _, User::Root) => {
                let problem = "with --user root, this engine would leave files that you cannot change";
                return refuse(problem, "run napbox as root, or use a rootless engine");
            }
        };
        if owner.uid == WATCHDOG_ID {
            return refuse(&format!("uid {WATCHDOG_ID} is reserved for the watchdog"), "use another user");
        }
        Ok(owner)
    }

    /// The ids that the caller has to give files to. Only root has to, and only root can.
    pub fn on_host(self) -> Option<napbox_protocol::settings::Ids> {
        geteuid().is_root().then_some(napbox_protocol::settings::Ids { uid: self.uid, gid: self.gid })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_callers_uid_is_mapped_for_each_kind_of_engine() {
        let choose = |rootless, podman, user| {
            let owner =
                Owner::choose((1000, 1000), None, user, &Traits { rootless, podman, ..Traits::default() });
            owner.ok().map(|owner| (owner.uid, owner.keep_id))
        };
        assert_eq!(choose(false, false, User::Sandbox), Some((1000, false)));
        assert_eq!(choose(true, false, User::Sandbox), Some((0, false)));
        assert_eq!(choose(true, true, User::Sandbox), Some((1000, true)));
        assert_eq!(choose(true, true, User::Root), Some((0, false)));
        assert_eq!(choose(false, false, User::Root), None);
    }
}
