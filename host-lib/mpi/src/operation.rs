//! One offloaded collective, from its arguments to its result.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard::{Call, Collective, DataType, Error, Op, Persistent, RawBuffers};

use crate::abi::{MPI, PMPI_Abort};
use crate::area::Area;
use crate::arguments::{Flow, Operand};
use crate::communicator::Communicator;
use crate::errors::{Failure, code_for};
use crate::layer::Layer;
use crate::pace::Pace;
use crate::say;
use crate::teams::Lease;

/// How long after a failure the agent may take to let go of the caller's memory.
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);
/// After this long without room for a request, the user is told what the rank is waiting for.
const ROOM_PATIENCE: Duration = Duration::from_secs(10);

/// A call that all ranks have chosen to offload.
pub struct Plan {
    pub collective: Collective,
    pub flow: Flow,
    pub dtype: DataType,
    pub op: Op,
    pub root: usize,
}

pub struct Operation {
    /// Dropped before the areas that it names.
    request: Persistent<()>,
    /// In place, there is only the output.
    input: Option<Area>,
    output: Area,
    lease: Arc<Lease>,
    communicator: Arc<Communicator>,
    /// Of the last start, once its output is delivered.
    result: Option<Result<(), c_int>>,
}

// SAFETY: its pointers name memory that the application has lent to the request, whichever thread completes it.
unsafe impl Send for Operation {}

/// The input, unless it is the output too, and the output.
#[inline]
fn areas(flow: &Flow, dtype: DataType) -> Result<(Option<Area>, Area), String> {
    let area = |operand: &Option<Operand>| {
        operand.as_ref().map_or(Ok(Area::EMPTY), |operand| Area::new(operand, dtype))
    };
    match flow {
        Flow::InPlace(operand) => Ok((None, Area::new(operand, dtype)?)),
        // The send buffer may be read-only, so the block is not written onto itself.
        Flow::KeepsOwn(operand) => {
            Ok((Some(Area::new(operand, dtype)?), Area::spare(operand.own_bytes() as usize)?))
        }
        Flow::Apart { input, output } => match ((input, area(input)?), (output, area(output)?)) {
            ((Some(input), from), (Some(output), to)) if from.overlaps(&to) => {
                Ok(match from.bytes < to.bytes {
                    true => (Some(Area::packed(input, dtype)?), to),
                    false => (Some(from), Area::packed(output, dtype)?),
                })
            }
            ((_, from), (_, to)) => Ok((Some(from), to)),
        },
    }
}

impl Operation {
    /// # Safety
    /// The plan's memory must be lent as MPI lends it: from each start until [`poll`](Self::poll) has a result. The
    /// operation must not be dropped in between.
    #[inline]
    pub unsafe fn new(
        plan: &Plan,
        lease: Arc<Lease>,
        communicator: &Arc<Communicator>,
    ) -> Result<Self, Failure> {
        let prepare = || {
            let (input, output) = areas(&plan.flow, plan.dtype)?;
            let call = Call::new(plan.collective).op(plan.op).root(plan.root).output_blocks(output.blocks());
            let (call, buffers) = match &input {
                Some(input) => {
                    (call.input_blocks(input.blocks()), RawBuffers::Two(input.name(), output.name()))
                }
                None => (call, RawBuffers::One(output.name())),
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
            }),
            Err(message) => {
                lease.fail();
                Err(Failure { comm: communicator.error_comm(), code: code_for(&message) })
            }
        }
    }

    pub fn failure(&self, code: c_int) -> Failure {
        Failure { comm: self.communicator.error_comm(), code }
    }

    /// Posts it. The last start must have its result.
    #[inline]
    pub fn start(&mut self, layer: &Layer) -> Result<(), Failure> {
        // SAFETY: the promise to `new`, and nothing is running.
        let packed = unsafe { self.input.as_ref().unwrap_or(&self.output).pack(layer.only_self) };
        let started = packed.and_then(|()| {
            let started = match self.request.start() {
                Err(Error::TooManyRequests { limit }) => self.start_when_there_is_room(layer, limit),
                started => started,
            };
            started.map_err(|error| error.to_string())
        });
        self.result = started.is_err().then_some(Ok(()));
        started.map_err(|message| self.refuse(&message))
    }

    /// Fails a call that the other ranks have posted and this one cannot.
    #[cold]
    pub fn refuse(&self, message: &str) -> Failure {
        self.lease.fail();
        self.failure(code_for(message))
    }

    /// The other ranks may have room, so the call cannot go to MPI instead.
    #[cold]
    fn start_when_there_is_room(&mut self, layer: &Layer, limit: usize) -> outboard::Result<()> {
        let (mut pace, mut since) = (Pace::new(layer), Some(Instant::now()));
        loop {
            layer.requests.collect_finished();
            match self.request.start() {
                Err(Error::TooManyRequests { .. }) => pace.turn().into_iter().for_each(std::thread::sleep),
                started => return started,
            }
            if since.take_if(|since| since.elapsed() > ROOM_PATIENCE).is_some() {
                say(format!(
                    "rank {} has {limit} collectives in flight, and waits for one to finish before it posts another; \
                     if the program hangs here, raise OUTBOARD_MPI_MIN_BYTES",
                    MPI.world.rank()
                ));
            }
        }
    }

    /// Frees its place at the agent if it has finished. It makes no call to MPI.
    pub fn collect(&mut self) {
        let _ = self.request.test();
    }

    /// The result, once the output is in place and the agent is done with the caller's memory.
    #[inline]
    pub fn poll(&mut self, layer: &Layer) -> Option<Result<(), Failure>> {
        if self.result.is_none() {
            let outcome = match self.request.test() {
                Ok(false) => return None,
                // SAFETY: the promise to `new`, and the agent has finished.
                Ok(true) => unsafe { self.output.unpack(layer.only_self) },
                Err(error) => Err(self.release_after(&error)),
            };
            self.result = Some(outcome.map_err(|message| code_for(&message)));
        }
        self.result.map(|result| result.map_err(|code| self.failure(code)))
    }

    /// MPI has no way to report an error and keep the buffers, so the job ends if the agent will not let go of them.
    #[cold]
    fn release_after(&mut self, error: &Error) -> String {
        self.lease.note_failure();
        let since = Instant::now();
        while !self.request.is_released() {
            if since.elapsed() > RELEASE_PATIENCE {
                say(format!("{error}; it may still write to this rank's buffers, so the job cannot go on"));
                PMPI_Abort(MPI.world, 1);
                std::process::abort();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        error.to_string()
    }

    /// Sleeps until it has finished, for at most `time`.
    pub fn nap(&mut self, time: Duration) {
        let _ = self.request.wait_timeout(time);
    }

    #[inline]
    pub fn wait(&mut self, layer: &Layer) -> Result<(), Failure> {
        let mut pace = Pace::new(layer);
        loop {
            if let Some(result) = self.poll(layer) {
                return result;
            } else if let Some(time) = pace.turn() {
                self.nap(time);
            }
        }
    }
}
