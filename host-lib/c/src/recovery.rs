//! Shrinking a failed team, and quiescing one for a checkpoint.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use crate::arguments::{Params, duration, handle_output, params, write_params};
use crate::status::{guard, outboard_status};
use crate::team::outboard_team;

/// The state of a team after outboard_team_quiesce. Operations are counted from the team's first, and the counts
/// are the same on every rank.
#[repr(C)]
pub struct outboard_quiesced {
    /// The caller sets it to sizeof(outboard_quiesced), and zeroes the rest.
    pub size: usize,
    /// How many operations every rank had posted. They are complete on all ranks.
    pub drained: u64,
    /// The greatest number of operations that any rank has posted. Those after `drained` are held, and their
    /// outputs are unspecified.
    pub most_posted: u64,
    /// One more than the last operation that is complete on any rank.
    pub most_completed: u64,
    /// The time from this rank's call until all ranks had called.
    pub agree_ns: u64,
    /// The further time until all data movement had stopped on all ranks.
    pub drain_ns: u64,
}

// SAFETY: it is integers, with no gaps.
unsafe impl Params for outboard_quiesced {
    const NAME: &str = "outboard_quiesced";
    const FIRST_BYTES: usize = 48;
}

/// Forms a new team of this team's surviving ranks, in their old order. Every survivor calls it, and all get the
/// same team. If the old team has not failed yet, the call aborts it. The old team must still be freed. Ranks that
/// have not called within patience_ms of the first caller are left out; 0 means the team's timeout.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_shrink(
    team: Option<&outboard_team>,
    patience_ms: u64,
    survivors: Option<&mut MaybeUninit<*mut outboard_team>>,
) -> outboard_status {
    guard(|| {
        let (out, old) = (handle_output(survivors, "new team")?, outboard_team::checked(team)?);
        let new =
            if patience_ms == 0 { old.team.shrink() } else { old.team.shrink_within(duration(patience_ms)) };
        *out = outboard_team::handle(new?, &old.owner);
        Ok(())
    })
}

/// If outboard_team_shrink made this team, returns the number that `rank` had in the old team. Otherwise returns
/// -1.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_former_rank(team: Option<&outboard_team>, rank: c_int) -> c_int {
    let former = || team?.team.former_ranks()?.get(usize::try_from(rank).ok()?);
    former().map_or(-1, |&former| former as c_int)
}

/// Finishes the operations that every rank has posted, and holds the rest. From its return until every rank has called
/// outboard_team_resume, nothing touches this team's buffers, so a checkpoint is safe. Every rank calls it. report may
/// be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_team_quiesce(
    team: Option<&outboard_team>,
    report: *mut outboard_quiesced,
) -> outboard_status {
    guard(|| {
        let team = outboard_team::checked(team)?;
        // SAFETY: the header's rules for pointers.
        let size = unsafe { params(report) }?.size;
        let quiesced = team.team.quiesce()?;
        let filled = outboard_quiesced {
            size,
            drained: quiesced.drained,
            most_posted: quiesced.most_posted,
            most_completed: quiesced.most_completed,
            agree_ns: quiesced.agree_time.as_nanos() as u64,
            drain_ns: quiesced.drain_time.as_nanos() as u64,
        };
        // SAFETY: `size` is what the caller gave as the report's, or 0 if there is none.
        unsafe { write_params(&filled, report, size) };
        Ok(())
    })
}

/// Waits until every rank has called this function, and lets the held operations continue.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_resume(team: Option<&outboard_team>) -> outboard_status {
    guard(|| Ok(outboard_team::checked(team)?.team.resume()?))
}
