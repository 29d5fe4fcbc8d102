//! Both ends, with real sockets, files and processes.
#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use outboard_proto::{
    BufferRef, Completion, CompletionStatus, Descriptor, Head, INLINE_BYTES, MemoryKind, Misuse,
    OLDEST_PROTOCOL, PROTOCOL, REQUEST_SLOTS,
};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};
use zerocopy::FromZeros;

use super::handshake::{self, Answer, Offer};
use super::layout::Shared;
use crate::allocator::{Allocator, Contents, Region, Registrar};
use crate::link::process::{is_ready, lends_no_privilege};
use crate::link::*;
use crate::{Mapping, Permission, Span};

const QUOTA: MemoryQuota = MemoryQuota { bytes: 8 << 20, regions: 4 };
const TIMEOUT: Duration = Duration::from_secs(60);

fn caller(pid: Pid) -> Caller {
    Caller::Local { pid: pid.as_raw_pid(), uid: rustix::process::geteuid().as_raw() }
}

fn accept(config: LinkConfig, offer: &[u8], caller: Caller) -> std::io::Result<(Box<dyn AgentEnd>, Vec<u8>)> {
    acceptor(&config, &Arc::new(Mapping::private(1)?))?.accept(offer, caller, QUOTA)
}

fn link_with(host: LinkConfig, agent: LinkConfig) -> (Arc<dyn HostEnd>, Box<dyn AgentEnd>) {
    let (offer, dialing) = dial(&host).unwrap();
    let (agent, answer) = accept(agent, &offer, caller(rustix::process::getpid())).unwrap();
    (dialing.finish(&answer).unwrap(), agent)
}

fn link() -> (Arc<dyn HostEnd>, Box<dyn AgentEnd>) {
    link_with(LinkConfig::Shm, LinkConfig::Shm)
}

/// Library memory for `host` that no other test shares.
fn memory_of(host: &Arc<dyn HostEnd>) -> (Registrar, Arc<Allocator>) {
    let allocator = Arc::<Allocator>::default();
    (Registrar::new(host.clone(), allocator.clone()), allocator)
}

/// A host of release 0.1.0 that has the link's socket and files, and none of its manners.
fn bare_link() -> (Shared, OwnedFd, Vec<OwnedFd>, Box<dyn AgentEnd>) {
    bare_link_with(&[], QUOTA)
}

fn bare_link_with(more: &[u8], quota: MemoryQuota) -> (Shared, OwnedFd, Vec<OwnedFd>, Box<dyn AgentEnd>) {
    let offer = Offer { protocol: 1, name: handshake::random().unwrap(), probe_address: 0, probe_value: 0 };
    let listener = handshake::listen(offer.name).unwrap();
    let offer = [zerocopy::IntoBytes::as_bytes(&offer), more].concat();
    let (agent, answer) =
        super::ShmAcceptor { process_copy: true }.accept(&offer, Caller::Remote, quota).unwrap();
    let secret = handshake::decode::<Answer>(&answer).unwrap().secret;
    let (socket, files) = handshake::receive_files(&listener, secret).unwrap();
    (Shared::from_untrusted_file(files[0].as_fd()).unwrap(), socket, files, agent)
}

fn descriptor(slot: u16, generation: u32, body: &[u8]) -> Descriptor {
    Descriptor::new(Head { slot, generation, ..Head::default() }, body)
}

fn echo(agent: &mut dyn AgentEnd) -> bool {
    let mut got = Descriptor::new_zeroed();
    let found = agent.next_descriptor(&mut got).unwrap();
    if found {
        let Head { slot, generation, .. } = got.head;
        agent.complete(&Completion { slot, generation, status: CompletionStatus::Done, body: got.body() });
        agent.flush();
    }
    found
}

fn wait_readable(agent: &dyn AgentEnd) {
    let (fd, timeout) = (agent.fd(), TIMEOUT.try_into().unwrap());
    assert_eq!(rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)), Ok(1));
}

fn first_byte(span: Span) -> u8 {
    // SAFETY: each caller holds the mapping.
    unsafe { span.start().read_volatile() }
}

fn fill(span: Span, byte: u8) {
    // SAFETY: each caller holds the mapping.
    unsafe { span.start().write_bytes(byte, span.len()) }
}

/// A forked process, killed on drop, and a way to talk to it.
struct Child(Pid, UnixDatagram);

impl Child {
    fn fork(run: impl FnOnce(&UnixDatagram)) -> Self {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        // SAFETY: the child takes no lock but the allocator's, and never returns to the test harness.
        match Pid::from_raw(unsafe { libc::fork() }) {
            Some(pid) => Self(pid, ours),
            // SAFETY: it only ends the child.
            None => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(|| run(&theirs))).is_err().into()) },
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(self.0, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.0), WaitOptions::empty());
    }
}

fn receive(socket: &UnixDatagram) -> Vec<u8> {
    let mut bytes = [0; 256];
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let len = socket.recv(&mut bytes).unwrap();
    bytes[..len].to_vec()
}

#[test]
fn threads_post_every_body_length_for_several_laps_with_both_sides_sleeping() {
    let (host, mut agent) = link();
    let posts = REQUEST_SLOTS as u32;
    std::thread::scope(|scope| {
        for slot in [0, 1, REQUEST_SLOTS as u16 - 1] {
            let host = &host;
            scope.spawn(move || {
                for count in 0..posts {
                    let generation = (u32::MAX - 5).wrapping_add(count);
                    let body: Vec<u8> = (0..count % 209).map(|at| (at + count) as u8).collect();
                    assert!(!host.is_complete(slot, generation));
                    host.post(&descriptor(slot, generation, &body)).unwrap();
                    let (done, start) = (|| host.is_complete(slot, generation), Instant::now());
                    while !done() {
                        host.sleep(&done, TIMEOUT);
                        assert!(start.elapsed() < TIMEOUT, "a wake was lost");
                    }
                    let into = &mut [0; INLINE_BYTES];
                    assert_eq!(
                        host.completion(slot, generation, into),
                        Some((CompletionStatus::Done, &body[..]))
                    );
                }
            });
        }
        for _ in 0..3 * posts {
            while !echo(&mut *agent) {
                if agent.arm() {
                    wait_readable(&*agent);
                    agent.service().unwrap();
                }
                agent.disarm();
            }
        }
    });
}

#[test]
fn a_post_whose_doorbell_fails_counts_as_posted_and_ends_the_link() {
    let (offer, dialing) = dial(&LinkConfig::Shm).unwrap();
    let (mut agent, answer) = accept(LinkConfig::Shm, &offer, Caller::Remote).unwrap();
    let host = dialing.finish(&answer).unwrap();
    // The agent's epoll instance lists the doorbell, with the token 0. A write fails once its counter is full.
    let watched = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", agent.fd().as_raw_fd())).unwrap();
    let entries = watched.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let doorbell = entries.filter(|words| words[0] == "tfd:").find(|words| words[5] == "0").unwrap()[1];
    // SAFETY: the agent keeps the doorbell open.
    let doorbell = unsafe { BorrowedFd::borrow_raw(doorbell.parse().unwrap()) };
    rustix::io::write(doorbell, &(u64::MAX - 1).to_ne_bytes()).unwrap();
    assert!(agent.arm());
    host.post(&descriptor(0, 1, &[])).unwrap();
    assert!(host.check().is_err() && !host.disconnect(), "the agent may still use the buffers");
    assert!(host.post(&descriptor(1, 1, &[])).is_err());
    assert!(echo(&mut *agent) && !echo(&mut *agent));
}

#[test]
fn only_the_first_post_to_an_armed_agent_rings() {
    let (host, mut agent) = link();
    let rung = |agent: &dyn AgentEnd| is_ready(agent.fd(), PollFlags::IN).unwrap();
    host.post(&descriptor(0, 1, &[])).unwrap();
    assert!(!rung(&*agent) && !agent.arm() && echo(&mut *agent) && agent.arm());
    host.post(&descriptor(1, 1, &[])).unwrap();
    assert!(rung(&*agent));
    agent.service().unwrap();
    host.post(&descriptor(2, 1, &[])).unwrap();
    assert!(!rung(&*agent));
}

#[test]
fn library_buffers_share_the_agent_s_mapping_and_come_back_zeroed_without_the_agent() {
    let (host, mut agent) = link();
    let (memory, mut distances) = (memory_of(&host).0, std::collections::BTreeSet::new());
    for round in 0..3000 {
        let Region { handle, block } = memory.allocate(1 + round % 3 * 70_000, Contents::Zeros).unwrap();
        assert_eq!(first_byte(block.span()), 0);
        fill(block.span(), 7);
        if round % 64 == 0 {
            let resolved = agent.resolve(&handle.name().slice(5, 9)).unwrap();
            let span = resolved.span();
            assert_eq!((first_byte(span), span.len()), (7, 9));
            fill(span, 9);
            assert_eq!(first_byte(block.span().get(13, 1).unwrap()), 9);
            distances.insert(span.start().addr().wrapping_sub(block.span().start().addr()));
        }
    }
    assert_eq!(distances.len(), 1);
}

#[test]
fn the_host_refuses_what_is_over_the_quota_and_counts_idle_blocks_until_they_are_released() {
    let (host, _agent) = link();
    let memory = memory_of(&host).0;
    let allocate = |bytes| memory.allocate(bytes, Contents::Zeros);
    assert!(allocate(9 << 20).err().unwrap().to_string().contains("allows 8 MiB"));
    let held: Vec<Region> = (0..8).map(|_| allocate(1 << 20).unwrap()).collect();
    assert_eq!(allocate(1).err().unwrap().kind(), ErrorKind::QuotaExceeded);
    drop(held);
    assert!(allocate(8 << 20).is_err());
    memory.release_unused();
    allocate(8 << 20).unwrap();
}

#[test]
fn only_the_extents_of_a_block_that_calls_name_are_registered() {
    const MIB: usize = 1 << 20;
    let (host, _agent) = link();
    let (memory, allocator) = memory_of(&host);
    let block = allocator.block(101 * MIB, Contents::Zeros).unwrap();
    let registered = |offset, bytes| {
        let span = memory.register(block.span().get(offset, bytes).unwrap()).unwrap().unwrap().span();
        (block.span().offset_of(span).unwrap() / MIB, span.len() / MIB)
    };
    assert_eq!([registered(11 * MIB, 5), registered(14 * MIB, 1)], [(10, 2), (14, 2)]);
    assert_eq!([registered(11 * MIB, 2 * MIB), registered(10 * MIB, 1)], [(10, 4), (10, 4)]);
    assert_eq!([registered(13 * MIB, 2 * MIB), registered(100 * MIB, 1)], [(10, 6), (100, 1)]);
    assert!(memory.register(Span::new(block.span().start(), 102 * MIB)).unwrap().is_none());
}

#[test]
fn the_agent_maps_a_host_s_file_only_if_it_is_one_sealed_memfd_and_only_within_it() {
    const FILE_BYTES: u64 = 1 << 40;
    let sealed = crate::memory::sealed_file(FILE_BYTES).unwrap();
    let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, FILE_BYTES).unwrap();
    let other = UnixDatagram::unbound().unwrap();
    let name = |address, bytes| BufferRef { address, bytes, key: 0, kind: MemoryKind::Region as u32 };
    let agent_given = |files: &[std::os::fd::BorrowedFd<'_>]| {
        let (_, socket, _, agent) = bare_link_with(handshake::OWN_FILE, QUOTA);
        handshake::send_files(&socket, [0; 2], files).unwrap();
        agent
    };
    for files in [&[][..], &[unsealed.as_fd()], &[other.as_fd()], &[sealed.as_fd(); 2], &[sealed.as_fd(); 4]]
    {
        assert!(agent_given(files).resolve(&name(0, 1)).is_err());
    }
    let mut agent = agent_given(&[sealed.as_fd()]);
    assert!(
        agent.resolve(&name(FILE_BYTES - 1, 1)).is_ok() && agent.resolve(&name(FILE_BYTES - 1, 2)).is_err()
    );
    // Windows that no request holds make room for others, and those that requests hold are limited.
    assert!((0..40).all(|index| agent.resolve(&name(index << 30, 1)).is_ok()));
    let held: Vec<_> = (0..40).filter_map(|index| agent.resolve(&name(index << 30, 1)).ok()).collect();
    assert_eq!(held.len(), 16);
    assert_eq!(agent.resolve(&name(99 << 30, 1)).err(), Some(BufferRefusal::OverQuota));
}

#[test]
fn an_agent_that_takes_no_file_is_said_to_be_too_old() {
    let (offer, dialing) = dial(&LinkConfig::Shm).unwrap();
    let (_agent, answer) = accept(LinkConfig::Shm, &offer, Caller::Remote).unwrap();
    let error = dialing.finish(&answer[..size_of::<Answer>()]).err().unwrap();
    assert!(error.to_string().contains("upgrade the agent"));
}

#[test]
fn the_agent_keeps_the_quota_itself() {
    let (shared, _socket, _files, mut agent) = bare_link();
    let mut claim = |key, bytes| agent.resolve(&list_region(&shared, key, bytes)).is_ok();
    assert!(claim(0, 6 << 20) && !claim(1, 3 << 20) && claim(1, 2 << 20));
    assert!(claim(0, 4096) && !claim(4, 4096) && !claim(2, (1 << 40) - 1));
}

/// Lists a region as release 0.1.0 does, and returns its name.
fn list_region(shared: &Shared, key: u32, bytes: u64) -> BufferRef {
    shared.regions()[key as usize].store(u64::from(key) << 40 | bytes, Relaxed);
    BufferRef { address: 0, bytes, key, kind: MemoryKind::Region as u32 }
}

fn committed_bytes(file: &OwnedFd) -> i64 {
    rustix::fs::fstat(file).unwrap().st_blocks * 512
}

#[test]
fn the_agent_commits_no_page_of_a_region_that_is_only_listed() {
    let (shared, _socket, files, mut agent) = bare_link();
    agent.resolve(&list_region(&shared, 0, 4 << 20)).unwrap();
    assert_eq!(committed_bytes(&files[1]), 0);
}

/// This crowds its process, so it has one of its own.
#[test]
fn a_released_library_is_told_to_wait_while_the_agent_is_crowded_and_unused_mappings_give_way() {
    let child = Child::fork(|parent| {
        let large = MemoryQuota { bytes: u64::MAX, regions: 4096 };
        let (idle_shared, _socket, _, mut idle) = bare_link_with(&[], large);
        let (shared, _socket, _, mut agent) = bare_link_with(&[], large);
        let hold = |key| idle.resolve(&list_region(&idle_shared, key, 1 << 39)).ok();
        let _open_requests: Vec<_> = (0..).map_while(hold).collect();
        let hold = |key| agent.resolve(&list_region(&shared, key, 1 << 30)).ok();
        let held: Vec<_> = (0..).map_while(hold).collect();
        let next = list_region(&shared, held.len() as u32, 1 << 30);
        let limit = held.len() as u32 / 3;
        assert_eq!(agent.resolve(&next).err(), Some(BufferRefusal::Crowded(Misuse::RequestQuota { limit })));
        assert!(!idle.release_unused_mappings(1));
        drop(_open_requests);
        assert!(
            agent.resolve(&next).is_err() && idle.release_unused_mappings(1) && agent.resolve(&next).is_ok()
        );
        parent.send(b"passed").unwrap();
    });
    assert_eq!(receive(&child.1), b"passed");
}

#[test]
fn the_buffers_of_a_released_library_are_freed_when_it_is_killed_though_its_file_stays_open() {
    for is_killed in [false, true] {
        let name = handshake::random().unwrap();
        let host = Child::fork(|parent| {
            let listener = handshake::listen(name).unwrap();
            parent.send(b"listening").unwrap();
            let secret = handshake::decode::<Answer>(&receive(parent)).unwrap().secret;
            let (_socket, files) = handshake::receive_files(&listener, secret).unwrap();
            rustix::io::pwrite(&files[1], &[1; 4096], 0).unwrap();
            parent
                .send(format!("/proc/{}/fd/{}", std::process::id(), files[1].as_raw_fd()).as_bytes())
                .unwrap();
            std::thread::sleep(TIMEOUT);
        });
        receive(&host.1);
        let offer = Offer { protocol: 1, name, probe_address: 0, probe_value: 0 };
        let (agent, answer) =
            accept(LinkConfig::Shm, zerocopy::IntoBytes::as_bytes(&offer), caller(host.0)).unwrap();
        host.1.send(&answer).unwrap();
        // This descriptor stands for that of a forked child.
        let file = std::fs::File::open(String::from_utf8(receive(&host.1)).unwrap()).unwrap().into();
        let _living_host = (!is_killed).then_some(host);
        drop(agent);
        assert_eq!(committed_bytes(&file) == 0, is_killed);
    }
}

#[test]
fn a_client_reaches_only_its_own_memory() {
    let ((host, mut agent), (_other, mut others_agent)) = (link(), link());
    let region = memory_of(&host).0.allocate(4096, Contents::Zeros).unwrap();
    let own = region.handle.name();
    assert!(others_agent.resolve(&own).is_err());
    for foreign in [
        own.slice(0, QUOTA.bytes + 1),
        BufferRef { address: u64::MAX, bytes: 2, ..own },
        BufferRef { key: own.key + 1, ..own },
        BufferRef { key: own.key + (1 << 16), ..own },
        BufferRef { key: u32::MAX, ..own },
        BufferRef { kind: MemoryKind::Rdma as u32, ..own },
        BufferRef { kind: 99, ..own },
        BufferRef { address: u64::MAX, kind: MemoryKind::Process as u32, ..own },
    ] {
        assert!(agent.resolve(&foreign).is_err());
    }
}

#[test]
fn garbage_in_shared_memory_ends_only_in_an_error() {
    let mut random = fastrand::Rng::with_seed(1);
    let (shared, _socket, _files, mut agent) = bare_link();
    let (ring, mut got) = (shared.ring().0, Descriptor::new_zeroed());
    for position in (0..500).map(|count| super::ring::FIRST_POSITION.wrapping_add(count)) {
        let entry = &ring[position as usize % REQUEST_SLOTS];
        entry.payload.iter().for_each(|word| word.store(random.u64(..), Relaxed));
        entry.word.store(position, Relaxed);
        assert!(agent.next_descriptor(&mut got).unwrap());
        let key = random.u32(..4) | random.u32(..64) << 16;
        let listing = u64::from(key) << 40 | random.u64(..) >> random.u32(..64);
        shared.regions()[key as usize % 4].store(listing, Relaxed);
        let buffer = BufferRef { address: random.u64(..99), bytes: random.u64(1..99), key, kind: 1 };
        if let Ok(resolved) = agent.resolve(&buffer) {
            fill(resolved.span(), 1);
        }
    }
    ring.iter().for_each(|entry| entry.word.store(random.u64(..), Relaxed));
    assert!(!agent.arm());
    assert!(matches!(agent.next_descriptor(&mut got), Err(LinkError::Broken(_))));
}

#[test]
fn a_host_can_neither_shrink_a_file_nor_make_the_agent_block() {
    let (_shared, _socket, files, mut agent) = bare_link();
    assert!(files[..2].iter().all(|file| rustix::fs::ftruncate(file, 0).is_err()));
    rustix::io::ioctl_fionbio(&files[2], false).unwrap();
    rustix::io::write(&files[2], &1u64.to_le_bytes()).unwrap();
    rustix::io::read(&files[2], &mut [0; 8]).unwrap();
    agent.service().unwrap();
}

#[test]
fn an_unsealed_or_wrong_file_is_not_mapped() {
    let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, 4 << 20).unwrap();
    let short = Mapping::shared(1).unwrap().1;
    let socket = UnixDatagram::unbound().unwrap().into();
    assert!([unsealed, short, socket].iter().all(|file| Shared::from_untrusted_file(file.as_fd()).is_err()));
}

#[test]
fn an_offer_is_answered_in_its_own_protocol_if_the_agent_serves_that() {
    for protocol in OLDEST_PROTOCOL - 1..=PROTOCOL + 1 {
        let (mut offer, _dialing) = dial(&LinkConfig::Shm).unwrap();
        offer[..4].copy_from_slice(&protocol.to_le_bytes());
        let answered = accept(LinkConfig::Shm, &offer, Caller::Remote)
            .map(|(_, answer)| handshake::decode::<Answer>(&answer).unwrap().protocol);
        let is_served = (OLDEST_PROTOCOL..=PROTOCOL).contains(&protocol);
        let expected = if is_served { Ok(protocol.into()) } else { Err(ErrorKind::InvalidData) };
        assert_eq!(answered.map_err(|error| error.kind()), expected);
    }
}

#[test]
fn a_bad_offer_or_answer_is_refused() {
    let refusal = |offer: &[u8], caller| accept(LinkConfig::Shm, offer, caller).err().unwrap().kind();
    let (offer, dialing) = dial(&LinkConfig::Shm).unwrap();
    assert_eq!(refusal(&offer[..39], Caller::Remote), ErrorKind::InvalidData);
    assert_eq!(refusal(&[9; 40], Caller::Remote), ErrorKind::InvalidData);
    let other = Child::fork(|parent| drop(receive(parent)));
    assert_eq!(refusal(&offer, caller(other.0)), ErrorKind::PermissionDenied);
    let (_agent, mut answer) = accept(LinkConfig::Shm, &offer, Caller::Remote).unwrap();
    answer[8] ^= 1;
    assert_eq!(dialing.finish(&answer).err().unwrap().kind(), ErrorKind::NotConnected);
    let nobody = [&offer[..8], &[0; 32]].concat();
    assert_eq!(refusal(&nobody, Caller::Remote), ErrorKind::ConnectionRefused);
}

#[test]
fn plain_memory_is_copied_within_its_range_until_the_link_ends() {
    let (host, mut agent) = link();
    let (mut plain, mut staged) = ([1u8, 2, 3, 4], [0u8; 2]);
    let local = Span::new(staged.as_mut_ptr(), 2);
    // SAFETY: both arrays outlive every use of their spans.
    unsafe {
        let span = Span::new(plain.as_mut_ptr(), 4);
        let buffer =
            host.register(span, Permission::ReadWrite, KeyLifetime::OneCall).unwrap().unwrap().name();
        let memory = agent.resolve(&buffer).unwrap().process_memory().unwrap().clone();
        memory.copy(Direction::Fetch, 2, local).unwrap();
        memory.copy(Direction::Store, 0, local).unwrap();
        assert!(memory.copy(Direction::Store, 3, local).is_err());
        let unmapped = agent.resolve(&BufferRef { address: 8, ..buffer }).unwrap();
        assert!(unmapped.process_memory().unwrap().copy(Direction::Fetch, 0, local).is_err());
        drop(agent);
        assert!(memory.copy(Direction::Store, 2, local).is_err());
    }
    assert_eq!(plain, [3, 4, 3, 4]);
}

#[test]
fn either_end_can_turn_cross_process_copy_off() {
    use LinkConfig::{Shm, ShmSharedOnly};
    for (host, mut agent) in [link_with(Shm, ShmSharedOnly), link_with(ShmSharedOnly, Shm)] {
        // SAFETY: the span is empty.
        let handle = unsafe { host.register(Span::EMPTY, Permission::Read, KeyLifetime::OneCall) };
        assert!(handle.unwrap().is_none());
        assert!(
            agent
                .resolve(&BufferRef { address: 8, bytes: 8, key: 0, kind: MemoryKind::Process as u32 })
                .is_err()
        );
    }
}

#[test]
fn an_agent_copies_only_for_clients_as_strong_as_itself() {
    assert!(lends_no_privilege(0, true, 0) && lends_no_privilege(1000, false, 1000));
    assert!(!lends_no_privilege(0, true, 1000) && !lends_no_privilege(1000, true, 1000));
    assert!(!lends_no_privilege(999, false, 1000));
}

#[test]
fn a_killed_host_is_noticed_while_its_child_holds_the_socket() {
    let host = Child::fork(|parent| {
        let (offer, dialing) = dial(&LinkConfig::Shm).unwrap();
        parent.send(&offer).unwrap();
        let host = dialing.finish(&receive(parent)).unwrap();
        host.post(&descriptor(0, 1, b"last")).unwrap();
        let _holder = Child::fork(|_| drop(receive(parent)));
        parent.send(&[]).unwrap();
        std::thread::sleep(TIMEOUT);
    });
    let (mut agent, answer) = accept(LinkConfig::Shm, &receive(&host.1), caller(host.0)).unwrap();
    host.1.send(&answer).unwrap();
    receive(&host.1);
    agent.service().unwrap();
    rustix::process::kill_process(host.0, Signal::KILL).unwrap();
    wait_readable(&*agent);
    assert!(matches!(agent.service(), Err(LinkError::Closed)) && echo(&mut *agent));
    host.1.send(b"release the holder").unwrap();
}

#[test]
fn only_a_dead_agent_has_surely_lost_its_access() {
    let (host, agent) = link();
    drop(agent);
    assert!(matches!(host.check(), Err(LinkError::Broken(_))) && !host.disconnect());
    assert!(host.post(&descriptor(0, 1, &[])).is_err());

    let (host, mut agent) = link();
    assert!(!host.disconnect() && !host.disconnect());
    assert!(matches!(agent.service(), Err(LinkError::Closed)));

    let (offer, dialing) = dial(&LinkConfig::Shm).unwrap();
    let us = caller(rustix::process::getpid());
    let agent = Child::fork(|parent| {
        let (_agent, answer) = accept(LinkConfig::Shm, &offer, us).unwrap();
        parent.send(&answer).unwrap();
        receive(parent);
    });
    let host = dialing.finish(&receive(&agent.1)).unwrap();
    rustix::process::kill_process(agent.0, Signal::STOP).unwrap();
    host.check().unwrap();
    drop(agent);
    assert!(matches!(host.check(), Err(LinkError::Closed)) && host.disconnect());
}

#[test]
fn a_forked_child_that_drops_everything_harms_nothing() {
    let (host, agent) = link();
    let region =
        Registrar::new(host.clone(), Allocator::global().clone()).allocate(1, Contents::Any).unwrap();
    fill(region.block.span(), 5);
    let mut held = Some((host, agent, region));
    let child = Child::fork(|parent| {
        let inherited = held.take().unwrap();
        assert!(!inherited.0.disconnect());
        drop(inherited);
        parent.send(&[]).unwrap();
    });
    receive(&child.1);
    let (host, mut agent, region) = held.unwrap();
    assert!(host.check().is_ok() && agent.service().is_ok() && agent.resolve(&region.handle.name()).is_ok());
    assert_eq!(first_byte(region.block.span()), 5);
}
