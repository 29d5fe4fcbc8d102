//! The short form of the fuzzer, which runs in `cargo test`.

use std::collections::BTreeMap;
use std::{env, fs};

use crate::cases;
use crate::cluster::Cluster;
use crate::input::Input;

const SEEDS: u64 = 300;

/// The seeded inputs must reach each of these. Otherwise they no longer get past the first checks of the drivers.
const REQUIRED_OUTCOMES: [&str; 9] = [
    "Done",
    // From corrupt descriptors.
    "Mismatch",
    "Malformed",
    "ForeignBuffer",
    "Block",
    "UnknownTeam",
    // From corrupt team descriptions.
    "Invalid",
    "Refused",
    // From corrupt messages.
    "Protocol",
];

/// Prints the seed if its case panics.
struct ReplayHint(u64);

impl Drop for ReplayHint {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("to replay: FUZZ_SEEDS={}..{}", self.0, self.0 + 1);
        }
    }
}

#[test]
fn corrupt_input_leaves_the_drivers_working() {
    let mut cluster = Cluster::new();
    if let Some(file) = env::var_os("FUZZ_INPUT") {
        let bytes = fs::read(file).expect("FUZZ_INPUT is the absolute path of a file");
        println!("{:?}", cases::run_any(&mut cluster, &mut Input::new(&bytes)));
        return cluster.assert_allreduce_works();
    }
    let chosen = env::var("FUZZ_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("FUZZ_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut reached = BTreeMap::<String, u64>::new();
    for seed in chosen.clone().unwrap_or(0..SEEDS) {
        let _hint = ReplayHint(seed);
        for outcome in cases::run_any(&mut cluster, &mut Input::from_seed(seed)) {
            *reached.entry(outcome).or_default() += 1;
        }
    }
    cluster.assert_allreduce_works();
    println!("{reached:#?}");
    if chosen.is_none() {
        for outcome in REQUIRED_OUTCOMES {
            assert!(reached.contains_key(outcome), "no case ended in {outcome}");
        }
    }
}
