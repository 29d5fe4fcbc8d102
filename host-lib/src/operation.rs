//! One request, from its post until the agent is done with its memory.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_proto::{DataType, Descriptor, Fault, Head, INLINE_BYTES, Misuse, Opcode, Status};

use crate::session::{Orphan, Ticket};
use crate::staging::{Loan, Staged};
use crate::team::TeamState;
use crate::{Call, Error, Op, RawBuffer, RawBuffers, Result, lock};

/// How often a waiting rank asks the kernel whether its agent lives.
pub(crate) const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// How long after a request's timeout the agent may take to report it. It first asks the team who is late.
const TIMEOUT_GRACE: Duration = Duration::from_secs(10);
/// The same for a shrink, which may have to find one silent agent after another on each level of the control tree.
const SHRINK_GRACE: Duration = Duration::from_secs(300);
/// How long after an abort the agent may take to hand the buffers back.
const ABORT_GRACE: Duration = Duration::from_millis(200);
/// No agent moves data faster than this.
const FASTEST_BYTES_PER_NS: u64 = 40;

pub(crate) struct Operation {
    pub team: Arc<TeamState>,
    head: Head,
    staged: Staged,
    /// Held for as long as the agent may be working on it.
    ticket: Option<Ticket>,
    /// `None` while it runs. An error can come before the ticket ends.
    result: Option<Result<()>>,
    /// When it was posted, unless it is inline. Such a post is too short to read a clock in.
    posted: Option<Instant>,
    /// When it was first found running, and when the agent was last checked on.
    watch: Option<(Instant, Instant)>,
    /// What owns its memory, once its request is dropped.
    pub owned: Option<Box<dyn Any + Send + Sync>>,
}

/// A timeout as descriptors carry it.
pub(crate) fn to_timeout_ms(timeout: Duration) -> u32 {
    u32::try_from(timeout.as_millis().max(1)).unwrap_or(0)
}

impl Operation {
    /// Checks and stages a call, without posting it.
    ///
    /// # Safety
    /// As for [`Staged::new`].
    #[inline]
    pub unsafe fn prepare(
        team: &Arc<TeamState>,
        call: &Call<'_>,
        dtype: DataType,
        buffers: RawBuffers,
        loan: Loan,
    ) -> Result<Self> {
        team.context.refuse_child()?;
        let resolved = call.resolve(dtype, buffers, team.rank, team.layout.ranks())?;
        let timeout_ms = call.timeout.map_or(team.timeout_ms, to_timeout_ms);
        let head = Head {
            team: team.handle,
            timeout_ms,
            signature: resolved.signature.to_wire(),
            ..Head::default()
        };
        // SAFETY: the caller's promise.
        let staged = unsafe { Staged::new(resolved, &team.session, team.context.id, loan) }?;
        Ok(Self {
            team: team.clone(),
            head,
            staged,
            ticket: None,
            result: Some(Ok(())),
            posted: None,
            watch: None,
            owned: None,
        })
    }

    /// Makes a call that concerns the team itself, and waits for its `reply`, of at most `INLINE_BYTES`.
    pub fn ask(
        team: &Arc<TeamState>,
        opcode: Opcode,
        timeout_ms: u32,
        body: &[u8],
        reply: &mut [u8],
    ) -> Result<()> {
        // It is staged as a collective whose output comes back in the completion.
        let bytes = reply.len();
        let (call, buffers) =
            (Call::allreduce(Op::Sum), RawBuffers::One(RawBuffer::plain(reply.as_mut_ptr(), bytes)));
        // SAFETY: `reply` is borrowed until this returns, and the operation ends here.
        let mut operation = unsafe { Self::prepare(team, &call, DataType::U8, buffers, Loan::UntilReturn) }?;
        operation.head = Head { opcode: opcode as u8, timeout_ms, ..operation.head };
        operation.post(Descriptor::new(operation.head, body))?;
        operation.wait(Duration::MAX).expect("it waits for ever")
    }

    #[inline]
    pub fn start(&mut self) -> Result<()> {
        self.team.context.refuse_child()?;
        if self.ticket.is_some() && !self.collect() {
            return Err(Error::Running);
        } else if self.team.aborted.get().is_some() {
            return Err(self.aborted());
        }
        self.post(self.staged.describe(self.head))
    }

    #[inline]
    fn post(&mut self, mut descriptor: Descriptor) -> Result<()> {
        self.ticket = Some(self.team.session.post(&mut descriptor, &self.team.closed)?);
        (self.result, self.watch) = (None, None);
        self.posted = (descriptor.head.opcode == Opcode::Collective as u8).then(Instant::now);
        Ok(())
    }

    fn aborted(&self) -> Error {
        Fault::Aborted { rank: self.team.rank }.into()
    }

    pub fn ticket(&self) -> Option<Ticket> {
        self.ticket
    }

    /// Takes the completion, if it is there.
    #[inline]
    fn collect(&mut self) -> bool {
        let session = &self.team.session;
        let Some(ticket) = self.ticket.filter(|&ticket| session.is_complete(ticket)) else { return false };
        let mut body = [0; INLINE_BYTES];
        let Some((status, body)) = session.link.completion(ticket.slot, ticket.generation, &mut body) else {
            return false;
        };
        if self.result.is_none() {
            self.result = Some(match status {
                Status::Done => {
                    self.staged.deliver(body);
                    Ok(())
                }
                Status::Failed => Err(Fault::decode(body).map_or(Misuse::Malformed.into(), Error::Fault)),
            });
        }
        session.retire(ticket);
        self.ticket = None;
        true
    }

    /// The result, once there is one.
    #[inline]
    pub fn test(&mut self) -> Option<Result<()>> {
        if let Err(error) = self.team.context.refuse_child() {
            return Some(Err(error));
        }
        if self.result.is_none() && !self.collect() {
            self.team.context.lend_a_turn();
            if !self.collect() {
                self.check_on_agent();
            }
        }
        self.result.clone()
    }

    /// Fails the request if the agent cannot be expected to.
    fn check_on_agent(&mut self) {
        let now = Instant::now();
        let (since, checked) = self.watch.get_or_insert((now, now));
        if now - *checked < CHECK_PERIOD {
            return;
        }
        let opcode = Opcode::from_repr(self.head.opcode);
        let shrinks = matches!(opcode, Some(Opcode::Shrink | Opcode::Survivors));
        // Only the team's own calls have an opcode here, and their time runs while it is quiesced.
        let running = if opcode.is_some() { Some(*since) } else { *lock(&self.team.running_since) };
        let waited = running.map_or(Duration::ZERO, |running| now - running.max(*since));
        let grace = if shrinks { SHRINK_GRACE } else { TIMEOUT_GRACE };
        *checked = now;
        let (session, timeout) = (&self.team.session, Duration::from_millis(self.head.timeout_ms.into()));
        let error = match session.link.check() {
            Err(error) => session.lost(&error),
            Ok(()) if !shrinks && self.team.aborted.get().is_some_and(|at| at.elapsed() > ABORT_GRACE) => {
                self.aborted()
            }
            // A rank's own driver stands still whenever the rank does, and will report the timeout itself.
            Ok(()) if !timeout.is_zero() && waited > timeout + grace && !self.team.context.leads(session) => {
                let cause = format!("it has not answered a request whose timeout was {timeout:?}");
                Error::AgentLost { agent: session.agent.clone(), cause }
            }
            Ok(()) => return,
        };
        // The agent may have answered just before it ended.
        if !self.collect() {
            self.result = Some(Err(error));
        }
    }

    /// How much of the spin time a wait skips. A request that is too long to finish within it is not polled for at all.
    #[inline]
    fn spin_discount(&self, age: Duration) -> Duration {
        let spin = self.team.context.settings.spin;
        let least = Duration::from_nanos(self.staged.longest_bytes() as u64 / FASTEST_BYTES_PER_NS);
        if least > spin { age.max(spin) } else { age }
    }

    /// Waits for the result, for at most `timeout`.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Option<Result<()>> {
        let mut started = None;
        loop {
            if let Some(ticket) =
                self.ticket.filter(|_| self.result.is_none() && !self.team.context.fork.is_forked_child())
            {
                let session = &self.team.session;
                if !session.is_complete(ticket) {
                    let now = Instant::now();
                    let started = *started.get_or_insert(now);
                    let left = timeout.saturating_sub(now - started);
                    if left.is_zero() {
                        return self.test();
                    }
                    self.team.context.wait(
                        session,
                        &|| session.is_complete(ticket),
                        left.min(CHECK_PERIOD),
                        self.spin_discount(now - self.posted.unwrap_or(started)),
                    );
                }
            }
            if let Some(result) = self.test() {
                return Some(result);
            }
        }
    }

    /// Whether the caller's memory is its own again: the agent has answered, has lost access, or never had it.
    pub fn is_released(&mut self) -> bool {
        if self.ticket.is_none() || self.team.context.fork.is_forked_child() {
            return true;
        }
        self.team.context.lend_a_turn();
        let link = self.team.session.link.clone();
        if self.result.is_some() && link.check().is_err() && link.sever() {
            self.ticket = None;
        }
        self.collect() || self.ticket.is_none() || (self.result.is_some() && !self.staged.is_direct)
    }
}

impl Drop for Operation {
    #[inline]
    fn drop(&mut self) {
        let held = std::mem::take(&mut self.staged.held);
        match self.ticket {
            _ if self.team.context.fork.is_forked_child() => std::mem::forget(held),
            None => held.release(&self.team.session),
            Some(ticket) => {
                let timeout_ms = if self.head.timeout_ms == 0 { u32::MAX } else { self.head.timeout_ms };
                let patience =
                    self.result.is_none().then(|| Instant::now() + Duration::from_millis(timeout_ms.into()));
                self.team.session.adopt(Orphan { ticket, held, owned: self.owned.take(), patience });
            }
        }
    }
}
