//! The files of a run.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{SavedRun, page, sheet};

const FORMAT: &str = "outboard-compare";
const VERSION: u64 = 1;
const RESULTS: &str = "results.json";
const MAX_FILE_BYTES: u64 = 256 << 20;
/// A larger figure marks a file as damaged. No real figure comes near it, and an axis can still be drawn up to it.
const MAX_FIGURE: f64 = 1e15;

#[derive(Serialize, Deserialize)]
struct ResultsFile<Runs> {
    format: String,
    version: u64,
    runs: Runs,
}

/// The runs in a `results.json`, or in the one in a folder.
pub fn load(path: &Path) -> Result<Vec<SavedRun>> {
    let file = if path.is_dir() { path.join(RESULTS) } else { path.into() };
    let read = || {
        let mut text = String::new();
        File::open(&file)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over 256 MiB");
        parse(&text)
    };
    read().with_context(|| format!("cannot read {} as the results of outboard compare", file.display()))
}

pub(super) fn parse(text: &str) -> Result<Vec<SavedRun>> {
    let text = text.trim_start_matches('\u{feff}');
    let ResultsFile::<serde::de::IgnoredAny> { format, version, .. } = serde_json::from_str(text)?;
    ensure!(format == FORMAT, "its format is {format:?}");
    ensure!(version == VERSION, "this release reads version {VERSION}, not {version}; use a newer outboard");
    let ResultsFile::<Vec<SavedRun>> { runs, .. } = serde_json::from_str(text)?;
    ensure!(!runs.is_empty(), "it holds no run");
    for run in &runs {
        for (index, measurement) in run.measurements.iter().enumerate() {
            ensure!(
                measurement.configuration < run.configurations.len(),
                "measurement {index} has no variant"
            );
            let mut figures = page::CHARTS.iter().filter_map(|metric| (metric.read)(&measurement.figures));
            let are_possible = figures.all(|figure| figure.abs() < MAX_FIGURE);
            ensure!(are_possible && measurement.figures.time_us > 0.0, "measurement {index} is impossible");
        }
    }
    Ok(runs)
}

/// Where a report goes.
pub struct Folder(PathBuf);

impl Folder {
    /// Makes the folder. Results that are there already stay, as `results-N.json`.
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            fs::create_dir_all(path)?;
            if path.join(RESULTS).exists() {
                let mut names = (1..).map(|number| path.join(format!("results-{number}.json")));
                let kept = names.find(|name| !name.exists()).expect("the numbers do not end");
                fs::copy(path.join(RESULTS), &kept)?;
                eprintln!("outboard: the results that were there are now in {}", kept.display());
            }
            tempfile::tempfile_in(path).map(drop)
        };
        create().with_context(|| format!("cannot write to {}; choose another --out", path.display()))?;
        Ok(Self(path.into()))
    }

    pub fn page(&self) -> PathBuf {
        self.0.join("report.html")
    }

    /// Each file is replaced whole, so a run may be killed at any time.
    pub fn save(&self, runs: &[SavedRun]) -> Result<()> {
        let document = ResultsFile { format: FORMAT.into(), version: VERSION, runs };
        replace(&self.0.join(RESULTS), &serde_json::to_vec_pretty(&document)?)?;
        replace(&self.0.join("results.csv"), &sheet::csv(runs)?)?;
        replace(&self.page(), page::html(runs).as_bytes())
    }
}

fn replace(file: &Path, bytes: &[u8]) -> Result<()> {
    let partial = file.with_added_extension("partial");
    let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, file));
    written.with_context(|| format!("cannot write {}", file.display()))
}
