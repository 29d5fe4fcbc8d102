//! The licences of the crates that are linked into the product, which must travel with it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::cross::PRODUCT;
use crate::tools::{cargo, read};

/// Each text once, under the names of the crates that carry it. It covers the product, and the packages in `more`.
pub fn third_party_notices(more: &[&str]) -> Result<String> {
    let mut tree = cargo("tree");
    tree.args(["--locked", "--all-features", "--edges", "normal,no-proc-macro", "--prefix", "none"]);
    let tree = read(tree.args(
        PRODUCT.iter().map(|(package, _)| package).chain(more).flat_map(|package| ["--package", package]),
    ))?;
    let linked: HashSet<&str> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();

    let flags = ["--locked", "--all-features", "--format-version", "1", "--filter-platform", "host-tuple"];
    let metadata: Value = serde_json::from_str(&read(cargo("metadata").args(flags))?)?;
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        // The workspace's own crates are listed with their paths, and so do not match.
        let name = format!("{} v{}", field("name"), field("version"));
        if !linked.contains(name.as_str()) {
            continue;
        }
        let mut found = Vec::new();
        for entry in fs::read_dir(Path::new(field("manifest_path")).with_file_name(""))? {
            let entry = entry?;
            let file = entry.file_name().to_string_lossy().to_uppercase();
            if ["LICEN", "COPY", "NOTICE"].iter().any(|start| file.starts_with(start))
                && entry.path().is_file()
            {
                found.push(String::from_utf8_lossy(&fs::read(entry.path())?).into_owned());
            }
        }
        if found.is_empty() {
            found.push(format!("Licensed under {}.", field("license")));
        }
        found.into_iter().for_each(|text| texts.entry(text).or_default().push(name.clone()));
    }
    Ok(texts
        .iter()
        .map(|(text, crates)| format!("==== {}\n\n{}\n\n", crates.join(", "), text.trim()))
        .collect())
}
