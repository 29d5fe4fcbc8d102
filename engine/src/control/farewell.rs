//! What an engine remembers of failed teams that it has left, for the vertices that have not heard.

use std::collections::VecDeque;

use outboard_proto::Fault;
use serde::{Deserialize, Serialize};

/// The bits of a team's id that its shrunk teams keep.
pub(super) const LINEAGE: u64 = u32::MAX as u64;
/// Forgetting is safe: a vertex that says nothing of a team counts as unreachable.
const REMEMBERED: usize = 1024;

/// The payload of `Kind::Gone`, which is empty if the team was closed in good order or is not remembered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Farewell {
    /// `None` if the sender's ranks died before the team came to be.
    pub fault: Option<Fault>,
    /// The id of the shrunk team, if the sender knows of one. If not, it will never be in one.
    pub heir: Option<u64>,
}

impl Farewell {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector can grow")
    }
}

/// By the ids of the teams, the newest first.
#[derive(Default)]
pub(crate) struct Farewells(VecDeque<(u64, Farewell)>);

impl Farewells {
    pub fn remember(&mut self, id: u64, farewell: Farewell) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front((id, farewell));
    }

    pub fn payload(&self, id: u64) -> Vec<u8> {
        if let Some((_, farewell)) = self.0.iter().find(|(known, _)| *known == id) {
            return farewell.encode();
        }
        // A vertex that left in the middle of a shrink may be counted in a team that it never heard of.
        let ends_line = |(known, last): &(u64, Farewell)| (known ^ id) & LINEAGE == 0 && last.heir.is_none();
        if self.0.iter().any(ends_line) { Farewell::default().encode() } else { Vec::new() }
    }
}
