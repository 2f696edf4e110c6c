//! When a command has ended, and what is told of it.

use std::{fs::File, os::unix::fs::FileExt};

use napbox_protocol::{
    journal::{Entry, Stream},
    messages::{Cause, Exit, MAX_REPORT},
};

use super::{End, FirstExit, Keeper, Note, refusals::Refusals};
use crate::processes;

impl Keeper<'_> {
    pub(super) fn has_ended(&mut self) -> bool {
        let Some(first) = self.first_exit.as_mut().filter(|_| self.starting.is_none()) else {
            return false;
        };
        // A command that is being killed has ended only when its whole tree has.
        if self.killing || !self.has_children {
            return !self.has_children;
        }
        // A terminal hangs up on the others.
        self.stdio.is_terminal()
            || !self.stdio.has_writers()
            || first
                .stragglers
                .are_overdue(self.ring.end(), self.settings.user, || self.tree.members())
    }

    /// Records the end of the command. Others of its tree may live on, and their output still
    /// drains into the ring.
    pub(super) fn conclude(&mut self, buffer: &mut Vec<u8>) {
        let Some(FirstExit { status, at, .. }) = self.first_exit else {
            return;
        };
        let duration = at - self.began;
        // Asked before the last read, so that nothing can arrive between the two unnoticed.
        let output_open =
            self.has_children && !self.stdio.is_terminal() && self.stdio.has_writers();
        let keep_from = self.owner_offset();
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.stdio.drain(stream, buffer, |bytes| {
                self.ring.push(stream, bytes, keep_from)
            });
        }
        if self.has_children {
            let _ = self.channel.send(&Note::FirstExited, None);
        }
        let code = processes::exit_code(status);
        if self.cause.is_none() && self.disk.was_exceeded(code, self.alone) {
            self.cause = Some(Cause::Disk);
        }
        // The kernel counts kills for the whole sandbox, and does not say whose they were.
        let suspect = self.alone || (code == 128 + libc::SIGKILL && self.cause.is_none());
        let exit = Exit {
            code,
            signal: status.terminating_signal(),
            cause: self.cause,
            oom_killed: suspect && self.oom.read() > self.oom_before,
            duration,
            report: self.report.take().map(read_report).unwrap_or_default(),
        };
        let refused = self.refusals.as_ref().map(Refusals::since);
        self.end = Some(End {
            exit,
            output_open,
            refused: refused.unwrap_or_default(),
        });
        for reader in &mut self.readers {
            reader.end_at(self.ring.end());
        }
        if self.journal.has_entry {
            self.write_journal();
        }
    }

    pub(super) fn write_journal(&mut self) {
        self.journal.write(|| Entry {
            info: self.info.clone(),
            // The report may hold secrets, and is for the owner alone.
            exit: self.end.as_ref().map(|end| Exit {
                report: Vec::new(),
                ..end.exit.clone()
            }),
            offset: self.ring.start(),
            output: self.ring.runs(),
            output_open: self.end.as_ref().is_some_and(|end| end.output_open),
        });
    }
}

fn read_report(file: File) -> Vec<u8> {
    let mut report = vec![0; MAX_REPORT];
    let length = file.read_at(&mut report, 0).unwrap_or(0);
    report.truncate(length);
    report
}
