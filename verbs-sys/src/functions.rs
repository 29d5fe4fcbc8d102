//! Loads libibverbs, and calls its exported functions.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::types::*;

static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();

/// Loads the library on the first call, or says why it cannot be used. It is never unloaded.
pub fn load() -> Result<(), &'static str> {
    let open = || {
        // SAFETY: the initialisers of libibverbs need nothing from the caller.
        let library = unsafe { Library::new("libibverbs.so.1") }.map_err(|error| {
            format!("libibverbs is not installed ({error}); install rdma-core 35 or later to use RDMA")
        })?;
        Functions::bind(library)
            .map_err(|error| format!("this libibverbs is too old ({error}); install rdma-core 35 or later"))
    };
    FUNCTIONS.get_or_init(open).as_ref().map(drop).map_err(String::as_str)
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) -> $result,)*
            _library: Library,
        }

        impl Functions {
            fn bind(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: each field has the type that `verbs.h` gives its function, and the table keeps the library.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* _library: library }) }
            }
        }

        $(
            /// # Safety
            /// [`load`] must have succeeded, and the arguments must be valid for the C function of this name.
            pub unsafe fn $name($($argument: $type),*) -> $result {
                let functions = FUNCTIONS.get().and_then(|loaded| loaded.as_ref().ok()).expect("libibverbs is loaded");
                // SAFETY: the caller promises it.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*

        /// The name of each function, and the sizes of its result and of its arguments.
        #[cfg(test)]
        pub(crate) const SIGNATURES: &[(&str, usize, &[usize])] =
            &[$((stringify!($name), size_of::<$result>(), &[$(size_of::<$type>()),*])),*];
    };
}

functions! {
    fn ibv_is_fork_initialized() -> c_uint;
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(list: *mut *mut ibv_device) -> ();
    fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(context: *mut ibv_context) -> c_int;
    fn ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut ibv_port_attr) -> c_int;
    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut u16) -> c_int;
    fn _ibv_query_gid_table(
        context: *mut ibv_context, entries: *mut ibv_gid_entry, most: usize, flags: u32, entry_bytes: usize
    ) -> isize;
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(event: *mut ibv_async_event) -> ();
    fn ibv_event_type_str(event_type: c_uint) -> *const c_char;
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(domain: *mut ibv_pd, start: *mut c_void, bytes: usize, iova: u64, access: c_uint) -> *mut ibv_mr;
    fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(
        context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int
    ) -> *mut ibv_cq;
    fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, user: *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint) -> ();
    fn ibv_wc_status_str(status: c_uint) -> *const c_char;
    fn ibv_create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
    fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
}
