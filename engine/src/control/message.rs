//! The payloads of `FrameKind::Control` headers. The header's `tag` says which of three forms a payload has.

use outboard_proto::{Fault, Ranks};
use serde::{Deserialize, Serialize};

use super::late_ranks::{LateRankMessage, Overdue};
use super::quiesce::{OperationCounts, QuiesceMessage};
use super::shrink::{Loss, ShrinkMessage};
use crate::ids::Node;

/// The payload is a batch from the sender's [signature log](super::SignatureLog).
pub(crate) const SIGNATURES_TAG: u64 = 0;
/// The payload is an encoded [`ControlMessage`], or the last fragment of one.
pub(crate) const MESSAGE_TAG: u64 = 1;
/// The payload is a fragment of an encoded [`ControlMessage`], which continues in the next payload.
pub(crate) const FRAGMENT_TAG: u64 = 2;

/// A control message as it travels. A variant is encoded by its position, so new ones go at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ControlMessage {
    /// The team has failed, and the sender will start no more puts. The second field names the node whose
    /// loss caused the failure, if that is what happened.
    Failed(Fault, Option<(Node, Loss)>),
    /// [`LateRankMessage::Query`]
    LateRankQuery(Overdue, u32),
    /// [`LateRankMessage::Report`]
    LateRankReport(Overdue, Ranks),
    /// [`QuiesceMessage::Announce`]
    QuiesceAnnounce(u64),
    /// [`QuiesceMessage::StageDone`]
    QuiesceStageDone(u64, OperationCounts),
    /// [`QuiesceMessage::Flush`]
    Flush,
    /// [`QuiesceMessage::FlushAck`]
    FlushAck,
    Shrink(ShrinkMessage),
}

impl From<LateRankMessage> for ControlMessage {
    fn from(message: LateRankMessage) -> Self {
        match message {
            LateRankMessage::Query(overdue, timeout_ms) => Self::LateRankQuery(overdue, timeout_ms),
            LateRankMessage::Report(overdue, late) => Self::LateRankReport(overdue, late),
        }
    }
}

impl From<QuiesceMessage> for ControlMessage {
    fn from(message: QuiesceMessage) -> Self {
        match message {
            QuiesceMessage::Announce(stage) => Self::QuiesceAnnounce(stage),
            QuiesceMessage::StageDone(stage, counts) => Self::QuiesceStageDone(stage, counts),
            QuiesceMessage::Flush => Self::Flush,
            QuiesceMessage::FlushAck => Self::FlushAck,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Agents of different releases may share a team.
    #[test]
    fn the_encoding_is_that_of_the_first_release() {
        let counts = OperationCounts { least_posted: 1, most_posted: 2, most_completed: 3 };
        let cases: [(ControlMessage, &[u8]); 6] = [
            (LateRankMessage::Query(Overdue::QuiesceCall(5), 9).into(), &[1, 1, 5, 9]),
            (QuiesceMessage::Announce(4).into(), &[3, 4]),
            (QuiesceMessage::StageDone(4, counts).into(), &[4, 4, 1, 2, 3]),
            (QuiesceMessage::Flush.into(), &[5]),
            (QuiesceMessage::FlushAck.into(), &[6]),
            (ControlMessage::Shrink(ShrinkMessage::Pong), &[7, 9]),
        ];
        for (message, bytes) in cases {
            assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes, "{message:?}");
        }
    }
}
