//! The `verbs` fabric.

use std::sync::Arc;

use outboard_proto::{AgentId, FrameKind, Header, MESSAGE_BYTES, RemoteDescriptor, WorkRequestId};
use outboard_transport::fabric::{self, EndpointId, Event, Fabric, FabricConfig, FabricKind, Inbox, Loss};
use outboard_transport::{Mapping, Span};

use crate::{config, deadline, fill, holds, pattern, sleep_on};

const SLOT_BYTES: usize = 32 << 10;

struct TestAgent {
    id: AgentId,
    fabric: Box<dyn Fabric>,
    pool: Arc<Mapping>,
    /// Everything so far.
    inbox: Inbox,
}

impl TestAgent {
    fn new(id: u64) -> Self {
        let pool = Arc::new(Mapping::private(16 * SLOT_BYTES).unwrap());
        let listen = "127.0.0.1:0".parse().unwrap();
        let config =
            FabricConfig { name: "test".into(), listen, kind: FabricKind::Verbs(config()), key: None };
        let fabric = fabric::open(&config, AgentId(id), &pool).unwrap();
        Self { id: AgentId(id), fabric, pool, inbox: Inbox::default() }
    }

    fn peer(&mut self, other: &Self) -> EndpointId {
        self.fabric.peer(other.id, other.fabric.address())
    }

    fn slot(&self, work_id: WorkRequestId) -> Span {
        self.pool.span().get(work_id.index() * SLOT_BYTES, SLOT_BYTES - work_id.index()).unwrap()
    }

    fn keyed(&self, span: Span) -> outboard_transport::KeyedRange {
        outboard_transport::KeyedRange { span, wire_key: self.fabric.pool().wire_key(), direct_keys: None }
    }

    fn send(&mut self, to: EndpointId, tag: usize, bytes: usize) {
        let header = Header {
            kind: FrameKind::Eager as u8,
            tag: tag as u64,
            bytes: bytes as u32,
            ..Header::default()
        };
        self.fabric.send(to, &header, &pattern(tag, bytes));
    }

    fn post_receive(&mut self, from: EndpointId, work_id: WorkRequestId) -> RemoteDescriptor {
        // SAFETY: the slot is in the pool, which outlives the fabric's use of it.
        unsafe { self.fabric.post_receive(from, work_id, self.keyed(self.slot(work_id))) }
    }

    fn put(&mut self, to: EndpointId, remote: RemoteDescriptor) {
        let (work_id, from) = (remote.work_id, self.slot(remote.work_id));
        fill(from, work_id.index() + 1);
        let (kind, bytes) = (FrameKind::Put as u8, from.len() as u32);
        let header = Header { kind, bytes, remote, tag: work_id.0.into(), ..Header::default() };
        // SAFETY: as in `post_receive`.
        unsafe { self.fabric.put(to, work_id, &header, self.keyed(from)) };
    }

    fn loss(&self) -> Option<Loss> {
        self.inbox.events.iter().find_map(|event| match event {
            Event::Lost { loss, .. } => Some(*loss),
            _ => None,
        })
    }
}

/// Drives the agents as their drivers would, sleeping whenever all allow it, until `done`.
fn drive(agents: &mut [&mut TestAgent], done: impl Fn(&mut [&mut TestAgent]) -> bool) {
    let in_time = deadline();
    loop {
        for agent in agents.iter_mut() {
            agent.fabric.flush();
            agent.fabric.on_readable();
            agent.fabric.poll(&mut agent.inbox);
        }
        if done(agents) {
            return;
        }
        if agents.iter_mut().all(|agent| agent.fabric.arm()) {
            sleep_on(&agents.iter().map(|agent| agent.fabric.fd()).collect::<Vec<_>>());
        }
        in_time();
    }
}

/// Two agents that are connected, and what each calls the other.
fn pair() -> (TestAgent, TestAgent, EndpointId, EndpointId) {
    let (mut a, mut b) = (TestAgent::new(1), TestAgent::new(2));
    let (to_b, to_a) = (a.peer(&b), b.peer(&a));
    a.send(to_b, 0, 0);
    drive(&mut [&mut a, &mut b], |agents| !agents[1].inbox.events.is_empty());
    b.inbox.events.clear();
    (a, b, to_b, to_a)
}

#[test]
fn ends_that_speak_at_once_get_many_rings_of_messages_in_order() {
    let (mut a, mut b) = (TestAgent::new(1), TestAgent::new(2));
    let (to_b, to_a) = (a.peer(&b), b.peer(&a));
    let length = |tag: usize| [0, 1, MESSAGE_BYTES, 168, tag * 37 % MESSAGE_BYTES][tag % 5];
    for tag in 0..500 {
        a.send(to_b, tag, length(tag));
        b.send(to_a, tag, length(tag));
    }
    drive(&mut [&mut a, &mut b], |agents| agents.iter().all(|agent| agent.inbox.events.len() >= 500));
    for agent in [&a, &b] {
        for (tag, event) in agent.inbox.events.iter().enumerate() {
            let Event::Message { header, at, .. } = event else { panic!("{event:?}") };
            assert_eq!(header.tag, tag as u64);
            assert_eq!(agent.inbox.bytes[*at..][..header.payload_bytes()], pattern(tag, length(tag)));
        }
    }
}

#[test]
fn single_messages_to_a_peer_that_never_answers_outlast_the_credits() {
    let (mut a, mut b, to_b, _) = pair();
    for tag in 0..700 {
        a.send(to_b, tag, 8);
        a.fabric.flush();
    }
    assert!(!a.fabric.is_drained());
    drive(&mut [&mut a, &mut b], |agents| {
        agents[1].inbox.events.len() == 700 && agents[0].fabric.is_drained()
    });
    assert!(a.inbox.events.is_empty());
}

#[test]
fn puts_arrive_with_their_headers_in_order_among_messages() {
    let (mut a, mut b, to_b, to_a) = pair();
    for work_id in (0..16).map(WorkRequestId) {
        a.put(to_b, b.post_receive(to_a, work_id));
        a.send(to_b, work_id.index(), 3);
    }
    drive(&mut [&mut a, &mut b], |agents| {
        agents[0].inbox.events.len() == 16 && agents[1].inbox.events.len() == 32
    });
    for (work_id, events) in (0..).map(WorkRequestId).zip(b.inbox.events.chunks(2)) {
        let [Event::PutReceived { header, .. }, Event::Message { .. }] = events else { panic!("{events:?}") };
        assert_eq!((header.tag, header.remote.work_id), (work_id.0.into(), work_id));
        assert!(holds(b.slot(work_id), work_id.index() + 1));
        assert!(matches!(a.inbox.events[work_id.index()], Event::Sent { work_id: sent } if sent == work_id));
    }
}

#[test]
fn a_transfer_is_cancelled_only_while_no_adapter_can_touch_its_memory() {
    let (mut a, mut b, to_b, to_a) = pair();
    let [flushed, queued] = [1, 2].map(WorkRequestId);
    a.put(to_b, b.post_receive(to_a, flushed));
    a.fabric.flush();
    a.put(to_b, b.post_receive(to_a, queued));
    assert!(!a.fabric.cancel(flushed, true) && a.fabric.cancel(queued, false));
    assert!(!b.fabric.cancel(queued, false) && b.fabric.cancel(queued, true));
    a.send(to_b, 0, 0);
    drive(&mut [&mut a, &mut b], |agents| agents[1].inbox.events.len() == 2 && agents[0].fabric.is_drained());
    assert!(matches!(a.inbox.events[..], [Event::Sent { work_id }] if work_id == flushed));
    assert!(!holds(b.slot(queued), 3));
}

#[test]
fn what_a_peer_sent_before_it_died_arrives_before_its_death() {
    let (mut a, mut b, to_b, _) = pair();
    for tag in 0..100 {
        a.send(to_b, tag, 8);
        a.fabric.flush();
    }
    drive(&mut [&mut a], |agents| agents[0].fabric.is_drained());
    drop(a);
    drive(&mut [&mut b], |agents| agents[0].loss().is_some());
    assert!(matches!(b.inbox.events[100..], [Event::Lost { loss: Loss::Dead, .. }]));
}

#[test]
fn a_cut_connection_is_made_afresh_and_its_remote_descriptors_are_void() {
    let (mut a, mut b, to_b, to_a) = pair();
    let stale = b.post_receive(to_a, WorkRequestId(3));
    b.fabric.disconnect(to_a);
    drive(&mut [&mut a, &mut b], |agents| agents.iter().all(|agent| agent.loss().is_some()));
    assert_eq!((a.loss(), b.loss()), (Some(Loss::Unreachable), Some(Loss::Unreachable)));

    a.inbox.events.clear();
    a.fabric.poll(&mut a.inbox);
    a.put(to_b, stale);
    drive(&mut [&mut a, &mut b], |agents| agents[0].loss().is_some());
    assert!(!holds(b.slot(stale.work_id), 4));
}

#[test]
fn a_clear_to_send_whose_receive_is_cancelled_before_it_leaves_never_arrives() {
    let (mut a, mut b) = (TestAgent::new(1), TestAgent::new(2));
    let (to_b, _) = (a.peer(&b), b.peer(&a));
    let remote = a.post_receive(to_b, WorkRequestId(5));
    let clear_to_send = Header { kind: FrameKind::ClearToSend as u8, remote, ..Header::default() };
    a.fabric.send(to_b, &clear_to_send, &[]);
    a.send(to_b, 9, 0);
    assert!(a.fabric.cancel(remote.work_id, true));
    drive(&mut [&mut a, &mut b], |agents| !agents[1].inbox.events.is_empty());
    assert!(matches!(b.inbox.events[..], [Event::Message { header: Header { tag: 9, .. }, .. }]));
}

#[test]
fn one_agent_serves_many_peers() {
    let mut hub = TestAgent::new(100);
    let mut spokes: Vec<TestAgent> = (0..12).map(TestAgent::new).collect();
    for spoke in &mut spokes {
        let to_hub = spoke.peer(&hub);
        hub.peer(spoke);
        (0..20).for_each(|tag| spoke.send(to_hub, tag, 1000));
    }
    let mut agents: Vec<&mut TestAgent> = [&mut hub].into_iter().chain(&mut spokes).collect();
    drive(&mut agents, |agents| agents[0].inbox.events.len() >= 12 * 20);
    assert!(hub.loss().is_none() && hub.inbox.bytes.len() == 12 * 20 * 1000);
}
