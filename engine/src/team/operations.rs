//! The life of an operation: posted by each rank, started, completed for each rank, retired.

use outboard_proto::{Collective, Extent, Fault, Misuse, Signature};

use super::{MILLISECOND, NEVER, Operation, Part, Standing, Team, Turn};
use crate::{Access, CHECKS_ENABLED, Effects, Nanos, Post, schedule};

/// How long a broadcast waits for its local ranks before it passes through without them. Ranks that are
/// only a little apart so keep the path that needs no staging.
const LATE_RANK_GRACE: Nanos = MILLISECOND;
/// The most broadcasts that pass a late rank. The pool stops others much sooner, but empty ones take no slot.
const MAX_PASSED: u64 = 1024;

/// A close is a barrier that matches only other closes.
pub(crate) fn closing_signature() -> Signature {
    Signature { shape: 1, ..Signature::new(Collective::Barrier, 0) }
}

fn validate(post: &Post, rank: u32, ranks: u32) -> Result<(), Misuse> {
    let signature = &post.signature;
    schedule::validate(signature, ranks)?;
    let [input, output, table] = post.buffers.map(|buffer| buffer.bytes);
    match signature.lengths(rank, ranks) {
        Some((needs, _)) if input != needs => Err(Misuse::InputLength { has: input, needs }),
        Some((_, needs)) if output != needs => Err(Misuse::OutputLength { has: output, needs }),
        Some(_) if *signature == closing_signature() => Err(Misuse::Malformed),
        Some(_) => Ok(()),
        None => {
            let needs = signature.table_entries(rank, ranks);
            let has = table / size_of::<Extent>() as u64;
            if has == needs { Ok(()) } else { Err(Misuse::TableLength { has, needs }) }
        }
    }
}

impl Team {
    fn known(&self) -> u64 {
        self.oldest + self.operations.len() as u64
    }
}

impl<E: Effects> Turn<'_, E> {
    #[inline]
    pub fn post(&mut self, local: u32, post: &Post) {
        let member = &self.team.members[local as usize];
        let verdict = match member.standing {
            Standing::Joined => validate(post, member.rank, self.team.layout.ranks()),
            _ => Err(Misuse::UnknownTeam),
        };
        // The rank counts this operation even so, and its later ones would pair up with the wrong ones.
        if let Err(misuse) = verdict {
            self.fail(Fault::Misuse { rank: member.rank, misuse });
        }
        self.enter(local, post);
    }

    pub fn close(&mut self, local: u32, request: u32, timeout_ms: u32) {
        self.withdraw_from_shrink(local);
        // No process stands for a rank that has not joined, so nothing else might ever end the close.
        let has_formed = self.team.members.iter().all(|member| member.standing != Standing::Absent);
        if !has_formed || self.team.pause.is_calling(local as usize) {
            self.abort(self.team.members[local as usize].rank);
        }
        self.team.pause.close(local as usize);
        let failed = self.team.fault.is_some();
        self.team.members[local as usize].standing = if failed { Standing::Left } else { Standing::Closing };
        let signature = closing_signature();
        self.enter(
            local,
            &Post { request, signature, timeout_ms, buffers: Default::default(), in_place: false },
        );
    }

    #[inline]
    fn enter(&mut self, local: u32, post: &Post) {
        if let Some(fault) = &self.team.fault {
            return self.effects.complete(post.request, Err(fault));
        }
        let member = &mut self.team.members[local as usize];
        let (rank, number) = (member.rank, member.posted());
        member.parts.push_back(Part {
            request: Some(post.request),
            buffers: post.buffers,
            in_place: post.in_place,
        });
        if number == self.team.known() {
            self.take_up(post.signature, rank);
            if self.team.fault.is_some() {
                return;
            }
        }
        let operation = self.team.operation_mut(number);
        if CHECKS_ENABLED && operation.signature != post.signature {
            let first = (operation.rank, operation.signature);
            return self.fail_on_difference(number, first, (rank, post.signature));
        }
        operation.missing -= 1;
        operation.last_post = (self.now, rank);
        operation.any_memory &= post.buffers.iter().all(|buffer| buffer.access != Access::Device);
        let deadline = self.now + Nanos::from(post.timeout_ms) * MILLISECOND;
        if CHECKS_ENABLED && post.timeout_ms != 0 && deadline < operation.deadline {
            (operation.deadline, operation.timeout_ms) = (deadline, post.timeout_ms);
            self.team.wake_at(deadline);
        }
        if number < self.team.writing || self.team.started.is_some() {
            self.unpark(local, number);
            if !self.team.held {
                self.settle(number);
            }
        }
    }

    /// Adds the next operation, which `rank` has posted here or elsewhere.
    #[inline]
    fn take_up(&mut self, signature: Signature, rank: u32) {
        let team = &mut *self.team;
        let wire = signature.to_wire();
        team.digest = if CHECKS_ENABLED { wire.chain(team.digest) } else { 0 };
        team.operations.push_back(Operation {
            signature,
            wire,
            digest: team.digest,
            rank,
            since: self.now,
            last_post: (self.now, rank),
            deadline: NEVER,
            timeout_ms: 0,
            missing: team.members.len() as u32,
            any_memory: team.fabric_takes_any_memory,
            written: false,
            open: 0,
            parked: 0,
        });
        if CHECKS_ENABLED {
            self.record_signature(wire, rank);
        }
    }

    /// Whether the operation that is next to be written may start now.
    #[inline]
    pub(super) fn may_start(&mut self) -> bool {
        let number = self.team.writing;
        if (CHECKS_ENABLED && !self.team.ledger.admits(number))
            || (number == self.team.known() && !self.take_up_foreseen_bcast())
        {
            return false;
        }
        let team = &mut *self.team;
        let &Operation { signature, missing, since, .. } = team.operation(number);
        if missing == 0 {
            // When a close has finished anywhere, everything before it has finished everywhere.
            return number == team.oldest || signature != closing_signature();
        }
        if number - team.oldest >= MAX_PASSED {
            return false;
        }
        let root_is_late =
            |team: &Team| team.members.iter().any(|m| m.rank == signature.root && m.posted() <= number);
        if signature.collective != Collective::Bcast || team.layout.vertices() == 1 || root_is_late(team) {
            return false;
        }
        let due = since + LATE_RANK_GRACE;
        if self.now < due {
            team.wake_at(due);
        }
        self.now >= due
    }

    fn take_up_foreseen_bcast(&mut self) -> bool {
        let ranks = self.team.layout.ranks();
        let foreseen = self.team.ledger.foreseen().and_then(|run| Some((run.signature.decode()?, run.rank)));
        let usable = |(s, _): &(Signature, u32)| {
            s.collective == Collective::Bcast && schedule::validate(s, ranks).is_ok()
        };
        let Some((signature, rank)) = foreseen.filter(usable) else { return false };
        self.take_up(signature, rank);
        true
    }

    /// Completes the posted parts of an operation that has nothing left to do for them.
    #[inline]
    pub(super) fn settle(&mut self, number: u64) {
        let team = &mut *self.team;
        let operation = team.operation(number);
        if !operation.written || operation.open != operation.parked {
            return;
        }
        let closed = operation.signature == closing_signature();
        for member in &mut team.members {
            let part = member.parts.get_mut((number - member.first) as usize);
            if let Some(request) = part.and_then(|part| part.request.take()) {
                self.effects.complete(request, Ok(()));
            }
            if closed {
                member.standing = Standing::Left;
            }
        }
        while team
            .operations
            .front()
            .is_some_and(|front| front.written && front.open == 0 && front.missing == 0)
        {
            team.record_oldest(self.recorder, self.now);
            team.operations.pop_front();
            team.oldest += 1;
            for member in &mut team.members {
                member.parts.pop_front();
                member.first += 1;
            }
        }
    }
}
