//! A team on drivers that the caller turns, with neither library nor agent. The fuzzer and the counts share it.

use std::sync::Arc;

use outboard_driver::{Driver, JoinTeamError};
use outboard_proto::{NodeSpec, TeamId, TeamSpec};
use outboard_transport::link::{self, Caller, HostEnd, LinkConfig};

/// A team on the first fabric of `drivers`.
pub fn spec<'a>(drivers: impl IntoIterator<Item = &'a Driver>, placement: Vec<u32>) -> TeamSpec {
    let handles: Vec<_> = drivers.into_iter().map(Driver::handle).collect();
    let nodes = handles.iter().map(|handle| NodeSpec {
        agent: handle.agent_id(),
        name: Default::default(),
        address: handle.fabrics()[0].address.to_string(),
        group: 0,
    });
    TeamSpec {
        id: TeamId(1),
        secret: [7; 16],
        fabric: handles[0].fabrics()[0].name.clone(),
        nodes: nodes.collect(),
        placement,
        chunk_bytes: handles[0].chunk_bytes(),
        tuning: Default::default(),
    }
}

/// Attaches a new client, and makes it `rank`. Returns its link and its handle for the team.
pub fn join(
    driver: &mut Driver,
    link: &LinkConfig,
    spec: &TeamSpec,
    rank: u32,
) -> Result<(Arc<dyn HostEnd>, u32), JoinTeamError> {
    let (offer, dialing) = link::dial(link).unwrap();
    let (token, answer) = driver.handle().attach(link.name(), &offer, Caller::Remote, "", false).unwrap();
    let host = dialing.finish(&answer).unwrap();
    driver.run_commands();
    Ok((host, driver.join(&token, spec.clone(), rank)?))
}
