//! Asks a team's agent which way the team's payload has taken.

use outboard_proto::{Opcode, PayloadCounts};
use zerocopy::IntoBytes;

use crate::request_state::RequestState;
use crate::{Result, Team};

impl Team {
    /// What this rank's agent has counted for the team so far, or `None` if the agent is of the first release. This is for
    /// `outboard bench`.
    #[doc(hidden)]
    pub fn payload_counts(&self) -> Result<Option<PayloadCounts>> {
        if !self.0.context.driver_knows(Opcode::PayloadCounts) {
            return Ok(None);
        }
        let mut counts = PayloadCounts::default();
        RequestState::run_team_request(
            &self.0,
            Opcode::PayloadCounts,
            self.0.timeout_ms,
            &[],
            counts.as_mut_bytes(),
        )?;
        Ok(Some(counts))
    }
}
