//! What the doctor has found.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::words::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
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

#[derive(Debug, Serialize)]
pub struct CheckResult {
    pub check: String,
    pub status: Severity,
    pub detail: String,
    /// What the user should do. Every warning and every failure has a remedy.
    pub remedy: Option<String>,
}

#[derive(Serialize)]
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

    pub fn finish(self) -> anyhow::Result<ExitCode> {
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
