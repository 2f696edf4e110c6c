//! Which processes are a command's.

use rustix::process::getpid;

use crate::processes::{self, Process};

/// Group ids from here up mark commands. They are inside the range that any engine maps.
const FIRST_MARK: u32 = 20_000;

#[derive(Clone, Copy)]
pub enum Tree {
    /// The keeper's descendants, as it inherits every orphan.
    Descendants,
    /// The members of a group that the command cannot leave. gVisor accepts a subreaper and gives it no orphans.
    Marked(u32),
}

impl Tree {
    pub fn new(marks: bool) -> Self {
        if marks {
            Self::Marked(FIRST_MARK + getpid().as_raw_pid().unsigned_abs())
        } else {
            Self::Descendants
        }
    }

    pub fn mark(self) -> Option<u32> {
        if let Self::Marked(group) = self { Some(group) } else { None }
    }

    pub fn members(self) -> Vec<Process> {
        let Self::Marked(group) = self else {
            return processes::split_by_ancestor([getpid().as_raw_pid()]).0;
        };
        let is_marked = |process: &Process| processes::status_field(process.pid, "Groups:").contains(&group);
        processes::workload().into_iter().filter(is_marked).collect()
    }

    /// Whether a member lives that is not the keeper's child, and whose end no signal will tell of.
    pub fn has_strays(self) -> bool {
        self.mark().is_some() && !self.members().is_empty()
    }
}
