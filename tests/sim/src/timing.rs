//! Decides how long the work and the transfers of a world take.

use fastrand::Rng;
use outboard_engine::Nanos;

/// A copy or a reduction.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// A copy of this many bytes from a rank's buffer.
    Fetch(u64),
    /// A copy of this many bytes to a rank's buffer.
    Store(u64),
    /// A copy of this many bytes between two buffers of the host, which the fabric's adapter makes.
    Loopback(u64),
    /// A reduction that reads and writes this many bytes in all.
    Reduce(u64),
}

/// When pending work reads its inputs, writes its outputs and is reported, in that order.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct WorkTimes {
    pub reads: Nanos,
    pub writes: Nanos,
    pub ends: Nanos,
}

/// The times of a transfer. A connection delays an arrival further if that keeps it in order.
#[derive(Clone, Copy, Debug)]
pub struct Transit {
    /// When a put reads its source. This must not be later than the other two times.
    pub reads: Nanos,
    /// When the sender of a put learns that the source is free.
    pub ends: Nanos,
    /// When the data reaches the other agent.
    pub arrives: Nanos,
}

/// Decides how long things take in a world.
pub trait Timing {
    /// The times of work that `agent` starts, or `None` if it is done at once.
    fn work(&mut self, agent: u32, now: Nanos, work: Work) -> Option<WorkTimes>;

    /// The times of a transfer of `bytes` of payload from one agent to another.
    fn transfer(&mut self, from: u32, to: u32, now: Nanos, bytes: u64) -> Transit;

    /// The same for a put on the direct path. `in_buffer` says whether its source and its target are ranks' buffers.
    fn direct_transfer(
        &mut self,
        from: u32,
        to: u32,
        now: Nanos,
        bytes: u64,
        _in_buffer: [bool; 2],
    ) -> Transit {
        self.transfer(from, to, now, bytes)
    }

    /// When a key or a queue pair that is asked for now has been made, or when a fence that begins now is done.
    fn set_up(&mut self, now: Nanos) -> Nanos {
        now
    }

    /// Whether the next put joins its connection's order only when it ends, so that later messages and puts pass it.
    /// A world asks this only where `Effects::put` allows that.
    fn lets_put_be_passed(&mut self) -> bool {
        false
    }

    /// When `agent` next advances its engine, after an event.
    fn turn(&mut self, agent: u32, now: Nanos) -> Nanos;
}

/// Delays drawn from a seed, over so many orders of magnitude that anything may overtake anything.
pub struct RandomTiming {
    rng: Rng,
    /// How many of every four copies and reductions finish at once, on average.
    at_once: u8,
    /// The delays of work, of the wire and of turns are each below 2 to the power of its field, in nanoseconds. The
    /// fields are drawn, so that worlds differ in which part is slow.
    work: u32,
    wire: u32,
    turn: u32,
}

impl RandomTiming {
    /// The delays of `seed`.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            at_once: rng.u8(0..=4),
            work: rng.u32(6..=16),
            wire: rng.u32(6..=16),
            turn: rng.u32(0..=12),
            rng,
        }
    }

    fn after(&mut self, time: Nanos, most_bits: u32) -> Nanos {
        let bits = self.rng.u32(0..=most_bits);
        time + self.rng.u64(0..1 << bits)
    }
}

impl Timing for RandomTiming {
    fn work(&mut self, _agent: u32, now: Nanos, _work: Work) -> Option<WorkTimes> {
        (self.rng.u8(0..4) >= self.at_once).then(|| {
            let reads = self.after(now, self.work);
            let writes = self.after(reads, self.work);
            WorkTimes { reads, writes, ends: self.after(writes, self.work) }
        })
    }

    fn transfer(&mut self, _from: u32, _to: u32, now: Nanos, _bytes: u64) -> Transit {
        let reads = self.after(now, self.wire);
        Transit { reads, ends: self.after(reads, self.wire), arrives: self.after(reads, self.wire) }
    }

    /// Half take no time, as if an earlier collective had left the key or the queue pair.
    fn set_up(&mut self, now: Nanos) -> Nanos {
        if self.rng.bool() { now } else { self.after(now, self.wire + 2) }
    }

    fn lets_put_be_passed(&mut self) -> bool {
        self.rng.bool()
    }

    fn turn(&mut self, _agent: u32, now: Nanos) -> Nanos {
        self.after(now, self.turn)
    }
}
