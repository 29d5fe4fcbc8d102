//! The three kinds of fuzz case, one for each kind of outside input that a driver parses.

use outboard_proto::{Algorithm, Collective, Opcode, Rule, TeamSpec};
use zerocopy::IntoBytes;

use crate::calls::{self, ValidCall};
use crate::cluster::Cluster;
use crate::input::Input;

type FuzzCase = fn(&mut Cluster, &mut Input);

/// Runs the kind of case that the input's first byte selects. Returns how its requests ended.
pub fn run_any(cluster: &mut Cluster, input: &mut Input) -> Vec<String> {
    const CASES: [FuzzCase; 3] = [descriptors, team_specs, peer_messages];
    let selector = input.in_range(0..=8 * CASES.len() - 1);
    CASES[selector % CASES.len()](cluster, input);
    // The drivers keep a team for a grace period after its ranks have simply exited. That takes far longer than a
    // case, so only one case in eight ends that way.
    if selector / CASES.len() == 7 { cluster.clear() } else { cluster.abort_and_clear() }
}

/// Valid calls that every rank posts.
struct Workload {
    /// Each call, with the number of times to poll the drivers after posting it.
    calls: Vec<(ValidCall, usize)>,
    /// An operation on the team itself that follows, such as close or shrink.
    last_opcode: Option<u8>,
}

impl Workload {
    fn choose(input: &mut Input, cluster: &Cluster) -> Self {
        let ranks = cluster.ranks.len() as u32;
        let calls =
            (0..input.in_range(1..=4)).map(|_| (ValidCall::choose(input, ranks), input.in_range(0..=7)));
        let opcodes: Vec<u8> =
            (Opcode::Close as u8..).take_while(|&code| Opcode::from_repr(code).is_some()).collect();
        Self { calls: calls.collect(), last_opcode: input.one_in(2).then(|| input.choose(&opcodes)) }
    }

    fn run(self, cluster: &mut Cluster) {
        for (call, polls) in self.calls {
            cluster.ranks.iter_mut().for_each(|rank| rank.post(call.descriptor(rank)));
            cluster.poll(polls);
        }
        if let Some(opcode) = self.last_opcode {
            cluster.ranks.iter_mut().for_each(|rank| rank.post(calls::team_operation(rank, opcode)));
        }
        cluster.run_until_idle();
    }
}

/// Ranks post corrupt descriptors and block tables.
fn descriptors(cluster: &mut Cluster, input: &mut Input) {
    let spec = cluster.choose_spec(input, 1);
    cluster.form(&spec);
    for _ in 0..input.in_range(1..=5) {
        let mut call = ValidCall::choose(input, cluster.ranks.len() as u32);
        // All ranks agree on this mistake, so it gets past the comparison of signatures.
        if input.one_in(6) {
            call.corrupt(input);
        }
        for rank in &mut cluster.ranks {
            let mut descriptor = call.descriptor(rank);
            match input.in_range(0..=31) {
                28 => input.corrupt(descriptor.head.as_mut_bytes()),
                29 => input.corrupt(&mut descriptor.body[..72]),
                30 => rank.edit_tables(|table| input.corrupt(table)),
                31 => descriptor.head.opcode = input.in_range(0..=11),
                _ => {}
            }
            rank.post(descriptor);
        }
        cluster.poll(input.in_range(0..=3));
        // The table changes after the post, when the driver may or may not have read it.
        if input.one_in(8) {
            cluster.ranks[0].edit_tables(|table| input.corrupt(table));
        }
    }
    cluster.run_until_idle();
}

/// Ranks join with a corrupt description of their team, or with senseless tuning rules.
fn team_specs(cluster: &mut Cluster, input: &mut Input) {
    let mut spec = cluster.choose_spec(input, 1);
    for _ in 0..input.choose(&[0, 1, 2, Collective::ALL.len()]) {
        let rule = Rule::always(input.choose(Collective::ALL), input.choose(Algorithm::ALL));
        spec.tuning.rules.push(Rule { radix: input.number() as u8, chunk_bytes: input.number(), ..rule });
    }
    if input.one_in(2) {
        // The range goes beyond both what a team may have and what the drivers' slots can hold.
        spec.chunk_bytes = input.in_range(4000..=spec.chunk_bytes + 1000);
    }
    let mut bytes = spec.encode();
    if input.one_in(2) {
        input.corrupt(&mut bytes);
    }
    match TeamSpec::decode(&bytes) {
        Ok(mut spec) => {
            cluster.restrict_to_proxy(&mut spec);
            cluster.form(&spec);
            if !cluster.ranks.is_empty() {
                Workload::choose(input, cluster).run(cluster);
            }
        }
        Err(_) => cluster.outcomes.push("Invalid".into()),
    }
}

/// The proxy corrupts the frames between the drivers.
fn peer_messages(cluster: &mut Cluster, input: &mut Input) {
    let spec = cluster.choose_spec(input, 2);
    cluster.form(&spec);
    let workload = Workload::choose(input, cluster);
    cluster.proxy.inject_faults(input.take_rest());
    workload.run(cluster);
}
