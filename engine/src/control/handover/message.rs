//! The messages of a handover. Agents of consecutive releases exchange them, so their encoding may only grow: by new
//! variants at the end, and by bytes after a message, which a reader ignores.

use serde::{Deserialize, Serialize};

use crate::control::tree_reduce::Merge;

/// The node whose agent is about to be replaced, and how long the team waits for the successor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Leaver {
    pub node: u32,
    pub timeout_ms: u32,
}

/// What some nodes say in one round. Only the rounds of the agree stage read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The least number of operations that any of their ranks has posted.
    pub least_posted: u64,
    /// One more than the last operation that any of them has started, or may start.
    pub most_started: u64,
    pub is_quiescing: bool,
    /// The lowest of them that asks for the cut.
    pub leaver: Option<Leaver>,
}

impl Merge for Tally {
    fn merge(&mut self, other: &Self) {
        self.least_posted = self.least_posted.min(other.least_posted);
        self.most_started = self.most_started.max(other.most_started);
        self.is_quiescing |= other.is_quiescing;
        self.leaver = match (self.leaver, other.leaver) {
            (Some(a), Some(b)) => {
                Some(Leaver { node: a.node.min(b.node), timeout_ms: a.timeout_ms.max(b.timeout_ms) })
            }
            (a, b) => a.or(b),
        };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HandoverMessage {
    /// The sender is in this round, and lacks the receiver's tally.
    Poll(u64),
    /// The tally of every node on the sender's side of the control tree, in this round.
    Tally(u64, Tally),
    /// Asks for a `FlushAck`, which proves that the sender's earlier messages have arrived.
    Flush,
    FlushAck,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_does_not_change() {
        let leaver = Some(Leaver { node: 4, timeout_ms: 5 });
        let tally = Tally { least_posted: 2, most_started: 3, is_quiescing: false, leaver };
        let cases: [(HandoverMessage, &[u8]); 4] = [
            (HandoverMessage::Poll(7), &[0, 7]),
            (HandoverMessage::Tally(7, tally), &[1, 7, 2, 3, 0, 1, 4, 5]),
            (HandoverMessage::Flush, &[2]),
            (HandoverMessage::FlushAck, &[3]),
        ];
        for (message, bytes) in cases {
            assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes, "{message:?}");
        }
    }
}
