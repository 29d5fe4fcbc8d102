//! The interface from the engine to its driver: the [`Effects`] trait, and the types in its methods.

use std::sync::Arc;

use outboard_kernels::Reduction;
use outboard_proto::{
    Access, Fault, Header, QuiesceReport, RemoteDescriptor, Signature, TeamId, TeamSpec, WorkRequestId,
};

use crate::{Layout, LocalRank, Node, Rank, RequestId};

/// The engine's small number for a team. It is reused after [`Effects::removed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TeamKey(pub u32);

/// Another node of a team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    /// The team.
    pub team: TeamKey,
    /// The node's index in the team.
    pub node: Node,
}

/// One of a request's three buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What the rank supplies.
    Input,
    /// What the rank receives.
    Output,
    /// The block lengths of a `v` collective.
    Table,
}

/// A piece of memory that the engine can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The driver's pool.
    Pool,
    /// A buffer of the request with this number.
    Host(RequestId, Side),
}

/// An address, in the engine's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The memory.
    pub space: Space,
    /// Bytes from its start.
    pub offset: u64,
}

impl Place {
    #[inline]
    pub(crate) fn pool(offset: u64) -> Self {
        Self { space: Space::Pool, offset }
    }

    /// The place `bytes` further on.
    #[inline]
    pub fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// One buffer of a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    /// Its length. The engine never names a byte beyond it.
    pub bytes: u64,
    /// How it is reached.
    pub access: Access,
}

/// One rank's part of a collective.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    /// The driver's number for the request, used in [`Space::Host`] and [`Effects::complete`].
    pub request: RequestId,
    /// What to run.
    pub signature: Signature,
    /// How long it may take, or 0 for ever.
    pub timeout_ms: u32,
    /// By [`Side`].
    pub buffers: [Buffer; 3],
    /// Whether the input and the output share memory.
    pub in_place: bool,
    /// Whether the node's ranks do their part in the [node stage](crate::node_stage). All of them must say the same.
    pub has_node_stage: bool,
}

impl Post {
    #[inline]
    pub(crate) fn longest_buffer_bytes(&self) -> u64 {
        self.buffers[Side::Input as usize].bytes.max(self.buffers[Side::Output as usize].bytes)
    }
}

/// The state of a copy or a reduction when the call that starts it returns, or when it ends later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is finished.
    Done,
    /// It will be reported through `Engine::finished`.
    Pending,
    /// The host's memory could not be reached.
    Failed,
    /// The process that owned the memory is gone.
    Died,
}

/// The result of a quiesce or a shrink that has succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum CallResult {
    Quiesced(QuiesceReport),
    /// The rank has joined the shrunk team.
    Shrunk {
        team: TeamKey,
        rank: Rank,
        local: LocalRank,
    },
}

/// Everything that the engine wants done. No method may block or call back into the engine.
///
/// # Order of delivery
///
/// The engine relies on these rules for what it sends to one peer, and on no others:
///
/// 1. Messages arrive in the order in which they were sent.
/// 2. A put arrives before anything that is sent after `Engine::finished` has reported that put. Until then,
///    later messages and puts may pass it, as they pass a zero-copy send on TCP.
/// 3. On a fabric that needs keys, no message passes a put from a slot to a slot. Such a fabric writes memory
///    without asking the receiver, who frees its slots when a message says that the sender has failed.
///
/// A put on the direct path may pass earlier messages, and be passed by later ones. That is why a failed team frees
/// nothing until it has been [fenced](Self::fence).
pub trait Effects {
    /// Copies between two places, of which at least one is local, or which are both [direct](Self::is_direct) for the
    /// team's own node. They may be the same memory.
    fn copy(&mut self, work_id: WorkRequestId, from: Place, to: Place, bytes: u32) -> Outcome;

    /// Copies between two local places before it returns. They may be the same memory.
    fn copy_now(&mut self, from: Place, to: Place, bytes: u32);

    /// Runs a kernel over local places.
    fn reduce(
        &mut self,
        work_id: WorkRequestId,
        how: &Reduction,
        inputs: &[Place],
        outputs: &[Place],
        elements: u32,
    ) -> Outcome;

    /// Reads a local place.
    fn read(&mut self, from: Place, into: &mut [u8]);

    /// Writes a local place.
    fn write(&mut self, to: Place, bytes: &[u8]);

    /// Sends a message.
    fn send(&mut self, to: Peer, header: &Header, payload: &[u8]);

    /// Sends a message without making the team depend on the connection. The message is lost if the connection is.
    fn send_unmonitored(&mut self, to: Peer, header: &Header, payload: &[u8]);

    /// Ends a team's dependence on all its connections, until it uses them again. It has no open transfer.
    fn forget_connections(&mut self, team: TeamKey);

    /// Sends a message whose payload is copied from a local place before the call returns.
    fn send_from(&mut self, to: Peer, header: &Header, from: Place);

    /// Whether a fabric that needs keys can put from and to the rank's buffer in which `place` lies, with `peer` at the
    /// other end. If it cannot yet, the driver may start to prepare that path. The engine stages a value unless the
    /// answer is yes. It names its own node to ask whether the fabric can copy between two such buffers.
    fn is_direct(&mut self, _peer: Peer, _place: Place) -> bool {
        false
    }

    /// Closes the direct path of a team that has failed, for good. Returns true if no adapter can touch the team's
    /// memory through that path any more. Otherwise the driver calls `Engine::fenced` once that is so, without waiting
    /// for any peer. It reports the path's open copies first.
    fn fence(&mut self, _team: TeamKey) -> bool {
        true
    }

    /// Posts a receive for one put from a peer, and returns the remote descriptor that the peer needs for it.
    /// The driver reports the put's arrival through `Engine::on_put_received`.
    fn post_receive(
        &mut self,
        from: Peer,
        work_id: WorkRequestId,
        into: Place,
        bytes: u32,
    ) -> RemoteDescriptor;

    /// Starts a put: a write of `header.bytes` to the remote descriptor in `header.remote`. The driver calls
    /// `Engine::finished` when it no longer needs the source.
    fn put(&mut self, to: Peer, work_id: WorkRequestId, header: &Header, from: Place);

    /// Tries to cancel a `post_receive` or a `put`, and returns whether the fabric has let go of its memory. It
    /// must succeed on a fabric that takes any memory, and for a `post_receive` when `peer_is_done`, which says
    /// that the peer has promised to put nothing more. It must also succeed on the direct path, where the memory is free
    /// only when the fence is done.
    fn cancel(&mut self, peer: Peer, work_id: WorkRequestId, peer_is_done: bool) -> bool;

    /// Ends a request. The engine will not name its buffers again.
    fn complete(&mut self, request: RequestId, result: Result<(), &Fault>);

    /// Ends a quiesce or a shrink that has succeeded.
    fn complete_call(&mut self, request: RequestId, answer: CallResult);

    /// Makes the layout of the shrunk team with this id. A process with many engines can let them share one.
    fn layout(&mut self, _id: TeamId, describe: impl FnOnce() -> TeamSpec) -> Arc<Layout> {
        Arc::new(Layout::new(describe()))
    }

    /// Says that the engine has added the shrunk team of `old`, on the same fabric.
    fn shrunk(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, node: Node);

    /// Says that a team is gone and holds nothing.
    fn removed(&mut self, team: TeamKey);
}
