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
