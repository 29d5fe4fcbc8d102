//! Gives the world a rank's descriptor, with a copy of the memory that it names, and brings back what the agent wrote.

use outboard_engine::node_stage::{AgentSide, Area, Pattern};
use outboard_engine::{Access, Side};
use outboard_proto::Collective;
use zerocopy::IntoBytes;

use super::StageJob;
use crate::BufferLayout;

impl StageJob {
    /// `stage` is the pattern and whether the rank is the carrier, on the ranks' route.
    pub(super) fn post_descriptor(&mut self, rank: u32, position: usize, stage: Option<(Pattern, bool)>) {
        let node = self.node_of(rank);
        let open = &mut self.ranks[rank as usize].open[position];
        let mut call = open.part.call.clone();
        if let (Some((pattern, is_carrier)), Some((lane, _))) = (stage, &open.stage) {
            let rank_call = open.rank_call(rank);
            let sides = pattern.agent_sides(&rank_call, &self.layout, is_carrier);
            let mut replace = |side: Side, contents: &[u8]| {
                let (bytes, at) = (contents.len() as u64, call.memory.len());
                call.windows[side as usize] = BufferLayout { bytes, at, ..call.windows[side as usize] };
                call.memory.extend(contents);
            };
            if let AgentSide::Scratch(bytes) = sides[0] {
                // If the fold could not be done, the agent fails the team before it fetches anything.
                let mut combined = self.nodes[node]
                    .scratch
                    .get(&(lane.index(), Area::Combined))
                    .cloned()
                    .unwrap_or_default();
                combined.resize(bytes as usize, 0);
                replace(Side::Input, &combined);
            }
            if let AgentSide::Scratch(bytes) = sides[1] {
                replace(Side::Output, &vec![0xee; bytes as usize]);
                if rank_call.signature.collective == Collective::Allgatherv {
                    replace(Side::Table, rank_call.packed_table().as_bytes());
                }
            }
            let table = if self.layout.node_count() == 1 { AgentSide::OnHost } else { AgentSide::Own };
            for (window, side) in call.windows.iter_mut().zip(sides.into_iter().chain([table])) {
                if side == AgentSide::OnHost || window.bytes == 0 {
                    window.access = Access::OnHost;
                }
            }
            (call.has_node_stage, call.in_place) = (true, call.in_place && sides == [AgentSide::Own; 2]);
            open.carries_result = matches!(sides[1], AgentSide::Scratch(_));
        }
        open.posted_memory = call.memory.clone();
        open.request = Some(self.world.post(self.now, self.team, rank, call));
    }

    /// Notes the requests that have ended, and applies the agents' stores.
    pub(super) fn collect_completions(&mut self) {
        for (rank, own) in (0..).zip(&mut self.ranks) {
            for open in own.open.iter_mut().filter(|open| open.agent.is_none()) {
                let Some(request) = open.request.map(|id| self.world.request(id)) else { continue };
                let Some((_, result)) = &request.ended else { continue };
                open.agent = Some(result.clone());
                let BufferLayout { at, bytes, .. } = request.call.windows[Side::Output as usize];
                let written = at..at + bytes as usize;
                if let Some((lane, _)) = open.stage.as_ref().filter(|_| open.carries_result) {
                    let scratch = &mut self.nodes[self.layout.node_index_of(rank) as usize].scratch;
                    scratch.insert((lane.index(), Area::Result), request.call.memory[written].to_vec());
                    continue;
                }
                for at in written.filter(|&at| request.call.memory[at] != open.posted_memory[at]) {
                    open.part.call.memory[at] = request.call.memory[at];
                }
            }
        }
    }
}
