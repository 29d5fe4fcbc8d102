//! The node stage's part of a request whose collective has a pattern. It chooses the route at each start, and on the
//! ranks' route works on the rank's share whenever the request is tested.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use outboard_engine::Rank;
use outboard_engine::node_stage::{AgentSide, Area, Lane, Pattern, RankCall, Share, StageLimits, Step};
use outboard_proto::{BufferRef, Collective, Descriptor, Fault, Head, Misuse, Opcode};
use outboard_transport::local_peer::PeerProcess;
use zerocopy::{FromBytes, IntoBytes};

use super::NodeStage;
use super::choice::{CallKind, Observer};
use super::memory::{CallBuffers, name_of};
use super::run::{AgentPart, LaneHold, Run};
use crate::call::ResolvedCall;
use crate::session::RequestSlot;
use crate::staging::{BufferLifetime, StagedCall, addresses};
use crate::team::TeamState;
use crate::{Error, RawBuffer, Result, lock};

const LIMITS: StageLimits = StageLimits::DEFAULT;
/// One test moves about this much, so that it returns soon.
const TEST_BYTES: u64 = 1 << 20;

pub(crate) struct StageRequest {
    stage: Arc<NodeStage>,
    call: ResolvedCall,
    pattern: Pattern,
    lifetime: BufferLifetime,
    is_blocking: bool,
    /// Whether the request's staged memory is that of the agent's route, which the next start can use again.
    is_staged_for_agent: bool,
    observer: Option<Observer>,
    /// The last start, if it took the ranks' route and has not ended.
    run: Option<Arc<Mutex<Run>>>,
    hold: Option<LaneHold>,
    last_step: Step,
    was_carrier: bool,
}

/// Replaces what the agent has access to. The request must not be running.
///
/// # Safety
/// As for [`StagedCall::new`].
unsafe fn restage(
    staged: &mut StagedCall,
    call: ResolvedCall,
    team: &TeamState,
    lifetime: BufferLifetime,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let new = unsafe { StagedCall::new(call, &team.session, team.context.id, lifetime) }?;
    std::mem::replace(staged, new).pinned.release(&team.session);
    Ok(())
}

impl StageRequest {
    /// Takes `call` if the team has a node stage and the call has a pattern, and otherwise hands it back.
    ///
    /// # Safety
    /// As for [`StagedCall::new`], until the request has a result or [`detach`](Self::detach) has been called.
    #[inline]
    pub unsafe fn new(
        team: &TeamState,
        call: ResolvedCall,
        lifetime: BufferLifetime,
        is_blocking: bool,
    ) -> Result<Box<Self>, ResolvedCall> {
        let Some(stage) = team.node_stage.get() else { return Err(call) };
        let Some(pattern) = Pattern::of(&call.signature, &team.layout, stage.node) else { return Err(call) };
        Ok(Box::new(Self {
            stage: stage.clone(),
            call,
            pattern,
            lifetime,
            is_blocking: is_blocking || lifetime == BufferLifetime::UntilReturn,
            is_staged_for_agent: false,
            observer: None,
            run: None,
            hold: None,
            last_step: Step::Done,
            was_carrier: false,
        }))
    }

    pub fn call(&self) -> &ResolvedCall {
        &self.call
    }

    fn kind(&self) -> CallKind {
        CallKind::new(self.call.signature.collective, self.call.input.bytes().max(self.call.output.bytes()))
    }

    fn rank_call(&self, team: &TeamState) -> RankCall<'_> {
        let ResolvedCall { signature, input, output, table } = &self.call;
        RankCall {
            signature: *signature,
            rank: Rank(team.rank),
            input_bytes: input.bytes(),
            output_bytes: output.bytes(),
            table,
            in_place: input.span.overlaps(output.span),
        }
    }

    /// Posts the collective on the route that the node's first rank to post it has chosen.
    pub fn start(&mut self, team: &TeamState, staged: &mut StagedCall, head: Head) -> Result<RequestSlot> {
        let stage = self.stage.clone();
        team.session.require_free_slot()?;
        let mut router = lock(&stage.router);
        let call = self.rank_call(team);
        let fits = self.pattern.fits(&call, &team.layout, LIMITS);
        let is_wanted = fits && stage.chooser.wants_ranks(self.kind(), self.is_blocking);
        let route = router.route(stage.board(), is_wanted);
        // A fold that is too long for the lane differs from the call of the rank that chose the lane. The agent reports
        // that on either route.
        let lane = route.filter(|_| fits || self.pattern == Pattern::Pull);
        let started = match lane {
            None => Ok(self.start_for_agent(team, staged, head)?),
            Some(lane) => {
                self.hold = Some(LaneHold::new(&stage, lane, router.local()));
                self.start_for_ranks(team, staged, head, lane)
            }
        };
        router.advance(route);
        drop(router);
        // The other ranks have seen the call, so it cannot be refused without harm to the team.
        let slot = started.inspect_err(|error| self.fail(team, error))?;
        self.observer = (!self.is_blocking).then(|| Observer::after_post(team.core_use));
        Ok(slot)
    }

    fn start_for_agent(
        &mut self,
        team: &TeamState,
        staged: &mut StagedCall,
        head: Head,
    ) -> Result<RequestSlot> {
        if !self.is_staged_for_agent {
            // SAFETY: the promise to `new`.
            unsafe { restage(staged, self.call.clone(), team, self.lifetime) }?;
            self.is_staged_for_agent = true;
        }
        team.session.post_under_lock(&mut staged.describe(head, &team.session)?, &team.closed)
    }

    fn start_for_ranks(
        &mut self,
        team: &TeamState,
        staged: &mut StagedCall,
        head: Head,
        lane: Lane,
    ) -> Result<RequestSlot> {
        let (stage, call) = (&self.stage, self.rank_call(team));
        let (input, output) = (self.call.input.span, self.call.output.span);
        let (name, is_mappable) = name_of(input);
        // The buffer of an in-place call is used once, and not twice.
        let other_input = (addresses(input) != addresses(output)).then_some(input);
        for span in other_input.into_iter().chain([output]).filter(|span| !span.is_empty()) {
            team.session.note_use(span);
        }
        let share =
            Share::new(&call, self.pattern, &team.layout, lane, name, stage.posted.load(Relaxed), LIMITS);
        // SAFETY: the promise to `new`; the run ends before the request has a result, and in `detach`.
        let run = Run::new(stage, share, unsafe { CallBuffers::new(input, output, call.in_place) });
        let run = Arc::new(Mutex::new(run));
        stage.add_run(&run);
        let is_readable = (is_mappable || stage.reads_plain_memory) && PeerProcess::is_own_memory_open();
        (self.run, self.last_step, self.is_staged_for_agent) = (Some(run.clone()), Step::Worked(0), false);

        let mut run = lock(&run);
        let is_last = run.post(is_readable)?;
        self.was_carrier = is_last;
        if is_last && self.pattern == Pattern::Combine {
            run.advance_fully()?;
        }
        let mut descriptor = self.describe(team, staged, head, lane, is_last)?;
        let slot = team.session.post_under_lock(&mut descriptor, &team.closed)?;
        run.agent = AgentPart::Running {
            slot,
            delays_ranks: self.pattern == Pattern::Pull && staged.copies_output(),
        };
        Ok(slot)
    }

    /// Gives the agent access to the memory that it needs on the ranks' route, and returns the descriptor.
    fn describe(
        &self,
        team: &TeamState,
        staged: &mut StagedCall,
        head: Head,
        lane: Lane,
        is_carrier: bool,
    ) -> Result<Descriptor> {
        let call = self.rank_call(team);
        let sides = self.pattern.agent_sides(&call, &team.layout, is_carrier);
        let buffer = |side: AgentSide, own: &RawBuffer, area: Area| match side {
            AgentSide::Own => Ok(own.clone()),
            AgentSide::OnHost => Ok(RawBuffer::EMPTY),
            AgentSide::Scratch(bytes) => lock(&self.stage.memory).for_agent(team, lane, area, bytes),
        };
        let (input, output) = (&self.call.input, &self.call.output);
        let mut names = [BufferRef::default(); 3];
        let for_agent = ResolvedCall {
            signature: call.signature,
            input: buffer(sides[0], input, Area::Combined)?,
            output: buffer(sides[1], output, Area::Result)?,
            table: match (call.signature.collective, sides[1]) {
                _ if team.layout.node_count() == 1 => Vec::new(),
                (Collective::Allgatherv, AgentSide::Scratch(_)) => call.packed_table(),
                _ => call.table.to_vec(),
            },
        };
        names[2].bytes = size_of_val(call.table) as u64;
        [names[0].bytes, names[1].bytes] = [input.bytes(), output.bytes()];
        // SAFETY: the promise to `new`, and the scratch is kept mapped by its buffers.
        unsafe { restage(staged, for_agent, team, self.lifetime) }?;
        if matches!(sides[1], AgentSide::Scratch(_)) && staged.copies_output() {
            return Err(Error::system("share the result on this node")(
                "the agent can no longer reach the team's scratch",
            ));
        }
        // A buffer that is named here is longer than an inline payload, so the descriptor is inline only if none is.
        let descriptor = staged.describe(head, &team.session)?;
        let named = <[BufferRef; 3]>::read_from_bytes(descriptor.body()).unwrap_or_default();
        for (name, named) in names.iter_mut().zip(named).filter(|(_, named)| named.bytes != 0) {
            *name = named;
        }
        Ok(Descriptor::new(Head { opcode: Opcode::NodeStage as u8, ..head }, names.as_bytes()))
    }

    /// Notes that the program has begun a test or a wait, to learn whether it waits for such calls at once.
    #[inline]
    pub fn on_look(&mut self, is_wait: bool) {
        if let Some(waits_at_once) = self.observer.as_mut().and_then(|observer| observer.on_look(is_wait)) {
            self.stage.chooser.learn(self.kind(), waits_at_once);
            self.observer = None;
        }
    }

    /// Notes that the library is about to return to the program.
    #[inline]
    pub fn on_return(&mut self) {
        self.observer.iter_mut().for_each(Observer::on_return);
    }

    /// How many bytes the agent fetches and stores for the last start, if that took the ranks' route.
    pub fn link_bytes(&self, team: &TeamState) -> Option<u64> {
        (!self.is_staged_for_agent)
            .then(|| self.pattern.link_bytes(&self.rank_call(team), &team.layout, self.was_carrier))
    }

    /// What the share has last done, or `None` if no share is under way.
    #[inline]
    pub fn last_step(&self) -> Option<Step> {
        self.run.as_ref().map(|_| self.last_step)
    }

    /// Works on the share for a short time. `agent` is the result of the descriptor, if it has one. Returns the result of
    /// the whole request, once it has one.
    pub fn advance(&mut self, team: &TeamState, agent: Option<Result<()>>) -> Option<Result<()>> {
        let Some(run) = self.run.clone() else { return agent };
        let mut run = lock(&run);
        let step = match &agent {
            Some(Err(error)) => Err(error.clone()),
            None if lock(&team.running_since).is_none() => Ok(Step::AwaitsAgent),
            None => run.advance(TEST_BYTES).map_err(Error::Fault),
            Some(Ok(())) => {
                run.agent = AgentPart::Done;
                match run.advance(TEST_BYTES) {
                    // The agent has seen every post that the share needs, so the board is broken.
                    Ok(Step::AwaitsPost) => {
                        Err(Fault::Misuse { rank: team.rank, misuse: Misuse::Malformed }.into())
                    }
                    step => step.map_err(Error::Fault),
                }
            }
        };
        drop(run);
        match step {
            Ok(Step::Done) if agent.is_some() => {
                (self.run, self.hold) = (None, None);
                agent
            }
            Ok(step) => {
                self.last_step = if step == Step::Done { Step::AwaitsAgent } else { step };
                None
            }
            Err(error) => {
                self.fail(team, &error);
                Some(Err(error))
            }
        }
    }

    /// Ends the share, and fails the team unless it has failed already. The rank never leaves the lane, since the agent
    /// may still be using it.
    #[cold]
    fn fail(&mut self, team: &TeamState, error: &Error) {
        let fault = match error {
            Error::Fault(fault) => fault.clone(),
            _ => Fault::Aborted { rank: team.rank },
        };
        self.run.take().into_iter().for_each(|run| lock(&run).fail(&fault));
        self.hold.iter_mut().for_each(LaneHold::keep_for_ever);
        team.report_fault(&fault);
    }

    /// Ends the share of a request that is dropped. The result must be kept until the agent has finished.
    pub fn detach(&mut self, team: &TeamState) -> Option<Box<dyn Any + Send + Sync>> {
        let detached = self.run.take().map_or(Ok(()), |run| lock(&run).detach());
        if let Err(fault) = detached {
            self.fail(team, &fault.into());
        }
        self.hold.take().map(|hold| Box::new(hold) as _)
    }
}
