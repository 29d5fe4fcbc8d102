//! Phrases that tables and reports share.

pub fn plural(count: usize, noun: &str) -> String {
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
