//! Turns the engine's places into addresses, and does the copies and reductions on them.
//!
//! Every address is checked against the pool or against a buffer of an open request, and an open request keeps its
//! buffers mapped. The engine completes a request only when no work on its buffers is under way, and gives a
//! slot to one value at a time.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;

use arrayvec::ArrayVec;
use outboard_engine::{MAX_OUTPUTS, Outcome, Place, Side, Space};
use outboard_kernels::{Isa, MAX_INPUTS, Reduction, partial_bytes};
use outboard_proto::{BufferRef, Head, Header, INLINE_BYTES, Landing};
use outboard_transport::fabric::{Fabric, PeerId};
use outboard_transport::link::{AgentEnd, Direction, ProcessMemory, Reach};
use outboard_transport::{Mapping, Span};

/// A descriptor that has been taken and not yet answered.
#[derive(Default)]
pub(crate) struct Request {
    pub client: usize,
    pub head: Head,
    /// Whether its team has other vertices.
    pub uses_fabric: bool,
    /// Whether its output is written round the cache.
    pub streams: bool,
    /// By `Side`. Empty and inline buffers have none.
    pub buffers: [Option<(BufferRef, Reach)>; 3],
    /// The length of the output, if the request is inline.
    pub inline_output: Option<usize>,
    inline: Box<Inline>,
}

/// The input and the output of an inline request. They are too small for workers and puts, so only the progress
/// thread touches them, and never between two calls.
struct Inline([UnsafeCell<[u8; INLINE_BYTES]>; 2]);

impl Default for Inline {
    fn default() -> Self {
        Self([const { UnsafeCell::new([0; INLINE_BYTES]) }; 2])
    }
}

impl Request {
    pub fn inline_mut(&mut self, side: Side) -> &mut [u8; INLINE_BYTES] {
        self.inline.0[side as usize].get_mut()
    }
}

/// What a place turns out to be.
pub(crate) enum Target<'a> {
    Local(Span),
    Process(&'a ProcessMemory, u64),
    Device { client: usize, host: BufferRef },
}

/// The pool and the open requests.
pub(crate) struct Memory {
    pub pool: Arc<Mapping>,
    requests: Vec<Request>,
    free: Vec<u32>,
}

impl Memory {
    pub fn new(pool: Arc<Mapping>) -> Self {
        Self { pool, requests: Vec::new(), free: Vec::new() }
    }

    /// A request with no buffers, and its number.
    #[inline]
    pub fn open(&mut self) -> (u32, &mut Request) {
        let number = self.free.pop().unwrap_or_else(|| {
            self.requests.push(Request::default());
            self.requests.len() as u32 - 1
        });
        (number, self.request(number))
    }

    #[inline]
    pub fn request(&mut self, number: u32) -> &mut Request {
        &mut self.requests[number as usize]
    }

    #[inline]
    pub fn close(&mut self, number: u32) {
        let request = self.request(number);
        (request.buffers, request.inline_output, request.uses_fabric) = (Default::default(), None, false);
        request.streams = false;
        self.free.push(number);
    }

    #[inline]
    pub fn target(&self, place: Place, bytes: usize) -> Target<'_> {
        let whole = match place.space {
            Space::Pool => self.pool.span(),
            Space::Host(number, side) => {
                let request = &self.requests[number as usize];
                match &request.buffers[side as usize] {
                    Some((_, Reach::Mapped(span, _))) => *span,
                    Some((_, Reach::Process(memory))) => return Target::Process(memory, place.offset),
                    Some((buffer, Reach::Device)) => {
                        return Target::Device {
                            client: request.client,
                            host: buffer.slice(place.offset, bytes as u64),
                        };
                    }
                    None => Span::new(request.inline.0[side as usize].get().cast(), INLINE_BYTES),
                }
            }
        };
        Target::Local(whole.get(place.offset as usize, bytes).expect("the engine stays inside its buffers"))
    }

    #[inline]
    fn local(&self, place: Place, bytes: usize) -> Span {
        match self.target(place, bytes) {
            Target::Local(span) => span,
            _ => unreachable!("the engine knows which memory is local"),
        }
    }

    #[inline]
    fn streams(&self, to: Place) -> bool {
        matches!(to.space, Space::Host(number, _) if self.requests[number as usize].streams)
    }

    #[inline]
    pub fn read(&self, from: Place, into: &mut [u8]) {
        Job::Copy { from: self.local(from, into.len()), to: Span::new(into.as_mut_ptr(), into.len()) }.run();
    }

    #[inline]
    pub fn write(&self, to: Place, bytes: &[u8]) {
        Job::Copy {
            from: Span::new(bytes.as_ptr().cast_mut(), bytes.len()),
            to: self.local(to, bytes.len()),
        }
        .run();
    }

    /// The job that copies between two places, unless one of them is reached by a device.
    #[inline]
    pub fn copy(&self, from: Place, to: Place, bytes: usize) -> Result<Job, DeviceCopy> {
        let process = |memory: &ProcessMemory, direction, offset, local| {
            Ok(Job::Process { memory: memory.clone(), direction, offset, local })
        };
        match (self.target(from, bytes), self.target(to, bytes)) {
            (Target::Local(_), Target::Local(_)) if self.streams(to) => {
                Ok(self.reduce(&Reduction::COPY, &[from], &[to], bytes))
            }
            (Target::Local(from), Target::Local(to)) => Ok(Job::Copy { from, to }),
            (Target::Process(memory, offset), Target::Local(local)) => {
                process(memory, Direction::Fetch, offset, local)
            }
            (Target::Local(local), Target::Process(memory, offset)) => {
                process(memory, Direction::Store, offset, local)
            }
            (Target::Device { client, host }, Target::Local(local)) if to.space == Space::Pool => {
                Err(DeviceCopy { client, direction: Direction::Fetch, host, local })
            }
            (Target::Local(local), Target::Device { client, host }) if from.space == Space::Pool => {
                Err(DeviceCopy { client, direction: Direction::Store, host, local })
            }
            _ => unreachable!("the engine stages what a link cannot reach"),
        }
    }

    #[inline]
    pub fn reduce(&self, how: &Reduction, inputs: &[Place], outputs: &[Place], elements: usize) -> Job {
        let bytes = |partial: bool| {
            elements * if partial { partial_bytes(how.dtype, how.narrow) } else { how.dtype.bytes() }
        };
        let input =
            |(index, place): (usize, &Place)| self.local(*place, bytes(how.partial_inputs >> index & 1 == 1));
        Job::Reduce {
            how: *how,
            streams: how.finish.is_some() && outputs.iter().all(|&place| self.streams(place)),
            inputs: inputs.iter().enumerate().map(input).collect(),
            outputs: outputs.iter().map(|place| self.local(*place, bytes(how.finish.is_none()))).collect(),
            elements,
        }
    }

    #[inline]
    pub fn expect(
        &self,
        fabric: &mut dyn Fabric,
        peer: PeerId,
        ticket: u32,
        into: Place,
        bytes: usize,
    ) -> Landing {
        // SAFETY: the engine holds the place until the ticket lands, is withdrawn or is lost.
        unsafe { fabric.expect(peer, ticket, self.local(into, bytes)) }
    }

    #[inline]
    pub fn put(&self, fabric: &mut dyn Fabric, peer: PeerId, ticket: u32, header: &Header, from: Place) {
        // SAFETY: the engine holds the place until the ticket is sent, withdrawn or lost.
        unsafe { fabric.put(peer, ticket, header, self.local(from, header.bytes as usize)) }
    }
}

/// A copy for a client's link to make.
pub(crate) struct DeviceCopy {
    pub client: usize,
    direction: Direction,
    host: BufferRef,
    local: Span,
}

impl DeviceCopy {
    #[inline]
    pub fn start(self, end: &mut dyn AgentEnd, ticket: u32) {
        // SAFETY: `local` is a slot, which the engine holds until the ticket is reported.
        unsafe { end.start_copy(self.direction, self.host, self.local, ticket) }
    }
}

/// Work on checked addresses. It must run before its ticket is reported, and the workers stop before the
/// driver's memory is dropped.
pub(crate) enum Job {
    Copy {
        from: Span,
        to: Span,
    },
    Process {
        memory: ProcessMemory,
        direction: Direction,
        offset: u64,
        local: Span,
    },
    Reduce {
        how: Reduction,
        streams: bool,
        inputs: ArrayVec<Span, MAX_INPUTS>,
        outputs: ArrayVec<Span, MAX_OUTPUTS>,
        elements: usize,
    },
}

impl Job {
    #[inline]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Copy { to: span, .. } | Self::Process { local: span, .. } => span.len(),
            Self::Reduce { inputs, .. } => inputs[0].len(),
        }
    }

    #[inline]
    pub fn run(&self) -> Outcome {
        match self {
            Self::Copy { from, to } if from.start() == to.start() => {}
            // SAFETY: both spans were checked and are equally long. A client may make them overlap.
            Self::Copy { from, to } => unsafe { std::ptr::copy(from.start(), to.start(), to.len()) },
            Self::Process { memory, direction, offset, local } => {
                // SAFETY: `local` was checked.
                match unsafe { memory.copy(*direction, *offset, *local) } {
                    Ok(()) => {}
                    Err(error) if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => {
                        return Outcome::Died;
                    }
                    Err(_) => return Outcome::Failed,
                }
            }
            Self::Reduce { how, streams, inputs, outputs, elements } => {
                let inputs: ArrayVec<*const u8, MAX_INPUTS> =
                    inputs.iter().map(|span| span.start().cast_const()).collect();
                let outputs: ArrayVec<*mut u8, MAX_OUTPUTS> =
                    outputs.iter().map(|span| span.start()).collect();
                // SAFETY: each span was checked for `elements` of its form.
                unsafe { Isa::chosen().reduce_as(*streams, how, &inputs, &outputs, *elements) }
            }
        }
        Outcome::Done
    }
}
