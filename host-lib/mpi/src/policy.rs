//! Decides which calls are worth offloading. The decision never depends on timing, and is the same on every rank.

use std::collections::BTreeMap;

use outboard::{Collective, CoreUse, Team};
use outboard_mpi_formats::{Form, Placement, Rules, Threshold, has_agreed_size};

use crate::abi::Comm;
use crate::report::Reason;

/// The rules that apply where the user has given none. `cargo xtask mpi --bench grid` checks them against plain MPI.
///
/// They are set for `malloc` memory. Library buffers gain sooner, but a rank cannot know what memory the others have.
const DEFAULT_RULES: &str = "
    reduce-scatter reduce-scatterv link=shm nodes=2.. never
    allreduce scan reduce-scatter reduce-scatterv blocking from 32M
    allreduce reduce scan exscan reduce-scatter reduce-scatterv nonblocking persistent link=shm nodes=1 from 32M
    link=shm nodes=1 never
    reduce nonblocking persistent link=shm from 4M
    scan exscan nonblocking link=shm from 32M
    link=shm never
    nonblocking persistent from 32K
    never
";

/// The rules that come before those if no agent has to take a core from a rank. Only then does an overlapped call gain
/// where the agents have more work to do than MPI would have.
const SPARE_CORE_RULES: &str = "
    exscan nonblocking persistent link=shm nodes=1 from 8M
    nonblocking persistent link=shm nodes=2.. from 1M
";

/// The rule that joins those if the agents also [keep up](Policy::agents_keep_up).
const FEW_RANKS_RULES: &str = "
    nonblocking persistent link=shm nodes=1 from 32M
";

/// While the program computes, an agent on a spare core can copy the plain memory of this many ranks through the kernel.
/// More ranks are faster if each copies its own.
const MOST_RANKS_FOR_KERNEL_COPIES: u32 = 2;

/// The rules that come first if this rank's node has a node stage. They cover only communicators inside the node,
/// whose ranks all have the same answer to that.
const NODE_STAGE_RULES: &str = "
    allreduce scan reduce-scatter reduce-scatterv nodes=1 from 1M
    reduce nonblocking persistent nodes=1 from 256K
";

/// The rules that join those if every rank has the heap. The ranks then copy from each other without the kernel.
const HEAP_RULES: &str = "
    bcast gather scatter allgather allgatherv alltoall reduce exscan nodes=1 from 1M
";

/// The sources of thresholds for a job, in the order in which they apply.
pub struct Policy {
    user_rules: Rules,
    /// `OUTBOARD_MPI_MIN_BYTES`.
    min_bytes: Option<Threshold>,
    /// The `offload_from` of the agents' tuning file.
    tuned: Option<Threshold>,
    default_rules: Rules,
    link: &'static str,
    pub core_use: CoreUse,
    /// Whether the agents have spare cores, and so few of the job's ranks that they can do all their copying.
    pub agents_keep_up: bool,
    /// The node of each rank of `MPI_COMM_WORLD`. It is empty in a job without agents.
    nodes: Vec<u32>,
}

/// One communicator's threshold for each collective and form.
pub struct Thresholds([[Threshold; Form::ALL.len()]; Collective::ALL.len()]);

/// The number of nodes that some ranks are on, and the most of them on one node. `nodes` has each rank's node.
fn spread(nodes: impl Iterator<Item = u32>) -> (u32, u32) {
    let mut ranks_by_node = BTreeMap::<u32, u32>::new();
    nodes.for_each(|node| *ranks_by_node.entry(node).or_default() += 1);
    (ranks_by_node.len() as u32, ranks_by_node.into_values().max().unwrap_or(0))
}

impl Policy {
    pub fn new(
        user_rules: Rules,
        min_bytes: Option<u64>,
        link: &'static str,
        has_heap: bool,
        world: Option<&Team>,
    ) -> Self {
        let nodes_of =
            |team: &Team| (0..team.size() as u32).map(|rank| team.layout().node_index_of(rank)).collect();
        let nodes: Vec<u32> = world.map(nodes_of).unwrap_or_default();
        let has_node_stage = world.is_some_and(Team::has_node_stage);
        let node_stage_rules = if has_node_stage { NODE_STAGE_RULES } else { "" };
        let heap_rules = if has_node_stage && has_heap { HEAP_RULES } else { "" };
        let core_use = world.map(Team::core_use).unwrap_or_default();
        let spare_core_rules = if core_use.an_agent_lacks_a_core { "" } else { SPARE_CORE_RULES };
        let agents_keep_up = !core_use.an_agent_lacks_a_core
            && spread(nodes.iter().copied()).1 <= MOST_RANKS_FOR_KERNEL_COPIES;
        let few_ranks_rules = if agents_keep_up { FEW_RANKS_RULES } else { "" };
        Self {
            user_rules,
            min_bytes: min_bytes.map(Threshold),
            tuned: world.and_then(Team::offload_from_bytes).map(Threshold),
            default_rules: format!(
                "{node_stage_rules}{heap_rules}{spare_core_rules}{few_ranks_rules}{DEFAULT_RULES}"
            )
            .parse()
            .expect("the default rules are valid"),
            link,
            core_use,
            agents_keep_up,
            nodes,
        }
    }

    #[cold]
    pub fn thresholds(&self, comm: Comm) -> Box<Thresholds> {
        let node_of = |member: i32| self.nodes.get(member as usize).copied().unwrap_or(0);
        let (nodes, ranks_per_node) = spread(comm.members().unwrap_or_default().into_iter().map(node_of));
        let placement = Placement { link: self.link, nodes, ranks_per_node };
        let row =
            |index: usize| Form::ALL.map(|form| self.threshold(Collective::ALL[index], form, placement));
        Box::new(Thresholds(std::array::from_fn(row)))
    }

    fn threshold(&self, collective: Collective, form: Form, placement: Placement) -> Threshold {
        if let Some(threshold) = self.user_rules.threshold(collective, form, placement) {
            return threshold;
        }
        let default = self.default_rules.threshold(collective, form, placement).unwrap_or(Threshold::NEVER);
        match (self.min_bytes, self.tuned) {
            (Some(_), _) if form != Form::Blocking && !has_agreed_size(collective) => Threshold(0),
            (Some(min_bytes), _) => min_bytes,
            // `outboard tune` measures non-blocking calls, so it never lowers the threshold of a blocking one.
            (None, Some(tuned)) if form == Form::Blocking => tuned.max(default),
            (None, tuned) => tuned.unwrap_or(default),
        }
    }

    /// The variable with which the user would change a threshold.
    pub fn variable(&self) -> &'static str {
        if self.user_rules.is_empty() { "OUTBOARD_MPI_MIN_BYTES" } else { "OUTBOARD_MPI_RULES" }
    }

    /// Whether the default rules apply, and would offload more if the ranks left the agents a core.
    pub fn wants_spare_cores(&self) -> bool {
        self.core_use.an_agent_lacks_a_core
            && self.user_rules.is_empty()
            && self.min_bytes.or(self.tuned).is_none()
    }

    /// Whether the tuning file alone keeps every call from being offloaded.
    pub fn is_tuned_off(&self) -> bool {
        self.user_rules.is_empty() && self.min_bytes.is_none() && self.tuned == Some(Threshold::NEVER)
    }
}

impl Thresholds {
    #[inline(always)]
    pub fn get(&self, collective: Collective, form: Form) -> Threshold {
        self.0[collective as usize][form as usize]
    }

    /// Succeeds if the call is worth offloading. `bytes` is `None` where the ranks do not all know the size of the whole
    /// call, and then only a threshold of 0 admits it.
    #[inline(always)]
    pub fn admit(&self, collective: Collective, form: Form, bytes: Option<u64>) -> Result<(), Reason> {
        match (self.get(collective, form), bytes) {
            (Threshold::NEVER, _) if form == Form::Blocking => Err(Reason::Blocking),
            (Threshold::NEVER, _) => Err(Reason::Never),
            (Threshold(1..), None) => Err(Reason::UnknownSize),
            (Threshold(least), Some(bytes)) if bytes < least => Err(Reason::Small(least)),
            _ => Ok(()),
        }
    }
}
