//! Every collective, in its blocking, non-blocking and persistent forms, with `int` counts and with large ones.

use std::ffi::c_int;

use outboard::Collective::{self, *};

use super::dispatch::{CallForm, dispatch};
use crate::abi::{Comm, Datatype, Handles, Info, MPI, Operator, Request};
use crate::arguments::Shape::{Even, Own, Packed, Placed, Single, Typed};
use crate::arguments::{Arguments, Side};

/// Defines the three forms of a collective with `int` counts. Its arguments are listed up to the communicator.
macro_rules! forms {
    ($name:literal $immediate:literal ($($argument:ident: $type:ty),*) $call:expr) => {
        interpose!(concat!("MPI_", $name), ($($argument: $type,)* comm: Comm), |native| {
            dispatch(move || $call, comm, CallForm::Blocking, native)
        });
        interpose!(concat!("MPI_", $immediate), ($($argument: $type,)* comm: Comm, request: Handles<Request>), |native| {
            dispatch(move || $call, comm, CallForm::Immediate(request), native)
        });
        interpose!(
            concat!("MPI_", $name, "_init"),
            ($($argument: $type,)* comm: Comm, info: Info, request: Handles<Request>),
            |native| dispatch(move || $call, comm, CallForm::Persistent(request), native)
        );
        // Open MPI 4 has the persistent collectives as an extension.
        interpose!(
            concat!("MPIX_", $name, "_init"),
            ($($argument: $type,)* comm: Comm, info: Info, request: Handles<Request>),
            |native| dispatch(move || $call, comm, CallForm::Persistent(request), native)
        );
    };
}

/// The same with large counts.
macro_rules! large_forms {
    ($name:literal $immediate:literal ($($argument:ident: $type:ty),*) $call:expr) => {
        interpose_large!(concat!("MPI_", $name), ($($argument: $type,)* comm: Comm), comm, |native| {
            dispatch(move || $call, comm, CallForm::Blocking, native)
        });
        interpose_large!(
            concat!("MPI_", $immediate),
            ($($argument: $type,)* comm: Comm, request: Handles<Request>),
            comm,
            |native| dispatch(move || $call, comm, CallForm::Immediate(request), native)
        );
        interpose_large!(
            concat!("MPI_", $name, "_init"),
            ($($argument: $type,)* comm: Comm, info: Info, request: Handles<Request>),
            comm,
            |native| dispatch(move || $call, comm, CallForm::Persistent(request), native)
        );
    };
}

/// Defines collectives for each width of `Count`.
macro_rules! collectives {
    ($($name:literal $immediate:literal $arguments:tt $call:expr;)*) => {
        const _: () = {
            type Count = c_int;
            $(forms!($name $immediate $arguments $call);)*
        };
        const _: () = {
            type Count = i64;
            $(large_forms!($name $immediate $arguments $call);)*
        };
    };
}

type Data = *mut u8;

#[inline]
fn single(base: Data, count: impl Into<i64>, datatype: Datatype) -> Side {
    Side::new(base, datatype, Single(count.into()))
}

#[inline]
fn even(base: Data, count: impl Into<i64>, datatype: Datatype) -> Side {
    Side::new(base, datatype, Even(count.into()))
}

#[inline]
fn moving(collective: Collective, send: Side, receive: Side, root: c_int) -> Arguments {
    Arguments { collective, send, receive, operator: None, root }
}

#[inline]
fn reducing(collective: Collective, send: Side, receive: Side, operator: Operator, root: c_int) -> Arguments {
    Arguments { collective, send, receive, operator: Some(operator), root }
}

#[inline]
fn barrier() -> Arguments {
    let nothing = single(std::ptr::null_mut(), 0, MPI.byte);
    moving(Barrier, nothing, nothing, 0)
}

forms!("Barrier" "Ibarrier" () barrier());

// `s` is the send side and `r` the receive side; `n` is a count, `d` displacements and `t` a type.
collectives! {
    "Bcast" "Ibcast" (data: Data, n: Count, t: Datatype, root: c_int)
        moving(Bcast, single(data, n, t), single(data, n, t), root);

    "Allreduce" "Iallreduce" (s: Data, r: Data, n: Count, t: Datatype, op: Operator)
        reducing(Allreduce, single(s, n, t), single(r, n, t), op, 0);
    "Reduce" "Ireduce" (s: Data, r: Data, n: Count, t: Datatype, op: Operator, root: c_int)
        reducing(Reduce, single(s, n, t), single(r, n, t), op, root);
    "Scan" "Iscan" (s: Data, r: Data, n: Count, t: Datatype, op: Operator)
        reducing(Scan, single(s, n, t), single(r, n, t), op, 0);
    "Exscan" "Iexscan" (s: Data, r: Data, n: Count, t: Datatype, op: Operator)
        reducing(Exscan, single(s, n, t), single(r, n, t), op, 0);
    "Reduce_scatter_block" "Ireduce_scatter_block" (s: Data, r: Data, n: Count, t: Datatype, op: Operator)
        reducing(ReduceScatter, even(s, n, t), single(r, n, t), op, 0);
    "Reduce_scatter" "Ireduce_scatter" (s: Data, r: Data, n: *const Count, t: Datatype, op: Operator)
        reducing(ReduceScatterv, Side::new(s, t, Packed(n.into())), Side::new(r, t, Own(n.into())), op, 0);

    "Gather" "Igather" (s: Data, sn: Count, st: Datatype, r: Data, rn: Count, rt: Datatype, root: c_int)
        moving(Gather, single(s, sn, st), even(r, rn, rt), root);
    "Scatter" "Iscatter" (s: Data, sn: Count, st: Datatype, r: Data, rn: Count, rt: Datatype, root: c_int)
        moving(Scatter, even(s, sn, st), single(r, rn, rt), root);
    "Allgather" "Iallgather" (s: Data, sn: Count, st: Datatype, r: Data, rn: Count, rt: Datatype)
        moving(Allgather, single(s, sn, st), even(r, rn, rt), 0);
    "Alltoall" "Ialltoall" (s: Data, sn: Count, st: Datatype, r: Data, rn: Count, rt: Datatype)
        moving(Alltoall, even(s, sn, st), even(r, rn, rt), 0);

    "Gatherv" "Igatherv"
        (s: Data, sn: Count, st: Datatype, r: Data, rn: *const Count, rd: *const Count, rt: Datatype, root: c_int)
        moving(Gatherv, single(s, sn, st), Side::new(r, rt, Placed(rn.into(), rd.into())), root);
    "Scatterv" "Iscatterv"
        (s: Data, sn: *const Count, sd: *const Count, st: Datatype, r: Data, rn: Count, rt: Datatype, root: c_int)
        moving(Scatterv, Side::new(s, st, Placed(sn.into(), sd.into())), single(r, rn, rt), root);
    "Allgatherv" "Iallgatherv"
        (s: Data, sn: Count, st: Datatype, r: Data, rn: *const Count, rd: *const Count, rt: Datatype)
        moving(Allgatherv, single(s, sn, st), Side::new(r, rt, Placed(rn.into(), rd.into())), 0);
    "Alltoallv" "Ialltoallv"
        (
            s: Data, sn: *const Count, sd: *const Count, st: Datatype,
            r: Data, rn: *const Count, rd: *const Count, rt: Datatype
        )
        moving(
            Alltoallv,
            Side::new(s, st, Placed(sn.into(), sd.into())),
            Side::new(r, rt, Placed(rn.into(), rd.into())),
            0,
        );
    "Alltoallw" "Ialltoallw"
        (
            s: Data, sn: *const Count, sd: *const Count, st: Handles<Datatype>,
            r: Data, rn: *const Count, rd: *const Count, rt: Handles<Datatype>
        )
        moving(
            Alltoallv,
            Side::new(s, MPI.no_datatype, Typed(sn.into(), sd.into(), st)),
            Side::new(r, MPI.no_datatype, Typed(rn.into(), rd.into(), rt)),
            0,
        );
}
