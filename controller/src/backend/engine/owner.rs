//! Who commands run as, chosen so that the caller owns their files on the host under every kind of
//! engine.

use std::os::unix::fs::MetadataExt;

use napbox_protocol::{control::WATCHDOG_ID, settings::Ids};
use rustix::process::{getegid, geteuid};

use super::{EngineBackend, api::Profile};
use crate::{
    error::{Doing, Error, Result},
    spec::{Owner, Spec, User},
};

/// Who commands run as when the caller is root. No account of the host's has it.
const UNPRIVILEGED: Ids = Ids {
    uid: WATCHDOG_ID + 1,
    gid: WATCHDOG_ID + 1,
};

impl Owner {
    fn plain(Ids { uid, gid }: Ids) -> Self {
        Self {
            uid,
            gid,
            keep_id: false,
        }
    }

    pub fn ids(self) -> Ids {
        Ids {
            uid: self.uid,
            gid: self.gid,
        }
    }

    /// The ids that the caller has to give files to. Only root has to, and only root can.
    pub fn on_host(self) -> Option<Ids> {
        geteuid().is_root().then(|| self.ids())
    }
}

impl EngineBackend {
    pub async fn owner_of(&self, spec: &Spec) -> Result<Owner> {
        let caller = Ids {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
        };
        let mut lender = None;
        if let Some(workspace) = &spec.workspace {
            let metadata = workspace.metadata().doing("use", workspace)?;
            lender = Some(Ids {
                uid: metadata.uid(),
                gid: metadata.gid(),
            });
        }
        let owner = match caller.uid {
            0 => for_root(lender, spec.user)?,
            _ => for_user(caller, lender, spec.user, self.engine.profile().await?)?,
        };
        if owner.uid == WATCHDOG_ID {
            return Err(
                Error::invalid(format!("uid {WATCHDOG_ID} is reserved for the watchdog"))
                    .fix("use another user"),
            );
        }
        Ok(owner)
    }
}

/// The `lender` owns the folder that is given as the workspace.
fn for_root(lender: Option<Ids>, user: User) -> Result<Owner> {
    match (lender, user) {
        (Some(Ids { uid: 0, .. }), User::Sandbox) => {
            Err(Error::invalid("the workspace belongs to root")
                .fix("add --user root, or give the folder to another user"))
        }
        (Some(Ids { uid: 1.., .. }), User::Root) => Err(Error::invalid(
            "commands run as the owner of the workspace, who is not root",
        )
        .fix("leave out --user root")),
        (_, User::Root) => Ok(Owner::ROOT),
        (_, User::Sandbox) => Ok(Owner::plain(lender.unwrap_or(UNPRIVILEGED))),
    }
}

fn for_user(caller: Ids, lender: Option<Ids>, user: User, profile: &Profile) -> Result<Owner> {
    if lender.is_some_and(|lender| lender.uid != caller.uid) {
        let error = Error::invalid("the workspace belongs to another user");
        return Err(error.fix("use a folder of your own, or run napbox as root"));
    }
    match user {
        User::Sandbox if profile.rootless && profile.podman => Ok(Owner {
            keep_id: true,
            ..Owner::plain(caller)
        }),
        _ if profile.rootless => Ok(Owner::ROOT),
        User::Sandbox => Ok(Owner::plain(caller)),
        User::Root => {
            let error = Error::invalid(
                "with --user root, this engine would leave files that you cannot change",
            );
            Err(error.fix("run napbox as root, or use a rootless engine"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_callers_uid_is_mapped_for_each_kind_of_engine() {
        let choose = |rootless, podman, user| {
            let profile = Profile {
                rootless,
                podman,
                ..Profile::default()
            };
            let owner = for_user(
                Ids {
                    uid: 1000,
                    gid: 1000,
                },
                None,
                user,
                &profile,
            );
            owner.ok().map(|owner| (owner.uid, owner.keep_id))
        };
        assert_eq!(choose(false, false, User::Sandbox), Some((1000, false)));
        assert_eq!(choose(true, false, User::Sandbox), Some((0, false)));
        assert_eq!(choose(true, true, User::Sandbox), Some((1000, true)));
        assert_eq!(choose(true, true, User::Root), Some((0, false)));
        assert_eq!(choose(false, false, User::Root), None);
    }
}
