//! The rules that say from which size a call is offloaded. `docs/mpi.md` describes their syntax.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use outboard_proto::{Collective, format_bytes, parse_bytes};
use thiserror::Error;

use crate::Form;

/// Where the ranks of a communicator are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The host link, which is one of [`Self::LINKS`].
    pub link: &'static str,
    /// The number of agents that serve the communicator.
    pub nodes: u32,
    /// The most of its ranks that share one agent.
    pub ranks_per_node: u32,
}

impl Placement {
    /// The names of the host links.
    pub const LINKS: [&'static str; 3] = ["shm", "rdma", "doca"];
}

/// The size from which calls are offloaded. A lower threshold offloads more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Threshold(pub u64);

impl Threshold {
    /// No call is offloaded.
    pub const NEVER: Self = Self(u64::MAX);
}

impl fmt::Display for Threshold {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NEVER => write!(formatter, "never"),
            Self(bytes) => write!(formatter, "from {}", format_bytes(bytes)),
        }
    }
}

/// One rule. An empty list matches everything.
#[derive(Clone, Debug, PartialEq)]
struct Rule {
    collectives: Vec<Collective>,
    forms: Vec<Form>,
    links: Vec<&'static str>,
    nodes: RangeInclusive<u32>,
    ranks_per_node: RangeInclusive<u32>,
    threshold: Threshold,
}

/// A list of rules, of which the first that matches a call applies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules(Vec<Rule>);

/// A rule that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("line {line}: {problem}; write rules such as \"allreduce nonblocking from 64K\" or \"bcast never\"")]
pub struct RuleError {
    line: usize,
    problem: String,
}

impl Rules {
    /// The threshold of the first rule that matches, if one does.
    pub fn threshold(&self, collective: Collective, form: Form, placement: Placement) -> Option<Threshold> {
        fn allows<T: PartialEq>(list: &[T], item: T) -> bool {
            list.is_empty() || list.contains(&item)
        }
        let matches = |rule: &&Rule| {
            allows(&rule.collectives, collective)
                && allows(&rule.forms, form)
                && allows(&rule.links, placement.link)
                && rule.nodes.contains(&placement.nodes)
                && rule.ranks_per_node.contains(&placement.ranks_per_node)
        };
        self.0.iter().find(matches).map(|rule| rule.threshold)
    }

    /// Whether there is no rule.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Rules {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let mut rules = Vec::new();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let line = line.split('#').next().unwrap_or_default().to_lowercase();
            for rule in line.split(';').filter(|rule| !rule.trim().is_empty()) {
                rules.push(parse_rule(rule).map_err(|problem| RuleError { line: index + 1, problem })?);
            }
        }
        Ok(Self(rules))
    }
}

fn parse_rule(text: &str) -> Result<Rule, String> {
    let mut rule = Rule {
        collectives: Vec::new(),
        forms: Vec::new(),
        links: Vec::new(),
        nodes: 0..=u32::MAX,
        ranks_per_node: 0..=u32::MAX,
        threshold: Threshold::NEVER,
    };
    let mut words =
        text.split(|letter: char| letter.is_whitespace() || letter == ',').filter(|word| !word.is_empty());
    while let Some(word) = words.next() {
        match (word, word.split_once('=')) {
            ("never", _) => {
                return words
                    .next()
                    .map_or(Ok(rule), |extra| Err(format!("{extra:?} comes after \"never\"")));
            }
            ("from", _) => {
                let size = words.collect::<Vec<_>>().join(" ");
                let bytes = parse_bytes(&size).map_err(|_| format!("{size:?} is not a size"))?;
                return Ok(Rule { threshold: Threshold(bytes), ..rule });
            }
            (_, Some(("nodes", range))) => rule.nodes = parse_range(range)?,
            (_, Some(("ranks-per-node", range))) => rule.ranks_per_node = parse_range(range)?,
            (_, Some(("link", name))) => {
                let link = Placement::LINKS.into_iter().find(|link| *link == name);
                rule.links.push(link.ok_or(format!("{name:?} is none of {}", Placement::LINKS.join(", ")))?);
            }
            _ => match (word.parse(), word.replace('_', "-").parse()) {
                (Ok(form), _) => rule.forms.push(form),
                (_, Ok(collective)) => rule.collectives.push(collective),
                _ => return Err(format!("{word:?} is not a collective, a form or a condition")),
            },
        }
    }
    Err(format!("{:?} does not end in \"from SIZE\" or \"never\"", text.trim()))
}

/// Parses `4`, `2..8`, `2..` or `..8`. Both ends are included.
fn parse_range(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (low, high) = text.split_once("..").unwrap_or((text, text));
    let end = |end: &str, open: u32| if end.is_empty() { Some(open) } else { end.parse().ok() };
    match (end(low, 0), end(high, u32::MAX)) {
        (Some(low), Some(high)) if low <= high && !text.is_empty() => Ok(low..=high),
        _ => Err(format!("{text:?} is not a number or a range such as 2..8")),
    }
}

#[cfg(test)]
mod tests {
    use outboard_proto::Collective::*;

    use super::*;
    use crate::Form::*;

    #[test]
    fn the_first_rule_that_matches_applies() {
        let text = "\u{feff}# A comment.\r\n\r\nAllreduce, reduce_scatter Non-Blocking from 0 # Pipelined CG.\r\n\
                    link=rdma ranks-per-node=9.. never; blocking nodes=2..4 from 64 KiB\n";
        let rules: Rules = text.parse().unwrap();
        let at = |link, nodes, ranks_per_node| Placement { link, nodes, ranks_per_node };
        assert_eq!(rules.threshold(ReduceScatter, Nonblocking, at("rdma", 2, 9)), Some(Threshold(0)));
        assert_eq!(rules.threshold(Allreduce, Blocking, at("rdma", 2, 9)), Some(Threshold::NEVER));
        assert_eq!(rules.threshold(Allreduce, Blocking, at("rdma", 4, 8)), Some(Threshold(64 << 10)));
        assert_eq!(rules.threshold(Allreduce, Blocking, at("shm", 5, 9)), None);
        assert_eq!(rules.threshold(Bcast, Persistent, at("shm", 2, 1)), None);
    }

    #[test]
    fn a_bad_rule_is_named_with_its_line() {
        for (text, expected) in [
            ("never\nalreduce from 1", "line 2: \"alreduce\" is not a collective"),
            ("bcast", "\"bcast\" does not end in"),
            ("bcast from lots", "\"lots\" is not a size"),
            ("never bcast", "\"bcast\" comes after"),
            ("nodes=4..2 never", "\"4..2\" is not a number"),
            ("nodes= never", "\"\" is not a number"),
            ("link=tcp never", "\"tcp\" is none of shm"),
        ] {
            let error = text.parse::<Rules>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
