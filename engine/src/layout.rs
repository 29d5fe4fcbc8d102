//! Which ranks are on each node of a team.

use std::ops::Range;

use arrayvec::ArrayString;
use outboard_proto::{Ranks, TeamSpec};
use zerocopy::transmute_ref;

use crate::ids::{LocalRank, Node, Rank};

/// A team's description, indexed from rank to node and from node to ranks.
pub struct Layout {
    spec: TeamSpec,
    /// The ranks, ordered by node and then by rank.
    ranks: Vec<u32>,
    /// Where each node starts in `ranks`, and then the end.
    starts: Vec<u32>,
    /// The first node of each topology group, and then the end.
    groups: Vec<u32>,
    /// The first rank of each [segment](Self::segments).
    segments: Vec<u32>,
    max_local_count: u32,
}

impl Layout {
    /// Indexes a valid description.
    pub fn new(spec: TeamSpec) -> Self {
        let node_of = |rank: &u32| spec.placement[*rank as usize];
        let mut ranks: Vec<u32> = (0..spec.placement.len() as u32).collect();
        ranks.sort_by_key(node_of);
        let nodes = 0..=spec.nodes.len() as u32;
        let starts: Vec<u32> =
            nodes.map(|v| ranks.partition_point(|rank| node_of(rank) < v) as u32).collect();
        let groups = 0..=spec.nodes.last().map_or(0, |node| node.group + 1);
        let groups = groups.map(|g| spec.nodes.partition_point(|node| node.group < g) as u32).collect();
        let starts_segment = |rank: &u32| *rank == 0 || node_of(rank) < node_of(&(rank - 1));
        let segments = (0..ranks.len() as u32).filter(starts_segment).collect();
        let max_local_count = starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        Self { spec, ranks, starts, groups, segments, max_local_count }
    }

    /// The description.
    pub fn spec(&self) -> &TeamSpec {
        &self.spec
    }

    /// The number of ranks.
    #[inline]
    pub fn ranks(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// The number of nodes.
    #[inline]
    pub fn node_count(&self) -> u32 {
        self.spec.nodes.len() as u32
    }

    /// The node that has `rank`.
    #[inline]
    pub fn node_index_of(&self, rank: u32) -> u32 {
        self.spec.placement[rank as usize]
    }

    /// The ranks of `node`, in order. A rank's position here is its *local rank*.
    #[inline]
    pub fn ranks_of(&self, node: u32) -> &[u32] {
        &self.ranks[self.starts[node as usize] as usize..self.starts[node as usize + 1] as usize]
    }

    /// The local rank of `rank`: its position on its node.
    #[inline]
    pub fn local_of(&self, rank: u32) -> u32 {
        self.ranks_of(self.node_index_of(rank)).partition_point(|&other| other < rank) as u32
    }

    /// The ranks of consecutive nodes, ordered by node and then by rank.
    #[inline]
    pub fn ranks_in(&self, nodes: Range<u32>) -> &[u32] {
        &self.ranks[self.starts[nodes.start as usize] as usize..self.starts[nodes.end as usize] as usize]
    }

    /// The number of topology groups.
    pub fn groups(&self) -> u32 {
        self.groups.len() as u32 - 1
    }

    /// The group of `node`.
    pub fn group_of(&self, node: u32) -> u32 {
        self.spec.nodes[node as usize].group
    }

    /// The nodes of `group`.
    pub fn nodes_of(&self, group: u32) -> Range<u32> {
        self.groups[group as usize]..self.groups[group as usize + 1]
    }
}

/// The same index with typed numbers. The methods above take plain ones, since a schedule does arithmetic on them.
impl Layout {
    #[inline]
    pub(crate) fn node_of(&self, rank: Rank) -> Node {
        Node(self.node_index_of(rank.0))
    }

    /// The ranks of `node`, indexed by [`LocalRank`].
    #[inline]
    pub(crate) fn node_ranks(&self, node: Node) -> &[Rank] {
        transmute_ref!(self.ranks_of(node.0))
    }

    /// The position of `rank` among the ranks of its node.
    #[inline]
    pub(crate) fn local_rank(&self, rank: Rank) -> LocalRank {
        LocalRank(self.local_of(rank.0))
    }

    /// All ranks, ordered by node and then by rank.
    #[inline]
    pub(crate) fn ranks_by_node(&self) -> &[Rank] {
        transmute_ref!(self.ranks.as_slice())
    }

    /// The most ranks that one node has.
    pub(crate) fn max_local_count(&self) -> u32 {
        self.max_local_count
    }

    /// The first rank of each *segment*: a longest run of consecutive ranks in which no rank is on a lower
    /// node than the rank before it. Ranks placed in blocks make one segment, and ranks dealt round-robin
    /// make one for each pass.
    pub(crate) fn segments(&self) -> &[Rank] {
        transmute_ref!(self.segments.as_slice())
    }

    /// What error messages call the agent of a node.
    pub fn agent_name(&self, node: Node) -> ArrayString<64> {
        self.spec.nodes[node.index()].name
    }

    /// The ranks of `node`, in the form that a fault has.
    pub fn ranks_for_fault(&self, node: Node) -> Ranks {
        self.ranks_of(node.0).iter().copied().collect()
    }

    /// A team for tests, with `each` ranks on every node. Rank `r` is on node `r % node_count`.
    #[cfg(test)]
    pub(crate) fn round_robin(node_count: u32, each: u32) -> std::sync::Arc<Self> {
        use outboard_proto::{AgentId, NodeSpec, TeamId, Tuning};
        let node = |index: u32| NodeSpec {
            agent: AgentId(index.into()),
            name: Default::default(),
            address: String::new(),
            group: 0,
        };
        std::sync::Arc::new(Self::new(TeamSpec {
            id: TeamId(1),
            secret: [0; 16],
            fabric: String::new(),
            nodes: (0..node_count).map(node).collect(),
            placement: (0..node_count * each).map(|rank| rank % node_count).collect(),
            chunk_bytes: 4096,
            tuning: Tuning::default(),
        }))
    }
}
