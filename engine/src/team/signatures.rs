//! Feeds the team's ledger, and turns a difference into a fault.

use outboard_proto::{Fault, Header, Kind, Signature, WireSignature};
use zerocopy::IntoBytes;

use super::operations::closing_signature;
use super::{MILLISECOND, NEVER, Turn};
use crate::control::{Objection, SIGNATURES};
use crate::{Effects, Nanos};

/// How long signatures collect before they are sent.
const BATCH_DELAY: Nanos = MILLISECOND;

impl<E: Effects> Turn<'_, E> {
    #[inline]
    pub(super) fn record_signature(&mut self, signature: WireSignature, rank: u32) {
        let verdict = self.team.ledger.take_up(signature, rank);
        self.after_ledger(verdict, self.team.vertex);
    }

    pub(super) fn receive_signatures(&mut self, header: &Header, runs: &[u8]) {
        let verdict = self.team.ledger.receive(header.from, header.seq, runs);
        self.after_ledger(verdict, header.from);
    }

    #[inline]
    fn after_ledger(&mut self, verdict: Result<(), Objection>, source: u32) {
        match verdict {
            Ok(()) => {
                let Some(urgent) = self.team.ledger.is_urgent() else { return };
                let due = self.now + if urgent { 0 } else { BATCH_DELAY };
                self.team.signatures_due = self.team.signatures_due.min(due);
                self.team.wake_at(due);
            }
            Err(Objection::Differs { operation, known, new }) => {
                match (known.signature.decode(), new.signature.decode()) {
                    (Some(a), Some(b)) => self.fail_on_difference(operation, (known.rank, a), (new.rank, b)),
                    _ => self.fail_on_protocol(source),
                }
            }
            Err(Objection::Protocol) => self.fail_on_protocol(source),
        }
    }

    /// Sends the signatures that are due.
    pub(super) fn send_signatures(&mut self) {
        if self.now < self.team.signatures_due {
            return self.team.wake_at(self.team.signatures_due);
        }
        self.team.signatures_due = NEVER;
        while let Some((vertex, batch)) = self.team.ledger.next_batch() {
            let header = Header { tag: SIGNATURES, seq: batch.front, ..Header::default() };
            self.send_message(vertex, Kind::Control, header, batch.runs.as_bytes());
        }
    }

    /// Fails the team because two ranks posted different signatures as `operation`.
    pub(super) fn fail_on_difference(&mut self, operation: u64, a: (u32, Signature), b: (u32, Signature)) {
        let [a, b] = if a.0 <= b.0 { [a, b] } else { [b, a] };
        let (field, values) = a.1.difference(&b.1).expect("the signatures differ");
        self.fail(match [a, b].into_iter().find(|(_, signature)| *signature == closing_signature()) {
            Some((rank, _)) => Fault::RankLeft { rank, operation },
            None => Fault::Mismatch { operation, field, ranks: [a.0, b.0], values },
        });
    }
}
