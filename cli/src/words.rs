//! Phrases that tables and reports share.

/// Removes the effect of control and text-direction characters, because names come from users and are printed on a
/// terminal.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(0);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn cores(cores: &[usize]) -> String {
    match cores {
        [core] => format!("core {core}"),
        [first, .., last] if last.checked_sub(*first) == Some(cores.len() - 1) => {
            format!("cores {first}-{last}")
        }
        _ => format!("cores {cores:?}"),
    }
}

/// For each host link of an agent, the path that its data takes on an RDMA fabric.
pub fn data_paths(fabric: &outboard_proto::control::FabricOffer) -> Vec<String> {
    let direct = fabric.direct_links.iter().map(|link| format!("direct for ranks on the {link} link"));
    let staged = fabric
        .staged_links
        .iter()
        .map(|(link, why)| format!("staged for ranks on the {link} link, because {why}"));
    let mut paths: Vec<String> = direct.chain(staged).collect();
    paths.sort();
    paths
}
