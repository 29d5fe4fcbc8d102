//! Valid calls, as descriptors.

use outboard_engine::schedule;
use outboard_proto::{
    Algorithm, Collective, DataType, Descriptor, Extent, Head, INLINE_BYTES, Op, Opcode, Signature,
};
use zerocopy::IntoBytes;

use crate::cluster::{BUFFER_BYTES, RawRank};
use crate::input::Input;

pub struct ValidCall {
    signature: Signature,
    /// The length of each block of a `v` collective.
    block: u64,
    in_place: bool,
}

/// The descriptor of an operation on the team itself. A close has no timeout, as when the library drops a team.
pub fn team_operation(rank: &RawRank, opcode: u8) -> Descriptor {
    let timeout_ms = if opcode == Opcode::Close as u8 { 0 } else { 3 };
    Descriptor::new(Head { opcode, timeout_ms, ..rank.next_head() }, &[])
}

impl ValidCall {
    pub fn of(signature: Signature) -> Self {
        Self { signature, block: 0, in_place: false }
    }

    pub fn choose(input: &mut Input, ranks: u32) -> Self {
        let collective = input.choose(Collective::ALL);
        let most = input.choose(&[0, 3, 100, 600]);
        let block = 32 * input.in_range(0..=most);
        let mut signature = Signature::new(collective, 0);
        match collective {
            Collective::Allgatherv | Collective::ReduceScatterv => {
                signature = signature.with_blocks((0..ranks).map(|_| block));
            }
            Collective::Barrier | Collective::FanIn | Collective::FanOut => {}
            _ if collective.is_vector() => {}
            _ => signature.bytes = block,
        }
        if collective.reduces() {
            signature.dtype = input.choose(DataType::ALL);
            let ops: Vec<Op> = Op::ALL.iter().copied().filter(|&op| signature.dtype.supports(op)).collect();
            signature.op = input.choose(&ops);
        }
        if collective.is_rooted() {
            signature.root = input.in_range(0..=ranks - 1);
        }
        signature.algorithm = input.choose(schedule::algorithms(collective));
        if input.one_in(2) || schedule::validate(&signature, ranks).is_err() {
            signature.algorithm = Algorithm::Auto;
        }
        Self { signature, block, in_place: input.one_in(16) }
    }

    pub fn corrupt(&mut self, input: &mut Input) {
        let mut wire = self.signature.to_wire();
        input.corrupt(wire.as_mut_bytes());
        self.signature = wire.decode().unwrap_or(self.signature);
    }

    pub fn descriptor(&self, rank: &RawRank) -> Descriptor {
        let (signature, ranks) = (self.signature, rank.ranks);
        let (one, all) = (self.block, self.block * u64::from(ranks));
        let at_root = if rank.rank == signature.root { all } else { 0 };
        let (input, output) = match signature.collective {
            Collective::Allgatherv => (one, all),
            Collective::ReduceScatterv => (all, one),
            Collective::Alltoallv => (all, all),
            Collective::Gatherv => (one, at_root),
            Collective::Scatterv => (at_root, one),
            _ if signature.validate(ranks).is_ok() => signature.lengths(rank.rank, ranks).unwrap(),
            _ => (one, one),
        };
        let head =
            Head { opcode: Opcode::Collective as u8, signature: signature.to_wire(), ..rank.next_head() };
        if !signature.collective.is_vector() && input.max(output) <= INLINE_BYTES as u64 {
            return Descriptor::new(Head { opcode: Opcode::Inline as u8, ..head }, &vec![1; input as usize]);
        }
        let extent = |index| Extent { offset: index % u64::from(ranks) * one, bytes: one };
        let table: Vec<Extent> = (0..signature.table_entries(rank.rank, ranks)).map(extent).collect();
        let (memory, output_at) = (rank.memory(), if self.in_place { 0 } else { BUFFER_BYTES });
        let buffers =
            [memory.slice(0, input), memory.slice(output_at, output), rank.next_table(table.as_bytes())];
        Descriptor::new(head, buffers.as_bytes())
    }
}
