//! Puts between two fabrics in this process, over loopback sockets.

use std::time::{Duration, Instant};

use outboard_proto::{AgentId, FrameKind};

use super::*;
use crate::KeyedRange;
use crate::fabric::{Event, Fabric, FabricConfig, FabricKind};

struct TestEnd {
    fabric: Box<dyn Fabric>,
    other: EndpointId,
    inbox: Inbox,
}

/// Two ends that are connected.
fn pair() -> [TestEnd; 2] {
    let config = FabricConfig {
        name: "tcp".into(),
        listen: ([127, 0, 0, 1], 0).into(),
        kind: FabricKind::Tcp,
        key: None,
    };
    let pool = Arc::new(Mapping::private(1).unwrap());
    let open = |agent| crate::fabric::open(&config, AgentId(agent), &pool).unwrap();
    let (mut a, mut b) = (open(1), open(2));
    let others = (a.peer(AgentId(2), b.address()), b.peer(AgentId(1), a.address()));
    let mut ends = [(a, others.0), (b, others.1)].map(|(fabric, other)| TestEnd {
        fabric,
        other,
        inbox: Inbox::default(),
    });
    exchange_messages(&mut ends);
    ends
}

/// Passes a message there and back often enough for everything earlier to have had its answers. Returns each end's
/// other events.
fn exchange_messages(ends: &mut [TestEnd; 2]) -> [Vec<Event>; 2] {
    let (started, mut others) = (Instant::now(), [Vec::new(), Vec::new()]);
    for from in [0, 1, 0, 1] {
        ends[from].fabric.send(ends[from].other, &Header::default(), &[]);
        let mut arrived = false;
        while !arrived {
            assert!(started.elapsed() < Duration::from_secs(60));
            for (end, others) in ends.iter_mut().zip(&mut others) {
                end.fabric.flush();
                end.fabric.poll(&mut end.inbox);
                arrived |=
                    end.inbox.events.extract_if(.., |event| matches!(event, Event::Message { .. })).count()
                        > 0;
                others.append(&mut end.inbox.events);
            }
        }
    }
    others
}

#[allow(unsafe_code)]
fn queue_put([sender, receiver]: &mut [TestEnd; 2], from: &mut [u8], into: &mut [u8]) {
    let range = |bytes: &mut [u8]| KeyedRange {
        span: Span::new(bytes.as_mut_ptr(), bytes.len()),
        wire_key: None,
        direct_keys: None,
    };
    // SAFETY: the tests keep both buffers until the transfers have ended.
    unsafe {
        let remote = receiver.fabric.post_receive(receiver.other, WorkRequestId(7), range(into));
        let header =
            Header { kind: FrameKind::Put as u8, bytes: from.len() as u32, remote, ..Header::default() };
        sender.fabric.put(sender.other, WorkRequestId(3), &header, range(from));
    }
}

fn start_put(ends: &mut [TestEnd; 2], from: &mut [u8], into: &mut [u8]) {
    queue_put(ends, from, into);
    ends[0].fabric.flush();
}

#[test]
fn copied_and_zero_copy_puts_complete() {
    let mut ends = pair();
    for bytes in [5000, zero_copy::MIN_BYTES - 1, zero_copy::MIN_BYTES, 16 << 20] {
        let (mut from, mut into) =
            ((0..bytes).map(|at| (at % 251) as u8).collect::<Vec<_>>(), vec![0; bytes]);
        start_put(&mut ends, &mut from, &mut into);
        let [sent, received] = exchange_messages(&mut ends);
        assert!(matches!(
            (&sent[..], &received[..]),
            ([Event::Sent { work_id: WorkRequestId(3) }], [Event::PutReceived { .. }])
        ));
        assert!(from == into, "{bytes}");
    }
}

#[test]
fn a_zero_copy_put_that_was_cancelled_never_completes() {
    let mut ends = pair();
    for bytes in [zero_copy::MIN_BYTES, 16 << 20] {
        let (mut from, mut into) = (vec![1; bytes], vec![0; bytes]);
        start_put(&mut ends, &mut from, &mut into);
        assert!(ends[0].fabric.cancel(WorkRequestId(3), false));
        from.fill(2);
        assert!(exchange_messages(&mut ends).iter().all(Vec::is_empty));
        assert!(ends[1].fabric.cancel(WorkRequestId(7), false));
    }
}

#[test]
fn nothing_is_written_for_a_receive_that_was_cancelled() {
    let mut ends = pair();
    for bytes in [5000, 16 << 20] {
        let (mut from, mut into) = (vec![1; bytes], vec![0; bytes]);
        start_put(&mut ends, &mut from, &mut into);
        assert!(ends[1].fabric.cancel(WorkRequestId(7), false));
        let [sent, received] = exchange_messages(&mut ends);
        assert!(matches!((&sent[..], &received[..]), ([Event::Sent { work_id: WorkRequestId(3) }], [])));
        assert!(!into.contains(&1));
    }
}

#[test]
fn a_copied_put_that_was_cancelled_arrives_with_the_data_that_it_had() {
    let mut ends = pair();
    let (mut from, mut into) = (vec![1; 5000], vec![0; 5000]);
    queue_put(&mut ends, &mut from, &mut into);
    assert!(ends[0].fabric.cancel(WorkRequestId(3), false));
    from.fill(2);
    let [sent, received] = exchange_messages(&mut ends);
    assert!(matches!((&sent[..], &received[..]), ([], [Event::PutReceived { .. }])));
    assert!(into == [1; 5000]);
}

#[test]
fn a_receive_that_is_cancelled_in_the_middle_of_its_put_is_written_no_further() {
    let mut ends = pair();
    let (mut from, mut into) = (vec![1; 16 << 20], vec![0; 16 << 20]);
    start_put(&mut ends, &mut from, &mut into);
    let (receiver, started) = (&mut ends[1], Instant::now());
    while !receiver.inbox.has_progress {
        assert!(started.elapsed() < Duration::from_secs(60));
        receiver.fabric.poll(&mut receiver.inbox);
    }
    assert!(receiver.fabric.cancel(WorkRequestId(7), false) && into[0] == 1);
    into.fill(0);
    let [sent, received] = exchange_messages(&mut ends);
    assert!(matches!((&sent[..], &received[..]), ([Event::Sent { work_id: WorkRequestId(3) }], [])));
    assert!(!into.contains(&1));
}
