//! Turns pointers and counts into a call with buffers of known length.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use outboard::{Blocks, Call, Collective, DataType, Persistent, RawBuffer, RawBuffers, Team};

use crate::arguments::{self, Params, duration, handle_output, non_null};
use crate::buffer::outboard_buffer;
use crate::names::{self, *};
use crate::request::outboard_request;
use crate::status::{CallError, Result, guard, outboard_status};
use crate::team::outboard_team;

/// A flag that lets partial results of f16 and bf16 travel in their own type instead of f32. That halves the bytes
/// sent, but rounds at each hop.
pub const OUTBOARD_NARROW_PARTIALS: u16 = 1;

/// One rank's part of a collective. Fields that the collective does not use on this rank are ignored.
///
/// If input and output are the same pointer, the call is in place. If the two differ in length, as in an allgather,
/// the pointer is to the longer one, and the shorter one is this rank's own block of it.
#[repr(C)]
pub struct outboard_call {
    /// sizeof(outboard_call).
    pub size: usize,
    /// The collective to run.
    pub collective: outboard_collective,
    /// The type of the elements.
    pub dtype: outboard_dtype,
    /// The operator of a reduction.
    pub op: outboard_op,
    /// The root of a rooted collective.
    pub root: c_int,
    /// What this rank supplies. A broadcast takes one buffer, as the input, the output or both.
    pub input: *const c_void,
    /// Where this rank's result goes.
    pub output: *mut c_void,
    /// The number of elements in the vector, or in one rank's block. In a v collective, such as allgatherv, it is
    /// the number in this rank's own block.
    pub count: usize,
    /// The buffer that the input lies in, or NULL for plain memory.
    pub input_buffer: *const outboard_buffer,
    /// The buffer that the output lies in, or NULL for plain memory. In place, either handle is enough.
    pub output_buffer: *const outboard_buffer,
    /// The number of elements in each rank's block of the input: for alltoallv (where NULL means in place),
    /// reduce-scatterv and the root of scatterv. The arrays of counts and offsets are read only during the call.
    pub input_counts: *const usize,
    /// The element at which each of those blocks starts, or NULL if they lie end to end, as reduce-scatterv's must.
    pub input_offsets: *const usize,
    /// The number of elements in each rank's block of the output: for alltoallv, allgatherv and the root of
    /// gatherv.
    pub output_counts: *const usize,
    /// The element at which each of those blocks starts, or NULL if they lie end to end.
    pub output_offsets: *const usize,
    /// The algorithm.
    pub algorithm: outboard_algorithm,
    /// The k of a k-nomial or k-ary tree, from 2 to 64, or 0 for the default.
    pub radix: u16,
    /// OUTBOARD_NARROW_PARTIALS, or 0.
    pub flags: u16,
    /// How long the request may take, or OUTBOARD_FOREVER. 0 means the team's timeout.
    pub timeout_ms: u64,
}

// SAFETY: it is integers and raw pointers, with no gaps.
unsafe impl Params for outboard_call {
    const NAME: &str = "outboard_call";
    const FIRST_BYTES: usize = 112;
}

/// Fails if no object could occupy this range of addresses.
#[inline]
pub(crate) fn check_range(start: *const c_void, bytes: usize, name: &str) -> Result {
    if bytes != 0 && start.is_null() {
        Err(CallError::argument(format!("{name} is NULL, and this call needs {bytes} bytes there")))
    } else if bytes > isize::MAX as usize || start.addr().checked_add(bytes).is_none() {
        Err(CallError::argument(format!("{name} would be longer than memory; check for a negative count")))
    } else {
        Ok(())
    }
}

/// `bytes` at `start`, which must lie in `buffer` if there is one.
#[inline]
fn operand(
    start: *const c_void,
    bytes: usize,
    buffer: Option<&outboard_buffer>,
    name: &str,
) -> Result<RawBuffer> {
    check_range(start, bytes, name)?;
    match buffer.filter(|_| bytes != 0) {
        None => Ok(RawBuffer::plain(start.cast(), bytes)),
        Some(handle) => RawBuffer::within(&handle.buffer, start.cast(), bytes).ok_or_else(|| {
            let first = handle.buffer.as_raw_ptr();
            CallError::argument(format!(
                "the {bytes} bytes of {name} at {start:p} are not all inside its buffer, which starts at {first:p}"
            ))
        }),
    }
}

/// The blocks of a v collective, and the number of elements up to the end of the last.
///
/// # Safety
/// Each table is null, or has `ranks` entries that stay as they are for `'a`.
unsafe fn blocks<'a>(
    counts: *const usize,
    offsets: *const usize,
    ranks: usize,
    name: &str,
) -> Result<(Blocks<'a>, usize)> {
    // SAFETY: the caller's promise.
    let table =
        |start: *const usize| (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, ranks) });
    let counts = non_null(table(counts), name)?;
    Ok(match table(offsets) {
        None => (Blocks::packed(counts), counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count))),
        Some(offsets) => {
            let used = counts.iter().zip(offsets).filter(|(count, _)| **count != 0);
            let end = used.map(|(count, offset)| offset.saturating_add(*count)).max();
            (Blocks::at(counts, offsets), end.unwrap_or(0))
        }
    })
}

impl outboard_call {
    const EMPTY: Self = Self {
        size: size_of::<Self>(),
        collective: 0,
        dtype: 0,
        op: 0,
        root: 0,
        input: ptr::null(),
        output: ptr::null_mut(),
        count: 0,
        input_buffer: ptr::null(),
        output_buffer: ptr::null(),
        input_counts: ptr::null(),
        input_offsets: ptr::null(),
        output_counts: ptr::null(),
        output_offsets: ptr::null(),
        algorithm: OUTBOARD_ALGORITHM_AUTO,
        radix: 0,
        flags: 0,
        timeout_ms: 0,
    };

    /// The call, without its blocks.
    #[inline]
    fn options<'a>(&self, collective: Collective, ranks: usize) -> Result<Call<'a>> {
        let mut call = Call::new(collective).algorithm(names::algorithm(self.algorithm)?);
        if collective.reduces() {
            call = call.op(names::op(self.op)?);
        }
        if collective.is_rooted() {
            let root = usize::try_from(self.root).ok().filter(|&root| root < ranks);
            let outside = || format!("root {} is not in the team; use a rank below {ranks}", self.root);
            call = call.root(root.ok_or_else(|| CallError::argument(outside()))?);
        }
        if self.radix != 0 {
            let outside =
                |_| CallError::argument(format!("radix {} is out of range; use 2 to 64", self.radix));
            call = call.radix(u8::try_from(self.radix).map_err(outside)?);
        }
        if self.flags & !OUTBOARD_NARROW_PARTIALS != 0 {
            return Err(CallError::argument(format!(
                "flags is {:#x}, which this release does not know",
                self.flags
            )));
        }
        if self.timeout_ms != 0 {
            call = call.timeout(duration(self.timeout_ms));
        }
        Ok(call.narrow_partials(self.flags & OUTBOARD_NARROW_PARTIALS != 0))
    }

    /// Checks the call and sets it up.
    ///
    /// # Safety
    /// Its tables and handles are null or valid, and its memory meets the conditions of [`Team::persistent_raw`].
    #[inline]
    unsafe fn prepare(&self, team: &Team) -> Result<Persistent<()>> {
        use Collective::*;
        let (collective, rank, ranks) = (names::collective(self.collective)?, team.rank(), team.size());
        let mut call = self.options(collective, ranks)?;
        let has_data = !matches!(collective, Barrier | FanIn | FanOut);
        let dtype = if has_data { names::dtype(self.dtype)? } else { DataType::U8 };

        let (mut input, mut output) = (self.input, self.output.cast_const());
        if collective == Bcast {
            if !input.is_null() && !output.is_null() && input != output {
                return Err(CallError::argument("a broadcast takes one buffer; leave input or output NULL"));
            }
            output = input.max(output);
            input = output;
        } else if collective == Alltoallv && self.input_counts.is_null() && input != output {
            return Err(CallError::argument(
                "input_counts is NULL, which means in place, but input is not output",
            ));
        } else if collective == ReduceScatterv && !self.input_offsets.is_null() {
            return Err(CallError::argument(
                "the blocks of a reduce-scatterv lie end to end; leave input_offsets NULL",
            ));
        }
        let is_root = self.root as usize == rank;
        let at_root = |elements: usize| if is_root { elements } else { 0 };
        let (one, all) = (self.count, self.count.saturating_mul(ranks));
        let [mut input_count, mut output_count] = match collective {
            Barrier | FanIn | FanOut | Alltoallv => [0, 0],
            Allreduce | Scan | Bcast => [one, one],
            Exscan => [one, if rank == 0 { 0 } else { one }],
            Reduce => [one, at_root(one)],
            Allgather => [one, all],
            ReduceScatter => [all, one],
            Alltoall => [all, all],
            Gather => [one, at_root(all)],
            Scatter => [at_root(all), one],
            Allgatherv | Gatherv => [one, 0],
            ReduceScatterv | Scatterv => [0, one],
            _ => return Err(CallError::argument(format!("{collective} cannot be called from C"))),
        };
        // The input and output blocks of an alltoallv may interleave in one array, so it is in place only if
        // `input_counts` is null too.
        let in_place = input == output && (collective != Alltoallv || self.input_counts.is_null());
        if collective == ReduceScatterv
            || (collective == Scatterv && is_root)
            || (collective == Alltoallv && !in_place)
        {
            // SAFETY: the caller's promise.
            let (blocks, end) =
                unsafe { blocks(self.input_counts, self.input_offsets, ranks, "input_counts") }?;
            (call, input_count) = (call.input_blocks(blocks), end);
        }
        if matches!(collective, Allgatherv | Alltoallv) || (collective == Gatherv && is_root) {
            // SAFETY: the caller's promise.
            let (blocks, end) =
                unsafe { blocks(self.output_counts, self.output_offsets, ranks, "output_counts") }?;
            (call, output_count) = (call.output_blocks(blocks), end);
        }

        // SAFETY: the caller's promise.
        let (input_buffer, output_buffer) =
            unsafe { (self.input_buffer.as_ref(), self.output_buffer.as_ref()) };
        let [input_bytes, output_bytes] =
            [input_count, output_count].map(|count| count.saturating_mul(dtype.bytes()));
        let buffers = if in_place {
            let bytes = input_bytes.max(output_bytes);
            RawBuffers::One(operand(output, bytes, output_buffer.or(input_buffer), "output")?)
        } else {
            RawBuffers::Two(
                operand(input, input_bytes, input_buffer, "input")?,
                operand(output, output_bytes, output_buffer, "output")?,
            )
        };
        // SAFETY: the caller's promise, and the lengths are the ones that the header gives for these counts.
        Ok(unsafe { team.persistent_raw(call, dtype, buffers) }?)
    }
}

/// The body of each function that makes a request.
///
/// # Safety
/// The header's rules for `call`, and for the memory that it names.
#[inline]
unsafe fn make_request(
    team: Option<&outboard_team>,
    call: *const outboard_call,
    request: Option<&mut MaybeUninit<*mut outboard_request>>,
    is_persistent: bool,
) -> outboard_status {
    guard(|| {
        let (out, team) = (handle_output(request, "request")?, outboard_team::checked(team)?);
        non_null((!call.is_null()).then_some(()), "call")?;
        // SAFETY: the caller's promise. `outboard_request_free` refuses a request that is not released.
        let mut prepared = unsafe { arguments::params(call)?.prepare(&team.team) }?;
        if !is_persistent {
            prepared.start()?;
        }
        *out = outboard_request::handle(prepared, &team.owner, is_persistent);
        Ok(())
    })
}

/// Posts any collective. Leave its input unchanged and its output untouched until the request has finished, or after
/// an error until outboard_request_is_released says so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_post(
    team: Option<&outboard_team>,
    call: *const outboard_call,
    request: Option<&mut MaybeUninit<*mut outboard_request>>,
) -> outboard_status {
    // SAFETY: the caller's promise.
    unsafe { make_request(team, call, request, false) }
}

/// Sets up a collective that outboard_request_start can post many times. Setting up is local, and involves no other
/// rank. The collective's memory must stay mapped until the request is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_persistent(
    team: Option<&outboard_team>,
    call: *const outboard_call,
    request: Option<&mut MaybeUninit<*mut outboard_request>>,
) -> outboard_status {
    // SAFETY: the caller's promise.
    unsafe { make_request(team, call, request, true) }
}

/// A short form of outboard_post for an allreduce of plain memory, which is memory that has no outboard_buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_iallreduce(
    team: Option<&outboard_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: outboard_dtype,
    op: outboard_op,
    request: Option<&mut MaybeUninit<*mut outboard_request>>,
) -> outboard_status {
    let call = outboard_call {
        collective: OUTBOARD_ALLREDUCE,
        input,
        output,
        count,
        dtype,
        op,
        ..outboard_call::EMPTY
    };
    // SAFETY: the caller's promise.
    unsafe { outboard_post(team, &call, request) }
}

/// A short form of outboard_post for a broadcast of plain memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_ibcast(
    team: Option<&outboard_team>,
    data: *mut c_void,
    count: usize,
    dtype: outboard_dtype,
    root: c_int,
    request: Option<&mut MaybeUninit<*mut outboard_request>>,
) -> outboard_status {
    let call = outboard_call {
        collective: OUTBOARD_BCAST,
        output: data,
        count,
        dtype,
        root,
        ..outboard_call::EMPTY
    };
    // SAFETY: the caller's promise.
    unsafe { outboard_post(team, &call, request) }
}

/// Waits until every rank has entered the barrier.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_barrier(team: Option<&outboard_team>) -> outboard_status {
    guard(|| Ok(outboard_team::checked(team)?.team.barrier()?))
}
