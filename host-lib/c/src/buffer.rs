//! Memory that the agent reaches at no cost for each call.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use outboard::Buffer;

use crate::arguments::{cleared, given};
use crate::call::check_range;
use crate::context::{outboard_context, take};
use crate::status::{guard, outboard_status};

/// A library buffer, or registered memory. Calls that name it cost the host the same at any size.
pub struct outboard_buffer {
    pub(crate) buffer: Buffer<u8>,
    owner: outboard_context,
}

/// Allocates a library buffer of zeros, aligned to a page. In the host and thread modes, form a team first.
/// A forked child does not inherit its memory.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_buffer_allocate(
    context: Option<&outboard_context>,
    bytes: usize,
    buffer: Option<&mut MaybeUninit<*mut outboard_buffer>>,
) -> outboard_status {
    guard(|| {
        let (out, owner) = (cleared(buffer, "buffer")?, given(context, "context")?);
        let buffer = owner.context.buffer(bytes)?;
        *out = Box::into_raw(Box::new(outboard_buffer { buffer, owner: owner.clone() }));
        Ok(())
    })
}

/// Registers the application's own memory. It must stay mapped and writable until the handle, and every request
/// that names it, has been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_buffer_register(
    context: Option<&outboard_context>,
    address: *mut c_void,
    bytes: usize,
    buffer: Option<&mut MaybeUninit<*mut outboard_buffer>>,
) -> outboard_status {
    guard(|| {
        let (out, owner) = (cleared(buffer, "buffer")?, given(context, "context")?);
        owner.check()?;
        check_range(address, bytes, "address")?;
        // SAFETY: the caller keeps the memory valid, and this crate never uses a buffer as a slice.
        let buffer = unsafe { owner.context.register_raw(address.cast(), bytes) }?;
        *out = Box::into_raw(Box::new(outboard_buffer { buffer, owner: owner.clone() }));
        Ok(())
    })
}

/// The buffer's first byte. It is NULL if the handle is NULL or the parent process's.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_buffer_address(buffer: Option<&outboard_buffer>) -> *mut c_void {
    let own = buffer.filter(|buffer| !buffer.owner.context.is_inherited());
    own.map_or(ptr::null_mut(), |buffer| buffer.buffer.as_raw_ptr().cast())
}

/// Frees a library buffer or ends a registration, once no request names it. It does nothing with NULL.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_buffer_free(buffer: Option<Box<outboard_buffer>>) -> outboard_status {
    guard(|| buffer.map_or(Ok(()), |buffer| take(buffer, |buffer| &buffer.owner).map(drop)))
}
