//! Validates and converts the arguments that C passes.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::time::Duration;
use std::{ptr, slice};

use crate::status::{CallError, Result};

/// No release will have a struct this large, so a larger `size` field must be uninitialised.
const LARGEST_STRUCT_BYTES: usize = 1024;

/// Refuses a null pointer.
#[inline]
pub(crate) fn non_null<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| CallError::argument(format!("{name} is NULL")))
}

/// Checks the output argument for a new handle, and sets it to null, which it stays unless the call succeeds.
#[inline]
pub(crate) fn handle_output<'a, T>(
    out: Option<&'a mut MaybeUninit<*mut T>>,
    name: &str,
) -> Result<&'a mut *mut T> {
    let out = out.ok_or_else(|| CallError::argument(format!("the place for the {name} is NULL")))?;
    Ok(out.write(ptr::null_mut()))
}

/// A struct of parameters.
///
/// # Safety
/// It starts with its size as a `usize`, has no padding, and is valid when zeroed.
pub(crate) unsafe trait Params: Sized {
    const NAME: &str;
    /// Its size in the first release that had it.
    const FIRST_BYTES: usize;
}

/// Copies a struct from a program of any release. Fields that the program does not know are zero, and those that
/// this library does not know must be. Null gives zeros.
///
/// # Safety
/// `from` is null, or has as many valid bytes as its first field says.
#[inline]
pub(crate) unsafe fn params<T: Params>(from: *const T) -> Result<T> {
    let mut copy = MaybeUninit::<T>::zeroed();
    if !from.is_null() {
        // SAFETY: the struct starts with its size.
        let size = unsafe { from.cast::<usize>().read() };
        if size == size_of::<T>() {
            // SAFETY: the caller's promise.
            return Ok(unsafe { from.read() });
        } else if !(T::FIRST_BYTES..=LARGEST_STRUCT_BYTES).contains(&size) || size % size_of::<usize>() != 0 {
            return Err(CallError::argument(format!("{0}.size is {size}; set it to sizeof({0})", T::NAME)));
        }
        // SAFETY: the caller's promise; no release's struct has padding.
        let bytes = unsafe { slice::from_raw_parts(from.cast::<u8>(), size) };
        let (known, unknown) = bytes.split_at(size.min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            let (name, version) = (T::NAME, env!("CARGO_PKG_VERSION"));
            return Err(CallError::argument(format!(
                "{name} sets a field that release {version} does not have; upgrade liboutboard"
            )));
        }
        // SAFETY: `known` is no longer than the copy. It is taken from `from`, so that pointers stay pointers.
        unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), copy.as_mut_ptr().cast(), known.len()) };
    }
    // SAFETY: each field is zero or the caller's.
    Ok(unsafe { copy.assume_init() })
}

/// Fills as much of a program's struct as both it and this library know.
///
/// # Safety
/// `size` is 0, or `to` has that many writable bytes.
pub(crate) unsafe fn write_params<T: Params>(from: &T, to: *mut T, size: usize) {
    if size != 0 {
        // SAFETY: the caller's promise, and `from` is no shorter than what is copied.
        unsafe {
            ptr::copy_nonoverlapping(ptr::from_ref(from).cast::<u8>(), to.cast(), size.min(size_of::<T>()))
        };
    }
}

/// An optional string. An empty one counts as not given.
///
/// # Safety
/// `pointer` is null, or a C string.
pub(crate) unsafe fn text(pointer: *const c_char, name: &str) -> Result<Option<String>> {
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    let text = text.map_err(|_| CallError::argument(format!("{name} is not UTF-8")))?.trim();
    Ok((!text.is_empty()).then(|| text.into()))
}

/// Milliseconds, or `OUTBOARD_FOREVER`.
#[inline]
pub(crate) fn duration(ms: u64) -> Duration {
    if ms == crate::request::OUTBOARD_FOREVER { Duration::MAX } else { Duration::from_millis(ms) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that has grown by one field.
    #[repr(C)]
    #[derive(Debug, PartialEq)]
    struct Grown([usize; 3]);

    // SAFETY: it is only integers.
    unsafe impl Params for Grown {
        const NAME: &str = "grown";
        const FIRST_BYTES: usize = 16;
    }

    fn read(words: &[usize]) -> Option<[usize; 3]> {
        // SAFETY: each size that is in range is the slice's own.
        unsafe { params::<Grown>(words.as_ptr().cast()) }.ok().map(|grown| grown.0)
    }

    #[test]
    fn structs_of_older_and_newer_programs_are_read() {
        assert_eq!(read(&[16, 5]), Some([16, 5, 0]));
        assert_eq!(read(&[24, 5, 6]), Some([24, 5, 6]));
        assert_eq!(read(&[32, 5, 6, 0]), Some([32, 5, 6]));
        assert_eq!(read(&[32, 5, 6, 7]), None);
        assert_eq!([0, 8, 20, 1 << 20].map(|size| read(&[size])), [None; 4]);
    }
}
