//! The checks of an agent: what it offers, and whether each of its links and fabrics carries data.

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, anyhow};
use outboard::{Context, Progress};
use outboard_proto::PROTOCOL;
use outboard_proto::control::{Address, DescribeReply, DescribeRequest, StatusRequest};
use outboard_transport::link::doca::{self, DocaConfig};
use tokio::time::timeout;

use super::report::Checklist;
use super::{DoctorArgs, credentials, hardware, transfer};
use crate::operator::block_on;
use crate::words::data_paths;

pub struct DescribedAgent {
    pub address: String,
    pub about: DescribeReply,
}

/// Attaches to the agent at `address` over `link`.
pub fn context(address: &str, link: &str) -> outboard::Result<Context> {
    Context::builder().cache_memory_by_default().agent(address).progress(Progress::Offload).link(link).build()
}

impl DescribedAgent {
    pub fn context(&self, link: &str) -> outboard::Result<Context> {
        context(&self.address, link)
    }

    /// Whether the address shows that it runs on this machine.
    fn is_local(&self) -> bool {
        match Address::from(self.address.as_str()) {
            Address::Tcp(address) => {
                address.parse().is_ok_and(|to: std::net::SocketAddr| to.ip().is_loopback())
            }
            Address::Doca(_) => false,
            Address::Path(_) | Address::Abstract(_) => true,
        }
    }
}

/// Returns the agent's description, and whether it is draining.
fn call_describe(address: &Address, args: &DoctorArgs) -> anyhow::Result<(DescribeReply, bool)> {
    let mut connector = doca::Connector::new(DocaConfig::from_env());
    let call = async {
        let mut client = address.connect_with(|name: &str| connector.connect(name)).await?;
        let explain = |status: tonic::Status| anyhow!(address.explain(status.message()));
        let about = client.describe(DescribeRequest {}).await.map_err(explain)?.into_inner();
        Ok((about, client.status(StatusRequest {}).await.map_err(explain)?.get_ref().draining))
    };
    block_on(async {
        timeout(args.timeout, call).await.ok().with_context(|| format!("no answer in {:?}", args.timeout))?
    })
}

/// Asks the agent to describe itself. Returns `None` if it cannot be reached, does not speak this release's
/// protocol, or is draining.
pub fn describe(
    report: &mut Checklist,
    check: &str,
    address: &str,
    args: &DoctorArgs,
) -> Option<DescribedAgent> {
    let remedy =
        "start it (`systemctl status outboard-agent` on its machine), and give an address from its `listen`";
    let (about, is_draining) = call_describe(&address.into(), args)
        .inspect_err(|error| report.fail(check, format!("cannot reach {address}: {error:#}"), remedy))
        .ok()?;
    let fabrics =
        about.fabrics.iter().map(|offer| format!("{} ({} at {})", offer.name, offer.kind, offer.address));
    let (links, fabrics) = (about.links.join(", "), fabrics.collect::<Vec<_>>().join(", "));
    let detail = format!(
        "{} at {address}: release {}, links [{links}], fabrics [{fabrics}]",
        about.name, about.version
    );
    let upgrade = "install the same release on the hosts and the cards";
    if !about.supports_protocol(PROTOCOL) {
        report.fail(check, format!("{detail}; it does not speak protocol {PROTOCOL}"), upgrade);
        return None;
    } else if about.version == env!("CARGO_PKG_VERSION") {
        report.ok(check, detail);
    } else {
        report.warn(check, detail, upgrade);
    }
    for fabric in &about.fabrics {
        let detail =
            format!("on {}, fabric {} is {}", about.name, fabric.name, data_paths(fabric).join("; and "));
        if fabric.staged_links.values().any(|why| why.contains("self-test")) {
            report.warn("data path", detail, "read the agent's log, or set `direct = \"auto\"`");
        } else if !fabric.direct_links.is_empty() || !fabric.staged_links.is_empty() {
            report.ok("data path", detail);
        }
    }
    // Dates end with the year 9999.
    if let Some(seconds @ ..253_402_300_800) = about.credentials_expiry_unix_s {
        let expiry = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        credentials::check_expiry(report, &format!("those of agent {}", about.name), expiry);
    }
    if is_draining {
        let remedy = "wait until it has restarted, or run `outboard drain --cancel`";
        report.fail(check, format!("{} is draining, so it takes no new job", about.name), remedy);
        return None;
    }
    Some(DescribedAgent { address: address.into(), about })
}

/// Runs transfers over each of the agent's host links, and returns the first link that works.
pub fn check_links(
    report: &mut Checklist,
    agent: &DescribedAgent,
    is_on_card: bool,
    args: &DoctorArgs,
) -> Option<String> {
    let (mut working, mut failed) = (None, false);
    for link in &agent.about.links {
        let check = format!("link {link}");
        let context = match (link.as_str(), is_on_card) {
            ("doca", true) => {
                report.note(&check, "it can be tested only from the host");
                continue;
            }
            _ => agent.context(link),
        };
        if context.is_err() && link == "shm" && !agent.is_local() {
            report.note(&check, "it serves only ranks on the agent's own machine");
            continue;
        }
        let memory = context.as_ref().ok().and_then(Context::memory_report);
        match context.map_err(Into::into).and_then(|context| transfer::run(&[context], None, args)) {
            Ok(summary) => {
                report.ok(&check, summary);
                memory.into_iter().for_each(|memory| report_memory(report, link, &memory));
                if link != "shm" {
                    hardware::check(report, agent, link, args);
                }
                working.get_or_insert_with(|| link.clone());
            }
            Err(error) => {
                failed = true;
                let remedy = match link.as_str() {
                    "rdma" => {
                        "check that host and card are on one RDMA network, with the same MTU, and can lock memory"
                    }
                    "doca" => {
                        "check that OUTBOARD_DOCA_DEVICE is the agent's doca.representor, or use the rdma link"
                    }
                    _ => {
                        "run this on the agent's machine and in its network namespace, and read the agent's log"
                    }
                };
                report.fail(&check, format!("{error:#}"), remedy);
            }
        }
    }
    if working.is_none() && !failed && !is_on_card {
        report.fail(
            "links",
            "the agent offers none that reaches this machine",
            "add rdma or doca to its `links`",
        );
    }
    working
}

/// Says which way the plain memory of MPI and Python programs takes over `link`.
fn report_memory(report: &mut Checklist, link: &str, memory: &outboard::MemoryReport) {
    let (check, detail) = (format!("memory {link}"), format!("plain memory is {}", memory.route));
    match memory.remedy {
        Some(remedy) => report.warn(&check, detail, remedy),
        None => report.ok(&check, detail),
    }
}

/// Runs transfers over each fabric that two agents share. This process attaches to both, and acts as both ranks of a
/// team.
pub fn check_fabrics(
    report: &mut Checklist,
    own: &DescribedAgent,
    link: Option<&str>,
    peer: &DescribedAgent,
    args: &DoctorArgs,
) {
    let name = &peer.about.name;
    if own.about.node == peer.about.node {
        return report.fail("peer", format!("{name} is this host's own agent"), "name another agent");
    }
    // Comch leads only to this host's own card.
    let links = peer.about.links.iter().filter(|link| *link != "doca" || peer.address.starts_with("doca:"));
    let mut errors = Vec::new();
    let theirs = links.into_iter().find_map(|link| {
        peer.context(link).inspect_err(|error| errors.push(format!("{link}: {error}"))).ok()
    });
    let (Some(ours), Some(theirs)) = (link.and_then(|link| own.context(link).ok()), theirs) else {
        let detail =
            format!("this process needs a link to both its agent and {name} [{}]", errors.join("; "));
        let remedy =
            "add rdma to the peer's `links`; or start `outboard bench` on both hosts with your launcher";
        return report.fail("peer", detail, remedy);
    };
    let contexts = [ours, theirs];
    let is_common = |name: &&String| peer.about.fabrics.iter().any(|offer| offer.name == **name);
    let common: Vec<&String> = own.about.fabrics.iter().map(|offer| &offer.name).filter(is_common).collect();
    if common.is_empty() {
        report.fail(
            "peer",
            format!("no fabric is common with {name}"),
            "give both agents a fabric of the same name",
        );
    }
    for fabric in common {
        let remedy = "check that each agent can reach the other's fabric address, that both have the same agent.pem, \
                      and that every hop carries their MTU";
        match transfer::run(&contexts, Some(fabric), args) {
            Ok(summary) => report.ok(&format!("fabric {fabric}"), format!("with {name}: {summary}")),
            Err(error) => report.fail(&format!("fabric {fabric}"), format!("with {name}: {error:#}"), remedy),
        }
    }
}
