//! Each kernel beside a bare streaming loop over the same buffers: two inputs, two outputs.
//!
//! `cargo bench -p outboard-kernels --features bench [-- REGEX]`. Names are `ISA/TYPE/OP/BYTES`.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use outboard_kernels::{Isa, Reduction};
use outboard_proto::{DataType, Op};

const SIZES: [usize; 2] = [1 << 20, 16 << 20];

/// What a C compiler makes of `c[i] = d[i] = a[i] + b[i]` over `restrict` pointers.
fn stream([a, b, c, d]: &mut [&mut [u8]; 4]) {
    #[inline(always)]
    fn sum(a: &[u8], b: &[u8], c: &mut [u8], d: &mut [u8]) {
        let inputs = a.as_chunks().0.iter().zip(b.as_chunks().0);
        for ((a, b), (c, d)) in inputs.zip(c.as_chunks_mut().0.iter_mut().zip(d.as_chunks_mut().0)) {
            *c = u32::from_ne_bytes(*a).wrapping_add(u32::from_ne_bytes(*b)).to_ne_bytes();
            *d = *c;
        }
    }
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        fn avx2(a: &[u8], b: &[u8], c: &mut [u8], d: &mut [u8]) {
            sum(a, b, c, d);
        }
        #[target_feature(enable = "avx512f")]
        fn avx512(a: &[u8], b: &[u8], c: &mut [u8], d: &mut [u8]) {
            sum(a, b, c, d);
        }
        match Isa::chosen().name() {
            // SAFETY: the kernels have found that the processor has it.
            "avx2" => return unsafe { avx2(a, b, c, d) },
            // SAFETY: likewise.
            "avx512" => return unsafe { avx512(a, b, c, d) },
            _ => {}
        }
    }
    sum(a, b, c, d);
}

fn kernel(isa: Isa, r: &Reduction, [a, b, c, d]: &mut [&mut [u8]; 4]) {
    let elements = a.len() / r.dtype.bytes();
    // SAFETY: the four slices are apart and equally long.
    unsafe { isa.reduce(r, &[a.as_ptr(), b.as_ptr()], &[c.as_mut_ptr(), d.as_mut_ptr()], elements) }
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Four buffers of `bytes` that start at page boundaries, the first two holding inputs.
fn buffers<'a>(memory: &'a mut [u8], r: &Reduction, bytes: usize) -> [&'a mut [u8]; 4] {
    let start = memory.as_ptr().align_offset(4096);
    let mut parts = memory[start..].chunks_mut(bytes.next_multiple_of(4096));
    std::array::from_fn(|index| {
        let part = &mut parts.next().expect("room for four")[..bytes];
        if index < 2 {
            outboard_reference::fill(r.dtype, r.op, index as u32, 2, 1, part);
        }
        part
    })
}

fn main() {
    let brief = Duration::from_millis(100);
    let criterion = Criterion::default().sample_size(10).nresamples(2000).warm_up_time(brief);
    let mut criterion = criterion.measurement_time(3 * brief).configure_from_args();
    let mut memory = vec![1; 4 * SIZES[1] + 4096];
    let mut table = Vec::new();
    let pairs = DataType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    for (dtype, op) in pairs.filter(|&(dtype, op)| dtype.supports(op)) {
        let r = Reduction { dtype, op, narrow: false, partial_inputs: 0, finish: Some(2) };
        for isa in Isa::available().filter(|&isa| isa.name() != "scalar" || isa == Isa::chosen()) {
            let name = format!("{}/{dtype}/{op}", isa.name());
            let mut group = criterion.benchmark_group(&name);
            if matches!(op, Op::Sum | Op::Minloc) {
                let bytes = dtype.bytes().max(8);
                let mut small = buffers(&mut memory, &r, bytes);
                group.bench_function(bytes.to_string(), |bencher| {
                    bencher.iter(|| kernel(isa, black_box(&r), black_box(&mut small)));
                });
            }
            for bytes in SIZES {
                let mut ratios = Vec::new();
                group.throughput(Throughput::Bytes(4 * bytes as u64));
                group.bench_function(bytes.to_string(), |bencher| {
                    let mut buffers = buffers(&mut memory, &r, bytes);
                    let mut pair = || {
                        let bare = time(|| stream(black_box(&mut buffers)));
                        let ours = time(|| kernel(isa, &r, &mut buffers));
                        ratios.push(bare.div_duration_f64(ours));
                        ours
                    };
                    bencher.iter_custom(|iterations| (0..iterations).map(|_| pair()).sum());
                });
                ratios.sort_by(f64::total_cmp);
                table.extend(ratios.get(ratios.len() / 2).map(|&ratio| (format!("{name}/{bytes}"), ratio)));
            }
        }
    }
    println!("Bandwidth as a share of a streaming loop's (median of alternating runs):");
    for (name, ratio) in table {
        println!("{name:36} {:4.0}%", 100.0 * ratio);
    }
}
