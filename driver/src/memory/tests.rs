use outboard_engine::Outcome;
use outboard_kernels::Reduction;
use outboard_proto::{BufferRef, DataType, Op};

use super::*;

/// Opens a request whose input and output are the same range of `mapping`, and returns a place in each.
fn request_on(memory: &mut DriverMemory, mapping: &Arc<Mapping>) -> [Place; 2] {
    let (id, request) = memory.open();
    let buffer = Some(MemoryHandle::mapped(BufferRef::default(), mapping.span(), mapping.clone()));
    request.buffers = [buffer.clone(), buffer, None];
    [Side::Input, Side::Output].map(|side| Place { space: Space::Host(id, side), offset: 0 })
}

/// A kernel that is given such an output overwrites elements of the input before it has read them.
#[test]
fn a_reduction_whose_output_partly_overlaps_an_input_reads_the_input_as_it_was() {
    const BYTES: usize = 4096;
    let mut memory = DriverMemory::new(Arc::new(Mapping::private(POOL_PADDING + BYTES).unwrap()));
    let shared = Arc::new(Mapping::private(3 * BYTES).unwrap());
    let ([input, _], [_, output]) = (request_on(&mut memory, &shared), request_on(&mut memory, &shared));
    let (input, ones) = (input.plus(BYTES as u64), Place { space: Space::Pool, offset: 0 });
    let values: Vec<u8> = (0..BYTES).map(|index| (index % 251) as u8).collect();
    let expected: Vec<u8> = values.iter().map(|value| value + 1).collect();
    let sum = Reduction { dtype: DataType::U8, op: Op::Sum, finish: Some(2), ..Reduction::COPY };
    memory.write(ones, &[1; BYTES]);
    for start in [0, 1, BYTES - 1, BYTES, BYTES + 1, BYTES + 512, 2 * BYTES - 1, 2 * BYTES] {
        let (output, mut result) = (output.plus(start as u64), vec![0; BYTES]);
        memory.write(input, &values);
        assert_eq!(memory.plan_reduction(&sum, &[input, ones], &[output], BYTES).run(), Outcome::Done);
        memory.read(output, &mut result);
        assert!(result == expected, "the output starts at {start}, and the input at {BYTES}");
    }
}
