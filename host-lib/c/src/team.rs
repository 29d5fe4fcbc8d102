//! Teams: forming, splitting, failing and ending them.

use std::error::Error;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use outboard::{Bootstrap, Combine, Team, TeamOptions};

use crate::arguments::{self, Params, duration, handle_output, non_null, text};
use crate::context::{outboard_context, take};
use crate::status::{CallError, Result, guard, outboard_status};

/// The color of a rank that joins no team in outboard_team_split.
pub const OUTBOARD_NO_COLOR: c_int = -1;

/// The caller's own allgather, such as MPI_Allgather: it fills `all` with every rank's `bytes` bytes at `mine`, in
/// rank order, and returns 0 on success. It must return normally, without longjmp or an exception.
pub type outboard_allgather_fn = Option<
    unsafe extern "C" fn(
        mine: *const c_void,
        all: *mut c_void,
        bytes: usize,
        user_data: *mut c_void,
    ) -> c_int,
>;

/// Who does the part of a collective that stays inside a node: an OUTBOARD_COMBINE_ code. All give bit-identical results.
pub type outboard_combine = i64;

/// What the environment variable OUTBOARD_COMBINE names, or else the agent.
pub const OUTBOARD_COMBINE_DEFAULT: outboard_combine = 0;
/// The agent does it, and a rank's work does not grow with the data.
pub const OUTBOARD_COMBINE_AGENT: outboard_combine = 1;
/// The ranks do it, inside post, test and wait.
pub const OUTBOARD_COMBINE_HOST: outboard_combine = 2;
/// The ranks do it in calls that they wait for at once, and the agent in calls that they overlap with other work.
pub const OUTBOARD_COMBINE_AUTO: outboard_combine = 3;

/// The parameters of a team.
#[repr(C)]
pub struct outboard_team_params {
    /// sizeof(outboard_team_params).
    pub size: usize,
    /// How the ranks find each other. If it is NULL, the team is all the ranks that the launcher started.
    pub allgather: outboard_allgather_fn,
    /// Passed to allgather, which is called only on this thread and only while the team forms.
    pub user_data: *mut c_void,
    /// This rank's number, if allgather is set.
    pub rank: c_int,
    /// The number of ranks, if allgather is set.
    pub ranks: c_int,
    /// The fabric's name in the agents' config, or NULL for the context's.
    pub fabric: *const c_char,
    /// How long a request may take, or OUTBOARD_FOREVER. 0 means OUTBOARD_TIMEOUT, or else 10 minutes.
    pub timeout_ms: u64,
    /// Who does the part of a collective that stays inside a node.
    pub combine: outboard_combine,
}

// SAFETY: it is integers and nullable pointers, with no gaps.
unsafe impl Params for outboard_team_params {
    const NAME: &str = "outboard_team_params";
    const FIRST_BYTES: usize = 48;
}

impl Bootstrap for outboard_team_params {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.ranks as usize
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> std::result::Result<(), Box<dyn Error + Send + Sync>> {
        let allgather = self.allgather.ok_or("there is none")?;
        // SAFETY: the program gave this function for such a call, and `all` has `mine.len()` bytes for each rank.
        match unsafe { allgather(mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len(), self.user_data) }
        {
            0 => Ok(()),
            code => Err(format!("it returned {code}").into()),
        }
    }
}

/// An ordered group of ranks. Every rank makes the same calls on it in the same order.
pub struct outboard_team {
    pub(crate) team: Team,
    pub(crate) owner: outboard_context,
}

impl outboard_team {
    /// Returns the team, unless it is null or was inherited through fork.
    #[inline]
    pub(crate) fn checked(team: Option<&Self>) -> Result<&Self> {
        let team = non_null(team, "team")?;
        team.owner.check().map(|()| team)
    }

    pub(crate) fn handle(team: Team, owner: &outboard_context) -> *mut Self {
        Box::into_raw(Box::new(Self { team, owner: owner.clone() }))
    }
}

/// Forms a team. All its ranks call this, and it returns when they have. params may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_team_create(
    context: Option<&outboard_context>,
    params: *const outboard_team_params,
    team: Option<&mut MaybeUninit<*mut outboard_team>>,
) -> outboard_status {
    guard(|| {
        let (out, owner) = (handle_output(team, "team")?, non_null(context, "context")?);
        owner.check()?;
        // SAFETY: the header's rules for pointers.
        let mut params = unsafe { arguments::params(params) }?;
        let mut options = TeamOptions::default();
        // SAFETY: as above.
        if let Some(fabric) = unsafe { text(params.fabric, "fabric") }? {
            options = options.fabric(fabric);
        }
        if params.timeout_ms != 0 {
            options = options.timeout(duration(params.timeout_ms));
        }
        options = match params.combine {
            OUTBOARD_COMBINE_DEFAULT => options,
            OUTBOARD_COMBINE_AGENT => options.combine(Combine::Agent),
            OUTBOARD_COMBINE_HOST => options.combine(Combine::Host),
            OUTBOARD_COMBINE_AUTO => options.combine(Combine::Auto),
            code => {
                return Err(CallError::argument(format!("combine is {code}; use an OUTBOARD_COMBINE_ code")));
            }
        };
        let team = match (params.allgather, params.rank, params.ranks) {
            (None, 0, 0) => owner.context.team_from_env_with(&options)?,
            (None, ..) => return Err(CallError::argument("rank and ranks are set, but allgather is NULL")),
            (Some(_), rank, ranks) if (0..ranks).contains(&rank) => {
                owner.context.team(&mut params, &options)?
            }
            (Some(_), rank, ranks) => {
                return Err(CallError::argument(format!(
                    "rank is {rank}; it must be from 0 to below ranks, {ranks}"
                )));
            }
        };
        *out = outboard_team::handle(team, owner);
        Ok(())
    })
}

/// This rank's number in the team, or -1 if the team is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_rank(team: Option<&outboard_team>) -> c_int {
    team.map_or(-1, |team| team.team.rank() as c_int)
}

/// The number of ranks, or -1 if the team is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_size(team: Option<&outboard_team>) -> c_int {
    team.map_or(-1, |team| team.team.size() as c_int)
}

/// Forms a team of the ranks that give the same color, ordered by key and then by rank. Every rank calls it, and one
/// that gives OUTBOARD_NO_COLOR gets NULL.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_split(
    team: Option<&outboard_team>,
    color: c_int,
    key: i64,
    part: Option<&mut MaybeUninit<*mut outboard_team>>,
) -> outboard_status {
    guard(|| {
        let (out, parent) = (handle_output(part, "new team")?, outboard_team::checked(team)?);
        if color < OUTBOARD_NO_COLOR {
            return Err(CallError::argument(format!(
                "color is {color}; use 0 or more, or OUTBOARD_NO_COLOR"
            )));
        }
        let part = parent.team.split(u32::try_from(color).ok(), key)?;
        *out = part.map_or(ptr::null_mut(), |part| outboard_team::handle(part, &parent.owner));
        Ok(())
    })
}

/// Forms another team of the same ranks. The new team has its own order of calls, independent of this team's. Every
/// rank calls it.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_dup(
    team: Option<&outboard_team>,
    copy: Option<&mut MaybeUninit<*mut outboard_team>>,
) -> outboard_status {
    outboard_team_split(team, 0, 0, copy)
}

/// Fails the team on every rank. It returns at once, and this rank's requests fail promptly even if its agent does
/// not answer. Ask outboard_request_is_released before using their memory again.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_abort(team: Option<&outboard_team>) -> outboard_status {
    guard(|| outboard_team::checked(team).map(|team| team.team.abort()))
}

/// Waits until every rank has closed the team, and frees it, even on an error. It returns an error if the team has
/// failed. A rank whose own requests all succeeded may learn only here that the ranks' calls did not match.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_close(team: Option<Box<outboard_team>>) -> outboard_status {
    guard(|| Ok(take(non_null(team, "team")?, |team| &team.owner)?.team.close()?))
}

/// Frees a team without waiting for the other ranks. A NULL handle is ignored. The team is closed once its last
/// request has been freed.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_team_free(team: Option<Box<outboard_team>>) -> outboard_status {
    guard(|| team.map_or(Ok(()), |team| take(team, |team| &team.owner).map(drop)))
}
