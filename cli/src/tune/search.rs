//! The search at one size. It picks the algorithm and radix, then the chunk size, and then compares the winner with the
//! built-in choice.

use std::fmt;

use anyhow::{Result, ensure};
use outboard::TeamOptions;
use outboard_engine::schedule::{self, algorithms, has_radix};
use outboard_proto::{Collective, Rule, Signature, Tuning, format_bytes};

use super::REPEATS;
use crate::measure::{BenchCase, BenchGroup, MeasurePlan, Method, Row};
use crate::report::{Comparison, Spread};
use crate::testbed::Testbed;

const SMALLEST_CHUNK: u32 = 16 << 10;
/// A tree of radix 2 is `binomial`, or as good as it.
const RADIXES: [u8; 3] = [4, 8, 16];

/// The best way to run one case.
#[derive(Clone, Copy, Debug)]
pub struct BestChoice {
    pub collective: Collective,
    /// The length by which `auto` chooses.
    pub bytes: u64,
    pub plan: schedule::Plan,
    /// The speed-up over the built-in choice, or `None` if this is the built-in choice.
    pub gain: Option<f64>,
}

impl fmt::Display for BestChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schedule::Plan { algorithm, radix, chunk_bytes } = self.plan;
        let radix = if has_radix(algorithm) { format!(" k={radix}") } else { String::new() };
        write!(f, "{algorithm}{radix}, chunks of {}", format_bytes(chunk_bytes.into()))?;
        match self.gain {
            Some(gain) => write!(f, "; {gain:.2} times as fast as the built-in choice"),
            None => write!(f, " (built in)"),
        }
    }
}

/// A team, by its index, and the call to make on it.
type Candidate = (usize, BenchCase);

pub struct Search {
    /// The chunk size belongs to a team and not to a call, so there is a team for each size. The first has the built-in
    /// table.
    teams: Vec<BenchGroup>,
    method: Method,
}

impl Search {
    pub fn new(testbed: &Testbed, configuration: usize, plan: MeasurePlan) -> Result<Self> {
        let model = testbed.group(configuration).expect("it is not missing");
        let form = |rules| {
            let options = TeamOptions::default().fabric(model.team.fabric());
            testbed
                .control
                .form(model.context.clone(), &options.tuning(&Tuning { rules, ..Tuning::default() }))
        };
        let always = |chunk_bytes| {
            let pairs = Collective::ALL
                .iter()
                .flat_map(|&one| algorithms(one).iter().map(move |&algorithm| (one, algorithm)));
            pairs
                .map(|(collective, algorithm)| Rule { chunk_bytes, ..Rule::always(collective, algorithm) })
                .collect()
        };
        let largest = model.team.layout().spec().chunk_bytes;
        let chunks =
            (0..u32::BITS).map(|halvings| largest >> halvings).take_while(|&chunk| chunk >= SMALLEST_CHUNK);
        let teams = [Vec::new()].into_iter().chain(chunks.map(always)).map(form).collect::<Result<_>>()?;
        Ok(Self { teams, method: Method::new(&testbed.control, MeasurePlan { time_only: true, ..plan })? })
    }

    fn plan(&self, &(team, case): &Candidate) -> schedule::Plan {
        let team = &self.teams[team];
        let signature = Signature { bytes: case.signature_bytes(team.ranks()), ..case.signature };
        schedule::plan(&signature, team.team.layout())
    }

    fn time(&mut self, &(team, case): &Candidate) -> Result<f64> {
        let samples = self.method.measure(&self.teams[team], &case)?;
        ensure!(samples.verified, "{} gave a wrong result", self.plan(&(team, case)).algorithm);
        Ok(Row::new(&self.method, &self.teams[team], &case, &samples)?.figures.time_us)
    }

    fn fastest(&mut self, candidates: Vec<Candidate>) -> Result<Candidate> {
        let mut best = (f64::INFINITY, candidates[0]);
        for candidate in candidates.iter().filter(|_| candidates.len() > 1) {
            let time = self.time(candidate)?;
            if time < best.0 {
                best = (time, *candidate);
            }
        }
        Ok(best.1)
    }

    /// Finds the fastest way to run `case`. Every rank sees the same times, and so makes the same decisions.
    pub fn best(&mut self, case: &BenchCase) -> Result<BestChoice> {
        let (collective, agents) = (case.signature.collective, self.teams[0].team.agents());
        let mut named = Vec::new();
        for &algorithm in algorithms(collective) {
            // Once a radix reaches every agent in one round, a larger one gives the same schedule.
            let differs = |&radix: &u8| radix == RADIXES[0] || usize::from(radix) / 2 < agents;
            let radixes =
                if has_radix(algorithm) { RADIXES.into_iter().filter(differs).collect() } else { vec![0] };
            let with = |radix| {
                (0, BenchCase { signature: Signature { algorithm, radix, ..case.signature }, ..*case })
            };
            named.extend(radixes.into_iter().map(with));
        }
        let first = self.fastest(named)?;
        // A chunk that holds the whole buffer is as good as any larger one.
        let used =
            |candidate: &Candidate| u64::from(self.plan(candidate).chunk_bytes).min(case.signature.bytes);
        let others =
            (1..self.teams.len()).map(|team| (team, first.1)).filter(|other| used(other) != used(&first));
        let challenger = self.fastest([first].into_iter().chain(others).collect())?;

        let (built_in, bytes) = ((0, *case), case.signature_bytes(self.teams[0].ranks()));
        let mut finding = BestChoice { collective, bytes, plan: self.plan(&built_in), gain: None };
        if self.plan(&challenger) != finding.plan {
            let duel = (0..REPEATS).map(|_| Ok((self.time(&challenger)?, self.time(&built_in)?)));
            let times: (Vec<f64>, Vec<f64>) = duel.collect::<Result<_>>()?;
            let [new, old] = <[_; 2]>::from(times).map(|times| Spread::of(times).expect("there are repeats"));
            if new.against(&old) == Comparison::Win {
                (finding.plan, finding.gain) = (self.plan(&challenger), Some(new.gain_over(&old)));
            }
        }
        Ok(finding)
    }

    /// Closes the teams, and returns the number of agents.
    pub fn close(self) -> Result<u32> {
        let agents = self.teams[0].team.agents() as u32;
        self.teams.into_iter().try_for_each(|group| group.team.close())?;
        Ok(agents)
    }
}
