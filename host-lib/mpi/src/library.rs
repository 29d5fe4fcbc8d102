//! Finds the MPI library that the program has loaded, and tells which binary interface it has.
//!
//! The layer is not linked to any MPI. It looks each function up at its first use, by which time the program has loaded
//! its library, even if it does that as late as Python does.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::print_message;

/// The MPI library's function with this exact name and these argument types, or `None` if it has none.
macro_rules! function {
    ($name:expr $(, $argument:ty)*) => {{
        static FOUND: $crate::library::Symbol = $crate::library::Symbol::new();
        let address = FOUND.get_or_find(|| $crate::library::find($name));
        type Function = unsafe extern "C" fn($($argument),*) -> std::ffi::c_int;
        #[allow(unused_unsafe)]
        // SAFETY: it is a function or 0, and calling it takes a promise that it has this type.
        unsafe { std::mem::transmute::<usize, Option<Function>>(address) }
    }};
}
pub(crate) use function;

/// The MPI library's own version of a function that every MPI has, past the layer and past any profiler.
macro_rules! native {
    ($name:expr $(, $argument:ty)*) => {
        $crate::library::function!(concat!("P", $name) $(, $argument)*)
            .unwrap_or_else(|| $crate::library::exit_without($name))
    };
}
pub(crate) use native;

/// A binary interface: the sizes of MPI's types and the values of its constants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    OpenMpi,
    Mpich,
    /// The one that MPI 5 defines.
    Standard,
}

/// The cached result of a search for a function, which is 0 if there is none.
pub struct Symbol(AtomicUsize);

impl Symbol {
    const UNKNOWN: usize = usize::MAX;

    pub const fn new() -> Self {
        Self(AtomicUsize::new(Self::UNKNOWN))
    }

    #[inline(always)]
    pub fn get_or_find(&self, find: impl FnOnce() -> usize) -> usize {
        let mut address = self.0.load(Relaxed);
        if address == Self::UNKNOWN {
            address = find();
            self.0.store(address, Relaxed);
        }
        address
    }
}

/// A program or shared library in this process.
pub struct LoadedFile {
    /// This is empty for the program.
    pub path: CString,
    /// What the loader has added to each address in the file.
    pub bias: usize,
    pub segments: Vec<std::ops::Range<usize>>,
}

impl LoadedFile {
    pub fn all() -> Vec<Self> {
        unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
            // SAFETY: the loader describes one object with its name and headers, and `files` is the vector below.
            unsafe {
                let (object, files) = (&*object, &mut *files.cast::<Vec<LoadedFile>>());
                let (bias, path) = (object.dlpi_addr as usize, CStr::from_ptr(object.dlpi_name).into());
                let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
                let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
                    let start = bias.wrapping_add(header.p_vaddr as usize);
                    start..start + header.p_memsz as usize
                });
                files.push(LoadedFile { path, bias, segments: segments.collect() });
            }
            0
        }
        let mut files: Vec<Self> = Vec::new();
        // SAFETY: `add` expects this argument.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut files).cast()) };
        files
    }

    /// Whether its name is that of an MPI library or of one of its language bindings.
    pub fn is_mpi(&self) -> bool {
        self.path
            .to_bytes()
            .rsplit(|&byte| byte == b'/')
            .next()
            .is_some_and(|name| name.starts_with(b"libmpi"))
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments.iter().any(|segment| segment.contains(&address))
    }
}

/// Looks a name up with a `dlopen` handle, or with one of the special handles of `dlsym`.
fn look_up(handle: *mut c_void, name: &CStr) -> usize {
    // SAFETY: the handle is valid, because the layer never closes one, and the name is a C string.
    let address = unsafe { libc::dlsym(handle, name.as_ptr()) };
    if address.is_null() {
        // The program must not find the layer's failure in its own next call of `dlerror`.
        // SAFETY: it only reads and clears this thread's message.
        unsafe { libc::dlerror() };
    }
    address.expose_provenance()
}

/// The handle through which MPI's functions are found. A library that was loaded with `RTLD_LOCAL` is not among those
/// that follow the layer, and needs a handle of its own.
fn handle() -> Option<*mut c_void> {
    static HANDLE: OnceLock<usize> = OnceLock::new();
    let has_mpi = |handle: &*mut c_void| look_up(*handle, c"PMPI_Comm_rank") != 0;
    // SAFETY: the path is a C string, and nothing is loaded that was not before.
    let open =
        |file: LoadedFile| unsafe { libc::dlopen(file.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if HANDLE.get().is_none() {
        let local = || {
            let files = LoadedFile::all().into_iter().filter(LoadedFile::is_mpi);
            files.map(open).filter(|handle| !handle.is_null()).find(has_mpi)
        };
        let _ = HANDLE.set(Some(libc::RTLD_NEXT).filter(has_mpi).or_else(local)?.expose_provenance());
    }
    HANDLE.get().map(|&handle| std::ptr::with_exposed_provenance_mut(handle))
}

fn c_name(name: &str) -> CString {
    CString::new(name).expect("a name has no NUL")
}

/// The address of a function of the MPI library, or 0. Open MPI 4 has the persistent collectives as an extension, so a
/// name is also tried with `MPIX_`.
#[cold]
pub fn find(name: &str) -> usize {
    let Some(handle) = handle() else { return 0 };
    match look_up(handle, &c_name(name)) {
        0 if name.ends_with("_init") => look_up(handle, &c_name(&name.replacen("MPI_", "MPIX_", 1))),
        address => address,
    }
}

/// The address of a profiler's version of an `MPI_` function, if one comes between the layer and MPI, and otherwise 0.
#[cold]
pub fn find_profiler(name: &str) -> usize {
    let (next, native) = (look_up(libc::RTLD_NEXT, &c_name(name)), find(&format!("P{name}")));
    let is_mpis_own = LoadedFile::all().iter().any(|file| file.contains(next) && file.contains(native));
    if is_mpis_own { 0 } else { next }
}

/// The address of a global variable of the MPI library, or 0. The program may hold the only copy that is in use, so the
/// search starts there.
pub fn object(name: &CStr) -> usize {
    match look_up(libc::RTLD_DEFAULT, name) {
        0 => handle().map_or(0, |handle| look_up(handle, name)),
        address => address,
    }
}

#[cold]
pub fn exit_without(name: &str) -> ! {
    print_message(format!("error: no MPI library in this process has {name}"));
    std::process::exit(1)
}

/// The library's description of itself.
fn version_text() -> String {
    let mut text = vec![0u8; 16 << 10];
    if let Some(version) = function!("PMPI_Get_library_version", *mut c_char, &mut c_int) {
        // SAFETY: MPI allows this call at any time, and no library writes more than 8 KiB.
        unsafe { version(text.as_mut_ptr().cast(), &mut 0) };
    }
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
}

/// The library's name and release.
pub fn name() -> String {
    let text = version_text();
    let words = text.split(['\n', ',']).next().unwrap_or_default().split_whitespace();
    words.filter(|word| *word != "Version:").collect::<Vec<_>>().join(" ")
}

/// The library's binary interface, or `None` if the layer does not know it.
pub fn abi() -> Option<Abi> {
    const MPICH_AND_ITS_KIN: [&str; 4] = ["MPICH", "MVAPICH", "Intel(R) MPI", "MPI VERSION    : CRAY MPICH"];
    let mut standard_version = -1;
    if let Some(version) = function!("PMPI_Abi_get_version", &mut c_int, &mut c_int) {
        // SAFETY: it takes only references, and MPI allows it at any time.
        unsafe { version(&mut standard_version, &mut 0) };
    }
    let text = version_text();
    let starts_with = |starts: &[&str]| starts.iter().any(|start| text.starts_with(start));
    match standard_version {
        1 => Some(Abi::Standard),
        2.. => None,
        _ if starts_with(&["Open MPI v4.", "Open MPI v5."]) && object(c"ompi_mpi_comm_world") != 0 => {
            Some(Abi::OpenMpi)
        }
        _ => starts_with(&MPICH_AND_ITS_KIN).then_some(Abi::Mpich),
    }
}

/// Whether the process has loaded an MPI library and initialised it.
pub fn is_initialized() -> bool {
    let mut flag = 0;
    // SAFETY: it takes only a reference, and MPI allows it at any time.
    function!("PMPI_Initialized", &mut c_int).is_some_and(|ask| unsafe { ask(&mut flag) } == 0 && flag != 0)
}
