//! The state machine of one connection.
//!
//! ```text
//!           a team or a probe            too many silent periods
//!  Unused ─────────────────────► Monitored ─────────────────────► Disconnecting
//!                                  ▲   │ the fabric reports a loss      │
//!           a new team or a probe  │   ▼                                │
//!                                  Lost ◄───────────────────────────────┘
//! ```
//!
//! From every state, a connection returns to `Unused` when its last user and its last probe are gone.

use outboard_proto::TeamId;

use crate::{Node, Peer, TeamKey};

/// The heartbeat period is the silence limit divided by this number.
pub const HEARTBEAT_PERIODS: u32 = 16;

/// A connection is closed when this many periods have ended since anything arrived on it.
///
/// The first of them may have been almost over, and an idle connection is pinged only every second period. So an outage
/// that is shorter than the limit ends at least one period before this, which leaves the peer time to answer.
pub const MAX_SILENT_PERIODS: u32 = HEARTBEAT_PERIODS + 4;

/// The number of silent periods from which on the peer is checked.
const FIRST_CHECK: u32 = HEARTBEAT_PERIODS + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum MonitorState {
    /// No team and no probe depends on the connection. It may be open, but it carries no pings from this end.
    #[default]
    Unused,
    /// Heartbeats check that the other agent answers.
    Monitored {
        /// How many heartbeat periods have ended since anything arrived.
        silent_periods: u32,
        /// Whether the count has started again because the peer answered a check. That happens once in each silence.
        is_extended: bool,
    },
    /// The fabric has been told to close the connection, and has not yet reported the loss.
    Disconnecting,
    /// Every user has been told of the loss, so no heartbeat could tell it more.
    Lost,
}

/// What the end of a heartbeat period calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HeartbeatAction {
    Ping,
    /// Ping, and also check the peer in a way that does not depend on the connection.
    Check,
    Disconnect,
}

#[derive(Default)]
pub(super) struct SharedConnection {
    /// This is `Unused` exactly when `users` and `probes` are both empty.
    state: MonitorState,
    /// For each team that depends on the connection, the node that it reaches through it.
    users: Vec<Peer>,
    /// The new teams whose ping has not been answered.
    probes: Vec<TeamId>,
}

impl SharedConnection {
    pub fn is_unused(&self) -> bool {
        let is_unused = self.state == MonitorState::Unused;
        assert_eq!(is_unused, self.users.is_empty() && self.probes.is_empty(), "{:?}", self.state);
        is_unused
    }

    pub fn is_monitored(&self) -> bool {
        matches!(self.state, MonitorState::Monitored { .. })
    }

    /// The node of `team` that is at the other end, if the team uses this connection.
    pub fn node_in(&self, team: TeamKey) -> Option<Node> {
        self.users.iter().find(|user| user.team == team).map(|user| user.node)
    }

    pub fn add_user(&mut self, user: Peer) {
        self.users.push(user);
        self.monitor();
    }

    pub fn remove_user(&mut self, team: TeamKey) {
        self.users.retain(|user| user.team != team);
        self.reset_if_unused();
    }

    pub fn add_probe(&mut self, team: TeamId) {
        self.probes.push(team);
        self.monitor();
    }

    /// Ends the probes of `team`, and returns how many there were.
    pub fn on_pong(&mut self, team: TeamId) -> usize {
        let answered = self.probes.extract_if(.., |probe| *probe == team).count();
        self.reset_if_unused();
        answered
    }

    #[inline]
    pub fn on_traffic(&mut self) {
        if let MonitorState::Monitored { silent_periods, is_extended } = &mut self.state {
            (*silent_periods, *is_extended) = (0, false);
        }
    }

    /// The peer can be reached again, but the connection may be waiting to retransmit. TCP doubles that wait after each
    /// loss, so it is no longer than the outage was.
    pub fn on_check_answered(&mut self) {
        if let MonitorState::Monitored { silent_periods: FIRST_CHECK.., is_extended: false } = self.state {
            self.state = MonitorState::Monitored { silent_periods: 0, is_extended: true };
        }
    }

    pub fn on_heartbeat_period(&mut self) -> Option<HeartbeatAction> {
        let MonitorState::Monitored { silent_periods, is_extended } = &mut self.state else { return None };
        *silent_periods += 1;
        match *silent_periods {
            // Something arrived during the period that has just ended, so a busy connection is never pinged.
            1 => None,
            // The check is made late, so that the extension that it earns outlasts the retransmission.
            FIRST_CHECK..MAX_SILENT_PERIODS if !*is_extended => Some(HeartbeatAction::Check),
            ..MAX_SILENT_PERIODS => Some(HeartbeatAction::Ping),
            _ => {
                self.state = MonitorState::Disconnecting;
                Some(HeartbeatAction::Disconnect)
            }
        }
    }

    /// Returns the users, which must be told of the loss, and the probes, which the loss ends.
    pub fn on_lost(&mut self) -> (Vec<Peer>, Vec<TeamId>) {
        let probes = std::mem::take(&mut self.probes);
        self.state = MonitorState::Lost;
        self.reset_if_unused();
        (self.users.clone(), probes)
    }

    fn monitor(&mut self) {
        if matches!(self.state, MonitorState::Unused | MonitorState::Lost) {
            self.state = MonitorState::Monitored { silent_periods: 0, is_extended: false };
        }
    }

    fn reset_if_unused(&mut self) {
        if self.users.is_empty() && self.probes.is_empty() {
            *self = Self::default();
        }
    }
}
