//! The measured cost of an offloaded call at any size, for `outboard advise`.

use std::collections::BTreeMap;

use outboard_proto::Collective;

use super::series::{self, HOST_CPU, LATENCY};
use super::{BenchMode, SavedRun, Series};
use crate::measure::BufferKind;

pub struct OffloadTimes {
    /// Names the run that the times come from.
    pub origin: String,
    /// For each collective, the sizes in ascending order, each with its latency and its host CPU time in seconds.
    points: BTreeMap<Collective, Vec<(u64, [f64; 2])>>,
}

impl OffloadTimes {
    /// Uses what is most like an unmodified MPI program: `malloc` memory, and calls through the MPI layer.
    pub fn of(runs: &[SavedRun]) -> Option<Self> {
        let (mut origin, mut points) = (None, BTreeMap::new());
        for collective in series::collectives(runs) {
            let mut all = Series::all(runs, collective);
            all.retain(|series| {
                matches!(series.configuration.progress, BenchMode::Offload | BenchMode::MpiLayer)
            });
            let unlikeness = |series: &&Series| {
                (
                    series.run.buffers != BufferKind::Plain,
                    series.configuration.progress != BenchMode::MpiLayer,
                )
            };
            let Some(series) = all.iter().min_by_key(unlikeness) else { continue };
            let point = |(bytes, latency): (u64, series::Spread)| {
                let host_cpu = series.at(bytes, &HOST_CPU).unwrap_or(latency);
                (bytes, [latency.median * 1e-6, host_cpu.median * 1e-6])
            };
            points.insert(collective, series.points(&LATENCY).into_iter().map(point).collect());
            origin
                .get_or_insert_with(|| format!("{} ({})", series.run.title(), series.run.buffers.describe()));
        }
        Some(Self { origin: origin?, points })
    }

    /// The latency and the host CPU time, interpolated between the measured sizes and proportional beyond the largest.
    pub fn seconds(&self, collective: Collective, bytes: u64) -> Option<[f64; 2]> {
        let points = self.points.get(&collective)?;
        let above = points.partition_point(|point| point.0 < bytes);
        Some(match (points[..above].last(), points.get(above)) {
            (Some((from, low)), Some((to, high))) => {
                let part = (bytes - from) as f64 / (to - from) as f64;
                [0, 1].map(|figure| low[figure] + part * (high[figure] - low[figure]))
            }
            (Some((largest, times)), None) => {
                times.map(|time| time * bytes as f64 / (*largest).max(1) as f64)
            }
            (None, smallest) => smallest?.1,
        })
    }
}
