//! What the doctor has found.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::words::printable;

/// Far more than any report.
const MAX_REPORT_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Ok,
    /// The check does not apply here, or its answer could not be found.
    Note,
    /// Jobs may be slow, or fail when they are large.
    Warning,
    #[strum(to_string = "FAILED")]
    Failed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CheckResult {
    pub check: String,
    pub status: Severity,
    pub detail: String,
    /// What the user should do. Every warning and every failure has a remedy.
    pub remedy: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Checklist {
    /// The version of this format.
    format: u32,
    passed: bool,
    pub findings: Vec<CheckResult>,
    #[serde(skip)]
    is_json: bool,
}

impl Checklist {
    pub fn new(is_json: bool) -> Self {
        Self { format: 1, passed: true, findings: Vec::new(), is_json }
    }

    /// Records a result. In text mode it is printed at once, so that the user can see which check hangs.
    fn add(&mut self, status: Severity, check: &str, detail: impl Display, remedy: Option<&str>) {
        let detail = detail.to_string();
        if !self.is_json {
            let line = printable(&detail.replace('\n', " "));
            let remedy = remedy.map_or(String::new(), |text| format!("\n{:24}-> {}", "", printable(text)));
            writeln!(io::stdout(), "{status:<8}{:<15} {line}{remedy}", printable(check)).ok();
        }
        self.passed &= status != Severity::Failed;
        self.findings.push(CheckResult {
            check: check.into(),
            status,
            detail,
            remedy: remedy.map(Into::into),
        });
    }

    pub fn ok(&mut self, check: &str, detail: impl Display) {
        self.add(Severity::Ok, check, detail, None);
    }

    pub fn note(&mut self, check: &str, detail: impl Display) {
        self.add(Severity::Note, check, detail, None);
    }

    pub fn warn(&mut self, check: &str, detail: impl Display, remedy: &str) {
        self.add(Severity::Warning, check, detail, Some(remedy));
    }

    pub fn fail(&mut self, check: &str, detail: impl Display, remedy: &str) {
        self.add(Severity::Failed, check, detail, Some(remedy));
    }

    /// Adds the findings of the card's own report, from a file or from standard input if `file` is `-`.
    pub fn include_card(&mut self, file: &Path) -> anyhow::Result<()> {
        let read = || {
            let source: Box<dyn Read> =
                if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
            let mut text = String::new();
            source.take(MAX_REPORT_BYTES).read_to_string(&mut text)?;
            let card: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            ensure!(card.format == self.format, "it has format {}", card.format);
            Ok(card)
        };
        let card = read().with_context(|| {
            format!(
                "{} is not a report of this doctor; make it with `outboard doctor --json` on the card",
                file.display()
            )
        })?;
        for CheckResult { check, status, detail, remedy } in card.findings {
            self.add(status, &format!("card {check}"), detail, remedy.as_deref());
        }
        Ok(())
    }

    /// Prints the summary or the JSON, and also writes the JSON to `output`.
    pub fn finish(self, output: Option<File>) -> anyhow::Result<ExitCode> {
        if let Some(mut file) = output {
            writeln!(file, "{}", serde_json::to_string_pretty(&self)?).context("cannot write the report")?;
        }
        let count = |status| self.findings.iter().filter(|finding| finding.status == status).count();
        let last = match self.is_json {
            true => serde_json::to_string_pretty(&self)?,
            false => {
                format!("\nfailures: {}, warnings: {}", count(Severity::Failed), count(Severity::Warning))
            }
        };
        writeln!(io::stdout(), "{last}")?;
        Ok(if self.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
