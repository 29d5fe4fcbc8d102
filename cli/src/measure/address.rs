//! The IP address at which a job's other machines reach this one.

use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result};
use outboard::{Bootstrap, Rendezvous, TeamOptions};

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// `OUTBOARD_LISTEN`, or else the address that leads to the rendezvous. Every rank of the job must call this.
pub fn own_address() -> Result<IpAddr> {
    let given = variable("OUTBOARD_LISTEN")
        .map(|listen| listen.parse().with_context(|| format!("OUTBOARD_LISTEN={listen:?}")))
        .transpose()?;
    let own = given.map_or_else(towards_the_rendezvous, Ok)?;
    // On the machine of rank 0 the rendezvous's name may mean loopback, so the way to another machine counts there.
    match all_addresses(own)?.into_iter().find(|other| !other.is_loopback()) {
        Some(other) if own.is_loopback() && given.is_none() => towards((other, 1).into()),
        _ => Ok(own),
    }
}

fn towards_the_rendezvous() -> Result<IpAddr> {
    let found = match variable("OUTBOARD_RENDEZVOUS") {
        Some(address) => address.to_socket_addrs().ok(),
        None => variable("MASTER_ADDR").and_then(|host| (host, 1).to_socket_addrs().ok()),
    };
    found.and_then(|mut all| all.next()).map_or(Ok(Ipv4Addr::LOCALHOST.into()), towards)
}

/// The address from which this machine reaches `target`. Connecting a UDP socket only looks up the route, and sends
/// nothing.
fn towards(target: SocketAddr) -> Result<IpAddr> {
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(target).with_context(|| format!("there is no route to {}", target.ip()))?;
    Ok(socket.local_addr()?.ip())
}

fn all_addresses(own: IpAddr) -> Result<Vec<IpAddr>> {
    let own = match own {
        IpAddr::V4(own) => own.to_ipv6_mapped(),
        IpAddr::V6(own) => own,
    };
    let mut rendezvous = Rendezvous::from_env(&TeamOptions::default())?;
    let mut all = vec![[0; 16]; rendezvous.size()];
    rendezvous.allgather(&own.octets(), all.as_flattened_mut()).map_err(anyhow::Error::from_boxed)?;
    Ok(all.into_iter().map(|octets| Ipv6Addr::from(octets).to_canonical()).collect())
}
