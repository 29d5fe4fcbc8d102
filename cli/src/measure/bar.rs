//! The progress bar.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::BenchGroup;

/// A bar that only rank 0 draws, on a terminal and between cases, so that it does not disturb a measurement.
pub fn progress_bar(group: &BenchGroup, cases: usize) -> ProgressBar {
    if group.rank() != 0 {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed:>3} {wide_msg}").expect("it is valid");
    ProgressBar::new(cases as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
