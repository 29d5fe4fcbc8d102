//! Runs the sends and receives of a team. The [`channel`](crate::team::channel) module explains their
//! protocol.

use outboard_proto::{Fault, Field, FrameKind, Header, Seq};

use super::TeamContext;
use crate::Effects;
use crate::graph::{StepId, StepKind, StepState};
use crate::ids::Node;
use crate::team::channel::{Overrun, Refill, TransferKey, is_small};

impl<E: Effects> TeamContext<'_, E> {
    /// The fields of a header that both ends of a transfer work out alike.
    #[inline]
    fn transfer_header(&self, id: StepId) -> Header {
        let step = &self.graph[id];
        let transfer = step.kind.transfer().expect("only sends and receives have headers");
        let operation = self.team.operations.get(step.operation);
        Header {
            bytes: step.bytes,
            seq: Seq::of(step.operation),
            tag: transfer.tag,
            extent: transfer.extent,
            digest: operation.digest,
            signature: operation.wire_signature,
            ..Header::default()
        }
    }

    /// Starts a send whose value is ready, or queues it until the peer has room. Returns how many bytes of work that
    /// counts as.
    #[inline]
    pub(super) fn start_send(&mut self, id: StepId, to: Node) -> u64 {
        let header = self.transfer_header(id);
        let (sender, key) = (&mut self.team.peers.channel(to).sender, TransferKey::of(&header));
        if let Some(clear) = sender.take_clear(key) {
            self.send_cleared(id, to, &clear);
            return if self.team.is_paced { header.bytes.into() } else { 0 };
        } else if is_small(header.bytes) && sender.spend_credit() {
            self.send_small(id, to, FrameKind::Eager, header);
        } else {
            sender.queue(key, id);
        }
        0
    }

    #[inline]
    fn send_small(&mut self, id: StepId, to: Node, kind: FrameKind, header: Header) {
        let header = self.address(to, kind, header);
        self.effects.send_from(self.team.identity.peer(to), &header, self.graph.input(id, 0));
        self.finish_step(id);
    }

    /// Sends a value in answer to its clear-to-send.
    #[inline]
    fn send_cleared(&mut self, id: StepId, to: Node, clear: &Header) {
        let header = self.transfer_header(id);
        if is_small(header.bytes) {
            self.send_small(id, to, FrameKind::ClearedData, header);
        } else if (clear.bytes, clear.signature) == (header.bytes, header.signature) {
            let header = self.address(to, FrameKind::Put, Header { remote: clear.remote, ..header });
            self.effects.put(self.team.identity.peer(to), id, &header, self.graph.input(id, 0));
            self.team.pipeline.hand_out(self.graph, id, StepState::Putting);
            self.count_if_direct(self.graph.input(id, 0), header.bytes);
        }
        // Otherwise the two ranks gave different lengths for a block, and nothing is sent. The block's first
        // piece carries its length, so the receiver fails the team.
    }

    #[inline]
    pub(super) fn on_clear_to_send(&mut self, from: Node, clear: &Header) {
        let sender = &mut self.team.peers.channel(from).sender;
        if !self.team.phase.is_held()
            && let Some(id) = sender.take_send(TransferKey::of(clear))
        {
            if !self.team.is_paced || is_small(clear.bytes) {
                return self.send_cleared(id, from, clear);
            }
            self.team.pipeline.retry(id);
        }
        if let Err(Overrun) = sender.keep_clear(clear) {
            self.fail_on_protocol(from);
        }
    }

    /// Takes the eager credits that came with a header.
    #[inline]
    pub(super) fn on_credits(&mut self, from: Node, credits: u8) {
        if credits != 0 && !self.team.phase.has_failed() {
            self.team.peers.channel(from).sender.add_credits(credits);
            self.send_queued_eagerly(from);
        }
    }

    /// Sends as many queued small values as there are credits for.
    #[inline]
    fn send_queued_eagerly(&mut self, to: Node) {
        while !self.team.phase.is_held()
            && let Some(id) =
                self.team.peers.channel(to).sender.take_eager_send(|id| is_small(self.graph[id].bytes))
        {
            self.send_small(id, to, FrameKind::Eager, self.transfer_header(id));
        }
    }

    /// Acts on the clear-to-send headers and the credits that came while the team was held.
    pub(super) fn resume_transfers(&mut self) {
        for peer in self.reachable_peers() {
            for clear in self.team.peers.channel(peer).sender.take_all_clears() {
                self.on_clear_to_send(peer, &clear);
            }
            self.send_queued_eagerly(peer);
        }
    }

    /// Starts a receive whose value has its place.
    #[inline]
    pub(super) fn start_recv(&mut self, id: StepId, from: Node) {
        let header = self.transfer_header(id);
        if !is_small(header.bytes) {
            let peer = self.team.identity.peer(from);
            let remote = self.effects.post_receive(peer, id, self.graph[id].place, header.bytes);
            self.team.pipeline.hand_out(self.graph, id, StepState::AwaitingPut);
            self.count_if_direct(self.graph[id].place, header.bytes);
            return self.send_clear(from, Header { remote, ..header });
        }
        if let Some((early, cell)) = self.team.peers.channel(from).receiver.post(TransferKey::of(&header), id)
        {
            self.pool.return_cell(cell);
            if self.check_small_value(id, &early) {
                self.effects.copy_now(cell, self.graph[id].place, early.bytes);
                self.finish_step(id);
            }
        }
        self.refill_peer(from);
    }

    #[inline]
    fn send_clear(&mut self, to: Node, header: Header) {
        let clear = self.address(to, FrameKind::ClearToSend, header);
        self.effects.send(self.team.identity.peer(to), &clear, &[]);
    }

    #[inline]
    pub(super) fn on_small_value(&mut self, from: Node, is_eager: bool, header: &Header, payload: &[u8]) {
        let receiver = &mut self.team.peers.channel(from).receiver;
        match receiver.on_message(TransferKey::of(header), is_eager) {
            Err(Overrun) => return self.fail_on_protocol(from),
            Ok(Some(id)) => {
                if self.check_small_value(id, header) {
                    self.effects.write(self.graph[id].place, payload);
                    self.finish_step(id);
                }
            }
            Ok(None) if is_eager => {
                let cell = self.pool.take_cell();
                self.effects.write(cell, payload);
                receiver.keep_early(header, cell);
                self.count_staged(header.bytes);
            }
            Ok(None) => {}
        }
        self.refill_peer(from);
    }

    /// Whether a message with the right key is what receive `id` expects. If it is not, the team fails: at
    /// once if two ranks gave different lengths for a block, and otherwise when the mismatch is found by
    /// another check.
    #[inline]
    fn check_small_value(&mut self, id: StepId, header: &Header) -> bool {
        let step = &self.graph[id];
        let StepKind::Recv { from, ranks } = step.kind else { return false };
        if header.extent != from.extent {
            let (ranks, values) = (ranks.map(|rank| rank.0), [header.extent, from.extent]);
            self.fail(Fault::Mismatch { operation: step.operation, field: Field::Bytes, ranks, values });
            return false;
        }
        header.bytes == step.bytes
            && header.signature == self.team.operations.get(step.operation).wire_signature
    }

    /// Makes sure that the peer can send every small value that is awaited.
    #[inline]
    fn refill_peer(&mut self, peer: Node) {
        if self.team.phase.has_failed() {
            return;
        }
        match self.team.peers.channel(peer).receiver.refill(self.pool) {
            Refill::Nothing => {}
            Refill::Credits => self.send_message(peer, FrameKind::Credit, Header::default(), &[]),
            Refill::ClearEachReceive => {
                for index in 0.. {
                    let Some(id) = self.team.peers.channel(peer).receiver.posted(index) else { break };
                    if std::mem::replace(&mut self.graph[id].state, StepState::Cleared) != StepState::Cleared
                    {
                        self.send_clear(peer, self.transfer_header(id));
                    }
                }
            }
        }
    }

    /// Handles a put that has filled the place of receive `id`.
    #[inline]
    pub fn on_put_arrived(&mut self, id: StepId, header: &Header) {
        let StepKind::Recv { from, .. } = self.graph[id].kind else {
            unreachable!("step {id:?} expected no put")
        };
        self.team.pipeline.take_back(self.graph, id);
        if self.team.phase.has_failed() {
            return self.clean_up();
        }
        let identity = |header: &Header| (TransferKey::of(header), header.signature, header.bytes);
        if identity(header) != identity(&self.transfer_header(id)) || Node(header.from) != from.peer {
            return self.fail_on_protocol(from.peer);
        }
        self.finish_step(id);
        self.on_credits(from.peer, header.credits);
    }
}
