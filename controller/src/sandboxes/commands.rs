//! Commands that outlive their caller. None of these calls starts a stopped sandbox.

use std::collections::HashSet;

use napbox_protocol::{
    journal::Query,
    messages::{CommandInfo, Reply, Request, Watch},
};
use serde::{Deserialize, Serialize};

use super::{Sandbox, listing::timestamp};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{CommandId, Exit, Process, unexpected},
    spec::keywords,
};

keywords! {
    /// Where a command is in its life.
    CommandState {
        /// It runs.
        Running = "running",
        /// It has exited, and processes that it started live on.
        Background = "background",
        /// It has ended.
        Exited = "exited",
        /// Its sandbox went away under it, as in a reboot.
        Lost = "lost",
    }
}

/// One line of `napbox ps`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CommandSummary {
    /// Its id.
    pub id: CommandId,
    /// The start of its command line.
    pub command: String,
    /// When it started, in RFC 3339.
    pub started_at: String,
    /// Its state.
    pub state: CommandState,
    /// How it ended, if it has and that was recorded.
    pub exit: Option<Exit>,
}

impl CommandSummary {
    fn new(info: CommandInfo, state: CommandState, exit: Option<Exit>) -> Self {
        Self {
            id: CommandId(info.id),
            command: info.label,
            started_at: timestamp(info.started),
            state,
            exit,
        }
    }
}

impl Sandbox {
    /// The commands that run, and the latest 64 that ended with no caller waiting; oldest first.
    pub async fn commands(&self) -> Result<Vec<CommandSummary>> {
        let link = self.current_link().await?;
        // An entry that was there before the status, and is not in it, cannot be about to start.
        let recorded = link.history(Query::All).await?;
        let live = link.status().await?.unwrap_or_default().commands;
        let live_ids: HashSet<_> = live.iter().map(|command| command.info.id).collect();
        let mut all = Vec::new();
        for entry in recorded {
            if live_ids.contains(&entry.info.id) {
                continue;
            }
            let exit = match &entry.exit {
                Some(exit) => Some(Exit::reported(exit, entry.output_open)),
                // Its keeper may be just about to write its end.
                None => self.wait(CommandId(entry.info.id)).await.ok(),
            };
            let state = if exit.is_some() {
                CommandState::Exited
            } else {
                CommandState::Lost
            };
            all.push(CommandSummary::new(entry.info, state, exit));
        }
        for command in live {
            let state = if command.first_exited {
                CommandState::Background
            } else {
                CommandState::Running
            };
            all.push(CommandSummary::new(command.info, state, None));
        }
        all.sort_by(|a, b| a.started_at.cmp(&b.started_at));
        Ok(all)
    }

    /// Reads a command's recent output from `offset`, and with `follow` goes on until it ends. A
    /// reader never holds the command back: what it misses arrives as a gap. Dropping it leaves the
    /// command running.
    pub async fn logs(&self, id: CommandId, offset: u64, follow: bool) -> Result<Process> {
        // An entry of the journal is read whole.
        const ENTRY: usize = 3 << 19;
        let account = &self.sandboxes.account;
        let held = account.held();
        account.charge(ENTRY).await?;
        let process = Process::watch(
            &self.current_link().await?,
            Watch {
                id: id.0,
                offset,
                follow,
            },
        )
        .await;
        if offset == u64::MAX {
            account.keep_only(held);
        }
        process
    }

    /// Waits for a command to end.
    pub async fn wait(&self, id: CommandId) -> Result<Exit> {
        self.logs(id, u64::MAX, true).await?.wait().await
    }

    /// Sends a Linux signal number to a command's whole tree. With none, kills it and reports it as
    /// cancelled.
    pub async fn kill(&self, id: CommandId, signal: Option<i32>) -> Result<()> {
        if signal.is_some_and(|signal| !(1..=64).contains(&signal)) {
            return Err(Error::invalid("signals are numbered from 1 to 64"));
        }
        let link = self.current_link().await?;
        match link
            .ask(&Request::Kill(id.0, signal))
            .await?
            .map(|answer| answer.reply)
        {
            Some(Reply::Done) => Ok(()),
            Some(Reply::UnknownCommand) | None
                if !link.history(Query::One(id.0)).await?.is_empty() =>
            {
                Ok(())
            }
            Some(Reply::UnknownCommand) | None => Err(Error::new(
                ErrorKind::NotFound,
                format!("no command {id} runs in {}", self.name()),
            )
            .fix(format!("`napbox ps {}` lists them", self.name()))),
            Some(other) => Err(unexpected(&other)),
        }
    }
}
