//! Gather and scatter along a binomial tree, in packets.
//!
//! A subtree is a run of vertices round the circle from the root, so its blocks are one slice of its parent's.

use outboard_proto::Collective;

use super::knomial::Knomial;
use super::packet::{Pack, Packet};
use super::tables::{Blocks, reject_lengths};
use super::tree::{Circle, Links};
use super::{Cursor, Shape};
use crate::Side;
use crate::round::Round;

fn circle(shape: &Shape<'_>) -> Circle {
    Circle { first: 0, size: shape.layout.vertices(), leader: shape.root_vertex() }
}

pub(super) fn links(shape: &Shape<'_>) -> Links {
    let mut links = Links::default();
    links.add(&Knomial(2), circle(shape), shape.vertex, |vertex| vertex);
    links
}

/// The bytes of the packet that belong to the subtree of `vertex`, if any block does.
fn subtree(shape: &Shape<'_>, packet: &Packet<'_>, vertex: u32) -> Option<u32> {
    let (position, vertices) = (circle(shape).position(vertex), shape.layout.vertices());
    let reach = if position == 0 { vertices } else { 1 << position.trailing_zeros() };
    packet.share(vertex, reach.min(vertices - position))
}

/// Before the first packet, compares each local rank's buffer with what the root's table says of it.
fn check_lengths(shape: &Shape<'_>, cursor: &Cursor, round: &mut Round<'_>) {
    let (collective, root) = (shape.signature.collective, shape.signature.root);
    if !collective.is_vector() || (cursor.item, cursor.chunk) != (0, 0) {
        return;
    }
    let side = if collective == Collective::Gatherv { Side::Input } else { Side::Output };
    for (local, &rank) in (0..).zip(shape.ranks()) {
        let (own, roots) =
            (round.buffer_bytes(local, side), Blocks::new(shape).outgoing(round, 0, rank).bytes);
        match side {
            _ if own == roots => {}
            Side::Input => reject_lengths(round, [rank, root], [own, roots]),
            _ => reject_lengths(round, [root, rank], [roots, own]),
        }
    }
}

pub(super) fn gather(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    check_lengths(shape, cursor, round);
    let (packet, links) = (Packet::new(shape, cursor, round), links(shape));
    if subtree(shape, &packet, shape.vertex).is_none() {
        return packet.advance(cursor, false);
    }
    let mut pack = Pack::default();
    if packet.share(shape.vertex, 1).is_some() {
        pack.add(round, |round| packet.own().fetch(round));
    }
    for &child in links.children.iter().rev() {
        if let Some(bytes) = subtree(shape, &packet, child) {
            pack.add(round, |round| round.recv(child, packet.tag, bytes));
        }
    }
    let value = pack.end(round);
    match links.parent {
        Some(parent) => round.send(value, parent, packet.tag),
        None => packet.all(round, shape.layout.local_of(shape.signature.root)).store(round, value),
    }
    packet.advance(cursor, true)
}

pub(super) fn scatter(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    check_lengths(shape, cursor, round);
    let (packet, links) = (Packet::new(shape, cursor, round), links(shape));
    let Some(mut end) = subtree(shape, &packet, shape.vertex) else { return packet.advance(cursor, false) };
    let value = match links.parent {
        Some(parent) => round.recv(parent, packet.tag, end),
        None => packet.all(round, shape.layout.local_of(shape.signature.root)).fetch(round),
    };
    for &child in &links.children {
        if let Some(bytes) = subtree(shape, &packet, child) {
            end -= bytes;
            round.send(value.slice(end, bytes), child, packet.tag);
        }
    }
    packet.own().store(round, value);
    packet.advance(cursor, true)
}
