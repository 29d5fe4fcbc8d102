//! Does what the engine asks.

use std::sync::Arc;

use outboard_engine::{Answer, Effects, Layout, Outcome, Peer, Place, Side, TeamKey, Ticket};
use outboard_kernels::Reduction;
use outboard_proto::{Completion, Fault, Header, INLINE_BYTES, Landing, MESSAGE_BYTES, ShrinkReport, Status};
use slab::Slab;
use zerocopy::IntoBytes;

use crate::Stats;
use crate::clients::Client;
use crate::memory::Memory;
use crate::teams::Teams;
use crate::wire::Wire;
use crate::workers::Workers;

/// All of a driver that the engine acts on. Whatever uses memory is dropped before it.
pub(crate) struct Io {
    pub workers: Workers,
    pub wire: Wire,
    pub clients: Slab<Client>,
    pub teams: Teams,
    pub memory: Memory,
    /// Open requests of teams that have other vertices.
    pub requests_on_fabric: usize,
    pub stats: Stats,
    /// Holds a message's payload on its way out.
    pub outgoing: Box<[u8; MESSAGE_BYTES]>,
}

impl Io {
    /// Ends a call on a team with `body`, of at most `INLINE_BYTES`.
    pub fn reply(&mut self, number: u32, body: &[u8]) {
        let request = self.memory.request(number);
        request.inline_mut(Side::Output)[..body.len()].copy_from_slice(body);
        request.inline_output = Some(body.len());
        self.complete(number, Ok(()));
    }
}

impl Effects for Io {
    #[inline]
    fn copy(&mut self, ticket: Ticket, from: Place, to: Place, bytes: u32) -> Outcome {
        match self.memory.copy(from, to, bytes as usize) {
            Ok(job) => self.workers.run(ticket, job),
            Err(copy) => self.clients[copy.client].start_copy(ticket, copy),
        }
    }

    #[inline]
    fn copy_now(&mut self, from: Place, to: Place, bytes: u32) {
        let job = self.memory.copy(from, to, bytes as usize).ok().expect("both places are local");
        job.run();
    }

    #[inline]
    fn reduce(
        &mut self,
        ticket: Ticket,
        how: &Reduction,
        inputs: &[Place],
        outputs: &[Place],
        elements: u32,
    ) -> Outcome {
        self.workers.run(ticket, self.memory.reduce(how, inputs, outputs, elements as usize))
    }

    fn read(&mut self, from: Place, into: &mut [u8]) {
        self.memory.read(from, into);
    }

    #[inline]
    fn write(&mut self, to: Place, bytes: &[u8]) {
        self.memory.write(to, bytes);
    }

    #[inline]
    fn send(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        let route = self.teams.route(to, &mut self.wire);
        self.wire.fabric(route).send(route.peer, header, payload);
    }

    #[inline]
    fn send_from(&mut self, to: Peer, header: &Header, from: Place) {
        let route = self.teams.route(to, &mut self.wire);
        let payload = &mut self.outgoing[..header.bytes as usize];
        self.memory.read(from, payload);
        self.stats.bytes_sent += u64::from(header.bytes);
        self.wire.fabric(route).send(route.peer, header, payload);
    }

    #[inline]
    fn expect(&mut self, from: Peer, ticket: Ticket, into: Place, bytes: u32) -> Landing {
        let route = self.teams.route(from, &mut self.wire);
        self.wire.open_ticket(ticket, route);
        self.memory.expect(self.wire.fabric(route), route.peer, ticket, into, bytes as usize)
    }

    #[inline]
    fn put(&mut self, to: Peer, ticket: Ticket, header: &Header, from: Place) {
        let route = self.teams.route(to, &mut self.wire);
        self.wire.open_ticket(ticket, route);
        self.stats.bytes_sent += u64::from(header.bytes);
        self.memory.put(self.wire.fabric(route), route.peer, ticket, header, from);
    }

    fn withdraw(&mut self, _peer: Peer, ticket: Ticket, peer_is_done: bool) -> bool {
        self.wire.withdraw(ticket, peer_is_done)
    }

    #[inline]
    fn complete(&mut self, number: u32, result: Result<(), &Fault>) {
        let request = self.memory.request(number);
        let (client, head) = (request.client, request.head);
        self.requests_on_fabric -= usize::from(request.uses_fabric);
        let mut encoded;
        let (status, body) = match result {
            Ok(()) => {
                self.stats.requests_done += 1;
                let bytes = request.inline_output.unwrap_or(0);
                (Status::Done, &request.inline_mut(Side::Output)[..bytes])
            }
            Err(fault) => {
                self.stats.requests_failed += 1;
                encoded = [0; INLINE_BYTES];
                (Status::Failed, fault.encode(&mut encoded))
            }
        };
        self.clients[client].complete(&Completion {
            slot: head.slot,
            generation: head.generation,
            status,
            body,
        });
        self.memory.close(number);
    }

    fn answer(&mut self, number: u32, answer: Answer) {
        match answer {
            Answer::Quiesced(report) => self.reply(number, report.as_bytes()),
            Answer::Shrunk { team, rank, local } => {
                let (id, seat) = self.teams.seat(team, rank, local);
                let handle = self.clients[self.memory.request(number).client].seats.insert(seat) as u32;
                self.reply(number, ShrinkReport { id, handle, rank }.as_bytes());
            }
        }
    }

    fn shrunk(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, vertex: u32) {
        self.teams.add_heir(old, new, layout, vertex);
    }

    fn removed(&mut self, team: TeamKey) {
        self.teams.remove(team, &mut self.wire);
    }
}
