//! The layer's state, from `MPI_Init` to `MPI_Finalize`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use outboard::{Collective, Combine, Context, Progress, TeamOptions};
use outboard_mpi_formats::Placement;

use crate::abi::{self, Comm, MPI, SUCCESS, Status};
use crate::communicator::Communicators;
use crate::habits::Habits;
use crate::policy::Policy;
use crate::print_message;
use crate::profile::Profiler;
use crate::report::{Reason, Report};
use crate::request_timer::RequestTimer;
use crate::requests::RequestTable;
use crate::settings::LayerSettings;
use crate::teams::{Need, Teams};

pub struct Layer {
    /// This is `None` on every rank if any rank has no agent.
    pub teams: Option<Teams>,
    /// Why `teams` is `None`, if it is: a rank has no agent, or else the agents have refused.
    pub reason_for_no_teams: Reason,
    /// The agents' reason for that refusal. Only rank 0 has it.
    refusal: Option<String>,
    pub policy: Policy,
    pub communicators: Communicators,
    pub requests: RequestTable,
    /// Times the calls whose overlap decides whether later ones are offloaded.
    pub habit_timer: RequestTimer<(Arc<Habits>, Collective)>,
    /// This is `Some` only on the rank that prints the report.
    pub report: Option<Report>,
    /// This is `Some` on every rank or on none.
    pub profiler: Option<Profiler>,
    pub spin: Duration,
    pub empty_status: Status,
    /// The layer's own duplicates of `MPI_COMM_SELF` and `MPI_COMM_WORLD`. The layer probes the second to progress MPI,
    /// because probing the first would not make MPICH progress.
    pub only_self: Comm,
    world: Comm,
    /// Held during a collective call on `only_self`, since threads may not make those at the same time. Such a call
    /// waits for no other rank.
    pub only_self_lock: Mutex<()>,
    has_ended: AtomicBool,
}

static LAYER: OnceLock<Layer> = OnceLock::new();

/// The layer, if MPI is running.
#[inline]
pub fn running() -> Option<&'static Layer> {
    LAYER.get().filter(|layer| !layer.has_ended.load(Relaxed))
}

/// Finalizes MPI and exits with an error. All ranks must call it, after one of them has printed the reason.
fn exit_job() -> ! {
    MPI.world.barrier();
    abi::PMPI_Finalize();
    std::process::exit(1)
}

/// Starts the layer, on all ranks together, just after MPI.
pub fn start() {
    let (rank, size) = (MPI.world.rank(), MPI.world.size());
    let settings = LayerSettings::from_env(rank);
    // A wait must keep progressing MPI, so the layer polls and the library does not.
    let context = Context::builder()
        .cache_memory_by_default()
        .watch_for_handovers()
        .default_combine(Combine::Auto)
        .progress(Progress::Offload)
        .spin(Duration::ZERO)
        .build();
    let (settings, settings_error) = match (settings, &context) {
        (Err(settings_error), _) => (LayerSettings::default(), Some(settings_error)),
        (Ok(settings), Err(error @ outboard::Error::Setting { .. })) => (settings, Some(error.to_string())),
        (Ok(settings), _) => (settings, None),
    };

    if settings.heap
        && let Err(cause) = crate::heap::start()
        && rank == 0
    {
        print_message(format!("warning: the heap is off, because {cause}"));
    }

    // Lower ranks have greater marks, so the maximum finds the lowest rank with each problem. Only that rank prints it.
    let mark = (size - rank) as i64;
    let Ok([misconfigured, agentless, require, min_bytes, rules_bytes, profiles, lacks_heap, link]) =
        MPI.world.allreduce_max([
            if settings_error.is_some() { mark } else { 0 },
            if context.is_err() { mark } else { 0 },
            settings.require.into(),
            settings.min_bytes.map_or(-1, |bytes| bytes.try_into().unwrap_or(i64::MAX)),
            settings.rules.len() as i64,
            settings.profile.is_some().into(),
            (!crate::heap::is_on()).into(),
            Placement::LINKS
                .iter()
                .position(|link| context.as_ref().is_ok_and(|own| own.link() == *link))
                .unwrap_or(0) as i64,
        ])
    else {
        return;
    };
    if misconfigured != 0 {
        settings_error.filter(|_| misconfigured == mark).into_iter().for_each(print_message);
        exit_job();
    }

    // MPI allows a rank to be arbitrarily late, so by default there is no timeout.
    let options = TeamOptions::default().timeout(settings.timeout.unwrap_or(Duration::MAX));
    let communicators = Communicators::new();
    // On failure, the error is the message that this rank should print, if any.
    let teams = match context {
        Err(error) => Err((agentless == mark).then(|| format!("rank {rank} has no agent: {error}"))),
        Ok(_) if agentless != 0 => Err(None),
        Ok(context) => {
            let teams = Teams::new(context, options);
            communicators.create_team(communicators.world(), &teams, Need::Now);
            teams.refusal().map_or(Ok(teams), |refusal| Err((rank == 0).then_some(refusal)))
        }
    };
    match &teams {
        Err(Some(cause)) if require != 0 => {
            print_message(format!("error: OUTBOARD_MPI_REQUIRE is set, and {cause}"))
        }
        // A profile is normally taken before there are any agents.
        Err(_) if profiles != 0 && agentless != 0 && std::env::var_os("OUTBOARD_AGENT").is_none() => {}
        Err(Some(cause)) => print_message(format!("warning: the job runs on plain MPI, because {cause}")),
        _ => {}
    }
    if teams.is_err() && require != 0 {
        exit_job();
    }

    let mut rules = settings.rules.into_bytes();
    if rules_bytes != 0 {
        rules.resize(rules_bytes as usize, 0);
        MPI.world.broadcast(&mut rules);
    }
    let policy = Policy::new(
        String::from_utf8_lossy(&rules).parse().expect("rank 0 has checked the rules"),
        min_bytes.try_into().ok(),
        Placement::LINKS[link as usize],
        lacks_heap == 0,
        communicators.world().team().as_ref().ok().map(|lease| lease.team()),
    );
    let only_self = MPI.only_self.dup();
    abi::PMPI_Comm_set_errhandler(only_self, MPI.errors_return);
    let layer = Layer {
        reason_for_no_teams: if agentless != 0 { Reason::NoAgent } else { Reason::Refused },
        refusal: teams.as_ref().err().cloned().flatten(),
        teams: teams.ok(),
        policy,
        communicators,
        requests: RequestTable::default(),
        habit_timer: RequestTimer::new(),
        report: (settings.report && rank == 0).then(Report::default),
        spin: settings.spin,
        empty_status: Status::empty(),
        only_self,
        world: MPI.world.dup(),
        only_self_lock: Mutex::default(),
        has_ended: false.into(),
        profiler: (profiles != 0).then(|| Profiler::new(settings.profile)),
    };
    if LAYER.set(layer).is_ok() {
        // `MPI_Finalize` starts by deleting the attributes of `MPI_COMM_SELF`, the oldest last. Other libraries make
        // their last MPI calls in those callbacks, so this first attribute ends the layer after them.
        // SAFETY: `end` ignores the value.
        unsafe { abi::PMPI_Comm_set_attr(MPI.only_self, abi::attribute_key(end), std::ptr::null_mut()) };
        running().and_then(|layer| layer.communicators.register_new(MPI.only_self));
    }
}

extern "C" fn end(_: Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    let Some(layer) = running() else { return SUCCESS };
    layer.has_ended.store(true, Relaxed);
    if let Some(profiler) = &layer.profiler {
        profiler.finish(layer.world, &layer.policy);
    }
    if let Some(teams) = &layer.teams {
        teams.close();
        layer.requests.close();
        layer.communicators.close();
    }
    if let Some(report) = &layer.report {
        print_message(report.text(
            &layer.policy,
            layer.teams.as_ref().and_then(Teams::refusal).or(layer.refusal.clone()).as_deref(),
        ));
        if let Some(memory) = layer.teams.as_ref().and_then(|teams| teams.context.memory_report()) {
            print_message(format!("  {memory}"));
        }
    }
    for mut comm in [layer.only_self, layer.world] {
        abi::PMPI_Comm_free(&mut comm);
    }
    SUCCESS
}

impl Layer {
    /// Lets MPI make progress.
    #[inline]
    pub fn progress_mpi(&self) {
        self.world.progress_mpi();
    }

    #[inline]
    pub fn count(&self, outcome: Result<(), Reason>) {
        if let Some(report) = &self.report {
            report.count(outcome);
        }
    }
}
