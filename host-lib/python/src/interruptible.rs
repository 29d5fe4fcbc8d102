//! Runs the library's blocking calls so that Ctrl-C ends the wait for them.
//!
//! Such a call runs on a thread of its own, while the calling thread waits without the GIL and looks for signals. After
//! Ctrl-C the call goes on by itself, and its result is dropped. The caller's allgather still runs on the calling
//! thread, as MPI may require.

use std::error::Error;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard::{Bootstrap, Rendezvous, TeamOptions};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::errors::{argument, raise};

/// How often a waiting thread takes the GIL to run Python's signal handlers.
pub const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// The caller's rank, its number of ranks, and its function from this rank's bytes to every rank's.
pub type Peers<'py> = (usize, usize, Bound<'py, PyAny>);

/// What the call's thread tells the waiting thread.
enum Message<T> {
    Allgather { mine: Vec<u8>, reply: Sender<Vec<u8>> },
    Done(outboard::Result<T>),
}

/// A bootstrap whose allgathers the waiting thread runs.
struct Forwarded<T> {
    rank: usize,
    size: usize,
    messages: Sender<Message<T>>,
}

impl<T> Bootstrap for Forwarded<T> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (reply, replies) = mpsc::channel();
        self.messages
            .send(Message::Allgather { mine: mine.into(), reply })
            .map_err(|_| "it was interrupted")?;
        all.copy_from_slice(&replies.recv()?);
        Ok(())
    }
}

/// Runs `call`, and waits for it.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> outboard::Result<T> + Send + 'static,
) -> PyResult<T> {
    serve(py, None, |_| call())
}

/// Runs `call` with a bootstrap of `peers`, or else of the launcher's ranks, and waits for it.
pub fn run_with_bootstrap<T: Send + 'static>(
    py: Python<'_>,
    peers: Option<Peers<'_>>,
    options: TeamOptions,
    call: impl FnOnce(&mut dyn Bootstrap, &TeamOptions) -> outboard::Result<T> + Send + 'static,
) -> PyResult<T> {
    let place = peers.as_ref().map(|(rank, size, _)| (*rank, *size));
    if let Some((rank, size)) = place.filter(|(rank, size)| rank >= size) {
        return Err(argument(format!("rank {rank} of {size} is not possible; ranks count from 0")));
    }
    serve(py, peers, move |messages| match place {
        Some((rank, size)) => call(&mut Forwarded { rank, size, messages }, &options),
        None => call(&mut Rendezvous::from_env(&options)?, &options),
    })
}

fn serve<T: Send + 'static>(
    py: Python<'_>,
    peers: Option<Peers<'_>>,
    call: impl FnOnce(Sender<Message<T>>) -> outboard::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut messages) = mpsc::channel();
    let thread = outboard_transport::thread::builder("ob-call");
    thread.spawn(move || drop(sender.send(Message::Done(call(sender.clone())))))?;
    loop {
        // A receiver is not `Sync`, so the closure takes it by a mutable reference.
        let messages = &mut messages;
        match py.detach(move || messages.recv_timeout(SIGNAL_PERIOD)) {
            Ok(Message::Done(result)) => return result.map_err(raise),
            Ok(Message::Allgather { mine, reply }) => {
                let peers =
                    peers.as_ref().expect("only a bootstrap of the caller's peers asks for an allgather");
                drop(reply.send(allgather(peers, &mine)?));
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err(
                    "a fault in outboard itself; please report the message above",
                ));
            }
        }
    }
}

fn allgather((_, size, function): &Peers<'_>, mine: &[u8]) -> PyResult<Vec<u8>> {
    let parts: Vec<PyBackedBytes> = function.call1((PyBytes::new(function.py(), mine),))?.extract()?;
    if parts.len() != *size || parts.iter().any(|part| part.len() != mine.len()) {
        return Err(argument(format!(
            "the allgather must return the bytes of each of the {size} ranks, in rank order"
        )));
    }
    Ok(parts.iter().flat_map(|part| part.iter().copied()).collect())
}
