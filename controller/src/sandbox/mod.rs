//! One sandbox, seen from the host: the link to its watchdog, its commands and its workspace.

mod command;
mod connection;
mod copy;
mod link;
mod outcome;
mod paths;
mod process;
mod relay;
mod workspace;

#[cfg(feature = "cli")]
pub(crate) use self::outcome::whole_characters;
pub use self::{
    command::{Command, CommandId},
    outcome::{Cutoff, Event, Exit, Output},
    process::{Canceller, Input, Process},
    workspace::{Entry, EntryKind, Upload, Workspace},
};
pub(crate) use self::{
    connection::Connection,
    copy::{Copier, draft_name, open_folder, open_through, remove_tree},
    link::{Link, VM_CONTROL, VM_LINK, Wires, unexpected},
    paths::{copied_name, names_a_folder, relative, split},
    process::Started,
};
