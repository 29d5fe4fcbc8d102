//! Does what an engine asks, and fails the test if it asks what the contract of `Effects` forbids.

use std::sync::Arc;

use outboard_engine::connections::{ConnectedEffects, ConnectionTable, Fabrics};
use outboard_engine::{
    Access, Answer, Effects, Layout, MAX_OUTPUTS, Outcome, Peer, Place, Space, TeamKey, Ticket,
};
use outboard_kernels::{Reduction, reduce_slices};
use outboard_proto::{Fault, Header, Landing, MESSAGE_BYTES, TeamId, TeamSpec};

use super::agent::Agent;
use super::network::{Expected, Parcel, Sending};
use super::{Event, Reply};
use crate::{Work, WorkTimes};

/// A copy or a reduction. It takes all its inputs at one moment, and gives all its outputs at another.
pub(super) struct Task {
    pub ticket: Ticket,
    pub times: Option<WorkTimes>,
    how: Option<Reduction>,
    inputs: Vec<(Place, usize)>,
    outputs: Vec<Place>,
    output_bytes: usize,
    result: Vec<u8>,
}

impl Agent<'_> {
    fn take(&mut self, place: Place, bytes: usize) -> Vec<u8> {
        self.outside.memory.read(self.id, place, bytes).to_vec()
    }

    fn assert_local(&self, place: Place) {
        assert!(self.outside.memory.is_local(place), "agent {}: {place:?} is not local", self.id);
    }

    fn takes_any_memory(&self) -> bool {
        self.outside.agents[self.id as usize].setup.fabric_takes_any_memory
    }

    fn assert_fabric_reaches(&self, place: Place, bytes: u32) {
        self.assert_local(place);
        self.outside.memory.locate(self.id, place, bytes as usize);
        assert!(place.space == Space::Pool || self.takes_any_memory(), "the fabric cannot reach {place:?}");
    }

    /// Tells the connection table of a put or a receive, and returns the agent at the other end.
    fn start_transfer(&mut self, peer: Peer, ticket: Ticket) -> u32 {
        let (connections, mut fabric) = self.split();
        let connection = connections.start_transfer(peer, ticket, &mut fabric);
        fabric.connect(connection)
    }

    /// The task of a copy, or `None` if the two places are the same memory.
    fn copying(&mut self, ticket: Ticket, from: Place, to: Place, bytes: u32) -> Option<Task> {
        let bytes = bytes as usize;
        let [source, target] = [from, to].map(|place| self.outside.memory.locate(self.id, place, bytes));
        assert!(source.is_same_or_apart(&target), "a copy from {from:?} overlaps {to:?}");
        (source != target).then(|| {
            self.outside.counters.copied_bytes += bytes as u64;
            let (inputs, outputs) = (vec![(from, bytes)], vec![to]);
            Task { ticket, times: None, how: None, inputs, outputs, output_bytes: bytes, result: Vec::new() }
        })
    }

    fn start(&mut self, mut task: Task, work: Work) -> Outcome {
        task.times = self.outside.pace.work(self.id, self.outside.clock.now, work);
        let Some(times) = task.times else {
            self.run_now(task);
            return Outcome::Done;
        };
        self.outside.clock.schedule(times.reads, (self.id, Event::TaskReads(task)));
        Outcome::Pending
    }

    fn run_now(&mut self, mut task: Task) {
        self.read_inputs(&mut task);
        self.write_outputs(&task);
    }

    pub fn read_inputs(&mut self, task: &mut Task) {
        let mut inputs: Vec<Vec<u8>> =
            task.inputs.iter().map(|&(place, bytes)| self.take(place, bytes)).collect();
        match task.how {
            Some(how) if !self.outside.memory.hollow => {
                task.result = vec![0; task.output_bytes];
                reduce_slices(&how, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut task.result);
            }
            _ => task.result = inputs.swap_remove(0),
        }
    }

    pub fn write_outputs(&mut self, task: &Task) {
        for &output in &task.outputs {
            self.outside.memory.write(self.id, output, task.output_bytes, &task.result);
        }
    }

    pub fn end(&mut self, id: u32, result: Result<(), Fault>) {
        let request = &mut self.outside.memory.requests[id as usize];
        assert!(request.agent == self.id && request.ended.is_none(), "a request ended twice or elsewhere");
        request.ended = Some((self.outside.clock.now, result));
        self.outside.ended.push_back(id);
    }
}

impl ConnectedEffects for Agent<'_> {
    fn with_connections<T>(&mut self, act: impl FnOnce(&mut ConnectionTable, &mut dyn Fabrics) -> T) -> T {
        let (connections, mut fabric) = self.split();
        act(connections, &mut fabric)
    }
}

impl Effects for Agent<'_> {
    fn copy(&mut self, ticket: Ticket, from: Place, to: Place, bytes: u32) -> Outcome {
        let memory = &self.outside.memory;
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
        self.copying(ticket, from, to, bytes).map_or(Outcome::Done, |task| self.start(task, work))
    }

    fn copy_now(&mut self, from: Place, to: Place, bytes: u32) {
        self.assert_local(from);
        self.assert_local(to);
        if let Some(task) = self.copying(0, from, to, bytes) {
            self.run_now(task);
        }
    }

    fn reduce(
        &mut self,
        ticket: Ticket,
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
            let locate = |place: Place, bytes: usize| self.outside.memory.locate(self.id, place, bytes);
            let fits = |&(input, bytes): &(Place, usize)| {
                locate(input, bytes).is_same_or_apart(&locate(output, output_bytes))
            };
            assert!(inputs.iter().all(fits), "a reduction's output {output:?} overlaps part of an input");
        }
        let touched = inputs.iter().map(|input| input.1).sum::<usize>() + outputs.len() * output_bytes;
        self.outside.counters.reductions += 1;
        let outputs = outputs.to_vec();
        let task =
            Task { ticket, times: None, how: Some(*how), inputs, outputs, output_bytes, result: Vec::new() };
        self.start(task, Work::Reduce(touched as u64))
    }

    fn read(&mut self, from: Place, into: &mut [u8]) {
        self.assert_local(from);
        into.copy_from_slice(self.outside.memory.read(self.id, from, into.len()));
    }

    fn write(&mut self, to: Place, bytes: &[u8]) {
        self.assert_local(to);
        self.outside.memory.write(self.id, to, bytes.len(), bytes);
    }

    fn send(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        assert!(payload.len() == header.payload_bytes() && payload.len() <= MESSAGE_BYTES);
        let (connections, mut fabric) = self.split();
        let connection = connections.route(to, &mut fabric);
        fabric.send(connection, header, payload);
    }

    fn send_from(&mut self, to: Peer, header: &Header, from: Place) {
        self.assert_local(from);
        let mut payload = self.take(from, header.payload_bytes());
        payload.resize(header.payload_bytes(), 0);
        self.send(to, header, &payload);
    }

    fn expect(&mut self, from: Peer, ticket: Ticket, into: Place, bytes: u32) -> Landing {
        self.assert_fabric_reaches(into, bytes);
        let expected = Expected {
            serial: self.outside.network.serial(),
            from: self.start_transfer(from, ticket),
            into,
            bytes,
        };
        let earlier = self.outside.network.expected.insert((self.id, ticket), expected);
        assert!(earlier.is_none(), "ticket {ticket} is in use");
        Landing { address: into.offset, key: expected.serial as u32, ticket }
    }

    fn put(&mut self, to: Peer, ticket: Ticket, header: &Header, from: Place) {
        self.assert_fabric_reaches(from, header.bytes);
        self.outside.counters.puts += 1;
        let (to, serial) = (self.start_transfer(to, ticket), self.outside.network.serial());
        let transit = self.outside.pace.transfer(self.id, to, self.outside.clock.now, header.bytes.into());
        self.outside.clock.schedule(transit.reads, (self.id, Event::PutReads { ticket, serial }));
        self.outside.clock.schedule(transit.ends, (self.id, Event::PutEnds { ticket, serial }));
        let parcel = Parcel::new(self.id, to, header);
        let is_held_back = self.takes_any_memory() && self.outside.pace.lets_put_be_passed();
        let parcel = if is_held_back {
            self.outside.network.parcels.insert(parcel)
        } else {
            self.fabric().transmit(parcel, transit.arrives)
        };
        let sending =
            Sending { serial, to, unread: Some((from, parcel)), held_back: is_held_back.then_some(parcel) };
        assert!(
            self.outside.network.sending.insert((self.id, ticket), sending).is_none(),
            "ticket {ticket} is in use"
        );
    }

    fn withdraw(&mut self, _peer: Peer, ticket: Ticket, peer_is_done: bool) -> bool {
        let (key, network) = ((self.id, ticket), &self.outside.network);
        let is_open = network.expected.contains_key(&key) || network.sending.contains_key(&key);
        assert!(is_open, "transfer {ticket} is not open");
        self.with_connections(|connections, fabric| connections.cancel_transfer(ticket, peer_is_done, fabric))
    }

    fn complete(&mut self, request: u32, result: Result<(), &Fault>) {
        self.end(request, result.map_err(Fault::clone));
    }

    fn answer(&mut self, request: u32, answer: Answer) {
        let reply = match answer {
            Answer::Quiesced(report) => Reply::Quiesced(report),
            Answer::Shrunk { team, rank, .. } => {
                let team = self.driver().teams[&team.0];
                self.driver().seats.insert((team, rank));
                let old = &self.outside.memory.requests[request as usize];
                let process = self.outside.process_of(old.team, old.rank);
                self.outside.processes.insert((team, rank), process);
                Reply::Shrunk { team, rank }
            }
        };
        self.outside.memory.requests[request as usize].reply = Some(reply);
        self.end(request, Ok(()));
    }

    fn layout(&mut self, id: TeamId, describe: impl FnOnce() -> TeamSpec) -> Arc<Layout> {
        let teams = &mut self.outside.teams;
        if let Some(known) = teams.iter().find(|team| team.spec().id == id) {
            // Comparing takes time that grows as the square of the team.
            assert!(
                known.vertices() > 100 || *known.spec() == describe(),
                "two agents differ on a shrunk team"
            );
            return known.clone();
        }
        let spec = describe();
        spec.validate().expect("a shrunk team is valid");
        teams.push(Arc::new(Layout::new(spec)));
        teams[teams.len() - 1].clone()
    }

    fn shrunk(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, vertex: u32) {
        assert_eq!(layout.spec().vertices[vertex as usize].node.0, u64::from(self.id));
        let team =
            self.outside.teams.iter().position(|team| Arc::ptr_eq(team, &layout)).expect("it was indexed");
        self.driver().teams.insert(new.0, team);
        self.connections.add_shrunk_team(old, new, layout, vertex);
    }

    fn removed(&mut self, team: TeamKey) {
        self.driver().teams.remove(&team.0).expect("the team exists");
        self.with_connections(|connections, fabric| connections.remove_team(team, fabric));
    }
}
