//! Which processes are a command's.

use napbox_protocol::settings::Settings;

use crate::processes::{self, Process};

/// Group ids from here up mark commands. They are inside the range that any engine maps.
const FIRST_MARK: u32 = 20_000;

#[derive(Clone, Copy)]
pub enum Tree {
    /// The descendants of the keeper with this pid, as it inherits every orphan.
    Descendants(i32),
    /// The members of a group that the command cannot leave. gVisor accepts a subreaper and gives
    /// it no orphans.
    Marked(u32),
}

impl Tree {
    pub fn of(keeper: i32, settings: &Settings) -> Self {
        if settings.marks_commands {
            Self::Marked(FIRST_MARK + keeper.unsigned_abs())
        } else {
            Self::Descendants(keeper)
        }
    }

    pub fn mark(self) -> Option<u32> {
        match self {
            Self::Marked(group) => Some(group),
            Self::Descendants(_) => None,
        }
    }

    pub fn has_mark(self, process: &Process) -> bool {
        self.mark()
            .is_some_and(|group| processes::status_field(process.pid, "Groups:").contains(&group))
    }

    pub fn members(self) -> Vec<Process> {
        match self {
            Self::Descendants(keeper) => processes::split_by_ancestor([keeper]).descendants,
            Self::Marked(_) => processes::workload()
                .into_iter()
                .filter(|process| self.has_mark(process))
                .collect(),
        }
    }

    /// Whether a member lives that is not the keeper's child, and whose end no signal will tell of.
    pub fn has_strays(self) -> bool {
        self.mark().is_some() && !self.members().is_empty()
    }
}
