//! One rank's part of any collective, with its inputs and its check from the reference.

use outboard::{Blocks, Buffer, Call, Collective, Context, RawBuffer, RawBuffers, Request, Team};
use outboard_proto::Signature;
use outboard_reference::Case;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Library,
    Registered,
    Plain,
}

impl Memory {
    pub const ALL: [Self; 3] = [Self::Library, Self::Registered, Self::Plain];
}

enum Bytes {
    Known(Buffer<u8>),
    Plain(Vec<u8>),
}

impl Bytes {
    fn new(context: &Context, memory: Memory, bytes: u64) -> Self {
        match memory {
            Memory::Library => Self::Known(context.buffer(bytes as usize).unwrap()),
            Memory::Registered => Self::Known(context.register(vec![0; bytes as usize]).unwrap()),
            Memory::Plain => Self::Plain(vec![0; bytes as usize]),
        }
    }

    fn slice(&mut self) -> &mut [u8] {
        match self {
            Self::Known(buffer) => buffer,
            Self::Plain(bytes) => bytes,
        }
    }

    fn raw(&mut self) -> RawBuffer {
        match self {
            Self::Known(buffer) => RawBuffer::within(buffer, buffer.as_raw_ptr(), buffer.len()).unwrap(),
            Self::Plain(bytes) => RawBuffer::plain(bytes.as_mut_ptr(), bytes.len()),
        }
    }
}

/// One rank's buffers for a collective. It must outlive its requests.
pub struct Operation {
    case: Case,
    rank: u32,
    input: Bytes,
    /// `None` in place.
    output: Option<Bytes>,
}

impl Operation {
    /// The blocks of a `v` collective are 0 to 2 times `signature.bytes` long.
    pub fn new(context: &Context, team: &Team, signature: Signature, memory: Memory, seed: u64) -> Self {
        let (rank, ranks) = (team.rank() as u32, team.size() as u64);
        let blocks = if signature.collective == Collective::Alltoallv { ranks * ranks } else { ranks };
        let counts = (0..blocks).map(|block| (block + block / ranks + seed) % 3 * signature.bytes).collect();
        let case = Case { signature, ranks: ranks as u32, counts, seed };
        let (input, output) = case.lengths(rank);
        let [mut input, mut output] = [input, output].map(|bytes| Bytes::new(context, memory, bytes));
        case.input(rank, 0, input.slice());
        output.slice().fill(0xa5);
        Self { case, rank, input, output: Some(output) }
    }

    /// Makes an allreduce or a broadcast use one buffer for input and output.
    pub fn in_place(mut self) -> Self {
        if self.input.slice().is_empty() {
            self.input = self.output.take().unwrap();
        }
        Self { output: None, ..self }
    }

    /// Overwrites the output, so that an earlier result cannot pass for the next.
    #[cfg(feature = "verbs")]
    pub fn poison(&mut self) {
        self.output.iter_mut().for_each(|output| output.slice().fill(0xa5));
    }

    #[track_caller]
    pub fn post(&mut self, team: &Team) -> Request<()> {
        self.try_post(team).unwrap_or_else(|error| panic!("{:?}: {error}", self.case.signature))
    }

    pub fn try_post(&mut self, team: &Team) -> outboard::Result<Request<()>> {
        let Signature { collective, dtype, op, root, algorithm, radix, narrow, .. } = self.case.signature;
        let (rank, ranks) = (team.rank(), team.size());
        let counts = self.case.counts.iter().map(|&bytes| bytes as usize / dtype.bytes());
        let (sent, received): (Vec<_>, Vec<_>) = match collective {
            Collective::Alltoallv => (
                counts.clone().skip(rank * ranks).take(ranks).collect(),
                counts.skip(rank).step_by(ranks).collect(),
            ),
            _ => (counts.clone().collect(), counts.collect()),
        };
        let call = Call::new(collective).op(op).root(root as usize).algorithm(algorithm).radix(radix);
        let call = call.narrow_partials(narrow).input_blocks(Blocks::packed(&sent));
        let buffers = match &mut self.output {
            Some(output) => RawBuffers::Two(self.input.raw(), output.raw()),
            None => RawBuffers::One(self.input.raw()),
        };
        // SAFETY: the tests keep the operation until its request has ended.
        unsafe { team.post_raw(call.output_blocks(Blocks::packed(&received)), dtype, buffers) }
    }

    #[track_caller]
    pub fn verify(&mut self) {
        let output = self.output.as_mut().unwrap_or(&mut self.input).slice();
        // The root of a broadcast has no output, and in place must end with what the others get.
        let like =
            if self.case.lengths(self.rank).1 == 0 { (self.rank + 1) % self.case.ranks } else { self.rank };
        let bytes = output.len().min(self.case.lengths(like).1 as usize);
        if let Err(mismatch) = self.case.verify(like, 0, &output[..bytes]) {
            panic!("{:?} on {} ranks: {mismatch}", self.case.signature, self.case.ranks);
        }
    }

    /// Posts, waits and verifies.
    #[track_caller]
    pub fn check(&mut self, team: &Team) {
        if let Err(error) = self.post(team).wait() {
            panic!("{:?} on {} ranks: {error}", self.case.signature, self.case.ranks);
        }
        self.verify();
    }
}
