//! Checks that the agent's device loses access to memory whose registration has ended. The library relies on that when
//! it hands back the buffers of a failed request.
//!
//! The library never names such memory, so this speaks to the agent without it, on a link of its own.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outboard_proto::control::{Address, AttachRequest, JoinTeamRequest};
use outboard_proto::{
    AgentId, BufferRef, Collective, Descriptor, Head, NodeSpec, Opcode, PROTOCOL, Signature,
};
use outboard_proto::{TeamId, TeamSpec};
use outboard_transport::link::doca::{Connector, DocaConfig};
use outboard_transport::link::{self, AgentContact, HostEnd, KeyLifetime, LinkConfig};
use outboard_transport::verbs::RdmaConfig;
use outboard_transport::{Mapping, Permission};
use zerocopy::IntoBytes;

use super::DoctorArgs;
use super::agent::DescribedAgent;
use crate::operator::block_on;

const BYTES: usize = 4096;

/// Attaches, and forms a team of one rank. Returns the link and the team's handle.
fn attach(agent: &DescribedAgent, name: &str, args: &DoctorArgs) -> Result<(Arc<dyn HostEnd>, u32)> {
    let config = match name {
        "doca" => LinkConfig::Doca(DocaConfig::from_env()),
        _ => LinkConfig::Rdma(RdmaConfig::from_env()?),
    };
    let (about, mut connector) = (&agent.about, Connector::new(DocaConfig::from_env()));
    let (offer, dialing) = link::dial_with(
        &config,
        AgentContact { hint: about.link_hints.get(name).cloned().unwrap_or_default(), socket: None },
    )?;
    let fabric = about.fabrics.first().context("the agent has no fabric")?;
    let node = NodeSpec {
        agent: AgentId(about.node),
        name: Default::default(),
        address: fabric.address.clone(),
        group: 0,
    };
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
    let team = TeamSpec {
        id: TeamId(getrandom::u64().map_err(anyhow::Error::msg)?),
        secret,
        fabric: fabric.name.clone(),
        nodes: vec![node],
        placement: vec![0],
        chunk_bytes: about.chunk_bytes,
        tuning: Default::default(),
    };
    let calls = async {
        let address = Address::from(agent.address.as_str());
        let mut client = address.connect_with(|name: &str| connector.connect(name)).await?;
        let request = AttachRequest {
            protocol: PROTOCOL,
            link: name.into(),
            offer,
            job: "outboard doctor".into(),
            ..AttachRequest::default()
        };
        let reply = client.attach(request).await?.into_inner();
        let link = dialing.finish(&reply.answer)?;
        let request = JoinTeamRequest { token: reply.token, team: team.encode(), rank: 0 };
        Ok((link, client.join_team(request).await?.get_ref().handle))
    };
    block_on(async { tokio::time::timeout(args.timeout, calls).await? })
}

/// Has the agent copy one page to another twice, and ends the second page's registration in between.
#[allow(unsafe_code)]
pub fn run(agent: &DescribedAgent, name: &str, args: &DoctorArgs) -> Result<String> {
    let pages = [Mapping::private(BYTES)?, Mapping::private(BYTES)?];
    let (link, team) = attach(agent, name, args)?;
    let register = |page: &Mapping| {
        // SAFETY: the pages are dropped after the link and the handles, and no reference to their bytes is formed.
        unsafe { link.register(page.span(), Permission::ReadWrite, KeyLifetime::ManyCalls) }?
            .context("the link cannot register memory")
    };
    let (input, output) = (register(&pages[0])?, register(&pages[1])?);
    let body =
        [input.name().slice(0, BYTES as u64), output.name().slice(0, BYTES as u64), BufferRef::default()];
    // Returns whether the value has arrived by the time that the request or the link has ended.
    let copy = |value: u8| {
        // SAFETY: the page is that long, and no request is open.
        unsafe { pages[0].span().start().write_bytes(value, BYTES) };
        let signature = Signature::new(Collective::Allreduce, BYTES as u64).to_wire();
        let head = Head {
            opcode: Opcode::Collective as u8,
            generation: value.into(),
            team,
            signature,
            ..Head::default()
        };
        link.post(&Descriptor::new(head, body.as_bytes()))?;
        let posted = Instant::now();
        while !link.is_complete(0, value.into()) && link.check().is_ok() {
            ensure!(
                posted.elapsed() < args.timeout,
                "neither the request nor the link has ended in {:?}",
                args.timeout
            );
            thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: the page is mapped, and any byte is a valid value.
        Ok(unsafe { pages[1].span().start().read_volatile() } == value)
    };
    ensure!(copy(1)?, "the agent has not written registered memory");
    drop(output);
    ensure!(!copy(2)?, "the agent has written memory whose registration had ended");
    Ok("the agent could not write memory whose registration had ended, and this end learnt of the failure"
        .into())
}
