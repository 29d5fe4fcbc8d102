//! An ordered group of ranks, and the calls that it makes.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use outboard_engine::{Layout, schedule};
use outboard_proto::{DETACHED_CLOSE, Descriptor, Fault, Head, INLINE_BYTES, Opcode, TeamSpec};

use crate::context::ContextState;
use crate::core_use::CoreUse;
use crate::form::{self, SplitKey};
use crate::node_stage::NodeStage;
use crate::request_state::{RequestState, to_timeout_ms};
use crate::session::Session;
use crate::staging::BufferLifetime;
use crate::{
    Algorithm, Bootstrap, Buffers, Call, Collective, Context, DataType, Element, Failed, Op, Persistent,
    RawBuffer, RawBuffers, Request, Result, TeamOptions,
};

/// The state that a [`Team`] and its requests share. The team is closed when the last of them is dropped.
pub(crate) struct TeamState {
    pub session: Arc<Session>,
    pub context: Arc<ContextState>,
    pub handle: u32,
    pub rank: u32,
    pub layout: Layout,
    pub options: TeamOptions,
    pub timeout_ms: u32,
    pub closed: AtomicBool,
    pub aborted: OnceLock<Instant>,
    /// When the team was formed or last resumed, or `None` while it is quiesced.
    pub running_since: Mutex<Option<Instant>>,
    pub former_ranks: Option<Vec<usize>>,
    /// It is set while the team forms, if all ranks of this node want a node stage and can have one.
    pub node_stage: OnceLock<Arc<NodeStage>>,
    pub core_use: CoreUse,
}

impl TeamState {
    /// The state of `rank`, which has just been given `handle` for the team that `spec` describes.
    pub fn new(
        context: &Arc<ContextState>,
        session: Arc<Session>,
        options: &TeamOptions,
        spec: TeamSpec,
        rank: u32,
        handle: u32,
    ) -> Self {
        Self {
            session,
            context: context.clone(),
            handle,
            rank,
            layout: Layout::new(spec),
            options: options.clone(),
            timeout_ms: to_timeout_ms(options.timeout.unwrap_or(context.settings.timeout)),
            closed: false.into(),
            aborted: OnceLock::new(),
            running_since: Some(Instant::now()).into(),
            former_ranks: None,
            node_stage: OnceLock::new(),
            core_use: CoreUse::default(),
        }
    }

    /// Fails the team with a fault that this rank has met in the node stage, unless it has failed already.
    pub fn report_fault(&self, fault: &Fault) {
        self.post_detached(Opcode::Abort, fault.encode(&mut [0; INLINE_BYTES]));
    }

    /// Posts a close or an abort without waiting for it.
    fn post_detached(&self, opcode: Opcode, body: &[u8]) {
        self.post_detached_on(self.handle, &self.closed, opcode, body);
    }

    /// Aborts and closes another team of this session, for which no value has been made.
    pub fn abandon_handle(&self, handle: u32) {
        let closed = AtomicBool::new(false);
        self.post_detached_on(handle, &closed, Opcode::Abort, &[]);
        self.post_detached_on(handle, &closed, Opcode::Close, DETACHED_CLOSE);
    }

    fn post_detached_on(&self, handle: u32, closed: &AtomicBool, opcode: Opcode, body: &[u8]) {
        let descriptor =
            Descriptor::new(Head { opcode: opcode as u8, team: handle, ..Head::default() }, body);
        if !self.context.fork.is_forked_child() {
            let timeout = self.options.timeout.unwrap_or(self.context.settings.timeout);
            self.session.post_detached(descriptor, closed, timeout, || self.context.make_progress());
        }
    }

    /// Aborts the team. Operators see `reason` in place of the fault, unless it is empty.
    pub fn abort(&self, reason: &str) {
        if self.aborted.set(Instant::now()).is_ok() {
            self.post_detached(Opcode::Abort, &reason.as_bytes()[..reason.floor_char_boundary(INLINE_BYTES)]);
        }
    }
}

impl Drop for TeamState {
    fn drop(&mut self) {
        self.post_detached(Opcode::Close, DETACHED_CLOSE);
    }
}

/// An ordered group of ranks.
///
/// Any thread may use it, but every rank must make its calls in the same order. Up to 960 requests of a context
/// may be in flight, and they may be waited for in any order. Dropping the team closes it without waiting.
pub struct Team(pub(crate) Arc<TeamState>);

impl Team {
    /// This rank's number in the team.
    pub fn rank(&self) -> usize {
        self.0.rank as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.layout.ranks() as usize
    }

    /// The context in which the team was formed.
    pub fn context(&self) -> Context {
        Context(self.0.context.clone())
    }

    /// The number of nodes: the team's agents, or in the `host` and `thread` modes the ranks that run a driver.
    pub fn agents(&self) -> usize {
        self.0.layout.node_count() as usize
    }

    /// The name of the fabric, which is the network between the team's agents.
    pub fn fabric(&self) -> &str {
        &self.0.layout.spec().fabric
    }

    /// Whether the ranks of this node can do a part of the team's collectives themselves. That takes at least two ranks,
    /// which can share memory and none of which has chosen [`Combine::Agent`](crate::Combine::Agent).
    pub fn has_node_stage(&self) -> bool {
        self.0.node_stage.get().is_some()
    }

    /// Whether this rank would now ask for the ranks' route for a call whose longer buffer has `bytes`. This is for the MPI
    /// layer, which then does not copy the buffers for the agent.
    #[doc(hidden)]
    pub fn would_combine(&self, collective: Collective, bytes: u64, is_blocking: bool) -> bool {
        self.0.node_stage.get().is_some_and(|stage| stage.wants_ranks(collective, bytes, is_blocking))
    }

    /// How the ranks that formed the team and their agents shared cores at that time. This is for the MPI layer.
    #[doc(hidden)]
    pub fn core_use(&self) -> CoreUse {
        self.0.core_use
    }

    /// The team's nodes and tuning table. This is for `outboard tune` and `outboard compare`.
    #[doc(hidden)]
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The smallest size in bytes at which offloading is worthwhile, if the site's tuning file gives one.
    pub fn offload_from_bytes(&self) -> Option<u64> {
        self.0.layout.spec().tuning.offload_from_bytes
    }

    /// The algorithm that `call` would use. `bytes` is the size of the vector, or of one rank's block if the collective
    /// has blocks.
    pub fn algorithm(&self, call: Call<'_>, dtype: DataType, bytes: u64) -> Result<Algorithm> {
        let signature = call.signature(dtype, bytes);
        schedule::validate(&signature, self.0.layout.ranks())?;
        Ok(schedule::plan(&signature, &self.0.layout).algorithm)
    }

    /// Posts any collective. The request owns `buffers` until it is waited for.
    #[inline]
    pub fn post<B: Buffers>(&self, call: Call<'_>, buffers: B) -> Result<Request<B>, Failed<B>> {
        self.own(&call, buffers, RequestState::start)
    }

    /// Sets up a collective that can be started many times. Setting up is local, and involves no other rank.
    pub fn persistent<B: Buffers>(&self, call: Call<'_>, buffers: B) -> Result<Persistent<B>, Failed<B>> {
        self.own(&call, buffers, |_| Ok(())).map(Persistent)
    }

    #[inline]
    fn own<B: Buffers>(
        &self,
        call: &Call<'_>,
        mut buffers: B,
        then: impl FnOnce(&mut RequestState) -> Result<()>,
    ) -> Result<Request<B>, Failed<B>> {
        let (dtype, raw) = buffers.raw();
        // SAFETY: the request owns the buffers, and gives them up only once it is released. Passing the request to
        // `mem::forget` leaks them.
        let prepared =
            unsafe { RequestState::prepare(&self.0, call, dtype, raw, BufferLifetime::UntilReleased) };
        match prepared.and_then(|mut state| then(&mut state).map(|()| state)) {
            Ok(state) => Ok(Request::new(state, buffers)),
            Err(error) => Err(Failed::released(error, buffers)),
        }
    }

    /// Posts a collective on memory that the caller still owns.
    ///
    /// # Safety
    /// The input must stay readable and unchanged, and the output writable and untouched, until the request
    /// [is released](Request::is_released). If the request is dropped before that, the agent may
    /// use the memory for ever.
    #[inline]
    pub unsafe fn post_raw(
        &self,
        call: Call<'_>,
        dtype: DataType,
        buffers: RawBuffers,
    ) -> Result<Request<()>> {
        // SAFETY: the caller's promise.
        let mut persistent = unsafe { self.persistent_raw(call, dtype, buffers) }?;
        persistent.start().map(|()| persistent.0)
    }

    /// Sets up a persistent collective on memory that the caller still owns.
    ///
    /// # Safety
    /// The memory must stay valid until the request is dropped, and the rules of
    /// [`post_raw`](Self::post_raw) apply to each start.
    #[inline]
    pub unsafe fn persistent_raw(
        &self,
        call: Call<'_>,
        dtype: DataType,
        buffers: RawBuffers,
    ) -> Result<Persistent<()>> {
        // SAFETY: the caller's promise.
        let state =
            unsafe { RequestState::prepare(&self.0, &call, dtype, buffers, BufferLifetime::UntilReleased) }?;
        Ok(Persistent(Request::new(state, ())))
    }

    /// Runs any collective from `input` to `output`, and waits.
    ///
    /// A borrowed slice must be returned to the caller even if the agent has stopped answering, so whatever the
    /// agent needs of it is copied through library memory. Post a [`Buffer`](crate::Buffer) to avoid the copy.
    pub fn run<T: Element>(&self, call: Call<'_>, input: &[T], output: &mut [T]) -> Result<()> {
        let input = RawBuffer::plain(input.as_ptr().cast(), size_of_val(input));
        self.run_borrowed(&call, T::TYPE, RawBuffers::Two(input, writable(output)))
    }

    /// Runs any collective in place, and waits.
    pub fn run_in_place<T: Element>(&self, call: Call<'_>, elements: &mut [T]) -> Result<()> {
        self.run_borrowed(&call, T::TYPE, RawBuffers::One(writable(elements)))
    }

    fn run_borrowed(&self, call: &Call<'_>, dtype: DataType, buffers: RawBuffers) -> Result<()> {
        // SAFETY: the callers borrow the memory until this returns, and the request ends here.
        let mut state =
            unsafe { RequestState::prepare(&self.0, call, dtype, buffers, BufferLifetime::UntilReturn) }?;
        state.start()?;
        Ok(Request::new(state, ()).wait()?)
    }

    /// Posts an allreduce: in place on one buffer, or from the first of a pair to the second.
    #[inline]
    pub fn iallreduce<B: Buffers>(&self, buffers: B, op: Op) -> Result<Request<B>, Failed<B>> {
        self.post(Call::allreduce(op), buffers)
    }

    /// Posts a broadcast.
    #[inline]
    pub fn ibcast<M: crate::Memory>(&self, buffer: M, root: usize) -> Result<Request<M>, Failed<M>> {
        self.post(Call::bcast(root), buffer)
    }

    /// Runs an allreduce in place, and waits.
    pub fn allreduce<T: Element>(&self, elements: &mut [T], op: Op) -> Result<()> {
        self.run_in_place(Call::allreduce(op), elements)
    }

    /// Runs a broadcast, and waits.
    pub fn bcast<T: Element>(&self, elements: &mut [T], root: usize) -> Result<()> {
        self.run_in_place(Call::bcast(root), elements)
    }

    /// Waits until every rank has entered the barrier.
    pub fn barrier(&self) -> Result<()> {
        self.run_in_place::<u8>(Call::new(Collective::Barrier), &mut [])
    }

    /// Forms a team of the ranks that give the same `color`, ordered by `key` and then by rank. Every rank calls
    /// it, and one that gives no color gets no team.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Team>> {
        form::form(
            &self.0.context,
            &mut ParentTeam(self),
            &self.0.options,
            color.map(|color| SplitKey { color, key }),
        )
    }

    /// Forms another team of the same ranks. The new team has its own order of calls, independent of this team's.
    pub fn dup(&self) -> Result<Team> {
        Ok(self.split(Some(0), 0)?.expect("a rank with a color gets a team"))
    }

    /// Fails the team on every rank. It returns at once, and this rank's requests fail promptly even if its agent
    /// does not answer.
    pub fn abort(&self) {
        self.0.abort("");
    }

    /// Waits until every rank has closed the team, and returns an error if the team has failed. A rank whose own
    /// requests all succeeded may learn only here that the ranks' calls did not match.
    pub fn close(self) -> Result<()> {
        RequestState::run_team_request(&self.0, Opcode::Close, self.0.timeout_ms, &[], &mut [])
    }
}

fn writable<T: Element>(elements: &mut [T]) -> RawBuffer {
    let bytes = size_of_val(elements);
    RawBuffer::plain(elements.as_mut_ptr().cast(), bytes)
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

/// Uses a team as the bootstrap of the teams that are split from it.
struct ParentTeam<'a>(&'a Team);

impl Bootstrap for ParentTeam<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.0.run(Call::new(Collective::Allgather), mine, all)?)
    }
}
