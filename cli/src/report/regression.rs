//! Checks runs against a baseline.

use anyhow::{Result, ensure};
use outboard_proto::format_bytes;

use super::series::{self, HOST_CPU, LATENCY};
use super::{Configuration, SavedRun, Series};

/// What a check found.
pub struct RegressionCheck {
    /// How many figures had a counterpart.
    pub compared: usize,
    pub regressions: Vec<String>,
}

fn alike(a: (&SavedRun, &Configuration), b: (&SavedRun, &Configuration)) -> bool {
    let key =
        |(run, configuration): (&SavedRun, &Configuration)| (run.ranks, run.buffers, configuration.name());
    key(a) == key(b) && a.1.agents.zip(b.1.agents).is_none_or(|(a, b)| a == b)
}

/// Compares `runs` with `baseline`. A figure has regressed if its median is more than `tolerance_pct` higher and each
/// of its repeats is above all of the baseline's. A configuration has regressed if it no longer runs. Step times are
/// left out, because each run chooses its own amount of computing.
pub fn check(runs: &[SavedRun], baseline: &[SavedRun], tolerance_pct: u32) -> Result<RegressionCheck> {
    let mut found = RegressionCheck { compared: 0, regressions: Vec::new() };
    for collective in series::collectives(runs) {
        let before = Series::all(baseline, collective);
        for now in Series::all(runs, collective) {
            // If several baseline runs match, the last one is used, as the most recent.
            let is_alike =
                |then: &&Series| alike((now.run, now.configuration), (then.run, then.configuration));
            let Some(then) = before.iter().rfind(is_alike) else { continue };
            for (&bytes, metric) in now.sizes.keys().flat_map(|bytes| [(bytes, &LATENCY), (bytes, &HOST_CPU)])
            {
                let Some((new, old)) = now.at(bytes, metric).zip(then.at(bytes, metric)) else { continue };
                found.compared += 1;
                let rise_pct = 100.0 * (old.gain_over(&new) - 1.0);
                if rise_pct > tolerance_pct.into() && new.least > old.most {
                    let [old, new] = [old, new].map(|spread| metric.unit.format(spread.median));
                    let case =
                        format!("{collective} of {}, {}", format_bytes(bytes), now.configuration.name());
                    let memory = now.run.buffers.describe();
                    found.regressions.push(format!(
                        "{case}: {} rose {rise_pct:.0}%, from {old} to {new}, in {memory}",
                        metric.name
                    ));
                }
            }
        }
    }
    let configurations = |runs| {
        <[SavedRun]>::iter(runs)
            .flat_map(|run| run.configurations.iter().map(move |configuration| (run, configuration)))
    };
    for now in configurations(runs) {
        let ran = configurations(baseline).any(|then| then.1.missing.is_none() && alike(now, then));
        if let Some(reason) = now.1.missing.as_ref().filter(|_| ran) {
            found.regressions.push(format!("{} no longer runs: {reason}", now.1.name()));
        }
    }
    found.regressions = crate::flags::distinct(found.regressions);
    ensure!(
        found.compared > 0 || !found.regressions.is_empty(),
        "the baseline has no case in common with this run; use the same ranks, agents, fabrics, buffers and sizes"
    );
    Ok(found)
}
