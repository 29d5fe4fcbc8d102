//! What one team costs each agent in connections and in memory, as it grows.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout as Block, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use outboard_engine::{Access, Layout, Limits};
use outboard_proto::{Collective, Opcode, Signature};
use outboard_sim::{RankCall, TeamSetup, World, placement};

static FREED: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, block: Block) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(block) }
    }

    unsafe fn dealloc(&self, start: *mut u8, block: Block) {
        FREED.fetch_add(block.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, block) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn heap_kib<T>(value: T) -> usize {
    let before = FREED.load(Relaxed);
    drop(value);
    (FREED.load(Relaxed) - before).div_ceil(1024)
}

fn most_peers(world: &World, agents: u32) -> u32 {
    let mut peers = vec![0; agents as usize];
    world.traffic().for_each(|(from, ..)| peers[from as usize] += 1);
    peers.into_iter().max().unwrap_or(0)
}

fn main() {
    println!(
        "| Agents | Ranks | Connections | After a shrink | Team description | Engine |\n|---|---|---|---|---|---|"
    );
    for (agents, ranks) in [(60, 2048), (4096, 4096)] {
        let limits = Limits::within(256 << 20, 128 << 10).expect("these are an agent's defaults");
        let mut placement = placement::interleaved(agents, ranks);
        placement.sort_unstable();
        let setup = TeamSetup { limits, ..TeamSetup::roomy(placement) };
        let mut world = setup.world(1).without_data();
        let team = world.add_team(setup.spec(1));
        let calls = [(Collective::Barrier, 0), (Collective::Allreduce, 8), (Collective::Bcast, 1 << 20)];
        for (collective, bytes) in calls {
            for rank in 0..ranks {
                world.post(
                    0,
                    team,
                    rank,
                    RankCall::without_data(Signature::new(collective, bytes), rank, ranks, Access::Mapped),
                );
            }
        }
        world.run();
        let healthy = most_peers(&world, agents);
        world.crash(0, 0);
        for rank in 0..ranks {
            world.post_control(0, team, rank, Opcode::Shrink, 0);
        }
        world.run();
        let shrunk = most_peers(&world, agents);
        let description = heap_kib(Layout::new(setup.spec(1)));
        // An engine that is not the last to go frees only what is its own.
        let mut engines = world.into_engines();
        let engine = engines.drain(..agents as usize - 1).map(heap_kib).max().unwrap_or(0);
        println!("| {agents} | {ranks} | {healthy} | {shrunk} | {description} KiB | {engine} KiB |");
    }
}
