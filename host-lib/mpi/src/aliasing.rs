//! Finds the calls that MPI refuses because their input and output are the same memory.
//!
//! The standard forbids such calls, but each library checks only some of them, and programs rely on the rest. A refused
//! call must go to MPI, which reports it. An accepted one must not, because other ranks may offload their part of it.
//! So the layer asks the library, with a small call of the same kind on a communicator of one rank.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use outboard::Collective::{self, *};

use crate::abi::{Comm, Datatype, MPI, Operator, SUCCESS};
use crate::arguments::{Arguments, Flow};
use crate::layer::Layer;
use crate::library::native;
use crate::lock;

/// Whether MPI would refuse a call for its aliased buffers. The flow must be valid.
#[inline]
pub fn is_refused_alias(layer: &Layer, arguments: &Arguments, flow: &Flow) -> bool {
    let Flow::Apart { input: Some(input), output: Some(output) } = flow else { return false };
    let blocks = match arguments.collective {
        _ if arguments.send.is_in_place() => return false,
        // Its buffers may share a base address and yet have no block in common.
        Alltoallv => return false,
        Gather | Gatherv | Allgather | Allgatherv | Scatter | Scatterv => {
            input.own_block().zip(output.own_block())
        }
        _ => input.blocks().next().zip(output.blocks().next()),
    };
    blocks.is_some_and(|(from, to)| {
        let is_same = from.start == to.start && from.datatype == to.datatype && from.count.min(to.count) > 0;
        is_same && refuses(layer, arguments.collective, to.count.min(2) as c_int)
    })
}

/// Whether MPI refuses a collective of `count` elements whose buffers are the same. Open MPI accepts an allreduce of one
/// element, and refuses longer ones.
#[cold]
fn refuses(layer: &Layer, collective: Collective, count: c_int) -> bool {
    static ANSWERS: Mutex<BTreeMap<(Collective, c_int), bool>> = Mutex::new(BTreeMap::new());
    let _guard = lock(&layer.only_self_lock);
    *lock(&ANSWERS)
        .entry((collective, count))
        .or_insert_with(|| probe(collective, count, layer.only_self) != SUCCESS)
}

fn probe(collective: Collective, count: c_int, comm: Comm) -> c_int {
    type Data = *mut i64;
    type Array<'a> = &'a c_int;
    let mut elements = [0i64; 2];
    let (data, int64, sum) = (elements.as_mut_ptr(), MPI.int64, MPI.operators[0]);
    macro_rules! reducing {
        ($name:literal) => {
            native!($name, Data, Data, c_int, Datatype, Operator, Comm)(data, data, count, int64, sum, comm)
        };
    }
    macro_rules! moving {
        ($name:literal $(, $root:literal: $type:ty)?) => {
            native!($name, Data, c_int, Datatype, Data, c_int, Datatype, $($type,)? Comm)(
                data, count, int64, data, count, int64, $($root,)? comm
            )
        };
    }
    // SAFETY: the communicator has one rank, and `count` is at most the number of elements.
    unsafe {
        match collective {
            Allreduce => reducing!("MPI_Allreduce"),
            Scan => reducing!("MPI_Scan"),
            Exscan => reducing!("MPI_Exscan"),
            ReduceScatter => reducing!("MPI_Reduce_scatter_block"),
            ReduceScatterv => native!("MPI_Reduce_scatter", Data, Data, Array, Datatype, Operator, Comm)(
                data, data, &count, int64, sum, comm,
            ),
            Reduce => native!("MPI_Reduce", Data, Data, c_int, Datatype, Operator, c_int, Comm)(
                data, data, count, int64, sum, 0, comm,
            ),
            Gather | Gatherv => moving!("MPI_Gather", 0: c_int),
            Scatter | Scatterv => moving!("MPI_Scatter", 0: c_int),
            Allgather | Allgatherv => moving!("MPI_Allgather"),
            Alltoall => moving!("MPI_Alltoall"),
            _ => SUCCESS,
        }
    }
}
