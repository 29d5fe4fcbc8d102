//! Finds the MPI library underneath the layer, and checks that it is the right one.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use crate::print_message;

/// The MPI library's own function of this name and these argument types.
macro_rules! native {
    ($name:expr $(, $argument:ty)*) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static FOUND: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        let mut address = FOUND.load(Relaxed);
        if address.is_null() {
            address = $crate::library::find(concat!("P", $name));
            FOUND.store(address, Relaxed);
        }
        type Function = unsafe extern "C" fn($($argument),*) -> std::ffi::c_int;
        #[allow(unused_unsafe)]
        // SAFETY: it is a function, and calling it takes a promise that it has this type.
        unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>(address) }
    }};
}
pub(crate) use native;

const BUILT_FOR: &str = if cfg!(open_mpi) { "Open MPI" } else { "MPICH" };
const REMEDY: &str =
    "build it with the program's MPI: MPICC=/path/to/mpicc cargo build --release -p outboard-mpi";

#[cold]
pub fn find(name: &str) -> *mut c_void {
    let symbol = CString::new(name).expect("a name has no NUL");
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_NEXT, symbol.as_ptr()) };
    if address.is_null() {
        print_message(format!(
            "no MPI library after liboutboard_mpi.so has {name}; link the layer before MPI, and {REMEDY}"
        ));
        std::process::exit(1);
    }
    address
}

/// Ends the process if it has loaded a second MPI, or one of the other family. Their handles differ even in width,
/// so no call could be passed on.
pub fn refuse_another_mpi() {
    let mut versions: Vec<*mut c_void> =
        loaded_files().iter().filter_map(|file| version_call(file)).collect();
    versions.sort_unstable();
    versions.dedup();
    let described: Vec<String> = versions.into_iter().map(describe).collect();
    if described.len() > 1 || described.iter().any(|text| text.starts_with("Open MPI") != cfg!(open_mpi)) {
        let loaded = described.join(" and ");
        print_message(format!(
            "wrong MPI: liboutboard_mpi.so was built for {BUILT_FOR}, and this process has loaded {loaded}; {REMEDY}"
        ));
        std::process::exit(1);
    }
}

fn loaded_files() -> Vec<CString> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, whose name is a C string, and `files` is the vector below.
        unsafe { (*files.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    let mut files: Vec<CString> = Vec::new();
    // SAFETY: `add` expects this argument.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut files).cast()) };
    files.retain(|file| {
        file.to_string_lossy().rsplit('/').next().is_some_and(|name| name.starts_with("libmpi"))
    });
    files
}

/// The `MPI_Get_library_version` that a loaded file has or is linked to.
fn version_call(file: &CStr) -> Option<*mut c_void> {
    // SAFETY: the names are C strings, and the file stays loaded since it was before.
    unsafe {
        let object =
            std::ptr::NonNull::new(libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let address = libc::dlsym(object.as_ptr(), c"PMPI_Get_library_version".as_ptr());
        libc::dlclose(object.as_ptr());
        (!address.is_null()).then_some(address)
    }
}

/// A library's name and release.
fn describe(version_call: *mut c_void) -> String {
    type VersionFn = unsafe extern "C" fn(*mut c_char, &mut c_int) -> c_int;
    let mut text = vec![0u8; 16 << 10];
    // SAFETY: every MPI has this call with this type, allows it at any time, and writes at most 8 KiB.
    unsafe { std::mem::transmute::<*mut c_void, VersionFn>(version_call)(text.as_mut_ptr().cast(), &mut 0) };
    let first = text.split(|byte| b"\0\n,".contains(byte)).next().unwrap_or_default();
    String::from_utf8_lossy(first)
        .split_whitespace()
        .filter(|word| *word != "Version:")
        .collect::<Vec<_>>()
        .join(" ")
}
