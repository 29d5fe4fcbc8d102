//! The config's key `log`, which says what is logged.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

const REMEDY: &str = "use error, warn, info, debug or trace, or a list of MODULE=LEVEL";

/// Parses a level, or a list of `MODULE=LEVEL`. Modules that the list does not cover log their warnings.
///
/// `EnvFilter` takes any word that is not a level for the name of a module, so a misspelt level would silence the log.
pub fn parse(text: &str) -> Result<EnvFilter, String> {
    let level = |word: &str| if word.eq_ignore_ascii_case("warning") { "warn" } else { word }.to_owned();
    let (mut default, mut modules) = ("warn".to_owned(), Vec::new());
    for directive in text.split(',').map(str::trim).filter(|directive| !directive.is_empty()) {
        match directive.rsplit_once('=') {
            Some((module, word)) => modules.push(format!("{}={}", module.trim(), level(word.trim()))),
            None if level(directive).parse::<LevelFilter>().is_ok() => default = level(directive),
            None if directive.starts_with("outboard") => modules.push(directive.into()),
            None => return Err(format!("{directive:?} is not a level; {REMEDY}")),
        }
    }
    modules.push(default);
    EnvFilter::try_new(modules.join(",")).map_err(|error| format!("{error}; {REMEDY}"))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn no_spelling_silences_the_log() {
        for (text, meaning) in [
            ("warning", "warn"),
            (" INFO ", "info"),
            ("", "warn"),
            ("outboard_driver = debug", "outboard_driver=debug,warn"),
            ("error, outboard_driver=Warning", "outboard_driver=warn,error"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), meaning);
        }
        for text in ["verbose", "inf0", "outboard_driver=loud"] {
            assert!(parse(text).unwrap_err().contains("use error, warn"), "{text}");
        }
    }
}
