//! The collectives that a node's ranks have posted to one team and that have not finished.
//!
//! A team numbers its operations from 0, and the n-th post of every rank belongs to operation n. An operation
//! is *opened* by its first post on this node, and *retired* when every local rank has posted it and all its
//! steps are done. Operations retire in order. A rank's request may complete sooner, once no step is left
//! that concerns that rank.

use std::collections::VecDeque;

use outboard_proto::{Collective, Fault, Misuse, Ranks, Signature, WireSignature};

use crate::close::closing_signature;
use crate::control::quiesce::OperationCounts;
use crate::ids::{LocalRank, Rank, RequestId};
use crate::recorder::RankState;
use crate::time::{NEVER, Nanos, after_ms};
use crate::{Access, Buffer, CHECKS_ENABLED, Place, Post, Side, Space};

/// One rank's part of one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    /// `None` once the request has completed. Its buffers must not be touched from then on.
    pub request: Option<RequestId>,
    pub buffers: [Buffer; 3],
    pub in_place: bool,
}

/// A local rank.
pub(crate) struct Member {
    rank: Rank,
    state: RankState,
    /// Whether its process has exited while its close was open.
    has_exited: bool,
    /// Its parts of the open operations, from the oldest on. It has not posted the operations beyond these.
    parts: VecDeque<Part>,
}

impl Member {
    pub fn rank(&self) -> Rank {
        self.rank
    }

    #[inline]
    pub fn state(&self) -> RankState {
        self.state
    }

    pub fn has_exited(&self) -> bool {
        self.has_exited
    }

    pub fn open_requests(&self) -> usize {
        self.parts.iter().filter(|part| part.request.is_some()).count()
    }
}

/// An operation that has not retired. Other modules read it, and only [`OperationQueue`] changes it.
pub(crate) struct OpenOperation {
    pub signature: Signature,
    pub wire_signature: WireSignature,
    /// A hash of this signature and of all the team's earlier ones.
    pub digest: u64,
    /// A rank that has posted this signature. It is on another node if a broadcast was opened for a late
    /// rank.
    pub first_rank: Rank,
    pub opened_at: Nanos,
    /// When a local rank last posted it, and which rank that was.
    pub last_post: (Nanos, Rank),
    /// The earliest deadline of its parts, and the timeout that set that deadline.
    deadline: Nanos,
    timeout_ms: u32,
    /// How many local ranks have not posted it.
    pub missing_posts: u32,
    /// The length of the longest input or output that has been posted.
    pub longest_buffer_bytes: u64,
    /// Whether the fabric and every posted buffer can work with any local memory, and not only with the pool.
    pub takes_any_memory: bool,
    /// Whether the local ranks do their part in the node stage. It is known once one of them has posted.
    pub has_node_stage: Option<bool>,
    /// In a reduction with a node stage, the local rank whose input holds the partial results of all.
    pub carrier: Option<LocalRank>,
    /// Whether no request completes until all local ranks have posted, because the last of them receives for all.
    awaits_all_posts: bool,
    /// Whether its schedule has produced its last round.
    is_scheduled: bool,
    /// How many of its steps are not done, and how many of those only wait for a late rank's post.
    open_steps: u32,
    parked_steps: u32,
}

/// The open operations of a team, and the local ranks that post them.
pub(crate) struct OperationQueue {
    /// By local rank. No member has more parts than there are open operations.
    members: Vec<Member>,
    /// The number of the first of `open`, which is also how many operations have retired.
    oldest: u64,
    open: VecDeque<OpenOperation>,
    /// The digest of the newest operation.
    digest: u64,
}

/// The local ranks.
impl OperationQueue {
    pub fn new(ranks: &[Rank], team_id: u64) -> Self {
        let member = |&rank: &Rank| Member {
            rank,
            state: RankState::Absent,
            has_exited: false,
            parts: VecDeque::new(),
        };
        Self {
            members: ranks.iter().map(member).collect(),
            oldest: 0,
            open: VecDeque::new(),
            digest: team_id,
        }
    }

    #[inline]
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    #[inline]
    pub fn member(&self, local: LocalRank) -> &Member {
        &self.members[local.index()]
    }

    /// Lets `rank` join, unless it belongs to another node or has joined before.
    pub fn join(&mut self, rank: Rank) -> Option<LocalRank> {
        let is_awaited = |member: &Member| member.rank == rank && member.state == RankState::Absent;
        let (local, member) =
            LocalRank::counting().zip(&mut self.members).find(|(_, member)| is_awaited(member))?;
        member.state = RankState::Joined;
        Some(local)
    }

    /// Notes that a rank which had joined is closing the team, has left it, or has died.
    pub fn set_state(&mut self, local: LocalRank, state: RankState) {
        let member = &mut self.members[local.index()];
        assert!(!matches!(state, RankState::Absent | RankState::Joined), "a rank does not come back");
        assert_ne!(member.state, RankState::Absent, "only a rank that has joined can leave");
        member.state = state;
    }

    pub fn set_exited(&mut self, local: LocalRank) {
        self.members[local.index()].has_exited = true;
    }

    /// How many operations a rank has posted.
    #[inline]
    pub fn posted_by(&self, local: LocalRank) -> u64 {
        self.oldest + self.member(local).parts.len() as u64
    }

    /// The local ranks that `is_late` picks, in the form that a fault has.
    pub fn late_ranks(&self, is_late: impl Fn(LocalRank) -> bool) -> Ranks {
        let members = LocalRank::counting().zip(&self.members);
        members.filter(|&(local, _)| is_late(local)).map(|(_, member)| member.rank.0).collect()
    }

    /// A rank's part of an open operation, if the rank has posted it.
    #[inline]
    pub fn part(&self, local: LocalRank, number: u64) -> Option<&Part> {
        self.member(local).parts.get((number - self.oldest) as usize)
    }

    /// The `bytes` at `offset` of a rank's buffer and how they are reached, or `None` before the rank has
    /// posted.
    #[inline]
    pub fn locate(
        &self,
        number: u64,
        local: LocalRank,
        side: Side,
        offset: u64,
        bytes: u32,
    ) -> Option<Result<(Place, Access), Fault>> {
        let part = self.part(local, number)?;
        let (buffer, end) = (part.buffers[side as usize], offset.saturating_add(bytes.into()));
        Some(match part.request {
            _ if bytes == 0 => Ok((Place::pool(0), Access::Mapped)),
            _ if buffer.access == Access::OnHost => match side {
                Side::Output => Ok((Place::pool(0), Access::OnHost)),
                _ => Err(Fault::Misuse { rank: self.member(local).rank.0, misuse: Misuse::Malformed }),
            },
            Some(request) if end <= buffer.bytes => {
                Ok((Place { space: Space::Host(request, side), offset }, buffer.access))
            }
            _ => {
                let misuse = Misuse::Block { end, has: buffer.bytes };
                Err(Fault::Misuse { rank: self.member(local).rank.0, misuse })
            }
        })
    }

    /// What the local ranks have posted and completed, for a quiesce.
    pub fn counts(&self) -> OperationCounts {
        let of_member = |member: &Member| {
            let last_completed = member.parts.iter().rposition(|part| part.request.is_none());
            let most_completed = self.oldest + last_completed.map_or(0, |index| index as u64 + 1);
            let posted = self.oldest + member.parts.len() as u64;
            OperationCounts { least_posted: posted, most_posted: posted, most_completed }
        };
        self.members.iter().map(of_member).reduce(OperationCounts::combined).expect("a node has a rank")
    }
}

/// The life of an operation.
impl OperationQueue {
    /// The number of the oldest open operation.
    #[inline]
    pub fn oldest(&self) -> u64 {
        self.oldest
    }

    /// The number that the next operation to be opened will have.
    #[inline]
    pub fn end(&self) -> u64 {
        self.oldest + self.open.len() as u64
    }

    #[inline]
    pub fn front(&self) -> Option<&OpenOperation> {
        self.open.front()
    }

    #[inline]
    pub fn get(&self, number: u64) -> &OpenOperation {
        &self.open[(number - self.oldest) as usize]
    }

    #[inline]
    fn get_mut(&mut self, number: u64) -> &mut OpenOperation {
        &mut self.open[(number - self.oldest) as usize]
    }

    /// Opens the next operation, which `rank` has posted here or on another node. Returns its signature's
    /// wire form.
    #[inline]
    pub fn open(
        &mut self,
        signature: Signature,
        rank: Rank,
        takes_any_memory: bool,
        now: Nanos,
    ) -> WireSignature {
        let wire_signature = signature.to_wire();
        self.digest = if CHECKS_ENABLED { wire_signature.chain(self.digest) } else { 0 };
        self.open.push_back(OpenOperation {
            signature,
            wire_signature,
            digest: self.digest,
            first_rank: rank,
            opened_at: now,
            last_post: (now, rank),
            deadline: NEVER,
            timeout_ms: 0,
            missing_posts: self.members.len() as u32,
            longest_buffer_bytes: 0,
            takes_any_memory,
            has_node_stage: None,
            carrier: None,
            awaits_all_posts: false,
            is_scheduled: false,
            open_steps: 0,
            parked_steps: 0,
        });
        wire_signature
    }

    /// Makes `first` the number of the next operation of a queue that has had none.
    pub fn skip_to(&mut self, first: u64) {
        assert_eq!(self.end(), 0, "the team is new");
        self.oldest = first;
    }

    /// Chains the digests of the open operations as if the oldest were the team's first. None may have started.
    pub fn restart_digests(&mut self, team_id: u64) {
        self.digest = team_id;
        for operation in self.open.iter_mut().filter(|_| CHECKS_ENABLED) {
            self.digest = operation.wire_signature.chain(self.digest);
            operation.digest = self.digest;
        }
    }

    /// Keeps a rank's next post. From now on its request completes through this queue, also if the post is
    /// refused.
    #[inline]
    pub fn add_part(&mut self, local: LocalRank, post: &Post) {
        let part = Part { request: Some(post.request), buffers: post.buffers, in_place: post.in_place };
        self.members[local.index()].parts.push_back(part);
    }

    /// Counts a post whose signature matches operation `number`. Returns the deadline if the post has made it
    /// earlier.
    #[inline]
    pub fn accept_post(&mut self, number: u64, rank: Rank, post: &Post, now: Nanos) -> Option<Nanos> {
        let operation = self.get_mut(number);
        operation.missing_posts -= 1;
        operation.last_post = (now, rank);
        operation.longest_buffer_bytes = operation.longest_buffer_bytes.max(post.longest_buffer_bytes());
        operation.has_node_stage = Some(post.has_node_stage);
        operation.takes_any_memory &= post.buffers.iter().all(|buffer| buffer.access != Access::Device);
        let deadline = after_ms(now, post.timeout_ms);
        (CHECKS_ENABLED && post.timeout_ms != 0 && deadline < operation.deadline).then(|| {
            (operation.deadline, operation.timeout_ms) = (deadline, post.timeout_ms);
            deadline
        })
    }

    /// Notes what a post with a node stage leaves to the agent. `is_root_here` says whether the root is a local rank.
    pub fn accept_node_stage(&mut self, number: u64, local: LocalRank, post: &Post, is_root_here: bool) {
        let operation = self.get_mut(number);
        let collective = operation.signature.collective;
        if collective.reduces() && post.buffers[Side::Input as usize].access != Access::OnHost {
            operation.carrier = Some(local);
        }
        operation.awaits_all_posts = collective == Collective::Bcast && !is_root_here;
    }

    /// Takes the request of a rank for which the agent has nothing to do, so that it can complete at once.
    pub fn take_request(&mut self, number: u64, local: LocalRank) -> Option<RequestId> {
        self.members[local.index()].parts[(number - self.oldest) as usize].request.take()
    }

    /// Counts the `steps` of a new round.
    #[inline]
    pub fn add_round(&mut self, number: u64, steps: u32, is_last: bool) {
        let operation = self.get_mut(number);
        debug_assert!(!operation.is_scheduled, "no round follows the last");
        operation.open_steps += steps;
        operation.is_scheduled = is_last;
    }

    /// Counts a step that is done. Returns whether the operation has all its rounds, and so might now
    /// complete.
    #[inline]
    pub fn step_done(&mut self, number: u64) -> bool {
        let operation = self.get_mut(number);
        operation.open_steps -= 1;
        operation.is_scheduled
    }

    pub fn step_parked(&mut self, number: u64) {
        let operation = self.get_mut(number);
        operation.parked_steps += 1;
        assert!(operation.parked_steps <= operation.open_steps, "only an open step can be parked");
    }

    #[inline]
    pub fn steps_unparked(&mut self, number: u64, steps: u32) {
        self.get_mut(number).parked_steps -= steps;
    }

    /// If the only steps left of an operation are those of late ranks, passes the other ranks' requests to
    /// `complete`. Then retires the finished operations at the front, and shows each to `on_retire` with its
    /// number.
    #[inline]
    pub fn complete_if_done(
        &mut self,
        number: u64,
        mut complete: impl FnMut(RequestId),
        mut on_retire: impl FnMut(u64, &OpenOperation),
    ) {
        let operation = self.get(number);
        if !operation.is_scheduled
            || operation.open_steps != operation.parked_steps
            || (operation.awaits_all_posts && operation.missing_posts != 0)
        {
            return;
        }
        let is_close = operation.signature == closing_signature();
        for member in &mut self.members {
            let part = member.parts.get_mut((number - self.oldest) as usize);
            if let Some(request) = part.and_then(|part| part.request.take()) {
                complete(request);
            }
            if is_close {
                member.state = RankState::Left;
            }
        }
        while let Some(front) = self.open.front()
            && front.is_scheduled
            && front.open_steps == 0
            && front.missing_posts == 0
        {
            on_retire(self.oldest, front);
            self.open.pop_front();
            self.oldest += 1;
            for member in &mut self.members {
                // A request is still open here if its rank posted it late, while a quiesce held the team.
                if let Some(Part { request: Some(request), .. }) = member.parts.pop_front() {
                    complete(request);
                }
            }
        }
    }

    /// Passes every open request to `fail`, for a team that has failed. That also ends the ranks' closes.
    pub fn fail_requests(&mut self, mut fail: impl FnMut(RequestId)) {
        for member in &mut self.members {
            member.parts.iter_mut().filter_map(|part| part.request.take()).for_each(&mut fail);
            if member.state == RankState::Closing {
                member.state = RankState::Left;
            }
        }
    }
}

/// Deadlines.
impl OperationQueue {
    /// Returns the oldest operation that is overdue, with its timeout. `wake_at` gets the deadlines of the
    /// older ones.
    pub fn find_overdue(&mut self, now: Nanos, mut wake_at: impl FnMut(Nanos)) -> Option<(u64, u32)> {
        for (index, operation) in self.open.iter_mut().enumerate() {
            let is_waiting =
                |member: &Member| member.parts.get(index).is_some_and(|part| part.request.is_some());
            if !self.members.iter().any(is_waiting) {
                // The requests that set the deadline have completed.
                operation.deadline = NEVER;
            } else if operation.deadline <= now {
                return Some((self.oldest + index as u64, operation.timeout_ms));
            } else {
                wake_at(operation.deadline);
            }
        }
        None
    }

    /// Moves each deadline on by the time for which a quiesce or a handover has held its operation.
    pub fn extend_deadlines(&mut self, held_at: Nanos, now: Nanos) {
        for operation in &mut self.open {
            operation.deadline = operation.deadline.saturating_add(now - held_at.max(operation.opened_at));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two empty broadcasts are forwarded without the rank, which posts both while a quiesce holds the team.
    #[test]
    fn an_operation_does_not_retire_without_completing_its_requests() {
        let (mut queue, signature) =
            (OperationQueue::new(&[Rank(1)], 0), Signature::new(Collective::Bcast, 0));
        for number in 0..2 {
            queue.open(signature, Rank(0), true, 0);
            queue.add_round(number, 0, true);
        }
        for request in 0..2 {
            let post = Post {
                request: RequestId(request),
                signature,
                timeout_ms: 0,
                buffers: Default::default(),
                in_place: false,
                has_node_stage: false,
            };
            queue.add_part(LocalRank::FIRST, &post);
            queue.accept_post(request.into(), Rank(1), &post, 0);
        }
        let (mut completed, mut retired) = (Vec::new(), Vec::new());
        queue.complete_if_done(0, |request| completed.push(request), |number, _| retired.push(number));
        assert_eq!((completed, retired), ([0, 1].map(RequestId).to_vec(), vec![0, 1]));
    }
}
