//! `outboard manual`: the man pages and shell completions of both programs, for whoever packages them.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

/// Where each shell looks, under a `share` folder.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/site-functions"),
];

pub fn main(share: &Path) -> anyhow::Result<ExitCode> {
    let folder = |name: &str| {
        let folder = share.join(name);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))
            .map(|()| folder)
    };
    for mut command in [crate::Cli::command(), outboard_agent::Flags::command()] {
        let name = command.get_name().to_owned();
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        for (shell, place) in COMPLETIONS {
            clap_complete::generate_to(shell, &mut command, &name, folder(place)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
