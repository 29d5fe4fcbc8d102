//! Decides where the value of a step lives. A value in a rank's mapped buffer needs no slot, and saves a
//! copy.

use super::channel::is_small;
use crate::graph::{Graph, StepId, StepKind};
use crate::operations::OperationQueue;
use crate::{Access, Place, Side};

/// What the decision depends on.
pub(super) struct Placement<'a> {
    pub graph: &'a Graph,
    pub operations: &'a OperationQueue,
    pub fabric_takes_any_memory: bool,
}

impl Placement<'_> {
    /// A place in a rank's buffer where the value of step `id` can live, or `None` if the value needs a slot.
    #[inline]
    pub fn place_in_buffer(&self, id: StepId) -> Option<Place> {
        let step = &self.graph[id];
        let operation = self.operations.get(step.operation);
        // While a rank is late, the other ranks get their buffers back before the value has had its last use.
        if operation.missing_posts != 0 || (!operation.takes_any_memory && self.needs_pool(id)) {
            return None;
        }
        match step.kind {
            StepKind::Fetch { local, side, offset, snapshot } => {
                match self.operations.locate(step.operation, local, side, offset, step.bytes)?.ok()? {
                    _ if snapshot => return None,
                    (place, Access::Mapped) => return Some(place),
                    (_, Access::Device | Access::OnHost) => return None,
                    (_, Access::Copied) => {}
                }
            }
            StepKind::Recv { .. } if !self.fabric_takes_any_memory && !is_small(step.bytes) => return None,
            _ => {}
        }
        self.first_store(id).map(|(place, _)| place).or_else(|| self.result_of_reduction(id))
    }

    /// The destination of `consumer`, if that step stores the whole value of `id` to mapped memory and waits
    /// for nothing else.
    #[inline]
    pub fn store_destination(&self, id: StepId, consumer: StepId) -> Option<Place> {
        let store = &self.graph[consumer];
        match store.kind {
            StepKind::Store { local, offset }
                if store.inputs.len() == 1 && store.bytes == self.graph[id].bytes =>
            {
                match self.operations.locate(store.operation, local, Side::Output, offset, store.bytes)? {
                    Ok((place, Access::Mapped)) => Some(place),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Whether the value of `id` may be read by a device that reaches only the pool. That is assumed of a
    /// value that is kept for the next round, whose consumers are not known yet.
    fn needs_pool(&self, id: StepId) -> bool {
        let mut consumers = self.graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(self.graph) {
            let step = &self.graph[consumer];
            let is_by_device = match step.kind {
                StepKind::Send { .. } => !self.fabric_takes_any_memory && !is_small(step.bytes),
                StepKind::Store { local, offset } => {
                    let target =
                        self.operations.locate(step.operation, local, Side::Output, offset, step.bytes);
                    matches!(target, Some(Ok((_, Access::Device))))
                }
                _ => false,
            };
            if is_by_device {
                return true;
            }
        }
        self.graph[id].is_kept
    }

    /// The first mapped place that the whole value of `id` is stored to, and the step that stores it.
    #[inline]
    fn first_store(&self, id: StepId) -> Option<(Place, StepId)> {
        let mut consumers = self.graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(self.graph) {
            if let Some(place) = self.store_destination(id, consumer) {
                return Some((place, consumer));
            }
        }
        None
    }

    /// If `id` receives the last input of a reduction and has no other use, the place of that reduction's
    /// result. The reduction then overwrites its input, so the result's cache lines are loaded already.
    #[inline]
    fn result_of_reduction(&self, id: StepId) -> Option<Place> {
        let (graph, step) = (self.graph, &self.graph[id]);
        if !matches!(step.kind, StepKind::Recv { .. }) || step.refs != 1 {
            return None;
        }
        let (consumer, index) = graph.consumers(id).next(graph)?;
        let reduce = &graph[consumer];
        let may_overwrite = matches!(reduce.kind, StepKind::Reduce { .. })
            && index + 1 == reduce.inputs.len()
            && [reduce.inputs[index].bytes, reduce.bytes] == [step.bytes; 2];
        let (place, store) = may_overwrite.then(|| self.first_store(consumer))??;
        let StepKind::Store { local, .. } = graph[store].kind else { return None };
        // In an in-place call that place still holds the rank's own input.
        (!self.operations.part(local, step.operation)?.in_place).then_some(place)
    }
}
