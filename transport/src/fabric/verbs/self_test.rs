//! Tests whether keys that this process has not made itself work on its queue pairs, by moving bytes with them.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use crate::Span;
use crate::direct::{KeyGrant, PATTERN_BYTES};
use crate::verbs::raw::{
    Access, Buffer, CompletionQueue, ProtectionDomain, QueueCapacity, QueuePair, Remote, SendOperation,
};
use crate::verbs::send_queue::{SendQueue, Signal};

const CAPACITY: QueueCapacity = QueueCapacity { sends: 4, receives: 1 };
/// How long the adapter retries a request, and how long the test waits for the adapter to report one.
const RETRY_MS: u32 = 1000;
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn random_pattern() -> io::Result<[u8; PATTERN_BYTES]> {
    let mut pattern = [0; PATTERN_BYTES];
    getrandom::fill(&mut pattern).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(pattern)
}

/// See [`KeyDomain::test`](crate::direct::KeyDomain::test). The queue pair is connected to itself.
pub(super) fn run(
    domain: &Arc<ProtectionDomain>,
    grant: &KeyGrant,
    address: u64,
    pattern: &[u8; PATTERN_BYTES],
) -> io::Result<()> {
    let completions = CompletionQueue::new(&domain.adapter, CAPACITY.completions())?;
    let (mut own, fresh) = (Buffer::new(domain, 3 * PATTERN_BYTES, Access::RemoteWrite)?, random_pattern()?);
    own.write(PATTERN_BYTES, &fresh);
    let mut queue = SendQueue::new(QueuePair::new(domain, &completions, CAPACITY, &[&own], 0, None)?);
    queue.pair.connect(&queue.pair.endpoint, RETRY_MS)?;

    // Both memories have three parts. The fresh bytes go from our second part to theirs, on to their third, and to ours.
    let theirs = |part: usize| Remote::new(address, grant.keys.remote).at(part * PATTERN_BYTES);
    let their_span =
        |part| Span::new(ptr::without_provenance_mut(theirs(part).address as usize), PATTERN_BYTES);
    let our_span = |part: usize| own.span(part * PATTERN_BYTES, PATTERN_BYTES);
    for (what, operation, local) in [
        (
            "sending from the memory",
            SendOperation::WriteWithKey(own.remote(), grant.keys.local),
            their_span(0),
        ),
        ("receiving into the memory", SendOperation::Write(theirs(1)), our_span(1)),
        ("copying within the memory", SendOperation::ReadWithKey(theirs(1), grant.keys.local), their_span(2)),
        ("reading the memory", SendOperation::Read(theirs(2)), our_span(2)),
    ] {
        queue.push(operation, local, Signal::Required);
        let result = queue.flush().and_then(|()| wait(&completions));
        result.map_err(|error| io::Error::other(format!("{what} with its key has failed: {error}")))?;
    }
    let part = |part: usize| {
        let mut bytes = [0; PATTERN_BYTES];
        own.read(part * PATTERN_BYTES, &mut bytes);
        bytes
    };
    if part(0) != *pattern || part(2) != fresh {
        return Err(io::Error::other("the adapter has taken the key, but has moved the wrong bytes"));
    }
    Ok(())
}

fn wait(completions: &CompletionQueue) -> io::Result<()> {
    let (started, mut result) = (Instant::now(), None);
    loop {
        completions.poll(|finished| result = Some(finished.result))?;
        match result {
            Some(result) => return result.map(drop).map_err(|failure| io::Error::other(failure.to_string())),
            None if started.elapsed() > TIMEOUT => return Err(io::ErrorKind::TimedOut.into()),
            None => thread::sleep(Duration::from_micros(100)),
        }
    }
}
