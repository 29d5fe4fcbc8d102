//! The state of one request, from its preparation until the agent has finished with its memory.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_engine::node_stage::Step;
use outboard_proto::{CompletionStatus, DataType, Descriptor, Fault, Head, INLINE_BYTES, Misuse, Opcode};
use outboard_transport::backoff::{Backoff, SleepRange};

use crate::handover::Follower;
use crate::node_stage::StageRequest;
use crate::session::{DetachedRequest, RequestSlot};
use crate::staging::{BufferLifetime, StagedCall};
use crate::team::TeamState;
use crate::{Call, Error, Op, RawBuffer, RawBuffers, Result, lock};

/// How often a waiting rank asks the kernel whether its agent is still alive.
pub(crate) const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// How long after a request's timeout the agent may take to report it. The agent first queries the team for late ranks.
const TIMEOUT_GRACE: Duration = Duration::from_secs(10);
/// The same allowance for a shrink, which may have to time out on an agent at each level of the control tree in turn.
const SHRINK_GRACE: Duration = Duration::from_secs(300);
/// How long after an abort the agent may take to hand the buffers back.
const ABORT_GRACE: Duration = Duration::from_millis(200);
/// An upper bound on any agent's bandwidth, which gives a lower bound on a request's duration.
const FASTEST_BYTES_PER_NS: u64 = 40;

/// The sleeps of a rank that waits for other ranks in the node stage. Only the agent ends one early.
const SHARE_SLEEPS: SleepRange = SleepRange::new(Duration::from_micros(50), CHECK_PERIOD, 8);

pub(crate) struct RequestState {
    pub team: Arc<TeamState>,
    head: Head,
    staged: StagedCall,
    /// Set if the collective can take the ranks' route. It then stages the memory at each start.
    node_stage: Option<Box<StageRequest>>,
    /// The request's slot, which it keeps for as long as the agent may be working on it.
    request_id: Option<RequestSlot>,
    /// `None` while the request runs. The rank may fail a request while the agent still has its slot.
    result: Option<Result<()>>,
    /// When the request was posted. It is `None` for an inline request, whose post is so short that reading the clock
    /// would slow it.
    posted: Option<Instant>,
    /// When the request was first found to be running, and when the agent's liveness was last checked.
    watch: Option<(Instant, Instant)>,
    /// The owner of the request's memory, which must be kept if the request is detached.
    pub owned: Option<Box<dyn Any + Send + Sync>>,
}

/// Converts a timeout to the form in a descriptor, where 0 means no limit.
pub(crate) fn to_timeout_ms(timeout: Duration) -> u32 {
    u32::try_from(timeout.as_millis().max(1)).unwrap_or(0)
}

impl RequestState {
    /// Checks and stages a call, without posting it.
    ///
    /// # Safety
    /// As for [`StagedCall::new`].
    #[inline]
    pub unsafe fn prepare(
        team: &Arc<TeamState>,
        call: &Call<'_>,
        dtype: DataType,
        buffers: RawBuffers,
        lifetime: BufferLifetime,
    ) -> Result<Self> {
        team.context.check_not_forked()?;
        let resolved = call.resolve(dtype, buffers, team.rank, team.layout.ranks())?;
        let timeout_ms = call.timeout.map_or(team.timeout_ms, to_timeout_ms);
        let head = Head {
            team: team.handle,
            timeout_ms,
            signature: resolved.signature.to_wire(),
            ..Head::default()
        };
        // SAFETY: the caller's promise. A request that is dropped detaches its node stage.
        let (staged, node_stage) = match unsafe {
            StageRequest::new(team, resolved, lifetime, call.is_blocking)
        } {
            Ok(request) => (StagedCall::deferred(request.call(), team.context.id, lifetime)?, Some(request)),
            // SAFETY: the caller's promise.
            Err(call) => (unsafe { StagedCall::new(call, &team.session, team.context.id, lifetime) }?, None),
        };
        Ok(Self {
            team: team.clone(),
            head,
            staged,
            node_stage,
            request_id: None,
            result: Some(Ok(())),
            posted: None,
            watch: None,
            owned: None,
        })
    }

    /// Posts a request that concerns the team itself, such as a close or a shrink, and waits for it. The agent's answer
    /// goes into `reply`, which is at most `INLINE_BYTES` long.
    pub fn run_team_request(
        team: &Arc<TeamState>,
        opcode: Opcode,
        timeout_ms: u32,
        body: &[u8],
        reply: &mut [u8],
    ) -> Result<()> {
        // The request is staged like an inline collective, whose output also comes back in the completion.
        let bytes = reply.len();
        let (call, buffers) =
            (Call::allreduce(Op::Sum), RawBuffers::One(RawBuffer::plain(reply.as_mut_ptr(), bytes)));
        // SAFETY: `reply` is borrowed until this returns, and the request ends here.
        let mut state =
            unsafe { Self::prepare(team, &call, DataType::U8, buffers, BufferLifetime::UntilReturn) }?;
        state.head = Head { opcode: opcode as u8, timeout_ms, ..state.head };
        state.post(Descriptor::new(state.head, body))?;
        state.wait(Duration::MAX).expect("it waits for ever")
    }

    #[inline]
    pub fn start(&mut self) -> Result<()> {
        self.team.context.check_not_forked()?;
        if self.has_share_left() || (self.request_id.is_some() && !self.collect()) {
            return Err(Error::Running);
        } else if self.team.aborted.get().is_some() {
            return Err(self.aborted());
        }
        match &mut self.node_stage {
            None => {
                let descriptor = self.staged.describe(self.head, &self.team.session)?;
                self.post(descriptor)?
            }
            Some(request) => {
                self.request_id = Some(request.start(&self.team, &mut self.staged, self.head)?);
                (self.result, self.watch, self.posted) = (None, None, Some(Instant::now()));
            }
        }
        self.team.node_stage.get().into_iter().for_each(|stage| stage.count_post());
        Ok(())
    }

    #[inline]
    fn post(&mut self, mut descriptor: Descriptor) -> Result<()> {
        self.request_id = Some(self.team.session.post(&mut descriptor, &self.team.closed)?);
        (self.result, self.watch) = (None, None);
        self.posted = (descriptor.head.opcode == Opcode::Collective as u8).then(Instant::now);
        Ok(())
    }

    fn aborted(&self) -> Error {
        Fault::Aborted { rank: self.team.rank }.into()
    }

    pub fn link_bytes(&self) -> u64 {
        let staged = self.node_stage.as_ref().and_then(|request| request.link_bytes(&self.team));
        staged.unwrap_or_else(|| self.staged.total_bytes() as u64)
    }

    pub fn request_id(&self) -> Option<RequestSlot> {
        self.request_id
    }

    /// Reads the completion and frees the slot, if the completion has arrived. Returns whether it had.
    #[inline]
    fn collect(&mut self) -> bool {
        let session = &self.team.session;
        let Some(request_id) = self.request_id.filter(|&request_id| session.is_complete(request_id)) else {
            return false;
        };
        let mut body = [0; INLINE_BYTES];
        let Some((status, body)) = session.link.completion(request_id.slot, request_id.generation, &mut body)
        else {
            return false;
        };
        if self.result.is_none() {
            self.result = Some(match status {
                CompletionStatus::Done => {
                    self.staged.deliver(body);
                    Ok(())
                }
                CompletionStatus::Failed => {
                    Err(Fault::decode(body).map_or(Misuse::Malformed.into(), Error::Fault))
                }
            });
        }
        if matches!(self.result, Some(Err(_))) {
            self.staged.revoke();
        }
        session.retire(request_id);
        self.request_id = None;
        true
    }

    /// Lets another thread have the core, unless the request is on the ranks' route and so needs this one. The node stage
    /// does not take that time for the program's own work.
    pub fn yield_core(&mut self) {
        if self.last_step().is_none() {
            std::thread::yield_now();
            self.node_stage.iter_mut().for_each(|request| request.on_return());
        }
    }

    /// Tells the node stage that the tests which follow are a wait.
    #[inline]
    pub fn note_wait(&mut self) {
        self.node_stage.iter_mut().for_each(|request| request.on_look(true));
    }

    /// Returns the result, or `None` while the request runs.
    #[inline]
    pub fn test(&mut self) -> Option<Result<()>> {
        let Some(request) = &mut self.node_stage else { return self.poll() };
        request.on_look(false);
        let result = self.poll();
        self.node_stage.iter_mut().for_each(|request| request.on_return());
        result
    }

    /// Looks for the agent's answer, and then works on the rank's share of the node stage, if it has one.
    #[inline]
    fn poll(&mut self) -> Option<Result<()>> {
        if let Err(error) = self.team.context.check_not_forked() {
            return Some(Err(error));
        }
        if self.result.is_none() && !self.collect() {
            self.team.context.make_progress();
            if !self.collect() {
                self.check_agent_liveness();
            }
        }
        let Some(request) = &mut self.node_stage else { return self.result.clone() };
        let result = request.advance(&self.team, self.result.clone());
        if result.is_some() {
            self.result.clone_from(&result);
        }
        result
    }

    /// What the rank's share of the node stage has last done, or `None` if no share is under way.
    #[inline]
    fn last_step(&self) -> Option<Step> {
        self.node_stage.as_ref()?.last_step()
    }

    /// Whether a share is under way, even after some more work on it.
    #[inline]
    fn has_share_left(&mut self) -> bool {
        self.last_step().is_some() && self.poll().is_none()
    }

    /// Whether the request moves on only by being tested, so that the caller must not sleep until the agent wakes it.
    pub fn needs_polling(&self) -> bool {
        matches!(self.last_step(), Some(Step::Worked(_) | Step::AwaitsPeers))
    }

    /// Fails the request if the agent will never complete it: the link is lost, or the answer to an abort or a timeout
    /// is overdue.
    fn check_agent_liveness(&mut self) {
        let now = Instant::now();
        let (since, checked) = self.watch.get_or_insert((now, now));
        if now - *checked < CHECK_PERIOD && !self.team.session.is_handed_over() {
            return;
        }
        let opcode = Opcode::from_repr(self.head.opcode);
        let shrinks = matches!(opcode, Some(Opcode::Shrink | Opcode::Survivors));
        // `head` has an opcode only for requests that concern the team itself. Their timeouts run even while the team
        // is quiesced.
        let running = if opcode.is_some() { Some(*since) } else { *lock(&self.team.running_since) };
        let (started, grace) =
            (running.map(|running| running.max(*since)), if shrinks { SHRINK_GRACE } else { TIMEOUT_GRACE });
        *checked = now;
        let (session, timeout) = (&self.team.session, Duration::from_millis(self.head.timeout_ms.into()));
        // Timeouts do not run during a handover.
        let is_overdue =
            || !timeout.is_zero() && started.is_some_and(|at| session.waited_since(at) > timeout + grace);
        let error = match session.check() {
            Err(error) => error,
            Ok(()) if !shrinks && self.team.aborted.get().is_some_and(|at| at.elapsed() > ABORT_GRACE) => {
                self.aborted()
            }
            // A leader's own driver stops whenever the leader does, so its silence is no failure. It will report the
            // timeout itself.
            Ok(()) if is_overdue() && !self.team.context.leads(session) => {
                session.follower.iter().for_each(Follower::ask_for_pauses);
                if !is_overdue() {
                    return;
                }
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

    /// How much of the spin time a wait skips. A request that is too large to finish within the spin time skips all of
    /// it.
    #[inline]
    fn spin_discount(&self, age: Duration) -> Duration {
        let spin = self.team.context.settings.spin;
        let least = Duration::from_nanos(self.staged.longest_bytes() as u64 / FASTEST_BYTES_PER_NS);
        if least > spin { age.max(spin) } else { age }
    }

    /// Waits for the result, for at most `timeout`.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Option<Result<()>> {
        if let Some(request) = &mut self.node_stage {
            request.on_look(true);
            if request.last_step().is_some() {
                return self.wait_with_share(timeout);
            }
        }
        let mut started = None;
        loop {
            if let Some(request_id) =
                self.request_id.filter(|_| self.result.is_none() && !self.team.context.fork.is_forked_child())
            {
                let session = &self.team.session;
                if !session.is_complete(request_id) {
                    let now = Instant::now();
                    let started = *started.get_or_insert(now);
                    let left = timeout.saturating_sub(now - started);
                    if left.is_zero() {
                        return self.test();
                    }
                    self.team.context.wait(
                        session,
                        &|| session.is_complete(request_id),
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

    /// Works on the rank's share until the request has a result, for at most `timeout`.
    fn wait_with_share(&mut self, timeout: Duration) -> Option<Result<()>> {
        let (started, mut backoff) = (Instant::now(), Backoff::new(self.team.context.settings.spin));
        loop {
            let (result, left) = (self.poll(), timeout.saturating_sub(started.elapsed()));
            if result.is_some() || left.is_zero() {
                return result;
            }
            match (self.last_step(), self.request_id) {
                (Some(Step::Worked(_)), _) => backoff.reset(),
                _ if backoff.spin() => {}
                (step, Some(request_id)) => {
                    let time = if step == Some(Step::AwaitsAgent) {
                        CHECK_PERIOD
                    } else {
                        backoff.next_sleep(SHARE_SLEEPS)
                    };
                    let session = &self.team.session;
                    self.team.context.wait(
                        session,
                        &|| session.is_complete(request_id),
                        time.min(left),
                        Duration::MAX,
                    );
                }
                (_, None) => std::thread::sleep(backoff.next_sleep(SHARE_SLEEPS).min(left)),
            }
        }
    }

    /// Whether the caller may use its memory again, because the agent has answered, has lost access to it, or never had
    /// access.
    pub fn is_released(&mut self) -> bool {
        if self.team.context.fork.is_forked_child() {
            return true;
        } else if self.has_share_left() {
            return false;
        } else if self.request_id.is_none() {
            return true;
        }
        self.team.context.make_progress();
        let session = &self.team.session;
        if self.result.is_some() && session.check().is_err() && session.link.disconnect() {
            self.request_id = None;
        }
        self.collect() || self.request_id.is_none() || (self.result.is_some() && !self.staged.is_direct)
    }
}

impl Drop for RequestState {
    #[inline]
    fn drop(&mut self) {
        let pinned = std::mem::take(&mut self.staged.pinned);
        if self.team.context.fork.is_forked_child() {
            return std::mem::forget((pinned, self.node_stage.take()));
        }
        if let Some(hold) = self.node_stage.as_mut().and_then(|request| request.detach(&self.team)) {
            self.owned = Some(Box::new((self.owned.take(), hold)));
        }
        match self.request_id {
            None => pinned.release(&self.team.session),
            Some(request_id) => {
                let timeout_ms = if self.head.timeout_ms == 0 { u32::MAX } else { self.head.timeout_ms };
                let deadline =
                    self.result.is_none().then(|| Instant::now() + Duration::from_millis(timeout_ms.into()));
                self.team.session.detach(DetachedRequest {
                    request_id,
                    pinned,
                    owned: self.owned.take(),
                    deadline,
                });
            }
        }
    }
}
