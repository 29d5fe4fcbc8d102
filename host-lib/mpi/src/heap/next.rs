//! The allocator that the program would use without the layer.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

type Malloc = unsafe extern "C" fn(usize) -> *mut c_void;
type Free = unsafe extern "C" fn(*mut c_void);

pub struct Functions {
    pub malloc: Malloc,
    pub calloc: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    pub realloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    pub free: Free,
    pub posix_memalign: unsafe extern "C" fn(*mut *mut c_void, usize, usize) -> c_int,
    pub aligned_alloc: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    pub memalign: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    pub valloc: Malloc,
    pub malloc_usable_size: unsafe extern "C" fn(*mut c_void) -> usize,
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Returns `None` only while the functions are being looked up. Old C libraries allocate during that, and cope if they
/// cannot. No other thread exists yet, since starting one allocates.
#[inline]
pub fn functions() -> Option<&'static Functions> {
    FUNCTIONS.get().or_else(look_up)
}

#[cold]
#[expect(clippy::missing_transmute_annotations, reason = "the fields have the types")]
fn look_up() -> Option<&'static Functions> {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if HAS_STARTED.swap(true, Relaxed) {
        return None;
    }
    // SAFETY: the C library has each of these functions, with these types.
    Some(FUNCTIONS.get_or_init(|| unsafe {
        Functions {
            malloc: transmute(next(c"malloc")),
            calloc: transmute(next(c"calloc")),
            realloc: transmute(next(c"realloc")),
            free: transmute(next(c"free")),
            posix_memalign: transmute(next(c"posix_memalign")),
            aligned_alloc: transmute(next(c"aligned_alloc")),
            memalign: transmute(next(c"memalign")),
            valloc: transmute(next(c"valloc")),
            malloc_usable_size: transmute(next(c"malloc_usable_size")),
        }
    }))
}

fn next(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

/// Whether it is the C library's. Other allocators have further functions, which would be given the heap's blocks.
pub fn is_c_library() -> bool {
    let file_of = |name| {
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` accepts any address, and fills `found` if it succeeds.
        unsafe { (libc::dladdr(next(name), found.as_mut_ptr()) != 0).then(|| found.assume_init().dli_fbase) }
    };
    file_of(c"malloc") == file_of(c"gnu_get_libc_version")
}

/// Allocates and frees through whichever `malloc` the program's calls reach.
pub fn allocate_as_the_program_does() {
    // SAFETY: every process has these functions, with these types.
    unsafe {
        let [malloc, free] = [c"malloc", c"free"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        transmute::<*mut c_void, Free>(free)(transmute::<*mut c_void, Malloc>(malloc)(1));
    }
}
