//! Matches one team's sends and receives with one peer, under credits that the receiver grants.
//!
//! A large value is put straight into its place, which a *grant* names when the receive is admitted. A small
//! one travels in a message and spends a *standing credit*, which a cell of the pool backs until the receive
//! takes the data. When a peer has no standing credit at all, because the cells have run out or early
//! messages fill them, small receives are granted one by one too. So nothing arrives that has no room,
//! the connection can always be drained, and an admitted receive is never starved by later ones.
//!
//! Data matches only if its digest does, so data of a different call, or from after one, is never used. It
//! just stays until the ledger names the difference.

use std::collections::VecDeque;

use outboard_proto::{Fault, Field, Header, Kind, MESSAGE_BYTES, Seq};

use super::{Team, Turn};
use crate::graph::{Graph, NodeId, State, Step};
use crate::{Effects, Place};

/// The standing credits of a channel.
const CREDITS: u8 = 16;
/// Far more grants than any window of steps can have open.
const MAX_GRANTS: usize = 1 << 16;

/// Names a transfer in one direction of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key {
    tag: u64,
    digest: u64,
    seq: Seq,
}

impl Key {
    #[inline]
    fn of(header: &Header) -> Self {
        Self { tag: header.tag, digest: header.digest, seq: header.seq }
    }
}

#[derive(Default)]
pub(super) struct Channel {
    pub vertex: u32,
    /// Whether the peer will put nothing more, because it said so or is lost.
    pub peer_is_done: bool,
    /// Whether there is no point in telling it anything.
    pub peer_is_gone: bool,

    /// Standing credits that we hold.
    credits: u8,
    /// Sends that are ready and lack a grant or a credit.
    sends: VecDeque<(Key, NodeId)>,
    /// Grants that came before their send was ready.
    grants: VecDeque<Header>,

    /// Whether cells are promised. If so, `lent + owed + early.len() == CREDITS`.
    has_cells: bool,
    /// Standing credits that the peer holds, or has spent on messages still in flight.
    lent: u8,
    /// Standing credits that are free again, and go back with the next header.
    owed: u8,
    early: VecDeque<(Header, Place)>,
    /// Small receives that are admitted.
    recvs: VecDeque<(Key, NodeId)>,
}

/// The channels that a team has used, in the order of their vertices.
#[derive(Default)]
pub(super) struct Channels(pub Vec<Channel>);

impl Channels {
    #[inline]
    pub fn open(&mut self, vertex: u32) -> &mut Channel {
        let index = self.0.binary_search_by_key(&vertex, |channel| channel.vertex).unwrap_or_else(|index| {
            self.0.insert(index, Channel { vertex, ..Channel::default() });
            index
        });
        &mut self.0[index]
    }
}

#[inline]
fn take<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    queue.iter().position(wanted).and_then(|index| queue.remove(index))
}

#[inline]
fn is_small(bytes: u32) -> bool {
    bytes as usize <= MESSAGE_BYTES
}

impl Team {
    /// The header that describes a send or a receive.
    #[inline]
    fn describe(&self, graph: &Graph, id: NodeId) -> Header {
        let node = &graph[id];
        let (Step::Send { to: transfer } | Step::Recv { from: transfer, .. }) = node.step else {
            unreachable!("only sends and receives have headers");
        };
        let operation = self.operation(node.operation);
        Header {
            bytes: node.bytes,
            seq: Seq::of(node.operation),
            tag: transfer.tag,
            extent: transfer.extent,
            digest: operation.digest,
            signature: operation.wire,
            ..Header::default()
        }
    }

    /// Completes a header for `vertex`, handing back the credits that it is owed.
    #[inline]
    fn stamp(&mut self, vertex: u32, kind: Kind, header: Header) -> Header {
        let channel = self.channels.open(vertex);
        let credits = std::mem::take(&mut channel.owed);
        channel.lent += credits;
        Header { kind: kind as u8, credits, team: self.layout.spec().id.0, from: self.vertex, ..header }
    }
}

impl<E: Effects> Turn<'_, E> {
    pub(super) fn send_message(&mut self, vertex: u32, kind: Kind, header: Header, payload: &[u8]) {
        let header = self.team.stamp(vertex, kind, Header { bytes: payload.len() as u32, ..header });
        self.effects.send(self.team.peer(vertex), &header, payload);
    }

    #[inline]
    pub(super) fn start_send(&mut self, id: NodeId, vertex: u32) {
        let header = self.team.describe(self.graph, id);
        let channel = self.team.channels.open(vertex);
        let key = Key::of(&header);
        if let Some(grant) = take(&mut channel.grants, |grant| Key::of(grant) == key) {
            self.answer(id, &grant);
        } else if is_small(header.bytes) && channel.credits > 0 {
            channel.credits -= 1;
            self.send_small(id, vertex, Kind::Eager, header);
        } else {
            channel.sends.push_back((key, id));
        }
    }

    #[inline]
    fn send_small(&mut self, id: NodeId, vertex: u32, kind: Kind, header: Header) {
        let header = self.team.stamp(vertex, kind, header);
        self.effects.send_from(self.team.peer(vertex), &header, self.graph.input(id, 0));
        self.finish(id);
    }

    #[inline]
    fn answer(&mut self, id: NodeId, grant: &Header) {
        let header = self.team.describe(self.graph, id);
        if is_small(header.bytes) {
            self.send_small(id, grant.from, Kind::Granted, header);
        } else if (grant.bytes, grant.signature) == (header.bytes, header.signature) {
            let header = self.team.stamp(grant.from, Kind::Put, Header { landing: grant.landing, ..header });
            self.effects.put(self.team.peer(grant.from), id, &header, self.graph.input(id, 0));
            self.graph[id].state = State::OnWire;
            self.team.on_wire += 1;
        }
        // Otherwise the two ends were told different lengths, which the block's first piece reports.
    }

    #[inline]
    pub(super) fn start_recv(&mut self, id: NodeId, vertex: u32) {
        let header = self.team.describe(self.graph, id);
        let peer = self.team.peer(vertex);
        if !is_small(header.bytes) {
            let landing = self.effects.expect(peer, id, self.graph[id].place, header.bytes);
            self.graph[id].state = State::OnWire;
            self.team.on_wire += 1;
            let grant = self.team.stamp(vertex, Kind::Grant, Header { landing, ..header });
            return self.effects.send(peer, &grant, &[]);
        }
        let channel = self.team.channels.open(vertex);
        let key = Key::of(&header);
        if let Some((early, cell)) = take(&mut channel.early, |(early, _)| Key::of(early) == key) {
            channel.owed += 1;
            self.pool.return_cell(cell);
            if self.accepts(id, &early) {
                self.effects.copy_now(cell, self.graph[id].place, early.bytes);
                self.finish(id);
            }
        } else {
            channel.recvs.push_back((key, id));
        }
        self.top_up(vertex);
    }

    /// Whether a message with the right key is what the receive wants. If not, the team fails, now or soon.
    #[inline]
    fn accepts(&mut self, id: NodeId, header: &Header) -> bool {
        let node = &self.graph[id];
        let Step::Recv { from, ranks } = node.step else { return false };
        if header.extent != from.extent {
            let values = [header.extent, from.extent];
            self.fail(Fault::Mismatch { operation: node.operation, field: Field::Bytes, ranks, values });
            return false;
        }
        header.bytes == node.bytes && header.signature == self.team.operation(node.operation).wire
    }

    /// Makes sure that the peer can send every small message that is awaited.
    #[inline]
    fn top_up(&mut self, vertex: u32) {
        let channel = self.team.channels.open(vertex);
        if channel.lent > CREDITS / 2 || self.team.fault.is_some() {
            return;
        }
        if !channel.has_cells && self.pool.promise_cells(CREDITS.into()) {
            (channel.has_cells, channel.owed) = (true, CREDITS);
        }
        if channel.owed > 0 {
            self.send_message(vertex, Kind::Credit, Header::default(), &[]);
        } else if channel.lent == 0 {
            // No eager message is in flight, so each of these will be answered.
            for index in 0..channel.recvs.len() {
                let (_, id) = self.team.channels.open(vertex).recvs[index];
                if std::mem::replace(&mut self.graph[id].state, State::Granted) != State::Granted {
                    let grant = self.team.describe(self.graph, id);
                    let grant = self.team.stamp(vertex, Kind::Grant, grant);
                    self.effects.send(self.team.peer(vertex), &grant, &[]);
                }
            }
        }
    }

    /// Handles a message from the vertex that its header names. `payload` is as long as the header says.
    #[inline]
    pub fn receive(&mut self, header: &Header, payload: &[u8]) {
        let vertex = header.from;
        match Kind::from_repr(header.kind) {
            Some(Kind::Control) => self.receive_control(header, payload),
            Some(Kind::Gone) => self.peer_left(header, payload),
            _ if self.team.fault.is_some() => {}
            Some(Kind::Grant) => self.receive_grant(header),
            Some(kind @ (Kind::Eager | Kind::Granted)) if is_small(header.bytes) => {
                self.receive_data(kind, header, payload)
            }
            Some(Kind::Credit) => {}
            _ => self.fail_on_protocol(vertex),
        }
        self.receive_credits(header);
    }

    #[inline]
    fn receive_grant(&mut self, grant: &Header) {
        let channel = self.team.channels.open(grant.from);
        if !self.team.held
            && let Some((_, id)) = take(&mut channel.sends, |(key, _)| *key == Key::of(grant))
        {
            self.answer(id, grant);
        } else if channel.grants.len() < MAX_GRANTS {
            channel.grants.push_back(*grant);
        } else {
            self.fail_on_protocol(grant.from);
        }
    }

    #[inline]
    fn receive_data(&mut self, kind: Kind, header: &Header, payload: &[u8]) {
        let channel = self.team.channels.open(header.from);
        let spent = u8::from(kind == Kind::Eager);
        let Some(lent) = channel.lent.checked_sub(spent) else { return self.fail_on_protocol(header.from) };
        channel.lent = lent;
        if let Some((_, id)) = take(&mut channel.recvs, |(key, _)| *key == Key::of(header)) {
            channel.owed += spent;
            if self.accepts(id, header) {
                self.effects.write(self.graph[id].place, payload);
                self.finish(id);
            }
        } else if kind == Kind::Eager {
            let cell = self.pool.take_cell();
            self.effects.write(cell, payload);
            channel.early.push_back((*header, cell));
        }
        self.top_up(header.from);
    }

    #[inline]
    fn receive_credits(&mut self, header: &Header) {
        if header.credits == 0 || self.team.fault.is_some() {
            return;
        }
        let channel = self.team.channels.open(header.from);
        channel.credits = channel.credits.saturating_add(header.credits);
        loop {
            let channel = self.team.channels.open(header.from);
            let waiting = (channel.credits > 0 && !self.team.held)
                .then(|| take(&mut channel.sends, |&(_, id)| is_small(self.graph[id].bytes)));
            let Some((_, id)) = waiting.flatten() else { return };
            channel.credits -= 1;
            let message = self.team.describe(self.graph, id);
            self.send_small(id, header.from, Kind::Eager, message);
        }
    }

    /// Handles a put that has filled the place of receive `id`.
    #[inline]
    pub fn landed(&mut self, id: NodeId, header: &Header) {
        let Step::Recv { from, .. } = self.graph[id].step else {
            unreachable!("ticket {id} expected nothing")
        };
        self.graph[id].state = State::Waiting;
        self.team.on_wire -= 1;
        if self.team.fault.is_some() {
            return self.wind_down();
        }
        let wanted = self.team.describe(self.graph, id);
        let identity = |h: &Header| (Key::of(h), h.signature, h.bytes);
        if identity(header) != identity(&wanted) || header.from != from.vertex {
            return self.fail_on_protocol(from.vertex);
        }
        self.finish(id);
        self.receive_credits(header);
    }

    /// Acts on the grants and the credits that came while the team was held.
    pub(super) fn resume_channels(&mut self) {
        for index in 0..self.team.channels.0.len() {
            let channel = &mut self.team.channels.0[index];
            let (from, credits) = (channel.vertex, std::mem::take(&mut channel.credits));
            std::mem::take(&mut channel.grants).iter().for_each(|grant| self.receive_grant(grant));
            self.receive_credits(&Header { from, credits, ..Header::default() });
        }
    }

    /// Gives back the cells of every channel, and forgets what waits in them.
    pub(super) fn clear_channels(&mut self) {
        for channel in &mut self.team.channels.0 {
            channel.early.iter().for_each(|&(_, cell)| self.pool.return_cell(cell));
            self.pool.release_cells(if channel.has_cells { CREDITS.into() } else { 0 });
            let Channel { vertex, peer_is_done, peer_is_gone, .. } = *channel;
            *channel = Channel { vertex, peer_is_done, peer_is_gone, ..Channel::default() };
        }
    }
}
