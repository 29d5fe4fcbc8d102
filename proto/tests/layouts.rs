//! The bytes that released libraries and agents exchange. A change to a snapshot needs a new `PROTOCOL`.

use outboard_proto::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::{FromBytes, IntoBytes};

#[track_caller]
fn assert_hex(bytes: &[u8], expected: &str) {
    assert_eq!(PROTOCOL, 1);
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, expected.split_whitespace().collect::<String>());
}

const SIGNATURE_HEX: &str = "030b020504010000 07000000 ddccbbaa 0807060504030201";

fn signature() -> Signature {
    let (dtype, op, algorithm) = (DataType::F64, Op::Min, Algorithm::Ring);
    let plain = Signature::new(Collective::Reduce, 0x0102_0304_0506_0708);
    Signature { dtype, op, algorithm, radix: 4, narrow: true, root: 7, shape: 0xaabb_ccdd, ..plain }
}

fn team() -> TeamSpec {
    let node = |node, name: &str, group| NodeSpec {
        agent: AgentId(node),
        name: name.try_into().unwrap(),
        address: "x".into(),
        group,
    };
    let rule = Rule { max_bytes: 9, max_agents: 8, ..Rule::always(Collective::Bcast, Algorithm::Ring) };
    TeamSpec {
        id: TeamId(300),
        secret: [0x11; 16],
        fabric: "tcp".into(),
        nodes: vec![node(1, "a", 0), node(2, "b", 1)],
        placement: vec![0, 1, 0],
        chunk_bytes: 4096,
        tuning: Tuning { rules: vec![rule], offload_from_bytes: Some(5) },
    }
}

#[test]
fn a_descriptor_and_its_completion() {
    let signature = signature().to_wire();
    let head =
        Head { opcode: 1, slot: 0x0203, generation: 4, team: 5, timeout_ms: 6, signature, body_bytes: 0 };
    let buffer = BufferRef { address: 7, bytes: 8, key: 9, kind: MemoryKind::Rdma as u32 };
    let body = "0700000000000000 0800000000000000 09000000 03000000";
    let descriptor = Descriptor::new(head, buffer.as_bytes());
    assert_hex(descriptor.used(), &format!("01 18 0302 04000000 05000000 06000000 {SIGNATURE_HEX} {body}"));
    assert_hex(Extent { offset: 1, bytes: 2 }.as_bytes(), "0100000000000000 0200000000000000");
    let completion =
        Completion { slot: 0, generation: 0x0102_0304, status: CompletionStatus::Failed, body: &[0; 5] };
    assert_hex(completion.word().as_bytes(), "02 05 0000 04030201");
    assert_eq!((REQUEST_SLOTS, INLINE_BYTES, MESSAGE_BYTES), (1024, 208, 4096));
}

#[test]
fn a_fabric_header() {
    let (kind, seq, signature) = (FrameKind::Put as u8, Seq::of(0), signature().to_wire());
    let remote = RemoteDescriptor { address: 8, key: 9, work_id: WorkRequestId(10) };
    let header = Header {
        kind,
        credits: 1,
        bytes: 2,
        team: 3,
        from: 4,
        seq,
        tag: 5,
        extent: 6,
        digest: 7,
        signature,
        remote,
        ..Header::default()
    };
    let start = "04 01 0000 02000000 0300000000000000 04000000 fcffffff";
    let middle = "0500000000000000 0600000000000000 0700000000000000";
    assert_hex(
        header.as_bytes(),
        &format!("{start} {middle} {SIGNATURE_HEX} 0800000000000000 09000000 0a000000"),
    );
}

/// Both ends compute these, and compare them.
#[test]
fn digests() {
    assert_eq!(signature().to_wire().chain(1), 0xd140_46e4_c4fe_d6ca);
    assert_eq!(signature().with_blocks([1, 2, 3]).shape, 0x38d8_2cf0);
}

#[test]
fn a_team_s_description() {
    let nodes = "02 01 0161 0178 00 02 0162 0178 01";
    let tuning = "01 02 09 01 08 05 00 00 01 05";
    assert_hex(
        &team().encode(),
        &format!("ac02 {} 03746370 {nodes} 03000100 8020 {tuning}", "11".repeat(16)),
    );
}

#[test]
fn faults() {
    let (agent, ranks) = ("a".try_into().unwrap(), Ranks::from_iter([3, 1]));
    let misuse = |misuse| Fault::Misuse { rank: 1, misuse };
    for (fault, hex) in [
        (
            Fault::Mismatch { operation: 1, field: Field::Narrow, ranks: [2, 3], values: [4, 5] },
            "00 01 08 0203 0405",
        ),
        (misuse(Misuse::Root { root: 2, ranks: 3 }), "01 01 00 0203"),
        (misuse(Misuse::Block { end: 2, has: 3 }), "01 01 09 0203"),
        (misuse(Misuse::RequestQuota { limit: 2 }), "01 01 0e 02"),
        (Fault::RankDied { rank: 300 }, "02 ac02"),
        (Fault::RankLeft { rank: 1, operation: 2 }, "03 01 02"),
        (Fault::AgentDied { agent, ranks: ranks.clone() }, "04 0161 020103 02"),
        (Fault::AgentUnreachable { agent, ranks: ranks.clone() }, "05 0161 020103 02"),
        (Fault::Timeout { operation: 1, timeout_ms: 2, late: ranks }, "06 01 02 020103 02"),
        (Fault::Aborted { rank: 1 }, "07 01"),
        (Fault::Memory { rank: 1 }, "08 01"),
        (Fault::Protocol { agent }, "09 0161"),
        (Fault::QuiesceTimeout { resuming: true, timeout_ms: 2, late: Default::default() }, "0a 01 02 00 00"),
        (Fault::NoQuorum { reached: 1, agents: 2 }, "0b 01 02"),
        (Fault::Excluded, "0c"),
        (Fault::HandoverFailed { agent }, "0d 0161"),
    ] {
        assert_hex(fault.encode(&mut [0; INLINE_BYTES]), hex);
    }
}

/// New names go at the end.
#[test]
fn codes() {
    fn starts<T: ToString>(all: &[T], expected: &str) {
        let names = all.iter().map(T::to_string).collect::<Vec<_>>().join(" ");
        assert!(names.starts_with(expected), "{names}");
    }
    starts(
        Collective::ALL,
        "barrier allreduce bcast reduce allgather allgatherv reduce-scatter reduce-scatterv alltoall alltoallv gather \
         gatherv scatter scatterv fan-in fan-out scan exscan",
    );
    starts(
        DataType::ALL,
        "i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64 complex-f32 complex-f64 i32-index i64-index f32-index \
         f64-index f32-pair f64-pair",
    );
    starts(Op::ALL, "sum prod min max avg land lor lxor band bor bxor minloc maxloc");
    starts(
        Algorithm::ALL,
        "auto knomial binomial radix double-tree ring recursive-doubling scatter-gather direct bruck",
    );
    assert_hex(
        &[Opcode::Collective, Opcode::Inline, Opcode::Close, Opcode::Abort].map(|code| code as u8),
        "01020304",
    );
    assert_hex(
        &[Opcode::Quiesce, Opcode::Resume, Opcode::Shrink, Opcode::Survivors].map(|code| code as u8),
        "05060708",
    );
    let kinds = [
        FrameKind::Eager,
        FrameKind::ClearToSend,
        FrameKind::ClearedData,
        FrameKind::Put,
        FrameKind::Credit,
        FrameKind::Control,
        FrameKind::LeaveNotice,
        FrameKind::Heartbeat,
        FrameKind::Survey,
    ];
    assert_hex(&kinds.map(|kind| kind as u8), "010203040506070809");
}

/// Mostly small, as codes and lengths are.
fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![4 => 0..3u8, 4 => 0..20u8, 1 => any::<u8>()]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_signature_has_one_form_and_safe_lengths(
        codes in prop::array::uniform5(byte()),
        flags in prop_oneof![4 => 0..2u32, 1 => any::<u32>()],
        (root, shape, bytes, shift) in (0..8u32, any::<u32>(), any::<u64>(), 0..64u32),
        ranks in 1..=MAX_RANKS,
    ) {
        let fields = [&codes[..], &flags.as_bytes()[..3], root.as_bytes(), shape.as_bytes(), (bytes >> shift << 4).as_bytes()].concat();
        let wire = WireSignature::read_from_bytes(&fields).unwrap();
        if let Some(signature) = wire.decode() {
            prop_assert_eq!(signature.to_wire(), wire);
            prop_assert_eq!(signature.difference(&signature), None);
            let lengths = signature.validate(ranks).ok().and_then(|()| signature.lengths(root, ranks));
            prop_assert!(lengths.is_none_or(|(input, output)| input.max(output) <= i64::MAX as u64));
        }
    }

    #[test]
    fn a_completion_answers_only_its_generation(generation: u32, other: u32, len in 0..=INLINE_BYTES, failed: bool) {
        let status = if failed { CompletionStatus::Failed } else { CompletionStatus::Done };
        let word = Completion { slot: 0, generation, status, body: &[0; INLINE_BYTES][..len] }.word();
        prop_assert_eq!(Completion::read_word(word, generation), Some((status, len)));
        prop_assert_eq!(Completion::read_word(word, other).is_some(), other == generation);
    }

    #[test]
    fn any_bytes_are_a_descriptor_or_a_word_that_stays_in_bounds(bytes: [u8; 248], word: u64) {
        let descriptor = Descriptor::read_from_bytes(&bytes).unwrap();
        prop_assert!(bytes.starts_with(descriptor.used()) && descriptor.used().ends_with(descriptor.body()));
        prop_assert!(Completion::read_word(word, (word >> 32) as u32).is_none_or(|(_, len)| len <= INLINE_BYTES));
    }

    #[test]
    fn a_sequence_number_is_found_from_nearby(number in 1u64 << 31..1 << 63, distance in -i32::MAX..=i32::MAX) {
        prop_assert_eq!(Seq::of(number).number(number.wrapping_add_signed(distance.into())), number);
    }

    #[test]
    fn whatever_decodes_as_a_fault_is_worded_and_passed_on(bytes in prop::collection::vec(byte(), 0..INLINE_BYTES)) {
        if let Some(fault) = Fault::decode(&bytes) {
            prop_assert!(!fault.to_string().is_empty());
            prop_assert_eq!(Fault::decode(fault.encode(&mut [0; INLINE_BYTES])), Some(fault));
        }
    }

    #[test]
    fn the_longest_faults_fit_a_completion(name in prop::array::uniform32(0x80..0x800u32), ranks in prop::collection::vec(1u32 << 31.., 8..20)) {
        let name: String = name.into_iter().filter_map(char::from_u32).collect();
        let fault = Fault::AgentUnreachable { agent: name.as_str().try_into().unwrap(), ranks: ranks.into_iter().collect() };
        prop_assert_eq!(Fault::decode(fault.encode(&mut [0; INLINE_BYTES])), Some(fault));
    }

    #[test]
    fn a_damaged_description_is_refused_or_sound(edits in prop::collection::vec((any::<prop::sample::Index>(), byte()), 0..4), cut in 0..200usize) {
        let mut bytes = team().encode();
        edits.iter().for_each(|(index, value)| *index.get_mut(&mut bytes) = *value);
        bytes.truncate(cut);
        if let Ok(spec) = TeamSpec::decode(&bytes) {
            prop_assert!(spec.placement.iter().all(|&node| (node as usize) < spec.nodes.len()));
            prop_assert!(TeamSpec::decode(&spec.encode()) == Ok(spec));
        }
    }

    #[test]
    fn a_size_reads_back(bytes in 0..1u64 << 23, shift in 0..41u32) {
        prop_assert_eq!(parse_bytes(&format_bytes(bytes << shift)), Ok(bytes << shift));
    }
}
