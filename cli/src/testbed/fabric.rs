//! The `--fabric` flag of `compare` and `tune`.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

/// The fabrics that a host can open with no config.
const KINDS: [&str; 4] = ["tcp", "verbs", "roce", "infiniband"];

/// `NAME` or `NAME=KIND`: what the agents call a network, and how a host reaches the same one.
#[derive(Clone, Debug, PartialEq)]
pub struct FabricChoice {
    pub name: String,
    kind: Option<&'static str>,
}

fn kind(name: &str) -> Option<&'static str> {
    let name = if name == "ib" { "infiniband" } else { name };
    KINDS.into_iter().find(|&kind| kind == name)
}

impl FromStr for FabricChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let (name, given) =
            text.split_once('=').map_or((&*text, None), |(name, kind)| (name, Some(kind.trim())));
        ensure!(!name.trim().is_empty(), "a fabric needs a name");
        let known = |given| kind(given).with_context(|| format!("{given:?} is none of {}", KINDS.join(", ")));
        let named = Self::named(name.trim().into());
        Ok(Self { kind: given.map(known).transpose()?.or(named.kind), ..named })
    }
}

impl FabricChoice {
    pub fn named(name: String) -> Self {
        Self { kind: kind(&name), name }
    }

    /// The name by which the `host` and `thread` modes open this fabric.
    pub fn kind(&self) -> Result<&'static str> {
        let name = &self.name;
        self.kind.with_context(|| {
            format!(
                "say how a host reaches {name:?}, with --fabric {name}=KIND; the kinds are {}",
                KINDS.join(", ")
            )
        })
    }

    /// The value of `--set` that makes an agent offer this fabric.
    pub fn agent_setting(&self, listen: IpAddr) -> Result<String> {
        let port = match self.kind()? {
            kind @ ("tcp" | "verbs") => format!("kind = '{kind}'"),
            layer => format!("kind = 'verbs', rdma.link_layer = '{layer}'"),
        };
        // A JSON string is a TOML one too.
        Ok(format!(
            "fabric=[{{ name = {}, listen = '{listen}', {port} }}]",
            serde_json::to_string(&self.name)?
        ))
    }
}
