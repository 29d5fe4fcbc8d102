//! A handover, in which an agent is replaced without the loss of its jobs.
//!
//! The engine [pauses each team](outboard_engine::HandoverIntent) at a cut. The driver that is `leaving` then writes a notice
//! to each client, and gives up a [`HandoverState`]. Its successor is `taking_over` from that: it has the same id and
//! addresses, restores the teams, and waits for each client to attach again and to repeat the posts after the cut.

mod leaving;
mod state;
mod taking_over;

pub use self::leaving::HandoverLimits;
pub(crate) use self::leaving::HandoverStage;
pub use self::state::HandoverState;
pub(crate) use self::taking_over::Absence;
