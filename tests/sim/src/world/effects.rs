//! Does what an engine asks, and fails the test if it asks what the contract of `Effects` forbids.

use std::sync::Arc;

use outboard_engine::connections::{ConnectedEffects, ConnectionTable, Fabrics};
use outboard_engine::{
    Access, CallResult, Effects, Layout, MAX_OUTPUTS, Node, Outcome, Peer, Place, Rank, RequestId, Space,
    TeamKey, WorkRequestId,
};
use outboard_kernels::{Reduction, reduce_slices};
use outboard_proto::{Fault, Header, MESSAGE_BYTES, RemoteDescriptor, TeamId, TeamSpec};

use super::agent::SimAgent;
use super::network::{SimFrame, SimPut, SimReceive};
use super::{SimEvent, TeamReply};
use crate::{Work, WorkTimes};

/// A copy or a reduction. It takes all its inputs at one moment, and gives all its outputs at another.
pub(super) struct PendingWork {
    pub work_id: WorkRequestId,
    pub times: Option<WorkTimes>,
    how: Option<Reduction>,
    inputs: Vec<(Place, usize)>,
    outputs: Vec<Place>,
    output_bytes: usize,
    result: Vec<u8>,
}

impl SimAgent<'_> {
    fn take(&mut self, place: Place, bytes: usize) -> Vec<u8> {
        self.env.memory.read(self.id, place, bytes).to_vec()
    }

    fn assert_local(&self, place: Place) {
        assert!(self.env.memory.is_local(place), "agent {}: {place:?} is not local", self.id);
    }

    pub fn takes_any_memory(&self) -> bool {
        self.env.agents[self.id as usize].setup.fabric_takes_any_memory
    }

    /// Checks that the fabric reaches `place` for `peer`, and returns whether it does so on the direct path.
    fn assert_fabric_reaches(&mut self, peer: Peer, place: Place, bytes: u32) -> bool {
        self.env.memory.locate(self.id, place, bytes as usize);
        if self.takes_any_memory() {
            self.assert_local(place);
        } else {
            self.assert_direct(peer, place);
        }
        place.space != Space::Pool && !self.takes_any_memory()
    }

    /// Tells the connection table of a put or a receive, and returns the agent at the other end.
    fn start_transfer(&mut self, peer: Peer, work_id: WorkRequestId) -> u32 {
        let (connections, mut fabric) = self.split();
        let connection = connections.start_transfer(peer, work_id, &mut fabric);
        fabric.connect(connection)
    }

    /// The work of a copy, or `None` if the two places are the same memory.
    fn plan_copy(
        &mut self,
        work_id: WorkRequestId,
        from: Place,
        to: Place,
        bytes: u32,
    ) -> Option<PendingWork> {
        let bytes = bytes as usize;
        let [source, target] = [from, to].map(|place| self.env.memory.locate(self.id, place, bytes));
        assert!(source.is_same_or_apart(&target), "a copy from {from:?} overlaps {to:?}");
        (source != target).then(|| {
            self.env.counters.copied_bytes += bytes as u64;
            let (inputs, outputs) = (vec![(from, bytes)], vec![to]);
            PendingWork {
                work_id,
                times: None,
                how: None,
                inputs,
                outputs,
                output_bytes: bytes,
                result: Vec::new(),
            }
        })
    }

    fn start(&mut self, mut pending: PendingWork, work: Work) -> Outcome {
        pending.times = self.env.timing.work(self.id, self.env.queue.now, work);
        let Some(times) = pending.times else {
            self.run_now(pending);
            return Outcome::Done;
        };
        self.env.queue.schedule(times.reads, (self.id, SimEvent::WorkReads(pending)));
        Outcome::Pending
    }

    fn run_now(&mut self, mut pending: PendingWork) {
        self.read_inputs(&mut pending);
        self.write_outputs(&pending);
    }

    pub fn read_inputs(&mut self, pending: &mut PendingWork) {
        let mut inputs: Vec<Vec<u8>> =
            pending.inputs.iter().map(|&(place, bytes)| self.take(place, bytes)).collect();
        match pending.how {
            Some(how) if !self.env.memory.has_no_data => {
                pending.result = vec![0; pending.output_bytes];
                reduce_slices(
                    &how,
                    &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                    &mut pending.result,
                );
            }
            _ => pending.result = inputs.swap_remove(0),
        }
    }

    pub fn write_outputs(&mut self, pending: &PendingWork) {
        for &output in &pending.outputs {
            self.env.memory.write(self.id, output, pending.output_bytes, &pending.result);
        }
    }

    pub fn end(&mut self, id: u32, result: Result<(), Fault>) {
        let request = &mut self.env.memory.requests[id as usize];
        assert!(request.agent == self.id && request.ended.is_none(), "a request ended twice or elsewhere");
        request.ended = Some((self.env.queue.now, result));
        self.env.ended.push_back(id);
    }
}

impl ConnectedEffects for SimAgent<'_> {
    fn with_connections<T>(&mut self, act: impl FnOnce(&mut ConnectionTable, &mut dyn Fabrics) -> T) -> T {
        let (connections, mut fabric) = self.split();
        act(connections, &mut fabric)
    }
}

impl Effects for SimAgent<'_> {
    fn copy(&mut self, work_id: WorkRequestId, from: Place, to: Place, bytes: u32) -> Outcome {
        if let (Space::Host(request, _), [Some(Access::Device), Some(Access::Device)]) =
            (from.space, [from, to].map(|place| self.env.memory.access(place)))
        {
            let team = self.env.memory.requests[request.index()].team;
            let team = self.driver().key(team);
            let own = Peer { team, node: self.connections.position(team).1 };
            [from, to].into_iter().for_each(|place| self.assert_direct(own, place));
            let pending = self.plan_copy(work_id, from, to, bytes);
            return pending
                .map_or(Outcome::Done, |pending| self.start(pending, Work::Loopback(bytes.into())));
        }
        let memory = &self.env.memory;
        for (one, other) in [(from, to), (to, from)] {
            let reachable = match memory.access(one) {
                Some(Access::Device) => other.space == Space::Pool,
                Some(Access::Copied) => memory.is_local(other),
                _ => true,
            };
            assert!(reachable, "agent {} cannot copy between {one:?} and {other:?}", self.id);
        }
        let work =
            if to.space == Space::Pool { Work::Fetch(bytes.into()) } else { Work::Store(bytes.into()) };
        self.plan_copy(work_id, from, to, bytes).map_or(Outcome::Done, |pending| self.start(pending, work))
    }

    fn copy_now(&mut self, from: Place, to: Place, bytes: u32) {
        self.assert_local(from);
        self.assert_local(to);
        if let Some(pending) = self.plan_copy(WorkRequestId(0), from, to, bytes) {
            self.run_now(pending);
        }
    }

    fn reduce(
        &mut self,
        work_id: WorkRequestId,
        how: &Reduction,
        inputs: &[Place],
        outputs: &[Place],
        elements: u32,
    ) -> Outcome {
        assert!((1..=MAX_OUTPUTS).contains(&outputs.len()));
        inputs.iter().chain(outputs).for_each(|&place| self.assert_local(place));
        let output_bytes = elements as usize * how.output_bytes();
        let inputs: Vec<_> =
            (0..).zip(inputs).map(|(i, &place)| (place, elements as usize * how.input_bytes(i))).collect();
        for &output in outputs {
            let locate = |place: Place, bytes: usize| self.env.memory.locate(self.id, place, bytes);
            let fits = |&(input, bytes): &(Place, usize)| {
                locate(input, bytes).is_same_or_apart(&locate(output, output_bytes))
            };
            assert!(inputs.iter().all(fits), "a reduction's output {output:?} overlaps part of an input");
        }
        let touched = inputs.iter().map(|input| input.1).sum::<usize>() + outputs.len() * output_bytes;
        self.env.counters.reductions += 1;
        let outputs = outputs.to_vec();
        let pending = PendingWork {
            work_id,
            times: None,
            how: Some(*how),
            inputs,
            outputs,
            output_bytes,
            result: Vec::new(),
        };
        self.start(pending, Work::Reduce(touched as u64))
    }

    fn read(&mut self, from: Place, into: &mut [u8]) {
        self.assert_local(from);
        into.copy_from_slice(self.env.memory.read(self.id, from, into.len()));
    }

    fn write(&mut self, to: Place, bytes: &[u8]) {
        self.assert_local(to);
        self.env.memory.write(self.id, to, bytes.len(), bytes);
    }

    fn send(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        assert!(payload.len() == header.payload_bytes() && payload.len() <= MESSAGE_BYTES);
        let (connections, mut fabric) = self.split();
        let connection = connections.route(to, &mut fabric);
        fabric.send(connection, header, payload);
    }

    fn send_unmonitored(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        self.with_connections(|connections, fabric| {
            connections.send_unmonitored(to, header, payload, fabric)
        });
    }

    fn forget_connections(&mut self, team: TeamKey) {
        self.with_connections(|connections, fabric| connections.forget_routes(team, fabric));
    }

    fn send_from(&mut self, to: Peer, header: &Header, from: Place) {
        self.assert_local(from);
        let mut payload = self.take(from, header.payload_bytes());
        payload.resize(header.payload_bytes(), 0);
        self.send(to, header, &payload);
    }

    fn is_direct(&mut self, peer: Peer, place: Place) -> bool {
        self.prepare_direct(peer, place)
    }

    fn fence(&mut self, team: TeamKey) -> bool {
        self.begin_fence(team)
    }

    fn post_receive(
        &mut self,
        from: Peer,
        work_id: WorkRequestId,
        into: Place,
        bytes: u32,
    ) -> RemoteDescriptor {
        let is_direct = self.assert_fabric_reaches(from, into, bytes);
        let receive = SimReceive {
            serial: self.env.network.serial(),
            from: self.start_transfer(from, work_id),
            into,
            bytes,
        };
        let earlier = self.env.network.receives.insert((self.id, work_id), receive);
        assert!(earlier.is_none(), "work request {work_id:?} is in use");
        self.env.direct.granted.extend(is_direct.then_some((receive.serial as u32, into)));
        RemoteDescriptor { address: into.offset, key: receive.serial as u32, work_id }
    }

    fn put(&mut self, to: Peer, work_id: WorkRequestId, header: &Header, from: Place) {
        self.env.counters.puts += 1;
        if self.assert_fabric_reaches(to, from, header.bytes)
            || self.env.direct.granted.contains_key(&header.remote.key)
        {
            self.start_transfer(to, work_id);
            return self.put_direct(to, work_id, header, from);
        }
        let (to, serial) = (self.start_transfer(to, work_id), self.env.network.serial());
        let transit = self.env.timing.transfer(self.id, to, self.env.queue.now, header.bytes.into());
        self.env.queue.schedule(transit.reads, (self.id, SimEvent::PutReads { work_id, serial }));
        self.env.queue.schedule(transit.ends, (self.id, SimEvent::PutEnds { work_id, serial }));
        let frame = SimFrame::new(self.id, to, header);
        let is_held_back = self.takes_any_memory() && self.env.timing.lets_put_be_passed();
        let frame = if is_held_back {
            self.env.network.frames.insert(frame)
        } else {
            self.fabric().transmit(frame, transit.arrives)
        };
        let put =
            SimPut { serial, to, unread: Some((from, frame)), held_back: is_held_back.then_some(frame) };
        assert!(
            self.env.network.puts.insert((self.id, work_id), put).is_none(),
            "work request {work_id:?} is in use"
        );
    }

    fn cancel(&mut self, _peer: Peer, work_id: WorkRequestId, peer_is_done: bool) -> bool {
        let (key, network) = ((self.id, work_id), &self.env.network);
        let is_open = network.receives.contains_key(&key)
            || network.puts.contains_key(&key)
            || self.env.direct.puts.contains_key(&key);
        assert!(is_open, "work request {work_id:?} is not open");
        self.with_connections(|connections, fabric| {
            connections.cancel_transfer(work_id, peer_is_done, fabric)
        })
    }

    fn complete(&mut self, request: RequestId, result: Result<(), &Fault>) {
        self.end(request.0, result.map_err(Fault::clone));
    }

    fn complete_call(&mut self, request: RequestId, answer: CallResult) {
        let reply = match answer {
            CallResult::Quiesced(report) => TeamReply::Quiesced(report),
            CallResult::Shrunk { team, rank: Rank(rank), .. } => {
                let team = self.driver().teams[&team.0];
                self.driver().memberships.insert((team, rank));
                let old = &self.env.memory.requests[request.index()];
                let process = self.env.process_of(old.team, old.rank);
                self.env.processes.insert((team, rank), process);
                TeamReply::Shrunk { team, rank }
            }
        };
        self.env.memory.requests[request.index()].reply = Some(reply);
        self.end(request.0, Ok(()));
    }

    fn layout(&mut self, id: TeamId, describe: impl FnOnce() -> TeamSpec) -> Arc<Layout> {
        let teams = &mut self.env.teams;
        if let Some(known) = teams.iter().find(|team| team.spec().id == id) {
            // Comparing takes time that grows as the square of the team.
            assert!(
                known.node_count() > 100 || *known.spec() == describe(),
                "two agents differ on a shrunk team"
            );
            return known.clone();
        }
        let spec = describe();
        spec.validate().expect("a shrunk team is valid");
        teams.push(Arc::new(Layout::new(spec)));
        teams[teams.len() - 1].clone()
    }

    fn shrunk(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, node: Node) {
        assert_eq!(layout.spec().nodes[node.index()].agent.0, u64::from(self.id));
        let team = self.env.teams.iter().position(|team| Arc::ptr_eq(team, &layout)).expect("it was indexed");
        self.driver().teams.insert(new.0, team);
        self.connections.add_shrunk_team(old, new, layout, node);
    }

    fn removed(&mut self, team: TeamKey) {
        let index = self.driver().teams.remove(&team.0).expect("the team exists");
        self.destroy_pairs(Some(index));
        self.with_connections(|connections, fabric| connections.remove_team(team, fabric));
    }
}
