//! A simulated rank's memory. It checks who writes where, and lets other ranks run between a read and its write.

use outboard_engine::node_stage::{Area, Lane, Location, MemoryError, PRIVATE_BUFFERS, StageMemory};
use outboard_engine::{Nanos, Side};
use outboard_kernels::{Reduction, reduce_slices};

use super::{Behaviour, LIMITS, MAX_INTERRUPTED, StageJob};

pub(super) struct RankMemory<'a> {
    job: &'a mut StageJob,
    rank: u32,
    /// Which of the rank's open calls takes the step.
    position: usize,
    lane: Lane,
    private: [Vec<u8>; PRIVATE_BUFFERS],
}

fn grown(memory: &mut Vec<u8>, offset: u64, bytes: usize) -> &mut [u8] {
    let end = offset as usize + bytes;
    memory.resize(memory.len().max(end), 0xdb);
    &mut memory[offset as usize..end]
}

impl<'a> RankMemory<'a> {
    pub fn new(job: &'a mut StageJob, rank: u32, position: usize, lane: Lane) -> Self {
        Self { job, rank, position, lane, private: Default::default() }
    }

    pub fn now(&self) -> Nanos {
        self.job.now
    }

    /// Gives the agents and the other ranks a turn, while this rank stays inside its call.
    pub fn let_others_run(&mut self) {
        self.job.interrupted += 1;
        self.job.turn();
        self.job.interrupted -= 1;
    }

    /// Now and then stops this rank, sometimes for long enough that the others finish without it.
    fn maybe_stop(&mut self) {
        if self.job.interrupted < MAX_INTERRUPTED && self.job.rng.u32(..24) == 0 {
            let turns = [1, 8, 150][self.job.rng.usize(..3)];
            (0..turns).for_each(|_| self.let_others_run());
        }
    }

    fn scratch(&mut self, area: Area, offset: u64, bytes: usize) -> &mut [u8] {
        let node = self.job.node_of(self.rank);
        grown(self.job.nodes[node].scratch.entry((self.lane.index(), area)).or_default(), offset, bytes)
    }

    fn read(&mut self, from: Location, bytes: usize) -> Result<Vec<u8>, MemoryError> {
        assert!(bytes <= LIMITS.chunk_bytes as usize, "a step moves at most one chunk");
        self.maybe_stop();
        Ok(match from {
            Location::Input { owner, name: [index, ..], offset } => {
                let rank = self.job.layout.ranks_of(self.job.node_of(self.rank) as u32)[owner.index()];
                let peer = &self.job.ranks[rank as usize];
                if peer.behaviour == Behaviour::Dead {
                    return Err(MemoryError::Died(owner));
                }
                // The memory of a call that has ended is unmapped, or holds something else.
                let Some(open) = peer.open.iter().find(|open| open.index as u64 == index) else {
                    let garbage = self.job.rng.bool().then(|| vec![0xdd; bytes]);
                    return garbage.ok_or(MemoryError::Unreachable(owner));
                };
                let window = open.part.call.windows[Side::Input as usize];
                open.part.call.memory[window.at..][..window.bytes as usize][offset as usize..][..bytes]
                    .to_vec()
            }
            Location::Scratch { area, offset } => self.scratch(area, offset, bytes).to_vec(),
            Location::Private(index) => self.private[index][..bytes].to_vec(),
            Location::Output { .. } => panic!("the node stage never reads an output"),
        })
    }

    fn write(&mut self, to: Location, data: &[u8]) {
        self.maybe_stop();
        let own = self.job.ranks[self.rank as usize].router.local();
        let into = match to {
            Location::Output { offset } => {
                let call = &mut self.job.ranks[self.rank as usize].open[self.position].part.call;
                let window = call.windows[Side::Output as usize];
                &mut call.memory[window.at..][..window.bytes as usize][offset as usize..][..data.len()]
            }
            Location::Scratch { area, offset } => {
                assert!(
                    [Area::Saved(own), Area::Slots(own), Area::Combined].contains(&area),
                    "{own:?} wrote to {area:?}"
                );
                self.job.saved_bytes += if area == Area::Saved(own) { data.len() as u64 } else { 0 };
                self.scratch(area, offset, data.len())
            }
            Location::Private(index) => grown(&mut self.private[index], 0, data.len()),
            Location::Input { .. } => panic!("the node stage never writes to an input"),
        };
        into.copy_from_slice(data);
    }
}

impl StageMemory for RankMemory<'_> {
    fn copy(&mut self, from: Location, to: Location, bytes: u32) -> Result<(), MemoryError> {
        let data = self.read(from, bytes as usize)?;
        self.write(to, &data);
        Ok(())
    }

    fn reduce(
        &mut self,
        how: &Reduction,
        inputs: &[Location],
        output: Location,
        elements: u32,
    ) -> Result<(), MemoryError> {
        let read = |(index, &input)| self.read(input, elements as usize * how.input_bytes(index));
        let inputs: Vec<Vec<u8>> = inputs.iter().enumerate().map(read).collect::<Result<_, _>>()?;
        let mut result = vec![0; elements as usize * how.output_bytes()];
        reduce_slices(how, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut result);
        self.write(output, &result);
        Ok(())
    }
}
