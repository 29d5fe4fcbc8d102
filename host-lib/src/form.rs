//! Forms a team: the ranks agree on its description, and each joins it at its driver.
//!
//! Every rank takes part in every exchange, whatever has gone wrong for it, so a failure anywhere becomes the same
//! error on all ranks of that team and never leaves one waiting.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use outboard_driver::Token;
use outboard_proto::{NodeId, PROTOCOL, TeamId, TeamSpec, VertexSpec};
use outboard_transport::link::{self, Caller, LinkConfig};
use serde::{Deserialize, Serialize};

use crate::bootstrap::exchange;
use crate::context::{ContextState, Mode};
use crate::session::Session;
use crate::team::TeamState;
use crate::{Bootstrap, Error, Result, Team, TeamOptions, lock};

/// What went wrong for one rank, in a form that travels.
type Verdict<T> = Result<T, String>;

/// Which of the new teams a rank joins, and where in it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub color: u32,
    pub key: i64,
}

/// What a team needs to know of a driver.
#[derive(Clone, Serialize, Deserialize)]
pub struct DriverInfo {
    pub node: NodeId,
    pub name: String,
    pub group: String,
    pub chunk_bytes: u32,
    /// Names and addresses, the preferred one first.
    pub fabrics: Vec<(String, String)>,
    pub tuning: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    protocol: u32,
    seat: Option<Seat>,
    fabric: Option<String>,
    machine: u64,
    /// Rank 0's takes the place of its driver's table.
    tuning: Option<Vec<u8>>,
    /// Rank 0's become the team's id and secret.
    random: (u64, [u8; 16]),
    driver: Whereabouts,
}

#[derive(Serialize, Deserialize)]
enum Whereabouts {
    Agent(DriverInfo),
    /// The lowest rank of each `place` runs the driver.
    InRank {
        place: u64,
        context: u64,
        pid: i32,
        uid: u32,
    },
}

/// What a rank brings to the rank that leads its place.
#[derive(Serialize, Deserialize)]
enum Introduction {
    Known(Token),
    Offer(Vec<u8>),
}

/// The leader's reply: the token, the answer to an offer, and the team's handle.
type Welcome = (Token, Vec<u8>, u32);

/// One rank's view of the formation.
struct Forming<'a> {
    context: &'a Arc<ContextState>,
    options: &'a TeamOptions,
    hellos: Vec<Hello>,
    /// The bootstrap's ranks that are in this rank's team, in their new order. Empty if it joins none.
    members: Vec<usize>,
    /// This rank, in the bootstrap and in the team.
    me: usize,
    rank: u32,
}

pub(crate) fn form(
    context: &Arc<ContextState>,
    bootstrap: &mut dyn Bootstrap,
    options: &TeamOptions,
    seat: Option<Seat>,
) -> Result<Option<Team>> {
    context.refuse_child()?;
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
        Mode::Offload { agent, .. } => Whereabouts::Agent(agent.clone()),
        Mode::InRank { place, .. } => {
            let (pid, uid) = (rustix::process::getpid().as_raw_pid(), rustix::process::geteuid().as_raw());
            Whereabouts::InRank { place: *place, context: context.id, pid, uid }
        }
    };
    let fabric = options.fabric.clone().or_else(|| context.settings.fabric.clone());
    let tuning = options.tuning.clone().or_else(|| match &context.mode {
        Mode::Offload { .. } => None,
        Mode::InRank { tuning, .. } => Some(tuning.clone()),
    });
    let hellos = exchange(
        bootstrap,
        &Hello { protocol: PROTOCOL, seat, fabric, machine: context.machine, tuning, random, driver },
    )?;
    let offloads = |hello: &Hello| matches!(hello.driver, Whereabouts::Agent(_));
    if let Some(rank) =
        hellos.iter().position(|h| (h.protocol, offloads(h)) != (hellos[0].protocol, offloads(&hellos[0])))
    {
        return Err(Error::Formation(format!(
            "ranks 0 and {rank} differ in their release or in whether they offload; make them the same"
        )));
    }

    let key = |index: usize| {
        Some(hellos[index].seat.filter(|other| Some(other.color) == seat.map(|seat| seat.color))?.key)
    };
    let mut members: Vec<usize> = (0..size).filter(|&index| key(index).is_some()).collect();
    members.sort_by_key(|&index| key(index));
    let rank = members.iter().position(|&index| index == me).unwrap_or(0) as u32;
    let forming = Forming { context, options, hellos, members, me, rank };
    let joined = match &context.mode {
        Mode::Offload { .. } if seat.is_none() => None,
        Mode::Offload { .. } => Some(forming.join_agent()),
        Mode::InRank { .. } => forming.join_leader(bootstrap)?,
    };

    let verdict: Verdict<()> =
        joined.as_ref().map_or(Ok(()), |joined| joined.as_ref().map(drop).map_err(String::clone));
    let agreed =
        exchange(bootstrap, &verdict).and_then(|all| forming.all_well(all).map_err(Error::Formation));
    let team = joined.and_then(Verdict::ok);
    if let (Err(_), Some(team)) = (&agreed, &team) {
        team.abort();
    }
    agreed.map(|_| team)
}

impl Forming<'_> {
    /// The members' values in rank order, or the lowest rank's failure.
    fn all_well<T: Clone>(&self, all: Vec<Verdict<T>>) -> Verdict<Vec<T>> {
        self.members.iter().map(|&index| all[index].clone()).collect()
    }

    fn blame(&self, error: impl std::fmt::Display) -> String {
        format!("rank {}: {error}", self.rank)
    }

    fn team(&self, session: Arc<Session>, handle: u32, spec: TeamSpec) -> Team {
        Team(Arc::new(TeamState::new(self.context, session, self.options, spec, self.rank, handle)))
    }

    fn join_agent(&self) -> Verdict<Team> {
        let Mode::Offload { control, session, .. } = &self.context.mode else {
            unreachable!("checked by the caller")
        };
        let agents = self.members.iter().filter_map(|&index| match &self.hellos[index].driver {
            Whereabouts::Agent(agent) => Some(agent),
            Whereabouts::InRank { .. } => None,
        });
        let spec = self.describe(&agents.collect::<Vec<_>>())?;
        let handle = control.join(&session.token, &spec, self.rank).map_err(|error| self.blame(error))?;
        Ok(self.team(session.clone(), handle, spec))
    }

    /// Joins at the driver of the lowest rank in this rank's place. `None` if it joins no team.
    fn join_leader(&self, bootstrap: &mut dyn Bootstrap) -> Result<Option<Verdict<Team>>> {
        let Mode::InRank { sessions, .. } = &self.context.mode else { unreachable!("checked by the caller") };
        let whereabouts = |index: usize| match self.hellos[index].driver {
            Whereabouts::InRank { place, context, pid, uid } => (place, context, Caller::Local { pid, uid }),
            Whereabouts::Agent(_) => unreachable!("all ranks are in the same mode"),
        };
        let mut leaders = HashMap::new();
        let leaders: Vec<usize> =
            self.members.iter().map(|&index| *leaders.entry(whereabouts(index).0).or_insert(index)).collect();
        let Some(&leader) = leaders.get(self.rank as usize) else {
            exchange::<Verdict<(Introduction, Option<DriverInfo>)>>(bootstrap, &Err(String::new()))?;
            exchange::<Vec<(u32, Verdict<Welcome>)>>(bootstrap, &Vec::new())?;
            return Ok(None);
        };

        let leader_id = whereabouts(leader).1;
        let known =
            lock(sessions).iter().find(|(id, _)| *id == leader_id).map(|(_, session)| session.clone());
        let mut dialing = None;
        let mut introduce = || -> Result<_> {
            let fabric = self.hellos[self.me].fabric.as_deref();
            let driver = (leader == self.me)
                .then(|| self.context.local_driver()?.describe(self.rank, fabric))
                .transpose()?;
            if let Some(session) = &known {
                return Ok((Introduction::Known(session.token), driver));
            }
            let (offer, rest) = link::dial(&LinkConfig::Shm).map_err(Error::system("start a link"))?;
            dialing = Some(rest);
            Ok((Introduction::Offer(offer), driver))
        };
        let all = exchange(bootstrap, &introduce().map_err(|error| self.blame(error)))?;
        let spec = self
            .members
            .iter()
            .try_for_each(|&index| all[index].as_ref().map(drop).map_err(String::clone))
            .and_then(|()| {
                let drivers = leaders.iter().filter_map(|&index| all[index].as_ref().ok()?.1.as_ref());
                self.describe(&drivers.collect::<Vec<_>>())
            });

        let mut welcomes: Vec<(u32, Verdict<Welcome>)> = Vec::new();
        for (rank, (&index, _)) in
            (0..).zip(self.members.iter().zip(&leaders)).filter(|(_, (_, leader))| **leader == self.me)
        {
            if let (Ok(spec), Ok((introduction, _))) = (&spec, &all[index]) {
                let welcome = self.welcome(introduction, whereabouts(index).2, spec, rank);
                welcomes.push((rank, welcome.map_err(|error| format!("rank {rank}: {error}"))));
            }
        }
        let welcome = exchange(bootstrap, &welcomes)?
            .swap_remove(leader)
            .into_iter()
            .find(|(rank, _)| *rank == self.rank);

        Ok(Some(spec.and_then(|spec| {
            let (token, answer, handle) = welcome.ok_or_else(|| self.blame("its leader did not answer"))?.1?;
            let session = match (known, dialing) {
                (Some(session), _) => session,
                (None, dialing) => {
                    let link = dialing
                        .expect("an unknown leader is dialled")
                        .finish(&answer)
                        .map_err(|error| self.blame(error))?;
                    let session = Session::new(
                        token,
                        spec.vertices[spec.placement[self.rank as usize] as usize].name.to_string(),
                        link,
                    );
                    lock(sessions).push((leader_id, session.clone()));
                    session
                }
            };
            Ok(self.team(session, handle, spec))
        })))
    }

    /// Joins a rank to the team at this rank's driver.
    fn welcome(
        &self,
        introduction: &Introduction,
        caller: Caller,
        spec: &TeamSpec,
        rank: u32,
    ) -> Result<Welcome, Box<dyn std::error::Error>> {
        let local = self.context.local_driver()?;
        let (token, answer) = match introduction {
            Introduction::Known(token) => (*token, Vec::new()),
            Introduction::Offer(offer) => {
                local.handle.attach(PROTOCOL, LinkConfig::Shm.name(), offer, caller, "")?
            }
        };
        let spec = spec.clone();
        Ok((token, answer, local.call(move |driver| driver.join(&token, spec, rank))??))
    }

    /// The team's description, from the driver of each rank. It is the same on every rank.
    fn describe(&self, drivers: &[&DriverInfo]) -> Verdict<TeamSpec> {
        let hellos: Vec<&Hello> = self.members.iter().map(|&index| &self.hellos[index]).collect();
        let choice = |rank: usize| {
            hellos[rank].fabric.as_ref().or(drivers[rank].fabrics.first().map(|(name, _)| name))
        };
        let fabric = choice(0).cloned().unwrap_or_default();
        if let Some(rank) = (0..drivers.len()).find(|&rank| choice(rank) != choice(0)) {
            let other = choice(rank).map_or("", String::as_str);
            return Err(format!(
                "rank 0 would use fabric {fabric:?} and rank {rank} {other:?}; name one in OUTBOARD_FABRIC on every rank"
            ));
        }

        // Vertices go by the lowest rank of their group, and then by their own.
        let (mut groups, mut seen) = (HashMap::new(), HashMap::new());
        let mut order: Vec<(u32, &DriverInfo)> = Vec::new();
        for &driver in drivers.iter().filter(|driver| seen.insert(driver.node, 0).is_none()) {
            let next = groups.len() as u32;
            order.push((*groups.entry(&driver.group).or_insert(next), driver));
        }
        order.sort_by_key(|(group, _)| *group);

        let spans_machines = order.len() > 1 && hellos.iter().any(|hello| hello.machine != hellos[0].machine);
        let mut vertices = Vec::new();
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
            seen.insert(driver.node, vertices.len() as u32);
            let name = name[..name.floor_char_boundary(64)].try_into().expect("it was cut to fit");
            vertices.push(VertexSpec { node: driver.node, name, address: address.clone(), group });
        }

        let tuning = match hellos[0].tuning.as_ref().unwrap_or(&drivers[0].tuning).as_slice() {
            [] => Default::default(),
            bytes => postcard::from_bytes(bytes)
                .map_err(|_| format!("the tuning table of {} cannot be read", drivers[0].name))?,
        };
        let spec = TeamSpec {
            id: TeamId(hellos[0].random.0),
            secret: hellos[0].random.1,
            fabric,
            vertices,
            placement: drivers.iter().map(|driver| seen[&driver.node]).collect(),
            chunk_bytes: drivers.iter().map(|driver| driver.chunk_bytes).min().unwrap_or(0),
            tuning,
        };
        spec.validate().map(|()| spec).map_err(|error| error.to_string())
    }
}
