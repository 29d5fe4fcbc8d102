//! Gather and scatter along a binomial tree, in packets.
//!
//! A subtree is a run of consecutive nodes in the ring that starts at the root's node. So its blocks are one
//! slice of its parent's packet.

use outboard_proto::Collective;

use super::knomial::Knomial;
use super::packet::{Pack, Packet};
use super::tables::{Blocks, reject_lengths};
use super::tree::{RingRange, TreeLinks};
use super::{Cursor, ScheduleContext};
use crate::Side;
use crate::ids::{LocalRank, Node};
use crate::round::Round;

fn ring_from_root(context: &ScheduleContext<'_>) -> RingRange {
    RingRange { first: 0, size: context.layout.node_count(), leader: context.root_node().0 }
}

pub(super) fn links(context: &ScheduleContext<'_>) -> TreeLinks {
    let mut links = TreeLinks::default();
    links.add(&Knomial(2), ring_from_root(context), context.node.0, Node);
    links
}

/// The bytes of the packet that belong to the subtree of `node`, if any block does.
fn subtree(context: &ScheduleContext<'_>, packet: &Packet<'_>, node: Node) -> Option<u32> {
    let (position, node_count) = (ring_from_root(context).position(node.0), context.layout.node_count());
    let subtree_size = if position == 0 { node_count } else { 1 << position.trailing_zeros() };
    packet.bytes_of_nodes(node, subtree_size.min(node_count - position))
}

/// Before the first packet, compares each local rank's buffer with what the root's table says of it.
fn check_lengths(context: &ScheduleContext<'_>, cursor: &Cursor, round: &mut Round<'_>) {
    let (collective, root) = (context.signature.collective, context.root());
    if !collective.is_vector() || (cursor.item, cursor.chunk) != (0, 0) {
        return;
    }
    let side = if collective == Collective::Gatherv { Side::Input } else { Side::Output };
    for (local, &rank) in LocalRank::counting().zip(context.ranks()) {
        let (own, roots) = (
            round.buffer_bytes(local, side),
            Blocks::new(context).outgoing(round, LocalRank::FIRST, rank).bytes,
        );
        match side {
            _ if own == roots => {}
            Side::Input => reject_lengths(round, [rank, root], [own, roots]),
            _ => reject_lengths(round, [root, rank], [roots, own]),
        }
    }
}

pub(super) fn gather(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    check_lengths(context, cursor, round);
    let (packet, links) = (Packet::new(context, cursor, round), links(context));
    if subtree(context, &packet, context.node).is_none() {
        return packet.advance(cursor, false);
    }
    let mut pack = Pack::default();
    if packet.bytes_of_nodes(context.node, 1).is_some() {
        pack.add(round, |round| packet.own().fetch(round));
    }
    for &child in links.children.iter().rev() {
        if let Some(bytes) = subtree(context, &packet, child) {
            pack.add(round, |round| round.recv(child, packet.tag, bytes));
        }
    }
    let value = pack.end(round);
    match links.parent {
        Some(parent) => round.send(value, parent, packet.tag),
        None => packet.all(round, context.layout.local_rank(context.root())).store(round, value),
    }
    packet.advance(cursor, true)
}

pub(super) fn scatter(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    check_lengths(context, cursor, round);
    let (packet, links) = (Packet::new(context, cursor, round), links(context));
    let Some(mut end) = subtree(context, &packet, context.node) else { return packet.advance(cursor, false) };
    let value = match links.parent {
        Some(parent) => round.recv(parent, packet.tag, end),
        None => packet.all(round, context.layout.local_rank(context.root())).fetch(round),
    };
    for &child in &links.children {
        if let Some(bytes) = subtree(context, &packet, child) {
            end -= bytes;
            round.send(value.slice(end, bytes), child, packet.tag);
        }
    }
    packet.own().store(round, value);
    packet.advance(cursor, true)
}
