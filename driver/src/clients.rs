//! The ranks' side of a driver: descriptors in, completions out, and a client's end.

use outboard_engine::{Access, Buffer, Effects, Outcome, Post, Side, TeamKey, Ticket};
use outboard_proto::{
    BufferRef, Collective, Completion, Descriptor, Fault, INLINE_BYTES, Misuse, Opcode, REQUEST_SLOTS,
};
use outboard_transport::link::{AgentEnd, LinkError, Reach};
use slab::Slab;
use zerocopy::FromBytes;

use crate::Driver;
use crate::driver::Source;
use crate::memory::DeviceCopy;
use crate::quota::Admission;

/// The secret that names a client in control calls.
pub type Token = [u8; 16];

/// Descriptors taken from one client before the next gets its turn.
const BURST: usize = 64;
/// From here on, the buffers of even two ranks fill a last-level cache.
const STREAM_BYTES: u64 = 8 << 20;

/// A client's place in a team.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub team: TeamKey,
    pub rank: u32,
    pub local: u32,
    pub ranks: u32,
    pub uses_fabric: bool,
}

pub(crate) struct Client {
    pub token: Token,
    pub job: String,
    /// Its user, if it is on this machine.
    pub user: Option<u32>,
    pub admission: Admission,
    /// Gone when the link had to be cut in order to stop its copies.
    end: Option<Box<dyn AgentEnd>>,
    /// Whether its link has ended. It stays until its requests have too, since on a link that shares memory the
    /// host takes the link's end to mean that its buffers are left alone.
    pub ended: bool,
    /// By handle.
    pub seats: Slab<Seat>,
    /// The seats whose closes are open, by request slot.
    closing: Vec<(u16, Seat)>,
    open_requests: u32,
    open_copies: Vec<Ticket>,
    needs_flush: bool,
}

impl Client {
    #[inline]
    fn live_end(&mut self) -> Option<&mut (dyn AgentEnd + 'static)> {
        self.end.as_deref_mut().filter(|_| !self.ended)
    }

    #[inline]
    pub fn start_copy(&mut self, ticket: Ticket, copy: DeviceCopy) -> Outcome {
        let Some(end) = self.live_end() else { return Outcome::Died };
        copy.start(end, ticket);
        self.open_copies.push(ticket);
        self.needs_flush = true;
        Outcome::Pending
    }

    #[inline]
    pub fn complete(&mut self, completion: &Completion<'_>) {
        self.open_requests -= 1;
        self.closing.retain(|&(slot, _)| slot != completion.slot);
        self.needs_flush = true;
        if let Some(end) = self.live_end() {
            end.complete(completion);
        }
    }

    /// False if there is work already.
    pub fn arm(&mut self) -> bool {
        self.live_end().is_none_or(|end| end.arm())
    }

    pub fn disarm(&mut self) {
        if let Some(end) = self.live_end() {
            end.disarm();
        }
    }
}

impl Driver {
    pub(crate) fn add_client(
        &mut self,
        token: Token,
        end: Box<dyn AgentEnd>,
        job: String,
        user: Option<u32>,
        admission: Admission,
    ) {
        let entry = self.io.clients.vacant_entry();
        if let Err(error) = self.poller.watch(end.fd(), Source::Client(entry.key())) {
            return tracing::error!(%error, job, "cannot watch a new client");
        }
        tracing::debug!(client = entry.key(), job, "client attached");
        entry.insert(Client {
            token,
            job,
            user,
            admission,
            end: Some(end),
            ended: false,
            seats: Slab::new(),
            closing: Vec::new(),
            open_requests: 0,
            open_copies: Vec::new(),
            needs_flush: false,
        });
        self.relist_clients();
    }

    fn relist_clients(&mut self) {
        self.listed.clear();
        self.listed.extend(self.io.clients.iter().map(|(key, _)| key));
    }

    /// Takes descriptors and finished copies from every link. True if there were any.
    #[inline]
    pub(crate) fn poll_clients(&mut self) -> bool {
        let mut found = false;
        for index in 0..self.listed.len() {
            let key = self.listed[index];
            match self.take_copies(key).and_then(|copies| Ok(self.take_descriptors(key, BURST)? | copies)) {
                Ok(any) => found |= any,
                Err(error) => {
                    self.end_client(key, &error);
                    found = true;
                }
            }
        }
        found
    }

    #[inline]
    fn take_copies(&mut self, key: usize) -> Result<bool, LinkError> {
        let client = &mut self.io.clients[key];
        let Some(end) = client.end.as_deref_mut().filter(|_| !client.open_copies.is_empty()) else {
            return Ok(false);
        };
        self.tickets.clear();
        end.finished_copies(&mut self.tickets)?;
        client.open_copies.retain(|ticket| !self.tickets.contains(ticket));
        for &ticket in &self.tickets {
            self.engine.finished(ticket, Outcome::Done, &mut self.io);
        }
        Ok(!self.tickets.is_empty())
    }

    #[inline]
    fn take_descriptors(&mut self, key: usize, most: usize) -> Result<bool, LinkError> {
        for taken in 0..most {
            let Some(end) = self.io.clients[key].live_end() else { return Ok(false) };
            if !end.next_descriptor(&mut self.descriptor)? {
                return Ok(taken > 0);
            }
            self.dispatch(key)?;
        }
        Ok(true)
    }

    /// Acts on `self.descriptor`, which is the driver's own copy.
    #[inline]
    fn dispatch(&mut self, key: usize) -> Result<(), LinkError> {
        let head = self.descriptor.head;
        let client = &mut self.io.clients[key];
        if usize::from(head.slot) >= REQUEST_SLOTS || client.open_requests as usize >= REQUEST_SLOTS {
            return Err(LinkError::Broken("it posted into a request slot that is not free".into()));
        }
        client.open_requests += 1;
        self.io.stats.requests_posted += 1;
        let (number, request) = self.io.memory.open();
        (request.client, request.head) = (key, head);
        let Some(&seat) = client.seats.get(head.team as usize) else {
            self.io.complete(number, Err(&Fault::Misuse { rank: 0, misuse: Misuse::UnknownTeam }));
            return Ok(());
        };
        request.uses_fabric = seat.uses_fabric;
        self.io.requests_on_fabric += usize::from(seat.uses_fabric);
        let post = match Opcode::from_repr(head.opcode) {
            Some(Opcode::Close) => {
                client.closing.push((head.slot, client.seats.remove(head.team as usize)));
                self.engine.close(seat.team, seat.local, number, head.timeout_ms, &mut self.io);
                return Ok(());
            }
            Some(Opcode::Abort) => {
                self.engine.abort(seat.team, seat.rank, &mut self.io);
                self.io.complete(number, Ok(()));
                return Ok(());
            }
            _ if client.open_requests > self.quota.requests => {
                Err(Misuse::RequestQuota { limit: self.quota.requests })
            }
            Some(opcode @ (Opcode::Quiesce | Opcode::Resume)) => {
                let resumes = opcode == Opcode::Resume;
                self.engine.pause(seat.team, seat.local, resumes, number, head.timeout_ms, &mut self.io);
                return Ok(());
            }
            // A client at its quota may shrink a team, and then close it.
            Some(Opcode::Shrink) if client.seats.len() > self.quota.teams as usize => {
                Err(Misuse::TeamQuota { limit: self.quota.teams })
            }
            Some(Opcode::Shrink) => {
                self.engine.shrink(seat.team, seat.local, number, head.timeout_ms, &mut self.io);
                return Ok(());
            }
            Some(Opcode::Survivors) => {
                let first = u32::read_from_bytes(self.descriptor.body()).unwrap_or(0) as usize;
                let rest = self.engine.survivors(seat.team).get(first..).unwrap_or_default();
                self.io.reply(number, &rest[..rest.len().min(INLINE_BYTES)]);
                return Ok(());
            }
            Some(opcode @ (Opcode::Collective | Opcode::Inline)) => self.read_post(number, seat, opcode),
            _ => Err(Misuse::Malformed),
        };
        match post {
            Ok(post) => self.engine.post(seat.team, seat.local, &post, &mut self.io),
            Err(misuse) => {
                let fault = Fault::Misuse { rank: seat.rank, misuse };
                self.io.complete(number, Err(&fault));
                self.engine.fail(seat.team, fault, &mut self.io);
            }
        }
        Ok(())
    }

    /// Validates the descriptor of a collective, and attaches its buffers to request `number`.
    #[inline]
    fn read_post(&mut self, number: u32, seat: Seat, opcode: Opcode) -> Result<Post, Misuse> {
        let descriptor: &Descriptor = &self.descriptor;
        let signature = descriptor.head.signature.decode().ok_or(Misuse::Malformed)?;
        let request = self.io.memory.request(number);
        let mut post = Post {
            request: number,
            signature,
            timeout_ms: descriptor.head.timeout_ms,
            buffers: Default::default(),
            in_place: false,
        };
        if opcode == Opcode::Inline {
            signature.validate(seat.ranks)?;
            let fits = |&(_, output): &(u64, u64)| output <= INLINE_BYTES as u64;
            let (_, output) =
                signature.lengths(seat.rank, seat.ranks).filter(fits).ok_or(Misuse::Malformed)?;
            *request.inline_mut(Side::Input) = descriptor.body;
            request.inline_output = Some(output as usize);
            post.buffers[Side::Input as usize].bytes = descriptor.body().len() as u64;
            post.buffers[Side::Output as usize].bytes = output;
            return Ok(post);
        }
        let buffers = <[BufferRef; 3]>::read_from_bytes(descriptor.body()).map_err(|_| Misuse::Malformed)?;
        let end = self.io.clients[request.client].live_end().ok_or(Misuse::Malformed)?;
        for (side, buffer) in buffers.into_iter().enumerate().filter(|(_, buffer)| buffer.bytes != 0) {
            let reach = buffer
                .address
                .checked_add(buffer.bytes)
                .and_then(|_| end.reach(&buffer))
                .ok_or(Misuse::ForeignBuffer)?;
            let access = match reach {
                Reach::Mapped(..) => Access::Mapped,
                Reach::Process(_) => Access::Copied,
                Reach::Device => Access::Device,
            };
            post.buffers[side] = Buffer { bytes: buffer.bytes, access };
            request.buffers[side] = Some((buffer, reach));
        }
        let [input, output, _] = buffers;
        post.in_place = (input.kind, input.key) == (output.kind, output.key)
            && input.address < output.address.wrapping_add(output.bytes)
            && output.address < input.address.wrapping_add(input.bytes);
        // What is sent on or reduced further is read again at once, and in place it has just been read.
        let is_reread =
            seat.uses_fabric || matches!(signature.collective, Collective::Scan | Collective::Exscan);
        request.streams = output.bytes >= STREAM_BYTES && !post.in_place && !is_reread;
        Ok(post)
    }

    /// Handles a link whose file is readable.
    pub(crate) fn service_client(&mut self, key: usize) {
        let Some(end) = self.io.clients.get_mut(key).and_then(Client::live_end) else { return };
        if let Err(error) = end.service() {
            // It may have closed its teams just before it exited.
            let _ = self.take_descriptors(key, REQUEST_SLOTS);
            self.end_client(key, &error);
        }
    }

    #[cold]
    fn end_client(&mut self, key: usize, error: &LinkError) {
        let client = &mut self.io.clients[key];
        match error {
            LinkError::Closed => tracing::debug!(client = key, job = client.job, "client left"),
            _ => tracing::warn!(client = key, job = client.job, %error, "client dropped"),
        }
        if let Some(end) = &client.end {
            self.poller.unwatch(end.fd());
        }
        (client.ended, client.needs_flush) = (true, true);
        let (copies, seats) = (std::mem::take(&mut client.open_copies), std::mem::take(&mut client.seats));
        if !copies.is_empty() {
            client.end = None;
        }
        while let Some((_, seat)) = self.io.clients[key].closing.pop() {
            self.engine.abandon_close(seat.team, seat.local, &mut self.io);
        }
        for (_, seat) in seats {
            self.engine.rank_died(seat.team, seat.local, &mut self.io);
        }
        for ticket in copies {
            self.engine.finished(ticket, Outcome::Died, &mut self.io);
        }
    }

    /// Sends what the links have queued, and lets go of clients that have ended and hold nothing.
    #[inline]
    pub(crate) fn flush_clients(&mut self) {
        let before = self.io.clients.len();
        for &key in &self.listed {
            let client = &mut self.io.clients[key];
            if !std::mem::take(&mut client.needs_flush) {
            } else if let Some(end) = client.live_end() {
                end.flush();
            } else if client.open_requests == 0 {
                self.io.clients.remove(key);
            }
        }
        if self.io.clients.len() != before {
            self.relist_clients();
        }
    }
}
