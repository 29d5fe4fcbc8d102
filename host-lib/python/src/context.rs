//! Contexts.

use std::sync::Arc;

use outboard::{Bootstrap, Combine, ContextBuilder, Error, Progress};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arguments::{named, team_options};
use crate::buffer::{Buffer, Buffers};
use crate::errors::{argument, raise};
use crate::exit;
use crate::interruptible::{self, Peers};
use crate::request::Requests;
use crate::team::Team;

const MODES: [Progress; 3] = [Progress::Offload, Progress::Host, Progress::Thread];
const COMBINES: [Combine; 3] = [Combine::Auto, Combine::Host, Combine::Agent];

/// The library's builder, with the defaults that Python has.
fn builder() -> ContextBuilder {
    outboard::Context::builder()
        .cache_memory_by_default()
        .watch_for_handovers()
        .default_combine(Combine::Auto)
}

/// What a context's teams and requests hold, and drop last.
pub struct SharedContext {
    context: Option<outboard::Context>,
    pub buffers: Buffers,
    pub requests: Requests,
}

impl SharedContext {
    fn new(context: outboard::Context) -> Arc<Self> {
        Arc::new(Self { context: Some(context), buffers: Buffers::default(), requests: Requests::default() })
    }

    fn get(&self) -> &outboard::Context {
        self.context.as_ref().expect("it is taken only by drop")
    }
}

impl Drop for SharedContext {
    fn drop(&mut self) {
        if let Some(context) = self.context.take().filter(|context| !context.is_inherited()) {
            exit::end_in_background(context);
        }
    }
}

/// A process's connection to whatever runs its collectives.
#[pyclass(frozen, module = "outboard._native")]
pub struct Context(Mutex<Option<Arc<SharedContext>>>);

impl Context {
    fn shared(&self) -> PyResult<Arc<SharedContext>> {
        self.0.lock().clone().ok_or_else(|| argument("the context is closed; make a new one"))
    }
}

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (agent, progress, link, fabric, local_rank, combine))]
    fn new(
        py: Python<'_>,
        agent: Option<String>,
        progress: Option<&str>,
        link: Option<String>,
        fabric: Option<String>,
        local_rank: Option<usize>,
        combine: Option<&str>,
    ) -> PyResult<Self> {
        let progress = progress.map(|name| named("progress mode", name, &MODES)).transpose()?;
        let mut builder = progress.into_iter().fold(builder(), ContextBuilder::progress);
        let combine = combine.map(|name| named("way to combine", name, &COMBINES)).transpose()?;
        builder = combine.into_iter().fold(builder, ContextBuilder::combine);
        builder = agent.into_iter().fold(builder, ContextBuilder::agent);
        builder = link.into_iter().fold(builder, ContextBuilder::link);
        builder = fabric.into_iter().fold(builder, ContextBuilder::fabric);
        builder = local_rank.into_iter().fold(builder, ContextBuilder::local_rank);
        interruptible::run(py, || Ok(Self(Some(SharedContext::new(builder.build()?)).into())))
    }

    #[getter]
    fn progress(&self) -> PyResult<String> {
        Ok(self.shared()?.get().progress().to_string())
    }

    #[getter]
    fn link(&self) -> PyResult<String> {
        Ok(self.shared()?.get().link().into())
    }

    #[getter]
    fn is_connected(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|shared| shared.get().is_connected())
    }

    #[getter]
    fn ranks_without_agent(&self) -> PyResult<Option<String>> {
        Ok(self.shared()?.get().ranks_without_agent().map(ToString::to_string))
    }

    #[getter]
    fn buffer_count(&self) -> PyResult<usize> {
        Ok(self.shared()?.buffers.count())
    }

    fn team(
        &self,
        py: Python<'_>,
        peers: Option<Peers<'_>>,
        timeout: Option<f64>,
        fabric: Option<String>,
    ) -> PyResult<Team> {
        let shared = self.shared()?;
        interruptible::run_with_bootstrap(py, peers, team_options(timeout, fabric)?, |bootstrap, options| {
            Ok(Team::new(shared.get().team(bootstrap, options)?, shared))
        })
    }

    /// A library buffer, which may hold old data.
    fn allocate(&self, py: Python<'_>, bytes: usize) -> PyResult<Buffer> {
        let shared = self.shared()?;
        let context = shared.get();
        let buffer = py.detach(|| context.unzeroed_buffer(bytes));
        Ok(shared.buffers.adopt(buffer.map_err(raise)?))
    }

    /// Whether an address lies in one of its library buffers.
    fn owns(&self, address: usize) -> bool {
        self.0.lock().as_ref().is_some_and(|shared| shared.buffers.find(address, 1).is_some())
    }

    /// Lets its unfinished requests run on as if they had been dropped, so that they no longer keep it from ending.
    fn detach_requests(&self, py: Python<'_>) {
        if let Ok(shared) = self.shared() {
            shared.requests.detach(py);
        }
    }

    /// Lets go of the context, which ends with its last team and request.
    fn release(&self) {
        self.0.lock().take();
    }
}

/// Forms a team in `candidate` if every rank has a working one in the same mode, and otherwise in a new context, which
/// it returns too.
#[pyfunction]
pub fn init(
    py: Python<'_>,
    candidate: Option<&Context>,
    peers: Option<Peers<'_>>,
    timeout: Option<f64>,
    fabric: Option<String>,
) -> PyResult<(Option<Context>, Team)> {
    let candidate = candidate.filter(|context| context.is_connected()).map(Context::shared).transpose()?;
    interruptible::run_with_bootstrap(py, peers, team_options(timeout, fabric)?, |bootstrap, options| {
        let is_reused = all_have_one_mode(bootstrap, candidate.as_deref())?;
        let shared = match candidate.filter(|_| is_reused) {
            Some(shared) => shared,
            None => SharedContext::new(builder().build_together(bootstrap)?),
        };
        let team = Team::new(shared.get().team(bootstrap, options)?, shared.clone());
        Ok(((!is_reused).then(|| Context(Some(shared).into())), team))
    })
}

fn all_have_one_mode(
    bootstrap: &mut dyn Bootstrap,
    context: Option<&SharedContext>,
) -> outboard::Result<bool> {
    let mine = context.map_or(u8::MAX, |shared| shared.get().progress() as u8);
    let mut all = vec![0; bootstrap.size()];
    bootstrap.allgather(&[mine], &mut all).map_err(|error| Error::Formation(error.to_string()))?;
    Ok(context.is_some() && all.iter().all(|&mode| mode == mine))
}
