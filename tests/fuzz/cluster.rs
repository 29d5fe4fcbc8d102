//! Drivers with real links and fabrics, and ranks that post whatever they are given.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_driver::{Config, Driver};
use outboard_proto::{
    BufferRef, Collective, CompletionStatus, Descriptor, Fault, Head, INLINE_BYTES, Signature,
};
use outboard_proto::{Opcode, TeamId, TeamSpec};
use outboard_transport::allocator::{Contents, Region, Registrar};
use outboard_transport::link::{HostEnd, LinkConfig};

use crate::calls::{self, ValidCall};
use crate::drivers;
use crate::input::Input;
use crate::proxy::Proxy;

const DRIVERS: usize = 3;
const MAX_RANKS: usize = 6;
/// A rank's memory is an input and an output of this size, and then a table for each request.
pub const BUFFER_BYTES: u64 = 128 << 10;
const TABLE_BYTES: u64 = 256;
const MAX_REQUESTS: u64 = 16;
/// The drivers count as idle when nothing has moved for this long, which is longer than the engine's own delays.
const IDLE_TIME: Duration = Duration::from_micros(2500);
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct RawRank {
    pub rank: u32,
    pub ranks: u32,
    team: u32,
    region: Region,
    link: Arc<dyn HostEnd>,
    posted: Vec<Head>,
}

impl RawRank {
    pub fn next_head(&self) -> Head {
        Head { slot: self.posted.len() as u16, generation: 1, team: self.team, ..Head::default() }
    }

    pub fn memory(&self) -> BufferRef {
        self.region.handle.name()
    }

    fn table_at(request: usize) -> u64 {
        2 * BUFFER_BYTES + request as u64 * TABLE_BYTES
    }

    fn edit(&self, offset: u64, bytes: u64, edit: impl FnOnce(&mut [u8])) {
        let span = self.region.block.span().get(offset as usize, bytes as usize).unwrap();
        // SAFETY: the span is mapped, and the drivers run on this thread.
        edit(unsafe { std::slice::from_raw_parts_mut(span.start(), span.len()) });
    }

    pub fn next_table(&self, table: &[u8]) -> BufferRef {
        let (offset, bytes) = (Self::table_at(self.posted.len()), table.len() as u64);
        self.edit(offset, bytes, |place| place.copy_from_slice(table));
        self.memory().slice(offset, bytes)
    }

    /// Edits the start of the tables of the last request and of the next.
    pub fn edit_tables(&self, mut edit: impl FnMut(&mut [u8])) {
        for request in self.posted.len().saturating_sub(1)..=self.posted.len() {
            self.edit(Self::table_at(request), 32 * u64::from(self.ranks), &mut edit);
        }
    }

    pub fn post(&mut self, descriptor: Descriptor) {
        self.posted.push(descriptor.head);
        // Posting fails once the driver has dropped this client.
        self.link.post(&descriptor).ok();
    }

    pub fn is_complete(&self) -> bool {
        self.posted.iter().all(|head| self.link.is_complete(head.slot, head.generation))
    }

    /// How each request has ended, by the name of its fault.
    fn outcomes(&self) -> impl Iterator<Item = String> {
        self.posted.iter().map(|head| {
            let name = match self.link.completion(head.slot, head.generation, &mut [0; INLINE_BYTES]) {
                None => "Open".into(),
                Some((CompletionStatus::Done, _)) => "Done".into(),
                Some((CompletionStatus::Failed, body)) => {
                    match Fault::decode(body).expect("a fault can be decoded") {
                        Fault::Misuse { misuse, .. } => format!("{misuse:?} {misuse}"),
                        fault => format!("{fault:?} {fault}"),
                    }
                }
            };
            name.split([' ', '(']).next().unwrap().to_owned()
        })
    }
}

pub struct Cluster {
    /// Each driver, with the address of the proxy through which its peers reach it.
    drivers: Vec<(Driver, SocketAddr)>,
    pub proxy: Proxy,
    pub ranks: Vec<RawRank>,
    pub outcomes: Vec<String>,
    /// Gives each team a new id, so that no case meets what the drivers remember of an earlier one.
    teams_made: u64,
}

impl Cluster {
    pub fn new() -> Self {
        let mut config = Config::default();
        (config.pool_bytes, config.chunk_bytes, config.silence) = (Some(1 << 20), Some(8 << 10), None);
        // A made-up address must never reach this process's own memory.
        config.links = vec![LinkConfig::ShmSharedOnly];
        // A made-up length must not make a case move gigabytes.
        config.quota.memory.bytes = 1 << 20;
        let drivers = [0; DRIVERS].map(|_| Driver::new(&config).unwrap());
        let fabrics = drivers
            .each_ref()
            .map(|driver| (driver.handle().agent_id(), driver.handle().fabrics()[0].address));
        let (proxy, addresses) = Proxy::new(&fabrics);
        Self {
            drivers: drivers.into_iter().zip(addresses).collect(),
            proxy,
            ranks: Vec::new(),
            outcomes: Vec::new(),
            teams_made: 0,
        }
    }

    /// A valid team whose rank `r` is on the driver `placement[r]`.
    pub fn spec(&mut self, placement: Vec<u32>) -> TeamSpec {
        let count = *placement.iter().max().unwrap() as usize + 1;
        let mut spec = drivers::spec(self.drivers[..count].iter().map(|(driver, _)| driver), placement);
        for (node, (_, address)) in spec.nodes.iter_mut().zip(&self.drivers) {
            (node.name, node.address) = ("agent".try_into().unwrap(), address.to_string());
        }
        self.teams_made += 1;
        // The ids are far apart, so that a corrupt one is not that of the previous team.
        TeamSpec { id: TeamId(fastrand::Rng::with_seed(self.teams_made).u64(..)), ..spec }
    }

    /// A valid team on at least `min_drivers`, with the size, placement and racks that the input chooses.
    pub fn choose_spec(&mut self, input: &mut Input, min_drivers: usize) -> TeamSpec {
        let count = input.in_range(min_drivers..=DRIVERS);
        let mut placement: Vec<u32> =
            (0..input.in_range(count..=MAX_RANKS)).map(|rank| (rank % count) as u32).collect();
        for rank in 1..placement.len() {
            placement.swap(rank, input.in_range(0..=rank));
        }
        let (mut spec, mut group) = (self.spec(placement), 0);
        for node in &mut spec.nodes {
            node.group = group;
            group += input.in_range(0..=1);
        }
        spec
    }

    /// Keeps a corrupt description from making a driver connect to anything but the proxy.
    pub fn restrict_to_proxy(&self, spec: &mut TeamSpec) {
        for (node, (_, address)) in spec.nodes.iter_mut().zip(self.drivers.iter().cycle()) {
            let is_valid = node.address.parse::<SocketAddr>().is_ok();
            node.address = if is_valid { address.to_string() } else { String::new() };
        }
    }

    /// Attaches a client for each rank, and keeps the clients that the drivers let join the team.
    pub fn form(&mut self, spec: &TeamSpec) {
        self.form_with_first_ranks(spec, MAX_RANKS);
    }

    /// Like [`Self::form`], but only the first `ranks` ranks join.
    pub fn form_with_first_ranks(&mut self, spec: &TeamSpec, ranks: usize) {
        for (rank, &node) in (0..).zip(&spec.placement).take(ranks) {
            let (driver, _) = &mut self.drivers[node as usize % DRIVERS];
            let Ok((link, team)) = drivers::join(driver, &LinkConfig::ShmSharedOnly, spec, rank) else {
                self.outcomes.push("Refused".into());
                continue;
            };
            let bytes = RawRank::table_at(MAX_REQUESTS as usize) as usize;
            let region =
                Registrar::new(link.clone(), Arc::default()).allocate(bytes, Contents::Zeros).unwrap();
            let ranks = spec.placement.len().min(MAX_RANKS) as u32;
            self.ranks.push(RawRank { rank, ranks, team, region, link, posted: Vec::new() });
        }
    }

    /// Polls the proxy and every driver `times` times. Returns whether the last poll found any work.
    pub fn poll(&mut self, times: usize) -> bool {
        let mut poll =
            || self.drivers.iter_mut().fold(self.proxy.poll(), |busy, (driver, _)| driver.progress() | busy);
        (0..times).fold(false, |_, _| poll())
    }

    /// Runs until every request has ended or nothing moves. A peer that drops a frame may stall its team.
    pub fn run_until_idle(&mut self) {
        let (started, mut moved) = (Instant::now(), Instant::now());
        while !self.ranks.iter().all(RawRank::is_complete) {
            let is_late = moved.elapsed() > IDLE_TIME;
            if self.poll(1) {
                moved = Instant::now();
            } else if is_late {
                break;
            }
            assert!(started.elapsed() < TIMEOUT, "the drivers never come to rest");
        }
    }

    pub fn run_until(&mut self, what: &str, holds: impl Fn(&[RawRank]) -> bool) {
        let started = Instant::now();
        while !holds(&self.ranks) {
            assert!(started.elapsed() < TIMEOUT, "gave up waiting until {what}");
            self.poll(1);
        }
    }

    /// Like [`Self::clear`], but the ranks abort their team before they exit.
    pub fn abort_and_clear(&mut self) -> Vec<String> {
        self.outcomes.extend(self.ranks.iter().flat_map(RawRank::outcomes));
        self.ranks.iter_mut().for_each(|rank| rank.post(calls::team_operation(rank, Opcode::Abort as u8)));
        self.poll(2);
        self.ranks.clear();
        self.clear()
    }

    /// Ends the clients, waits until the drivers hold nothing, and returns the case's outcomes.
    pub fn clear(&mut self) -> Vec<String> {
        self.outcomes.extend(self.ranks.iter().flat_map(RawRank::outcomes));
        self.ranks.clear();
        self.proxy.reset();
        let (started, mut moved) = (Instant::now(), Instant::now());
        loop {
            // The drivers must notice the reset connections now, or the next case would fail on them.
            let is_quiet = moved.elapsed() > IDLE_TIME / 10;
            if self.poll(1) {
                moved = Instant::now();
            } else if moved.elapsed() > IDLE_TIME {
                // Only a grace period is left to wait for.
                std::thread::sleep(IDLE_TIME);
            }
            let held = self.drivers.iter().map(|(driver, _)| driver.stats());
            let held: Vec<_> = held.map(|stats| (stats.clients, stats.teams, stats.slots_in_use)).collect();
            if is_quiet && moved.elapsed() > IDLE_TIME / 10 && held == [(0, 0, 0); DRIVERS] {
                return std::mem::take(&mut self.outcomes);
            }
            assert!(started.elapsed() < TIMEOUT, "clients, teams and slots are still held: {held:?}");
        }
    }

    /// Requires a right sum across all the drivers.
    pub fn assert_allreduce_works(&mut self) {
        const BYTES: u64 = 100_000;
        let started = Instant::now();
        let spec = self.spec(vec![0, 1, 2, 0]);
        self.form(&spec);
        let checks = Arc::new(());
        self.drivers.iter_mut().for_each(|(driver, _)| driver.check_connections(spec.id, checks.clone()));
        while Arc::strong_count(&checks) > 1 {
            assert!(started.elapsed() < TIMEOUT, "a connection neither answers nor ends");
            self.poll(1);
        }
        for rank in &mut self.ranks {
            rank.edit(0, BYTES, |input| input.fill(1));
            rank.post(ValidCall::of(Signature::new(Collective::Allreduce, BYTES)).descriptor(rank));
        }
        self.run_until("the allreduce completes", |ranks| ranks.iter().all(RawRank::is_complete));
        for rank in &self.ranks {
            assert!(rank.outcomes().eq(["Done"]), "{:?}", rank.outcomes().next());
            rank.edit(BUFFER_BYTES, BYTES, |output| {
                assert!(output.iter().all(|&sum| u32::from(sum) == rank.ranks))
            });
        }
        assert_eq!(self.clear(), vec!["Done"; spec.placement.len()]);
    }
}
