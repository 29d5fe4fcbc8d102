//! Projects how long a collective takes from the rates of a machine. It is a model, and never a measurement.
//!
//! Each agent has ports, a host link, memory, cores and a progress thread. Each of those serves its requests one
//! after the other, and work ends when the slowest that it uses has served it. There is no cache, and the switch
//! between the agents is never congested.

use outboard_engine::node_stage::{self, AgentSide, Pattern};
use outboard_engine::{Access, Layout, Nanos, Node, Rank};
use outboard_proto::Signature;

use crate::{RankCall, TeamSetup, Timing, Transit, Work, WorkTimes, World};

/// One node. Rates are in GB/s, which is bytes in a nanosecond.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The rate of the fabric, in each direction.
    pub link_rate: f64,
    /// The latency from one agent to another, which is also the round trip from an agent to its host.
    pub latency_ns: Nanos,
    /// The rate of the host link, in each direction. It is `None` for an agent that maps the ranks' memory.
    pub host_link_rate: Option<f64>,
    /// The rate of the agent's memory. Every byte that arrives, leaves, or is read or written by a kernel counts.
    pub memory_rate: f64,
    /// The number of cores that run reduction kernels.
    pub cores: u32,
    /// The rate at which one core reads and writes.
    pub core_rate: f64,
    /// The time that the progress thread spends on each transfer, copy and reduction.
    pub step_ns: Nanos,
}

impl Machine {
    /// A BlueField-2 on a network of so many Gb/s. Its memory rate and its number of cores are published, and the rest is
    /// assumed.
    pub fn bluefield_2(gigabits: f64) -> Self {
        let link_rate = gigabits / 8.0;
        Self {
            link_rate,
            latency_ns: 2000,
            host_link_rate: Some(link_rate),
            memory_rate: 25.6,
            cores: 7,
            core_rate: 8.0,
            step_ns: 400,
        }
    }

    /// The same for a BlueField-3.
    pub fn bluefield_3(gigabits: f64) -> Self {
        Self { memory_rate: 83.0, cores: 15, core_rate: 16.0, step_ns: 200, ..Self::bluefield_2(gigabits) }
    }

    /// The time from when all ranks of `setup` post `signature` until the last has its result.
    ///
    /// A first run, which is not timed, opens the channels. A card stages all data unless `setup` asks for the direct path.
    pub fn time(&self, setup: &TeamSetup, signature: Signature) -> Nanos {
        self.agents_time(setup, signature, false)
    }

    /// The agents' part of that time if the ranks have a node stage. The ranks' own part comes on top of it.
    pub fn time_after_node_stage(&self, setup: &TeamSetup, signature: Signature) -> Nanos {
        self.agents_time(setup, signature, true)
    }

    /// The ranks' part of an allreduce of `bytes` between nodes, if this machine is their host and has a core for each.
    ///
    /// Each rank folds its share of the vector from all inputs, while the carrier also copies all of the result. After the
    /// agents' part, every rank copies the result out.
    pub fn node_stage_time(&self, bytes: u64) -> Nanos {
        let (ranks, vector) = (f64::from(self.cores), bytes as f64);
        let phase = |busiest: f64, all: f64| (busiest / self.core_rate).max(all / self.memory_rate) * vector;
        // The carrier claims fewer chunks than the others, or none if its copying takes longer than their folding.
        let fold = phase(((ranks + 3.0) / ranks).max(2.0), ranks + 3.0);
        (fold + phase(2.0, 2.0 * ranks)) as Nanos
    }

    fn agents_time(&self, setup: &TeamSetup, signature: Signature, has_node_stage: bool) -> Nanos {
        let access = if self.host_link_rate.is_some() { Access::Device } else { Access::Mapped };
        let (fabric_takes_any_memory, direct) =
            (Some(access == Access::Mapped), setup.direct.or(Some(false)));
        let setup = TeamSetup { fabric_takes_any_memory, direct, ..setup.clone() };
        let timing = Model { machine: *self, nodes: vec![NodeResources::default(); setup.agents() as usize] };
        let mut world = World::new(&setup.agent_setups(0), timing).without_data();
        let (team, ranks) = (world.add_team(setup.spec(0)), setup.ranks());
        let mut run = |signature: Signature| {
            let start = world.now();
            let post = |rank| {
                let call = RankCall::without_data(signature, rank, ranks, access);
                let call =
                    if has_node_stage { after_node_stage(call, world.layout(team), rank) } else { call };
                world.post(start, team, rank, call)
            };
            let requests: Vec<_> = (0..ranks).map(post).collect();
            world.run();
            let end = |&id| match world.request(id).ended {
                Some((time, Ok(()))) => time,
                ref other => panic!("{signature:?} ended as {other:?}"),
            };
            requests.iter().map(end).max().unwrap_or(start) - start
        };
        run(Signature { bytes: signature.bytes.min(4096), ..signature });
        run(signature)
    }
}

/// What `rank` posts for `call` on the ranks' route. The last rank of each node is its carrier.
fn after_node_stage(mut call: RankCall, layout: &Layout, rank: u32) -> RankCall {
    let node = layout.node_index_of(rank);
    let Some(pattern) = Pattern::of(&call.signature, layout, Node(node)) else { return call };
    let [input_bytes, output_bytes, _] = call.windows.map(|window| window.bytes);
    let (signature, is_carrier) = (call.signature, layout.ranks_of(node).last() == Some(&rank));
    let whole = node_stage::RankCall {
        signature,
        rank: Rank(rank),
        input_bytes,
        output_bytes,
        table: &[],
        in_place: false,
    };
    for (window, side) in call.windows.iter_mut().zip(pattern.agent_sides(&whole, layout, is_carrier)) {
        match side {
            AgentSide::Own => {}
            AgentSide::OnHost => window.access = Access::OnHost,
            AgentSide::Scratch(bytes) => window.bytes = bytes,
        }
    }
    RankCall { has_node_stage: true, ..call }
}

/// A resource that serves one request at a time. It holds the time at which it is next free.
#[derive(Clone, Copy, Default)]
struct Server(f64);

impl Server {
    fn serve(&mut self, now: Nanos, duration: f64) -> Nanos {
        self.0 = self.0.max(now as f64) + duration;
        self.0 as Nanos
    }
}

#[derive(Clone, Default)]
struct NodeResources {
    progress: Server,
    port_out: Server,
    port_in: Server,
    from_host: Server,
    to_host: Server,
    memory: Server,
    cores: Server,
}

struct Model {
    machine: Machine,
    nodes: Vec<NodeResources>,
}

impl Timing for Model {
    fn work(&mut self, agent: u32, now: Nanos, work: Work) -> Option<WorkTimes> {
        let (machine, node) = (&self.machine, &mut self.nodes[agent as usize]);
        let now = node.progress.serve(now, machine.step_ns as f64);
        let on_cores = |node: &mut NodeResources, bytes: u64| {
            let alone = bytes as f64 / machine.core_rate;
            (bytes, node.cores.serve(now, alone / f64::from(machine.cores)).max(now + alone as Nanos))
        };
        let over = |link: &mut Server, bytes: u64, rate: f64| {
            (bytes, link.serve(now, bytes as f64 / rate) + machine.latency_ns)
        };
        let (touched, done) = match (work, machine.host_link_rate) {
            (Work::Fetch(bytes), Some(rate)) => over(&mut node.from_host, bytes, rate),
            (Work::Store(bytes), Some(rate)) => over(&mut node.to_host, bytes, rate),
            (Work::Loopback(bytes), Some(rate)) => {
                let (read, written) =
                    (over(&mut node.from_host, bytes, rate), over(&mut node.to_host, bytes, rate));
                (0, read.1.max(written.1) + machine.latency_ns)
            }
            (Work::Fetch(bytes) | Work::Store(bytes) | Work::Loopback(bytes), None) => {
                on_cores(node, 2 * bytes)
            }
            (Work::Reduce(bytes), _) => on_cores(node, bytes),
        };
        let ends = done.max(node.memory.serve(now, touched as f64 / machine.memory_rate));
        Some(WorkTimes { reads: now, writes: ends, ends })
    }

    fn transfer(&mut self, from: u32, to: u32, now: Nanos, bytes: u64) -> Transit {
        self.direct_transfer(from, to, now, bytes, [false; 2])
    }

    /// An end that is a rank's buffer uses the host link instead of the agent's memory, and adds the link's latency.
    fn direct_transfer(
        &mut self,
        from: u32,
        to: u32,
        now: Nanos,
        bytes: u64,
        in_buffer: [bool; 2],
    ) -> Transit {
        let machine = &self.machine;
        let time_at = |rate: f64| bytes as f64 / rate;
        let [source_link, target_link] =
            in_buffer.map(|is_in_buffer| machine.host_link_rate.filter(|_| is_in_buffer));
        let sender = &mut self.nodes[from as usize];
        let reads = sender.progress.serve(now, machine.step_ns as f64);
        let mut passed = reads;
        // A message without payload, such as a clear-to-send, fits between the packets of other connections.
        if bytes != 0 {
            let mut pass =
                |port: &mut Server, link: &mut Server, memory: &mut Server, link_rate: Option<f64>| {
                    let stored = match link_rate {
                        Some(rate) => link.serve(reads, time_at(rate)),
                        None => memory.serve(reads, time_at(machine.memory_rate)),
                    };
                    passed = passed.max(stored).max(port.serve(reads, time_at(machine.link_rate)));
                };
            pass(&mut sender.port_out, &mut sender.from_host, &mut sender.memory, source_link);
            let receiver = &mut self.nodes[to as usize];
            pass(&mut receiver.port_in, &mut receiver.to_host, &mut receiver.memory, target_link);
        }
        let hops = 1 + [source_link, target_link].iter().flatten().count() as Nanos;
        let arrives = passed + hops * machine.latency_ns;
        Transit { reads, arrives, ends: arrives + machine.latency_ns }
    }

    fn turn(&mut self, _agent: u32, now: Nanos) -> Nanos {
        now
    }
}
