//! Scenarios for the simulator.

mod arithmetic;
mod choice;
mod collectives;
mod common;
mod connections;
mod costs;
mod direct;
mod faults;
mod node_stage;
mod quiesce;
mod tables;
mod teams;
mod waiting;
