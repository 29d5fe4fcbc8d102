//! Real drivers on one thread, given mutated descriptors, team descriptions and peers' messages.
//!
//! Nothing may panic, and once a case's clients have left, the drivers must hold nothing and still compute. A case is
//! drawn from its seed, and `FUZZ_SEEDS=FIRST..END` chooses the seeds. Timers are real, so a replay is close but not
//! exact.
#![allow(unsafe_code)]

mod calls;
#[path = "../drivers.rs"]
mod drivers;
mod mutate;
mod proxy;
mod rig;

use std::collections::BTreeMap;

use fastrand::Rng;
use outboard_proto::{Algorithm, Collective, Opcode, Rule, TeamSpec};
use zerocopy::IntoBytes;

use self::calls::Call;
use self::mutate::{interesting, mutate};
use self::rig::Rig;

/// Runs the cases, and requires that each of `outcomes` was reached.
fn fuzz(cases: u64, outcomes: &[&str], case: fn(&mut Rig, &mut Rng)) {
    let chosen = std::env::var("FUZZ_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("FUZZ_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut rig, mut reached) = (Rig::new(), BTreeMap::<String, u64>::new());
    for seed in chosen.clone().unwrap_or(0..cases) {
        let _named = Named(seed);
        case(&mut rig, &mut Rng::with_seed(seed));
        rig.clear().into_iter().for_each(|outcome| *reached.entry(outcome).or_default() += 1);
    }
    rig.computes();
    println!("{reached:#?}");
    for outcome in outcomes.iter().filter(|_| chosen.is_none()) {
        assert!(reached.contains_key(*outcome), "no case ended in {outcome}");
    }
}

struct Named(u64);

impl Drop for Named {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("to replay: FUZZ_SEEDS={}..{}", self.0, self.0 + 1);
        }
    }
}

/// Has every rank post a few valid calls, and sometimes a call on the team itself.
fn work(rig: &mut Rig, rng: &mut Rng) {
    for _ in 0..rng.usize(1..5) {
        let call = Call::random(rng, rig.ranks.len() as u32);
        rig.ranks.iter_mut().for_each(|rank| rank.post(call.descriptor(rank)));
        rig.turn(rng.usize(..8));
    }
    if rng.bool() {
        let opcodes: Vec<u8> =
            (Opcode::Close as u8..).take_while(|&code| Opcode::from_repr(code).is_some()).collect();
        let opcode = rng.choice(opcodes).unwrap();
        rig.ranks.iter_mut().for_each(|rank| rank.post(calls::bare(rank, opcode)));
    }
    rig.settle();
}

fn descriptors(rig: &mut Rig, rng: &mut Rng) {
    let spec = rig.spec(rng, 1);
    rig.form(&spec);
    for _ in 0..rng.usize(1..6) {
        let mut call = Call::random(rng, rig.ranks.len() as u32);
        // All ranks agree on this mistake, so it gets past the comparison of signatures.
        if rng.u8(..6) == 0 {
            call.mutate(rng);
        }
        for rank in &mut rig.ranks {
            let mut descriptor = call.descriptor(rank);
            match rng.u8(..32) {
                0 => mutate(rng, descriptor.head.as_mut_bytes()),
                1 => mutate(rng, &mut descriptor.body[..72]),
                2 => rank.edit_table(|table| mutate(rng, table)),
                3 => descriptor.head.opcode = rng.u8(..12),
                _ => {}
            }
            rank.post(descriptor);
        }
        rig.turn(rng.usize(..4));
        // The agent may have read it already, or may read it twice.
        if rng.u8(..8) == 0 {
            rig.ranks[0].edit_table(|table| mutate(rng, table));
        }
    }
    rig.settle();
}

fn descriptions(rig: &mut Rig, rng: &mut Rng) {
    let mut spec = rig.spec(rng, 1);
    for &collective in Collective::ALL {
        let algorithm = *rng.choice(Algorithm::ALL).unwrap();
        let (radix, chunk_bytes) = (interesting(rng) as u8, interesting(rng) as u32);
        spec.tuning.rules.push(Rule { radix, chunk_bytes, ..Rule::always(collective, algorithm) });
    }
    if rng.bool() {
        spec.tuning.rules.truncate(rng.usize(..3));
        spec.chunk_bytes = rng.u32(4090..=spec.chunk_bytes);
    }
    let mut bytes = spec.encode();
    if rng.bool() {
        mutate(rng, &mut bytes);
    }
    match TeamSpec::decode(&bytes) {
        Ok(mut spec) => {
            rig.confine(&mut spec);
            rig.form(&spec);
            if !rig.ranks.is_empty() {
                work(rig, rng);
            }
        }
        Err(_) => rig.outcomes.push("Invalid".into()),
    }
}

fn messages(rig: &mut Rig, rng: &mut Rng) {
    let spec = rig.spec(rng, 2);
    rig.form(&spec);
    rig.proxy.meddle(Some((rng.fork(), rng.u32(2..40))));
    work(rig, rng);
}

const OF_DESCRIPTORS: &[&str] = &["Done", "Mismatch", "Malformed", "ForeignBuffer", "Block", "UnknownTeam"];
const OF_DESCRIPTIONS: &[&str] = &["Done", "Invalid", "Refused"];
const OF_MESSAGES: &[&str] = &["Done", "Protocol"];

#[test]
fn a_close_does_not_wait_for_ranks_that_never_joined() {
    let mut rig = Rig::new();
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let spec = rig.spec(&mut rng, 1);
        rig.form_in_part(&spec, rng.usize(1..=spec.placement.len()));
        rig.ranks.iter_mut().for_each(|rank| rank.post(calls::bare(rank, Opcode::Close as u8)));
        rig.settle();
        rig.clear();
    }
}

#[test]
fn a_close_that_a_faulty_peer_has_stalled_ends_after_its_ranks() {
    let mut rig = Rig::new();
    let mut spec = rig.spec(&mut Rng::with_seed(1), 2);
    (spec.placement, spec.vertices) = (vec![0, 1], spec.vertices[..2].to_vec());
    rig.form(&spec);
    rig.proxy.loses_data_once = true;
    rig.ranks.iter_mut().for_each(|rank| rank.post(calls::bare(rank, Opcode::Close as u8)));
    rig.run_until_one_is_answered();
    let mut outcomes = rig.clear();
    outcomes.sort();
    assert_eq!(outcomes, ["Done", "Open"]);
}

#[test]
fn mutated_descriptors() {
    fuzz(120, OF_DESCRIPTORS, descriptors);
}

#[test]
fn mutated_team_descriptions() {
    fuzz(80, OF_DESCRIPTIONS, descriptions);
}

#[test]
fn mutated_messages() {
    fuzz(80, OF_MESSAGES, messages);
}

#[test]
#[ignore = "slow"]
fn slow_mutated_descriptors() {
    fuzz(5000, OF_DESCRIPTORS, descriptors);
}

#[test]
#[ignore = "slow"]
fn slow_mutated_team_descriptions() {
    fuzz(3000, OF_DESCRIPTIONS, descriptions);
}

#[test]
#[ignore = "slow"]
fn slow_mutated_messages() {
    fuzz(5000, OF_MESSAGES, messages);
}
