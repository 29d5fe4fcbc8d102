//! Puts call sites into words.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use outboard_mpi_formats::CallSite;

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The function and the source line of each address, from `addr2line`. The list is empty without that program or the
/// file.
fn look_up(file: &str, addresses: &[u64]) -> Vec<String> {
    let mut command = Command::new("addr2line");
    command.args(["--functions", "--demangle", &format!("--exe={file}")]).stdin(Stdio::null());
    command.args(addresses.iter().map(|address| format!("{address:#x}")));
    let output = Path::new(file).is_file().then(|| command.output().ok()).flatten();
    output.map_or(Vec::new(), |output| {
        String::from_utf8_lossy(&output.stdout).lines().map(Into::into).collect()
    })
}

/// Describes each site as well as its file allows: by function and line, or by file and address.
pub fn describe<'a>(sites: impl Iterator<Item = &'a CallSite>) -> Vec<String> {
    let sites: Vec<&CallSite> = sites.collect();
    let mut addresses = BTreeMap::<&str, Vec<u64>>::new();
    sites.iter().for_each(|site| addresses.entry(&site.file).or_default().push(site.address));
    let mut answers: BTreeMap<&str, _> = addresses
        .into_iter()
        .map(|(file, addresses)| (file, look_up(file, &addresses).into_iter()))
        .collect();
    let describe = |site: &CallSite| {
        let mut next = || answers.get_mut(site.file.as_str())?.next().filter(|text| !text.starts_with("??"));
        let (function, line) = (next(), next());
        let line = line.as_deref().and_then(|line| file_name(line).split(' ').next());
        let line = line.filter(|line| !line.ends_with(['?', ':']));
        // In a stripped file `addr2line` names the nearest exported function, which may be the wrong one.
        let function =
            function.filter(|_| line.is_some() || site.function.is_some()).or(site.function.clone());
        let place = line.map_or_else(|| format!("{}+{:#x}", file_name(&site.file), site.address), Into::into);
        match function {
            Some(function) => format!("{} ({place})", function.split('(').next().unwrap_or_default()),
            None => place,
        }
    };
    sites.into_iter().map(describe).collect()
}
