//! One sandbox, seen from the host: the link to its watchdog, its commands and its workspace.

mod allowance;
mod capture;
mod claim;
mod command;
mod connection;
mod copy;
mod destination;
mod draft;
mod entry;
mod link;
mod outcome;
mod paths;
mod permission;
mod process;
mod relay;
mod upload;
mod workspace;

#[cfg(feature = "cli")]
pub(crate) use self::capture::whole_characters;
pub(crate) use self::{
    allowance::{Allowance, Room},
    connection::Connection,
    copy::{Copier, Purpose, open_folder, remove_tree},
    destination::{check_destination, open_through, stays_inside},
    draft::Draft,
    link::{Link, VM_CONTROL, VM_LINK, Wires, unexpected},
    paths::{copied_name, names_a_folder, relative, split},
    permission::{Opened, shuts_owner_out},
    process::Started,
};
pub use self::{
    command::{Command, CommandId},
    entry::{Entry, EntryKind},
    outcome::{Cutoff, Event, Exit, Output},
    process::{Canceller, Input, Process},
    upload::Upload,
    workspace::Workspace,
};
