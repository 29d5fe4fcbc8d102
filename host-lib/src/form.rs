//! Forms a team. The ranks agree on the team's description through the bootstrap, and then each rank joins the team at
//! its driver.
//!
//! Every rank takes part in every exchange, even after a failure of its own. So a failure anywhere becomes the same
//! error on all ranks, even on those of a split's other teams, and no rank is left waiting.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use outboard_driver::Token;
use outboard_proto::{AgentId, NodeSpec, PROTOCOL, TeamId, TeamSpec};
use outboard_transport::link::{self, Caller, LinkConfig};
use serde::{Deserialize, Serialize};

use crate::bootstrap::exchange;
use crate::context::{ContextState, Mode};
use crate::core_use::{Affinity, CoreUse};
use crate::join::{join_through_control, join_through_link};
use crate::node_stage::{Offer, Preparation, Readiness};
use crate::session::Session;
use crate::shared_agent::warn_if_shared;
use crate::team::TeamState;
use crate::{Bootstrap, Error, Result, Team, TeamOptions, lock};

/// One rank's result, with the error as text so that it can be sent to the other ranks.
type RankResult<T> = Result<T, String>;

/// As in `MPI_Comm_split`: the color selects the team that a rank joins, and the key orders the ranks in it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SplitKey {
    pub color: u32,
    pub key: i64,
}

/// What team formation needs to know about an agent, or about a driver inside a rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct DriverInfo {
    pub agent: AgentId,
    pub name: String,
    pub group: String,
    pub chunk_bytes: u32,
    /// The name and address of each fabric, with the preferred one first.
    pub fabrics: Vec<(String, String)>,
    pub tuning: Vec<u8>,
    pub last_opcode: u32,
    /// The mask of the host's cores on which an agent may run. It is empty for an agent on a card, or if it is unknown.
    pub host_cores: Vec<u64>,
}

/// What each rank sends to all others in the first exchange.
#[derive(Serialize, Deserialize)]
struct RankDescription {
    protocol: u32,
    split_key: Option<SplitKey>,
    fabric: Option<String>,
    machine: u64,
    /// The mask of the cores on which the rank may run.
    cores: Vec<u64>,
    /// A tuning table. If rank 0 gives one, the team uses it instead of the table of rank 0's driver.
    tuning: Option<Vec<u8>>,
    /// Random numbers. Those of rank 0 become the team's id and secret.
    random: (u64, [u8; 16]),
    driver: DriverLocation,
    node_stage: Option<Offer>,
}

/// Where the driver that serves a rank runs.
#[derive(Serialize, Deserialize)]
enum DriverLocation {
    Agent(DriverInfo),
    /// The lowest rank of each `locality` is its leader, and runs the driver.
    InRank {
        locality: u64,
        context: u64,
        pid: i32,
        uid: u32,
    },
}

/// What a rank sends to its leader: the token of the session that they already have, or an offer to open a host link.
#[derive(Serialize, Deserialize)]
enum LocalAttachRequest {
    Attached(Token),
    Offer(Vec<u8>),
}

/// The leader's reply: the session's token, the answer to the link offer, and the team's handle.
type LocalAttachReply = (Token, Vec<u8>, u32);

/// One rank's view of the formation.
struct Formation<'a> {
    context: &'a Arc<ContextState>,
    options: &'a TeamOptions,
    descriptions: Vec<RankDescription>,
    /// The bootstrap ranks of the members of this rank's team, in their new order. It is empty if this rank joins no
    /// team.
    members: Vec<usize>,
    /// This rank's number in the bootstrap. `rank` is its number in the new team.
    me: usize,
    rank: u32,
}

pub(crate) fn form(
    context: &Arc<ContextState>,
    bootstrap: &mut dyn Bootstrap,
    options: &TeamOptions,
    split_key: Option<SplitKey>,
) -> Result<Option<Team>> {
    context.check_not_forked()?;
    let (me, size) = (bootstrap.rank(), bootstrap.size());
    if me >= size || size > outboard_proto::MAX_RANKS as usize {
        return Err(Error::Formation(format!(
            "rank {me} of {size} is not possible; a team has 1 to {} ranks",
            outboard_proto::MAX_RANKS
        )));
    }
    let mut random = (getrandom::u64().map_err(Error::system("draw a random number"))?, [0; 16]);
    getrandom::fill(&mut random.1).map_err(Error::system("draw a random number"))?;
    let driver = match &context.mode {
        Mode::Offload { agent, .. } => DriverLocation::Agent(agent.clone()),
        Mode::InRank { locality, .. } => {
            let (pid, uid) = (rustix::process::getpid().as_raw_pid(), rustix::process::geteuid().as_raw());
            DriverLocation::InRank { locality: *locality, context: context.id, pid, uid }
        }
    };
    let fabric = options.fabric.clone().or_else(|| context.settings.fabric.clone());
    let tuning = options.tuning.clone().or_else(|| match &context.mode {
        Mode::Offload { .. } => None,
        Mode::InRank { tuning, .. } => Some(tuning.clone()),
    });
    let mut node_stage = Preparation::new(context, options.combine.unwrap_or(context.settings.combine));
    let descriptions = exchange(
        bootstrap,
        &RankDescription {
            protocol: PROTOCOL,
            split_key,
            fabric,
            machine: context.machine,
            cores: outboard_transport::cores::allowed(),
            tuning,
            random,
            driver,
            node_stage: node_stage.offer(),
        },
    )?;
    let offloads = |description: &RankDescription| matches!(description.driver, DriverLocation::Agent(_));
    if let Some(rank) = descriptions
        .iter()
        .position(|h| (h.protocol, offloads(h)) != (descriptions[0].protocol, offloads(&descriptions[0])))
    {
        return Err(Error::Formation(format!(
            "ranks 0 and {rank} differ in their release or in whether they offload; make them the same"
        )));
    }

    if me == 0 {
        warn_if_shared(descriptions.iter().enumerate().filter_map(|(rank, description)| {
            match &description.driver {
                DriverLocation::Agent(agent) => Some((rank, description.machine, agent)),
                DriverLocation::InRank { .. } => None,
            }
        }));
    }

    let color = split_key.map(|own| own.color);
    let key =
        |index: usize| Some(descriptions[index].split_key.filter(|other| Some(other.color) == color)?.key);
    let mut members: Vec<usize> = (0..size).filter(|&index| key(index).is_some()).collect();
    members.sort_by_key(|&index| key(index));
    let rank = members.iter().position(|&index| index == me).unwrap_or(0) as u32;
    let formation = Formation { context, options, descriptions, members, me, rank };
    let joined = match &context.mode {
        Mode::Offload { .. } if split_key.is_none() => None,
        Mode::Offload { .. } => Some(formation.join_agent()),
        Mode::InRank { .. } => formation.join_leader(bootstrap)?,
    };

    let offer_of = |rank: u32| formation.descriptions[formation.members[rank as usize]].node_stage;
    let own_result: RankResult<Readiness> = match &joined {
        None => Ok(Readiness::NoStage),
        Some(joined) => joined.as_ref().map(|team| node_stage.open(&team.0, offer_of)).map_err(String::clone),
    };
    let agreed = exchange(bootstrap, &own_result)
        .and_then(|all| all.into_iter().collect::<RankResult<Vec<_>>>().map_err(Error::Formation));
    let team = joined.and_then(RankResult::ok);
    if let (Err(error), Some(team)) = (&agreed, &team) {
        team.0.abort(&error.to_string());
    }
    if let (Ok(all), Some(team)) = (&agreed, &team) {
        node_stage.finish(&team.0, |rank| all[formation.members[rank as usize]]);
    }
    agreed.map(|_| team)
}

impl Formation<'_> {
    fn error_message(&self, error: impl std::fmt::Display) -> String {
        format!("rank {}: {error}", self.me)
    }

    fn team(&self, session: Arc<Session>, handle: u32, spec: TeamSpec) -> Team {
        let mut state = TeamState::new(self.context, session, self.options, spec, self.rank, handle);
        let affinities = self.descriptions.iter().map(|description| Affinity {
            machine: description.machine,
            rank_cores: &description.cores,
            agent_cores: match &description.driver {
                DriverLocation::Agent(agent) => &agent.host_cores,
                DriverLocation::InRank { .. } => &[],
            },
        });
        state.core_use = CoreUse::of(affinities, self.context.machine);
        Team(Arc::new(state))
    }

    fn join_agent(&self) -> RankResult<Team> {
        let Mode::Offload { control, session, .. } = &self.context.mode else {
            unreachable!("checked by the caller")
        };
        let agents = self.members.iter().filter_map(|&index| match &self.descriptions[index].driver {
            DriverLocation::Agent(agent) => Some(agent),
            DriverLocation::InRank { .. } => None,
        });
        let spec = self.describe(&agents.collect::<Vec<_>>())?;
        let handle = join_through_link(self.context, session, &spec, self.rank)
            .and_then(|handle| {
                handle.map_or_else(|| join_through_control(control, session, &spec, self.rank), Ok)
            })
            .map_err(|error| self.error_message(error))?;
        Ok(self.team(session.clone(), handle, spec))
    }

    /// Joins the team at the driver of this rank's leader. Returns `None` if this rank joins no team.
    fn join_leader(&self, bootstrap: &mut dyn Bootstrap) -> Result<Option<RankResult<Team>>> {
        let Mode::InRank { sessions, .. } = &self.context.mode else { unreachable!("checked by the caller") };
        let location = |index: usize| match self.descriptions[index].driver {
            DriverLocation::InRank { locality, context, pid, uid } => {
                (locality, context, Caller::Local { pid, uid })
            }
            DriverLocation::Agent(_) => unreachable!("all ranks are in the same mode"),
        };
        let mut leaders = HashMap::new();
        let leaders: Vec<usize> =
            self.members.iter().map(|&index| *leaders.entry(location(index).0).or_insert(index)).collect();
        let Some(&leader) = leaders.get(self.rank as usize) else {
            exchange::<RankResult<(LocalAttachRequest, Option<DriverInfo>)>>(bootstrap, &Err(String::new()))?;
            exchange::<Vec<(u32, RankResult<LocalAttachReply>)>>(bootstrap, &Vec::new())?;
            return Ok(None);
        };

        let leader_id = location(leader).1;
        let known =
            lock(sessions).iter().find(|(id, _)| *id == leader_id).map(|(_, session)| session.clone());
        let mut dialing = None;
        let mut make_request = || -> Result<_> {
            let fabric = self.descriptions[self.me].fabric.as_deref();
            let driver = (leader == self.me)
                .then(|| self.context.local_driver()?.describe(self.rank, fabric))
                .transpose()?;
            if let Some(session) = &known {
                return Ok((LocalAttachRequest::Attached(session.token), driver));
            }
            let (offer, rest) = link::dial(&LinkConfig::Shm).map_err(Error::system("start a link"))?;
            dialing = Some(rest);
            Ok((LocalAttachRequest::Offer(offer), driver))
        };
        let all = exchange(bootstrap, &make_request().map_err(|error| self.error_message(error)))?;
        let spec = self
            .members
            .iter()
            .try_for_each(|&index| all[index].as_ref().map(drop).map_err(String::clone))
            .and_then(|()| {
                let drivers = leaders.iter().filter_map(|&index| all[index].as_ref().ok()?.1.as_ref());
                self.describe(&drivers.collect::<Vec<_>>())
            });

        let mut replies: Vec<(u32, RankResult<LocalAttachReply>)> = Vec::new();
        for (rank, (&index, _)) in
            (0..).zip(self.members.iter().zip(&leaders)).filter(|(_, (_, leader))| **leader == self.me)
        {
            if let (Ok(spec), Ok((request, _))) = (&spec, &all[index]) {
                let reply = self.attach_member(request, location(index).2, spec, rank);
                replies.push((rank, reply.map_err(|error| format!("rank {index}: {error}"))));
            }
        }
        let reply = exchange(bootstrap, &replies)?
            .swap_remove(leader)
            .into_iter()
            .find(|(rank, _)| *rank == self.rank);

        Ok(Some(spec.and_then(|spec| {
            let (token, answer, handle) =
                reply.ok_or_else(|| self.error_message("its leader did not answer"))?.1?;
            let session = match (known, dialing) {
                (Some(session), _) => session,
                (None, dialing) => {
                    let link = dialing
                        .expect("an unknown leader is dialled")
                        .finish(&answer)
                        .map_err(|error| self.error_message(error))?;
                    let session = Session::new(
                        token,
                        spec.nodes[spec.placement[self.rank as usize] as usize].name.to_string(),
                        link,
                        None,
                        &self.context.settings,
                    );
                    lock(sessions).push((leader_id, session.clone()));
                    session
                }
            };
            Ok(self.team(session, handle, spec))
        })))
    }

    /// On a leader, attaches `rank` to the leader's driver if necessary, and joins it to the team there.
    fn attach_member(
        &self,
        request: &LocalAttachRequest,
        caller: Caller,
        spec: &TeamSpec,
        rank: u32,
    ) -> Result<LocalAttachReply, Box<dyn std::error::Error>> {
        let local = self.context.local_driver()?;
        let (token, answer) = match request {
            LocalAttachRequest::Attached(token) => (*token, Vec::new()),
            LocalAttachRequest::Offer(offer) => {
                local.handle.attach(LinkConfig::Shm.name(), offer, caller, "", false)?
            }
        };
        let spec = spec.clone();
        Ok((token, answer, local.call(move |driver| driver.join(&token, spec, rank))??))
    }

    /// Builds the team's description from `drivers`, which has each rank's driver. Every rank gets the same result.
    fn describe(&self, drivers: &[&DriverInfo]) -> RankResult<TeamSpec> {
        let descriptions: Vec<&RankDescription> =
            self.members.iter().map(|&index| &self.descriptions[index]).collect();
        let choice = |rank: usize| {
            descriptions[rank].fabric.as_ref().or(drivers[rank].fabrics.first().map(|(name, _)| name))
        };
        let fabric = choice(0).cloned().unwrap_or_default();
        if let Some(rank) = (0..drivers.len()).find(|&rank| choice(rank) != choice(0)) {
            let other = choice(rank).map_or("", String::as_str);
            return Err(format!(
                "rank 0 would use fabric {fabric:?} and rank {rank} {other:?}; name one in OUTBOARD_FABRIC on every rank"
            ));
        }

        // Nodes are ordered by the lowest rank in their group (their rack or switch), and then by their own lowest
        // rank.
        let (mut groups, mut seen) = (HashMap::new(), HashMap::new());
        let mut order: Vec<(u32, &DriverInfo)> = Vec::new();
        for &driver in drivers.iter().filter(|driver| seen.insert(driver.agent, 0).is_none()) {
            let next = groups.len() as u32;
            order.push((*groups.entry(&driver.group).or_insert(next), driver));
        }
        order.sort_by_key(|(group, _)| *group);

        let spans_machines = order.len() > 1
            && descriptions.iter().any(|description| description.machine != descriptions[0].machine);
        let mut nodes = Vec::new();
        for (group, driver) in order {
            let DriverInfo { name, fabrics, .. } = driver;
            let Some((_, address)) = fabrics.iter().find(|(offered, _)| *offered == fabric) else {
                let offered: Vec<&str> = fabrics.iter().map(|(name, _)| name.as_str()).collect();
                return Err(format!("{name} has no fabric {fabric:?}; it offers: {}", offered.join(", ")));
            };
            if spans_machines && address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_loopback())
            {
                return Err(format!(
                    "{name} listens on {address}, which other machines cannot reach; give its fabric an address \
                     in the agent's config, or in OUTBOARD_LISTEN for the host and thread modes"
                ));
            }
            seen.insert(driver.agent, nodes.len() as u32);
            let name = name[..name.floor_char_boundary(64)].try_into().expect("it was cut to fit");
            nodes.push(NodeSpec { agent: driver.agent, name, address: address.clone(), group });
        }

        let tuning = match descriptions[0].tuning.as_ref().unwrap_or(&drivers[0].tuning).as_slice() {
            [] => Default::default(),
            bytes => postcard::from_bytes(bytes)
                .map_err(|_| format!("the tuning table of {} cannot be read", drivers[0].name))?,
        };
        let spec = TeamSpec {
            id: TeamId(descriptions[0].random.0),
            secret: descriptions[0].random.1,
            fabric,
            nodes,
            placement: drivers.iter().map(|driver| seen[&driver.agent]).collect(),
            chunk_bytes: drivers.iter().map(|driver| driver.chunk_bytes).min().unwrap_or(0),
            tuning,
        };
        spec.validate().map(|()| spec).map_err(|error| error.to_string())
    }
}
