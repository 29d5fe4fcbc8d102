//! A call that is to be offloaded, and the buffers that the agent gets for it.

use outboard::{Collective, DataType, Op, Team};
use outboard_mpi_formats::{Form, Threshold};

use crate::agent_buffer::AgentBuffer;
use crate::arguments::{Flow, Operand};

/// A call that all ranks have chosen to offload.
pub struct OffloadPlan {
    pub collective: Collective,
    pub form: Form,
    /// Whether the agents can work on it while the ranks compute: it is not blocking, and they take no rank's core.
    pub is_overlapped: bool,
    /// See [`Policy::agents_keep_up`](crate::policy::Policy::agents_keep_up).
    pub agents_keep_up: bool,
    /// The size from which calls like this one are offloaded.
    pub threshold: Threshold,
    pub flow: Flow,
    pub dtype: DataType,
    pub op: Op,
    pub root: usize,
}

impl OffloadPlan {
    /// Whether the rank should copy its input and its output, if they are plain memory of medium size. Otherwise the agent
    /// reaches them through the kernel, which takes it longer and takes the rank no time. Between nodes the rank's copy of
    /// the input also saves the agent's copy into the socket.
    #[inline]
    fn rank_copies(&self, team: &Team) -> [bool; 2] {
        // A persistent request keeps its buffers, and may take either route at each start.
        let may_combine = self.form != Form::Nonblocking;
        if team.would_combine(self.collective, self.flow.longest_bytes(), may_combine) {
            [false, false]
        } else if team.agents() == 1 && self.is_overlapped && self.agents_keep_up {
            // The agent would take longer over its copies in both directions than MPI over the whole call.
            [false, true]
        } else {
            [true, true]
        }
    }

    /// Returns the input, which is `None` for an in-place call, and the output.
    #[inline]
    pub fn agent_buffers(&self, team: &Team) -> Result<(Option<AgentBuffer>, AgentBuffer), String> {
        let (dtype, [copies_input, copies_output]) = (self.dtype, self.rank_copies(team));
        let buffer = |operand: &Option<Operand>, may_copy| {
            operand
                .as_ref()
                .map_or(Ok(AgentBuffer::EMPTY), |operand| AgentBuffer::new(operand, dtype, may_copy))
        };
        match &self.flow {
            // One operand cannot be copied in only one direction, and copying it in both is slower than leaving it.
            Flow::InPlace(operand) => Ok((None, AgentBuffer::new(operand, dtype, copies_input)?)),
            // The send buffer may be read-only, so the root's own block goes to a temporary and is not written onto itself.
            Flow::KeepsOwn(operand) => Ok((
                Some(AgentBuffer::new(operand, dtype, copies_input)?),
                AgentBuffer::temporary(operand.own_bytes() as usize)?,
            )),
            Flow::Apart { input, output } => {
                match ((input, buffer(input, copies_input)?), (output, buffer(output, copies_output)?)) {
                    ((Some(input), from), (Some(output), to)) if from.overlaps(&to) => {
                        Ok(match from.bytes < to.bytes {
                            true => (Some(AgentBuffer::packed(input, dtype)?), to),
                            false => (Some(from), AgentBuffer::packed(output, dtype)?),
                        })
                    }
                    ((_, from), (_, to)) => Ok((Some(from), to)),
                }
            }
        }
    }
}
