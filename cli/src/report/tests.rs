use outboard_proto::Collective;

use super::*;
use crate::measure::{BufferKind, Figures};

/// A run in which the host's steps take 100, 101 and 102 µs at 1 KiB, 2 KiB and so on, and offload's take `steps`.
fn run(steps: &[&[f64]]) -> SavedRun {
    let mut measurements = Vec::new();
    for (bytes, offloaded) in (0..).map(|doublings| 1024 << doublings).zip(steps) {
        for (configuration, times) in [&[100.0, 101.0, 102.0][..], offloaded].into_iter().enumerate() {
            measurements.extend((0..).zip(times).map(|(repeat, &time_us)| Measurement {
                configuration,
                collective: Collective::Allreduce,
                bytes,
                repeat,
                algorithm: None,
                figures: Figures { time_us, step_us: Some(time_us), verified: true, ..Figures::default() },
            }));
        }
    }
    SavedRun {
        label: String::new(),
        started: "2026-01-02T03:04:05Z".into(),
        release: "0".into(),
        debug_build: false,
        command: Vec::new(),
        launcher: "srun".into(),
        ranks: 2,
        hosts: Vec::new(),
        emulated: None,
        load_per_core: 0.0,
        buffers: BufferKind::Library,
        step_cores: None,
        configurations: [BenchMode::Host, BenchMode::Offload]
            .map(|mode| Configuration::new(mode, Some("roce")))
            .into(),
        complete: true,
        measurements,
    }
}

fn verdict(run: SavedRun) -> String {
    let (headline, rest) = verdict::verdicts(&[run])[0].sentences();
    [vec![headline], rest].concat().join(" ")
}

const SLOW: &[f64] = &[200.0, 202.0, 204.0];
const FAST: &[f64] = &[50.0, 50.5, 51.0];

#[test]
fn the_verdict_says_where_offload_wins_loses_and_ties() {
    assert_eq!(
        verdict(run(&[SLOW, SLOW, &[99.0; 3], &[80.0; 3], FAST])),
        "Offload wins from 8 KiB: a step is 1.3 to 2.0 times as fast. It loses up to 2 KiB, where a step takes 2.0 \
         times as long. The difference is within noise at 4 KiB."
    );
    assert_eq!(verdict(run(&[FAST, FAST])), "Offload wins at every size: a step is 2.0 times as fast.");
    assert_eq!(
        verdict(run(&[SLOW, FAST, FAST, SLOW])),
        "Offload wins from 2 KiB to 4 KiB: a step is 2.0 times as fast. It loses at 1 KiB and at 8 KiB, where a step \
         takes 2.0 times as long."
    );
}

#[test]
fn repeats_that_overlap_or_are_too_few_give_no_win() {
    let noisy = "The result is inconclusive. The difference is within noise at 1 KiB.";
    assert_eq!(verdict(run(&[&[50.0, 51.0, 100.5]])), noisy);
    assert!(verdict(run(&[&FAST[..2]])).starts_with("There are too few repeats"));
    let mut wrong = run(&[FAST]);
    wrong.measurements[3].figures.verified = false;
    assert!(verdict(wrong).starts_with("There are too few repeats"));
}

#[test]
fn fabrics_of_different_runs_are_set_against_each_other() {
    let (mut roce, mut ib) = (run(&[SLOW, SLOW]), run(&[FAST, FAST]));
    (roce.label, ib.label) = ("last week".into(), "today".into());
    ib.configurations.iter_mut().for_each(|configuration| configuration.fabric = Some("ib".into()));
    let text = summary(&[roce.clone(), ib.clone()]);
    assert!(
        text.contains("Fabric ib (today) wins at every size: the collective is 4.0 times as fast."),
        "{text}"
    );
    assert!(!summary(&[roce, SavedRun { ranks: 4, ..ib }]).contains("against roce"));
}

#[test]
fn each_kind_of_memory_has_its_own_verdict_and_a_loaded_machine_is_named() {
    let runs = [run(&[FAST]), SavedRun { buffers: BufferKind::Plain, ..run(&[SLOW]) }]
        .map(|run| SavedRun { load_per_core: 1.5, ..run });
    let text = summary(&runs);
    for expected in [
        "on roce, in library buffers\n  Offload wins at 1 KiB",
        "on roce, in malloc memory\n  Offload wins at no size",
        "Loaded machine.",
    ] {
        assert_eq!(text.matches(expected).count(), 1, "{text}");
    }
    assert!(
        !text.contains("Fabric") && page::html(&runs).contains("library buffers and malloc memory"),
        "{text}"
    );
}

#[test]
fn odd_runs_are_drawn() {
    let mut barrier = run(&[&[1e-3, 1e14]]);
    barrier.measurements.iter_mut().for_each(|one| (one.collective, one.bytes) = (Collective::Barrier, 0));
    assert!(page::html(&[barrier]).contains("0 B"));
    assert!(page::html(&[run(&[])]).contains("There is no verdict"));
}

#[test]
fn figures_have_three_digits_in_a_fitting_unit() {
    let times =
        [0.0, 0.8124, 12.0, 100.0, 999.7, 15_260.0, 2e6].map(|us| series::Unit::Microseconds.format(us));
    assert_eq!(times, ["0 µs", "0.812 µs", "12 µs", "100 µs", "1 ms", "15.3 ms", "2 s"]);
}
