//! The open puts and expects of one fabric.

use outboard_proto::{Header, Landing};

use crate::Span;
use crate::fabric::PeerId;

#[derive(Clone, Copy)]
pub(super) enum Ticket {
    /// `generation` travels as the landing's address, and tells this use of the number from earlier ones.
    Expect {
        peer: PeerId,
        into: Span,
        generation: u64,
        /// Whether the data of a lent put is in place.
        is_filled: bool,
    },
    Put {
        peer: PeerId,
    },
}

#[derive(Default)]
pub(super) struct Tickets {
    open: Vec<Option<Ticket>>,
    /// The number of open expects, by peer.
    expects: Vec<u32>,
    generation: u64,
}

impl Tickets {
    pub fn expect(&mut self, peer: PeerId, ticket: u32, into: Span) -> Landing {
        self.generation += 1;
        *entry(&mut self.expects, peer.0) += 1;
        *entry(&mut self.open, ticket) =
            Some(Ticket::Expect { peer, into, generation: self.generation, is_filled: false });
        Landing { address: self.generation, key: 0, ticket }
    }

    pub fn put(&mut self, peer: PeerId, ticket: u32) {
        *entry(&mut self.open, ticket) = Some(Ticket::Put { peer });
    }

    pub fn expects_from(&self, peer: PeerId) -> bool {
        self.expects.get(peer.0 as usize).is_some_and(|&count| count > 0)
    }

    /// Where a put from `from` goes, if it is exactly what was granted.
    pub fn landing(&self, from: PeerId, header: &Header) -> Option<Span> {
        let Ticket::Expect { peer, into, generation, .. } =
            (*self.open.get(header.landing.ticket as usize)?)?
        else {
            return None;
        };
        (peer == from && generation == header.landing.address && into.len() == header.bytes as usize)
            .then_some(into)
    }

    /// Whether the data for an open expect has arrived, to be read or set.
    pub fn is_filled(&mut self, ticket: u32) -> &mut bool {
        match &mut self.open[ticket as usize] {
            Some(Ticket::Expect { is_filled, .. }) => is_filled,
            _ => unreachable!("the put has a landing"),
        }
    }

    pub fn close(&mut self, ticket: u32) -> Option<Ticket> {
        let closed = self.open.get_mut(ticket as usize)?.take();
        if let Some(Ticket::Expect { peer, .. }) = closed {
            self.expects[peer.0 as usize] -= 1;
        }
        closed
    }

    pub fn close_all(&mut self, lost: PeerId) {
        for ticket in &mut self.open {
            ticket.take_if(|(Ticket::Expect { peer, .. } | Ticket::Put { peer })| *peer == lost);
        }
        *entry(&mut self.expects, lost.0) = 0;
    }
}

fn entry<T: Default>(list: &mut Vec<T>, index: u32) -> &mut T {
    if list.len() <= index as usize {
        list.resize_with(index as usize + 1, T::default);
    }
    &mut list[index as usize]
}
