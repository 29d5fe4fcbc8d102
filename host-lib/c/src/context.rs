//! Contexts. Every other handle keeps a clone of its context.

use std::ffi::c_char;
use std::mem::{self, MaybeUninit};

use outboard::{Context, Error, Progress};

use crate::arguments::{self, Params, handle_output, text};
use crate::status::{CallError, Result, guard, outboard_status};

/// The progress mode, which says who runs the collectives: an OUTBOARD_PROGRESS_ code. All modes give bit-identical
/// results.
pub type outboard_progress = i32;

/// The mode that the environment variable OUTBOARD_PROGRESS names, or else offload.
pub const OUTBOARD_PROGRESS_DEFAULT: outboard_progress = 0;
/// The agent runs the collectives.
pub const OUTBOARD_PROGRESS_OFFLOAD: outboard_progress = 1;
/// The lowest rank of each machine runs them, inside test and wait.
pub const OUTBOARD_PROGRESS_HOST: outboard_progress = 2;
/// A progress thread in the lowest rank of each machine runs them.
pub const OUTBOARD_PROGRESS_THREAD: outboard_progress = 3;

/// Which threads use a context and its handles: an OUTBOARD_THREADS_ code.
pub type outboard_threads = i32;

/// Any threads may make calls at the same time. A call on a request that another thread is using returns
/// OUTBOARD_ERROR_BUSY.
pub const OUTBOARD_THREADS_MULTIPLE: outboard_threads = 0;
/// Only one thread makes calls at a time, so requests are not guarded against concurrent use. Any thread may still
/// call outboard_team_abort.
pub const OUTBOARD_THREADS_SINGLE: outboard_threads = 1;

/// A flag of a context: plain memory that is used again gets huge pages and keeps its registration, so the agent's key
/// to it outlives the call. Without the flag, the environment variable OUTBOARD_MEMORY_CACHE decides.
pub const OUTBOARD_CACHE_MEMORY: u64 = 1;

/// The parameters of a context. A string that is NULL is taken from the environment variable that its comment
/// names.
#[repr(C)]
pub struct outboard_context_params {
    /// sizeof(outboard_context_params).
    pub size: usize,
    /// OUTBOARD_AGENT: a socket's path, @NAME or HOST:PORT, or a comma-separated list of them.
    pub agent: *const c_char,
    /// OUTBOARD_LINK: the host link.
    pub link: *const c_char,
    /// OUTBOARD_FABRIC: the fabric of teams that name none.
    pub fabric: *const c_char,
    /// Who runs the collectives.
    pub progress: outboard_progress,
    /// Which threads make calls.
    pub threads: outboard_threads,
    /// OUTBOARD_CACHE_MEMORY, or 0.
    pub flags: u64,
}

// SAFETY: it is integers and raw pointers, with no gaps.
unsafe impl Params for outboard_context_params {
    const NAME: &str = "outboard_context_params";
    const FIRST_BYTES: usize = 40;
}

/// A process's connection to its agent.
#[derive(Clone)]
pub struct outboard_context {
    pub(crate) context: Context,
    pub(crate) is_shared: bool,
}

impl outboard_context {
    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check(&self) -> Result {
        if self.context.is_inherited() { Err(Error::Forked.into()) } else { Ok(()) }
    }
}

/// Takes ownership of a handle in order to free it. A forked child leaks the handle instead, because a thread of
/// the parent may have held a lock in it at the fork.
pub(crate) fn take<T>(handle: Box<T>, owner: fn(&T) -> &outboard_context) -> Result<Box<T>> {
    match owner(&handle).check() {
        Ok(()) => Ok(handle),
        Err(failure) => {
            mem::forget(handle);
            Err(failure)
        }
    }
}

/// Makes a context, and in offload mode connects it to the agent. params may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_context_create(
    params: *const outboard_context_params,
    context: Option<&mut MaybeUninit<*mut outboard_context>>,
) -> outboard_status {
    guard(|| {
        let out = handle_output(context, "context")?;
        // SAFETY: the header's rules for pointers.
        let params = unsafe { arguments::params(params) }?;
        // SAFETY: as above.
        let [agent, link, fabric] = unsafe {
            [text(params.agent, "agent")?, text(params.link, "link")?, text(params.fabric, "fabric")?]
        };
        let mut builder = match params.progress {
            OUTBOARD_PROGRESS_DEFAULT => Context::builder(),
            OUTBOARD_PROGRESS_OFFLOAD => Context::builder().progress(Progress::Offload),
            OUTBOARD_PROGRESS_HOST => Context::builder().progress(Progress::Host),
            OUTBOARD_PROGRESS_THREAD => Context::builder().progress(Progress::Thread),
            code => {
                return Err(CallError::argument(format!(
                    "progress is {code}; use an OUTBOARD_PROGRESS_ code"
                )));
            }
        };
        let is_shared = match params.threads {
            OUTBOARD_THREADS_MULTIPLE => true,
            OUTBOARD_THREADS_SINGLE => false,
            code => {
                return Err(CallError::argument(format!("threads is {code}; use an OUTBOARD_THREADS_ code")));
            }
        };
        match params.flags {
            0 => {}
            OUTBOARD_CACHE_MEMORY => builder = builder.cache_memory(true),
            flags => {
                return Err(CallError::argument(format!(
                    "flags is {flags:#x}, which this release does not know"
                )));
            }
        }
        if let Some(agent) = agent {
            builder = builder.agent(agent);
        }
        if let Some(link) = link {
            builder = builder.link(link);
        }
        if let Some(fabric) = fabric {
            builder = builder.fabric(fabric);
        }
        *out = Box::into_raw(Box::new(outboard_context { context: builder.build()?, is_shared }));
        Ok(())
    })
}

/// Frees a context. A NULL handle is ignored. The connection to the agent ends once the context's teams, buffers
/// and requests have been freed too.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_context_free(context: Option<Box<outboard_context>>) -> outboard_status {
    guard(|| context.map_or(Ok(()), |context| take(context, |context| context).map(drop)))
}
