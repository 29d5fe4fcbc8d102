//! The transitions of a connection, over loopback sockets and a backend that moves no data.

use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outboard_proto::AgentId;

use super::*;
use crate::fabric::backend::CreateEnd;
use crate::fabric::transfers::TransferRole;
use crate::fabric::{Fabric, FabricConfig, FabricKind};
use crate::{MemoryHandle, Span};

/// A device with room for `capacity` connections. Each connection holds a clone of `live`.
struct FakeBackend {
    capacity: usize,
    live: Arc<()>,
    /// No end is made while a test holds this.
    device: Arc<Mutex<()>>,
}

const QUEUE_LIMIT: usize = 100;

impl Backend for FakeBackend {
    type Connection = Arc<()>;
    /// The number of messages and puts, none of which ever leaves.
    type Queue = usize;
    type RemoteInfo = ();
    const FAILURE_MESSAGE: &str = "failed";

    fn pool(&self) -> &MemoryHandle {
        unreachable!("these tests move no data")
    }

    fn prepare(&mut self, _: EndpointId) -> io::Result<CreateEnd<Self>> {
        let (live, capacity, device) = (Arc::downgrade(&self.live), self.capacity, self.device.clone());
        Ok(Box::new(move |_| {
            drop(device.lock());
            let has_room = live.strong_count() <= capacity;
            live.upgrade().filter(|_| has_room).ok_or_else(|| io::Error::other("full"))
        }))
    }
    fn encode(&self, _: &Arc<()>, _: u32) -> Vec<u8> {
        Vec::new()
    }
    fn encode_refusal(error: &io::Error) -> Vec<u8> {
        error.to_string().into_bytes()
    }
    fn decode(private_data: &[u8]) -> io::Result<()> {
        if private_data.is_empty() { Ok(()) } else { Err(io::Error::other("refused")) }
    }
    fn connect(_: &mut Arc<()>, (): &(), _: bool) -> io::Result<()> {
        Ok(())
    }
    fn watch(&self, _: &TcpStream, _: EndpointId) -> io::Result<()> {
        Ok(())
    }
    fn unwatch(&self, _: &TcpStream) {}
    fn was_closed_by_peer(stream: &TcpStream) -> bool {
        !stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
    fn is_overfull(queue: &usize) -> bool {
        *queue >= QUEUE_LIMIT
    }
    fn is_drained(_: &Arc<()>, _: &TcpStream, _: &usize) -> bool {
        true
    }
    fn queue_message(queue: &mut usize, _: &Header, _: &[u8]) {
        *queue += 1;
    }
    fn queue_put(&self, queue: &mut usize, _: WorkRequestId, _: &Header, _: Span) {
        *queue += 1;
    }
    fn remote_descriptor(&mut self, id: WorkRequestId, _: Span, epoch: u32) -> RemoteDescriptor {
        RemoteDescriptor { address: 0, key: epoch, work_id: id }
    }
    fn cancel(_: &mut Peer<Self>, _: WorkRequestId, _: &TransferRole, peer_is_done: bool) -> bool {
        peer_is_done
    }
    fn flush(
        &self,
        _: EndpointId,
        _: &mut Arc<()>,
        _: &TcpStream,
        _: &mut usize,
        _: &mut TransferTable,
    ) -> io::Result<()> {
        Ok(())
    }
    fn poll(fabric: &mut Connections<Self>, inbox: &mut Inbox) {
        let is_closed = |peer: &Peer<Self>| matches!(&peer.state, ConnectionState::Open(_, stream) if Self::was_closed_by_peer(stream));
        fabric.peers.ids_where(is_closed).into_iter().for_each(|id| fabric.on_closed_by_peer(id));
        fabric.poll_setup(inbox);
    }
    fn fd(&self) -> BorrowedFd<'_> {
        unreachable!("these tests never sleep");
    }
}

struct TestAgent {
    id: AgentId,
    fabric: Connections<FakeBackend>,
    inbox: Inbox,
}

impl TestAgent {
    fn new(id: u64, capacity: usize) -> Self {
        let listen = ([127, 0, 0, 1], 0).into();
        let config = FabricConfig { name: "test".into(), listen, kind: FabricKind::Tcp, key: None };
        let setup = Setup::listen(&config, AgentId(id)).unwrap();
        let fabric =
            Connections::new(FakeBackend { capacity, live: Arc::default(), device: Arc::default() }, setup);
        Self { id: AgentId(id), fabric, inbox: Inbox::default() }
    }

    /// An agent whose ends are made on a thread, and the lock that holds that thread up.
    fn with_builder(id: u64, capacity: usize) -> (Self, Arc<Mutex<()>>) {
        let mut agent = Self::new(id, capacity);
        agent.fabric.start_builder().unwrap();
        let device = agent.fabric.backend.device.clone();
        (agent, device)
    }

    fn is_replying(&self, id: EndpointId) -> bool {
        matches!(
            self.fabric.peers[id].state,
            ConnectionState::Building(Build { next: NextStep::Reply(_), .. })
        )
    }

    fn peer(&mut self, other: &Self) -> EndpointId {
        self.fabric.peer(other.id, other.fabric.address())
    }

    fn send(&mut self, to: EndpointId) {
        self.fabric.send(to, &Header::default(), &[]);
    }

    fn is_open(&self, id: EndpointId) -> bool {
        matches!(self.fabric.peers[id].state, ConnectionState::Open(..))
    }

    fn losses(&self) -> Vec<(EndpointId, Loss)> {
        let loss = |event: &Event| match *event {
            Event::Lost { peer, loss } => (peer, loss),
            other => panic!("{other:?}"),
        };
        self.inbox.events.iter().map(loss).collect()
    }
}

fn poll_until<const N: usize>(mut agents: [&mut TestAgent; N], done: impl Fn(&[&mut TestAgent; N]) -> bool) {
    let started = Instant::now();
    while !done(&agents) {
        assert!(started.elapsed() < Duration::from_secs(60));
        agents.iter_mut().for_each(|agent| agent.fabric.poll(&mut agent.inbox));
        std::thread::yield_now();
    }
}

fn is_refused(error: io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

/// Has `a` dial `b`, and returns the id that each has for the other.
fn connect(a: &mut TestAgent, b: &mut TestAgent) -> (EndpointId, EndpointId) {
    let (to_b, to_a) = (a.peer(b), b.peer(a));
    a.send(to_b);
    poll_until([a, b], |[a, b]| a.is_open(to_b) && b.is_open(to_a));
    (to_b, to_a)
}

#[test]
fn agents_that_dial_each_other_at_once_get_one_connection_and_keep_their_queues() {
    let (mut a, mut b) = (TestAgent::new(1, 1), TestAgent::new(2, 1));
    let (to_b, to_a) = (a.peer(&b), b.peer(&a));
    assert!(!a.fabric.has_connection(to_b));
    a.send(to_b);
    b.send(to_a);
    assert!(a.fabric.has_connection(to_b) && !a.fabric.is_drained());
    poll_until([&mut a, &mut b], |[a, b]| a.is_open(to_b) && b.is_open(to_a));
    assert_eq!((a.fabric.peers[to_b].queue, b.fabric.peers[to_a].queue), (1, 1));
    assert_eq!((a.losses(), b.losses()), (vec![], vec![]));
}

#[test]
fn a_disconnect_is_reported_once_at_each_end_and_ends_the_queue_and_the_transfers() {
    let (mut a, mut b) = (TestAgent::new(1, 1), TestAgent::new(2, 1));
    let (to_b, to_a) = connect(&mut a, &mut b);
    let before = a.fabric.post_receive(to_b, WorkRequestId(4), ReceiveBuffer::EMPTY);
    assert!(!a.fabric.cancel(WorkRequestId(4), false));
    a.fabric.disconnect(to_b);
    a.fabric.disconnect(to_b);
    assert!(a.fabric.has_connection(to_b) && !a.fabric.arm());
    poll_until([&mut a, &mut b], |[_, b]| !b.losses().is_empty());
    assert_eq!((a.losses(), b.losses()), (vec![(to_b, Loss::Unreachable)], vec![(to_a, Loss::Unreachable)]));
    assert!(a.fabric.transfers.get(WorkRequestId(4)).is_none() && a.fabric.peers[to_b].queue == 0);
    assert!(!a.fabric.has_connection(to_b) && a.fabric.arm());

    connect(&mut a, &mut b);
    assert_ne!(a.fabric.post_receive(to_b, WorkRequestId(4), ReceiveBuffer::EMPTY), before);
}

#[test]
fn a_peer_whose_listener_is_gone_is_dead_to_a_probe_and_to_a_dial() {
    let (mut a, mut b) = (TestAgent::new(1, 1), TestAgent::new(2, 1));
    let (to_b, _) = connect(&mut a, &mut b);
    let address = b.fabric.address();
    drop(b);
    // A child that another test has forked may hold the listener open for a moment.
    poll_until([], |[]| TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_err_and(is_refused));
    poll_until([&mut a], |[a]| a.losses().len() == 1);
    a.send(to_b);
    poll_until([&mut a], |[a]| a.losses().len() == 2);
    assert_eq!(a.losses(), [(to_b, Loss::Dead); 2]);
}

#[test]
fn a_peer_that_dials_again_replaces_the_old_connection_after_its_loss() {
    let (mut a, mut b) = (TestAgent::new(1, 1), TestAgent::new(2, 1));
    let (to_b, to_a) = connect(&mut a, &mut b);
    a.fabric.disconnect(to_b);
    poll_until([&mut a], |[a]| !a.losses().is_empty());
    a.send(to_b);
    poll_until([&mut a, &mut b], |[a, _]| a.is_open(to_b));
    assert!(b.is_open(to_a));
    assert_eq!(b.losses(), [(to_a, Loss::Unreachable)]);
}

#[test]
fn a_full_device_refuses_a_peer_until_a_connection_that_no_team_uses_can_make_room() {
    let [mut hub, mut old, mut new] = [1, 2, 3].map(|id| TestAgent::new(id, 1));
    let (to_old, _) = connect(&mut hub, &mut old);
    let (to_hub, to_new) = (new.peer(&hub), hub.peer(&new));
    new.send(to_hub);
    poll_until([&mut hub, &mut new], |[_, new]| !new.losses().is_empty());
    assert_eq!(new.losses(), [(to_hub, Loss::Unreachable)]);
    assert!(hub.is_open(to_old));

    hub.fabric.release(to_old);
    connect(&mut new, &mut hub);
    assert_eq!(hub.losses(), [(to_new, Loss::Unreachable), (to_old, Loss::Unreachable)]);
}

#[test]
fn a_peer_that_reads_nothing_is_disconnected() {
    let (mut a, mut b) = (TestAgent::new(1, 1), TestAgent::new(2, 1));
    let (to_b, _) = connect(&mut a, &mut b);
    (1..QUEUE_LIMIT).for_each(|_| a.send(to_b));
    assert!(a.is_open(to_b));
    a.send(to_b);
    a.fabric.poll(&mut a.inbox);
    assert_eq!(a.losses(), [(to_b, Loss::Unreachable)]);
}

#[test]
fn a_forgotten_peer_keeps_its_id_until_the_poll_after_its_loss() {
    let (mut a, mut b) = (TestAgent::new(1, 1), TestAgent::new(2, 1));
    let (to_b, _) = connect(&mut a, &mut b);
    a.fabric.release(to_b);
    a.fabric.poll(&mut a.inbox);
    assert!(a.is_open(to_b));
    a.fabric.disconnect(to_b);
    a.fabric.poll(&mut a.inbox);
    assert!(a.losses().len() == 1 && a.fabric.peers.get_mut(to_b).is_some());
    a.fabric.poll(&mut a.inbox);
    assert!(a.fabric.peers.get_mut(to_b).is_none());
}

#[test]
fn a_request_replaces_a_dial_whose_end_is_still_being_made_even_if_the_device_has_room_for_only_one() {
    for (slow_id, other_id) in [(1, 2), (2, 1)] {
        let ((mut slow, device), (mut other, _)) =
            (TestAgent::with_builder(slow_id, 1), TestAgent::with_builder(other_id, 1));
        let (to_other, to_slow) = (slow.peer(&other), other.peer(&slow));
        let held = device.lock();
        slow.send(to_other);
        other.send(to_slow);
        assert!(slow.fabric.has_connection(to_other) && !slow.fabric.is_drained());
        poll_until([&mut slow, &mut other], |[slow, _]| slow.is_replying(to_other));
        drop(held);
        poll_until([&mut slow, &mut other], |[slow, other]| slow.is_open(to_other) && other.is_open(to_slow));
        assert_eq!((slow.fabric.peers[to_other].queue, slow.losses(), other.losses()), (1, vec![], vec![]));
    }
}

#[test]
fn an_end_that_is_given_up_while_it_is_being_made_is_dropped_and_reported_once() {
    let ((mut a, device), mut b) = (TestAgent::with_builder(1, 1), TestAgent::new(2, 1));
    let (to_b, to_a) = (a.peer(&b), b.peer(&a));
    let held = device.lock();
    b.send(to_a);
    poll_until([&mut a, &mut b], |[a, _]| a.is_replying(to_b));
    b.fabric.disconnect(to_a);
    poll_until([&mut b], |[b]| !b.losses().is_empty());
    b.send(to_a);
    poll_until([&mut a, &mut b], |[a, _]| !a.losses().is_empty());
    drop(held);
    poll_until([&mut a, &mut b], |[a, b]| a.is_open(to_b) && b.is_open(to_a));
    assert_eq!((a.losses(), b.losses()), (vec![(to_b, Loss::Unreachable)], vec![(to_a, Loss::Unreachable)]));
}
