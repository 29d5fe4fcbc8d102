#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_proto::Kind;

use super::*;
use crate::Mapping;
use crate::fabric::{FabricConfig, FabricKind};

struct End {
    fabric: Box<dyn Fabric>,
    other: PeerId,
    inbox: Inbox,
}

/// Two ends that are connected.
fn pair() -> [End; 2] {
    let config = FabricConfig {
        name: "tcp".into(),
        listen: ([127, 0, 0, 1], 0).into(),
        kind: FabricKind::Tcp,
        key: None,
    };
    let pool = Arc::new(Mapping::private(1).unwrap());
    let open = |node| crate::fabric::open(&config, NodeId(node), &pool).unwrap();
    let (mut a, mut b) = (open(1), open(2));
    let others = (a.peer(NodeId(2), b.address()), b.peer(NodeId(1), a.address()));
    let mut ends =
        [(a, others.0), (b, others.1)].map(|(fabric, other)| End { fabric, other, inbox: Inbox::default() });
    settle(&mut ends);
    ends
}

/// Passes a message there and back often enough for everything earlier to have had its answers. Returns each end's
/// other events.
fn settle(ends: &mut [End; 2]) -> [Vec<Event>; 2] {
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

fn start_put([sender, receiver]: &mut [End; 2], from: &mut [u8], into: &mut [u8]) {
    // SAFETY: the tests keep both until the tickets are over.
    unsafe {
        let landing = receiver.fabric.expect(receiver.other, 7, Span::new(into.as_mut_ptr(), into.len()));
        let header = Header { kind: Kind::Put as u8, bytes: from.len() as u32, landing, ..Header::default() };
        sender.fabric.put(sender.other, 3, &header, Span::new(from.as_mut_ptr(), from.len()));
    }
    sender.fabric.flush();
}

#[test]
fn puts_land_whether_copied_or_lent() {
    let mut ends = pair();
    for bytes in [5000, loan::LEAST_BYTES - 1, loan::LEAST_BYTES, 16 << 20] {
        let (mut from, mut into) =
            ((0..bytes).map(|at| (at % 251) as u8).collect::<Vec<_>>(), vec![0; bytes]);
        start_put(&mut ends, &mut from, &mut into);
        let [sent, landed] = settle(&mut ends);
        assert!(matches!((&sent[..], &landed[..]), ([Event::Sent { ticket: 3 }], [Event::Landed { .. }])));
        assert!(from == into, "{bytes}");
    }
}

#[test]
fn a_lent_put_whose_source_was_taken_back_never_lands() {
    let mut ends = pair();
    for bytes in [loan::LEAST_BYTES, 16 << 20] {
        let (mut from, mut into) = (vec![1; bytes], vec![0; bytes]);
        start_put(&mut ends, &mut from, &mut into);
        assert!(ends[0].fabric.withdraw(3, false));
        from.fill(2);
        assert!(settle(&mut ends).iter().all(Vec::is_empty));
        assert!(ends[1].fabric.withdraw(7, false));
    }
}

#[test]
fn nothing_is_written_for_an_expect_that_was_withdrawn() {
    let mut ends = pair();
    for bytes in [5000, 16 << 20] {
        let (mut from, mut into) = (vec![1; bytes], vec![0; bytes]);
        start_put(&mut ends, &mut from, &mut into);
        assert!(ends[1].fabric.withdraw(7, false));
        let [sent, landed] = settle(&mut ends);
        assert!(matches!((&sent[..], &landed[..]), ([Event::Sent { ticket: 3 }], [])));
        assert!(!into.contains(&1));
    }
}
