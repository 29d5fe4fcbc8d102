//! MPI's handles and statuses, whose sizes are known only at run time.
//!
//! A handle is an `int` in MPICH and a pointer elsewhere. On x86-64 and aarch64 both are passed in one register or one
//! 8-byte stack slot, so a handle here is a whole word. An `int` fills its low half, and the other half is ignored.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::MPI;

/// The bits of a word that belong to a handle.
static HANDLE_MASK: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Records that this MPI's handles are `int`s. It is called during `MPI_Init`, before any handle is looked at.
pub(super) fn use_int_handles() {
    HANDLE_MASK.store(u32::MAX as usize, Relaxed);
}

#[inline(always)]
fn handle_bytes() -> usize {
    if HANDLE_MASK.load(Relaxed) == usize::MAX { size_of::<usize>() } else { size_of::<c_int>() }
}

pub trait Handle: Copy {
    fn from_bits(bits: usize) -> Self;
    fn bits(self) -> usize;
}

macro_rules! handles {
    ($($name:ident),*) => {$(
        /// MPI may write to a `&mut` of this, because the layer runs only on little-endian machines. The application's
        /// own handles may be narrower, so they are reached through [`Handles`].
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(usize);

        impl Handle for $name {
            #[inline(always)]
            fn from_bits(bits: usize) -> Self {
                Self(bits)
            }

            #[inline(always)]
            fn bits(self) -> usize {
                self.0 & HANDLE_MASK.load(Relaxed)
            }
        }

        impl PartialEq for $name {
            #[inline(always)]
            fn eq(&self, other: &Self) -> bool {
                Self(self.0 ^ other.0).bits() == 0
            }
        }

        impl Eq for $name {}

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl Ord for $name {
            #[inline]
            fn cmp(&self, other: &Self) -> Ordering {
                self.bits().cmp(&other.bits())
            }
        }
    )*};
}
handles!(Comm, Datatype, Errhandler, Group, Info, Operator, Request);

/// A pointer to one handle or to an array of them, in MPI's own layout.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handles<T>(*mut u8, PhantomData<T>);

impl<T: Handle> Handles<T> {
    /// Uses `words` as an array of as many handles.
    pub fn within(words: &mut [usize]) -> Self {
        Self(words.as_mut_ptr().cast(), PhantomData)
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The array from `index` on.
    #[inline]
    pub fn at(self, index: usize) -> Self {
        Self(self.0.wrapping_add(index * handle_bytes()), PhantomData)
    }

    /// # Safety
    /// The array must have that entry.
    #[inline]
    pub unsafe fn get(self, index: usize) -> T {
        let place = self.at(index).0;
        // SAFETY: the caller's promise.
        T::from_bits(unsafe {
            match handle_bytes() {
                4 => place.cast::<u32>().read() as usize,
                _ => place.cast::<usize>().read(),
            }
        })
    }

    /// # Safety
    /// The array must have that entry, and be writable.
    #[inline]
    pub unsafe fn set(self, index: usize, handle: T) {
        let place = self.at(index).0;
        // SAFETY: the caller's promise.
        unsafe {
            match handle_bytes() {
                4 => place.cast::<u32>().write(handle.bits() as u32),
                _ => place.cast::<usize>().write(handle.bits()),
            }
        }
    }
}

/// Room for one status of any MPI.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Status([u64; 4]);

/// A pointer to one status or to an array of them, in MPI's own layout. It may be `MPI_STATUS_IGNORE`, and then
/// writing through it does nothing.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Statuses(*mut u8);

impl Statuses {
    pub fn ignored() -> Self {
        Self(std::ptr::without_provenance_mut(MPI.no_status))
    }

    /// Uses `room` as an array of as many statuses.
    pub fn within(room: &mut [Status]) -> Self {
        Self(room.as_mut_ptr().cast())
    }

    #[inline]
    fn at(self, position: usize) -> Option<*mut u8> {
        (!self.0.is_null() && self.0.addr() != MPI.no_status)
            .then(|| self.0.wrapping_add(position * MPI.status_bytes))
    }

    /// Reads a status. An ignored one reads as zeros.
    ///
    /// # Safety
    /// The array must have an initialised status at `position`.
    pub unsafe fn get(self, position: usize) -> Status {
        let mut status = Status::default();
        if let Some(place) = self.at(position) {
            // SAFETY: the caller's promise, and no MPI's status is larger than `Status`.
            unsafe { place.copy_to_nonoverlapping((&raw mut status).cast(), MPI.status_bytes) };
        }
        status
    }

    /// Writes every field of a status except `MPI_ERROR`, which most calls must leave as it is.
    ///
    /// # Safety
    /// The array must have a status at `position`.
    #[inline]
    pub unsafe fn set(self, position: usize, status: &Status) {
        let Some(place) = self.at(position) else { return };
        let (source, error) = (std::ptr::from_ref(status).cast::<u8>(), MPI.status_error_offset);
        let rest = error + size_of::<c_int>();
        // SAFETY: the caller's promise, and no MPI's status is larger than `Status`.
        unsafe {
            place.copy_from_nonoverlapping(source, error);
            place.add(rest).copy_from_nonoverlapping(source.add(rest), MPI.status_bytes - rest);
        }
    }

    /// # Safety
    /// The array must have a status at `position`.
    #[inline]
    pub unsafe fn set_error(self, position: usize, code: c_int) {
        if let Some(place) = self.at(position) {
            // SAFETY: the caller's promise.
            unsafe { place.add(MPI.status_error_offset).cast::<c_int>().write(code) };
        }
    }
}

impl Status {
    /// The field `MPI_ERROR`.
    pub fn error(&self) -> c_int {
        // In every layout the field is the low half of a word.
        self.0[MPI.status_error_offset / size_of::<u64>()] as c_int
    }
}
