//! Predicts what one offloaded call would cost, from the model or from a site's measurements.

use std::collections::HashMap;

use outboard_engine::Limits;
use outboard_proto::{Collective, DataType, Signature};
use outboard_sim::{Machine, TeamSetup, placement};

use crate::report::{OffloadTimes, SavedRun};

/// The model runs no larger team or call, which keeps it to seconds. A larger call's time is scaled by its size.
const MOST_MODELLED_NODES: u32 = 64;
const MOST_MODELLED_RANKS_PER_NODE: u32 = 32;
const MOST_MODELLED_BYTES: u64 = 16 << 20;
/// What the model assumes that posting a call and collecting its result cost a rank.
const MODELLED_HOST_SECONDS: f64 = 2e-6;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Card {
    #[value(name = "bluefield-2")]
    BlueField2,
    #[value(name = "bluefield-3")]
    BlueField3,
}

/// A call as a predictor needs it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallShape {
    pub collective: Collective,
    /// Its size, as the MPI layer counts it.
    pub bytes: u64,
    pub nodes: u32,
    pub ranks_per_node: u32,
}

/// The seconds of one offloaded call.
#[derive(Clone, Copy)]
pub struct Cost {
    /// From the post to the result.
    pub elapsed: f64,
    /// The part that the rank spends itself, which no computing can hide.
    pub on_host: f64,
}

pub struct Predictor {
    /// It completes the phrase "should save so much …".
    pub label: String,
    /// The key in the JSON output.
    pub key: &'static str,
    source: Source,
}

enum Source {
    Model { machine: Machine, seconds: HashMap<CallShape, f64> },
    Measured(OffloadTimes),
}

/// The collective with even blocks that stands in for a `v` collective.
fn with_even_blocks(collective: Collective) -> Collective {
    use Collective::*;
    match collective {
        Allgatherv => Allgather,
        ReduceScatterv => ReduceScatter,
        Alltoallv => Alltoall,
        Gatherv => Gather,
        Scatterv => Scatter,
        other => other,
    }
}

impl Predictor {
    pub fn model(card: Card, gigabits: u32) -> Self {
        let (name, key, machine) = match card {
            Card::BlueField2 => ("BlueField-2", "bluefield-2", Machine::bluefield_2(gigabits.into())),
            Card::BlueField3 => ("BlueField-3", "bluefield-3", Machine::bluefield_3(gigabits.into())),
        };
        let label = format!("on a {name} at {gigabits} Gb/s, by the model");
        Self { label, key, source: Source::Model { machine, seconds: HashMap::new() } }
    }

    /// Returns `None` if the runs have no offloaded call.
    pub fn measured(runs: &[SavedRun]) -> Option<Self> {
        let times = OffloadTimes::of(runs)?;
        Some(Self {
            label: format!("by the results of {}", times.origin),
            key: "measured",
            source: Source::Measured(times),
        })
    }

    pub fn is_model(&self) -> bool {
        matches!(self.source, Source::Model { .. })
    }

    /// Returns `None` for a collective that was not measured.
    pub fn cost(&mut self, call: CallShape) -> Option<Cost> {
        let even = CallShape { collective: with_even_blocks(call.collective), ..call };
        match &mut self.source {
            Source::Model { machine, seconds } => {
                let modelled = CallShape { bytes: call.bytes.min(MOST_MODELLED_BYTES), ..even };
                let scale = (call.bytes as f64 / MOST_MODELLED_BYTES as f64).max(1.0);
                let elapsed = scale * *seconds.entry(modelled).or_insert_with(|| simulate(machine, modelled));
                Some(Cost { elapsed: elapsed + MODELLED_HOST_SECONDS, on_host: MODELLED_HOST_SECONDS })
            }
            Source::Measured(times) => {
                let [elapsed, on_host] = times
                    .seconds(call.collective, call.bytes)
                    .or_else(|| times.seconds(even.collective, call.bytes))?;
                Some(Cost { elapsed, on_host: on_host.min(elapsed) })
            }
        }
    }
}

fn simulate(machine: &Machine, call: CallShape) -> f64 {
    use Collective::*;
    let nodes = call.nodes.clamp(1, MOST_MODELLED_NODES);
    let ranks_per_node = call.ranks_per_node.clamp(1, MOST_MODELLED_RANKS_PER_NODE);
    let limits = Limits::within(256 << 20, 128 << 10).expect("the default pool holds a team");
    let setup = TeamSetup { limits, ..TeamSetup::roomy(placement::blocked(nodes, ranks_per_node)) };
    let bytes = match call.collective {
        Allreduce | Bcast | Reduce | Scan | Exscan => call.bytes,
        Allgather | ReduceScatter | Alltoall | Gather | Scatter => {
            call.bytes / u64::from(nodes * ranks_per_node)
        }
        _ => 0,
    };
    let dtype = DataType::F32;
    let signature =
        Signature { dtype, ..Signature::new(call.collective, bytes.next_multiple_of(dtype.bytes() as u64)) };
    machine.time(&setup, signature) as f64 * 1e-9
}
