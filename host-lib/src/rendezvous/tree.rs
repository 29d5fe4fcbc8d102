//! The tree along which the ranks of a rendezvous exchange data. Each subtree is a range of ranks, whose first is its
//! root, so the data of a subtree is one slice of an allgather's result.

use std::ops::Range;

/// The most children that a rank has. In a job of up to one more rank than this, only rank 0 listens.
pub const MAX_CHILDREN: usize = 64;

/// The subtrees of the children of the root of `subtree`.
pub fn children(subtree: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { start, end } = *subtree;
    let ranks = (end - start - 1).div_ceil(MAX_CHILDREN).max(1);
    (start + 1..end).step_by(ranks).map(move |child| child..end.min(child + ranks))
}

/// The parent of `rank`, unless it is rank 0, and its subtree.
pub fn locate(rank: usize, size: usize) -> (Option<usize>, Range<usize>) {
    let (mut parent, mut subtree) = (None, 0..size);
    while let Some(child) = children(&subtree).find(|child| child.contains(&rank)) {
        (parent, subtree) = (Some(subtree.start), child);
    }
    (parent, subtree)
}
