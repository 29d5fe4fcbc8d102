//! Turns what was found at some sizes into a table for all.

use outboard_engine::schedule::has_radix;
use outboard_proto::Rule;

use super::search::BestChoice;
use crate::report::Comparison;

/// The power of two nearest to the geometric mean of `low` and `high`. The result is at least `low` and below `high`.
fn between(low: u64, high: u64) -> u64 {
    let exponent = ((low.max(1) as f64).log2() + (high as f64).log2()) / 2.0;
    (exponent.round().exp2() as u64).clamp(low, high - 1)
}

/// Makes the rules for teams with more than half and less than twice `agents` agents. `findings` must be grouped by
/// collective and sorted by size.
///
/// A rule covers every smaller size that no earlier rule covers. So the built-in choices are written as rules too, up
/// to the last size at which something beat them. Beyond twice the largest size, the built-in table decides again.
pub fn rules(findings: &[BestChoice], agents: u32) -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    for same in findings.chunk_by(|a, b| a.collective == b.collective) {
        let needed = same.iter().rposition(|finding| finding.gain.is_some()).map_or(0, |last| last + 1);
        for (index, &BestChoice { collective, bytes, plan, .. }) in same[..needed].iter().enumerate() {
            let max_bytes = match same.get(index + 1) {
                // For some `v` collectives `auto` cannot see the size, so the result at the largest size is used for
                // all sizes.
                Some(next) if next.bytes == bytes => continue,
                Some(next) => between(bytes, next.bytes),
                None => bytes.saturating_mul(2),
            };
            let rule = Rule {
                collective,
                max_bytes,
                min_agents: agents / 2 + 1,
                max_agents: 2 * agents - 1,
                algorithm: plan.algorithm,
                radix: if has_radix(plan.algorithm) { plan.radix as u8 } else { 0 },
                chunk_bytes: plan.chunk_bytes,
            };
            rules.pop_if(|last| Rule { max_bytes, ..*last } == rule);
            rules.push(rule);
        }
    }
    rules
}

/// The smallest size at which offload wins and above which it never loses. It is `u64::MAX` if offload loses at the
/// largest size, and `None` if there is no clear win.
pub fn threshold(outcomes: &[(u64, Comparison)]) -> Option<u64> {
    if let Some((_, Comparison::Loss)) = outcomes.last() {
        return Some(u64::MAX);
    }
    let unbeaten = outcomes.iter().rev().take_while(|(_, outcome)| *outcome != Comparison::Loss);
    unbeaten.filter(|(_, outcome)| *outcome == Comparison::Win).map(|&(bytes, _)| bytes).min()
}

#[cfg(test)]
mod tests {
    use outboard_engine::schedule::Plan;
    use outboard_proto::Algorithm::{self, *};
    use outboard_proto::Collective::{self, *};
    use outboard_proto::Tuning;

    use super::*;

    fn found(collective: Collective, bytes: u64, algorithm: Algorithm, is_better: bool) -> BestChoice {
        let plan = Plan { algorithm, radix: 4, chunk_bytes: 65536 };
        BestChoice { collective, bytes, plan, gain: is_better.then_some(1.5) }
    }

    #[test]
    fn only_gains_make_rules_and_each_reaches_halfway_to_the_next_size() {
        let findings = [
            found(Allreduce, 8, Knomial, false),
            found(Allreduce, 1 << 10, Knomial, false),
            found(Allreduce, 1 << 14, Ring, true),
            found(Allreduce, 1 << 20, DoubleTree, false),
            found(Bcast, 8, Knomial, false),
            found(Reduce, 1 << 20, Ring, true),
            found(Alltoallv, 0, Direct, true),
            found(Alltoallv, 0, Bruck, true),
        ];
        let rules = rules(&findings, 60);
        let brief: Vec<_> =
            rules.iter().map(|rule| (rule.collective, rule.max_bytes, rule.algorithm)).collect();
        assert_eq!(
            brief,
            [
                (Allreduce, 1 << 12, Knomial),
                (Allreduce, 1 << 17, Ring),
                (Reduce, 1 << 21, Ring),
                (Alltoallv, 0, Bruck)
            ]
        );
        assert_eq!(
            (rules[0].min_agents, rules[0].max_agents, rules[0].radix, rules[1].radix),
            (31, 119, 4, 0)
        );
        let tuning = Tuning { rules, offload_from_bytes: None };
        assert_eq!(outboard_driver::tuning::parse(&outboard_driver::tuning::format(&tuning)), Ok(tuning));
    }

    #[test]
    fn the_threshold_is_the_first_win_after_the_last_loss() {
        use Comparison::*;
        let from =
            |outcomes: &[Comparison]| threshold(&(1..).zip(outcomes.iter().copied()).collect::<Vec<_>>());
        assert_eq!(from(&[Win, Loss, Noise, Win, Noise]), Some(4));
        assert_eq!([from(&[Win, Loss]), from(&[Noise, Noise])], [Some(u64::MAX), None]);
    }
}
