//! Teams, and the one call by which every collective is posted.
#![allow(unsafe_code)]

use std::sync::Arc;

use outboard::{Algorithm, Blocks, Call, Collective, DataType, Op, RawBuffer, RawBuffers};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arguments::{duration, named};
use crate::context::SharedContext;
use crate::errors::{argument, raise};
use crate::interruptible;
use crate::request::Request;

/// Posting more plain memory than this may copy or register it, so it is done without the GIL.
const QUICK_POST_BYTES: usize = 64 << 10;

/// An address, and a length in bytes.
type Range = (usize, usize);
/// The element counts of the ranks' blocks, and their offsets unless they lie end to end.
type Table = (Vec<usize>, Option<Vec<usize>>);

struct Open {
    team: outboard::Team,
    context: Arc<SharedContext>,
}

/// An ordered group of ranks.
#[pyclass(frozen, module = "outboard._native")]
pub struct Team {
    open: Mutex<Option<Arc<Open>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    agents: usize,
    #[pyo3(get)]
    fabric: String,
    #[pyo3(get)]
    former_ranks: Option<Vec<usize>>,
}

impl Team {
    pub fn new(team: outboard::Team, context: Arc<SharedContext>) -> Self {
        Self {
            rank: team.rank(),
            size: team.size(),
            agents: team.agents(),
            fabric: team.fabric().into(),
            former_ranks: team.former_ranks().map(Into::into),
            open: Some(Arc::new(Open { team, context })).into(),
        }
    }

    fn open(&self) -> PyResult<Arc<Open>> {
        self.open.lock().clone().ok_or_else(|| argument("the team is closed; form a new one"))
    }
}

fn blocks((counts, offsets): &Table) -> Blocks<'_> {
    offsets.as_ref().map_or(Blocks::packed(counts), |offsets| Blocks::at(counts, offsets))
}

#[pymethods]
impl Team {
    /// Posts a collective, in place if there is no `input`. `owner` must keep both ranges valid for as long as it
    /// lives.
    #[pyo3(signature = (
        collective, input, output, owner, dtype="u8", op="sum", root=0, input_blocks=None, output_blocks=None,
        algorithm=None, timeout=None,
    ))]
    #[allow(clippy::too_many_arguments)]
    fn post(
        &self,
        py: Python<'_>,
        collective: &str,
        input: Option<Range>,
        output: Range,
        owner: Py<PyAny>,
        dtype: &str,
        op: &str,
        root: i64,
        input_blocks: Option<Table>,
        output_blocks: Option<Table>,
        algorithm: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let open = self.open()?;
        let root = usize::try_from(root).map_err(|_| {
            argument(format!("root {root} is not in the team; use a rank from 0 to {}", self.size - 1))
        })?;
        let (collective, dtype) =
            (named("collective", collective, Collective::ALL)?, named("type", dtype, DataType::ALL)?);
        let mut call = Call::new(collective).op(named("operator", op, Op::ALL)?).root(root);
        call = input_blocks.iter().map(blocks).fold(call, Call::input_blocks);
        call = output_blocks.iter().map(blocks).fold(call, Call::output_blocks);
        if let Some(name) = algorithm {
            call = call.algorithm(named("algorithm", name, Algorithm::ALL)?);
        }
        if let Some(seconds) = timeout {
            call = call.timeout(duration(seconds)?);
        }

        let mut plain_bytes = 0;
        let mut name = |(address, bytes): Range| {
            open.context.buffers.find(address, bytes).filter(|_| bytes != 0).unwrap_or_else(|| {
                plain_bytes += bytes;
                RawBuffer::plain(std::ptr::with_exposed_provenance(address), bytes)
            })
        };
        let buffers = match input {
            Some(input) => RawBuffers::Two(name(input), name(output)),
            None => RawBuffers::One(name(output)),
        };
        // SAFETY: `owner` keeps the memory valid, and the request keeps `owner` until it is released. As with every
        // buffer that Python shares, it is for the program not to use the memory meanwhile.
        let post = || unsafe { open.team.post_raw(call, dtype, buffers) };
        let mut request =
            if plain_bytes > QUICK_POST_BYTES { py.detach(post) } else { post() }.map_err(raise)?;
        request.keep_alive(owner);
        Ok(Request::new(request, open.context.clone()))
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i64) -> PyResult<Option<Self>> {
        let open = self.open()?;
        interruptible::run(py, move || {
            Ok(open.team.split(color, key)?.map(|team| Self::new(team, open.context.clone())))
        })
    }

    fn shrink(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Self> {
        let (open, timeout) = (self.open()?, timeout.map(duration).transpose()?);
        interruptible::run(py, move || {
            let team =
                timeout.map_or_else(|| open.team.shrink(), |timeout| open.team.shrink_within(timeout))?;
            Ok(Self::new(team, open.context.clone()))
        })
    }

    fn abort(&self) {
        let open = self.open.lock().clone();
        open.inspect(|open| open.team.abort());
    }

    /// Waits until every rank has closed the team. It does nothing the second time.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        // If another thread is still in a call on the team, the team closes when that call ends.
        let Some(open) = self.open.lock().take().and_then(Arc::into_inner) else { return Ok(()) };
        interruptible::run(py, move || {
            let Open { team, context } = open;
            let closed = team.close();
            drop(context);
            closed
        })
    }

    /// Closes the team without waiting, once its requests have ended.
    fn release(&self) {
        let open = self.open.lock().take();
        drop(open);
    }
}
