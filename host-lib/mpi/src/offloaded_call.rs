//! One offloaded collective, from its arguments to its result.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard::{Call, Collective, Error, Persistent, RawBuffers};
use outboard_mpi_formats::Form;

use crate::abi::{MPI, PMPI_Abort};
use crate::agent_buffer::AgentBuffer;
use crate::communicator::Communicator;
use crate::errors::{MpiError, code_for};
use crate::layer::Layer;
use crate::offload_plan::OffloadPlan;
use crate::print_message;
use crate::stall::StallWatch;
use crate::teams::TeamLease;
use crate::waiter::Waiter;

/// How long after a failure the agent may take to release the caller's memory.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// After waiting this long for a free request slot, the rank prints what it is waiting for.
const SLOT_WARNING_DELAY: Duration = Duration::from_secs(10);

pub struct OffloadedCall {
    /// This field is dropped before the operands that the request uses.
    request: Persistent<()>,
    /// `None` for an in-place call, which has only the output.
    input: Option<AgentBuffer>,
    output: AgentBuffer,
    lease: Arc<TeamLease>,
    communicator: Arc<Communicator>,
    /// The result of the last start, once its output has been delivered.
    result: Option<Result<(), c_int>>,
    pub collective: Collective,
    stall_watch: StallWatch,
    is_overlapped: bool,
}

// SAFETY: its pointers are to memory that the application keeps valid for the request, whichever thread
// completes it.
unsafe impl Send for OffloadedCall {}

impl OffloadedCall {
    /// # Safety
    /// The application must keep the plan's memory valid and leave it alone, as MPI requires, from each start until
    /// [`poll`](Self::poll) has a result. The call must not be dropped during that time.
    #[inline]
    pub unsafe fn new(
        plan: &OffloadPlan,
        lease: Arc<TeamLease>,
        communicator: &Arc<Communicator>,
    ) -> Result<Self, MpiError> {
        let prepare = || {
            let (input, output) = plan.agent_buffers(lease.team())?;
            let call = Call::new(plan.collective)
                .op(plan.op)
                .root(plan.root)
                .blocking(plan.form == Form::Blocking)
                .output_blocks(output.blocks());
            let (call, buffers) = match &input {
                Some(input) => (
                    call.input_blocks(input.blocks()),
                    RawBuffers::Two(input.raw_buffer(), output.raw_buffer()),
                ),
                None => (call, RawBuffers::One(output.raw_buffer())),
            };
            // SAFETY: the caller's promise, and the copies are dropped after the request.
            let request = unsafe { lease.team().persistent_raw(call, plan.dtype, buffers) };
            Ok::<_, String>((request.map_err(|error| error.to_string())?, input, output))
        };
        match prepare() {
            Ok((request, input, output)) => Ok(Self {
                request,
                input,
                output,
                lease,
                communicator: communicator.clone(),
                result: Some(Ok(())),
                collective: plan.collective,
                stall_watch: StallWatch::new(plan),
                is_overlapped: plan.is_overlapped,
            }),
            Err(message) => {
                lease.fail();
                Err(MpiError { comm: communicator.error_comm(), code: code_for(&message) })
            }
        }
    }

    pub fn failure(&self, code: c_int) -> MpiError {
        MpiError { comm: self.communicator.error_comm(), code }
    }

    /// Packs the input and posts the collective. The previous start must already have its result.
    #[inline]
    pub fn start(&mut self, layer: &Layer) -> Result<(), MpiError> {
        // SAFETY: the promise to `new`, and nothing is running.
        let packed = unsafe { self.input.as_ref().unwrap_or(&self.output).pack(layer.only_self) };
        let started = packed.and_then(|()| {
            let started = match self.request.start() {
                Err(Error::TooManyRequests { limit }) => self.start_when_a_slot_is_free(layer, limit),
                started => started,
            };
            started
                .inspect_err(|error| self.lease.note_failure(layer, error))
                .map_err(|error| error.to_string())
        });
        if self.is_overlapped && layer.policy.core_use.ranks_per_core > 1 {
            // A rank that shares this core could otherwise not post until this one had done its computing.
            self.request.yield_core();
        }
        self.stall_watch.restart();
        self.result = started.is_err().then_some(Ok(()));
        started.map_err(|message| self.refuse(&message))
    }

    /// Fails a call that this rank cannot post. It aborts the team, because the other ranks may have posted the call.
    #[cold]
    pub fn refuse(&self, message: &str) -> MpiError {
        self.lease.fail();
        self.failure(code_for(message))
    }

    /// Waits for a free request slot, and then posts. The call cannot go to MPI instead, because the other ranks may
    /// have offloaded it.
    #[cold]
    fn start_when_a_slot_is_free(&mut self, layer: &Layer, limit: usize) -> outboard::Result<()> {
        let (mut waiter, mut since) = (Waiter::new(layer), Some(Instant::now()));
        loop {
            layer.requests.collect_finished();
            match self.request.start() {
                Err(Error::TooManyRequests { .. }) => {
                    waiter.progress_mpi().into_iter().for_each(std::thread::sleep)
                }
                started => return started,
            }
            if since.take_if(|since| since.elapsed() > SLOT_WARNING_DELAY).is_some() {
                print_message(format!(
                    "rank {} has {limit} collectives in flight, and waits for one to finish before it posts another; \
                     if the program hangs here, offload fewer calls (OUTBOARD_MPI_RULES)",
                    MPI.world.rank()
                ));
            }
        }
    }

    /// Whether the last start has its result, so that the agent has finished with the call's memory.
    pub fn has_result(&self) -> bool {
        self.result.is_some()
    }

    /// Frees the request's slot at the agent if the request has finished. It makes no call to MPI.
    pub fn collect(&mut self) {
        let _ = self.request.test();
    }

    /// Returns the result, once the output is in place and the agent has finished with the caller's memory.
    #[inline]
    pub fn poll(&mut self, layer: &Layer) -> Option<Result<(), MpiError>> {
        if self.result.is_none() {
            let outcome = match self.request.test() {
                Ok(false) => {
                    self.stall_watch.note_poll(layer, self.lease.team(), self.lease.members());
                    return None;
                }
                // SAFETY: the promise to `new`, and the agent has finished.
                Ok(true) => unsafe { self.output.unpack(layer.only_self) },
                Err(error) => Err(self.release_after(layer, &error)),
            };
            self.result = Some(outcome.map_err(|message| code_for(&message)));
        }
        self.result.map(|result| result.map_err(|code| self.failure(code)))
    }

    /// Waits until the agent has released the caller's memory after `error`, and returns the error's message. MPI has
    /// no way to report an error while buffers are still in use, so the job is aborted if the wait times out.
    #[cold]
    fn release_after(&mut self, layer: &Layer, error: &Error) -> String {
        self.lease.note_failure(layer, error);
        let since = Instant::now();
        while !self.request.is_released() {
            if since.elapsed() > RELEASE_TIMEOUT {
                print_message(format!(
                    "{error}; it may still write to this rank's buffers, so the job cannot go on"
                ));
                PMPI_Abort(MPI.world, 1);
                std::process::abort();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        error.to_string()
    }

    /// Sleeps until the request has finished, for at most `time`.
    pub fn sleep(&mut self, time: Duration) {
        let _ = self.request.wait_timeout(time);
    }

    /// Tells the library that the program has begun to wait. It could not tell that from the polls, because MPI may give
    /// the core away between two of them.
    #[inline]
    pub fn note_wait(&mut self) {
        self.request.note_wait();
    }

    #[inline]
    pub fn wait(&mut self, layer: &Layer) -> Result<(), MpiError> {
        self.note_wait();
        let mut waiter = Waiter::new(layer);
        loop {
            if let Some(result) = self.poll(layer) {
                return result;
            } else if let Some(time) = waiter.progress_mpi() {
                self.sleep(time);
            }
        }
    }
}
