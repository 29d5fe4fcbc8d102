//! Finds the places in the program from which collectives are called.
//!
//! The caller of the layer may be one of MPI's language bindings, so the stack has to be unwound. That takes some
//! microseconds, so only a random sample of the calls pays for it. No decision of the layer depends on the sample.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::totals::Totals;
use crate::library::LoadedFile;

/// On average, one call is sampled for this much time in a row's calls.
const SAMPLING_INTERVAL: Duration = Duration::from_millis(2);
/// The first calls of a row are always sampled.
const FIRST_CALLS: u64 = 4;
/// Enough frames for the layer's own, a profiler's and those of the Fortran bindings.
const FRAMES: usize = 16;
const MOST_STACKS: usize = 64;

type Stack = [usize; FRAMES];

pub struct SiteSample {
    stack: Stack,
    /// How many calls the sample stands for.
    weight: f64,
}

impl SiteSample {
    /// Samples the current call with a chance that grows with the time that the row's calls take.
    #[inline]
    pub fn maybe(totals: &Totals) -> Option<Box<Self>> {
        let chance = match totals.calls {
            0..FIRST_CALLS => 1.0,
            calls => (totals.inside.div_duration_f64(SAMPLING_INTERVAL) / calls as f64).min(1.0),
        };
        if fastrand::f64() >= chance {
            return None;
        }
        let mut frames = [std::ptr::null_mut::<c_void>(); FRAMES];
        // SAFETY: the array has that many entries.
        unsafe { libc::backtrace(frames.as_mut_ptr(), FRAMES as _) };
        Some(Box::new(Self { stack: frames.map(|frame| frame.addr()), weight: 1.0 / chance }))
    }
}

/// The sampled stacks of one row, each with an estimate of its seconds.
#[derive(Default)]
pub struct Stacks(BTreeMap<Stack, f64>);

impl Stacks {
    /// Adds the sample, if there is one, of a call that took `time`. A full table gives up its lightest stack.
    #[inline]
    pub fn add(&mut self, sample: Option<Box<SiteSample>>, time: Duration) {
        let Some(sample) = sample else { return };
        *self.0.entry(sample.stack).or_default() += sample.weight * time.as_secs_f64();
        if self.0.len() > MOST_STACKS
            && let Some((&lightest, _)) = self.0.iter().min_by(|a, b| a.1.total_cmp(b.1))
        {
            self.0.remove(&lightest);
        }
    }

    /// The site of each stack, with its seconds.
    pub fn sites(&self, files: &[LoadedFile]) -> impl Iterator<Item = (Site, f64)> {
        self.0.iter().filter_map(|(stack, &seconds)| Some((Site::of(stack, files)?, seconds)))
    }
}

/// A call site, in terms that are the same in every process.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub address: u64,
    pub function: Option<String>,
}

impl Site {
    /// The first frame that is above all those of the layer and is not MPI's.
    fn of(stack: &Stack, files: &[LoadedFile]) -> Option<Self> {
        let file_of = |address: usize| files.iter().find(|file| file.contains(address));
        let layer = file_of(stack[0])?;
        let above_layer = &stack[stack.iter().rposition(|&frame| layer.contains(frame))? + 1..];
        // A frame holds the address after its call.
        let calls = above_layer.iter().filter_map(|frame| frame.checked_sub(1));
        let (address, file) =
            calls.filter_map(|call| Some((call, file_of(call)?))).find(|(_, file)| !file.is_mpi())?;
        let path = match file.path.is_empty() {
            true => std::env::current_exe().ok()?.to_string_lossy().into(),
            false => file.path.to_string_lossy().into(),
        };
        Some(Self { file: path, address: (address - file.bias) as u64, function: exported_function(address) })
    }
}

fn exported_function(address: usize) -> Option<String> {
    // SAFETY: the struct is valid as zeros, `dladdr` only compares the address, and the name is a C string or null.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(std::ptr::without_provenance(address), &mut found);
        (!found.dli_sname.is_null()).then(|| CStr::from_ptr(found.dli_sname).to_string_lossy().into())
    }
}
