//! The methods of [`Engine`] by which a driver [hands its teams over](crate::control::handover) to a successor.

use outboard_proto::{Fault, TeamId};

use super::Engine;
use crate::control::Tombstone;
use crate::recorder::Label;
use crate::{Bookmark, Effects, HandoverIntent, HandoverStatus, LocalRank, Nanos, Peer, TeamKey};

impl Engine {
    /// Says what this engine's agent wants of a team. An intent cannot be taken back.
    pub fn set_handover_intent(&mut self, team: TeamKey, intent: HandoverIntent, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.team.set_handover_intent(intent));
    }

    /// How close a team is to letting this engine's agent go.
    pub fn handover_status(&self, team: TeamKey) -> HandoverStatus {
        self.teams[team.0 as usize].as_ref().expect("the team exists").handover_status()
    }

    /// How long ago a handover last paused one of the teams that are running.
    pub fn paused_ago(&self) -> Option<Nanos> {
        self.teams.iter().flatten().filter_map(|team| Some(self.now - team.last_paused_at(self.now)?)).min()
    }

    /// The fault of a team that has failed.
    pub fn fault(&self, team: TeamKey) -> Option<&Fault> {
        self.teams[team.0 as usize].as_ref()?.fault()
    }

    /// The id of the team that a failed team has shrunk to, if this engine knows of one.
    pub fn shrunk_id(&self, team: TeamKey) -> Option<u64> {
        self.teams[team.0 as usize].as_ref()?.shrunk_id()
    }

    /// The job and the user of a team.
    pub fn label_of(&self, team: TeamKey) -> &Label {
        self.teams[team.0 as usize].as_ref().expect("the team exists").label()
    }

    /// How many operations a rank has posted. Its close counts as one.
    pub fn posted_by(&self, team: TeamKey, local: LocalRank) -> u64 {
        self.teams[team.0 as usize].as_ref().expect("the team exists").posted_by(local)
    }

    /// Lets a team go on from where this engine's predecessor paused it. The team must just have been added, and all its
    /// local ranks must have joined.
    pub fn restore_team(&mut self, team: TeamKey, bookmark: Bookmark, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.restore(bookmark));
    }

    /// Gives up a team that this engine cannot take from its predecessor. Peers that ask get `fault` and `shrunk_team`.
    pub fn abandon_team(&mut self, id: TeamId, fault: Fault, shrunk_team: Option<u64>) {
        self.abandoned.insert(id.0);
        self.tombstones.insert(id.0, Tombstone { fault: Some(fault), shrunk_team });
    }

    /// Takes a handover's message that is known to come from `from`.
    pub(crate) fn receive_handover_message(
        &mut self,
        from: Peer,
        payload: &[u8],
        effects: &mut impl Effects,
    ) {
        self.event(from.team, effects, |context| context.on_handover_message(from.node, payload));
    }

    /// The payload of a leave notice for a team that has ended here, or `None` if the team may yet be joined.
    pub(crate) fn leave_notice(&self, id: u64) -> Option<Vec<u8>> {
        self.abandoned.contains(id).then(|| self.tombstones.payload(id))
    }
}
