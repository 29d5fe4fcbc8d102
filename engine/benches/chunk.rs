//! What the engine itself spends, with effects that move no data.
//!
//! `cargo bench -p outboard-engine --features bench [-- REGEX]`. A time under `chunk/` is for one agent and
//! one 64 KiB chunk of the vector; under `8b/`, for one agent and a whole operation.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::Criterion;
use outboard_engine::{
    Access, Buffer, Effects, Engine, Layout, Limits, LocalRank, Node, Outcome, Peer, Place, Post, Rank,
    RequestId, TeamKey, WorkRequestId,
};
use outboard_kernels::Reduction;
use outboard_proto::{
    AgentId, Algorithm, Collective, DataType, Fault, FrameKind, Header, MESSAGE_BYTES, NodeSpec,
    RemoteDescriptor, Rule, Signature, TeamId, TeamSpec, Tuning,
};

const CHUNK_BYTES: u32 = 64 << 10;
const CHUNKS: u32 = 1024;
const TEAM: TeamKey = TeamKey(0);

/// Carries headers between the engines, and counts completions.
#[derive(Default)]
struct Idle {
    /// For which node, and the payload of a control message.
    wire: VecDeque<(u32, Header, Vec<u8>)>,
    puts: Vec<WorkRequestId>,
    completed: u32,
}

impl Effects for Idle {
    fn copy(&mut self, _: WorkRequestId, _: Place, _: Place, _: u32) -> Outcome {
        Outcome::Done
    }

    fn copy_now(&mut self, _: Place, _: Place, _: u32) {}

    fn reduce(
        &mut self,
        _: WorkRequestId,
        how: &Reduction,
        inputs: &[Place],
        outputs: &[Place],
        _: u32,
    ) -> Outcome {
        std::hint::black_box((how, inputs, outputs));
        Outcome::Done
    }

    fn read(&mut self, _: Place, _: &mut [u8]) {}

    fn write(&mut self, _: Place, _: &[u8]) {}

    fn send(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        self.wire.push_back((to.node.0, *header, payload.to_vec()));
    }

    fn send_unmonitored(&mut self, to: Peer, header: &Header, payload: &[u8]) {
        self.send(to, header, payload);
    }

    fn forget_connections(&mut self, _: TeamKey) {}

    fn send_from(&mut self, to: Peer, header: &Header, _: Place) {
        self.send(to, header, &[]);
    }

    fn post_receive(&mut self, _: Peer, work_id: WorkRequestId, _: Place, _: u32) -> RemoteDescriptor {
        RemoteDescriptor { work_id, ..RemoteDescriptor::default() }
    }

    fn put(&mut self, to: Peer, work_id: WorkRequestId, header: &Header, _: Place) {
        self.send(to, header, &[]);
        self.puts.push(work_id);
    }

    fn cancel(&mut self, _: Peer, _: WorkRequestId, _: bool) -> bool {
        true
    }

    fn complete(&mut self, _: RequestId, result: Result<(), &Fault>) {
        result.expect("the operation succeeds");
        self.completed += 1;
    }

    fn complete_call(&mut self, _: RequestId, _: outboard_engine::CallResult) {}

    fn shrunk(&mut self, _: TeamKey, _: TeamKey, _: Arc<Layout>, _: Node) {}

    fn removed(&mut self, _: TeamKey) {}
}

struct Team {
    engines: Vec<Engine>,
    effects: Idle,
    layout: Arc<Layout>,
    /// By rank.
    posts: Vec<Post>,
}

impl Team {
    fn new(agents: u32, ranks: u32, access: Access, signature: Signature) -> Self {
        let node = |node: u32| NodeSpec {
            agent: AgentId(node.into()),
            name: Default::default(),
            address: String::new(),
            group: 0,
        };
        let Signature { collective, algorithm, .. } = signature;
        let whole_chunks = Rule::always(collective, algorithm);
        let layout = Arc::new(Layout::new(TeamSpec {
            id: TeamId(1),
            secret: [0; 16],
            fabric: String::new(),
            nodes: (0..agents).map(node).collect(),
            placement: (0..ranks).map(|rank| rank * agents / ranks).collect(),
            chunk_bytes: CHUNK_BYTES,
            tuning: Tuning { rules: vec![whole_chunks], ..Tuning::default() },
        }));
        let engine = |node: u32| {
            let mut engine = Engine::new(Limits::within(256 << 20, CHUNK_BYTES).expect("a team fits"));
            engine.add_team(layout.clone(), Node(node), access == Access::Mapped).expect("a team fits");
            for &rank in layout.ranks_of(node) {
                engine.join(TEAM, Rank(rank)).expect("the rank is new");
            }
            engine
        };
        let post = |rank: u32| {
            let (input, output) = signature.lengths(rank, ranks).expect("there is no table");
            let buffers = [input, output, 0].map(|bytes| Buffer { bytes, access });
            Post {
                request: RequestId(rank),
                signature,
                timeout_ms: 0,
                buffers,
                in_place: false,
                has_node_stage: false,
            }
        };
        let (engines, posts) = ((0..agents).map(engine).collect(), (0..ranks).map(post).collect());
        Self { engines, effects: Idle::default(), layout, posts }
    }

    fn run_until_idle(engine: &mut Engine, effects: &mut Idle) {
        while engine.advance(effects) || !effects.puts.is_empty() {
            while let Some(work_id) = effects.puts.pop() {
                engine.finished(work_id, Outcome::Done, effects);
            }
        }
    }

    fn run_once(&mut self) {
        let Self { engines, effects, layout, posts } = self;
        for (node, engine) in (0..).zip(engines.iter_mut()) {
            for (local, &rank) in (0..).zip(layout.ranks_of(node)) {
                engine.post(TEAM, LocalRank(local), &posts[rank as usize], effects);
            }
            Self::run_until_idle(engine, effects);
        }
        while let Some((node, header, payload)) = effects.wire.pop_front() {
            let engine = &mut engines[node as usize];
            match FrameKind::from_repr(header.kind) {
                Some(FrameKind::Put) => engine.on_put_received(&header, effects),
                Some(FrameKind::Control) => engine.receive(TEAM, &header, &payload, effects),
                _ => engine.receive(TEAM, &header, &[0; MESSAGE_BYTES][..header.payload_bytes()], effects),
            }
            Self::run_until_idle(engine, effects);
        }
        assert_eq!(std::mem::take(&mut effects.completed), layout.ranks());
    }
}

fn main() {
    use {Access::*, Algorithm::*, Collective::*};
    let brief = Duration::from_millis(300);
    let criterion = Criterion::default().sample_size(20).nresamples(2000).warm_up_time(brief);
    let mut criterion = criterion.measurement_time(3 * brief).configure_from_args();
    let long = u64::from(CHUNKS * CHUNK_BYTES);
    let cases = [
        (8, Allreduce, Auto, 1, 2, Mapped),
        (8, Allreduce, Auto, 2, 2, Mapped),
        (long, Allreduce, Auto, 1, 2, Mapped),
        (long, Allreduce, Ring, 2, 2, Mapped),
        (long, Allreduce, Ring, 16, 16, Device),
        (long, Allreduce, DoubleTree, 16, 16, Device),
        (long, Bcast, Auto, 1, 2, Mapped),
        (long, Bcast, Ring, 2, 2, Mapped),
        (long, Bcast, DoubleTree, 16, 16, Device),
    ];
    for (bytes, collective, algorithm, agents, ranks, access) in cases {
        let signature = Signature { algorithm, dtype: DataType::F32, ..Signature::new(collective, bytes) };
        let (unit, units) = if bytes == long { ("chunk", CHUNKS * agents) } else { ("8b", agents) };
        let mut team = Team::new(agents, ranks, access, signature);
        let name =
            format!("{unit}/{collective}/{algorithm}/{ranks}-ranks-on-{agents}/{access:?}").to_lowercase();
        criterion.bench_function(&name, |bencher| {
            bencher.iter_custom(|iterations| {
                let (runs, start) = (iterations.div_ceil(units.into()), Instant::now());
                (0..runs).for_each(|_| team.run_once());
                start.elapsed().mul_f64(iterations as f64 / (runs * u64::from(units)) as f64)
            });
        });
    }
}
