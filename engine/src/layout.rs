//! Which ranks each vertex of a team serves.

use std::ops::Range;

use outboard_proto::{Ranks, TeamSpec};

/// A team's description, indexed both ways.
pub struct Layout {
    spec: TeamSpec,
    /// The ranks, ordered by vertex and then by rank.
    ranks: Vec<u32>,
    /// Where each vertex starts in `ranks`, and then the end.
    starts: Vec<u32>,
    /// The first vertex of each group, and then the end.
    groups: Vec<u32>,
    /// The first rank of each lap.
    laps: Vec<u32>,
    most_locals: u32,
}

impl Layout {
    /// Indexes a valid description.
    pub fn new(spec: TeamSpec) -> Self {
        let vertex_of = |rank: &u32| spec.placement[*rank as usize];
        let mut ranks: Vec<u32> = (0..spec.placement.len() as u32).collect();
        ranks.sort_by_key(vertex_of);
        let vertices = 0..=spec.vertices.len() as u32;
        let starts: Vec<u32> =
            vertices.map(|v| ranks.partition_point(|rank| vertex_of(rank) < v) as u32).collect();
        let groups = 0..=spec.vertices.last().map_or(0, |vertex| vertex.group + 1);
        let groups =
            groups.map(|g| spec.vertices.partition_point(|vertex| vertex.group < g) as u32).collect();
        let starts_lap = |rank: &u32| *rank == 0 || vertex_of(rank) < vertex_of(&(rank - 1));
        let laps = (0..ranks.len() as u32).filter(starts_lap).collect();
        let most_locals = starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        Self { spec, ranks, starts, groups, laps, most_locals }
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

    /// The number of vertices.
    #[inline]
    pub fn vertices(&self) -> u32 {
        self.spec.vertices.len() as u32
    }

    /// The vertex that serves `rank`.
    #[inline]
    pub fn vertex_of(&self, rank: u32) -> u32 {
        self.spec.placement[rank as usize]
    }

    /// The ranks of `vertex`, in order. A rank's position here is its *local* number.
    #[inline]
    pub fn ranks_of(&self, vertex: u32) -> &[u32] {
        &self.ranks[self.starts[vertex as usize] as usize..self.starts[vertex as usize + 1] as usize]
    }

    /// The local number of `rank` on its vertex.
    #[inline]
    pub fn local_of(&self, rank: u32) -> u32 {
        self.ranks_of(self.vertex_of(rank)).partition_point(|&other| other < rank) as u32
    }

    /// The ranks of a run of vertices, ordered by vertex and then by rank.
    #[inline]
    pub fn ranks_in(&self, vertices: Range<u32>) -> &[u32] {
        &self.ranks
            [self.starts[vertices.start as usize] as usize..self.starts[vertices.end as usize] as usize]
    }

    /// The most ranks that one vertex serves.
    pub(crate) fn most_locals(&self) -> u32 {
        self.most_locals
    }

    /// The first rank of each *lap*: a longest run of consecutive ranks whose vertices never go back.
    pub(crate) fn laps(&self) -> &[u32] {
        &self.laps
    }

    /// The number of topology groups.
    pub fn groups(&self) -> u32 {
        self.groups.len() as u32 - 1
    }

    /// The group of `vertex`.
    pub fn group_of(&self, vertex: u32) -> u32 {
        self.spec.vertices[vertex as usize].group
    }

    /// The vertices of `group`.
    pub fn vertices_of(&self, group: u32) -> Range<u32> {
        self.groups[group as usize]..self.groups[group as usize + 1]
    }

    /// The ranks of `vertex`, for a fault.
    pub(crate) fn served_by(&self, vertex: u32) -> Ranks {
        self.ranks_of(vertex).iter().copied().collect()
    }
}
