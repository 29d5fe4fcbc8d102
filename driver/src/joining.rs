//! Lets a client join a team through its host link, which is much quicker than a call to the control service.
//!
//! The team's description arrives in parts. A refusal carries no reason: the client repeats the join at the control
//! service, which reports one.

use std::time::Duration;

use outboard_engine::{Effects, RequestId, TeamKey};
use outboard_proto::{Fault, MAX_JOIN_BYTES, Misuse, TeamSpec};
use zerocopy::IntoBytes;

use crate::{Driver, Handle};

/// A join waits until the team's existing connections have answered a probe or timed out. This bounds that wait if
/// `silence` is set longer, because the library gives up on a call after 30 s.
pub const CONNECTION_CHECK_TIMEOUT: Duration = Duration::from_secs(20);

/// Completes a probe when it is dropped.
struct PendingReply {
    driver: Handle,
    request_id: RequestId,
}

impl Drop for PendingReply {
    fn drop(&mut self) {
        let request_id = self.request_id;
        self.driver.call(move |driver| driver.io.complete(request_id, Ok(())));
    }
}

impl Driver {
    /// Acts on `self.descriptor`, which is a join or a part of one from the client `key`.
    #[cold]
    pub(crate) fn on_join(&mut self, key: usize, request_id: RequestId, is_last_part: bool) {
        let (client, rank) = (&mut self.io.clients[key], self.descriptor.head.team);
        // A description that is too long is cut short, and so cannot be decoded.
        if client.description.len() < MAX_JOIN_BYTES {
            client.description.extend(self.descriptor.body());
        }
        if !is_last_part {
            return self.io.complete(request_id, Ok(()));
        }
        let (token, spec) = (client.token, TeamSpec::decode(&std::mem::take(&mut client.description)));
        match spec.ok().and_then(|spec| self.join(&token, spec, rank).ok()) {
            Some(team_handle) => self.io.reply(request_id, team_handle.as_bytes()),
            None => self.io.complete(request_id, Err(&Fault::Misuse { rank, misuse: Misuse::UnknownTeam })),
        }
    }

    /// Completes the request once the [connections](Self::check_connections) of `team` have been checked.
    #[cold]
    pub(crate) fn on_probe(&mut self, team: TeamKey, request_id: RequestId) {
        let reply = PendingReply { driver: self.handle.clone(), request_id };
        self.check_connections(self.io.teams.spec(team).id, reply);
    }
}
