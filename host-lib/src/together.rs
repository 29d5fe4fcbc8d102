//! Makes the contexts of a job's ranks together, so that all of them can do without an agent if one has none.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use serde::{Deserialize, Serialize};

use crate::bootstrap::exchange;
use crate::context::machine_id;
use crate::settings::text;
use crate::{Bootstrap, Context, ContextBuilder, Error, Launch, Progress, Result};

/// The machine on which a rank runs.
#[derive(Serialize, Deserialize)]
struct HostInfo {
    machine: u64,
    name: String,
}

/// How one rank's attempt to make its context ended.
#[derive(Serialize, Deserialize)]
enum ContextAttempt {
    Made,
    /// Nobody named an agent or a mode, and no agent answered at the default address.
    NoAgent,
    Failed(String),
}

impl ContextBuilder {
    /// Makes a context on every rank of `bootstrap`, all of which must call this. It differs from
    /// [`build`](Self::build) in that a job needs no set-up:
    ///
    /// - If neither an agent nor a mode was named, and some rank finds no agent at the default address, all ranks use
    ///   [`Progress::Thread`]. [`Context::ranks_without_agent`] tells when that has happened.
    /// - Without a launcher, the ranks of a machine are dealt out over a list of agents in the bootstrap's order.
    /// - If the ranks are on several machines and `OUTBOARD_LISTEN` is not set, the `host` and `thread` modes listen on
    ///   the address from which this machine reaches the others.
    ///
    /// If one rank cannot make its context, as when a named agent does not answer, every rank gets an error.
    pub fn build_together(mut self, bootstrap: &mut dyn Bootstrap) -> Result<Context> {
        let machine = machine_id()?;
        let name = rustix::system::uname().nodename().to_string_lossy().into();
        let hosts = exchange(bootstrap, &HostInfo { machine, name })?;
        if !Launch::detect().is_ok_and(|launch| launch.is_some_and(|launch| launch.size >= hosts.len())) {
            let earlier = hosts[..bootstrap.rank()].iter().filter(|host| host.machine == machine);
            self.local_rank.get_or_insert(earlier.count());
        }
        let is_named = self.agent.is_some()
            || self.progress.is_some()
            || ["OUTBOARD_AGENT", "OUTBOARD_PROGRESS"].into_iter().any(|name| text(name).is_some());
        let make = |builder: Self| {
            let needs_address = builder.listen.is_none() && text("OUTBOARD_LISTEN").is_none();
            let mut settings = builder.settings()?;
            if needs_address && settings.progress != Progress::Offload {
                settings.listen = outward_address(&hosts, machine).unwrap_or(settings.listen);
            }
            Ok(settings)
        };

        let made = make(self.clone()).and_then(Context::with_settings);
        let attempt = match &made {
            Ok(_) => ContextAttempt::Made,
            Err(Error::NoAgent { .. }) if !is_named => ContextAttempt::NoAgent,
            Err(error) => ContextAttempt::Failed(error.to_string()),
        };
        let attempts = exchange(bootstrap, &attempt)?;
        let failure = attempts.iter().enumerate().find_map(|(rank, attempt)| match attempt {
            ContextAttempt::Failed(error) => Some(Error::Formation(format!("rank {rank}: {error}"))),
            _ => None,
        });
        let lacking = (0..).zip(&attempts).filter(|(_, attempt)| matches!(attempt, ContextAttempt::NoAgent));
        let lacking: crate::Ranks = lacking.map(|(rank, _)| rank).collect();
        match (attempt, failure) {
            (ContextAttempt::Failed(_), _) => made,
            (_, Some(error)) => Err(error),
            _ if lacking.count() == 0 => made,
            // A rank that was told what to use keeps to it, and forming a team then reports the difference.
            _ if is_named => made,
            _ => {
                let mut settings = make(self.progress(Progress::Thread))?;
                settings.ranks_without_agent = Some(lacking);
                Context::with_settings(settings)
            }
        }
    }
}

/// The address of this machine that the kernel would use to reach the job's other machines, if there are any.
fn outward_address(hosts: &[HostInfo], machine: u64) -> Option<IpAddr> {
    let other = hosts.iter().find(|host| host.machine != machine)?;
    let names = [Some(other.name.clone()), text("MASTER_ADDR")].into_iter().flatten();
    let targets = names.filter_map(|name| (name, 9).to_socket_addrs().ok()).flatten();
    // Connecting a datagram socket only looks the route up. Nothing is sent.
    let source = |target: SocketAddr| {
        let any: IpAddr =
            if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(target).and_then(|()| socket.local_addr()).ok()
    };
    targets.filter_map(source).map(|source| source.ip()).find(|source| !source.is_loopback())
}
