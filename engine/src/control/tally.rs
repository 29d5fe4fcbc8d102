//! Combines one value from every vertex of the control tree, so that all of them get the total.
//!
//! A vertex tells each neighbour the total of everything that is not on that neighbour's side, as soon as it
//! has it. That takes two messages on each edge, no root, and as many hops as the longest path has.

/// A value of which any number can be combined, in any order.
pub(crate) trait Merge: Clone {
    fn merge(&mut self, other: &Self);
}

struct Edge<T> {
    vertex: u32,
    heard: Option<T>,
    told: bool,
}

pub(crate) struct Tally<T> {
    pub own: Option<T>,
    edges: Vec<Edge<T>>,
}

impl<T: Merge> Tally<T> {
    pub fn new(neighbours: impl Iterator<Item = u32>) -> Self {
        Self {
            own: None,
            edges: neighbours.map(|vertex| Edge { vertex, heard: None, told: false }).collect(),
        }
    }

    /// Takes a neighbour's value. Only its first counts.
    pub fn hear(&mut self, vertex: u32, value: T) {
        if let Some(edge) = self.edges.iter_mut().find(|edge| edge.vertex == vertex) {
            edge.heard.get_or_insert(value);
        }
    }

    fn total_without(&self, vertex: Option<u32>) -> Option<T> {
        let mut total = self.own.clone()?;
        for edge in self.edges.iter().filter(|edge| Some(edge.vertex) != vertex) {
            total.merge(edge.heard.as_ref()?);
        }
        Some(total)
    }

    /// The next value to send, and the vertex that it is for.
    pub fn next_report(&mut self) -> Option<(u32, T)> {
        let mut untold = self.edges.iter().enumerate().filter(|(_, edge)| !edge.told);
        let (index, value) =
            untold.find_map(|(i, edge)| Some((i, self.total_without(Some(edge.vertex))?)))?;
        self.edges[index].told = true;
        Some((self.edges[index].vertex, value))
    }

    pub fn total(&self) -> Option<T> {
        self.total_without(None)
    }
}
