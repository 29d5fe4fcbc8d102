//! One rank's share of one collective, from its post until it may give its buffers back.

use outboard_proto::{Collective, Fault, Signature};

use super::board::{FINISHED, InputState, SharedBlock};
use super::fold::SharedFold;
use super::inputs::View;
use super::pulls::{Copies, Pulls};
use super::{
    Area, Board, InputName, Lane, Location, Pattern, RankCall, StageLimits, StageMemory, sends_only,
};
use crate::{Layout, LocalRank, Nanos, Rank};

/// A rank waits for its readers about as long as saving its input would take, so it never loses more than half.
const SAVED_BYTES_PER_NS: u64 = 4;
const SHORTEST_WAIT: Nanos = 100_000;
const LONGEST_WAIT: Nanos = 2_000_000;

/// What a step has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It has moved this many bytes, or has seen a peer move. Another step is due at once.
    Worked(u32),
    /// A rank of the node has not posted, or has posted another call.
    AwaitsPost,
    /// Other ranks are expected to do something. If they do not, a step a few milliseconds later does without them.
    AwaitsPeers,
    /// The result has to come from the agent.
    AwaitsAgent,
    /// The output is complete as far as the ranks make it, and no peer needs the input.
    Done,
}

enum Work {
    Pulls(Pulls),
    Fold(SharedFold),
    Finished,
}

/// What a rank needs in order to take its input back.
struct OwnInput {
    name: InputName,
    state: InputState,
    /// By reader.
    blocks: Vec<SharedBlock>,
    /// What has yet to be copied before the input is saved.
    unsaved: Copies,
    is_saving: bool,
    /// The sum of the readers' progress, and when it last changed.
    watch: Option<(u32, Nanos)>,
}

/// One rank's share of a collective on the ranks' route.
pub struct Share {
    lane: Lane,
    local: LocalRank,
    ranks: Vec<Rank>,
    signature: Signature,
    chunk_bytes: u32,
    /// Whether parts of the input are overwritten before they have been read for the last time.
    overwrites_input: bool,
    input: OwnInput,
    work: Work,
    result: Copies,
}

impl OwnInput {
    fn new(call: &RankCall<'_>, pattern: Pattern, ranks: &[Rank], name: InputName) -> Self {
        let (mut blocks, mut copies) = (Vec::<SharedBlock>::with_capacity(ranks.len()), Vec::new());
        let mut end = 0;
        for &reader in ranks {
            let extent = match pattern {
                Pattern::Pull => call.outgoing(reader),
                Pattern::Fold | Pattern::Combine => {
                    outboard_proto::Extent { offset: 0, bytes: call.input_bytes }
                }
                Pattern::CopyOut => Default::default(),
            };
            // Readers of the same block share one saved copy.
            if copies.last().is_none_or(|&(last, _)| last != extent) && extent.bytes != 0 {
                copies.push((extent, end));
                end += extent.bytes;
            }
            blocks.push(SharedBlock { extent, saved_at: end - extent.bytes });
        }
        let unsaved = Copies::new(copies);
        Self { name, state: InputState::Absent, blocks, unsaved, is_saving: false, watch: None }
    }
}

impl Share {
    /// Prepares the share of `call`, which is collective number `operation` of its team. `name` tells the other ranks
    /// how to reach the input.
    pub fn new(
        call: &RankCall<'_>,
        pattern: Pattern,
        layout: &Layout,
        lane: Lane,
        name: InputName,
        operation: u64,
        limits: StageLimits,
    ) -> Self {
        use Collective::*;
        let (ranks, local) = (layout.node_ranks(layout.node_of(call.rank)), call.local(layout));
        let collective = call.signature.collective;
        let overwrites_input = call.in_place
            && match collective {
                Alltoall | Alltoallv | Scan | Exscan => true,
                // The agent's blocks may come through a bounce buffer, which is then copied over the whole output.
                Gather | Gatherv => layout.node_count() > 1,
                _ => false,
            };
        let work = match pattern {
            Pattern::Pull => Work::Pulls(Pulls::new(call, ranks, local, limits.chunk_bytes, operation)),
            Pattern::CopyOut => Work::Finished,
            _ => Work::Fold(SharedFold::new(call, pattern, ranks.len() as u32, limits)),
        };
        Self {
            lane,
            local,
            ranks: ranks.to_vec(),
            signature: call.signature,
            chunk_bytes: limits.chunk_bytes,
            overwrites_input,
            input: OwnInput::new(call, pattern, ranks, name),
            work,
            result: if pattern.copies_out(collective) { Copies::of_result(call) } else { Copies::default() },
        }
    }

    /// The lane of the collective. The caller must [leave](Board::leave) it in the end.
    pub fn lane(&self) -> Lane {
        self.lane
    }

    fn view<'a>(&'a self, board: Board<'a>) -> View<'a> {
        View { board, lane: self.lane, local: self.local, ranks: &self.ranks, signature: &self.signature }
    }

    /// Shows the call to the other ranks, and returns whether this rank is the last to post. The input is saved first
    /// unless `is_readable` says that the other ranks can read it where it is.
    pub fn post(
        &mut self,
        board: Board<'_>,
        memory: &mut impl StageMemory,
        is_readable: bool,
    ) -> Result<bool, Fault> {
        board.describe(self.lane, self.local, self.signature.to_wire(), self.input.name, &self.input.blocks);
        if is_readable && !self.overwrites_input {
            self.set_input_state(board, InputState::Shown);
        } else {
            while self.save_chunk(board, memory)? != Step::Done {}
        }
        Ok(board.arrive(self.lane, self.local))
    }

    fn set_input_state(&mut self, board: Board<'_>, state: InputState) {
        self.input.state = state;
        board.set_input_state(self.lane, self.local, state);
    }

    /// Does at most one chunk of work. `is_agent_done` says that the rank's descriptor has completed with success.
    ///
    /// After a fault the caller must [`withdraw`](Self::withdraw).
    pub fn step(
        &mut self,
        board: Board<'_>,
        memory: &mut impl StageMemory,
        is_agent_done: bool,
        now: Nanos,
    ) -> Result<Step, Fault> {
        let view = View {
            board,
            lane: self.lane,
            local: self.local,
            ranks: &self.ranks,
            signature: &self.signature,
        };
        let step = match &mut self.work {
            _ if self.input.is_saving => Step::Done,
            Work::Pulls(pulls) => pulls.step(&view, memory)?,
            Work::Fold(fold) => fold.step(&view, memory, now)?,
            Work::Finished => Step::Done,
        };
        match step {
            Step::Done => {}
            Step::AwaitsPost if sends_only(&self.signature, self.ranks[self.local.index()]) => {}
            _ => return Ok(step),
        }
        // A fold that is complete has read all inputs for the last time.
        let is_unneeded = step == Step::Done && matches!(self.work, Work::Fold(_)) && !self.input.is_saving;
        if !is_unneeded
            && let step @ (Step::Worked(_) | Step::AwaitsPeers) = self.take_input_back(board, memory, now)?
        {
            return Ok(step);
        }
        self.input.blocks.clear();
        self.work = Work::Finished;
        match () {
            () if self.result.is_empty() => Ok(Step::Done),
            () if !is_agent_done => Ok(Step::AwaitsAgent),
            () => {
                let view = View {
                    board,
                    lane: self.lane,
                    local: self.local,
                    ranks: &self.ranks,
                    signature: &self.signature,
                };
                self.result.copy_out(&view, memory, self.chunk_bytes)
            }
        }
    }

    /// The sum of the progress of the ranks that may still read this rank's input, or `None` if there is none.
    fn readers_progress(&self, board: Board<'_>) -> Option<u32> {
        let readers = board.locals().zip(&self.input.blocks).filter(|(_, block)| block.extent.bytes != 0);
        let progress = readers
            .filter(|(reader, _)| *reader != self.local)
            .map(|(reader, _)| board.progress(self.lane, reader));
        let is_shown = self.input.state == InputState::Shown;
        progress.filter(|&progress| is_shown && progress != FINISHED).reduce(u32::wrapping_add)
    }

    /// Waits for the readers of the input while they move, and otherwise saves it.
    fn take_input_back(
        &mut self,
        board: Board<'_>,
        memory: &mut impl StageMemory,
        now: Nanos,
    ) -> Result<Step, Fault> {
        let Some(progress) = self.readers_progress(board) else { return Ok(Step::Done) };
        let wait = (self.input.unsaved.bytes() / SAVED_BYTES_PER_NS).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        match self.input.watch {
            _ if self.input.is_saving => {}
            Some((seen, since)) if seen == progress && now - since >= wait => self.input.is_saving = true,
            Some((seen, _)) if seen == progress => return Ok(Step::AwaitsPeers),
            _ => {
                self.input.watch = Some((progress, now));
                return Ok(Step::Worked(0));
            }
        }
        self.save_chunk(board, memory)
    }

    fn save_chunk(&mut self, board: Board<'_>, memory: &mut impl StageMemory) -> Result<Step, Fault> {
        let Some((offset, to, bytes)) = self.input.unsaved.next_chunk(self.chunk_bytes) else {
            self.set_input_state(board, InputState::Saved);
            return Ok(Step::Done);
        };
        let from = Location::Input { owner: self.local, name: self.input.name, offset };
        let to = Location::Scratch { area: Area::Saved(self.local), offset: to };
        memory.copy(from, to, bytes).map_err(|error| self.view(board).fault_for(error))?;
        Ok(Step::Worked(bytes))
    }

    /// Gives up the output, and saves the input if another rank may still need it. The others get their results.
    pub fn detach(&mut self, board: Board<'_>, memory: &mut impl StageMemory) -> Result<(), Fault> {
        board.set_progress(self.lane, self.local, FINISHED);
        while self.readers_progress(board).is_some() {
            self.save_chunk(board, memory)?;
        }
        Ok(())
    }

    /// Takes the input back at once. A rank that still needs it fails with `fault`.
    pub fn withdraw(&mut self, board: Board<'_>, fault: &Fault) {
        if matches!(self.input.state, InputState::Absent | InputState::Shown) {
            board.set_fault(self.lane, self.local, fault);
            self.set_input_state(board, InputState::Withdrawn);
        }
    }
}
