//! Sends a collective call to the agent or to MPI.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use outboard::{DataType, Op};
use outboard_mpi_formats::{Form, Threshold};

use crate::abi::{Comm, Handles, MPI, Request, SUCCESS};
use crate::aliasing::is_refused_alias;
use crate::arguments::{Arguments, Flow};
use crate::communicator::Communicator;
use crate::datatype::reduction;
use crate::errors::{MpiError, finish};
use crate::habit_sample::HabitSample;
use crate::layer::{self, Layer};
use crate::offload_plan::OffloadPlan;
use crate::offloaded_call::OffloadedCall;
use crate::profile::{CallKind, Profiler};
use crate::report::Reason;
use crate::teams::{Need, TeamLease, Teams};

/// How a collective was called, and where its request goes.
#[derive(Clone, Copy)]
pub enum CallForm {
    Blocking,
    Immediate(Handles<Request>),
    Persistent(Handles<Request>),
}

impl CallForm {
    #[inline(always)]
    fn form(self) -> Form {
        match self {
            Self::Blocking => Form::Blocking,
            Self::Immediate(_) => Form::Nonblocking,
            Self::Persistent(_) => Form::Persistent,
        }
    }
}

/// Offloads a collective call, or passes it to MPI through `native`. Most calls that go to MPI do so because of their
/// size or their communicator. Those checks are inlined into each exported function, where the collective and the
/// shapes of its buffers are constants. They reach the same decision as [`decide`] would.
///
/// # Safety
/// The arguments must be those of the MPI call that `native` passes on.
#[inline(always)]
pub unsafe fn dispatch(
    arguments: impl Fn() -> Arguments,
    comm: Comm,
    form: CallForm,
    native: impl Fn() -> c_int + Copy,
) -> c_int {
    let Some(layer) = layer::running() else { return native() };
    if let Some(profiler) = &layer.profiler {
        // SAFETY: the caller's promise.
        return unsafe { decide_and_record(layer, profiler, &arguments(), comm, form, &{ native }) };
    }
    // SAFETY: the caller's promise.
    let Some((reason, communicator)) = (unsafe { screen(layer, &arguments(), comm, form) }) else {
        // SAFETY: the caller's promise.
        return unsafe { decide(layer, &arguments(), comm, form, &{ native }).0 };
    };
    layer.count(Err(reason));
    let (CallForm::Blocking, Some(communicator)) = (form, communicator) else { return native() };
    match native() {
        SUCCESS => communicator.review_if_due(&layer.policy, arguments().collective),
        code => code,
    }
}

/// # Safety
/// As for `dispatch`.
#[inline(never)]
unsafe fn decide_and_record(
    layer: &Layer,
    profiler: &Profiler,
    arguments: &Arguments,
    comm: Comm,
    form: CallForm,
    native: &dyn Fn() -> c_int,
) -> c_int {
    let start = Instant::now();
    // SAFETY: the caller's promise.
    let (code, outcome) = unsafe { decide(layer, arguments, comm, form, native) };
    let end = Instant::now();
    let Some(communicator) = (code == SUCCESS).then(|| layer.communicators.find(comm)).flatten() else {
        return code;
    };
    // SAFETY: the caller's promise, and the call has succeeded, so it has written its request.
    unsafe {
        let kind = CallKind::new(arguments, &communicator, form.form(), outcome);
        match form {
            CallForm::Blocking => profiler.record_blocking(kind, end - start),
            CallForm::Immediate(request) => profiler.record_post(request.get(0), kind, start, end),
            CallForm::Persistent(request) => profiler.note_persistent(request.get(0), kind),
        }
    }
    code
}

/// Returns why a call goes to MPI, if that can be decided quickly and the layer has nothing else to do before the call. The
/// communicator comes with it in a job that has agents.
///
/// # Safety
/// As for `dispatch`.
#[inline(always)]
unsafe fn screen(
    layer: &Layer,
    arguments: &Arguments,
    comm: Comm,
    form: CallForm,
) -> Option<(Reason, Option<ManuallyDrop<Arc<Communicator>>>)> {
    if matches!(form, CallForm::Persistent(_)) {
        return None;
    } else if layer.teams.is_none() {
        return Some((layer.reason_for_no_teams, None));
    }
    let (communicator, collective) = (layer.communicators.find(comm)?, arguments.collective);
    // Finding a call's size takes most of the time, and many calls are never offloaded at any size.
    let has_a_chance = communicator
        .comm_rank
        .and_then(|_| communicator.thresholds(&layer.policy).admit_any_size(collective, form.form()));
    // SAFETY: the caller's promise.
    let reason = has_a_chance.and_then(|()| unsafe { admit(layer, arguments, &communicator, form) }).err()?;
    let has_more_to_do = match form {
        CallForm::Blocking => communicator.wants_team(),
        _ => {
            communicator.depends_on_habit(&layer.policy, collective)
                && communicator.habits.wants_sample(collective, reason)
        }
    };
    (!has_more_to_do).then_some((reason, Some(communicator)))
}

/// Makes the call. Returns its code, and the reason if it went to MPI.
///
/// # Safety
/// As for `dispatch`.
#[inline(never)]
unsafe fn decide(
    layer: &Layer,
    arguments: &Arguments,
    comm: Comm,
    form: CallForm,
    native: &dyn Fn() -> c_int,
) -> (c_int, Result<(), Reason>) {
    let communicator = layer.teams.as_ref().and_then(|_| layer.communicators.find(comm));
    let is_immediate = matches!(form, CallForm::Immediate(_));
    // SAFETY: the caller's promise.
    let begin_sample =
        |communicator: &Communicator| unsafe { HabitSample::begin(layer, arguments, communicator) };
    let sample =
        communicator.as_ref().filter(|_| is_immediate).and_then(|communicator| begin_sample(communicator));
    let outcome = layer.teams.as_ref().ok_or(layer.reason_for_no_teams).and_then(|teams| {
        let communicator = communicator.as_ref().ok_or(Reason::Invalid)?;
        // SAFETY: the caller's promise.
        unsafe { offload(layer, teams, arguments, comm, communicator, form) }
    });
    // A persistent call is counted each time that it is started.
    if !matches!(form, CallForm::Persistent(_)) {
        layer.count(outcome.map(drop));
    }
    // SAFETY: it is called only after the call has succeeded, and so has written its request.
    let written = |request: Handles<Request>| unsafe { request.get(0) };
    let reason = match outcome {
        Ok(result) => {
            // The sample ends before the error handler runs, which may make calls of its own or never return.
            if let (Some(sample), CallForm::Immediate(request)) = (sample, form) {
                sample.end(layer, true, result.is_ok().then(|| written(request)));
            }
            return (finish(result), Ok(()));
        }
        Err(reason) => reason,
    };
    let mut code = native();
    match (form, sample, communicator) {
        _ if code != SUCCESS => {}
        (CallForm::Immediate(request), Some(sample), Some(communicator)) => {
            if reason == Reason::NoGain {
                // Reductions use the same team, so timing must not decide whether the communicator asks for one.
                let _ = communicator.team();
            }
            sample.end(layer, false, Some(written(request)));
        }
        (CallForm::Persistent(request), ..) if layer.report.is_some() || layer.profiler.is_some() => {
            layer.requests.note_passed(written(request), reason)
        }
        (CallForm::Blocking, _, Some(communicator)) => {
            code = communicator.review_if_due(&layer.policy, arguments.collective)
        }
        _ => {}
    }
    (code, Err(reason))
}

/// Returns the result of the offloaded call, or the reason why the call goes to MPI.
///
/// # Safety
/// As for `dispatch`.
#[inline]
unsafe fn offload(
    layer: &Layer,
    teams: &Teams,
    arguments: &Arguments,
    comm: Comm,
    communicator: &Arc<Communicator>,
    form: CallForm,
) -> Result<Result<(), MpiError>, Reason> {
    // SAFETY: the caller's promise.
    let plan = unsafe { plan(layer, arguments, communicator, form) };
    let is_worth_a_team =
        plan.is_ok() || (communicator.wants_team() && !matches!(plan, Err(Reason::Invalid)));
    if matches!(form, CallForm::Blocking) && is_worth_a_team {
        layer.communicators.create_team(communicator, teams, Need::Now);
    }
    let plan = plan?;
    if plan.form == Form::Persistent
        && communicator.thresholds(&layer.policy).depends_on_agreed_size(plan.collective, plan.form)
    {
        agree_on_size(&plan, comm)?;
    }
    let lease = match form {
        // Ranks may start their persistent requests in different orders, so each needs a team of its own.
        CallForm::Persistent(_) => teams.lease(comm, communicator.origin(), Need::Now)?,
        _ => communicator.team().and_then(|lease| lease.count_call(teams).map(|()| lease))?,
    };
    // SAFETY: the caller's promise.
    Ok(unsafe { run(layer, &plan, lease, communicator, form) })
}

/// Succeeds if some rank's part of a persistent call reaches its threshold. This is a blocking collective call, which an
/// `_init` call may be.
fn agree_on_size(plan: &OffloadPlan, comm: Comm) -> Result<(), Reason> {
    let Threshold(least) = plan.threshold;
    let any_is_large = comm.allreduce_max([(plan.flow.longest_bytes() >= least).into()]) == Ok([1]);
    if any_is_large { Ok(()) } else { Err(Reason::Small(least)) }
}

/// What a call reads and writes, if its size is worth offloading.
///
/// # Safety
/// As for `dispatch`.
#[inline(always)]
unsafe fn admit(
    layer: &Layer,
    arguments: &Arguments,
    communicator: &Communicator,
    form: CallForm,
) -> Result<Flow, Reason> {
    let collective = arguments.collective;
    // SAFETY: the caller's promise, and only an intra-communicator has a `CommRank`.
    let flow = unsafe { arguments.flow(communicator.comm_rank?) }.ok_or(Reason::Invalid)?;
    let bytes = flow.agreed_bytes(collective).ok_or(Reason::Invalid)?;
    let habit = || communicator.habits.get(collective);
    communicator.thresholds(&layer.policy).admit(collective, form.form(), bytes, habit)?;
    Ok(flow)
}

/// # Safety
/// As for `dispatch`.
#[inline]
unsafe fn plan(
    layer: &Layer,
    arguments: &Arguments,
    communicator: &Communicator,
    form: CallForm,
) -> Result<OffloadPlan, Reason> {
    // SAFETY: the caller's promise.
    let flow = unsafe { admit(layer, arguments, communicator, form) }?;
    let (dtype, op) = match arguments.operator {
        Some(operator) => reduction(arguments.receive.datatype, operator)?,
        None => (DataType::U8, Op::Sum),
    };
    let lacks_request =
        matches!(form, CallForm::Immediate(request) | CallForm::Persistent(request) if request.is_null());
    if lacks_request || !flow.is_valid(layer.only_self) || is_refused_alias(layer, arguments, &flow) {
        return Err(Reason::Invalid);
    }
    let (collective, form) = (arguments.collective, form.form());
    let threshold = communicator.thresholds(&layer.policy).get(collective, form);
    let is_overlapped = form != Form::Blocking && !layer.policy.core_use.an_agent_lacks_a_core;
    Ok(OffloadPlan {
        collective,
        form,
        is_overlapped,
        agents_keep_up: layer.policy.agents_keep_up,
        threshold,
        flow,
        dtype,
        op,
        root: arguments.root as usize,
    })
}

/// # Safety
/// As for `dispatch`.
#[inline(never)]
unsafe fn run(
    layer: &Layer,
    plan: &OffloadPlan,
    lease: Arc<TeamLease>,
    communicator: &Arc<Communicator>,
    form: CallForm,
) -> Result<(), MpiError> {
    // SAFETY: the application keeps the memory valid until the call or its request is complete. The layer does not
    // report completion, or drop the offloaded call, before that call has its result.
    let offloaded = unsafe { OffloadedCall::new(plan, lease, communicator) };
    let (CallForm::Immediate(request) | CallForm::Persistent(request)) = form else {
        let mut offloaded = offloaded?;
        offloaded.start(layer)?;
        return offloaded.wait(layer);
    };
    let is_persistent = matches!(form, CallForm::Persistent(_));
    let handle = offloaded.and_then(|offloaded| layer.requests.add(layer, offloaded, is_persistent));
    // SAFETY: it is not null, and is where the application wants the request.
    unsafe { request.set(0, handle.unwrap_or(MPI.no_request)) };
    handle.map(drop)
}
