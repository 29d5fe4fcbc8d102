//! Finds from which size the MPI layer should offload, by setting it against MPI itself.

use anyhow::{Result, bail, ensure};
use outboard_mpi_formats::{Threshold, has_agreed_size};
use outboard_proto::Collective;

use super::{REPEATS, rules};
use crate::flags::distinct;
use crate::measure::BenchCase;
use crate::report::{Comparison, Spread};
use crate::testbed::Testbed;

/// How a step through the layer did against a step on MPI, for a collective and a size.
pub type Outcome = (Collective, u64, Comparison);

/// `pair` has the indices of the layer's configuration and of MPI's.
pub fn judge(testbed: &mut Testbed, pair: [usize; 2], case: &BenchCase) -> Result<Outcome> {
    let mut times = [Vec::new(), Vec::new()];
    // MPI is measured first, so it fixes how much the ranks compute in a step.
    for side in [1, 0].repeat(REPEATS) {
        let Some((figures, _)) = testbed.measure(pair[side], case) else {
            bail!("{}", testbed.configurations[pair[side]].missing.as_deref().unwrap_or_default());
        };
        ensure!(figures.verified, "{} gave a wrong result", testbed.configurations[pair[side]].name());
        times[side].extend(figures.step_us);
    }
    let [offloaded, plain] = times.map(|times| Spread::of(times).expect("steps were measured"));
    Ok((case.signature.collective, case.signature.bytes, offloaded.against(&plain)))
}

/// As [`rules::threshold`], for one collective.
pub fn threshold(outcomes: &[Outcome], collective: Collective) -> Option<u64> {
    let own = outcomes.iter().filter(|outcome| outcome.0 == collective);
    rules::threshold(&own.map(|&(_, bytes, comparison)| (bytes, comparison)).collect::<Vec<_>>())
}

/// The text of a rules file. A collective that never clearly wins is never offloaded.
pub fn text(outcomes: &[Outcome]) -> String {
    let rule = |collective| {
        let never_loses =
            outcomes.iter().all(|outcome| outcome.0 != collective || outcome.2 != Comparison::Loss);
        let threshold = match threshold(outcomes, collective) {
            // The ranks need not agree on a size first if every call is offloaded.
            Some(_) if never_loses && !has_agreed_size(collective) => Threshold(0),
            Some(bytes) => Threshold(bytes),
            None => Threshold::NEVER,
        };
        format!("{collective} nonblocking persistent {threshold}\n")
    };
    distinct(outcomes.iter().map(|outcome| outcome.0)).into_iter().map(rule).collect()
}

#[cfg(test)]
mod tests {
    use outboard_proto::Collective::*;

    use super::*;
    use crate::report::Comparison::*;

    #[test]
    fn a_rule_offloads_only_where_the_layer_won() {
        let outcomes = [
            (Bcast, 8, Loss),
            (Bcast, 1024, Win),
            (Reduce, 8, Noise),
            (Gatherv, 8, Loss),
            (Gatherv, 1024, Win),
            (Scatterv, 8, Noise),
            (Scatterv, 1024, Win),
        ];
        let expected = "bcast nonblocking persistent from 1 KiB\nreduce nonblocking persistent never\n\
                        gatherv nonblocking persistent from 1 KiB\nscatterv nonblocking persistent from 0 B\n";
        assert_eq!(text(&outcomes), expected);
    }
}
