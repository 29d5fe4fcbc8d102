//! Validates a client's descriptor, and passes it to the engine. Nothing in a descriptor is trusted.

use outboard_engine::{Access, Buffer, Effects, Post, RequestId, Side};
use outboard_kernels::NON_TEMPORAL_BYTES;
use outboard_proto::{
    BufferRef, Collective, Descriptor, Fault, INLINE_BYTES, MemoryKind, Misuse, Opcode, REQUEST_SLOTS,
};
use outboard_proto::{Completion, CompletionStatus, DETACHED_CLOSE};
use outboard_transport::link::LinkError;
use zerocopy::{FromBytes, IntoBytes};

use crate::Driver;
use crate::buffers::resolve_buffer;
use crate::clients::NO_SLOT;
use crate::stats::Stats;
use crate::team_handles::TeamHandle;
use crate::teams::Membership;

impl Driver {
    /// Acts on `self.descriptor`, which is the driver's own copy of what the client `key` has posted.
    #[inline]
    pub(crate) fn on_descriptor(&mut self, key: usize) -> Result<(), LinkError> {
        let head = self.descriptor.head;
        let client = &mut self.io.clients[key];
        if usize::from(head.slot) >= REQUEST_SLOTS || client.open_requests as usize >= REQUEST_SLOTS {
            return Err(LinkError::Broken("it posted into a request slot that is not free".into()));
        }
        let is_join = head.opcode == Opcode::Join as u8 || head.opcode == Opcode::JoinPart as u8;
        if is_join && client.follows_handovers && self.handover.is_leaving() {
            // The client will post it again, to the successor.
            return Ok(());
        }
        client.open_requests += 1;
        self.io.stats.requests_posted += Stats::weight(&head);
        let (request_id, request) = self.io.memory.open();
        (request.client, request.head) = (key, head);
        if is_join {
            self.on_join(key, request_id, head.opcode == Opcode::Join as u8);
            return Ok(());
        }
        let Some(&TeamHandle::Open(member)) = client.teams.get(head.team) else {
            self.refuse_without_team(key, request_id);
            return Ok(());
        };
        let Membership { team, rank, local, uses_fabric, .. } = member;
        request.uses_fabric = uses_fabric;
        self.ranks_have_the_work =
            head.opcode == Opcode::NodeStage as u8 && !uses_fabric && client.pid.is_some();
        self.io.requests_on_fabric += usize::from(uses_fabric);
        let post = match Opcode::from_repr(head.opcode) {
            Some(Opcode::Close) => {
                if self.descriptor.body() == DETACHED_CLOSE {
                    let (slot, generation, status) = (head.slot, head.generation, CompletionStatus::Done);
                    client.complete(&Completion { slot, generation, status, body: &[] });
                    client.detached_closes += 1;
                    request.head.slot = NO_SLOT;
                }
                client.teams.start_close(head.team, member, request_id);
                self.engine.close(team, local, request_id, head.timeout_ms, &mut self.io);
                return Ok(());
            }
            Some(Opcode::Abort) => {
                match Fault::decode(self.descriptor.body()) {
                    Some(
                        fault @ (Fault::Mismatch { .. } | Fault::Memory { .. } | Fault::RankDied { .. }),
                    ) => self.engine.fail(team, fault, &mut self.io),
                    _ => {
                        if let reason @ [_, ..] = self.descriptor.body() {
                            self.engine.set_abort_reason(team, String::from_utf8_lossy(reason).into());
                        }
                        self.engine.abort(team, rank, &mut self.io);
                    }
                }
                self.io.complete(request_id, Ok(()));
                return Ok(());
            }
            _ if client.open_requests > self.quota.requests => {
                Err(Misuse::RequestQuota { limit: self.quota.requests })
            }
            Some(opcode @ (Opcode::Quiesce | Opcode::Resume)) => {
                let resumes = opcode == Opcode::Resume;
                self.engine.quiesce(team, local, resumes, request_id, head.timeout_ms, &mut self.io);
                return Ok(());
            }
            // A client may exceed its quota by one shrunk team, since it can close the old team only afterwards.
            Some(Opcode::Shrink) if client.teams.open_count() > self.quota.teams as usize => {
                Err(Misuse::TeamQuota { limit: self.quota.teams })
            }
            Some(Opcode::Shrink) => {
                self.engine.shrink(team, local, request_id, head.timeout_ms, &mut self.io);
                return Ok(());
            }
            Some(Opcode::Probe) => {
                self.on_probe(team, request_id);
                return Ok(());
            }
            Some(Opcode::PayloadCounts) => {
                self.io.reply(request_id, self.engine.payload(Some(team)).as_bytes());
                return Ok(());
            }
            Some(Opcode::Survivors) => {
                let first = u32::read_from_bytes(self.descriptor.body()).unwrap_or(0) as usize;
                let rest = self.engine.survivors(team).get(first..).unwrap_or_default();
                self.io.reply(request_id, &rest[..rest.len().min(INLINE_BYTES)]);
                return Ok(());
            }
            Some(opcode @ (Opcode::Collective | Opcode::Inline | Opcode::NodeStage)) => {
                self.validate_collective(request_id, member, opcode)
            }
            _ => Err(Misuse::Malformed),
        };
        match post {
            Ok(post) => self.engine.post(team, local, &post, &mut self.io),
            Err(misuse) => {
                let fault = Fault::Misuse { rank: rank.0, misuse };
                self.io.complete(request_id, Err(&fault));
                self.engine.fail(team, fault, &mut self.io);
            }
        }
        Ok(())
    }

    /// Fails the request of `self.descriptor`, which names no open team.
    #[cold]
    fn refuse_without_team(&mut self, key: usize, request_id: RequestId) {
        let (head, teams) = (self.descriptor.head, &mut self.io.clients[key].teams);
        let fault = match teams.get(head.team).cloned() {
            Some(TeamHandle::Ended(fault)) => {
                if head.opcode == Opcode::Close as u8 {
                    teams.remove(head.team);
                }
                if head.opcode == Opcode::Shrink as u8 { Fault::Excluded } else { *fault }
            }
            _ => Fault::Misuse { rank: 0, misuse: Misuse::UnknownTeam },
        };
        self.io.complete(request_id, Err(&fault));
    }

    /// Validates the descriptor of a collective, and attaches its buffers to the request. The engine then checks the
    /// buffers' lengths against the signature.
    #[inline]
    fn validate_collective(
        &mut self,
        request_id: RequestId,
        member: Membership,
        opcode: Opcode,
    ) -> Result<Post, Misuse> {
        let descriptor: &Descriptor = &self.descriptor;
        let signature = descriptor.head.signature.decode().ok_or(Misuse::Malformed)?;
        let request = self.io.memory.request(request_id);
        let mut post = Post {
            request: request_id,
            signature,
            timeout_ms: descriptor.head.timeout_ms,
            buffers: Default::default(),
            in_place: false,
            has_node_stage: opcode == Opcode::NodeStage,
        };
        if opcode == Opcode::Inline {
            signature.validate(member.ranks)?;
            let fits = |&(_, output): &(u64, u64)| output <= INLINE_BYTES as u64;
            let (_, output) =
                signature.lengths(member.rank.0, member.ranks).filter(fits).ok_or(Misuse::Malformed)?;
            *request.inline_mut(Side::Input) = descriptor.body;
            request.inline_output_bytes = Some(output as usize);
            post.buffers[Side::Input as usize].bytes = descriptor.body().len() as u64;
            post.buffers[Side::Output as usize].bytes = output;
            return Ok(post);
        }
        request.team = Some(member.team);
        let mut buffers =
            <[BufferRef; 3]>::read_from_bytes(descriptor.body()).map_err(|_| Misuse::Malformed)?;
        for (buffer, named) in post.buffers.iter_mut().zip(&mut buffers) {
            if post.has_node_stage && named.kind == MemoryKind::None as u32 {
                *buffer = Buffer { bytes: std::mem::take(named).bytes, access: Access::OnHost };
            }
        }
        for (side, buffer) in buffers.into_iter().enumerate().filter(|(_, buffer)| buffer.bytes != 0) {
            buffer.address.checked_add(buffer.bytes).ok_or(Misuse::ForeignBuffer)?;
            let handle = resolve_buffer(&mut self.io.clients, request.client, &buffer, &self.quota)?;
            post.buffers[side] = Buffer { bytes: buffer.bytes, access: handle.access() };
            request.buffers[side] = Some(handle);
        }
        let [input, output, _] = buffers;
        post.in_place = overlap(input, output);
        if post.in_place && !is_in_place_form(signature.collective, member.rank.0, input, output) {
            return Err(Misuse::Overlap);
        }
        // An output is better left in the cache if it is read again at once, to be sent on or reduced further. In place
        // it is in the cache already, since it has just been read.
        let is_reread =
            member.uses_fabric || matches!(signature.collective, Collective::Scan | Collective::Exscan);
        request.is_non_temporal = output.bytes >= NON_TEMPORAL_BYTES && !post.in_place && !is_reread;
        Ok(post)
    }
}

/// Whether two buffers share a byte. Neither may reach past the end of the address space, unless it is empty.
#[inline]
fn overlap(a: BufferRef, b: BufferRef) -> bool {
    (a.kind, a.key) == (b.kind, b.key)
        && a.address.max(b.address) < (a.address + a.bytes).min(b.address + b.bytes)
}

/// Whether an input and an output that overlap do so in the way that the collective allows.
#[inline]
fn is_in_place_form(collective: Collective, rank: u32, input: BufferRef, output: BufferRef) -> bool {
    let (short, long) = if input.bytes <= output.bytes { (input, output) } else { (output, input) };
    let offset = short.address.checked_sub(long.address).filter(|&offset| offset <= long.bytes - short.bytes);
    match collective {
        // The blocks of the input and the output may interleave in one array.
        Collective::Alltoallv => true,
        // The shorter buffer is the rank's own block. Only the table, which the engine reads later, says where that is.
        _ if collective.is_vector() => offset.is_some(),
        _ if short.bytes == long.bytes => offset.is_some(),
        _ => offset.is_some() && offset == short.bytes.checked_mul(rank.into()),
    }
}

#[cfg(test)]
mod tests {
    use Collective::*;

    use super::*;

    fn buffer(range: std::ops::Range<u64>) -> BufferRef {
        BufferRef { address: range.start, bytes: range.end - range.start, ..BufferRef::default() }
    }

    #[test]
    fn buffers_overlap_only_if_they_share_a_byte() {
        let whole = buffer(100..200);
        for (range, expected) in [(0..100, false), (0..101, true), (150..150, false), (199..300, true)] {
            assert_eq!(overlap(whole, buffer(range.clone())), expected, "{range:?}");
        }
        assert!(!overlap(whole, BufferRef { key: 1, ..whole }));
    }

    #[test]
    fn only_the_in_place_forms_may_overlap() {
        for (collective, input, output, expected) in [
            (Allreduce, 100..200, 100..200, true),
            (Allreduce, 100..200, 104..204, false),
            (Allreduce, 104..204, 100..200, false),
            (Allgather, 120..130, 100..140, true),
            (Allgather, 100..110, 100..140, false),
            (ReduceScatter, 100..140, 120..130, true),
            (ReduceScatter, 100..140, 121..131, false),
            (ReduceScatterv, 100..140, 107..140, true),
            (ReduceScatterv, 100..140, 107..141, false),
            (Gatherv, 99..110, 100..140, false),
            (Alltoallv, 100..140, 110..150, true),
        ] {
            let is_allowed = is_in_place_form(collective, 2, buffer(input.clone()), buffer(output.clone()));
            assert_eq!(is_allowed, expected, "{collective} from {input:?} to {output:?} on rank 2");
        }
    }
}
