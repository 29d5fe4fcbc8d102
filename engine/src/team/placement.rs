//! Decides where the value of a step lives. A value in a rank's buffer needs no slot, and saves a copy.
//!
//! A value may live there only if the step that makes it, and every step that uses it, can reach that buffer. The
//! agent's cores reach a mapped buffer. A fabric that needs keys reaches a buffer only on the *direct path*, which
//! [`Effects::is_direct`] grants for one buffer and one peer.

use super::TeamIdentity;
use super::channel::is_small;
use crate::graph::{Graph, StepId, StepKind};
use crate::ids::Node;
use crate::operations::OperationQueue;
use crate::{Access, Effects, Place, Side};

/// Some bytes of a rank's buffer, and how the driver reaches them.
type Location = (Place, Access);

/// What the decision depends on.
pub(super) struct Placement<'a> {
    pub graph: &'a Graph,
    pub operations: &'a OperationQueue,
    pub identity: &'a TeamIdentity,
    /// The values of this round that the next round sends, each with its receiver.
    pub later_sends: &'a [(StepId, Node)],
}

impl Placement<'_> {
    /// A place in a rank's buffer where the value of step `id` can live, or `None` if the value needs a slot.
    #[inline]
    pub fn place_in_buffer(&self, id: StepId, effects: &mut impl Effects) -> Option<Place> {
        let operation = self.operations.get(self.graph[id].operation);
        // While a rank is late, the other ranks get their buffers back before the value has had its last use.
        if operation.missing_posts != 0 {
            return None;
        }
        let location = self.candidate(id)?;
        (operation.takes_any_memory || self.is_reached(id, location, effects)).then_some(location.0)
    }

    /// Where the value of `id` is already, or where it must go in the end.
    #[inline]
    fn candidate(&self, id: StepId) -> Option<Location> {
        let step = &self.graph[id];
        if let StepKind::Fetch { local, side, offset, snapshot } = step.kind {
            match self.operations.locate(step.operation, local, side, offset, step.bytes)?.ok()? {
                _ if snapshot => return None,
                source @ (_, Access::Mapped | Access::Device) => return Some(source),
                (_, Access::OnHost) => return None,
                (_, Access::Copied) => {}
            }
        }
        let mapped = self.first_store(id, Access::Mapped).map(|(place, _)| place);
        match mapped.or_else(|| self.result_of_reduction(id)) {
            Some(place) => Some((place, Access::Mapped)),
            None if matches!(step.kind, StepKind::Recv { .. }) && !is_small(step.bytes) => {
                self.first_store(id, Access::Device).map(|(place, _)| (place, Access::Device))
            }
            None => None,
        }
    }

    /// Whether all the steps that touch the value of `id` can do so at `location`.
    fn is_reached(&self, id: StepId, location: Location, effects: &mut impl Effects) -> bool {
        if !self.visit_direct_uses(id, location, |_, _| {}) {
            return false;
        }
        // A refusal does not end the questions, so that the driver prepares all the paths at once.
        let mut is_direct = true;
        self.visit_direct_uses(id, location, |node, place| {
            is_direct &= effects.is_direct(self.identity.peer(node), place);
        });
        is_direct
    }

    /// Visits each node and place that need the direct path if the value of `id` lives at `place`. Returns false if some
    /// step cannot reach the value there even so.
    fn visit_direct_uses(
        &self,
        id: StepId,
        (place, access): Location,
        mut visit: impl FnMut(Node, Place),
    ) -> bool {
        let (value, is_mapped) = (&self.graph[id], access == Access::Mapped);
        let mut transfer = |node: Node, bytes: u32| {
            let needs_key = !is_small(bytes) && !self.identity.fabric_takes_any_memory;
            if needs_key {
                visit(node, place);
            }
            needs_key || is_mapped
        };
        let later_sends = self.later_sends.iter().filter(|(kept, _)| *kept == id).map(|&(_, node)| node);
        let mut nodes = value.kind.transfer().map(|from| from.peer).into_iter().chain(later_sends);
        if !nodes.all(|node| transfer(node, value.bytes)) {
            return false;
        }
        let (mut consumers, mut loopback_target) = (self.graph.consumers(id), None);
        while let Some((consumer, _)) = consumers.next(self.graph) {
            let step = &self.graph[consumer];
            let can_reach = match step.kind {
                StepKind::Send { to } => transfer(to.peer, step.bytes),
                StepKind::Store { local, offset } => {
                    match self.operations.locate(step.operation, local, Side::Output, offset, step.bytes) {
                        Some(Ok((_, Access::OnHost))) => true,
                        Some(Ok((target, Access::Device))) if !is_mapped && step.inputs.len() == 1 => {
                            // A copy from one host buffer to another crosses the host link twice. That equals a fetch
                            // and one store, and is more than further stores from a slot would take.
                            let may_copy = matches!(value.kind, StepKind::Fetch { .. })
                                && !is_small(step.bytes)
                                && !self.identity.fabric_takes_any_memory;
                            target == place || (may_copy && loopback_target.replace(target).is_none())
                        }
                        Some(Ok((_, Access::Device))) => false,
                        _ => is_mapped,
                    }
                }
                _ => is_mapped,
            };
            if !can_reach {
                return false;
            }
        }
        loopback_target
            .into_iter()
            .flat_map(|target| [place, target])
            .for_each(|end| visit(self.identity.node, end));
        true
    }

    /// The destination of `consumer`, if that step stores the whole value of `id` to memory with this `access` and
    /// waits for nothing else.
    #[inline]
    pub fn store_destination(&self, id: StepId, consumer: StepId, access: Access) -> Option<Place> {
        let store = &self.graph[consumer];
        match store.kind {
            StepKind::Store { local, offset }
                if store.inputs.len() == 1 && store.bytes == self.graph[id].bytes =>
            {
                match self.operations.locate(store.operation, local, Side::Output, offset, store.bytes)? {
                    Ok((place, found)) if found == access => Some(place),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// The first place with this `access` that the whole value of `id` is stored to, and the step that stores it.
    #[inline]
    fn first_store(&self, id: StepId, access: Access) -> Option<(Place, StepId)> {
        let mut consumers = self.graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(self.graph) {
            if let Some(place) = self.store_destination(id, consumer, access) {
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
        let (place, store) = may_overwrite.then(|| self.first_store(consumer, Access::Mapped))??;
        let StepKind::Store { local, .. } = graph[store].kind else { return None };
        // In an in-place call that place still holds the rank's own input.
        (!self.operations.part(local, step.operation)?.in_place).then_some(place)
    }
}
