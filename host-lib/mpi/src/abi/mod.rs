//! MPI's handles, constants and calls, for whichever library the program has loaded.
//!
//! A handle comes only from MPI or from the application, which MPI requires to pass valid ones. So calls that take
//! nothing but handles and references are safe. Calls that the layer also intercepts go through
//! [`native!`](crate::library::native).
#![allow(unsafe_code)]

mod constants;
mod handles;
mod types;

use std::ffi::{c_char, c_int, c_void};

pub use self::constants::{MPI, TypeGroup};
pub use self::handles::{
    Comm, Datatype, Errhandler, Group, Handle, Handles, Info, Operator, Request, Status, Statuses,
};
pub use self::types::copy_elements;
use crate::library::native;

pub const SUCCESS: c_int = 0;

pub type OnDelete = unsafe extern "C" fn(Comm, c_int, *mut c_void, *mut c_void) -> c_int;
type OnCopy = extern "C" fn(Comm, c_int, *mut c_void, *mut c_void, *mut c_void, &mut c_int) -> c_int;
/// The callbacks of a generalized request, which get the request's state.
pub type OnQuery = unsafe extern "C" fn(*const c_void, Statuses) -> c_int;
pub type OnFree = unsafe extern "C" fn(*const c_void) -> c_int;
type OnCancel = extern "C" fn() -> c_int;

/// Defines functions that call those of the MPI library. An `unsafe` one has the safety conditions of the standard.
macro_rules! calls {
    ($($visibility:vis $(unsafe $(@$marker:tt)?)? fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case, unused_unsafe)]
        #[inline]
        $visibility $(unsafe $($marker)?)? fn $name($($argument: $type),*) -> c_int {
            let call = $crate::library::function!(stringify!($name) $(, $type)*);
            // SAFETY: these are its types, and the caller answers for any raw pointer.
            unsafe { call.unwrap_or_else(|| $crate::library::exit_without(stringify!($name)))($($argument),*) }
        }
    )*};
}
use calls;

calls! {
    pub fn PMPI_Abort(comm: Comm, status: c_int);
    pub fn PMPI_Finalize();
    fn PMPI_Error_class(code: c_int, class: &mut c_int);
    pub fn PMPI_Add_error_class(class: &mut c_int);
    pub fn PMPI_Add_error_code(class: c_int, code: &mut c_int);
    pub unsafe fn PMPI_Add_error_string(code: c_int, text: *const c_char);
    pub unsafe fn PMPI_Info_get_valuelen(info: Info, key: *const c_char, len: &mut c_int, has: &mut c_int);

    pub fn PMPI_Comm_call_errhandler(comm: Comm, code: c_int);
    pub fn PMPI_Comm_set_errhandler(comm: Comm, handler: Errhandler);
    pub fn PMPI_Comm_free(comm: &mut Comm);
    pub fn PMPI_Comm_get_attr(comm: Comm, key: c_int, value: &mut *mut c_void, has: &mut c_int);
    pub unsafe fn PMPI_Comm_set_attr(comm: Comm, key: c_int, value: *mut c_void);
    fn PMPI_Comm_create_keyval(copy: OnCopy, delete: OnDelete, key: &mut c_int, state: usize);
    fn PMPI_Comm_rank(comm: Comm, rank: &mut c_int);
    fn PMPI_Comm_size(comm: Comm, size: &mut c_int);
    fn PMPI_Comm_remote_size(comm: Comm, size: &mut c_int);
    fn PMPI_Comm_test_inter(comm: Comm, is_inter: &mut c_int);
    fn PMPI_Comm_group(comm: Comm, group: &mut Group);
    fn PMPI_Group_free(group: &mut Group);
    unsafe fn PMPI_Group_translate_ranks(a: Group, n: c_int, from: *const c_int, b: Group, to: *mut c_int);

    unsafe fn PMPI_Grequest_start(
        query: OnQuery, free: OnFree, cancel: OnCancel, state: *const c_void, new: &mut Request
    );
    fn PMPI_Grequest_complete(request: Request);
    fn PMPI_Iprobe(source: c_int, tag: c_int, comm: Comm, has: &mut c_int, status: usize);
    unsafe fn PMPI_Send(data: *const u8, count: c_int, datatype: Datatype, to: c_int, tag: c_int, comm: Comm);
    unsafe fn PMPI_Isend(
        data: *const u8, count: c_int, datatype: Datatype, to: c_int, tag: c_int, comm: Comm, new: &mut Request
    );
    unsafe fn PMPI_Recv(
        data: *mut u8, count: c_int, datatype: Datatype, from: c_int, tag: c_int, comm: Comm, status: Statuses
    );
}

/// A key for attributes that duplicates of a communicator do not inherit.
pub fn attribute_key(on_delete: OnDelete) -> c_int {
    extern "C" fn never(
        _: Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copy: &mut c_int,
    ) -> c_int {
        *copy = 0;
        SUCCESS
    }
    let mut key = 0;
    PMPI_Comm_create_keyval(never, on_delete, &mut key, 0);
    key
}

pub fn error_class(code: c_int) -> c_int {
    let mut class = code;
    PMPI_Error_class(code, &mut class);
    class
}

impl Comm {
    fn query(self, call: fn(Comm, &mut c_int) -> c_int) -> usize {
        let mut answer = 0;
        call(self, &mut answer);
        answer as usize
    }

    pub fn rank(self) -> usize {
        self.query(PMPI_Comm_rank)
    }

    pub fn size(self) -> usize {
        self.query(PMPI_Comm_size)
    }

    pub fn remote_size(self) -> usize {
        self.query(PMPI_Comm_remote_size)
    }

    pub fn is_inter(self) -> bool {
        self.query(PMPI_Comm_test_inter) != 0
    }

    /// Each member's rank in `MPI_COMM_WORLD`. `None`, on every member, if they come from different worlds.
    pub fn members(self) -> Option<Vec<c_int>> {
        let ranks: Vec<c_int> = (0..self.size() as c_int).collect();
        let mut members = vec![MPI.undefined; ranks.len()];
        let (mut own, mut world) = (Group::from_bits(0), Group::from_bits(0));
        PMPI_Comm_group(self, &mut own);
        PMPI_Comm_group(MPI.world, &mut world);
        // SAFETY: both arrays have the length that is passed.
        unsafe {
            PMPI_Group_translate_ranks(own, ranks.len() as c_int, ranks.as_ptr(), world, members.as_mut_ptr())
        };
        PMPI_Group_free(&mut own);
        PMPI_Group_free(&mut world);
        (!members.contains(&MPI.undefined)).then_some(members)
    }

    pub fn dup(self) -> Self {
        let mut copy = MPI.no_comm;
        // SAFETY: it writes one handle.
        unsafe { native!("MPI_Comm_dup", Comm, &mut Comm)(self, &mut copy) };
        copy
    }

    /// Returns the maximum of each value over all ranks, or MPI's error code. This is a blocking collective call.
    pub fn allreduce_max<const N: usize>(self, mine: [i64; N]) -> Result<[i64; N], c_int> {
        let (mut all, max) = ([0; N], MPI.operators[3]);
        let allreduce = native!("MPI_Allreduce", *const i64, *mut i64, c_int, Datatype, Operator, Comm);
        // SAFETY: both arrays have `N` elements of that type.
        let code = unsafe { allreduce(mine.as_ptr(), all.as_mut_ptr(), N as c_int, MPI.int64, max, self) };
        if code == SUCCESS { Ok(all) } else { Err(code) }
    }

    pub fn barrier(self) {
        // SAFETY: it takes only a handle.
        unsafe { native!("MPI_Barrier", Comm)(self) };
    }

    /// Gives every rank the bytes of rank 0. They must have the same length on all ranks, which is below 2 GiB.
    pub fn broadcast(self, bytes: &mut [u8]) {
        let bcast = native!("MPI_Bcast", *mut u8, c_int, Datatype, c_int, Comm);
        // SAFETY: the slice has that many bytes.
        unsafe { bcast(bytes.as_mut_ptr(), bytes.len() as c_int, MPI.byte, 0, self) };
    }

    /// Sends fewer than 2 GiB to a rank that calls [`receive`](Self::receive).
    pub fn send(self, rank: usize, bytes: &[u8]) {
        for part in [&bytes.len().to_le_bytes(), bytes] {
            // SAFETY: the slice has that many bytes.
            unsafe { PMPI_Send(part.as_ptr(), part.len() as c_int, MPI.byte, rank as c_int, 0, self) };
        }
    }

    pub fn receive(self, rank: usize) -> Vec<u8> {
        let fill = |part: &mut [u8]| {
            let (count, status) = (part.len() as c_int, Statuses::ignored());
            // SAFETY: the slice has that many bytes.
            unsafe { PMPI_Recv(part.as_mut_ptr(), count, MPI.byte, rank as c_int, 0, self, status) };
        };
        let mut length = [0; size_of::<usize>()];
        fill(&mut length);
        let mut bytes = vec![0; usize::from_le_bytes(length)];
        fill(&mut bytes);
        bytes
    }

    /// Starts to send two numbers to a rank that calls [`take_pair`](Self::take_pair), and does not wait.
    pub fn post_pair(self, rank: c_int, pair: &'static [i64; 2]) {
        let mut request = MPI.no_request;
        // SAFETY: the two numbers are never freed.
        if unsafe { PMPI_Isend(pair.as_ptr().cast(), 2, MPI.int64, rank, 0, self, &mut request) } == SUCCESS {
            request.free();
        }
    }

    /// Two numbers from any rank, if some have arrived. Only one thread may call this at a time.
    pub fn take_pair(self) -> Option<[i64; 2]> {
        let (mut pair, mut has_arrived, status) = ([0; 2], 0, Statuses::ignored());
        PMPI_Iprobe(MPI.any_source, 0, self, &mut has_arrived, MPI.no_status);
        // SAFETY: the array has room for two numbers.
        let mut receive =
            || unsafe { PMPI_Recv(pair.as_mut_ptr().cast(), 2, MPI.int64, MPI.any_source, 0, self, status) };
        (has_arrived != 0 && receive() == SUCCESS).then_some(pair)
    }

    /// Lets MPI make progress, by probing this communicator. No message may be pending on it.
    pub fn progress_mpi(self) {
        PMPI_Iprobe(MPI.any_source, MPI.any_tag, self, &mut 0, MPI.no_status);
    }
}

impl outboard::Bootstrap for Comm {
    fn rank(&self) -> usize {
        Comm::rank(*self)
    }

    fn size(&self) -> usize {
        Comm::size(*self)
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        assert_eq!(all.len(), mine.len() * Comm::size(*self));
        let bytes = c_int::try_from(mine.len())?;
        let allgather = native!("MPI_Allgather", *const u8, c_int, Datatype, *mut u8, c_int, Datatype, Comm);
        // SAFETY: the lengths were checked above.
        match unsafe { allgather(mine.as_ptr(), bytes, MPI.byte, all.as_mut_ptr(), bytes, MPI.byte, *self) } {
            SUCCESS => Ok(()),
            code => Err(format!("MPI error {code}").into()),
        }
    }
}

extern "C" fn ignore_cancel() -> c_int {
    SUCCESS
}

impl Request {
    /// A generalized request that is already complete, so that MPI calls `query` whenever it is asked about it.
    ///
    /// # Safety
    /// The callbacks must accept `state` until `free` has been called.
    pub unsafe fn with_callbacks(query: OnQuery, free: OnFree, state: *const c_void) -> Option<Self> {
        let mut request = MPI.no_request;
        // SAFETY: the caller's promise.
        let code = unsafe { PMPI_Grequest_start(query, free, ignore_cancel, state, &mut request) };
        (code == SUCCESS && PMPI_Grequest_complete(request) == SUCCESS).then_some(request)
    }

    /// A persistent collective request that is never started. It has to copy something, or Open MPI returns a smaller
    /// request that does nothing.
    ///
    /// No other thread may make a collective call on `only_self` at the same time.
    pub fn inactive_collective(only_self: Comm) -> Option<Self> {
        static UNUSED: [u8; 2] = [0; 2];
        let ([from, to], mut request) = (UNUSED.each_ref().map(std::ptr::from_ref), MPI.no_request);
        let init = native!(
            "MPI_Allgather_init",
            *const u8,
            c_int,
            Datatype,
            *const u8,
            c_int,
            Datatype,
            Comm,
            Info,
            &mut Request
        );
        // SAFETY: it writes one handle, and the two bytes are never touched, since the request is never started.
        let code = unsafe { init(from, 1, MPI.byte, to, 1, MPI.byte, only_self, MPI.no_info, &mut request) };
        (code == SUCCESS).then_some(request)
    }

    /// Calls `act` with a request that is active and does not finish.
    pub fn with_unfinished<T>(act: impl FnOnce(Self) -> T) -> Option<T> {
        extern "C" fn query(_: *const c_void, _: Statuses) -> c_int {
            SUCCESS
        }
        extern "C" fn free(_: *const c_void) -> c_int {
            SUCCESS
        }
        let mut request = MPI.no_request;
        // SAFETY: the callbacks ignore the state.
        let code = unsafe { PMPI_Grequest_start(query, free, ignore_cancel, std::ptr::null(), &mut request) };
        let result = (code == SUCCESS).then(|| act(request))?;
        PMPI_Grequest_complete(request);
        request.free();
        Some(result)
    }

    /// Whether one of MPI's own requests has finished or is inactive. The request is left as it is.
    pub fn is_finished(self) -> bool {
        let (get_status, mut flag) = (native!("MPI_Request_get_status", Request, &mut c_int, Statuses), 0);
        // SAFETY: it writes one flag.
        unsafe { get_status(self, &mut flag, Statuses::ignored()) };
        flag != 0
    }

    pub fn free(mut self) {
        // SAFETY: it writes one handle.
        unsafe { native!("MPI_Request_free", &mut Request)(&mut self) };
    }
}

impl Status {
    /// What MPI reports for a request that carries no message.
    pub fn empty() -> Self {
        let (mut status, mut request) = (Self::default(), MPI.no_request);
        // SAFETY: it writes one handle and one status.
        unsafe { native!("MPI_Wait", &mut Request, &mut Status)(&mut request, &mut status) };
        status
    }
}
