//! Library buffers and registered memory.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use outboard::Buffer;

use crate::arguments::{handle_output, non_null};
use crate::call::check_range;
use crate::context::{outboard_context, take};
use crate::status::{guard, outboard_status};

/// A library buffer, or registered memory. The agent already has access to it, so posting a call on it costs the
/// host the same at any size.
pub struct outboard_buffer {
    pub(crate) buffer: Buffer<u8>,
    owner: outboard_context,
}

/// Allocates a library buffer of zeros, aligned to a page. In the host and thread modes, form a team first.
/// A forked child gets its own copy of the memory.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_buffer_allocate(
    context: Option<&outboard_context>,
    bytes: usize,
    buffer: Option<&mut MaybeUninit<*mut outboard_buffer>>,
) -> outboard_status {
    guard(|| {
        let (out, owner) = (handle_output(buffer, "buffer")?, non_null(context, "context")?);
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
        let (out, owner) = (handle_output(buffer, "buffer")?, non_null(context, "context")?);
        owner.check()?;
        check_range(address, bytes, "address")?;
        // SAFETY: the caller keeps the memory valid, and this crate never uses a buffer as a slice.
        let buffer = unsafe { owner.context.register_raw(address.cast(), bytes) }?;
        *out = Box::into_raw(Box::new(outboard_buffer { buffer, owner: owner.clone() }));
        Ok(())
    })
}

/// Returns the address of the buffer's first byte, or NULL if the handle is NULL or was inherited through fork.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_buffer_address(buffer: Option<&outboard_buffer>) -> *mut c_void {
    let own = buffer.filter(|buffer| !buffer.owner.context.is_inherited());
    own.map_or(ptr::null_mut(), |buffer| buffer.buffer.as_raw_ptr().cast())
}

/// Frees a library buffer or ends a registration. If a request still uses the buffer, that happens when the request
/// is freed. A NULL handle is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_buffer_free(buffer: Option<Box<outboard_buffer>>) -> outboard_status {
    guard(|| buffer.map_or(Ok(()), |buffer| take(buffer, |buffer| &buffer.owner).map(drop)))
}
