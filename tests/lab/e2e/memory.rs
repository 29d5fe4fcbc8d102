//! The memory cache over `rdma`, where a stale registration really does reach the old pages.

use std::process::Command;

use serde_json::Value;

use super::agents;
use crate::harness::{Job, printed};
use crate::memory::{
    CACHE, ODD_BYTES, Pages, THREE_BUFFERS, changes_mappings, exchanges_blocks_around_a_hole,
    keeps_registrations_within_bounds, sums,
};

/// The kernel's own list of the device's memory regions.
fn memory_regions() -> Vec<Value> {
    serde_json::from_str(&printed(Command::new("rdma").args(["-j", "resource", "show", "mr"]))).unwrap()
}

fn wrong_results(variables: &[(&str, &str)]) -> String {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 1, &[&[CACHE], variables].concat(), changes_mappings);
    let wrong = job.read_line().remove(0);
    job.finish();
    wrong
}

#[test]
#[ignore = "needs the lab"]
fn a_collective_gets_the_new_contents_whatever_happened_to_the_mappings() {
    assert_eq!(wrong_results(&[("STEPS", "15")]), "[]");
}

#[test]
#[ignore = "needs the lab"]
fn long_the_same_changes_give_stale_contents_only_without_invalidation() {
    assert_eq!(wrong_results(&[("STEPS", "150")]), "[]");
    let wrong = wrong_results(&[("STEPS", "15"), ("HIDDEN", "1")]);
    println!("without invalidation, results were wrong after {wrong}");
    assert_ne!(wrong, "[]");
}

#[test]
#[ignore = "needs the lab"]
fn a_failed_request_s_cached_keys_are_revoked_before_it_is_released() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 2, &[THREE_BUFFERS], keeps_registrations_within_bounds);
    job.arrive();
    let regions = memory_regions();
    for rank in &job.ranks {
        let is_a_buffer = |region: &&Value| region["pid"] == rank.pid() && region["mrlen"] == ODD_BYTES;
        // The request has not been dropped yet, and had two of the three entries.
        assert_eq!(regions.iter().filter(is_a_buffer).count(), 1, "{regions:?}");
    }
    job.proceed();
    job.finish();
}

#[test]
#[ignore = "needs the lab"]
fn long_the_blocks_of_a_v_collective_may_have_unmapped_gaps() {
    Job::start(&agents(2, &[]), 2, &[CACHE], exchanges_blocks_around_a_hole).finish();
}

/// The kernel numbers a device's memory regions in the order in which they are made, so the numbers of two markers
/// count the registrations between them.
#[test]
#[ignore = "needs the lab"]
fn long_a_hundred_calls_on_two_buffers_make_four_registrations() {
    let agents = agents(1, &[]);
    for (is_on, expected) in [("1", "4"), ("0", "200")] {
        let job = Job::start(&agents, 1, &[(CACHE.0, is_on)], |rank| {
            let (context, team) = rank.join();
            let next_number = || {
                let _marker = context.register(vec![0u8; 4321]).unwrap();
                let marker = memory_regions().into_iter().find(|region| region["mrlen"] == 4321);
                marker.unwrap()["mrn"].as_u64().unwrap()
            };
            let (input, output, first) = (Pages::new(320 << 10), Pages::new(320 << 10), next_number());
            (1..=100).for_each(|value| assert!(sums(&team, input, output, value)));
            rank.report(next_number() - first - 1);
        });
        let count = job.read_line().remove(0);
        println!("100 calls on two buffers with {}={is_on}: {count} registrations", CACHE.0);
        assert_eq!(count, expected);
        job.finish();
    }
}
