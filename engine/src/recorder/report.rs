//! The state of a team on one node, for operators.

use std::sync::Arc;

use outboard_proto::{Fault, Signature};
use serde::{Deserialize, Serialize};

use super::Record;
use crate::{Layout, Nanos};

/// The job and the user that a team belongs to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Label {
    /// The launcher's name for the job.
    pub job: String,
    /// The user of its first local rank, if the kernel vouches for that.
    pub user: Option<u32>,
    /// The secret whose holder may see the team, if its first local rank gave one. It is never logged.
    pub job_token: Option<String>,
    /// Why a local rank aborted the team, if it said so.
    pub abort_reason: Option<String>,
}

impl Label {
    /// Words the team's fault for an operator.
    pub fn explain(&self, fault: &Fault) -> String {
        match (fault, &self.abort_reason) {
            (Fault::Aborted { .. }, Some(reason)) => reason.clone(),
            _ => fault.to_string(),
        }
    }
}

/// Where a rank is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RankState {
    /// It has not joined yet.
    Absent,
    /// It may post.
    Joined,
    /// It has posted its close.
    Closing,
    /// Its close has ended.
    Left,
    /// Its process is gone.
    Dead,
}

/// One local rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankReport {
    /// Its number in the team.
    pub rank: u32,
    /// Where it is in its life.
    pub state: RankState,
    /// How many operations it has posted.
    pub posted: u64,
    /// For how long in all it had not posted an operation that another rank was known to have.
    pub late: Nanos,
}

/// An operation that is under way, or was when its team failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    /// Its position in the team, from 0.
    pub number: u64,
    /// What it is.
    pub signature: Signature,
    /// How long ago the node first knew of it.
    pub age: Nanos,
    /// The first few nodes with which a transfer is open.
    pub peers: Vec<u32>,
}

/// The state of a team on one node. A survey sends it between agents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The node's index in the team.
    pub node: u32,
    /// How many operations have ended there.
    pub completed: u64,
    /// The oldest operation that has not ended.
    pub pending: Option<Pending>,
    /// Why the team has failed.
    pub fault: Option<Fault>,
    /// Whether a quiesce holds it.
    pub is_held: bool,
    /// Its local ranks.
    pub ranks: Vec<RankReport>,
}

/// All that an engine knows of a team that it has, or has had.
#[derive(Clone)]
pub struct TeamView {
    /// The team's nodes and ranks.
    pub layout: Arc<Layout>,
    /// Its job and its user.
    pub label: Label,
    /// How long ago it formed here; once it has ended, how long it lived.
    pub age: Nanos,
    /// When it ended here.
    pub ended: Option<Nanos>,
    /// Its state on this node.
    pub report: Report,
    /// Its last operations that are still in the ring, oldest first.
    pub recent: Vec<Record>,
}
