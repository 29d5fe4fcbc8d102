//! The methods of [`Engine`] that serve operators. None of them changes what the engine does.

use outboard_proto::PayloadCounts;

use super::Engine;
use crate::TeamKey;
use crate::recorder::{Label, Notice, Record, Recorder, Report, TICK, TeamView, Totals, Trace};

impl Engine {
    /// Starts the recorder. Without it there are no totals, views, notices or traces.
    pub fn start_recorder(&mut self) {
        self.recorder = Some(Recorder::new(self.now));
    }

    /// Tells the recorder the time, before any event of that time.
    #[inline]
    pub(super) fn observe(&mut self) {
        if let Some(recorder) = self.recorder.as_deref_mut().filter(|recorder| self.now >= recorder.due) {
            recorder.close(self.now);
            if self.now >= recorder.next_tick {
                self.sample();
            }
        }
    }

    /// Adds the ticks that have passed since the last event to the waiting times of the late ranks and
    /// awaited peers.
    #[cold]
    fn sample(&mut self) {
        let Some(recorder) = self.recorder.as_deref_mut() else { return };
        let first_tick = recorder.next_tick;
        let time = ((self.now - first_tick) / TICK + 1) * TICK;
        recorder.next_tick += time;
        recorder.due = recorder.next_tick;
        let mut any_exchange = false;
        for team in self.teams.iter_mut().flatten() {
            if team.fault().is_some() {
                team.note_failure(&self.graph, recorder, first_tick);
            } else {
                team.charge_late_ranks(time, &mut recorder.totals);
                any_exchange |= team.is_exchanging();
            }
        }
        if any_exchange {
            for (key, node) in self.graph.open_transfers() {
                if let Some(team) = self.teams[key.0 as usize].as_mut().filter(|team| team.is_exchanging()) {
                    team.charge_peer(node, time, self.now, &mut recorder.totals);
                }
            }
        }
    }

    /// Makes a notice of each new failure, without waiting for the next tick. A driver calls this before it
    /// sleeps.
    pub fn note_failures(&mut self) {
        let Some(recorder) = self.recorder.as_deref_mut() else { return };
        self.teams.iter_mut().flatten().for_each(|team| team.note_failure(&self.graph, recorder, self.now));
    }

    /// The time that was last set.
    pub fn now(&self) -> crate::Nanos {
        self.now
    }

    /// Records the job and the user of a team that has just been added.
    pub fn label(&mut self, team: TeamKey, label: Label) {
        let team = self.teams[team.0 as usize].as_mut().expect("the team exists");
        team.set_label(label, self.now);
        team.set_traced(self.recorder.as_ref().is_some_and(|recorder| recorder.trace.is_some()));
    }

    /// Records why a rank is about to abort a team. The first reason is kept.
    pub fn set_abort_reason(&mut self, team: TeamKey, reason: String) {
        self.teams[team.0 as usize].as_mut().expect("the team exists").set_abort_reason(reason);
    }

    /// The index of this engine's node in a team, and the number of the team's nodes.
    pub fn position(&self, team: TeamKey) -> Option<(u32, u32)> {
        let identity = self.teams.get(team.0 as usize)?.as_ref()?.identity();
        Some((identity.node.0, identity.layout.node_count()))
    }

    /// The slots that the pool has.
    pub fn slots(&self) -> u32 {
        self.pool.limits.teams * crate::RESERVED_SLOTS + self.pool.limits.shared_slots
    }

    /// Which way the payload of `team` has taken so far, or with `None` that of all teams, past and present.
    pub fn payload(&self, team: Option<TeamKey>) -> PayloadCounts {
        team.and_then(|key| self.teams[key.0 as usize].as_ref())
            .map_or(self.pool.payload, |team| team.payload)
    }

    /// The teams that the pool has room for.
    pub fn most_teams(&self) -> u32 {
        self.pool.limits.teams
    }

    /// The state of a team on this node.
    pub fn report(&self, team: TeamKey) -> Option<Report> {
        Some(self.teams.get(team.0 as usize)?.as_ref()?.report(&self.graph, self.now))
    }

    /// The engine's teams, each with up to `recent` of its last operations.
    pub fn views(&self, recent: usize) -> Vec<TeamView> {
        let Some(recorder) = &self.recorder else { return Vec::new() };
        self.teams.iter().flatten().map(|team| team.view(&self.graph, recorder, recent, self.now)).collect()
    }

    /// The last few teams that have ended, oldest first.
    pub fn ended(&self) -> Vec<TeamView> {
        self.recorder.iter().flat_map(|recorder| &recorder.ended).cloned().collect()
    }

    /// The last operations of all teams, oldest first.
    pub fn records(&self) -> Vec<Record> {
        self.recorder.iter().flat_map(|recorder| recorder.records()).copied().collect()
    }

    /// The totals of all the engine's teams, past and present.
    pub fn totals(&self) -> Totals {
        self.recorder.as_ref().map(|recorder| recorder.totals.clone()).unwrap_or_default()
    }

    /// What has happened since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.recorder.as_mut().map(|recorder| std::mem::take(&mut recorder.notices)).unwrap_or_default()
    }

    /// Whether there are notices to take.
    #[inline]
    pub fn has_notices(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| !recorder.notices.is_empty())
    }

    /// Captures into `trace` from now on, or stops. Returns what was captured until now.
    pub fn set_trace(&mut self, trace: Option<Trace>) -> Option<Trace> {
        let recorder = self.recorder.as_mut()?;
        recorder.close_early(self.now);
        self.teams.iter_mut().flatten().for_each(|team| team.set_traced(trace.is_some()));
        std::mem::replace(&mut recorder.trace, trace)
    }
}
