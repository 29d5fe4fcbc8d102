//! Reads and writes the pool and the requests' buffers. This is all the `unsafe` code of the driver.
//!
//! Every span here comes from [`DriverMemory`], which checks its bounds. It is used in one of two ways.
//!
//! - Work that ends before the call returns borrows the [`DriverMemory`], so the compiler checks that its memory
//!   stays mapped.
//! - Work that is left with a worker, a link or a fabric relies on *the engine's guarantee*: until the work request
//!   has been reported or cancelled, the engine does not complete a request whose buffer it names, and does not reuse
//!   its pool slots. On the direct path it also waits for the fence. The simulator checks that at every access.
//!   `Io` drops the workers, links and fabrics before the memory.
//!
//! A client can write to its own buffers at any time, so no reference to them is ever formed.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use arrayvec::ArrayVec;
use outboard_engine::{MAX_OUTPUTS, Outcome, Place, Space, WorkRequestId};
use outboard_kernels::{Isa, MAX_INPUTS, Reduction};
use outboard_proto::{BufferRef, Header, RemoteDescriptor};
use outboard_transport::fabric::{DirectPath, EndpointId, Fabric};
use outboard_transport::link::{AgentEnd, Direction, ProcessMemory};
use outboard_transport::{MemoryHandle, Span};

use super::{DriverMemory, ResolvedPlace};
use crate::process_copies::ProcessCopies;
use crate::workers::Workers;

/// Who can make a copy.
pub(crate) enum CopyPlan<'a> {
    Cpu(CpuJob<'a>),
    Device(DeviceCopy),
    /// Neither place is local, so the fabric's adapter copies on the direct path.
    Loopback,
}

impl DriverMemory {
    /// Copies from a local place.
    #[inline]
    pub fn read(&self, from: Place, into: &mut [u8]) {
        let from = self.resolve_local(from, into.len());
        // SAFETY: `from` is as long as `into`, and stays mapped while `self` is borrowed.
        unsafe { ptr::copy(from.start(), into.as_mut_ptr(), into.len()) }
    }

    /// Copies to a local place.
    #[inline]
    pub fn write(&self, to: Place, bytes: &[u8]) {
        let to = self.resolve_local(to, bytes.len());
        // SAFETY: `to` is as long as `bytes`, and stays mapped while `self` is borrowed.
        unsafe { ptr::copy(bytes.as_ptr(), to.start(), bytes.len()) }
    }

    /// Prepares a copy between two places.
    #[inline]
    pub fn plan_copy(&self, from: Place, to: Place, bytes: usize) -> CopyPlan<'_> {
        use ResolvedPlace::{Local, Remote};
        let on_cpu = |work| CopyPlan::Cpu(CpuJob { work, memory: PhantomData });
        let with_remote = |client, handle: &MemoryHandle, offset, direction, local, space| {
            if let Some(memory) = handle.process_memory() {
                return on_cpu(CpuWork::ProcessCopy { memory: memory.clone(), direction, offset, local });
            }
            assert_eq!(space, Space::Pool, "the engine stages what a link cannot reach");
            let host = handle.name().slice(offset, bytes as u64);
            CopyPlan::Device(DeviceCopy { client, direction, host, slot: local })
        };
        match (self.resolve(from, bytes), self.resolve(to, bytes)) {
            (Local(_), Local(_)) if self.is_non_temporal(to) => {
                CopyPlan::Cpu(self.plan_reduction(&Reduction::COPY, &[from], &[to], bytes))
            }
            (Local(from), Local(to)) => on_cpu(CpuWork::Copy { from, to }),
            (Remote { client, handle, offset }, Local(local)) => {
                with_remote(client, handle, offset, Direction::Fetch, local, to.space)
            }
            (Local(local), Remote { client, handle, offset }) => {
                with_remote(client, handle, offset, Direction::Store, local, from.space)
            }
            (Remote { .. }, Remote { .. }) => CopyPlan::Loopback,
        }
    }

    /// Prepares a reduction of `elements` elements between local places.
    // It is always inlined so that the job is built where it runs, and is not copied there.
    #[inline(always)]
    pub fn plan_reduction(
        &self,
        how: &Reduction,
        inputs: &[Place],
        outputs: &[Place],
        elements: usize,
    ) -> CpuJob<'_> {
        let input = |(index, &place)| self.resolve_local(place, elements * how.input_bytes(index));
        let output = |&place| self.resolve_local(place, elements * how.output_bytes());
        let work = CpuWork::Reduce(KernelCall {
            how: *how,
            is_non_temporal: how.finish.is_some() && outputs.iter().all(|&place| self.is_non_temporal(place)),
            inputs: ArrayVec::new(),
            outputs: ArrayVec::new(),
            elements,
        });
        let mut job = CpuJob { work, memory: PhantomData };
        let CpuWork::Reduce(call) = &mut job.work else { unreachable!("the job is a reduction") };
        inputs.iter().enumerate().for_each(|place| call.inputs.push(input(place)));
        outputs.iter().for_each(|place| call.outputs.push(output(place)));
        job
    }

    /// Posts a receive for a put from `peer`, and returns the remote descriptor that the peer needs for it.
    #[inline]
    pub fn post_receive(
        &self,
        fabric: &mut dyn Fabric,
        peer: EndpointId,
        work_id: WorkRequestId,
        into: Place,
        bytes: usize,
    ) -> RemoteDescriptor {
        let into = self.keyed_range(Some(fabric.pool()), into, bytes);
        // SAFETY: by the engine's guarantee, the place stays until the receive completes, is cancelled or is lost.
        unsafe { fabric.post_receive(peer, work_id, into) }
    }

    /// Starts a put to `peer`.
    #[inline]
    pub fn put(
        &self,
        fabric: &mut dyn Fabric,
        peer: EndpointId,
        work_id: WorkRequestId,
        header: &Header,
        from: Place,
    ) {
        let from = self.keyed_range(Some(fabric.pool()), from, header.bytes as usize);
        // SAFETY: by the engine's guarantee, the place stays until the put completes, is cancelled or is lost.
        unsafe { fabric.put(peer, work_id, header, from) }
    }

    /// Starts a copy from the first of two buffers to the second, over the loopback of the team with the id `team`.
    pub fn copy_direct(
        &self,
        path: &mut dyn DirectPath,
        team: u64,
        work_id: WorkRequestId,
        ends: [Place; 2],
        bytes: usize,
    ) {
        let [from, to] = ends.map(|place| self.keyed_range(None, place, bytes));
        // SAFETY: by the engine's guarantee, both places stay until the copy is reported.
        unsafe { path.copy(team, work_id, from, to) }
    }
}

/// A copy between host memory and a pool slot, which the device of a client's link makes.
pub(crate) struct DeviceCopy {
    pub client: usize,
    direction: Direction,
    host: BufferRef,
    slot: Span,
}

impl DeviceCopy {
    #[inline]
    pub fn start(self, link: &mut dyn AgentEnd, work_id: WorkRequestId) {
        // SAFETY: the slot lies in the pool, and by the engine's guarantee is left alone until the copy is reported.
        unsafe { link.start_copy(self.direction, self.host, self.slot, work_id) }
    }
}

/// A copy or a reduction for a CPU. Its borrow of the [`DriverMemory`] keeps the memory that it names mapped.
pub(crate) struct CpuJob<'a> {
    work: CpuWork,
    memory: PhantomData<&'a DriverMemory>,
}

impl CpuJob<'_> {
    /// Runs the job on this thread.
    #[inline]
    pub fn run(&self) -> Outcome {
        // SAFETY: the job borrows the memory that its spans were resolved in.
        unsafe { self.work.run() }
    }

    /// Starts the job for the engine's work request `work_id`: on a worker if one takes it, and otherwise here.
    // It is always inlined so that a job that runs here is not copied first.
    #[inline(always)]
    pub fn start(self, work_id: WorkRequestId, workers: &mut Workers) -> Outcome {
        if !workers.takes(self.work.bytes()) {
            return self.run();
        }
        workers.submit(QueuedJob { work_id, work: self.work, blocks_on: None });
        Outcome::Pending
    }

    /// Whether the job copies a client's plain memory, and so blocks while the kernel pages that in.
    #[inline]
    pub fn may_block(&self) -> bool {
        matches!(self.work, CpuWork::ProcessCopy { .. })
    }

    /// Starts a job that may block on a client's memory, without running it here.
    pub fn defer(
        self,
        work_id: WorkRequestId,
        client: usize,
        workers: &mut Workers,
        copies: &mut ProcessCopies,
    ) -> Outcome {
        let job = QueuedJob { work_id, work: self.work, blocks_on: Some(client) };
        if workers.takes(job.work.bytes()) && !copies.is_slow(client) {
            workers.submit(job)
        } else {
            copies.push(job)
        }
        Outcome::Pending
    }
}

/// A job that has been reported to the engine as pending, so that the engine's guarantee keeps its memory mapped.
pub(crate) struct QueuedJob {
    work_id: WorkRequestId,
    work: CpuWork,
    /// The client on whose memory the job may block, if the progress thread must not be held up by that.
    pub blocks_on: Option<usize>,
}

impl QueuedJob {
    /// Runs the job, and returns what to report to the engine.
    pub fn run(self) -> (WorkRequestId, Outcome) {
        // SAFETY: the engine's guarantee lasts until the work request is reported, and only this call, which consumes
        // the job, gives out its id.
        (self.work_id, unsafe { self.work.run() })
    }
}

enum CpuWork {
    /// The two spans are equally long.
    Copy {
        from: Span,
        to: Span,
    },
    ProcessCopy {
        memory: ProcessMemory,
        direction: Direction,
        offset: u64,
        local: Span,
    },
    Reduce(KernelCall),
}

impl CpuWork {
    #[inline]
    fn bytes(&self) -> usize {
        match self {
            Self::Copy { to: span, .. } | Self::ProcessCopy { local: span, .. } => span.len(),
            Self::Reduce(call) => call.inputs[0].len(),
        }
    }

    /// # Safety
    /// The spans must still be mapped.
    #[inline]
    unsafe fn run(&self) -> Outcome {
        match self {
            Self::Copy { from, to } if from.start() == to.start() => {}
            // SAFETY: the spans are mapped and equally long, and this kind of copy allows them to overlap.
            Self::Copy { from, to } => unsafe { outboard_kernels::copy(from.start(), to.start(), to.len()) },
            Self::ProcessCopy { memory, direction, offset, local } => {
                // SAFETY: `local` is mapped.
                match unsafe { memory.copy(*direction, *offset, *local) } {
                    Ok(()) => {}
                    Err(error) if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => {
                        return Outcome::Died;
                    }
                    Err(_) => return Outcome::Failed,
                }
            }
            // SAFETY: the spans are mapped.
            Self::Reduce(call) => unsafe { call.run() },
        }
        Outcome::Done
    }
}

/// The arguments of a reduction kernel. Each span is as long as `elements` elements of its form.
struct KernelCall {
    how: Reduction,
    is_non_temporal: bool,
    inputs: ArrayVec<Span, MAX_INPUTS>,
    outputs: ArrayVec<Span, MAX_OUTPUTS>,
    elements: usize,
}

impl KernelCall {
    /// A kernel allows an output to be exactly an input, and forbids any other overlap. The check of a descriptor
    /// cannot rule that out: a client may be two ranks of one team, and the blocks of a `v` collective are given by a
    /// table in its own memory. So the addresses are compared here.
    ///
    /// # Safety
    /// The spans must still be mapped.
    #[inline]
    unsafe fn run(&self) {
        let mut inputs = [ptr::null(); MAX_INPUTS];
        let mut outputs = [ptr::null_mut(); MAX_OUTPUTS];
        let mut is_allowed = true;
        for (start, input) in inputs.iter_mut().zip(&self.inputs) {
            *start = input.start().cast_const();
            is_allowed &= self.outputs.iter().all(|output| is_same_or_disjoint(*input, *output));
        }
        outputs.iter_mut().zip(&self.outputs).for_each(|(start, output)| *start = output.start());
        let (inputs, outputs) = (&inputs[..self.inputs.len()], &outputs[..self.outputs.len()]);
        // SAFETY: the spans are mapped and long enough, and the kernel gets them only if their overlap is allowed.
        unsafe {
            if is_allowed {
                Isa::chosen().reduce_as(self.is_non_temporal, &self.how, inputs, outputs, self.elements);
            } else {
                self.run_through_bounce_buffer(inputs);
            }
        }
    }

    /// Reduces into private memory, and copies the result from there. Only a client that breaks the rules gets here.
    ///
    /// # Safety
    /// The spans must still be mapped, and `inputs` must be the starts of `self.inputs`.
    #[cold]
    unsafe fn run_through_bounce_buffer(&self, inputs: &[*const u8]) {
        let mut result = vec![0u8; self.elements * self.how.output_bytes()];
        // SAFETY: `result` overlaps nothing, and is as long as each output.
        unsafe {
            outboard_kernels::reduce(&self.how, inputs, &[result.as_mut_ptr()], self.elements);
            for output in &self.outputs {
                ptr::copy_nonoverlapping(result.as_ptr(), output.start(), result.len());
            }
        }
    }
}

#[inline]
fn is_same_or_disjoint(a: Span, b: Span) -> bool {
    let (a_start, b_start) = (a.start().addr(), b.start().addr());
    a_start + a.len() <= b_start || b_start + b.len() <= a_start || (a_start, a.len()) == (b_start, b.len())
}
