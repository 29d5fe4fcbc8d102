//! Runs the real engine on a virtual clock.
//!
//! A [`World`] is agents, their memory and the network between them. It holds every engine to the contract of
//! `Effects`, and its [`Pace`] decides how long everything takes. A [`Job`] is one team in a world, which runs
//! [`Operation`]s and checks them against the reference. The same seed gives the same run.

mod job;
mod model;
mod operation;
mod pace;
mod world;

pub use job::{Job, Posted, Setup, placement};
pub use model::Machine;
pub use operation::{Operation, Part};
pub use pace::{Drawn, Pace, Transit, Work, WorkTimes};
pub use world::{
    AgentSetup, Call, Counters, HEARTBEAT_PERIOD, Reply, Request, RequestId, SILENCE, TeamIndex, Window,
    World,
};
