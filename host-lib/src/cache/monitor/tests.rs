//! The monitor against the real kernel.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::MutexGuard;

use rustix::fs::MemfdFlags;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::*;

const BYTES: usize = 1 << 20;
const PART: usize = BYTES / 4;
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The tests take turns, because a late event of one could end a watch of another on the same addresses.
fn monitor() -> (Arc<Monitor>, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    (Monitor::get().unwrap(), lock(&TURN))
}

fn map(at: *mut c_void, bytes: usize, flags: MapFlags) -> *mut c_void {
    // SAFETY: the tests replace only their own mappings.
    unsafe { mm::mmap_anonymous(at, bytes, ACCESS, flags) }.unwrap()
}

fn watch(monitor: &Arc<Monitor>, start: *mut c_void, bytes: usize) -> Option<Watch> {
    while !monitor.catch_up() {}
    monitor.watch(start.addr()..start.addr() + bytes)
}

fn is_intact(monitor: &Monitor, watch: &Watch) -> bool {
    while !monitor.catch_up() {}
    watch.is_intact()
}

#[test]
fn every_way_of_losing_a_page_ends_only_the_watch_of_that_page() {
    let (monitor, _alone) = monitor();
    for change in ["munmap", "mmap", "dontneed", "free", "shrink", "move", "dontunmap"] {
        let start = map(ptr::null_mut(), BYTES, MapFlags::PRIVATE);
        let last = start.wrapping_byte_add(BYTES - PART);
        let (kept, lost) = (watch(&monitor, start, PART).unwrap(), watch(&monitor, last, PART).unwrap());
        let elsewhere = || map(ptr::null_mut(), PART, MapFlags::PRIVATE);
        // SAFETY: the mapping is the test's own.
        unsafe {
            start.write_bytes(1, BYTES);
            assert!(is_intact(&monitor, &lost));
            match change {
                "munmap" => mm::munmap(last, PART),
                "mmap" => Ok(_ = map(last, PART, MapFlags::PRIVATE | MapFlags::FIXED)),
                "dontneed" => mm::madvise(last, PART, Advice::LinuxDontNeed),
                "free" => mm::madvise(last, PART, Advice::LinuxFree),
                "shrink" => mm::mremap(start, BYTES, BYTES - PART, MremapFlags::empty()).map(drop),
                "move" => mm::mremap_fixed(last, PART, PART, MremapFlags::MAYMOVE, elsewhere()).map(drop),
                _ => {
                    let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
                    mm::mremap_fixed(last, PART, PART, flags, elsewhere()).map(drop)
                }
            }
            .unwrap();
        }
        assert!(!is_intact(&monitor, &lost) && is_intact(&monitor, &kept), "{change}");
    }
}

#[test]
fn a_mapping_with_a_watched_part_can_still_grow_and_fault() {
    let ((monitor, _alone), start) = (monitor(), map(ptr::null_mut(), BYTES, MapFlags::PRIVATE));
    let _watch = watch(&monitor, start.wrapping_byte_add(PART), PART).unwrap();
    // SAFETY: the mapping is the test's own.
    let grown = unsafe {
        let grown = mm::mremap(start, BYTES, 64 * BYTES, MremapFlags::MAYMOVE).unwrap();
        std::slice::from_raw_parts_mut(grown.cast::<u8>(), BYTES)
    };
    // Here it is the kernel that first touches the pages.
    std::io::Read::read_exact(&mut File::open("/dev/zero").unwrap(), grown).unwrap();
}

#[test]
fn files_and_shared_memory_are_not_watched() {
    let (monitor, _alone) = monitor();
    assert!(watch(&monitor, map(ptr::null_mut(), BYTES, MapFlags::SHARED), BYTES).is_none());
    let file = rustix::fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, BYTES as u64).unwrap();
    for flags in [MapFlags::SHARED, MapFlags::PRIVATE] {
        // SAFETY: the kernel picks the address.
        let start = unsafe { mm::mmap(ptr::null_mut(), BYTES, ACCESS, flags, &file, 0) }.unwrap();
        assert!(watch(&monitor, start, BYTES).is_none());
    }
}

/// The other thread is still inside its `mmap` when this one sees the new page.
#[test]
fn a_change_is_known_as_soon_as_another_thread_can_see_it() {
    let (monitor, _alone) = monitor();
    let start = map(ptr::null_mut(), PART, MapFlags::PRIVATE);
    // SAFETY: the address stays mapped, and is only accessed atomically.
    let (address, byte) = (start.expose_provenance(), unsafe { AtomicU8::from_ptr(start.cast()) });
    for _ in 0..100 {
        byte.store(1, SeqCst);
        let watch = watch(&monitor, start, PART).unwrap();
        thread::scope(|scope| {
            let at = move || ptr::with_exposed_provenance_mut(address);
            scope.spawn(move || _ = map(at(), PART, MapFlags::PRIVATE | MapFlags::FIXED));
            while byte.load(SeqCst) == 1 {
                thread::yield_now();
            }
            assert!(!(monitor.catch_up() && watch.is_intact()));
        });
    }
}

#[test]
fn only_private_anonymous_mappings_without_a_hole_qualify() {
    let maps: &[u8] = b"1000-2000 rw-p 00000000 fe:00 77 /a file\xff\n2000-4000 rw-p 00000000 00:00 0 [heap]\n\
        4000-6000 r--p 00000000 00:00 0\n7000-8000 rw-p 00000000 00:00 0\n8000-9000 rw-s 00000000 00:01 5 /dev/zero";
    for (range, expected) in [
        (0x2010..0x2020, Some(0x2000..0x4000)),
        (0x3fff..0x6000, Some(0x2000..0x6000)),
        (0x1fff..0x2020, None),
        (0x5000..0x7001, None),
        (0x7000..0x8001, None),
        (0x9000..0x9001, None),
    ] {
        let lines = maps.split(|&byte| byte == b'\n').map(<[u8]>::to_vec);
        assert_eq!(private_anonymous_mappings(lines, &range), expected, "{range:x?}");
    }
}
