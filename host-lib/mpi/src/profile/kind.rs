//! Sorts a call into its row of the profile.
#![allow(unsafe_code)]

use outboard::{Collective, Op};
use outboard_mpi_formats::{Form, Route};

use crate::abi::{Datatype, MPI};
use crate::arguments::{Arguments, Flow};
use crate::communicator::Communicator;
use crate::datatype::{predefined_op, reduction};
use crate::policy::Policy;
use crate::report::Reason;

/// Packing a smaller call costs little, and finding out would slow the profile down.
const LEAST_PACKED_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    pub collective: Collective,
    pub form: Form,
    pub size_class: u64,
    pub comm_size: u32,
    pub packed: bool,
    outcome: Result<(), Reason>,
    /// The datatype and operator of a reduction that the layer cannot do. The datatype is null unless it is predefined.
    reduction: Option<(Datatype, Option<Op>)>,
}

/// A call's row, and its size.
#[derive(Clone, Copy)]
pub struct CallKind {
    pub key: RowKey,
    pub bytes: u64,
}

fn needs_packing(flow: &Flow) -> bool {
    let operands = match *flow {
        Flow::Apart { input, output } => [input, output],
        Flow::InPlace(operand) | Flow::KeepsOwn(operand) => [Some(operand), None],
    };
    let mut blocks = operands.iter().flatten().flat_map(|operand| operand.blocks());
    blocks.any(|block| block.count != 0 && !block.datatype.is_dense())
}

impl CallKind {
    /// # Safety
    /// The arguments must be those of a successful call on `communicator`.
    pub unsafe fn new(
        arguments: &Arguments,
        communicator: &Communicator,
        form: Form,
        outcome: Result<(), Reason>,
    ) -> Self {
        let (collective, datatype) = (arguments.collective, arguments.receive.datatype);
        let comm_rank = match communicator.comm_rank {
            Err(Reason::OneRank) => Ok(crate::arguments::CommRank { rank: 0, size: 1 }),
            other => other,
        };
        // SAFETY: the caller's promise, and only an intra-communicator has a `CommRank`.
        let flow = comm_rank.ok().and_then(|comm_rank| unsafe { arguments.flow(comm_rank) });
        let bytes = flow.map_or(0, |flow| flow.bytes(collective));
        // Advice depends on whether a call could be offloaded at all, so such an obstacle outranks the other reasons.
        let outcome = outcome.or_else(|reason| {
            communicator.comm_rank?;
            arguments.operator.map(|operator| reduction(datatype, operator)).transpose()?;
            Err(reason)
        });
        let reduction =
            arguments.operator.filter(|_| matches!(outcome, Err(Reason::Operator | Reason::Datatype)));
        let reduction = reduction.map(|operator| {
            (if datatype.is_predefined() { datatype } else { MPI.no_datatype }, predefined_op(operator))
        });
        let size_class = bytes.checked_ilog2().map_or(0, |exponent| 1 << exponent);
        let comm_size = communicator.size as u32;
        let packed = bytes >= LEAST_PACKED_BYTES && flow.is_some_and(|flow| needs_packing(&flow));
        Self { key: RowKey { collective, form, size_class, comm_size, packed, outcome, reduction }, bytes }
    }

    pub fn is_persistent(&self) -> bool {
        self.key.form == Form::Persistent
    }
}

impl RowKey {
    pub fn route(&self) -> Route {
        match self.outcome {
            Ok(()) => Route::Offloaded,
            Err(reason) if reason.is_avoidable() => Route::Passed,
            Err(_) => Route::Unsupported,
        }
    }

    /// Why the calls went to MPI, if they did.
    pub fn reason(&self, policy: &Policy) -> Option<String> {
        let reason = self.outcome.err()?.describe(policy);
        let Some((datatype, op)) = self.reduction else { return Some(reason) };
        let op = op.map(|op| format!("MPI_{} ", op.to_string().to_uppercase())).unwrap_or_default();
        Some(format!("{reason} ({op}on {})", datatype.name().as_deref().unwrap_or("a derived datatype")))
    }
}
