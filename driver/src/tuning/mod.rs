//! The tuning file. Agents and the ranks of the `host` and `thread` modes all read it here, so they choose the
//! same algorithms.

#[cfg(test)]
mod tests;

use std::fmt::{Display, Write};
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use outboard_engine::schedule::{MIN_CHUNK_BYTES, algorithms, has_radix};
use outboard_proto::{Collective, MAX_RADIX, Rule, Tuning, format_bytes, parse_bytes};
use serde::Deserialize;
use thiserror::Error;
use toml::{Spanned, Table, Value};

/// The version of the file's format.
const VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The number of rules is limited because the ranks exchange their tables when a team forms, and because choosing an
/// algorithm is a linear search.
const MAX_RULES: usize = 1024;
const NEVER: &str = "never";

/// Why a file was refused, with the line where there is one.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{0}")]
pub struct TuningError(String);

type Result<T, E = TuningError> = std::result::Result<T, E>;
type SpannedValue = Spanned<Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TuningFile {
    #[serde(rename = "version")]
    _version: i64,
    offload_from: Option<SpannedValue>,
    #[serde(default)]
    rule: Vec<RuleEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleEntry {
    collective: SpannedValue,
    up_to: Option<SpannedValue>,
    min_agents: Option<SpannedValue>,
    max_agents: Option<SpannedValue>,
    radix: Option<SpannedValue>,
    chunk: Option<SpannedValue>,
    algorithm: SpannedValue,
}

fn tuning_error(error: impl Display) -> TuningError {
    TuningError(error.to_string().trim_end().into())
}

/// Reads and checks a file.
pub fn load(path: &Path) -> Result<Tuning> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(tuning_error)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(tuning_error("it is over 1 MiB, so it is no tuning file"));
    }
    parse(str::from_utf8(&bytes).map_err(|_| tuning_error("it is not UTF-8 text; save it as that"))?)
}

/// Checks the text of a file.
pub fn parse(text: &str) -> Result<Tuning> {
    // The version is checked first. A later format may have unknown keys, and an error about those would mislead.
    match text.parse::<Table>().map_err(tuning_error)?.get("version") {
        Some(Value::Integer(VERSION)) => {}
        Some(other) => {
            return Err(tuning_error(format!("this release reads version {VERSION}, not {other}")));
        }
        None => return Err(tuning_error(format!("a tuning file starts with `version = {VERSION}`"))),
    }
    let document: TuningFile = toml::from_str(text).map_err(tuning_error)?;
    if document.rule.len() > MAX_RULES {
        return Err(tuning_error(format!(
            "it has {} rules, and the most is {MAX_RULES}",
            document.rule.len()
        )));
    }
    let source = SourceText(text);
    let threshold = |field: &SpannedValue| match text_of(field).eq_ignore_ascii_case(NEVER) {
        true => Ok(u64::MAX),
        false => source.size(field),
    };
    Ok(Tuning {
        offload_from_bytes: document.offload_from.as_ref().map(threshold).transpose()?,
        rules: document.rule.iter().map(|entry| source.rule(entry)).collect::<Result<_>>()?,
    })
}

/// The text of a value, which may be written as a number or as a string.
fn text_of(field: &SpannedValue) -> String {
    field.get_ref().as_str().map_or_else(|| field.get_ref().to_string(), |text| text.trim().into())
}

/// The text of the file, from which errors get their line numbers.
struct SourceText<'a>(&'a str);

impl SourceText<'_> {
    fn error_at(&self, field: &SpannedValue, problem: impl Display) -> TuningError {
        tuning_error(format!("line {}: {problem}", self.0[..field.span().start].matches('\n').count() + 1))
    }

    fn size(&self, field: &SpannedValue) -> Result<u64> {
        parse_bytes(&text_of(field)).map_err(|error| self.error_at(field, error))
    }

    fn number(&self, field: &Option<SpannedValue>, range: RangeInclusive<u32>) -> Result<Option<u32>> {
        let Some(field) = field else { return Ok(None) };
        let number = text_of(field).parse().ok().filter(|number| range.contains(number));
        let problem = format!("{} is not a number from {} to {}", text_of(field), range.start(), range.end());
        number.map(Some).ok_or_else(|| self.error_at(field, problem))
    }

    fn name<T: FromStr + Display + PartialEq>(
        &self,
        field: &SpannedValue,
        all: &[T],
        what: &str,
    ) -> Result<T> {
        text_of(field).replace('_', "-").parse().ok().filter(|name| all.contains(name)).ok_or_else(|| {
            let all: Vec<String> = all.iter().map(T::to_string).collect();
            self.error_at(field, format!("{:?} is not {what}; use {}", text_of(field), all.join(", ")))
        })
    }

    fn chunk(&self, field: &SpannedValue) -> Result<u32> {
        let fits = u32::try_from(self.size(field)?).ok().filter(|&bytes| bytes >= MIN_CHUNK_BYTES);
        fits.ok_or_else(|| {
            self.error_at(field, format!("a chunk is from {MIN_CHUNK_BYTES} B to under 4 GiB"))
        })
    }

    fn rule(&self, entry: &RuleEntry) -> Result<Rule> {
        let collective = self.name(&entry.collective, Collective::ALL, "a collective")?;
        let what = format!("an algorithm of {collective}");
        let algorithm = self.name(&entry.algorithm, algorithms(collective), &what)?;
        if let Some(radix) = &entry.radix
            && !has_radix(algorithm)
        {
            return Err(self.error_at(radix, format!("{algorithm} has no radix; remove this line")));
        }
        let min_agents = self.number(&entry.min_agents, 1..=u32::MAX)?.unwrap_or(1);
        Ok(Rule {
            collective,
            max_bytes: entry.up_to.as_ref().map_or(Ok(u64::MAX), |field| self.size(field))?,
            min_agents,
            max_agents: self.number(&entry.max_agents, min_agents..=u32::MAX)?.unwrap_or(u32::MAX),
            algorithm,
            radix: self.number(&entry.radix, 2..=MAX_RADIX.into())?.unwrap_or(0) as u8,
            chunk_bytes: entry.chunk.as_ref().map_or(Ok(0), |field| self.chunk(field))?,
        })
    }
}

/// Writes the text of a file. Each rule ends with a required key, so a file that is cut off inside a rule is refused.
pub fn format(tuning: &Tuning) -> String {
    let size = |bytes: u64| format!("\"{}\"", format_bytes(bytes));
    let mut text = format!("version = {VERSION}\n");
    if let Some(bytes) = tuning.offload_from_bytes {
        let from = if bytes == u64::MAX { format!("\"{NEVER}\"") } else { size(bytes) };
        let _ = writeln!(text, "offload_from = {from}");
    }
    for rule in &tuning.rules {
        let _ = writeln!(text, "\n[[rule]]\ncollective = \"{}\"", rule.collective);
        let optional = [
            ("up_to", rule.max_bytes != u64::MAX, size(rule.max_bytes)),
            ("min_agents", rule.min_agents > 1, rule.min_agents.to_string()),
            ("max_agents", rule.max_agents != u32::MAX, rule.max_agents.to_string()),
            ("radix", rule.radix != 0, rule.radix.to_string()),
            ("chunk", rule.chunk_bytes != 0, size(rule.chunk_bytes.into())),
        ];
        for (key, _, value) in optional.iter().filter(|(_, is_set, _)| *is_set) {
            let _ = writeln!(text, "{key} = {value}");
        }
        let _ = writeln!(text, "algorithm = \"{}\"", rule.algorithm);
    }
    text
}
