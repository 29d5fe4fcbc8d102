//! What a driver leaves to its successor. The next release must be able to read it, so a field may only be added, and then
//! with a default.

use std::net::SocketAddr;

use outboard_engine::Bookmark;
use outboard_engine::recorder::Label;
use outboard_proto::{AgentId, format_bytes};
use serde::{Deserialize, Serialize};

use crate::quota::QuotaOwner;
use crate::{Config, Token};

/// All that a successor needs. It holds the secrets of the teams and the clients.
#[derive(Serialize, Deserialize)]
pub struct HandoverState {
    pub(super) agent: AgentId,
    /// The name and the address of each fabric.
    pub(super) fabrics: Vec<(String, SocketAddr)>,
    pub(super) chunk_bytes: u32,
    pub(super) paused_teams: Vec<PausedTeam>,
    pub(super) ended_teams: Vec<EndedTeam>,
    pub(super) clients: Vec<SavedClient>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PausedTeam {
    /// The encoded `TeamSpec`.
    pub spec: Vec<u8>,
    pub bookmark: Bookmark,
    pub owner: QuotaOwner,
    pub label: Label,
}

/// A team that could not be paused.
#[derive(Serialize, Deserialize)]
pub(super) struct EndedTeam {
    pub id: u64,
    /// Its encoded fault.
    pub fault: Vec<u8>,
    /// The id of the team that it has shrunk to.
    pub shrunk_team: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedClient {
    pub token: Token,
    pub label: Label,
    pub owner: QuotaOwner,
    pub pid: Option<i32>,
    /// Whether it is known to be gone. Only its closes are left then.
    pub has_exited: bool,
    /// The parts of a description that it has sent for its next join.
    pub description: Vec<u8>,
    pub teams: Vec<(u32, SavedHandle)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum SavedHandle {
    /// A rank of the team with this id, which is either paused or ended.
    Member { team: u64, rank: u32, close: Option<HeldClose> },
    /// The encoded fault of a team that ended in an earlier handover.
    Ended(Vec<u8>),
}

/// A close that the client will not post again, because it is detached or the client has exited.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum HeldClose {
    /// It is the rank's first operation after the cut.
    AtOnce,
    /// It follows posts that the client has to repeat.
    AfterPosts,
}

impl HandoverState {
    /// Gives `config` the predecessor's id, and its ports where the config leaves those to the system. Ranks and peers go on
    /// using what the predecessor has told them, so this fails, with the reason, if the config breaks any of that.
    pub fn adapt(&self, config: &mut Config) -> Result<(), String> {
        let mut fabrics = config.fabrics.clone();
        for (name, address) in &self.fabrics {
            let listen =
                fabrics.iter_mut().find(|fabric| fabric.name == *name).map(|fabric| &mut fabric.listen);
            match listen {
                Some(listen)
                    if listen.ip() == address.ip() && [0, address.port()].contains(&listen.port()) =>
                {
                    *listen = *address
                }
                _ => return Err(format!("the config no longer has the fabric {name:?} at {address}")),
            }
        }
        if config.limits().is_ok_and(|limits| limits.slot_bytes < self.chunk_bytes) {
            return Err(format!("`chunk` is now smaller than {}", format_bytes(self.chunk_bytes.into())));
        }
        (config.agent_id, config.fabrics) = (Some(self.agent), fabrics);
        Ok(())
    }
}
