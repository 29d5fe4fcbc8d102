//! Decides which calls are worth offloading. The decision is the same on every rank.

use std::collections::BTreeMap;

use outboard::{Collective, CoreUse, Team};
use outboard_mpi_formats::{Form, Placement, Rules, Threshold, has_agreed_size};

use crate::abi::Comm;
use crate::habits::Habit;
use crate::report::Reason;
use crate::teams::Origin;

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
/// where the agents have more work to do than MPI would have. They cover a non-blocking call that [only
/// copies](only_copies) only while the ranks are seen to overlap it.
const SPARE_CORE_RULES: &str = "
    exscan nonblocking persistent link=shm nodes=1 from 8M
    scan exscan nonblocking persistent link=shm nodes=2.. from 32M
    allreduce reduce reduce-scatter reduce-scatterv persistent link=shm nodes=2.. from 1M
    nonblocking link=shm nodes=2.. from 1M
";

/// The rule that comes before those if every rank also has the heap, so that nobody has to copy for the agents.
const SPARE_CORE_HEAP_RULES: &str = "
    nonblocking persistent link=shm from 1M
";

/// The rules that come after them if the agents also [keep up](Policy::agents_keep_up).
const FEW_RANKS_RULES: &str = "
    bcast nonblocking link=shm nodes=1 from 1M
    nonblocking link=shm nodes=1 from 4M
    persistent link=shm nodes=1 from 32M
";

/// While the program computes, an agent on a spare core can copy the plain memory of this many ranks through the kernel.
/// More ranks are faster if each copies its own.
const MOST_RANKS_FOR_KERNEL_COPIES: u32 = 2;

/// The rules that come before all those if this rank's node has a node stage. They cover only communicators inside the node,
/// whose ranks all have the same answer to that.
const NODE_STAGE_RULES: &str = "
    scan nodes=1 from 4M
    allreduce reduce-scatter reduce-scatterv nodes=1 from 1M
    reduce nonblocking persistent nodes=1 from 256K
";

/// The rules that come first if every rank also has the heap. The ranks then copy from each other without the kernel.
const HEAP_RULES: &str = "
    bcast gather scatter allgather allgatherv alltoall scan exscan nodes=1 from 1M
    reduce blocking nodes=1 from 1M
";

/// The sources of thresholds for a job, in the order in which they apply.
pub struct Policy {
    user_rules: Rules,
    /// `OUTBOARD_MPI_MIN_BYTES`.
    min_bytes: Option<Threshold>,
    /// The `offload_from` of the agents' tuning file.
    tuned: Option<Threshold>,
    default_rules: Rules,
    /// The default rules without those that need a spare core.
    rules_without_overlap: Rules,
    link: &'static str,
    pub core_use: CoreUse,
    /// Whether the agents have spare cores, and so few of the job's ranks that they can do all their copying.
    pub agents_keep_up: bool,
    /// The node of each rank of `MPI_COMM_WORLD`. It is empty in a job without agents.
    nodes: Vec<u32>,
}

/// One communicator's thresholds.
pub struct Thresholds {
    by_form: [[Threshold; Form::ALL.len()]; Collective::ALL.len()],
    /// The thresholds of non-blocking calls that the ranks have not been seen to overlap.
    without_overlap: [Threshold; Collective::ALL.len()],
    /// Whether the ranks can agree on more than a call's arguments say.
    can_agree: bool,
}

/// Whether a collective moves data and computes nothing, so that MPI and the agents give the same bits.
#[inline(always)]
fn only_copies(collective: Collective) -> bool {
    !collective.reduces() && collective != Collective::Barrier
}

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
        let core_use = world.map(Team::core_use).unwrap_or_default();
        let has_spare_cores = !core_use.an_agent_lacks_a_core;
        let agents_keep_up =
            has_spare_cores && spread(nodes.iter().copied()).1 <= MOST_RANKS_FOR_KERNEL_COPIES;
        let defaults = |is_overlapped: bool| {
            let sets = [
                (has_node_stage && has_heap, HEAP_RULES),
                (has_node_stage, NODE_STAGE_RULES),
                (is_overlapped && has_heap, SPARE_CORE_HEAP_RULES),
                (is_overlapped, SPARE_CORE_RULES),
                (is_overlapped && agents_keep_up, FEW_RANKS_RULES),
                (true, DEFAULT_RULES),
            ];
            let text: String = sets.into_iter().filter_map(|(applies, set)| applies.then_some(set)).collect();
            text.parse().expect("the default rules are valid")
        };
        Self {
            user_rules,
            min_bytes: min_bytes.map(Threshold),
            tuned: world.and_then(Team::offload_from_bytes).map(Threshold),
            default_rules: defaults(has_spare_cores),
            rules_without_overlap: defaults(false),
            link,
            core_use,
            agents_keep_up,
            nodes,
        }
    }

    #[cold]
    pub fn thresholds(&self, comm: Comm, origin: Origin) -> Box<Thresholds> {
        let node_of = |member: i32| self.nodes.get(member as usize).copied().unwrap_or(0);
        let (nodes, ranks_per_node) = spread(comm.members().unwrap_or_default().into_iter().map(node_of));
        let placement = Placement { link: self.link, nodes, ranks_per_node };
        // Only ranks of one world are sure to have the same rules, and so to hold their reviews at the same calls.
        let can_agree = origin == Origin::World;
        let threshold = |index: usize, form: Form, may_gain: bool| {
            let collective = Collective::ALL[index];
            let must_be_seen = form == Form::Nonblocking && only_copies(collective);
            let defaults =
                if must_be_seen && !may_gain { &self.rules_without_overlap } else { &self.default_rules };
            self.threshold(defaults, collective, form, placement)
        };
        Box::new(Thresholds {
            by_form: std::array::from_fn(|index| Form::ALL.map(|form| threshold(index, form, can_agree))),
            without_overlap: std::array::from_fn(|index| threshold(index, Form::Nonblocking, false)),
            can_agree,
        })
    }

    fn threshold(
        &self,
        defaults: &Rules,
        collective: Collective,
        form: Form,
        placement: Placement,
    ) -> Threshold {
        if let Some(threshold) = self.user_rules.threshold(collective, form, placement) {
            return threshold;
        }
        let default = defaults.threshold(collective, form, placement).unwrap_or(Threshold::NEVER);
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
        self.by_form[collective as usize][form as usize]
    }

    /// Whether it matters if the ranks overlap a collective's non-blocking calls.
    #[inline(always)]
    pub fn depends_on_overlap(&self, collective: Collective) -> bool {
        only_copies(collective)
            && self.get(collective, Form::Nonblocking).0 < self.without_overlap[collective as usize].0
    }

    /// Whether the ranks must agree on the size of a call before its threshold can apply.
    #[inline(always)]
    pub fn depends_on_agreed_size(&self, collective: Collective, form: Form) -> bool {
        !has_agreed_size(collective)
            && self.can_agree
            && ![Threshold(0), Threshold::NEVER].contains(&self.get(collective, form))
    }

    /// Whether a collective's [habit](crate::habits) decides about its non-blocking calls.
    #[inline(always)]
    pub fn depends_on_habit(&self, collective: Collective) -> bool {
        self.depends_on_overlap(collective) || self.depends_on_agreed_size(collective, Form::Nonblocking)
    }

    /// Succeeds if a call of some size is worth offloading.
    #[inline(always)]
    pub fn admit_any_size(&self, collective: Collective, form: Form) -> Result<(), Reason> {
        match self.get(collective, form) {
            Threshold::NEVER if form == Form::Blocking => Err(Reason::Blocking),
            Threshold::NEVER => Err(Reason::Never),
            _ => Ok(()),
        }
    }

    /// Succeeds if the call is worth offloading. `bytes` is `None` where the ranks do not all know the size of the whole
    /// call. If they can agree on a size, a non-blocking call then counts as large as those before it, and a persistent one
    /// is admitted until they have agreed. Any other such call needs a threshold of 0.
    #[inline(always)]
    pub fn admit(
        &self,
        collective: Collective,
        form: Form,
        bytes: Option<u64>,
        habit: impl FnOnce() -> Option<Habit>,
    ) -> Result<(), Reason> {
        self.admit_any_size(collective, form)?;
        match (self.get(collective, form), bytes) {
            (Threshold(least), Some(bytes)) if bytes < least => Err(Reason::Small(least)),
            _ if form == Form::Nonblocking && self.depends_on_habit(collective) => {
                self.admit_by_habit(collective, bytes, habit())
            }
            _ if form == Form::Persistent && self.depends_on_agreed_size(collective, form) => Ok(()),
            (Threshold(1..), None) => Err(Reason::UnknownSize),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn admit_by_habit(
        &self,
        collective: Collective,
        bytes: Option<u64>,
        habit: Option<Habit>,
    ) -> Result<(), Reason> {
        let Threshold(least) = self.get(collective, Form::Nonblocking);
        match (bytes.or(habit.map(|habit| habit.bytes)), habit) {
            (Some(bytes), _) if bytes < least => Err(Reason::UsuallySmall(least)),
            (Some(bytes), _) if bytes >= self.without_overlap[collective as usize].0 => Ok(()),
            (_, Some(Habit { gains: true, .. })) => Ok(()),
            (_, Some(_)) => Err(Reason::NoGain),
            (_, None) => Err(Reason::NotReviewed),
        }
    }
}
