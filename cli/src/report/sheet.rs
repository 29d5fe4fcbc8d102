//! `results.csv`: a line for each measurement.

use outboard_proto::Collective;
use serde::Serialize;

use super::{BenchMode, SavedRun};
use crate::measure::BufferKind;

#[derive(Serialize)]
struct Keys {
    run: String,
    started: String,
    first_host: String,
    hosts: usize,
    emulated: bool,
    ranks: u32,
    agents: Option<u32>,
    agent_on_host: bool,
    progress: BenchMode,
    fabric: Option<String>,
    link: Option<String>,
    library: Option<String>,
    collective: Collective,
    bytes: u64,
    algorithm: Option<String>,
    repeat: u32,
}

/// The columns that were added after the first release. They come last, so that the others keep their positions.
#[derive(Serialize)]
struct LaterKeys {
    buffers: BufferKind,
}

/// Keeps a spreadsheet from taking text for a formula.
fn text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    format!("{}{text}", if is_formula { "'" } else { "" })
}

pub fn csv(runs: &[SavedRun]) -> anyhow::Result<Vec<u8>> {
    let mut sheet = csv::Writer::from_writer(Vec::new());
    for run in runs {
        for measurement in &run.measurements {
            let configuration = &run.configurations[measurement.configuration];
            let keys = Keys {
                run: text(&run.label),
                started: text(&run.started),
                first_host: text(run.hosts.first().map_or("", |host| &host.name)),
                hosts: run.hosts.len(),
                emulated: run.emulated.is_some(),
                ranks: run.ranks,
                agents: configuration.agents,
                agent_on_host: configuration.agent_on_host,
                progress: configuration.progress,
                fabric: configuration.fabric.as_deref().map(text),
                link: configuration.link.as_deref().map(text),
                library: configuration.library.as_deref().map(text),
                collective: measurement.collective,
                bytes: measurement.bytes,
                algorithm: measurement.algorithm.as_deref().map(text),
                repeat: measurement.repeat,
            };
            sheet.serialize((keys, &measurement.figures, LaterKeys { buffers: run.buffers }))?;
        }
    }
    Ok(sheet.into_inner()?)
}
