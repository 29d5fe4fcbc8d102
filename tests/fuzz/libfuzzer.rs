//! The entry point that libFuzzer calls.

use std::cell::RefCell;

use crate::cases;
use crate::cluster::Cluster;
use crate::input::Input;

/// The check that the drivers still compute takes as long as several cases, so it does not follow each of them.
const CASES_BETWEEN_CHECKS: u64 = 100;

thread_local! {
    /// The drivers outlive a case, as an agent outlives a job. The number counts the cases.
    static STATE: RefCell<(Cluster, u64)> = RefCell::new((Cluster::new(), 0));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    STATE.with_borrow_mut(|(cluster, count)| {
        cases::run_any(cluster, &mut Input::new(bytes));
        // The first check precedes libFuzzer's first report, so its coverage does not count as a discovery.
        if *count % CASES_BETWEEN_CHECKS == 0 {
            cluster.assert_allreduce_works();
        }
        *count += 1;
    });
});
