//! `outboard advise`: says from a job's profile what offload would gain.

mod advice;
mod page;
mod predictor;
mod sites;
mod text;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use outboard_mpi_formats::Profile;

use self::advice::Advice;
use self::predictor::{Card, Predictor};
use crate::report;
use crate::words::printable;

const MAX_PROFILE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct AdviseArgs {
    /// The profile, from `outboard exec --profile FILE`.
    #[arg(value_name = "FILE")]
    profile: PathBuf,
    /// Predict from these results of `outboard compare`, and not from the model.
    #[arg(long, value_name = "DIR", conflicts_with_all = ["card", "gigabits"])]
    results: Option<PathBuf>,
    /// The card for which the model's verdict and rules are meant.
    #[arg(long, default_value = "bluefield-3", ignore_case = true)]
    card: Card,
    /// The model's network speed, in Gb/s.
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=3200))]
    gigabits: u32,
    /// Write the rules for this job, for `outboard exec --rules`.
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// The HTML page [default: NAME.advice.html beside the profile, and none with --json].
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print one JSON object for each row of the profile.
    #[arg(long)]
    json: bool,
}

impl AdviseArgs {
    /// The first one decides the verdict and the rules.
    fn predictors(&self) -> Result<Vec<Predictor>> {
        if let Some(results) = &self.results {
            let predictor = Predictor::measured(&report::load(results)?);
            let remedy = "run `outboard compare` with offload among its --progress modes";
            return Ok(vec![
                predictor
                    .with_context(|| format!("{} has no offloaded call; {remedy}", results.display()))?,
            ]);
        }
        let mut cards = [Card::BlueField2, Card::BlueField3];
        cards.sort_by_key(|&card| card != self.card);
        Ok(cards.map(|card| Predictor::model(card, self.gigabits)).into())
    }

    fn write(&self, file: &Path, text: &str) -> Result<()> {
        let is_the_profile =
            file.canonicalize().is_ok_and(|file| self.profile.canonicalize().is_ok_and(|own| own == file));
        ensure!(!is_the_profile, "{} is the profile; name another file to write", file.display());
        fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
    }
}

fn read_profile(file: &Path) -> Result<Profile> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_PROFILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_PROFILE_BYTES, "it is over 64 MiB, which no profile is");
    Ok(Profile::parse(&String::from_utf8_lossy(&bytes))?)
}

pub fn main(args: &AdviseArgs) -> Result<ExitCode> {
    let profile =
        read_profile(&args.profile).with_context(|| format!("cannot read {}", args.profile.display()))?;
    let advice = Advice::new(&profile, args.predictors()?);
    let mut lines = if args.json { text::json_lines(&advice)? } else { text::summary(&advice) };
    if let Some(file) = &args.rules {
        args.write(file, &advice.rules())?;
        lines.extend(
            (!args.json).then(|| format!("Use the rules with: outboard exec --rules {}", file.display())),
        );
    }
    let default_page = (!args.json).then(|| args.profile.with_extension("advice.html"));
    // The answer is printed even if the page cannot be written.
    let page =
        args.out.clone().or(default_page).map(|file| args.write(&file, &page::html(&advice)).map(|()| file));
    if let Some(Ok(file)) = page.as_ref().filter(|_| !args.json) {
        lines.push(format!("The page is {}", file.display()));
    }
    let mut output = io::stdout().lock();
    let shown = |line: &String| if args.json { line.clone() } else { printable(line) };
    match lines.iter().try_for_each(|line| writeln!(output, "{}", shown(line))) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        _ => {}
    }
    page.transpose().context("give --out a file that can be written")?;
    Ok(ExitCode::SUCCESS)
}
