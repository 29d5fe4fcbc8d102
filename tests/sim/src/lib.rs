//! Runs the real engine and the real connection table of many agents in one process, on a virtual clock.
//!
//! - A [`World`] holds the agents, their memory and the network between them. It fails the test if an engine breaks the
//!   contract of `Effects`, and it can inject faults.
//! - A [`Timing`] decides how long each copy, reduction and transfer in a world takes.
//! - A [`SimJob`] is one team in a world. It runs [`TeamOperation`]s and checks their results against the reference.
//! - A [`StageJob`] is a team whose ranks run the node stage.
//!
//! All randomness is drawn from a seed, so the same seed gives the same run.

mod job;
mod model;
mod node_stage;
mod operation;
mod timing;
mod world;

pub use job::{Posted, SimJob, TeamSetup, placement};
pub use model::Machine;
pub use node_stage::{Behaviour, CallResult, StageJob};
pub use operation::{RankPart, TeamOperation};
pub use timing::{RandomTiming, Timing, Transit, Work, WorkTimes};
pub use world::{
    AgentSetup, BufferLayout, Counters, HEARTBEAT_PERIOD, LONGEST_SILENCE, RankCall, RequestIndex, SILENCE,
    SimRequest, TeamIndex, TeamReply, World,
};
