//! Carries out the engine's `Effects` on real memory, links and fabrics.

use std::sync::Arc;

use outboard_engine::connections::{ConnectedEffects, ConnectionTable, Fabrics};
use outboard_engine::{
    CallResult, Effects, Layout, Node, Outcome, Peer, Place, RequestId, Side, TeamKey, WorkRequestId,
};
use outboard_kernels::Reduction;
use outboard_proto::{
    Completion, CompletionStatus, Fault, Header, INLINE_BYTES, MESSAGE_BYTES, RemoteDescriptor, ShrinkReport,
};
use slab::Slab;
use zerocopy::IntoBytes;

use crate::Stats;
use crate::clients::AttachedClient;
use crate::fabrics::FabricSet;
use crate::memory::{CopyPlan, DriverMemory};
use crate::process_copies::ProcessCopies;
use crate::teams::TeamTable;
use crate::workers::Workers;

/// The parts of a driver that the engine acts on.
///
/// The order of the fields matters: the workers, fabrics and clients hold pointers into `memory`, so they must be
/// dropped before it.
pub(crate) struct Io {
    pub workers: Workers,
    pub process_copies: ProcessCopies,
    pub fabrics: FabricSet,
    pub clients: Slab<AttachedClient>,
    pub memory: DriverMemory,
    pub connections: ConnectionTable,
    pub teams: TeamTable,
    /// The number of open requests whose teams have other nodes. While there are any, every turn polls the fabrics.
    pub requests_on_fabric: usize,
    pub stats: Stats,
    /// Holds the payload of a message between its source and the fabric's queue.
    pub send_buffer: Box<[u8; MESSAGE_BYTES]>,
}

impl Io {
    /// Completes a request that is not a collective, and gives it `body`, of at most `INLINE_BYTES`, as its result.
    pub fn reply(&mut self, request_id: RequestId, body: &[u8]) {
        let request = self.memory.request(request_id);
        request.inline_mut(Side::Output)[..body.len()].copy_from_slice(body);
        request.inline_output_bytes = Some(body.len());
        self.complete(request_id, Ok(()));
    }
}

impl ConnectedEffects for Io {
    #[inline]
    fn with_connections<T>(&mut self, act: impl FnOnce(&mut ConnectionTable, &mut dyn Fabrics) -> T) -> T {
        act(&mut self.connections, &mut self.fabrics)
    }
}

impl Effects for Io {
    #[inline]
    fn copy(&mut self, work_id: WorkRequestId, from: Place, to: Place, bytes: u32) -> Outcome {
        match self.memory.plan_copy(from, to, bytes as usize) {
            CopyPlan::Cpu(job) if job.may_block() && self.process_copies.is_enabled => {
                let client = self.memory.remote_client(from).or_else(|| self.memory.remote_client(to));
                job.defer(
                    work_id,
                    client.expect("one side is remote"),
                    &mut self.workers,
                    &mut self.process_copies,
                )
            }
            CopyPlan::Cpu(job) => job.start(work_id, &mut self.workers),
            CopyPlan::Device(copy) => self.clients[copy.client].start_copy(work_id, copy),
            CopyPlan::Loopback => self.copy_over_loopback(work_id, from, to, bytes),
        }
    }

    #[inline]
    fn copy_now(&mut self, from: Place, to: Place, bytes: u32) {
        let CopyPlan::Cpu(job) = self.memory.plan_copy(from, to, bytes as usize) else {
            unreachable!("both places are local");
        };
        job.run();
    }

    #[inline]
    fn reduce(
        &mut self,
        work_id: WorkRequestId,
        how: &Reduction,
        inputs: &[Place],
        outputs: &[Place],
        elements: u32,
    ) -> Outcome {
        self.memory.plan_reduction(how, inputs, outputs, elements as usize).start(work_id, &mut self.workers)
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
        let connection = self.connections.route(to, &mut self.fabrics);
        self.fabrics.send(connection, header, payload);
    }

    fn send_unmonitored(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        self.connections.send_unmonitored(to, header, payload, &mut self.fabrics);
    }

    fn forget_connections(&mut self, team: TeamKey) {
        self.connections.forget_routes(team, &mut self.fabrics);
    }

    #[inline]
    fn send_from(&mut self, to: Peer, header: &Header, from: Place) {
        let connection = self.connections.route(to, &mut self.fabrics);
        let payload = &mut self.send_buffer[..header.bytes as usize];
        self.memory.read(from, payload);
        self.stats.bytes_sent += u64::from(header.bytes);
        self.fabrics.send(connection, header, payload);
    }

    #[inline]
    fn is_direct(&mut self, peer: Peer, place: Place) -> bool {
        self.prepare_direct(peer, place)
    }

    fn fence(&mut self, team: TeamKey) -> bool {
        self.fence_team(team)
    }

    #[inline]
    fn post_receive(
        &mut self,
        from: Peer,
        work_id: WorkRequestId,
        into: Place,
        bytes: u32,
    ) -> RemoteDescriptor {
        let connection = self.connections.start_transfer(from, work_id, &mut self.fabrics);
        let (fabric, peer) = self.fabrics.endpoint(connection);
        self.memory.post_receive(fabric, peer, work_id, into, bytes as usize)
    }

    #[inline]
    fn put(&mut self, to: Peer, work_id: WorkRequestId, header: &Header, from: Place) {
        let connection = self.connections.start_transfer(to, work_id, &mut self.fabrics);
        let (fabric, peer) = self.fabrics.endpoint(connection);
        self.stats.bytes_sent += u64::from(header.bytes);
        self.memory.put(fabric, peer, work_id, header, from);
    }

    fn cancel(&mut self, _peer: Peer, work_id: WorkRequestId, peer_is_done: bool) -> bool {
        self.connections.cancel_transfer(work_id, peer_is_done, &mut self.fabrics)
    }

    #[inline]
    fn complete(&mut self, request_id: RequestId, result: Result<(), &Fault>) {
        let request = self.memory.request(request_id);
        let (client, head) = (request.client, request.head);
        self.requests_on_fabric -= usize::from(request.uses_fabric);
        let mut encoded;
        let (status, body) = match result {
            Ok(()) => {
                self.stats.requests_done += Stats::weight(&head);
                let bytes = request.inline_output_bytes.unwrap_or(0);
                (CompletionStatus::Done, &request.inline_mut(Side::Output)[..bytes])
            }
            Err(fault) => {
                self.stats.requests_failed += Stats::weight(&head);
                encoded = [0; INLINE_BYTES];
                let body = match *fault {
                    // The first release's library cannot decode this fault.
                    Fault::HandoverFailed { agent } if !self.clients[client].follows_handovers => {
                        Fault::AgentDied { agent, ranks: Default::default() }.encode(&mut encoded)
                    }
                    _ => fault.encode(&mut encoded),
                };
                (CompletionStatus::Failed, body)
            }
        };
        let client = &mut self.clients[client];
        client.teams.on_completion(head.team, request_id);
        client.complete(&Completion { slot: head.slot, generation: head.generation, status, body });
        self.memory.close(request_id);
    }

    fn complete_call(&mut self, request_id: RequestId, answer: CallResult) {
        match answer {
            CallResult::Quiesced(report) => self.reply(request_id, report.as_bytes()),
            CallResult::Shrunk { team, rank, local } => {
                let client = &mut self.clients[self.memory.request(request_id).client];
                let handle = client.teams.insert(self.teams.membership(team, rank, local));
                let id = self.teams.spec(team).id.0;
                self.reply(request_id, ShrinkReport { id, handle, rank: rank.0 }.as_bytes());
            }
        }
    }

    fn shrunk(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, node: Node) {
        self.teams.insert_shrunk(old, new, layout.clone());
        self.connections.add_shrunk_team(old, new, layout, node);
    }

    fn removed(&mut self, team: TeamKey) {
        self.close_direct_path(team);
        self.teams.remove(team);
        self.connections.remove_team(team, &mut self.fabrics);
    }
}
