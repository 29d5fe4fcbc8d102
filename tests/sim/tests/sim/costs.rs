//! What schedules cost in copies, traffic, peers and memory.

use std::collections::BTreeSet;

use fastrand::Rng;
use outboard_engine::{Access, Limits};
use outboard_proto::Algorithm::{self, *};
use outboard_proto::Collective::{self, *};
use outboard_proto::{DataType, Signature};
use outboard_sim::{RankCall, SimJob, TeamOperation, TeamSetup, World, placement};

use crate::common::{each_algorithm, operation, signature};

fn mapped(placement: Vec<u32>) -> TeamSetup {
    TeamSetup {
        access: Some(Access::Mapped),
        fabric_takes_any_memory: Some(true),
        ..TeamSetup::roomy(placement)
    }
}

fn run(setup: &TeamSetup, signature: Signature, elements: u64) -> (World, TeamOperation) {
    let operation = TeamOperation {
        in_place: false,
        ..operation(signature, setup.ranks(), elements, &mut Rng::with_seed(3))
    };
    let mut world = setup.world(1);
    let mut job = SimJob::new(&mut world, setup, 1);
    job.pause_bits = 0;
    let posted = job.post(&mut world, &operation);
    world.run();
    assert_eq!(posted.compare(&world, &operation.outputs()), Ok(()));
    (world, operation)
}

#[test]
fn one_agent_writes_each_byte_once_and_stages_nothing() {
    for (collective, algorithm) in each_algorithm(Collective::ALL) {
        let (world, operation) = run(&mapped(vec![0; 4]), signature(collective, algorithm, 0), 30_000);
        let output_bytes = operation.outputs().concat().len() as u64;
        let copied_bytes = if collective.reduces() { 0 } else { output_bytes };
        assert_eq!(world.counters().copied_bytes, copied_bytes, "{collective} {algorithm}");
        // The last prefix of an exscan is nobody's result.
        assert!(world.counters().most_slots == 0 || collective == Exscan, "{collective} {algorithm}");
    }
}

#[test]
fn a_small_allreduce_on_one_agent_is_one_kernel_call() {
    let (world, _) =
        run(&mapped(vec![0; 2]), Signature { dtype: DataType::F64, ..Signature::new(Allreduce, 0) }, 1);
    assert_eq!((world.counters().reductions, world.counters().copied_bytes), (1, 0));
}

#[test]
fn two_agents_send_each_byte_once_each_way_and_copy_none() {
    for (dtype, each) in [(DataType::F32, 1), (DataType::F32, 3), (DataType::Bf16, 1)] {
        let signature = Signature { dtype, ..Signature::new(Allreduce, 0) };
        let (world, operation) = run(&mapped(placement::blocked(2, each)), signature, 1 << 19);
        let bytes = operation.signature.bytes;
        assert_eq!(world.traffic().collect::<Vec<_>>(), [(0, 1, bytes), (1, 0, bytes)]);
        // Only the half that arrives finished is copied, and only to the other ranks.
        assert_eq!(world.counters().copied_bytes, bytes * u64::from(each - 1));
    }
}

#[test]
fn when_staging_over_rdma_the_only_copies_are_the_host_link_s() {
    for (agents, each) in [(2, 1), (5, 1), (5, 3)] {
        let placement = placement::blocked(agents, each);
        let setup = TeamSetup {
            access: Some(Access::Device),
            fabric_takes_any_memory: Some(false),
            direct: Some(false),
            ..TeamSetup::roomy(placement)
        };
        for (collective, each_rank) in [(Allreduce, 2), (Bcast, 1)] {
            let (world, operation) = run(&setup, signature(collective, Ring, 0), 120_000);
            let expected = operation.signature.bytes * u64::from(agents * each * each_rank);
            assert_eq!(world.counters().copied_bytes, expected, "{collective} on {agents} x {each}");
        }
    }
}

#[test]
fn bandwidth_algorithms_load_no_agent_with_more_than_its_share() {
    let cases = [(Allreduce, Ring, 2.0), (Allreduce, ScatterGather, 2.0), (Allreduce, DoubleTree, 2.0)];
    let rooted = [
        (Bcast, Ring, 1.0),
        (Bcast, ScatterGather, 1.0),
        (Bcast, DoubleTree, 1.0),
        (Reduce, DoubleTree, 1.0),
    ];
    for (collective, algorithm, vectors) in cases.into_iter().chain(rooted) {
        for agents in if algorithm == ScatterGather { [4, 16] } else { [11, 16] } {
            let (world, _) =
                run(&mapped(placement::blocked(agents, 1)), signature(collective, algorithm, 0), 120_000);
            for agent in 0..agents {
                let sent: u64 = world.traffic().filter(|link| link.0 == agent).map(|link| link.2).sum();
                let received: u64 = world.traffic().filter(|link| link.1 == agent).map(|link| link.2).sum();
                assert!(
                    sent.max(received) as f64 <= vectors * 120_000.0,
                    "{collective} {algorithm} on {agents}"
                );
            }
        }
    }
}

#[test]
fn every_collective_has_an_algorithm_with_few_peers() {
    let agents = 32;
    let setup = mapped(placement::shuffled(agents, 8, &mut Rng::with_seed(1)));
    for &collective in Collective::ALL {
        let most_peers = |(_, algorithm): (Collective, Algorithm)| {
            let (world, _) = run(&setup, signature(collective, algorithm, 0), 8);
            let links = || world.traffic().filter(|link| link.2 > 0).flat_map(|(a, b, _)| [(a, b), (b, a)]);
            (0..agents)
                .map(|agent| links().filter(|link| link.0 == agent).collect::<BTreeSet<_>>().len())
                .max()
        };
        let fewest = each_algorithm(&[collective]).filter_map(most_peers).min();
        assert!(fewest.is_some_and(|peers| peers <= 2 * agents.ilog2() as usize), "{collective}: {fewest:?}");
    }
}

#[test]
fn latency_algorithms_send_few_messages() {
    let setup = mapped(placement::blocked(8, 4));
    for (collective, algorithm, most) in
        [(Allgather, Bruck, 24), (Gather, Binomial, 7), (Scatter, Binomial, 7), (Alltoall, Bruck, 24)]
    {
        let (world, _) = run(&setup, signature(collective, algorithm, 0), 8);
        assert!(world.counters().transfers <= most, "{collective}: {:?}", world.counters());
    }
}

#[test]
fn group_labels_cut_the_traffic_between_groups() {
    let groups = vec![0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3];
    let flat = mapped(placement::blocked(groups.len() as u32, 1));
    let labelled = TeamSetup { groups: groups.clone(), ..flat.clone() };
    let crossing = |setup: &TeamSetup, signature: Signature| -> u64 {
        let (world, _) = run(setup, signature, 30_000);
        world
            .traffic()
            .filter(|&(from, to, _)| groups[from as usize] != groups[to as usize])
            .map(|link| link.2)
            .sum()
    };
    for (collective, ways) in [(Bcast, 1), (Reduce, 1), (Allreduce, 2)] {
        for algorithm in [Knomial, Binomial, Radix, DoubleTree, Ring] {
            let signature =
                Signature { root: if ways == 1 { 6 } else { 0 }, ..signature(collective, algorithm, 0) };
            let (with, without) = (crossing(&labelled, signature), crossing(&flat, signature));
            if (collective, algorithm) == (Allreduce, Ring) {
                // Four links leave a group, and each carries 14 fifteenths of the vector twice.
                assert_eq!((with, without), (4 * 2 * 28_000, with));
            } else {
                // Each of the other three groups needs the vector once.
                assert_eq!(with, ways * 3 * 30_000, "{collective} {algorithm}");
                assert!(with < without, "{collective} {algorithm}");
            }
        }
    }
}

#[test]
fn lengths_past_4_gib_are_covered_once_with_the_same_memory() {
    const BYTES: u64 = (1 << 32) + 1000;
    let limits = Limits::smallest(1 << 28, 1);
    let setup = TeamSetup { limits, ..TeamSetup::tight(placement::interleaved(3, 4)) };
    for (collective, algorithm) in
        each_algorithm(Collective::ALL).filter(|(collective, _)| !collective.is_vector())
    {
        let signature = signature(collective, algorithm, BYTES);
        let mut world = setup.world(1).without_data();
        let team = world.add_team(setup.spec(1));
        let post =
            |rank| world.post(0, team, rank, RankCall::without_data(signature, rank, 4, Access::Device));
        let requests: Vec<_> = (0..4).map(post).collect();
        world.run();
        for request in requests.into_iter().map(|id| world.request(id)) {
            let bytes = request.call.windows[1].bytes;
            assert!(matches!(request.ended, Some((_, Ok(())))), "{collective} {algorithm}");
            assert_eq!(
                (request.written_bytes, request.written_end),
                (bytes, bytes),
                "{collective} {algorithm}"
            );
        }
    }
}
