//! Library buffers as Python objects, and the map that finds the buffer behind an address.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Weak};

use outboard::RawBuffer;
use parking_lot::Mutex;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

/// A context's library buffers, by address. It is locked only with the GIL held, so a fork never finds it locked.
#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<BTreeMap<usize, Weak<outboard::Buffer<u8>>>>>);

impl Buffers {
    /// Makes `buffer` a Python object. Any array that lies inside it is then known to be library memory.
    pub fn adopt(&self, buffer: outboard::Buffer<u8>) -> Buffer {
        let (bytes, buffer) = (buffer.len(), Arc::new(buffer));
        self.0.lock().insert(buffer.as_raw_ptr().expose_provenance(), Arc::downgrade(&buffer));
        Buffer { buffer, bytes, buffers: self.clone() }
    }

    /// Names a range as a part of a library buffer, if it is one.
    pub fn find(&self, address: usize, bytes: usize) -> Option<RawBuffer> {
        let buffer = self.0.lock().range(..=address).next_back()?.1.upgrade()?;
        RawBuffer::within(&buffer, std::ptr::with_exposed_provenance(address), bytes)
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }
}

/// Writable bytes in a library buffer, for the buffer protocol.
#[pyclass(frozen, module = "outboard._native")]
pub struct Buffer {
    buffer: Arc<outboard::Buffer<u8>>,
    bytes: usize,
    buffers: Buffers,
}

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (start, bytes) = (this.get().buffer.as_raw_ptr(), this.get().bytes);
        // SAFETY: Python passes a view to fill. The view takes a reference to this object, which owns the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start.cast(), bytes as isize, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.buffers.0.lock().remove(&self.buffer.as_raw_ptr().addr());
    }
}

/// The address of the first byte of a `memoryview`, which stays valid for as long as the view does.
#[pyfunction]
pub fn address_of(view: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(PyUntypedBuffer::get(view)?.buf_ptr().expose_provenance())
}
