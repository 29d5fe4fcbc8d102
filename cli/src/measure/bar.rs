//! The progress bar.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Group;

/// Only rank 0 draws it, only on a terminal, and only between cases, so it takes no time from them.
pub fn progress_bar(group: &Group, cases: usize) -> ProgressBar {
    if group.rank() != 0 {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed:>3} {wide_msg}").expect("it is valid");
    ProgressBar::new(cases as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
