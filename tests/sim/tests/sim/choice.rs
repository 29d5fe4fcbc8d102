//! How `auto` chooses.

use fastrand::Rng;
use outboard_engine::Layout;
use outboard_engine::schedule::{MIN_CHUNK_BYTES, Plan, algorithms, plan};
use outboard_proto::Algorithm::*;
use outboard_proto::Collective::{self, *};
use outboard_proto::{Rule, Signature};
use outboard_sim::{SimJob, TeamSetup, placement};

use crate::common::{operation, signature};

const RULE: Rule = Rule { max_bytes: 1000, max_agents: 8, ..Rule::always(Bcast, Ring) };

fn tuned(agents: u32, rules: &[Rule]) -> TeamSetup {
    let mut setup = TeamSetup::roomy(placement::blocked(agents, 1));
    setup.tuning.rules = rules.to_vec();
    setup
}

fn planned(agents: u32, rules: &[Rule], signature: Signature) -> Plan {
    plan(&signature, &Layout::new(tuned(agents, rules).spec(1)))
}

#[test]
fn a_rule_changes_what_runs() {
    let children_of_root = |rules: &[Rule]| {
        let operation = operation(Signature::new(Bcast, 0), 8, 1000, &mut Rng::with_seed(1));
        let world = SimJob::check(&tuned(8, rules), 1, &[operation]);
        world.traffic().filter(|&(from, _, bytes)| from == 0 && bytes > 0).count()
    };
    assert_eq!(children_of_root(&[]), 4);
    assert_eq!(children_of_root(&[RULE]), 1);
    assert_eq!(children_of_root(&[Rule { algorithm: Radix, radix: 7, ..RULE }]), 7);
}

#[test]
fn the_first_rule_that_covers_a_case_decides() {
    let rules = [
        Rule { algorithm: Bruck, ..RULE },
        Rule { algorithm: Auto, ..RULE },
        RULE,
        Rule { algorithm: Radix, max_bytes: 2000, ..RULE },
    ];
    let algorithm =
        |agents, collective, bytes| planned(agents, &rules, Signature::new(collective, bytes)).algorithm;
    assert_eq!([1000, 1001, 2001].map(|bytes| algorithm(8, Bcast, bytes)), [Ring, Radix, Knomial]);
    assert_eq!([algorithm(9, Bcast, 8), algorithm(8, Reduce, 8)], [Knomial; 2]);
}

#[test]
fn a_rule_is_clamped_to_what_can_run() {
    let clamped = |radix, chunk_bytes| {
        let plan =
            planned(8, &[Rule { algorithm: Radix, radix, chunk_bytes, ..RULE }], Signature::new(Bcast, 8));
        (plan.radix, plan.chunk_bytes)
    };
    assert_eq!(clamped(1, 1), (2, MIN_CHUNK_BYTES));
    assert_eq!(clamped(255, u32::MAX), (64, TeamSetup::SLOT_BYTES));
    assert_eq!(clamped(0, 0), (4, TeamSetup::SLOT_BYTES));
    assert_eq!(clamped(3, 1000), (3, 960));
}

#[test]
fn what_the_signature_names_stands() {
    let rules = [RULE, Rule { algorithm: Radix, radix: 5, chunk_bytes: 512, ..RULE }];
    let named = |algorithm, radix| planned(8, &rules, Signature { radix, ..signature(Bcast, algorithm, 8) });
    assert_eq!(named(Radix, 0), Plan { algorithm: Radix, radix: 5, chunk_bytes: 512 });
    assert_eq!(named(Radix, 3).radix, 3);
    assert_eq!(
        named(Binomial, 3),
        Plan { algorithm: Binomial, radix: 2, chunk_bytes: TeamSetup::SLOT_BYTES }
    );
}

#[test]
fn the_built_in_table_chooses_only_what_a_collective_has() {
    for placement in [vec![0], vec![0, 1], placement::interleaved(3, 20), placement::blocked(64, 4)] {
        let layout = Layout::new(TeamSetup::roomy(placement).spec(1));
        for (&collective, bits) in Collective::ALL.iter().flat_map(|c| (0..54).map(move |bits| (c, bits))) {
            let plan = plan(&Signature::new(collective, (1 << bits) / 2), &layout);
            assert!(algorithms(collective).contains(&plan.algorithm), "{collective}: {plan:?}");
        }
    }
}
