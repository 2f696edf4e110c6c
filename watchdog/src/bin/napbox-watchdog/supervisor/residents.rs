//! Keeping the residents running. One that keeps ending is started again ever more slowly.

use std::{ops::ControlFlow::Continue, time::Duration};

use napbox_protocol::{
    messages::{Cause, CommandId},
    settings::Resident,
};

use super::{Flow, Supervisor};
use crate::{
    deadlines::now,
    keeper::{Order, Origin},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// When a resident was last started, and how long after that it may be started again.
pub struct Restart {
    id: CommandId,
    started: Duration,
    pause: Duration,
}

impl Supervisor {
    /// The residents that are not running, while any may start.
    fn absent_residents(&self) -> impl Iterator<Item = &Resident> {
        let may_start =
            self.stopping.is_none() && self.freeze.is_none() && !self.lease.is_resetting();
        let is_absent = |resident: &Resident| {
            self.commands
                .iter()
                .all(|it| it.info.id != resident.info.id)
        };
        self.settings
            .residents
            .iter()
            .filter(move |resident| may_start && is_absent(resident))
    }

    fn last_start(&self, resident: &Resident) -> Option<&Restart> {
        self.restarts
            .iter()
            .find(|restart| restart.id == resident.info.id)
    }

    fn due_at(&self, resident: &Resident) -> Duration {
        self.last_start(resident)
            .map_or(Duration::ZERO, |last| last.started + last.pause)
    }

    pub(super) fn next_resident_start(&self) -> Option<Duration> {
        self.absent_residents()
            .map(|resident| self.due_at(resident))
            .min()
    }

    pub(super) fn advance_residents(&mut self) -> Flow {
        let due = self
            .absent_residents()
            .filter(|resident| self.due_at(resident) <= now());
        for resident in due.cloned().collect::<Vec<_>>() {
            let pause = match self.last_start(&resident) {
                Some(last) if now() < last.started + 2 * LONGEST_PAUSE => {
                    (last.pause * 2).min(LONGEST_PAUSE)
                }
                _ => SHORTEST_PAUSE,
            };
            let id = resident.info.id;
            self.restarts.retain(|restart| restart.id != id);
            self.restarts.push(Restart {
                id,
                started: now(),
                pause,
            });
            self.start_keeper(Origin::Resident(resident.launch), resident.info)?;
        }
        Continue(())
    }

    /// Kills those of the `old` residents that the settings no longer have as they were.
    pub(super) fn dismiss_changed_residents(&mut self, old: &[Resident]) {
        for resident in old
            .iter()
            .filter(|resident| !self.settings.residents.contains(resident))
        {
            let id = resident.info.id;
            self.restarts.retain(|restart| restart.id != id);
            if let Some(command) = self.commands.iter().find(|command| command.info.id == id) {
                let _ = command.channel.send(&Order::Kill(Cause::Cancelled), None);
            }
        }
    }
}
