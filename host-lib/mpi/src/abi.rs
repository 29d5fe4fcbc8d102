//! MPI's handles, constants and calls, for the library that the layer is built against.
//!
//! A handle comes only from MPI or from the application, which MPI requires to pass valid ones. So calls that take
//! nothing but handles and references are declared safe. Calls that the layer also intercepts go through
//! [`native!`](crate::library::native).
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};

use crate::library::native;

#[cfg(open_mpi)]
type Raw = usize;
#[cfg(not(open_mpi))]
type Raw = c_int;

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(Raw);
    )*};
}
handles!(Comm, Datatype, Errhandler, Group, Info, Operator, Request);

/// Open MPI 4 has the persistent collectives as an extension.
#[cfg(mpix_persistent)]
macro_rules! persistent_name {
    ($name:literal, $suffix:literal) => {
        concat!("MPIX_", $name, "_init", $suffix)
    };
}
#[cfg(not(mpix_persistent))]
macro_rules! persistent_name {
    ($name:literal, $suffix:literal) => {
        concat!("MPI_", $name, "_init", $suffix)
    };
}
pub(crate) use persistent_name;

pub const SUCCESS: c_int = 0;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Status {
    before: [c_int; if cfg!(open_mpi) { 2 } else { 4 }],
    pub error: c_int,
    #[cfg(open_mpi)]
    cancelled: c_int,
    #[cfg(open_mpi)]
    count: usize,
}

/// The values of MPI's constants. The layout must match the struct in `abi.c`.
#[repr(C)]
pub struct Constants {
    pub in_place: usize,
    pub no_status: usize,
    pub no_statuses: usize,
    pub world: Comm,
    pub only_self: Comm,
    pub no_comm: Comm,
    pub no_request: Request,
    pub no_info: Info,
    pub errors_return: Errhandler,
    pub no_datatype: Datatype,
    pub byte: Datatype,
    int64: Datatype,
    /// Sum, prod, min, max, land, lor, lxor, band, bor, bxor, minloc, maxloc.
    pub operators: [Operator; 12],
    pub undefined: c_int,
    any_source: c_int,
    any_tag: c_int,
    pub err_other: c_int,
    pub err_request: c_int,
    pub err_in_status: c_int,
}

pub type OnDelete = unsafe extern "C" fn(Comm, c_int, *mut c_void, *mut c_void) -> c_int;
/// Any callback of a generalized request. C lets it ignore its arguments.
type RequestCallback = extern "C" fn() -> c_int;
type OnCopy = extern "C" fn(Comm, c_int, *mut c_void, *mut c_void, *mut c_void, &mut c_int) -> c_int;

unsafe extern "C" {
    #[link_name = "outboard_mpi_constants"]
    pub safe static MPI: Constants;
    pub safe fn outboard_mpi_group(datatype: Datatype) -> c_int;
    pub safe fn outboard_mpi_is_dense(datatype: Datatype) -> c_int;
    pub fn outboard_mpi_copy(
        from: *const u8,
        from_count: i64,
        from_type: Datatype,
        to: *mut u8,
        to_count: i64,
        to_type: Datatype,
        tag: c_int,
        only_self: Comm,
    ) -> c_int;

    pub safe fn PMPI_Abort(comm: Comm, status: c_int) -> c_int;
    pub safe fn PMPI_Finalize() -> c_int;
    safe fn PMPI_Error_class(code: c_int, class: &mut c_int) -> c_int;
    pub safe fn PMPI_Add_error_class(class: &mut c_int) -> c_int;
    pub safe fn PMPI_Add_error_code(class: c_int, code: &mut c_int) -> c_int;
    pub fn PMPI_Add_error_string(code: c_int, text: *const c_char) -> c_int;
    pub fn PMPI_Info_get_valuelen(info: Info, key: *const c_char, len: &mut c_int, has: &mut c_int) -> c_int;

    pub safe fn PMPI_Comm_call_errhandler(comm: Comm, code: c_int) -> c_int;
    pub safe fn PMPI_Comm_set_errhandler(comm: Comm, handler: Errhandler) -> c_int;
    pub safe fn PMPI_Comm_free(comm: &mut Comm) -> c_int;
    pub safe fn PMPI_Comm_get_attr(comm: Comm, key: c_int, value: &mut *mut c_void, has: &mut c_int)
    -> c_int;
    pub fn PMPI_Comm_set_attr(comm: Comm, key: c_int, value: *mut c_void) -> c_int;
    safe fn PMPI_Comm_create_keyval(copy: OnCopy, delete: OnDelete, key: &mut c_int, state: usize) -> c_int;
    safe fn PMPI_Comm_rank(comm: Comm, rank: &mut c_int) -> c_int;
    safe fn PMPI_Comm_size(comm: Comm, size: &mut c_int) -> c_int;
    safe fn PMPI_Comm_test_inter(comm: Comm, is_inter: &mut c_int) -> c_int;
    safe fn PMPI_Comm_group(comm: Comm, group: &mut Group) -> c_int;
    safe fn PMPI_Group_free(group: &mut Group) -> c_int;
    fn PMPI_Group_translate_ranks(a: Group, n: c_int, from: *const c_int, b: Group, to: *mut c_int) -> c_int;

    pub safe fn PMPI_Type_size_x(datatype: Datatype, size: &mut i64) -> c_int;
    pub safe fn PMPI_Type_get_extent_x(datatype: Datatype, lower: &mut i64, extent: &mut i64) -> c_int;
    pub safe fn PMPI_Type_contiguous(count: c_int, old: Datatype, new: &mut Datatype) -> c_int;
    pub safe fn PMPI_Type_commit(datatype: &mut Datatype) -> c_int;
    pub safe fn PMPI_Type_free(datatype: &mut Datatype) -> c_int;

    safe fn PMPI_Grequest_start(
        query: RequestCallback,
        free: RequestCallback,
        cancel: RequestCallback,
        state: usize,
        new: &mut Request,
    ) -> c_int;
    safe fn PMPI_Grequest_complete(request: Request) -> c_int;
    safe fn PMPI_Iprobe(source: c_int, tag: c_int, comm: Comm, has: &mut c_int, status: usize) -> c_int;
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
    #[inline(always)]
    #[allow(clippy::unnecessary_cast, reason = "its type depends on the library")]
    pub fn bits(self) -> usize {
        self.0 as usize
    }

    fn query(self, call: extern "C" fn(Comm, &mut c_int) -> c_int) -> usize {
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

    pub fn is_inter(self) -> bool {
        self.query(PMPI_Comm_test_inter) != 0
    }

    /// Each member's rank in `MPI_COMM_WORLD`. `None`, on every member, if they come from different worlds.
    pub fn members(self) -> Option<Vec<c_int>> {
        let ranks: Vec<c_int> = (0..self.size() as c_int).collect();
        let mut members = vec![MPI.undefined; ranks.len()];
        let (mut own, mut world) = (Group(0), Group(0));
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

    /// Returns the maximum of each value over all ranks. This is a blocking collective call.
    pub fn allreduce_max<const N: usize>(self, mine: [i64; N]) -> Option<[i64; N]> {
        let (mut all, max) = ([0; N], MPI.operators[3]);
        let allreduce = native!("MPI_Allreduce", *const i64, *mut i64, c_int, Datatype, Operator, Comm);
        // SAFETY: both arrays have `N` elements of that type.
        let code = unsafe { allreduce(mine.as_ptr(), all.as_mut_ptr(), N as c_int, MPI.int64, max, self) };
        (code == SUCCESS).then_some(all)
    }

    pub fn barrier(self) {
        // SAFETY: it takes only a handle.
        unsafe { native!("MPI_Barrier", Comm)(self) };
    }

    /// Lets MPI make progress, by probing this communicator. No message may ever be sent on it.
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

impl Request {
    /// A real request that is never started, so that MPI's own Wait and Test calls pass over it.
    #[cfg(not(open_mpi))]
    pub fn inactive(only_self: Comm) -> Option<Self> {
        let mut request = MPI.no_request;
        let init = native!("MPI_Recv_init", usize, c_int, Datatype, c_int, c_int, Comm, &mut Request);
        // SAFETY: it names no memory.
        (unsafe { init(0, 0, MPI.byte, 0, 0, only_self, &mut request) } == SUCCESS).then_some(request)
    }

    /// A real request that is never started, for Open MPI. It has to be a collective, because Open MPI's Fortran
    /// bindings write to fields that only collective requests have. It also has to copy something, or Open MPI returns
    /// a smaller request that does nothing.
    #[cfg(open_mpi)]
    pub fn inactive(only_self: Comm) -> Option<Self> {
        // Threads may not make collective calls on one communicator at the same time. Holding a lock is safe here,
        // because this call does not progress MPI.
        static LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let (_guard, mut request) = (crate::lock(&LOCK), MPI.no_request);
        static UNUSED: [u8; 2] = [0; 2];
        let [from, to] = UNUSED.each_ref().map(std::ptr::from_ref);
        let init = native!(
            persistent_name!("Allgather", ""),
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
        extern "C" fn idle() -> c_int {
            SUCCESS
        }
        let mut request = MPI.no_request;
        let result =
            (PMPI_Grequest_start(idle, idle, idle, 0, &mut request) == SUCCESS).then(|| act(request))?;
        PMPI_Grequest_complete(request);
        request.free();
        Some(result)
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
