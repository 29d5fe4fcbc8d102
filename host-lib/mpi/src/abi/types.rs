//! The calls on datatypes. Some have a large-count form from MPI 4 on, which must be used where it exists.

use std::ffi::{CStr, c_char, c_int};

use super::{Comm, Datatype, Handles, MPI, PMPI_Send, SUCCESS, Statuses, calls};
use crate::library::function;

calls! {
    fn PMPI_Type_size_x(datatype: Datatype, size: &mut i64);
    fn PMPI_Type_get_extent_x(datatype: Datatype, lower: &mut i64, extent: &mut i64);
    fn PMPI_Type_contiguous(count: c_int, old: Datatype, new: &mut Datatype);
    fn PMPI_Type_commit(datatype: &mut Datatype);
    fn PMPI_Type_free(datatype: &mut Datatype);
    unsafe fn PMPI_Type_get_name(datatype: Datatype, name: *mut c_char, length: &mut c_int);
    unsafe fn PMPI_Type_create_struct(
        count: c_int, lengths: *const c_int, offsets: *const i64, types: Handles<Datatype>, new: &mut Datatype
    );
    fn PMPI_Type_get_envelope(
        datatype: Datatype, integers: &mut c_int, addresses: &mut c_int, types: &mut c_int, combiner: &mut c_int
    );
    unsafe fn PMPI_Type_get_contents(
        datatype: Datatype, integers: c_int, addresses: c_int, types: c_int,
        integer: &mut c_int, address: &mut i64, inner: &mut Datatype
    );
}

impl Datatype {
    /// The bytes of data in one element.
    #[inline]
    pub fn size(self) -> Option<u64> {
        let mut size = -1;
        if self != MPI.no_datatype {
            PMPI_Type_size_x(self, &mut size);
        }
        size.try_into().ok()
    }

    /// The distance between elements.
    pub fn extent(self) -> i64 {
        let mut extent = 0;
        PMPI_Type_get_extent_x(self, &mut 0, &mut extent);
        extent
    }

    /// The name of a predefined type, such as `MPI_LONG_DOUBLE`.
    pub fn name(self) -> Option<String> {
        // No MPI's `MPI_MAX_OBJECT_NAME` is above 128.
        let mut name = [0u8; 256];
        if self == MPI.no_datatype || !self.is_predefined() {
            return None;
        }
        // SAFETY: the array is long enough for any name.
        unsafe { PMPI_Type_get_name(self, name.as_mut_ptr().cast(), &mut 0) };
        Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into())
    }

    /// A committed type of `count` elements of this one. It stays usable after this one has been freed.
    pub fn contiguous(self, count: c_int) -> Self {
        let mut new = MPI.no_datatype;
        PMPI_Type_contiguous(count, self, &mut new);
        PMPI_Type_commit(&mut new);
        new
    }

    pub fn free(mut self) {
        PMPI_Type_free(&mut self);
    }

    fn combiner(self) -> c_int {
        let mut combiner = -1;
        match function!(
            "PMPI_Type_get_envelope_c",
            Datatype,
            &mut i64,
            &mut i64,
            &mut i64,
            &mut i64,
            &mut c_int
        ) {
            // SAFETY: it takes only a handle and references.
            Some(envelope) => unsafe { envelope(self, &mut 0, &mut 0, &mut 0, &mut 0, &mut combiner) },
            None => PMPI_Type_get_envelope(self, &mut 0, &mut 0, &mut 0, &mut combiner),
        };
        combiner
    }

    pub fn is_predefined(self) -> bool {
        MPI.predefined_combiners.contains(&self.combiner())
    }

    /// Whether MPI accepts the type in a message, which it does not before `MPI_Type_commit`. `only_self` must return
    /// errors.
    pub fn is_committed(self, only_self: Comm) -> bool {
        // SAFETY: a message to `MPI_PROC_NULL` reads no memory.
        self.is_predefined() || unsafe { PMPI_Send(&0, 1, self, MPI.no_process, 0, only_self) } == SUCCESS
    }

    /// Whether an array of this type is contiguous and in order, so that packing would not change it. Having no gap is
    /// not enough, because a type may list its parts in any order.
    pub fn is_dense(self) -> bool {
        let counts = match self.combiner() {
            combiner if MPI.predefined_combiners.contains(&combiner) => {
                return self.size() == Some(self.extent() as u64);
            }
            combiner if combiner == MPI.combiner_dup => 0,
            combiner if combiner == MPI.combiner_contiguous => 1,
            _ => return false,
        };
        let mut inner = MPI.no_datatype;
        let contents = function!(
            "PMPI_Type_get_contents_c",
            Datatype,
            i64,
            i64,
            i64,
            i64,
            &mut c_int,
            &mut i64,
            &mut i64,
            &mut Datatype
        );
        // SAFETY: a type with these combiners has one inner type and at most one count.
        let code = unsafe {
            match contents {
                Some(contents) => contents(self, counts, 0, counts, 1, &mut 0, &mut 0, &mut 0, &mut inner),
                None => PMPI_Type_get_contents(self, counts as c_int, 0, 1, &mut 0, &mut 0, &mut inner),
            }
        };
        if code != SUCCESS {
            return false;
        }
        let is_dense = inner.is_dense();
        if !inner.is_predefined() {
            inner.free();
        }
        is_dense
    }

    /// A new type whose one element is `count` elements of this type, for a count that does not fit an `int`.
    fn repeated(self, count: u64) -> Self {
        const PART: u64 = 1 << 30;
        let (part, mut whole) = (self.contiguous(PART as c_int), MPI.no_datatype);
        let lengths = [(count / PART) as c_int, (count % PART) as c_int];
        let offsets = [0, (count - count % PART) as i64 * self.extent()];
        let mut words = [0; 2];
        let types = Handles::within(&mut words);
        // SAFETY: each of the three arrays has two entries.
        unsafe {
            types.set(0, part);
            types.set(1, self);
            PMPI_Type_create_struct(2, lengths.as_ptr(), offsets.as_ptr(), types, &mut whole);
        }
        PMPI_Type_commit(&mut whole);
        part.free();
        whole
    }
}

/// Copies elements of any types and any count, by a message from this rank to itself. Each side is an address, a count
/// and a type.
///
/// # Safety
/// `from` must be readable and `to` writable.
pub unsafe fn copy_elements(
    from: (*const u8, u64, Datatype),
    to: (*mut u8, u64, Datatype),
    tag: c_int,
    only_self: Comm,
) -> c_int {
    let narrow = |count: u64, datatype: Datatype| match c_int::try_from(count) {
        Ok(count) => (count, datatype),
        Err(_) => (1, datatype.repeated(count)),
    };
    let ((from_count, from_type), (to_count, to_type)) = (narrow(from.1, from.2), narrow(to.1, to.2));
    let sendrecv = crate::library::native!(
        "MPI_Sendrecv",
        *const u8,
        c_int,
        Datatype,
        c_int,
        c_int,
        *mut u8,
        c_int,
        Datatype,
        c_int,
        c_int,
        Comm,
        Statuses
    );
    let status = Statuses::ignored();
    // SAFETY: the caller's promise.
    let code = unsafe {
        sendrecv(from.0, from_count, from_type, 0, tag, to.0, to_count, to_type, 0, tag, only_self, status)
    };
    for (used, given) in [(from_type, from.2), (to_type, to.2)] {
        if used != given {
            used.free();
        }
    }
    code
}
