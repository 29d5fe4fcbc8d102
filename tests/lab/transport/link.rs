//! The `rdma` link.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use outboard_proto::{
    BufferRef, Completion, CompletionStatus, Descriptor, Head, INLINE_BYTES, REQUEST_SLOTS, WorkRequestId,
};
use outboard_transport::Permission;
use outboard_transport::allocator::{Contents, Region, Registrar};
use outboard_transport::link::{self, Acceptor, AgentEnd, Caller, Direction, HostEnd, LinkConfig};
use outboard_transport::link::{KeyLifetime, LinkError, MemoryQuota};
use outboard_transport::verbs::RdmaConfig;
use outboard_transport::{Mapping, Span};

use crate::{TIMEOUT, config, deadline, fill, holds, pattern, sleep_on};

const QUOTA: MemoryQuota = MemoryQuota { bytes: 1 << 30, regions: 64 };

struct Agent {
    pool: Arc<Mapping>,
    acceptor: Box<dyn Acceptor>,
}

impl Agent {
    fn new() -> Self {
        let pool = Arc::new(Mapping::private(1 << 20).unwrap());
        Self { acceptor: link::acceptor(&LinkConfig::Rdma(config()), &pool).unwrap(), pool }
    }

    fn attach_with(&self, config: RdmaConfig) -> (Arc<dyn HostEnd>, Box<dyn AgentEnd>) {
        let (offer, dialing) = link::dial(&LinkConfig::Rdma(config)).unwrap();
        let (end, answer) = self.acceptor.accept(&offer, Caller::Remote, QUOTA).unwrap();
        (dialing.finish(&answer).unwrap(), end)
    }

    fn attach(&self) -> (Arc<dyn HostEnd>, Box<dyn AgentEnd>) {
        self.attach_with(config())
    }

    fn slot(&self, bytes: usize) -> Span {
        self.pool.span().get(0, bytes).unwrap()
    }
}

/// Drives `end` as the driver does, sleeping whenever it allows, until `step` gives a value.
fn drive<T>(
    end: &mut dyn AgentEnd,
    mut step: impl FnMut(&mut dyn AgentEnd) -> Result<Option<T>, LinkError>,
) -> Result<T, LinkError> {
    let in_time = deadline();
    loop {
        if let Some(value) = step(end)? {
            return Ok(value);
        }
        end.flush();
        if end.arm() {
            sleep_on(&[end.fd()]);
        }
        end.disarm();
        let _ = end.service();
        in_time();
    }
}

fn next(end: &mut dyn AgentEnd) -> Result<Descriptor, LinkError> {
    let mut descriptor = Descriptor::new(Head::default(), &[]);
    drive(end, |end| Ok(end.next_descriptor(&mut descriptor)?.then_some(descriptor)))
}

/// Copies between `host` and `local` in pieces of `piece` bytes.
fn copy(
    end: &mut dyn AgentEnd,
    way: Direction,
    host: BufferRef,
    local: Span,
    piece: usize,
) -> Result<(), LinkError> {
    assert_eq!(end.resolve(&host).unwrap().access(), outboard_proto::Access::Device);
    for (work_id, at) in (0..).map(WorkRequestId).zip((0..local.len()).step_by(piece)) {
        let bytes = piece.min(local.len() - at);
        // SAFETY: the piece is in the pool, and is left alone until it is reported.
        unsafe {
            end.start_copy(way, host.slice(at as u64, bytes as u64), local.get(at, bytes).unwrap(), work_id)
        };
    }
    let (mut work_ids, all) = (Vec::new(), local.len().div_ceil(piece));
    drive(end, |end| {
        end.next_descriptor(&mut Descriptor::new(Head::default(), &[]))?;
        end.finished_copies(&mut work_ids).map(|()| (work_ids.len() == all).then_some(()))
    })?;
    assert!(work_ids.into_iter().eq((0..all as u32).map(WorkRequestId)));
    Ok(())
}

fn wait(host: &dyn HostEnd, slot: u16, generation: u32) {
    let in_time = deadline();
    while !host.is_complete(slot, generation) {
        host.sleep(&|| host.is_complete(slot, generation), TIMEOUT);
        in_time();
    }
}

fn allocate(host: &Arc<dyn HostEnd>, bytes: usize) -> Region {
    Registrar::new(host.clone(), Arc::default()).allocate(bytes, Contents::Zeros).unwrap()
}

#[test]
fn every_slot_is_posted_while_the_agent_is_away_and_completed_while_the_host_is() {
    let (host, mut end) = Agent::new().attach();
    let body = |slot: u16| pattern(slot.into(), usize::from(slot) % (INLINE_BYTES + 1));
    let last = REQUEST_SLOTS as u16 - 1;
    for generation in [u32::MAX, 0] {
        for slot in 0..=last {
            host.post(&Descriptor::new(Head { slot, generation, ..Head::default() }, &body(slot))).unwrap();
        }
        for slot in 0..=last {
            let descriptor = next(&mut *end).unwrap();
            assert_eq!((descriptor.head.slot, descriptor.body()), (slot, &*body(slot)));
            assert!(!host.is_complete(slot, generation));
            end.complete(&Completion {
                slot,
                generation,
                status: CompletionStatus::Done,
                body: descriptor.body(),
            });
        }
        let in_time = deadline();
        while !host.is_complete(last, generation) {
            end.finished_copies(&mut Vec::new()).unwrap();
            thread::sleep(Duration::from_millis(1));
            in_time();
        }
        for slot in 0..=last {
            let mut room = [0; INLINE_BYTES];
            assert_eq!(
                host.completion(slot, generation, &mut room),
                Some((CompletionStatus::Done, &*body(slot)))
            );
        }
    }
}

#[test]
fn the_agent_reads_and_writes_host_memory_over_both_ip_families() {
    let agent = Agent::new();
    for subnet in ["0.0.0.0/0", "2000::/3"] {
        let mut config = config();
        config.subnet = subnet.parse().ok();
        let (host, mut end) = agent.attach_with(config);
        let (input, mut plain) = (allocate(&host, 300_001), vec![0u8; 300_004]);
        let output = Span::new(plain[3..].as_mut_ptr(), 300_001);
        // SAFETY: the vector outlives the handle.
        let handle =
            unsafe { host.register(output, Permission::ReadWrite, KeyLifetime::OneCall) }.unwrap().unwrap();
        fill(input.block.span(), subnet.len());
        // More pieces than the send queue holds.
        copy(&mut *end, Direction::Fetch, input.handle.name(), agent.slot(300_001), 1000).unwrap();
        copy(&mut *end, Direction::Store, handle.name(), agent.slot(300_001), 65536).unwrap();
        assert!(holds(output, subnet.len()) && plain[..3] == [0; 3]);
    }
}

#[test]
fn a_key_reaches_only_its_own_bytes_for_its_own_client_until_it_is_revoked() {
    let agent = Agent::new();
    let (bystander, mut bystanders_end) = agent.attach();
    let memory = allocate(&bystander, 4096);
    let (all, slot) = (memory.block.span(), agent.slot(64));
    fill(all, 1);
    for case in ["read only", "past the end", "revoked", "another client's", "disconnected"] {
        let (host, mut end) = agent.attach();
        let permission = if case == "read only" { Permission::Read } else { Permission::ReadWrite };
        // SAFETY: the memory outlives the handle.
        let handle = unsafe { host.register(all.get(0, 64).unwrap(), permission, KeyLifetime::ManyCalls) }
            .unwrap()
            .unwrap();
        let mut target = handle.name();
        copy(&mut *end, Direction::Fetch, target, slot, 64).unwrap();
        match case {
            "past the end" => target = target.slice(1, 64),
            "revoked" => drop(handle),
            "another client's" => target = memory.handle.name(),
            "disconnected" => assert!(host.disconnect()),
            _ => {}
        }
        fill(slot, 2);
        assert!(copy(&mut *end, Direction::Store, target, slot, 64).is_err(), "{case}");
        assert!(holds(all, 1), "{case}");
    }
    copy(&mut *bystanders_end, Direction::Store, memory.handle.name(), slot, 64).unwrap();
    assert!(holds(all.get(0, 64).unwrap(), 2));
}

#[test]
fn each_of_several_sleepers_is_woken_by_its_completion() {
    let (host, mut end) = Agent::new().attach();
    thread::scope(|scope| {
        for slot in 0..4 {
            let host = &*host;
            scope.spawn(move || {
                for generation in 1..=25 {
                    host.post(&Descriptor::new(Head { slot, generation, ..Head::default() }, &[])).unwrap();
                    wait(host, slot, generation);
                }
            });
        }
        for _ in 0..4 * 25 {
            let Head { slot, generation, .. } = next(&mut *end).unwrap().head;
            end.complete(&Completion { slot, generation, status: CompletionStatus::Done, body: &[] });
            end.flush();
        }
    });
}

#[test]
fn a_host_that_does_nothing_stays_and_one_that_leaves_is_noticed_after_its_descriptors() {
    let (host, mut end) = Agent::new().attach();
    let start = Instant::now();
    drive(&mut *end, |end| {
        end.next_descriptor(&mut Descriptor::new(Head::default(), &[]))?;
        Ok((start.elapsed() > Duration::from_millis(1500)).then_some(()))
    })
    .unwrap();
    host.post(&Descriptor::new(Head { slot: 7, ..Head::default() }, &[])).unwrap();
    drop(host);
    assert_eq!(next(&mut *end).unwrap().head.slot, 7);
    assert!(matches!(next(&mut *end), Err(LinkError::Closed)));
}

#[test]
fn the_host_learns_that_the_agent_has_gone() {
    let (host, end) = Agent::new().attach();
    host.check().unwrap();
    drop(end);
    let in_time = deadline();
    while host.check().is_ok() {
        host.sleep(&|| false, Duration::from_millis(50));
        in_time();
    }
    let error = host.post(&Descriptor::new(Head::default(), &[])).unwrap_err().to_string();
    assert!(error.contains("does not answer") && host.disconnect(), "{error}");
}

#[test]
fn a_malformed_offer_or_answer_is_refused() {
    let agent = Agent::new();
    for bytes in [&[][..], &[0; 8], &[0; 56], &[0xff; 56]] {
        let error = agent.acceptor.accept(bytes, Caller::Remote, QUOTA).err().unwrap().to_string();
        assert!(error.contains("malformed"), "{error}");
        let error =
            link::dial(&LinkConfig::Rdma(config())).unwrap().1.finish(bytes).err().unwrap().to_string();
        assert!(error.contains("malformed"), "{error}");
    }
    agent.attach().0.check().unwrap();
}
