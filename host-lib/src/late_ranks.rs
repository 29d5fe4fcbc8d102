//! Asks the agents which ranks a team is waiting for.

use crate::context::Mode;
use crate::{Result, Team};

impl Team {
    /// The ranks that have not posted the team's oldest open collective, as `outboard status` shows them. It is a control
    /// call that can take a second, and finds no ranks unless the team has agents. This is for the MPI layer.
    #[doc(hidden)]
    pub fn late_ranks(&self) -> Result<Vec<usize>> {
        self.0.context.check_not_forked()?;
        match &self.0.context.mode {
            Mode::Offload { control, .. } => control.late_ranks(self.0.layout.spec().id),
            Mode::InRank { .. } => Ok(Vec::new()),
        }
    }
}
