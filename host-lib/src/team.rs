//! An ordered group of ranks, and the calls that it makes.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use outboard_engine::{Layout, schedule};
use outboard_proto::{Descriptor, Head, Opcode, TeamSpec};

use crate::context::ContextState;
use crate::form::{self, Seat};
use crate::operation::{Operation, to_timeout_ms};
use crate::session::{Orphan, Session};
use crate::staging::Loan;
use crate::{
    Algorithm, Bootstrap, Buffers, Call, Collective, Context, DataType, Element, Failed, Op, Persistent,
    RawBuffer, RawBuffers, Request, Result, TeamOptions,
};

/// What a team's handle and its requests share. The team closes when the last of them goes.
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
    /// When it formed or was last resumed. `None` while it is quiesced.
    pub running_since: Mutex<Option<Instant>>,
    pub former_ranks: Option<Vec<usize>>,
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
        }
    }

    /// Posts a request that nobody will wait for. If the link has ended, so has the team.
    fn tell(&self, opcode: Opcode) {
        let mut descriptor =
            Descriptor::new(Head { opcode: opcode as u8, team: self.handle, ..Head::default() }, &[]);
        if !self.context.fork.is_forked_child()
            && let Ok(ticket) = self.session.post(&mut descriptor, &self.closed)
        {
            self.session.adopt(Orphan { ticket, held: Default::default(), owned: None, patience: None });
            self.context.lend_a_turn();
        }
    }
}

impl Drop for TeamState {
    fn drop(&mut self) {
        self.tell(Opcode::Close);
    }
}

/// An ordered group of ranks.
///
/// Any thread may use it, but every rank must make its calls in the same order. Up to 960 requests of a context
/// may be in flight, and they may be waited for in any order. Dropping the team closes it without waiting.
pub struct Team(pub(crate) Arc<TeamState>);

impl Team {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.rank as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.layout.ranks() as usize
    }

    /// The context that it was formed in.
    pub fn context(&self) -> Context {
        Context(self.0.context.clone())
    }

    /// The number of agents, or of the ranks that stand in for them in the `host` and `thread` modes.
    pub fn agents(&self) -> usize {
        self.0.layout.vertices() as usize
    }

    /// The name of its fabric.
    pub fn fabric(&self) -> &str {
        &self.0.layout.spec().fabric
    }

    /// For `outboard tune` and `compare`: its agents and its table.
    #[doc(hidden)]
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The size from which offloading pays, if the site's tuning file says.
    pub fn offload_from_bytes(&self) -> Option<u64> {
        self.0.layout.spec().tuning.offload_from_bytes
    }

    /// The algorithm that `call` uses for a vector, or for each rank's block, of `bytes`.
    pub fn algorithm(&self, call: Call<'_>, dtype: DataType, bytes: u64) -> Result<Algorithm> {
        let signature = call.signature(dtype, bytes);
        schedule::validate(&signature, self.0.layout.ranks())?;
        Ok(schedule::plan(&signature, &self.0.layout).algorithm)
    }

    /// Posts any collective. The request owns `buffers` until it is waited for.
    #[inline]
    pub fn post<B: Buffers>(&self, call: Call<'_>, buffers: B) -> Result<Request<B>, Failed<B>> {
        self.own(&call, buffers, Operation::start)
    }

    /// Sets a collective up, to be started many times. That concerns only this rank.
    pub fn persistent<B: Buffers>(&self, call: Call<'_>, buffers: B) -> Result<Persistent<B>, Failed<B>> {
        self.own(&call, buffers, |_| Ok(())).map(Persistent)
    }

    #[inline]
    fn own<B: Buffers>(
        &self,
        call: &Call<'_>,
        mut buffers: B,
        then: impl FnOnce(&mut Operation) -> Result<()>,
    ) -> Result<Request<B>, Failed<B>> {
        let (dtype, raw) = buffers.raw();
        // SAFETY: the request owns the buffers, and gives them up only once it is released. If it is forgotten
        // they are leaked.
        let prepared = unsafe { Operation::prepare(&self.0, call, dtype, raw, Loan::UntilReleased) };
        match prepared.and_then(|mut operation| then(&mut operation).map(|()| operation)) {
            Ok(operation) => Ok(Request::new(operation, buffers)),
            Err(error) => Err(Failed::released(error, buffers)),
        }
    }

    /// Posts a collective on memory that the caller goes on owning.
    ///
    /// # Safety
    /// The input must stay readable and unchanged, and the output writable and untouched, until the request
    /// [is released](Request::is_released). A request that is dropped before that never is.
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

    /// Sets a collective up on memory that the caller goes on owning.
    ///
    /// # Safety
    /// The memory must stay valid until the request is dropped, and each start is bound as by
    /// [`post_raw`](Self::post_raw).
    #[inline]
    pub unsafe fn persistent_raw(
        &self,
        call: Call<'_>,
        dtype: DataType,
        buffers: RawBuffers,
    ) -> Result<Persistent<()>> {
        // SAFETY: the caller's promise.
        let operation = unsafe { Operation::prepare(&self.0, &call, dtype, buffers, Loan::UntilReleased) }?;
        Ok(Persistent(Request::new(operation, ())))
    }

    /// Runs any collective from `input` to `output`, and waits.
    ///
    /// A borrowed slice must come back even if the agent has stopped answering, so the blocking forms copy through
    /// library memory. Post a [`Buffer`](crate::Buffer) to avoid that.
    pub fn run<T: Element>(&self, call: Call<'_>, input: &[T], output: &mut [T]) -> Result<()> {
        let input = RawBuffer::plain(input.as_ptr().cast(), size_of_val(input));
        self.run_borrowed(&call, T::TYPE, RawBuffers::Two(input, writable(output)))
    }

    /// Runs any collective in place, and waits.
    pub fn run_in_place<T: Element>(&self, call: Call<'_>, elements: &mut [T]) -> Result<()> {
        self.run_borrowed(&call, T::TYPE, RawBuffers::One(writable(elements)))
    }

    fn run_borrowed(&self, call: &Call<'_>, dtype: DataType, buffers: RawBuffers) -> Result<()> {
        // SAFETY: the callers borrow the memory until this returns, and the operation ends here.
        let mut operation = unsafe { Operation::prepare(&self.0, call, dtype, buffers, Loan::UntilReturn) }?;
        operation.start()?;
        Ok(Request::new(operation, ()).wait()?)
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

    /// Waits until every rank has entered.
    pub fn barrier(&self) -> Result<()> {
        self.run_in_place::<u8>(Call::new(Collective::Barrier), &mut [])
    }

    /// Forms a team of the ranks that give the same `color`, ordered by `key` and then by rank. Every rank calls
    /// it, and one that gives no color gets no team.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Team>> {
        form::form(
            &self.0.context,
            &mut Parent(self),
            &self.0.options,
            color.map(|color| Seat { color, key }),
        )
    }

    /// Forms another team of the same ranks, whose calls are ordered apart from this one's.
    pub fn dup(&self) -> Result<Team> {
        Ok(self.split(Some(0), 0)?.expect("a rank with a color gets a team"))
    }

    /// Fails the team on every rank. It returns at once, and this rank's requests fail promptly even if its agent
    /// does not answer.
    pub fn abort(&self) {
        if self.0.aborted.set(Instant::now()).is_ok() {
            self.0.tell(Opcode::Abort);
        }
    }

    /// Waits until every rank has closed the team. It fails if the team has, so it is where a rank whose own parts
    /// all succeeded learns that the calls did not match.
    pub fn close(self) -> Result<()> {
        Operation::ask(&self.0, Opcode::Close, self.0.timeout_ms, &[], &mut [])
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

/// A team as the bootstrap of its children.
struct Parent<'a>(&'a Team);

impl Bootstrap for Parent<'_> {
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
