//! Checks runs against a baseline.

use anyhow::{Result, ensure};
use outboard_proto::format_bytes;

use super::series::{self, HOST_CPU, LATENCY};
use super::{Run, Series, Variant};

/// What a check found.
pub struct Findings {
    /// How many figures had a counterpart.
    pub compared: usize,
    pub regressions: Vec<String>,
}

fn alike(a: (&Run, &Variant), b: (&Run, &Variant)) -> bool {
    let key = |(run, variant): (&Run, &Variant)| (run.ranks, run.buffers, variant.name());
    key(a) == key(b) && a.1.agents.zip(b.1.agents).is_none_or(|(a, b)| a == b)
}

/// A figure has regressed if its median is over `tolerance_pct` higher and every repeat is above all of the
/// baseline's; a variant has if it no longer runs. Steps are left out, since each run sizes its own work.
pub fn check(runs: &[Run], baseline: &[Run], tolerance_pct: u32) -> Result<Findings> {
    let mut found = Findings { compared: 0, regressions: Vec::new() };
    for collective in series::collectives(runs) {
        let before = Series::all(baseline, collective);
        for now in Series::all(runs, collective) {
            // The last of several counts, as the most recent.
            let is_alike = |then: &&Series| alike((now.run, now.variant), (then.run, then.variant));
            let Some(then) = before.iter().rfind(is_alike) else { continue };
            for (&bytes, metric) in now.sizes.keys().flat_map(|bytes| [(bytes, &LATENCY), (bytes, &HOST_CPU)])
            {
                let Some((new, old)) = now.at(bytes, metric).zip(then.at(bytes, metric)) else { continue };
                found.compared += 1;
                let rise_pct = 100.0 * (old.gain_over(&new) - 1.0);
                if rise_pct > tolerance_pct.into() && new.least > old.most {
                    let [old, new] = [old, new].map(|spread| metric.unit.format(spread.median));
                    let case = format!("{collective} of {}, {}", format_bytes(bytes), now.variant.name());
                    found
                        .regressions
                        .push(format!("{case}: {} rose {rise_pct:.0}%, from {old} to {new}", metric.name));
                }
            }
        }
    }
    let variants =
        |runs| <[Run]>::iter(runs).flat_map(|run| run.variants.iter().map(move |variant| (run, variant)));
    for now in variants(runs) {
        let ran = variants(baseline).any(|then| then.1.missing.is_none() && alike(now, then));
        if let Some(reason) = now.1.missing.as_ref().filter(|_| ran) {
            found.regressions.push(format!("{} no longer runs: {reason}", now.1.name()));
        }
    }
    ensure!(
        found.compared > 0 || !found.regressions.is_empty(),
        "the baseline has no case in common with this run; use the same ranks, agents, fabrics, buffers and sizes"
    );
    Ok(found)
}
