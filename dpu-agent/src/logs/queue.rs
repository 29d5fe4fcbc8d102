//! Carries the log's lines to standard error on a thread of their own.
//!
//! No other thread of the agent writes there, so a reader that is slow or gone, or a full disk, stops nothing. A line
//! that finds the queue full or cannot be written is lost. Such lines are counted, and the log says how many there were
//! as soon as it works again.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

/// This is room for a line from each client of a full agent, twice over.
const MAX_QUEUED_LINES: usize = 2048;
/// How long an agent that is about to exit waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static LOST_LINES: AtomicU64 = AtomicU64::new(0);
/// The lines that are in the queue, or are being written.
static OPEN_LINES: AtomicU64 = AtomicU64::new(0);

static QUEUE: LazyLock<SyncSender<Vec<u8>>> = LazyLock::new(|| {
    let (queue, lines) = mpsc::sync_channel(MAX_QUEUED_LINES);
    // If the thread cannot start, the queue is closed and every line counts as lost.
    let _ = thread::Builder::new().name("ob-log".into()).spawn(move || write_lines(&lines));
    queue
});

fn write_lines(lines: &Receiver<Vec<u8>>) {
    let mut reported = 0;
    for line in lines {
        if io::stderr().write_all(&line).is_err() {
            LOST_LINES.fetch_add(1, Relaxed);
        } else if OPEN_LINES.load(Relaxed) == 1 && lost_lines() > reported {
            let lines = lost_lines() - reported;
            reported += lines;
            tracing::warn!(lines, "log lines were lost, because standard error did not take them");
        }
        OPEN_LINES.fetch_sub(1, Relaxed);
    }
}

/// Starts the thread, which would otherwise inherit the core of the thread that logs first.
pub fn start() {
    LazyLock::force(&QUEUE);
}

/// Queues one whole line, and never blocks.
pub fn push(line: Vec<u8>) {
    OPEN_LINES.fetch_add(1, Relaxed);
    if QUEUE.try_send(line).is_err() {
        LOST_LINES.fetch_add(1, Relaxed);
        OPEN_LINES.fetch_sub(1, Relaxed);
    }
}

/// Waits for a bounded time until the queued lines are written.
pub fn flush() {
    let started = Instant::now();
    while OPEN_LINES.load(Relaxed) > 0 && started.elapsed() < FLUSH_TIMEOUT {
        thread::sleep(Duration::from_millis(1));
    }
}

/// How many lines have been lost since the agent started.
pub fn lost_lines() -> u64 {
    LOST_LINES.load(Relaxed)
}

/// The writer for `tracing`, which passes it one whole line in each call.
pub struct QueueWriter;

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
